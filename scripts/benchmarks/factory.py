"""PPO on HalfCheetah as a whole command: `rlbuffers train` beside Sample Factory, with their returns."""

from __future__ import annotations

import compileall
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import usage_ppo as ppo
from benchmarks.checks import check
from benchmarks.guests import Unavailable, environment_of, last_words
from benchmarks.machine import CORES
from benchmarks.results import Results
from benchmarks.timing import Timing, progress
from benchmarks.usage_ppo import B, Trained
from benchmarks.workloads import T

PEER, TASK = "Sample Factory", ppo.TASKS["halfcheetah"]
PATIENCE = 900  # seconds for one run
# The first seed tries each way to spread the B environments, and the other seeds take the fastest.
WAYS = {
    "one process": {"serial_mode": True, "async_rl": False, "num_workers": 1, "worker_num_splits": 1},
    "a worker a core, in turn with the learner": {
        "async_rl": False,
        "num_workers": max(count for count in range(1, CORES + 1) if B % count == 0),
        "worker_num_splits": 1,
    },
    "one worker beside the learner": {"async_rl": True, "num_workers": 1, "worker_num_splits": 1},
    "the same, double-buffered": {"async_rl": True, "num_workers": 1, "worker_num_splits": 2},
}


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results, steps = Results(), T * B * (ppo.QUICK_ROLLOUTS if timing.quick else TASK.rollouts)
    ours, theirs, ways = [], [], list(WAYS)
    compileall.compile_dir(ppo.PACKAGE, quiet=1)  # as installing it does, and did for Sample Factory
    try:
        python = environment_of("sample-factory") / "bin/python"
        for seed in range(max(1, timing.rounds // 3)):
            progress(f"seed {seed}")
            trained, settings = ppo._ours(TASK, "default", steps, seed)
            tried = {way: _theirs(python, WAYS[way], seed, settings) for way in ways}
            for way, each in tried.items():
                check(abs(each.steps - steps) <= 2 * T * B, PEER, f"it took {steps} steps, give or take two rollouts")
                check(each.updates * steps == trained.updates * each.steps, PEER, "it made as many updates a step")
                check(each.weights == trained.weights, PEER, "the networks have one size")
                if not seed:
                    _show(results, f"{PEER}'s first seed", way, each)
            ways = [min(tried, key=lambda way: tried[way].seconds)]
            ours.append(trained)
            theirs.append(tried[ways[0]])
    except Unavailable as reason:
        results.absent[PEER] = str(reason)
        return results
    sides = {"rlbuffers": Trained(*np.transpose(ours)), PEER: Trained(*np.transpose(theirs))}
    for side, runs in sides.items():
        _show(results, f"PPO on HalfCheetah, {steps:,} steps", side, runs)
    results.compare(f"PPO, the whole command: rlbuffers / {PEER}", sides[PEER].seconds, sides["rlbuffers"].seconds)
    results.settings[PEER] = {"halfcheetah": ways[0]}
    return results


def _show(results: Results, table: str, row: str, runs: Trained) -> None:
    returns = {} if np.isnan(runs.mean_return).any() else {"return": runs.mean_return}
    results.show(table, row, {"seconds": runs.seconds, **returns})


def _theirs(python: Path, way: dict[str, Any], seed: int, settings: dict[str, Any]) -> Trained:
    """A run under our learner's `settings`."""
    with tempfile.TemporaryDirectory() as folder:
        options = _options(settings) | way | {"seed": seed, "train_dir": folder}
        options["num_envs_per_worker"] = way["worker_num_splits"]
        options["agents"] = B // way["num_workers"] // way["worker_num_splits"]
        command = [str(python), "-m", "benchmarks.factory_side", *(f"--{k}={v}" for k, v in options.items())]
        command += ["--encoder_mlp_layers", *[str(settings["hidden"])] * settings["layers"]]
        # It keeps files in the temporary folder too. One torch thread is its best for networks this small.
        variables = {"PYTHONPATH": str(Path(__file__).parents[1]), "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        start = time.perf_counter()
        _complete(command, folder, os.environ | variables)
        seconds = time.perf_counter() - start
        saved = torch.load(max(Path(folder).glob("*/checkpoint_p0/checkpoint_*.pth")), weights_only=False)
        returns = json.loads(Path(folder, "returns.json").read_text())
    return Trained(seconds, saved["env_steps"], *ppo._counts(saved["optimizer"]), ppo._recent(returns))


def _complete(command: list[str], folder: str, variables: dict[str, str]) -> None:
    """Run a command to its end, and leave none of its processes behind."""
    with Path(folder, "output").open("w+") as output:
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output, process_group=0)
        try:
            if process.wait(PATIENCE):
                output.seek(0)
                raise Unavailable(f"its process ended: {last_words(output.read())}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _options(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "env": TASK.env_id,
        "device": "cpu",
        "train_for_env_steps": settings["steps"] - T * B - 1,  # it stops a rollout after it has more
        "rollout": T,
        "batch_size": settings["minibatch"],
        "num_batches_per_epoch": T * B // settings["minibatch"],
        "num_epochs": settings["epochs"],
        "shuffle_minibatches": True,
        "learning_rate": settings["learning_rate"],
        "adam_eps": 1e-5,
        "max_grad_norm": settings["max_grad_norm"],
        "gamma": settings["gamma"],
        "gae_lambda": settings["lam"],
        "ppo_clip_ratio": settings["clip"],
        "exploration_loss_coeff": settings["entropy_weight"],
        "value_loss_coeff": settings["value_weight"],
        "value_bootstrap": True,
        "use_rnn": False,
        "nonlinearity": "tanh",
        "actor_critic_share_weights": False,
        "adaptive_stddev": False,
        "initial_stddev": np.exp(-0.5),
        "stats_avg": B,
        # The rest only save it time.
        "batched_sampling": True,
        "env_gpu_observations": False,
        "decorrelate_experience_max_seconds": 0,
        "decorrelate_envs_on_one_worker": False,
        "set_workers_cpu_affinity": False,
        "log_to_file": False,
        "with_wandb": False,
    }
