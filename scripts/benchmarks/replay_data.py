"""The transitions that every replay buffer is given, and checks of what comes back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from benchmarks.checks import check

ROWS, STREAMS, EPISODE = 1_000_000, 16, 500
Columns = dict[str, np.ndarray]


@cache
def transitions() -> Columns:
    """`ROWS` steps, episode after episode. An observation's first number is its row's, which the checks rely on."""
    rng = np.random.default_rng(0)
    observation = rng.random((ROWS, 17), np.float32)
    observation[:, 0] = np.arange(ROWS)
    terminated = np.arange(ROWS) % EPISODE == EPISODE - 1
    following = np.roll(observation, -1, axis=0)
    following[terminated] = -observation[terminated]
    return {
        "observation": observation,
        "action": rng.random((ROWS, 6), np.float32),
        "reward": rng.random(ROWS, np.float32),
        "next_observation": following,
        "terminated": terminated,
    }


def priorities(count: int) -> np.ndarray:
    return np.random.default_rng(count).uniform(0.1, 2, count).astype(np.float32)


def vector_steps(count: int = ROWS // STREAMS) -> Iterator[Columns]:
    """The same transitions as `STREAMS` environments would give them, one step of each at a time."""
    streams = {name: rows.reshape(STREAMS, -1, *rows.shape[1:])[:, :count] for name, rows in transitions().items()}
    by_time = {name: rows.swapaxes(0, 1).copy() for name, rows in streams.items()}
    return ({name: rows[t] for name, rows in by_time.items()} for t in range(count))


def checked_rows(side: str, batch: Mapping[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    """The numbers of the rows in a batch, once every field has been compared with what was stored."""
    rows = np.asarray(batch["observation"])[..., 0].astype(np.int64)
    check(rows.shape == shape, side, f"its batch is {shape}")
    for name, stored in transitions().items():
        came, expected = np.asarray(batch[name]), stored[rows]
        check(came.size == expected.size and (came.reshape(expected.shape) == expected).all(), side, f"{name} is right")
    return rows
