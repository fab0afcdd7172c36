"""What a full replay buffer takes, as a multiple of the bytes that it must hold."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil

import rlbuffers as rb
from benchmarks.checks import array_bytes, check
from benchmarks.replay_data import EPISODE, STREAMS
from benchmarks.workloads import FRAMES, WORKLOADS

CAPACITY = 50_000


def in_a_new_process(measure: Callable[..., dict[str, float]], *args: Any) -> dict[str, float]:
    """This one would reuse memory that the other rows have freed, and so seem to take none."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def atari(n_step: int) -> dict[str, float]:
    """Stacks of four frames from `STREAMS` environments, against one frame for each step that is held."""
    frames = np.random.default_rng(0).integers(256, size=(EPISODE + 1, *FRAMES[1:]), dtype=np.uint8)

    def stacks(steps: np.ndarray) -> np.ndarray:
        return frames[np.maximum(steps[:, None] + np.arange(1 - FRAMES[0], 1), 0)]

    before = _resident()
    schema = {"observation": rb.Array(FRAMES, "uint8"), "action": rb.Array((), "int64")}
    replay = rb.Replay(schema, CAPACITY, view=rb.Transitions(n_step=n_step), frame_stack=FRAMES[0], seed=0)
    rewards, never = np.ones(STREAMS, np.float32), np.zeros(STREAMS, bool)
    for t in range(CAPACITY // STREAMS + EPISODE):
        steps = np.full(STREAMS, t % EPISODE)
        replay.add(stacks(steps), steps, rewards, stacks(steps + 1), steps == EPISODE - 1, never)
    multiples = _multiples(replay, before, replay.stats()["rows"] * frames[0].nbytes)
    data = replay.sample(256).data
    check((data.observation == stacks(data.action)).all(), "frame_stack", "each stack is what was added")
    following = stacks(np.minimum(data.action + n_step, EPISODE))
    check((data.next_observation == following).all(), "frame_stack", "each successor is right")
    return multiples


def graphs() -> dict[str, float]:
    """Graphs of 34.5 nodes on average under a maximum of five times that, against their arrays' bytes."""
    env = WORKLOADS["graphs"].make_env()
    pool = [env.reset(seed=i)[0] for i in range(60)]
    sizes = np.array([array_bytes(graph) for graph in pool])
    graph = rb.Graph(rb.Array((8,), "float32"), rb.Array((2,), "float32"), max_nodes=173, max_edges=690)
    before = _resident()
    table = rb.Table({"graph": graph}, CAPACITY, packed_bytes=int(CAPACITY * sizes.mean()), seed=0)
    for _ in range(3 * CAPACITY // 2 // len(pool)):
        table.extend([{"graph": graph} for graph in pool])
    multiples = _multiples(table, before, np.resize(sizes[::-1], len(table)).sum())
    for row, given in zip(rb.unpad(table.get(table.keys()[-len(pool) :]).graph), pool, strict=True):
        check(all(map(np.array_equal, row.values(), given)), "packed_bytes", "each graph is what was added")
    return multiples


def _multiples(table: Any, before: int, payload: float) -> dict[str, float]:
    return {"resident": (_resident() - before) / payload, "stats()": table.stats()["nbytes"] / payload}


def _resident() -> int:
    return int(psutil.Process().memory_info().rss)
