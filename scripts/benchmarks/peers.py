"""What the samplers are measured against: the bare-loop limit, and Gymnasium's vector environments."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from benchmarks.checks import Collected, Collector
from benchmarks.machine import usable_cpus
from benchmarks.timing import Side, repeated
from benchmarks.workloads import T, Workload

Act = Callable[[Any], np.ndarray]  # a step's actions from its stored observations
MODES = {"same-step": gym.vector.AutoresetMode.SAME_STEP, "next-step": gym.vector.AutoresetMode.NEXT_STEP}
_LINE = 16  # counters lie this many int32 apart, in a cache line each


@contextlib.contextmanager
def limit(workload: Workload, copy_rows: int = 0, in_step: bool = False) -> Iterator[Side]:
    """The environments in a bare loop, on one pinned process a core that never meets the others.

    With `copy_rows`, each observation is also copied once, into a private array of that many steps. With `in_step`, the
    processes do meet this one after every step, by polling counters in shared memory, and still store nothing.
    """
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    cpus, pickled = usable_cpus()[: workload.B], cloudpickle.dumps(workload)
    counters = context.RawArray("i", _LINE * (1 + len(cpus)))  # the steps allowed, then those that each process took
    places = range(_LINE, len(counters), _LINE)
    for cpu, place, columns in zip(cpus, places, np.array_split(range(workload.B), len(cpus)), strict=True):
        ours, theirs = context.Pipe()
        args = (theirs, pickled, columns.tolist(), copy_rows, cpu, counters if in_step else None, place)
        processes.append(context.Process(target=_bare_loop, args=args))
        processes[-1].start()
        pipes.append(ours)

    def side(rollouts: int) -> None:
        counters[:] = [0] * len(counters)
        for pipe in pipes:
            pipe.send(rollouts)
        for t in range(rollouts * T if in_step else 0):
            counters[0] = t + 1
            for place in places:
                while counters[place] <= t:
                    os.sched_yield()
        for pipe in pipes:
            pipe.recv()

    try:
        for pipe in pipes:
            pipe.recv()  # so that a process which failed to start raises here, and is not polled for ever
        yield side
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextlib.contextmanager
def limit_by_rollouts(workload: Workload) -> Iterator[Side]:
    """The limit, whose processes wait for the slowest after each rollout, as those of any sampler must."""
    with limit(workload) as side:
        yield repeated(lambda: side(1))


def _bare_loop(
    pipe: Any, pickled: bytes, columns: list[int], copy_rows: int, cpu: int, counters: Any, place: int
) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cpu})
    workload = cloudpickle.loads(pickled)
    envs, action = [workload.make_env() for _ in columns], workload.action[()]
    examples = [env.reset(seed=seed)[0] for seed, env in zip(columns, envs, strict=True)]
    rows = [list(row) for row in np.stack([examples] * copy_rows)] if copy_rows else []
    while True:
        pipe.send(None)
        for t in range(pipe.recv() * T):
            while counters and counters[0] <= t:
                os.sched_yield()
            if rows:
                for env, slot in zip(envs, rows[t % copy_rows], strict=True):
                    observation, _, terminated, truncated, _ = env.step(action)
                    slot[...] = env.reset()[0] if terminated or truncated else observation
            else:
                for env in envs:
                    _, _, terminated, truncated, _ = env.step(action)
                    if terminated or truncated:
                        env.reset()
            if counters:
                counters[place] = t + 1


def gymnasium_sides(
    kind: str, workload: Workload, act: Act | None = None
) -> dict[str, AbstractContextManager[Collector]]:
    """Gymnasium's "Sync" or "Async" vector environment, in both autoreset modes where they differ in speed."""
    if not workload.short_episodes:
        return {kind: gymnasium(kind, workload, act)}
    return {f"{kind}: {mode}": gymnasium(kind, workload, act, mode) for mode in MODES}


def gymnasium(
    kind: str, workload: Workload, act: Act | None = None, mode: str = "same-step", start_method: str = "forkserver"
) -> AbstractContextManager[Collector]:
    """Gymnasium's "Sync" or "Async" vector environment, with no copy that it can spare."""
    options: dict[str, Any] = {"copy": False}
    if kind == "Async":
        multiprocessing.set_forkserver_preload([__name__])  # or each of the B workers imports Gymnasium anew
        options |= {"shared_memory": not workload.maxima, "context": start_method}  # it cannot share graphs
    return filling(getattr(gym.vector, f"{kind}VectorEnv"), workload.make_peer_env, workload, act, mode, **options)


@contextlib.contextmanager
def filling(
    kind: Any, make_env: Any, workload: Workload, act: Act | None = None, mode: str = "same-step", **options: Any
) -> Iterator[Collector]:
    """A vector environment whose results are copied into a preallocated rollout."""
    envs = kind([make_env] * workload.B, autoreset_mode=MODES[mode], **options)
    observation, fixed = envs.reset(seed=0)[0], workload.actions
    stored = PaddedGraphs(workload) if workload.maxima else np.zeros((T, *observation.shape), observation.dtype)
    actions, rewards = np.zeros((T, *fixed.shape), fixed.dtype), np.zeros((T, workload.B), np.float32)
    terminated, truncated = np.zeros((2, T, workload.B), bool)

    def rollout() -> None:
        nonlocal observation
        for t in range(T):
            stored[t] = observation
            actions[t] = action = fixed if act is None else act(stored[t])
            observation, rewards[t], terminated[t], truncated[t], _ = envs.step(action)

    def last() -> Collected:
        seen = stored.sizes() if isinstance(stored, PaddedGraphs) else stored
        return Collected(seen, actions, rewards, terminated | truncated, reset_steps=mode == "next-step")

    with contextlib.closing(envs):
        yield Collector(repeated(rollout), last, stored)


class PaddedGraphs:
    """What a user of Gymnasium writes by hand: [T, B] graphs, padded with zeros in arrays that were made in advance."""

    def __init__(self, workload: Workload) -> None:
        B, nodes, edges = workload.B, workload.maxima["max_nodes"], workload.maxima["max_edges"]
        self._nodes, self._edges = np.zeros((T, B, nodes, 8), np.float32), np.zeros((T, B, edges, 2), np.float32)
        self._links = np.zeros((T, B, edges, 2), np.int32)
        self._node_counts, self._edge_counts = np.zeros((2, T, B), np.int32)

    def __getitem__(self, t: int) -> tuple[np.ndarray, ...]:
        return self._nodes[t], self._edges[t], self._links[t], self._node_counts[t], self._edge_counts[t]

    def __setitem__(self, t: int, graphs: Any) -> None:
        nodes, edges, links, node_counts, edge_counts = self[t]
        for part in (nodes, edges, links):
            part.fill(0)  # at once, which is quicker than clearing the rest of each row
        for b, (own_nodes, own_edges, own_links) in enumerate(graphs):
            node_counts[b] = node_count = len(own_nodes)
            edge_counts[b] = edge_count = len(own_edges)
            nodes[b, :node_count] = own_nodes
            edges[b, :edge_count] = own_edges
            links[b, :edge_count] = own_links

    def sizes(self) -> np.ndarray:
        return np.stack([self._node_counts, self._edge_counts], -1)
