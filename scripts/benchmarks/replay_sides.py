"""Each library's replay buffer, full and at its fastest settings, behind the same few verbs.

`draw()` gives a batch in the library's own form, `update(batch, priorities)` and `add(step, priorities)` take such
forms, and the conversions `columns(batch)` and `prepared(step)` stay outside the timing. One of
several writers first gives its name to `write_as(source)`.
"""

from __future__ import annotations

import importlib
import warnings
from functools import partial
from typing import Any

import numpy as np

import rlbuffers as rb
from benchmarks.guests import Unavailable, borrow
from benchmarks.replay_data import EPISODE, ROWS, STREAMS, Columns, priorities, transitions, vector_steps

BATCH, ALPHA, BETA = 256, 0.6, 0.4
WINDOWS, WINDOW = 32, 64


def peer(module: str) -> Any:
    """Import a library from the environment that scripts/bench makes for the peers."""
    borrow(module.partition(".")[0])
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(module)
    except Exception as error:
        raise Unavailable(f"importing it raised {type(error).__name__}: {error}") from error


class Table:
    def __init__(self, prioritized: bool = False, batch: int = BATCH, copies: int = 1, **options: Any) -> None:
        schema = {name: rb.Array(rows.shape[1:], rows.dtype) for name, rows in transitions().items()}
        table = rb.Table(schema, copies * ROWS, seed=0, **_selecting(prioritized), **options)
        for _ in range(copies):
            table.extend(transitions(), priorities(ROWS))
        self.draw, self.add, self._update = partial(table.sample, batch), table.extend, table.update_priorities

    def update(self, drawn: Any, values: np.ndarray) -> None:
        self._update(drawn.keys, values)

    def write_as(self, source: Any) -> None:
        pass

    def prepared(self, step: Columns) -> Any:
        return step

    def columns(self, drawn: Any) -> Any:
        return {**drawn.data._asdict(), "weights": drawn.weights}


