"""Draws with `trim=True`, which read each padded array only as far as the batch's longest row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import check_memory, repeat
from rlbuffers.core.machine import UNCHECKED_BYTES
from rlbuffers.core.tree import Columns, leaves, with_leaves
from rlbuffers.replay.storage.batch_arrays import BatchAllocator
from rlbuffers.replay.storage.packing import Widths, padded_columns
from rlbuffers.replay.storage.records import Reader, RecordStore
from rlbuffers.schema.slots import Layout, Slot

_KEY = Slot((), np.dtype(np.int64))


class _PendingRead(NamedTuple):
    """One part of a batch, whose padded columns have yet to be read."""

    part: int
    batch_shape: tuple[int, ...]
    keys: np.ndarray  # [n]: the batch's, flattened
    columns: Columns  # [n, ...]


class TrimmedReader:
    """Reads a batch in two passes. A view reads through this object as it would through the store, into the columns
    of `allocator`, where a padded column is only its rows' keys. Then `finished` reads those columns.

    `layout` is that of a drawn row, whose columns begin with those of the store's `parts`, in that order.
    """

    def __init__(self, store: RecordStore, layout: Layout, parts: Sequence[int]) -> None:
        self._store = store
        self._padded = [padded_columns(part) for part in store.layouts]
        self._axes = [{axis for padded in part for axis in padded.axes} for part in self._padded]
        bounds = itertools.accumulate((len(leaves(store.layouts[part])) for part in parts), initial=0)
        places = zip(parts, itertools.pairwise(bounds), strict=True)
        self._places = [(part, slice(*place)) for part, place in places if self._padded[part]]
        slots, deferred = leaves(layout), {padded.column for padded in padded_columns(layout)}
        self.allocator = BatchAllocator(
            with_leaves(layout, (_KEY if i in deferred else s for i, s in enumerate(slots)))
        )

    def reader(self, part: int, without: Sequence[int] = ()) -> Reader:
        deferred = [padded.column for padded in self._padded[part]]
        fixed = [i for i in range(len(leaves(self._store.layouts[part]))) if i not in deferred and i not in without]
        gather = self._store.mover(part, fixed).gather

        def read(keys: np.ndarray, columns: Columns) -> None:
            gather(keys, [columns[column] for column in fixed])
            for column in deferred:
                columns[column].reshape(keys.shape)[...] = keys

        return read

    def joint_mover(self, *parts: int) -> None:
        """No one kernel writes keys as well as fields."""

    def finished(self, columns: Columns) -> Columns:
        """The batch's columns, with the padded ones read. Axes with equal maxima get one width."""
        reads = [self._pending(part, place, columns) for part, place in self._places]
        widths: Widths = {}
        for read in reads:
            self._measure(read, widths)
        narrow = {
            part: [padded.trimmed(widths) for padded in self._padded[part]] for part in {read.part for read in reads}
        }
        batch_shape, result = reads[0].batch_shape, list(columns)
        _check_memory([padded.slot for read in reads for padded in narrow[read.part]], batch_shape)
        for read, (part, place) in zip(reads, self._places, strict=True):
            self._store.read_padded(part, read.keys, read.columns, narrow[part])
            for padded in narrow[part]:
                result[place.start + padded.column] = read.columns[padded.column].reshape(
                    batch_shape + padded.slot.shape
                )
        return result

    def _pending(self, part: int, place: slice, columns: Columns) -> _PendingRead:
        own = columns[place]
        keys = own[self._padded[part][0].column]
        if keys.ndim > 1:
            own = [column.reshape(keys.size, *column.shape[keys.ndim :]) for column in own]
        return _PendingRead(part, keys.shape, keys.reshape(-1), own)

    def _measure(self, read: _PendingRead, widths: Widths) -> None:
        """Raise `widths` to the longest rows of one part. Lengths that lie in a padded field are read in full first."""
        padded, axes = self._padded[read.part], self._axes[read.part]
        skipped = {each.column for each in padded} - {axis.length_column for axis in axes}
        if len(skipped) < len(padded):
            _check_memory([each.slot for each in padded if each.column not in skipped], read.batch_shape)
            self._store.read_padded(read.part, read.keys, read.columns, padded, skipped)
        for axis in axes:
            widths[axis.maximum] = max(widths.get(axis.maximum, 0), int(axis.read(read.columns).max(initial=0)))


def trimmed_reader(store: RecordStore, layout: Layout, parts: Sequence[int]) -> TrimmedReader | None:
    """None if no array has padding."""
    return TrimmedReader(store, layout, parts) if padded_columns(layout) else None


def _check_memory(slots: list[Slot], batch_shape: tuple[int, ...]) -> None:
    if math.prod(batch_shape) * sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in slots) > UNCHECKED_BYTES:
        check_memory(repeat(slots, *batch_shape), "Draw fewer rows at once.")
