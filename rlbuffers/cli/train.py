"""`rlbuffers train`: start or resume a run, then compare its policy with a random one.

It shows steps a second and the mean return of the last 100 episodes: under a progress bar on a terminal, and in ten
plain lines elsewhere. `learner.steps` is rounded up to whole iterations. An iteration is one rollout and its gradient
steps, or for SAC as many as make 200 steps. A gradient that is not finite ends the run, and each restart of a worker is
reported on stderr. The final comparison cuts episodes at 10,000 steps.

A resumed run takes its settings from the checkpoint, not from `params.json`, drops the log's later rows, and stretches
the schedules to any new `steps`. If `progress.csv` was edited, it raises `FormatError`: move the file away to go on
with a new log.

If an iteration outlasts `checkpoint.grace`, its rollout is dropped and its episodes are cut, or its remaining gradient
steps are left out. A second Ctrl-C exits at once. On a full disk, training goes on with a warning, but the status is 1
if the first or the last save fails.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from rlbuffers.cli.checkpoint import Checkpoint
from rlbuffers.cli.config import Config, resumed_config
from rlbuffers.cli.display import echo, kernel_status, warn
from rlbuffers.cli.evaluation import evaluate
from rlbuffers.cli.learners import acting_policy, acts_live, choose_recipe, policy_info
from rlbuffers.cli.run_folder import RunFolder
from rlbuffers.cli.samplers import open_sampler
from rlbuffers.cli.signals import StopSignals, make_env_ignoring_sigterm
from rlbuffers.cli.task import Task, load_task, refuse_agents
from rlbuffers.cli.training import Training
from rlbuffers.core.errors import ConfigError
from rlbuffers.recipes.agent import Agent
from rlbuffers.recipes.settings import CloningSettings, PpoSettings
from rlbuffers.runs.names import RESTARTS
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.workers.worker import keep_freed_memory


def run(config: Config, out: str | None = None) -> None:
    """Start a run in the folder `out`, or in a new one under runs/."""
    if isinstance(config.learner, PpoSettings) and config.learner.overlap is None:
        # Where the policy runs in workers, collecting needs none of this process's time. The choice goes into the
        # checkpoints, so that a run that resumes with another kind of sampler goes on as it began.
        config = replace(config, learner=replace(config.learner, overlap=config.sampler.kind in ("cpu", "ray")))
    with contextlib.nullcontext() if out is None else RunFolder.create(out) as folder:
        _train(config, folder, None)


def resume(path: str, overrides: Sequence[str] = ()) -> None:
    """Continue the run in a folder from its newest checkpoint."""
    with RunFolder.open(path) as folder:
        *earlier, newest = folder.checkpoints()
        saved = Checkpoint(newest, f"To go on from {earlier[-1].name} instead, remove {newest}." if earlier else "")
        _train(resumed_config(saved.config, overrides), folder, saved)


def _train(config: Config, folder: RunFolder | None, saved: Checkpoint | None) -> None:
    settings, seed = config.learner, config.sampler.seed
    if isinstance(settings, CloningSettings) and settings.dataset:  # the run may be resumed from elsewhere
        dataset = os.path.abspath(os.path.expanduser(settings.dataset))
        config = replace(config, learner=replace(settings, dataset=dataset))
    with StopSignals() as signals, contextlib.ExitStack() as stack:
        task = load_task(config)
        _check_trainable(config, task)
        keep_freed_memory()
        torch.set_num_threads(settings.threads)
        torch.manual_seed(seed)
        agent, make_learner = choose_recipe(config, task, saved)
        sampler = stack.enter_context(_open_sampler(config, task, agent))
        agent.to(getattr(sampler, "device", "cpu"))
        learner = make_learner(sampler)
        # The default folder is made this late so that a mistake in the config leaves no folder behind.
        label = f"{config.env.id.split(':')[-1]}-{settings.algorithm}"
        folder = folder or stack.enter_context(RunFolder.create_default(label))

        weights = sum(parameter.numel() for parameter in agent.parameters() if parameter.requires_grad)
        echo(f"{config.env.id}: {settings.algorithm}, {type(agent).__name__} of {weights:,} weights")
        echo(f"{_describe(sampler)}; {kernel_status()}")
        echo(f"Checkpoints and the log are in {folder.name}")
        training = Training(config, folder, sampler, learner, saved, signals)
        training.run()
        if restarts := training.log.totals.get(RESTARTS):
            echo(f"Workers restarted: {restarts:,}")

        result = evaluate(config, sampler, agent)
    echo()
    echo(result)


def _check_trainable(config: Config, task: Task) -> None:
    refuse_agents(config, task, "train")
    if task.vector and task.vector.fixed_seeds:
        raise ConfigError(
            f"env.id: {config.env.id!r} gives an EnvPool, which cannot be seeded anew, so train has no unseen "
            "instances to compare on. Name a Gymnasium environment, single or vector."
        )
    if task.vector and task.vector.lags:
        raise ConfigError(
            f"env.id: {config.env.id!r} gives a vector environment whose columns lag, so train would get steps of "
            "ever older policies. Use same-step mode, or move its wrappers to the single environments."
        )


def _open_sampler(config: Config, task: Task, agent: Agent) -> Sampler:
    section, schema = config.sampler, {**task.schema, "policy_info": policy_info(config)}
    if section.kind != "serial":
        task = replace(task, make_env=partial(make_env_ignoring_sigterm, task.make_env, os.getpid()))
    elif section.timeout is not None or section.on_failure != "raise":
        warn("sampler.timeout and sampler.on_failure have no effect without workers. Set sampler.kind to cpu.")
    spec = BatchSpec(config.batch.T, config.batch.B)
    return open_sampler(section, task, acting_policy(section, agent), spec, schema, acts_live(config))


def _describe(sampler: Sampler) -> str:
    extras = [f"{name}={getattr(sampler, name)}" for name in ("actors", "workers", "device") if hasattr(sampler, name)]
    return ", ".join([type(sampler).__name__, f"T={sampler.spec.T}", f"B={sampler.spec.B}", *extras])
