"""`rlbuffers collect`: step a config's environment, and save exactly so many steps as a dataset.

`sampler.stagger` and `sampler.on_failure` are not used, since they would cut more episodes. `[learner]` and
`[checkpoint]` are only checked. The policy is looked for in the working directory too. The folder appears whole or not
at all, and what exceeds memory passes through a file beside it. Only a `Replay` keeps `policy_info` and vector rewards.
A vector environment's Minari dataset has no `env_spec`, so `recover_environment` does not work on it.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

from rlbuffers.cli.config import Config
from rlbuffers.cli.display import echo, warn
from rlbuffers.cli.samplers import Policy, open_sampler
from rlbuffers.cli.signals import StopSignals
from rlbuffers.cli.task import Task, import_callable, load_task, refuse_agents
from rlbuffers.cli.terminal import printable
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import format_bytes
from rlbuffers.datasets.inspection.summary import disk_bytes
from rlbuffers.datasets.minari.root import minari_place, minari_root
from rlbuffers.datasets.minari.writer import MinariWriter
from rlbuffers.datasets.output import DatasetFolder
from rlbuffers.datasets.progress import Report, progress_bar
from rlbuffers.datasets.recording import Recording
from rlbuffers.replay.replay import Replay
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.sampling.spec import BatchSpec


def run(config: Config, steps: int, out: str, format: str = "replay", policy: str | None = None) -> None:
    with StopSignals(), DatasetFolder(out) as folder, progress_bar() as report:
        task = load_task(config)
        refuse_agents(config, task, "collect")  # a Recording would not mark the agents of an episode that it cuts
        if task.seats:
            raise ConfigError(
                f"env.id: {config.env.id!r} is a turn-based game, whose rows are not one player's transitions, so "
                "collect does not take it. Give rollout.agents.streams() to a Replay, as docs/multi-agent.md shows."
            )
        if format == "minari" and "reward" in task.schema:
            raise ConfigError(
                f"env.id: {config.env.id!r} has vector rewards, and Minari has none. Use --format replay."
            )
        spaces = {"observation": task.observation_space, "action": task.action_space}
        minari = MinariWriter(task.schema, spaces, _env_spec(task)) if format == "minari" else None
        place = minari_place(out)
        if minari and place.problem:
            problem = f"Minari will not list {out}, and may then fail to list any dataset: {place.problem}"
            warn(printable(f"{problem}. Give --out a folder such as {minari_root() / 'namespace' / 'name-v0'}."))
        crops: Counter[str] = Counter()
        with _open_sampler(config, task, _policy(task, policy), steps) as sampler:
            recording = Recording(sampler.schema, steps, sampler.spec.B, folder.scratch)
            while recording.done < steps:
                recording.add(rollout := sampler.collect())
                crops.update(rollout.crops)
                report("Collecting", recording.done, steps)
        with folder.writing() as draft:
            report("Saving", 0, 1)
            if minari:
                minari.write(draft, recording.episodes(), place.dataset_id, policy or "random")
            else:
                _save_replay(recording, draft, folder.scratch, report)
        if minari:
            place.mark_namespaces()
    kind = "a Minari dataset" if minari else "a saved Replay"
    echo(
        f"Saved {steps:,} steps in {recording.count_episodes():,} episodes to {printable(out)}: {kind} of"
        f" {format_bytes(disk_bytes(folder.path))}{', in place of the dataset there' if folder.replaced else ''}."
    )
    for path, count in crops.items():
        echo(f"{printable(path)} was cropped {count:,} times.")
    if minari and "policy_info" in recording.schema:
        echo("policy_info was left out, since Minari has no place for it. --format replay keeps it.")
    for key, unused in (("stagger", config.sampler.stagger), ("on_failure", config.sampler.on_failure != "raise")):
        if unused:
            echo(f"sampler.{key} was not used, since it would cut episodes short.")


def _policy(task: Task, name: str | None) -> Policy | None:
    if name is not None:
        policy = import_callable("--policy", name)
        if policy is None or isinstance(policy, type):
            raise ConfigError(f"--policy must name a function or an object to call with each step, got {name!r}.")
        return policy
    return task.random_policy()


def _open_sampler(config: Config, task: Task, policy: Policy | None, steps: int) -> Sampler:
    """A sampler no larger than `steps` needs. It neither staggers nor restarts, since both cut episodes short."""
    section = replace(config.sampler, stagger=0, on_failure="raise")
    B = min(config.batch.B, math.ceil(steps / task.width) * task.width)
    spec = BatchSpec(min(config.batch.T, math.ceil(steps / B)), B)
    schema = {name: task.schema[name] for name in ("observation", "action", "env_info")}
    return open_sampler(section, task, policy, spec, schema)


def _env_spec(task: Task) -> str | None:
    """What Minari's `recover_environment` needs, where Gymnasium can put it in JSON."""
    if task.vector:  # its spec does not make one of its columns
        return None
    env = task.make_env()
    try:
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            return env.spec.to_json()
        return None
    finally:
        getattr(env, "close", lambda: None)()


def _save_replay(recording: Recording, folder: Path, scratch: Path, report: Report) -> None:
    in_memory = recording.leaves_memory_for_replay()
    path, packed_bytes = (None, None) if in_memory else (scratch / "table", recording.packed_bytes)
    capacity, done = recording.steps + recording.count_episodes(), 0
    with Replay(recording.schema, capacity, path=path, packed_bytes=packed_bytes) as replay:
        for rows in recording.blocks():
            replay.extend(rows)
            report("Saving", done := done + len(rows["reward"]), recording.steps)
        replay.save(folder)
