"""The scale suite's cases for replay, saves and datasets. Files go in the current folder."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import rlbuffers as rb

CAPACITY, BATCH = 100_000, 256
GOALS = dict.fromkeys(("observation", "achieved_goal", "desired_goal"), rb.Array((4,)))
SCHEMA = {"observation": GOALS, "action": rb.Array((4,))}
ACROSS, HINDSIGHT = rb.Windows(64, across_episodes=True), rb.Hindsight(lambda achieved, goal, _: goal[..., 0])


def _steps(count: int, length: int) -> dict[str, Any]:
    """Steps of one stream, in episodes of `length`."""
    zeros, ended = np.zeros((count, 4), np.float32), np.arange(count) % length == length - 1
    observation = dict.fromkeys(GOALS, zeros)
    steps = {"observation": observation, "action": zeros, "reward": np.zeros(count, np.float32)}
    return steps | {"next_observation": observation, "terminated": ended, "truncated": np.zeros(count, bool)}


def _full(capacity: int = CAPACITY, length: int = 100, **options: Any) -> rb.Replay:
    replay, steps = rb.Replay(SCHEMA, capacity, seed=0, **options), _steps(10_000, length)
    for _ in range(capacity // 10_000):
        replay.extend(steps)
    return replay


def adds(capacity: int = CAPACITY, width: int = 16, sources: int = 1, length: int = 100) -> Iterator[Any]:
    """Each source in turn adds a step. Its columns' episodes end at different steps."""
    replay, step = _full(capacity, selector=rb.Prioritized()), _steps(width, 1)
    ends = [np.arange(t, t + width) % length == length - 1 for t in range(length)]
    calls = ((source, ended) for ended in itertools.cycle(ends) for source in range(sources))

    def job(count: int = 100) -> None:
        for source, ended in itertools.islice(calls, count):
            replay.add(**step | {"terminated": ended}, source=source)

    job(2 * sources)
    yield job, 100 * width


