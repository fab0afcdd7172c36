"""A sampler over a vector environment, beside that environment in a bare loop that stores nothing."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import rlbuffers as rb
from benchmarks.results import Results
from benchmarks.script import from_script
from benchmarks.timing import Timing, progress, repeated
from benchmarks.workloads import T, policies

TARGET = 0.9
DRAWN_STEPS = T - 3  # of actions, which then repeat out of step with the rollouts


def _cartpole(vectorization: str, B: int, mode: str | None = None) -> Any:
    return gym.make_vec("CartPole-v1", B, vectorization, vector_kwargs=mode and {"autoreset_mode": mode})


def _pong() -> Any:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", 16)


def _envpool(name: str, B: int) -> Any:
    import envpool

    return envpool.make_gymnasium(name, num_envs=B)


def _lagging(make_env: Callable[[], Any]) -> Any:
    env = make_env()
    env.resets_partially = False
    return env


SOURCES: dict[str, dict[str, Callable[[], Any]]] = {
    "sync": {
        "Sync CartPole, next-step": partial(_cartpole, "sync", 64, "NextStep"),
        "Sync CartPole, same-step": partial(_cartpole, "sync", 64, "SameStep"),
        "Sync CartPole, lagging": partial(_lagging, partial(_cartpole, "sync", 64, "NextStep")),
    },
    "async": {
        "Async CartPole, next-step": partial(_cartpole, "async", 8, "NextStep"),
        "Async CartPole, same-step": partial(_cartpole, "async", 8, "SameStep"),
        "Async CartPole, lagging": partial(_lagging, partial(_cartpole, "async", 8, "NextStep")),
    },
    "native": {
        "native CartPole": partial(_cartpole, "vector_entry_point", 64),
        "native CartPole, lagging": partial(_lagging, partial(_cartpole, "vector_entry_point", 64)),
    },
    "ale": {"ale-py Pong": _pong},
    "envpool": {
        "EnvPool CartPole": partial(_envpool, "CartPole-v1", 64),
        "EnvPool CartPole, lagging": partial(_lagging, partial(_envpool, "CartPole-v1", 64)),
        "EnvPool HalfCheetah": partial(_envpool, "HalfCheetah-v4", 32),
        "EnvPool Pong": partial(_envpool, "Pong-v5", 16),
    },
}


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results = Results(notes=["Actions are random. The bare loop's steps that are spent on a reset do not count."])
    warnings.filterwarnings("ignore", "Env .* steps ahead")
    for row in only or SOURCES:
        for name, make_env in SOURCES[row].items():
            progress(name)
            try:
                _race(results, name, make_env, timing)
            except ModuleNotFoundError as error:
                results.absent[name] = f"{error.name} is not installed"
    return results


def _race(results: Results, name: str, make_env: Callable[[], Any], timing: Timing) -> None:
    with contextlib.closing(make_env()) as bare, contextlib.closing(make_env()) as source:
        B, draw = bare.num_envs, policies.RandomActions(bare, DRAWN_STEPS)
        if isinstance(bare, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            bare.copy = False
        bare.reset()

        def steps() -> None:
            for _ in range(T):
                bare.step(draw())

        policy = from_script(policies.RandomActions(source, DRAWN_STEPS))
        with rb.SerialSampler(source, policy, rb.BatchSpec(T, B), seed=0) as sampler:
            rates = timing.race({"bare": repeated(steps), "SerialSampler": repeated(sampler.collect)})
        if "same-step" not in name:
            rates["bare"] *= 1 - np.mean([np.logical_or(*bare.step(draw())[2:4]) for _ in range(T)])
    results.show("thousand steps a second", f"{name}, B = {B}", {s: r * T * B / 1000 for s, r in rates.items()})
    results.compare(f"{name}: SerialSampler / bare", rates["SerialSampler"], rates["bare"], TARGET)
