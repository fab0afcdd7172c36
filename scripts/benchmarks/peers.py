"""What the samplers are measured against: the bare-loop limit, and Gymnasium's vector environments."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

import rlbuffers as rb
from benchmarks.checks import Collected, Collector
from benchmarks.timing import Side, repeated
from benchmarks.workloads import T, Workload
from rlbuffers import native
from rlbuffers.core.machine import allowed_cpus, usable_cores
from rlbuffers.sampling.spec import split

_PATIENCE = 0.0, 2e-3, 60.0  # seconds of spinning, of yielding the core, and in all


@contextlib.contextmanager
def limit(workload: Workload, copy_rows: int = 0, in_step: bool = False) -> Iterator[Side]:
    """The environments in a bare loop, on one pinned process a core that never meets the others.

    With `copy_rows`, each observation is also copied once, into a private array of that many steps. With `in_step`, the
    processes do meet this one after every step, through the samplers' flags, and still store nothing.
    """
    flags = rb.allocate(rb.Array(native.FLAG_WIDTH, "int32"), 1 + usable_cores(), shared=True)
    go, done = flags[:1], flags[1:]
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for i, (cpu, columns) in enumerate(zip(allowed_cpus(), split(range(workload.B), usable_cores()), strict=False)):
        meeting = (go, done[i : i + 1]) if in_step else None
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_bare_loop, args=(theirs, workload, columns, copy_rows, cpu, meeting)))
        processes[-1].start()
        pipes.append(ours)

    def side(rollouts: int) -> None:
        flags[:] = 0
        for pipe in pipes:
            pipe.send(rollouts)
        for t in range(rollouts * T if in_step else 0):
            native.post(go, t + 1)
            native.wait(done[: len(pipes)], t + 1, *_PATIENCE)
        for pipe in pipes:
            pipe.recv()

    try:
        yield side
    finally:
        for process in processes:
            process.kill()
            process.join()


def _bare_loop(pipe: Any, workload: Workload, columns: range, copy_rows: int, cpu: int, meeting: Any) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cpu})
    envs, action = [workload.make_env() for _ in columns], workload.action[()]
    examples = [env.reset(seed=seed)[0] for seed, env in zip(columns, envs, strict=True)]
    rows = [list(row) for row in np.stack([examples] * copy_rows)] if copy_rows else []
    while True:
        for t in range(pipe.recv() * T):
            if meeting:
                native.wait(meeting[0], t + 1, *_PATIENCE)
            if rows:
                for env, slot in zip(envs, rows[t % copy_rows], strict=True):
                    observation, _, terminated, truncated, _ = env.step(action)
                    slot[...] = env.reset()[0] if terminated or truncated else observation
            else:
                for env in envs:
                    _, _, terminated, truncated, _ = env.step(action)
                    if terminated or truncated:
                        env.reset()
            if meeting:
                native.post(meeting[1], t + 1)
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
