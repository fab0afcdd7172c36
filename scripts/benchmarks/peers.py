"""What the samplers are measured against: the bare-loop limit, and Gymnasium's vector environments."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.checks import Collected, Collector
from benchmarks.timing import Side, repeated
from benchmarks.workloads import T, Workload
from rlbuffers.core.machine import allowed_cpus, usable_cores
from rlbuffers.sampling.spec import split


@contextlib.contextmanager
def limit(workload: Workload, copy_rows: int = 0) -> Iterator[Side]:
    """The environments in a bare loop, on one pinned process a core that never meets the others.

    With `copy_rows`, each observation is also copied once, into a private array of that many steps.
    """
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for cpu, columns in zip(allowed_cpus(), split(range(workload.B), usable_cores()), strict=False):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_bare_loop, args=(theirs, workload, columns, copy_rows, cpu)))
        processes[-1].start()
        pipes.append(ours)

    def side(rollouts: int) -> None:
        for pipe in pipes:
            pipe.send(rollouts)
        for pipe in pipes:
            pipe.recv()

    try:
        yield side
    finally:
        for process in processes:
            process.kill()
            process.join()


def _bare_loop(pipe: Any, workload: Workload, columns: range, copy_rows: int, cpu: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cpu})
    envs, action = [workload.make_env() for _ in columns], workload.action[()]
    examples = [env.reset(seed=seed)[0] for seed, env in zip(columns, envs, strict=True)]
    rows = [list(row) for row in np.stack([examples] * copy_rows)] if copy_rows else []
    while True:
        for t in range(pipe.recv() * T):
            if rows:
                for env, slot in zip(envs, rows[t % copy_rows], strict=True):
                    observation, _, terminated, truncated, _ = env.step(action)
                    slot[...] = env.reset()[0] if terminated or truncated else observation
            else:
                for env in envs:
                    _, _, terminated, truncated, _ = env.step(action)
                    if terminated or truncated:
                        env.reset()
        pipe.send(None)


def vector_env(
    workload: Workload, asynchronous: bool, act: Callable[[Any], Any] | None = None, start_method: str = "forkserver"
) -> contextlib.AbstractContextManager[Collector]:
    """Gymnasium's own vector environments."""
    if not asynchronous:
        return filling(gym.vector.SyncVectorEnv, workload, act)
    multiprocessing.set_forkserver_preload([__name__])  # or each of the B workers imports Gymnasium anew
    return filling(gym.vector.AsyncVectorEnv, workload, act, shared_memory=not workload.maxima, context=start_method)


@contextlib.contextmanager
def filling(
    kind: Any, workload: Workload, act: Callable[[Any], Any] | None = None, **options: Any
) -> Iterator[Collector]:
    """A vector environment in same-step mode, copied into a preallocated rollout. Graphs are kept unpadded."""
    ragged, mode = bool(workload.maxima), gym.vector.AutoresetMode.SAME_STEP
    envs = kind([workload.make_env] * workload.B, copy=ragged, autoreset_mode=mode, **options)
    observation, fixed = envs.reset(seed=0)[0], workload.actions
    observations: Any = [None] * T if ragged else np.zeros((T, *observation.shape), observation.dtype)
    actions, rewards = np.zeros((T, *fixed.shape), fixed.dtype), np.zeros((T, workload.B), np.float32)
    terminated, truncated = np.zeros((2, T, workload.B), bool)

    def rollout() -> None:
        nonlocal observation
        for t in range(T):
            observations[t] = observation
            actions[t] = action = fixed if act is None else act(observation)
            observation, rewards[t], terminated[t], truncated[t], _ = envs.step(action)

    def last() -> Collected:
        seen = [[(len(g.nodes), len(g.edge_links)) for g in row] for row in observations] if ragged else observations
        return Collected(np.asarray(seen), actions, rewards, terminated | truncated)

    with contextlib.closing(envs):
        yield Collector(repeated(rollout), last, observations)