def draws(capacity: int = CAPACITY, length: int = 100, n: int = BATCH, **options: Any) -> Iterator[Any]:
    replay = _full(capacity, length, **options)
    for _ in range(capacity // 4000):  # `Hindsight` indexes each episode when it first meets it
        replay.sample(n)
    yield partial(replay.sample, n), replay.sample(n).data.reward.size


def draws_among_adds(length: int) -> Iterator[Any]:
    """`Hindsight` while episodes are still open, and old ones are evicted."""
    replay, step, clock = _full(length=length, view=HINDSIGHT), _steps(16, 1), itertools.count(1)

    def job() -> None:
        for _ in range(100):
            replay.add(**step | {"terminated": (np.arange(16) * length // 16 + next(clock)) % length == 0})
        for _ in range(10):
            replay.sample(BATCH)

    for _ in range(length // 100):
        job()
    yield job, 10 * BATCH


def updates(capacity: int = CAPACITY, n: int = BATCH) -> Iterator[Any]:
    replay, actions = _full(capacity, selector=rb.Prioritized()), np.ones((n, 4), np.float32)

    def job() -> None:
        replay.update(keys := replay.sample(n).keys, action=actions)
        replay.update_priorities(keys, 2.0)

    yield job, n


def varying(capacity: int, field: Any, rows: Any, **options: Any) -> Iterator[Any]:
    """Adds to a full table whose rows lie in a heap, and draws as many."""
    table = rb.Table({"x": field}, capacity, seed=0, **options)
    for _ in range(capacity // len(rows) + 1):
        table.extend({"x": rows})
    yield lambda: (table.extend({"x": rows}), table.sample(len(rows))), len(rows)


def saves(capacity: int = CAPACITY, length: int = 100) -> Iterator[Any]:
    replay = _full(capacity, length, selector=rb.Prioritized())
    yield lambda: (replay.save("saved"), rb.load("saved")), len(replay)


def d4rl(count: int, length: int) -> Iterator[Any]:
    with h5py.File("data.hdf5", "w") as file:
        for name, shape in {"observations": (17,), "actions": (6,), "rewards": ()}.items():
            file[name] = np.random.default_rng(0).random((count, *shape), np.float32)
        file["terminals"], file["timeouts"] = np.zeros(count, bool), np.arange(count) % length == length - 1
    yield partial(rb.load_dataset, "data.hdf5", progress=False), count


def minari(count: int, length: int) -> Iterator[Any]:
    (data := Path("minari/data")).mkdir(parents=True)
    box = json.dumps({"type": "Box", "dtype": "float32", "shape": [4], "low": [0] * 4, "high": [1] * 4})
    counts = {"total_episodes": count, "total_steps": count * length, "data_format": "hdf5"}
    (data / "metadata.json").write_text(json.dumps({"observation_space": box, "action_space": box, **counts}))
    rows, ended = np.zeros((length + 1, 4), np.float32), np.arange(length) == length - 1
    episode = {"observations": rows, "actions": rows[1:], "rewards": rows[1:, 0]}
    episode |= {"terminations": ended, "truncations": np.zeros(length, bool)}
    with h5py.File(data / "main_data.hdf5", "w") as file:
        for number, name in itertools.product(range(count), episode):
            file[f"episode_{number}/{name}"] = episode[name]
    yield partial(rb.load_dataset, "minari", progress=False), count * length


def robomimic(count: int) -> Iterator[Any]:
    with h5py.File("demos.hdf5", "w") as file:
        for demo, name in itertools.product(range(count), ("actions", "obs/state")):
            file[f"data/demo_{demo}/{name}"] = np.zeros((100, 7), np.float32)
    yield partial(rb.load_dataset, "demos.hdf5", progress=False), count * 100


_FRAMES = np.random.default_rng(0).integers(256, size=(32, 8, 8), dtype=np.uint8).repeat(10, 1).repeat(10, 2)
_TOKENS = [np.arange(size) for size in range(1, 257)]

ROWS = {
    "tables": {
        "add, capacity 100,000": lambda k: adds(CAPACITY * k),
        "add, 64 columns": lambda k: adds(width=64 * k),
        "add, 2,000 sources": lambda k: adds(1_000_000, width=1, sources=2000 * k),
        "draw, capacity 100,000": lambda k: draws(CAPACITY * k),
        "draw under Epochs, capacity 100,000": lambda k: draws(CAPACITY * k, selector=rb.Epochs()),
        "Episodes, 1,000 of them": lambda k: draws(CAPACITY * k, n=16, view=rb.Episodes()),
        "Episodes, 100 steps each": lambda k: draws(length=100 * k, n=16, view=rb.Episodes()),
        "windows across episodes, 5,000 of them": lambda k: draws(CAPACITY * k, 20, 32, view=ACROSS),
        "Hindsight, capacity 100,000": lambda k: draws(CAPACITY * k, view=HINDSIGHT),
        "Hindsight among adds, 100 steps each": lambda k: draws_among_adds(100 * k),
        "update, capacity 100,000": lambda k: updates(CAPACITY * k),
        "update, 256 keys": lambda k: updates(n=BATCH * k),
        "lz4, capacity 5,000": lambda k: varying(5000 * k, rb.Array((80, 80), "uint8"), _FRAMES, compress="lz4"),
        "no maximum, capacity 10,000": lambda k: varying(10_000 * k, rb.Ragged(None, "int64"), _TOKENS),
    },
    "files": {
        "save and load, capacity 50,000": lambda k: saves(50_000 * k),
        "D4RL, 50 episodes": lambda k: d4rl(50_000 * k, 1000),
        "D4RL, 5,000 episodes": lambda k: d4rl(50_000 * k, 10),
        "Minari, 10 episodes": lambda k: minari(10 * k, 100),
        "Minari, 500 steps each": lambda k: minari(10, 500 * k),
        "robomimic, 20 demos": lambda k: robomimic(20 * k),
    },
}
