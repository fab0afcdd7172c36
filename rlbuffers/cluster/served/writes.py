"""A batch on its way to a served table. The writer checks and packs it, so the table has only to store it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers.cluster.wire import Packed, Wire
from rlbuffers.core.tree import Columns, leaves
from rlbuffers.replay.episodes.step_batch import StepBatch, stored_schema
from rlbuffers.replay.storage.jagged import JaggedColumns, columns_with_entries, mark_unequal
from rlbuffers.schema.field import Schema, Site
from rlbuffers.schema.heap import Heap
from rlbuffers.schema.record import as_field
from rlbuffers.schema.slots import Layout

Insert = Callable[[Any], np.ndarray]  # tries to store a batch in a table, without waiting, and returns the keys


class RowWrite(NamedTuple):
    arrays: Packed
    row_count: int
    masses: np.ndarray | None


class StepWrite(NamedTuple):
    """A `StepBatch`. Most next observations are the following step's observation, and those are sent only once."""

    T: int
    B: int
    observations: Packed
    has_own_next: np.ndarray  # bool [T * B]: the steps whose next observation is not the following step's observation
    own_next_observations: Packed
    steps: Packed
    successor_unknown: np.ndarray | None
    priorities: ArrayLike | None
    key_shape: tuple[int, ...]
    source: int | None
    rollout_index: int | None


Write = RowWrite | StepWrite


class _ColumnWire:
    """A `Wire` for a write's columns, in which a field with no maximum is a length and a `Jagged`."""

    def __init__(self, layout: Layout) -> None:
        self._wire, self.jagged = Wire(layout), JaggedColumns(layout)

    def pack(self, columns: Columns) -> Packed:
        return self._wire.pack(leaves(self.jagged.as_batch(columns)) if self.jagged else columns)

    def unpack(self, packed: Packed, count: int) -> Columns:
        return columns_with_entries(self._wire.unpack(packed, count))

    def unpack_addresses(self, packed: Packed, count: int, heap: Heap) -> Columns:
        """Columns that are all plain arrays, with the entries in `heap`."""
        return self._wire.unpack(packed, count, heap=heap)


class TableWrites:
    def __init__(self, schema: Schema) -> None:
        self._wire = _ColumnWire(as_field(schema).layout(Site()))

    def packed(self, columns: Columns, count: int, masses: np.ndarray | None) -> RowWrite:
        return RowWrite(self._wire.pack(columns), count, masses)

    def unpacked(self, write: RowWrite) -> Insert:
        columns = self._wire.unpack(write.arrays, write.row_count)
        return lambda table: table._retry_until_ready(0, table._insert, columns, write.row_count, write.masses)


class ReplayWrites:
    def __init__(self, schema: Mapping[str, Schema]) -> None:
        observation, *step = (as_field(part).layout(Site()) for part in stored_schema(schema).values())
        self._observations, self._steps = _ColumnWire(observation), _ColumnWire(step)

    def packed(
        self,
        batch: StepBatch,
        priorities: ArrayLike | None,
        shape: tuple[int, ...],
        source: int | None,
        index: int | None,
    ) -> StepWrite:
        T, B = batch.T, batch.B
        has_own_next = np.arange(T * B) >= (T - 1) * B
        for observation, next_observation in zip(batch.observations, batch.next_observations, strict=True):
            mark_unequal(has_own_next[:-B], observation[B:], next_observation[:-B])
        observations, steps = self._observations.pack(batch.observations), self._steps.pack(batch.steps)
        own_next = self._observations.pack([column[has_own_next] for column in batch.next_observations])
        unknown = batch.successor_unknown
        return StepWrite(T, B, observations, has_own_next, own_next, steps, unknown, priorities, shape, source, index)

    def unpacked(self, write: StepWrite) -> Insert:
        T, B, heap = write.T, write.B, Heap()
        observations = self._observations.unpack_addresses(write.observations, T * B, heap)
        next_observations = [np.roll(column, -B, axis=0) for column in observations]
        own_next = self._observations.unpack_addresses(write.own_next_observations, int(write.has_own_next.sum()), heap)
        for column, rows in zip(next_observations, own_next, strict=True):
            column[write.has_own_next] = rows
        observations = self._observations.jagged.with_entries(observations, heap)
        next_observations = self._observations.jagged.with_entries(next_observations, heap)
        steps = self._steps.unpack(write.steps, T * B)
        batch = StepBatch(T, B, observations, next_observations, steps, write.successor_unknown)
        return lambda replay: replay._append(
            batch, write.priorities, write.key_shape, write.source, write.rollout_index, timeout=0
        )


def writes_for(kind: str, schema: Schema) -> Any:
    return (ReplayWrites if kind == "Replay" else TableWrites)(schema)
