"""`rlbuffers tune`: try the samplers on a config's own environment and policy, and name the fastest.

It tries several worker counts, with and without pinning, groups and CUDA graphs, and times collection alone. Each is
shown against a limit that counts only the time in `step` and `reset`, on every core, under random actions. A vector
environment has no such limit, and gets at most one worker for each instance.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from rlbuffers.buffers.storage import samples_schema
from rlbuffers.cli.config import Config, SamplerSection
from rlbuffers.cli.display import echo, kernel_status
from rlbuffers.cli.learners import acting_policy, acts_live, choose_recipe, policy_info
from rlbuffers.cli.samplers import Policy, open_sampler
from rlbuffers.cli.task import Task, load_task, refuse_agents
from rlbuffers.cli.terminal import printable
from rlbuffers.core.errors import RLBuffersError
from rlbuffers.core.machine import usable_cores
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.sampling.spec import BatchSpec, split
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import has_spans

Trial = dict[str, Any]  # keys of the [sampler] table

_UNTUNED: Trial = {"pin": False, "groups": 1, "cuda_graph": False}  # unless a trial says otherwise


def run(config: Config, seconds: float) -> None:
    task, spec = load_task(config), BatchSpec(config.batch.T, config.batch.B)
    refuse_agents(config, task, "tune")
    torch.set_num_threads(config.learner.threads)
    torch.manual_seed(config.sampler.seed)
    agent, _ = choose_recipe(config, task, None)
    schema = {**task.schema, "policy_info": policy_info(config)}
    baseline = replace(config.sampler, **_UNTUNED, on_failure="raise")
    cores, device = usable_cores(), config.sampler.device or ("cuda" if torch.cuda.is_available() else "cpu")
    echo(
        printable(f"{config.env.id}: {type(agent).__name__}, T={spec.T}, B={spec.B}; {cores} cores, {kernel_status()}")
    )

    fixed_shapes = not has_spans(as_field(samples_schema(schema)).layout(Site()))
    candidates = list(trials(cores, spec.B // task.width, device, cuda_graphs=fixed_shapes))
    width = max(len(_trial_label(trial)) for trial in candidates)
    # A sampler reaches into a vector environment to reset columns, which a timing wrapper would miss or prevent.
    limit = None if task.vector else _env_only_rate(baseline, task, agent.random_policy, spec, cores, seconds)
    echo(f"\n{'':{width}}  {'steps/s':>10}" + ("  of the limit" if limit else ""))
    if limit:
        echo(f"{'the limit: environments alone':{width}}  {limit:10,.0f}")
    best_rate = 0.0
    best: Trial = {}
    for trial in candidates:
        try:
            agent.to(trial.get("device", "cpu"))
            section = replace(baseline, **trial)
            with open_sampler(section, task, acting_policy(section, agent), spec, schema, acts_live(config)) as sampler:
                rate = _sampler_rate(sampler, seconds)
        except (RLBuffersError, RuntimeError) as error:
            if not best:  # the serial sampler has failed, so the fault is the task's
                raise
            echo(f"{_trial_label(trial):{width}}  failed: {printable(str(error).strip().splitlines()[0])}")
        else:
            echo(f"{_trial_label(trial):{width}}  {rate:10,.0f}" + (f"  {rate / limit:12.0%}" if limit else ""))
            if rate > best_rate:
                best_rate, best = rate, trial
    lines = [f"{key} = {_toml(value)}" for key, value in _sampler_table(config.sampler, best).items()]
    echo("\n".join(["", "# The fastest, to put in place of the config's own table:", "[sampler]", *lines]))


def _sampler_table(section: SamplerSection, best: Trial) -> Trial:
    """`best`, and then each other key that the config has set, such as its seed."""
    defaults, tuned = asdict(SamplerSection()), _UNTUNED | best
    return best | {key: tuned.get(key, value) for key, value in asdict(section).items() if value != defaults[key]}


def trials(cores: int, B: int, device: str, cuda_graphs: bool = True) -> Iterator[Trial]:
    """The settings worth trying. A `GpuSampler`'s caller is busy too, so some trials leave a core for the caller."""
    yield {"kind": "serial"}
    for workers in sorted({min(count, B) for count in (cores // 4, cores // 2, cores) if count > 1}):
        yield {"kind": "cpu", "workers": workers}
    if cores > 1 and B > 1:
        yield {"kind": "cpu", "workers": min(cores, B), "pin": True}
    for workers in sorted({min(count, B) for count in (cores // 2, cores - 1, cores) if count}):
        for groups in (1, 2)[:B]:
            trial = {"kind": "gpu", "device": device, "workers": workers, "groups": groups}
            yield from [trial, {**trial, "cuda_graph": True}] if cuda_graphs and device.startswith("cuda") else [trial]


class _TimedEnv:
    """An environment that adds up the time inside its own `step` and `reset`."""

    def __init__(self, make_env: Callable[[], Any]) -> None:
        self._env, self._seconds = make_env(), 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_env"], name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name)

    def step(self, action: Any) -> Any:
        start = time.perf_counter()
        result = self._env.step(action)
        self._seconds += time.perf_counter() - start
        return result

    def reset(self, **options: Any) -> Any:
        start = time.perf_counter()
        result = self._env.reset(**options)
        self._seconds += time.perf_counter() - start
        return result

    def take_seconds(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds


def _env_only_rate(
    section: SamplerSection, task: Task, policy: Policy | None, spec: BatchSpec, cores: int, seconds: float
) -> float:
    """Steps a second if only the environments took time, on every core at once.

    A sampler steps them, because a bare loop of fixed actions would fail in environments that take only legal actions.
    """
    workers = min(cores, spec.B)
    timed = replace(task, make_env=partial(_TimedEnv, task.make_env))
    with open_sampler(replace(section, kind="cpu", workers=workers), timed, policy, spec, task.schema) as sampler:
        sampler.collect()
        sampler.call("take_seconds")
        rollouts, _ = _collect_for(sampler, seconds)
        env_seconds = sampler.call("take_seconds")
    steps = rollouts * spec.T
    return sum(steps * len(envs) / sum(env_seconds[b] for b in envs) for envs in split(range(spec.B), workers))


def _sampler_rate(sampler: Sampler, seconds: float) -> float:
    sampler.collect()  # which compiles the write plan and warms the caches
    rollouts, elapsed = _collect_for(sampler, seconds)
    return rollouts * sampler.spec.size / elapsed


def _collect_for(sampler: Sampler, seconds: float) -> tuple[int, float]:
    """Collect at least one rollout, for about `seconds`. Returns the rollouts and the seconds that they took."""
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        sampler.collect()
        count += 1
    return count, time.perf_counter() - start


def _trial_label(trial: Trial) -> str:
    return " ".join(f"{key}={_toml(value)}" for key, value in trial.items()).replace('"', "")


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # a string, a number or a bool is the same in both
