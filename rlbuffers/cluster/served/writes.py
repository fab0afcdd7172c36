"""A batch on its way to a served table. The writer checks and packs it, so the table has only to store it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.cluster.wire import Wire
from rlbuffers.core.tree import Columns
from rlbuffers.replay.episodes.step_batch import StepBatch, stored_schema
from rlbuffers.schema.field import Schema, Site
from rlbuffers.schema.record import as_field

Write = tuple[Any, ...]
Insert = Callable[[Any], np.ndarray]  # tries a batch on a table, without waiting, and gives its keys


class TableWrites:
    def __init__(self, schema: Schema) -> None:
        self._wire = Wire(as_field(schema).layout(Site()))

    def packed(self, columns: Columns, count: int, masses: np.ndarray | None) -> Write:
        return self._wire.pack(columns), count, masses

    def opened(self, write: Write) -> Insert:
        packed, count, masses = write
        columns = self._wire.unpack(packed, count)
        return lambda table: table._retry_until_ready(0, table._insert, columns, count, masses)


class ReplayWrites:
    """Most successors are the next step's observation, and those travel once."""

    def __init__(self, schema: Mapping[str, Schema]) -> None:
        layouts = [as_field(part).layout(Site()) for part in stored_schema(schema).values()]
        self._observations, self._steps = Wire(layouts[0]), Wire(layouts[1:])

    def packed(self, batch: StepBatch, priorities: Any, shape: tuple[int, ...], source: Any, index: Any) -> Write:
        T, B = batch.T, batch.B
        own = np.arange(T * B) >= (T - 1) * B
        for observation, successor in zip(batch.observations, batch.next_observations, strict=True):
            native.mark_unequal(own[:-B], observation[B:], successor[:-B])
        successors = self._observations.pack([column[own] for column in batch.next_observations])
        arrays = self._observations.pack(batch.observations), own, successors, self._steps.pack(batch.steps)
        return T, B, arrays, batch.starts, (priorities, shape, source, index)

    def opened(self, write: Write) -> Insert:
        T, B, (observations, own, successors, steps), starts, options = write
        observations = self._observations.unpack(observations, T * B)
        complete = [np.roll(column, -B, axis=0) for column in observations]
        for column, rows in zip(complete, self._observations.unpack(successors, int(own.sum())), strict=True):
            column[own] = rows
        batch = StepBatch(T, B, observations, complete, self._steps.unpack(steps, T * B), starts.copy())
        return lambda replay: replay._append(batch, *options, 0)


def writes_for(kind: str, schema: Schema) -> Any:
    return (ReplayWrites if kind == "Replay" else TableWrites)(schema)
