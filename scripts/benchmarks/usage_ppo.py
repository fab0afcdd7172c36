"""PPO as a whole command: `rlbuffers train` beside Stable-Baselines3 with the same settings, and their returns."""

from __future__ import annotations

import compileall
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.checks import check
from benchmarks.guests import Guest, Unavailable
from benchmarks.results import Results
from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS, T

B, QUICK_ROLLOUTS = 32, 4
PACKAGE = Path(__file__).parents[2] / "rlbuffers"


class Task(NamedTuple):
    env_id: str
    rollouts: int
    target: float  # the least speed, as a multiple of Stable-Baselines3's


SIDES = {"default": [], "no overlap": ["learner.overlap=false"]}  # ours, with how each departs from the defaults
TASKS = {"cartpole": Task("CartPole-v1", 40, 2), "halfcheetah": Task("HalfCheetah-v5", 200, 2.2)}


class Trained(NamedTuple):
    seconds: float  # from launching the interpreter to the end of training
    steps: int
    updates: int
    weights: int
    mean_return: float  # of the last B or so episodes of training; NaN if none has ended


def run(results: Results, timing: Timing) -> None:
    compileall.compile_dir(PACKAGE, quiet=1)  # as installing it does, and did for Stable-Baselines3
    for name, task in TASKS.items():
        runs, steps = defaultdict(list), T * B * (QUICK_ROLLOUTS if timing.quick else task.rollouts)
        settings: dict[str, Any] = {}  # the recipe's defaults. Our first run gives them, and SB3's first comes later
        for seed in range(max(1, timing.rounds // 2)):
            for label in [*SIDES, "SB3"][:: -1 if seed % 2 else 1]:
                try:
                    if label == "SB3":
                        trained = _theirs(name, seed, settings)
                    else:
                        trained, settings = _ours(task, label, steps, seed)
                except Unavailable as reason:
                    results.absent[f"{label}'s PPO"] = str(reason)
                    continue
                check(trained.steps == steps, label, f"it took {steps} steps")
                updates = steps * settings["epochs"] // settings["minibatch"]
                check(trained.updates == updates, label, "it made every update")
                runs[label].append(trained)
        _report(results, f"{name}, {steps:,} steps", task, {side: Trained(*np.transpose(runs[side])) for side in runs})


def _report(results: Results, row: str, task: Task, runs: dict[str, Any]) -> None:
    for label, side in runs.items():
        check((side.weights == runs["default"].weights).all(), label, "the networks have one size")
        results.show("PPO, the whole command", f"{row}: seconds", {label: side.seconds})
        if not np.isnan(side.mean_return).any():
            results.show("PPO, the whole command", f"{row}: return", {label: side.mean_return})
        if "SB3" in runs and label != "SB3":
            target = task.target if label == "default" else None
            results.compare(f"PPO on {row}: {label} / SB3", runs["SB3"].seconds, side.seconds, target)


def _ours(task: Task, label: str, steps: int, seed: int) -> tuple[Trained, dict[str, Any]]:
    """A run of `rlbuffers train`, and the learner's settings in it."""
    import torch

    import rlbuffers as rb

    with tempfile.TemporaryDirectory() as folder:
        config, out = Path(folder, "config.toml"), Path(folder, "run")
        config.write_text(f'[env]\nid = "{task.env_id}"\n')
        job = [f"batch.T={T}", f"batch.B={B}", f"sampler.seed={seed}", f"learner.steps={steps}"]
        job.append("learner.eval_episodes=2")  # the fewest: Stable-Baselines3 ends with no evaluation
        command = [sys.executable, "-m", "rlbuffers", "train", config, "--out", out]
        command += [word for setting in job + SIDES[label] for word in ("--set", setting)]
        start = time.perf_counter()
        ended = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if ended.returncode:
            raise RuntimeError(f"rlbuffers train failed:\n{ended.stderr}")

        settings, log = json.loads((out / "params.json").read_text())["learner"], rb.read_run(out).columns
        optimizer = torch.load(max(out.glob("checkpoint-*")) / "learner.pt", weights_only=True)["optimizer"]
    nothing = np.full(len(log["Diagnostics/CumSteps"]), np.nan)
    episodes = log["Diagnostics/NewCompletedTrajs"].astype(int)
    returns = np.repeat(log.get("ReturnAverage", nothing), episodes)  # each episode as its rollout's mean
    return Trained(seconds, int(log["Diagnostics/CumSteps"][-1]), *_counts(optimizer), _recent(returns)), settings


def _theirs(name: str, seed: int, settings: dict[str, Any]) -> Trained:
    start = time.perf_counter()
    with Guest("stable-baselines3") as guest:
        guest.open("usage_ppo:sb3", name, seed, settings)
        return Trained(time.perf_counter() - start, *guest.apply("usage_ppo:outcome"))


@contextlib.contextmanager
def sb3(name: str, seed: int, settings: dict[str, Any]) -> Iterator[Any]:
    """A model that has been trained over a `DummyVecEnv`, which is Stable-Baselines3's faster one on both tasks."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

    envs, steps = VecMonitor(DummyVecEnv([WORKLOADS[name].make_peer_env] * B)), settings["steps"]
    model = PPO(
        "MlpPolicy",
        VecNormalize(envs, norm_reward=False),
        learning_rate=lambda left: settings["learning_rate"] * (left + T * B / steps),  # it counts a rollout sooner
        n_steps=T,
        batch_size=settings["minibatch"],
        n_epochs=settings["epochs"],
        gamma=settings["gamma"],
        gae_lambda=settings["lam"],
        clip_range=settings["clip"],
        ent_coef=settings["entropy_weight"],
        vf_coef=settings["value_weight"],
        max_grad_norm=settings["max_grad_norm"],
        policy_kwargs={
            "net_arch": [settings["hidden"]] * settings["layers"],
            "log_std_init": -0.5,
            "optimizer_kwargs": {"eps": 1e-5, "fused": True},
        },
        seed=seed,
        device="cpu",
    )
    yield model.learn(steps)


def outcome(model: Any) -> tuple[int, int, int, float]:
    """The members of a `Trained` after `seconds`, for a Stable-Baselines3 model."""
    returns = [episode["r"] for episode in model.ep_info_buffer]
    return model.num_timesteps, *_counts(model.policy.optimizer.state_dict()), _recent(returns)


def _counts(adam_state: dict[str, Any]) -> tuple[int, int]:
    """The updates that Adam has made, and the weights that it trains."""
    parameters = adam_state["state"].values()
    return int(min(each["step"] for each in parameters)), sum(each["exp_avg"].numel() for each in parameters)


def _recent(returns: Any) -> float:
    return float(np.mean(returns[-B:])) if len(returns) else np.nan