class Replay(Table):
    """Filled by vector steps, as in training, so that an episode's steps lie apart; or else by whole episodes."""

    def __init__(self, prioritized: bool = False, batch: int = BATCH, by_episode: bool = False, **options: Any) -> None:
        schema = {"observation": rb.Array((17,), "float32"), "action": rb.Array((6,), "float32")}
        replay = rb.Replay(schema, ROWS + ROWS // EPISODE, seed=0, **_selecting(prioritized), **options)
        self.draw, self._add, self._update = partial(replay.sample, batch), replay.add, replay.update_priorities
        if by_episode:
            replay.extend({**transitions(), "truncated": np.zeros(ROWS, bool)})
        else:
            for step, values in zip(vector_steps(), priorities(ROWS).reshape(-1, STREAMS), strict=True):
                self.add(self.prepared(step), values)

    def add(self, step: Any, values: np.ndarray) -> None:
        self._add(*step, priorities=values)

    def write_as(self, source: Any) -> None:
        self._add = partial(self._add, source=str(source))

    def prepared(self, step: Columns) -> Any:
        return *step.values(), np.zeros(STREAMS, bool)


def _selecting(prioritized: bool) -> dict[str, Any]:
    return {"selector": rb.Prioritized(alpha=ALPHA, beta=BETA)} if prioritized else {}


class Cpprb:
    def __init__(self, prioritized: bool = False, shared: bool = False) -> None:
        cpprb, rows = peer("cpprb"), transitions()
        fields = {name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in rows.items()}
        if prioritized:
            kind = cpprb.MPPrioritizedReplayBuffer if shared else cpprb.PrioritizedReplayBuffer
            self._buffer = kind(ROWS, fields, alpha=ALPHA)
            self.add(rows, priorities(ROWS))
            self.draw = partial(self._buffer.sample, BATCH, BETA)
        else:
            self._buffer = cpprb.ReplayBuffer(ROWS, fields)
            self._buffer.add(**rows)
            self.draw = partial(self._buffer.sample, BATCH)

    def update(self, batch: Any, values: np.ndarray) -> None:
        self._buffer.update_priorities(batch["indexes"], values)

    def add(self, step: Columns, values: np.ndarray) -> None:
        self._buffer.add(priorities=values, **step)

    def write_as(self, source: Any) -> None:
        pass

    def prepared(self, step: Columns) -> Any:
        return step

    def columns(self, batch: Any) -> Any:
        return batch


class Tianshou:
    """Only its vector buffer takes several rows at once, and only its plain one draws without a loop."""

    NAMES = ("obs", "act", "rew", "obs_next", "terminated")

    def __init__(self, prioritized: bool = False, vector: bool = False) -> None:
        self._data = data = peer("tianshou.data")
        options = {"alpha": ALPHA, "beta": BETA, "weight_norm": False}  # its weights are scaled without that
        if vector:
            self._buffer = data.PrioritizedVectorReplayBuffer(ROWS, STREAMS, **options)
        else:
            self._buffer = data.PrioritizedReplayBuffer(ROWS, **options) if prioritized else data.ReplayBuffer(ROWS)
        self._buffer.set_batch(self.prepared(transitions()))
        if not vector:
            self._buffer._size = ROWS  # as its own from_data does, which cannot make a prioritised buffer
        if prioritized:
            self._buffer.update_weight(np.arange(ROWS), priorities(ROWS))
        self.draw = partial(self._buffer.sample, BATCH)

    def update(self, drawn: Any, values: np.ndarray) -> None:
        self._buffer.update_weight(drawn[1], values)

    def add(self, step: Any, values: np.ndarray) -> None:
        self._buffer.update_weight(self._buffer.add(step)[0], values)

    def prepared(self, step: Columns) -> Any:
        done = step["terminated"]
        columns = {name: column.copy() for name, column in zip(self.NAMES, step.values(), strict=True)}
        return self._data.Batch(**columns, truncated=np.zeros_like(done), done=done.copy())

    def columns(self, drawn: Any) -> Any:
        named = {ours: drawn[0][theirs] for ours, theirs in zip(transitions(), self.NAMES, strict=True)}
        return {**named, "weights": drawn[0].get("weight")}


class TorchRL:
    """Over a plain dict of tensors, which is faster than a TensorDict. For windows it is given the episodes' ends,
    caches them, and writes no markers."""

    def __init__(self, windows: bool = False) -> None:
        data, self._windows = peer("torchrl.data"), windows
        rows = {name: column.clone() for name, column in rb.to_torch(transitions()).items()}
        slices = {"slice_len": WINDOW, "ends": rows["terminated"], "truncated_key": None, "init_key": None}
        sampler = data.SliceSampler(**slices, cache_values=True) if windows else data.RandomSampler()
        buffer = data.ReplayBuffer(storage=data.TensorStorage(rows), sampler=sampler)
        self.draw = partial(buffer.sample, WINDOWS * WINDOW if windows else BATCH)

    def columns(self, batch: Any) -> Any:
        if not self._windows:
            return batch
        return {name: rows.unflatten(0, (WINDOWS, WINDOW)).transpose(0, 1) for name, rows in batch.items()}


class TorchRLByPriority:
    """It runs only in an environment whose torch loads TorchRL's compiled tree."""

    def __init__(self) -> None:
        from torchrl import data

        rows = {name: column.clone() for name, column in rb.to_torch(transitions()).items()}
        sampler = data.PrioritizedSampler(ROWS, ALPHA, BETA)
        self._buffer = data.ReplayBuffer(storage=data.TensorStorage(rows), sampler=sampler)
        self._buffer.update_priority(np.arange(ROWS), priorities(ROWS))
        self.draw = partial(self._buffer.sample, BATCH, return_info=True)

    def update(self, drawn: Any, values: np.ndarray) -> None:
        self._buffer.update_priority(drawn[1]["index"], values)

    def add(self, step: Any, values: np.ndarray) -> None:
        self._buffer.update_priority(self._buffer.extend(step), values)

    def prepared(self, step: Columns) -> Any:
        return rb.to_torch(step)

    def columns(self, drawn: Any) -> Any:
        return {**drawn[0], "weights": drawn[1]["priority_weight"]}


class Take:
    """Plain NumPy: random numbers, and `take` on each of five arrays. It checks nothing."""

    def __init__(self) -> None:
        self._columns = {name: column.copy() for name, column in transitions().items()}
        self._rng = np.random.default_rng(0)

    def draw(self) -> Columns:
        return self._taken(self._rng.integers(ROWS, size=BATCH))

    def _taken(self, rows: np.ndarray) -> Columns:
        return {name: column.take(rows, axis=0) for name, column in self._columns.items()}

    def columns(self, batch: Any) -> Any:
        return batch


class TakeDistinct(Take):
    def draw(self) -> Columns:
        return self._taken(self._rng.choice(ROWS, 100, replace=False))


class TakeWindows(Take):
    """It knows that all episodes have one length."""

    STARTS = EPISODE - WINDOW + 1

    def draw(self) -> Columns:
        episode, start = np.divmod(self._rng.integers(ROWS // EPISODE * self.STARTS, size=WINDOWS), self.STARTS)
        return self._taken(episode * EPISODE + start + np.arange(WINDOW)[:, None])


class TakeByPriority(Take):
    """A tree of sums with 16 children a node, descended for the whole batch at once. Weights are scaled by the
    batch's largest, which saves it a second tree."""

    def __init__(self) -> None:
        super().__init__()
        self._levels, self._next = [np.zeros((16**depth, 16)) for depth in range(5)], 0
        self.update({"rows": np.arange(ROWS)}, priorities(ROWS))

    def draw(self) -> Columns:
        left, rows = self._rng.random(BATCH) * self._levels[0].sum(), np.zeros(BATCH, np.int64)
        for level in self._levels:
            sums = level.take(rows, axis=0).cumsum(axis=1)
            passed = sums[:, :-1] <= left[:, None]
            left -= (sums[:, :-1] * passed).max(axis=1)
            rows = rows * 16 + passed.sum(axis=1)
        weights = self._levels[-1].take(rows) ** -BETA
        return {**self._taken(rows), "rows": rows, "weights": weights / weights.max()}

    def update(self, batch: Columns, values: np.ndarray) -> None:
        rows, sums = batch["rows"], values**ALPHA
        for level in reversed(self._levels):
            level.put(rows, sums)
            rows = rows >> 4
            sums = level.take(rows, axis=0).sum(axis=1)

    def add(self, step: Columns, values: np.ndarray) -> None:
        start, self._next = self._next, (self._next + STREAMS) % ROWS
        for name, column in self._columns.items():
            column[start : start + STREAMS] = step[name]
        self.update({"rows": np.arange(start, start + STREAMS)}, values)

    def prepared(self, step: Columns) -> Any:
        return step
