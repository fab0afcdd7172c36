"""Draws with `trim=True`, which read each padded array only as far as the batch's longest row."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlbuffers.core.tree import Columns, leaves, merge_axes, with_leaves
from rlbuffers.replay.storage.batch_arrays import BatchAllocator
from rlbuffers.replay.storage.packing import padded_columns
from rlbuffers.replay.storage.records import Reader, RecordStore
from rlbuffers.schema.slots import Layout, Slot

_KEY = Slot((), np.dtype(np.int64))


class TrimmedReader:
    """Reads a batch in two passes. A view reads through this object as it would through the store, into the columns
    of `allocator`, where a padded column is only its rows' keys. Then `finished` reads those columns.

    `layout` is that of a drawn row, whose columns begin with those of the store's `parts`, in that order.
    """

    def __init__(self, store: RecordStore, layout: Layout, parts: Sequence[int]) -> None:
        self._store = store
        self._padded = [padded_columns(part) for part in store.layouts]
        self._axes = [{axis for padded in part for axis in padded.axes} for part in self._padded]
        self._maxima = {axis.maximum for axes in self._axes for axis in axes}
        # The lengths that lie within a padded field are read in full, since the widths follow from them.
        self._inner_lengths = [
            {padded.column: padded.slot.shape for padded in part if any(padded.column == a.length_column for a in axes)}
            for part, axes in zip(self._padded, self._axes, strict=True)
        ]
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
                columns[column].ravel()[:] = keys.ravel()

        return read

    def joint_mover(self, *parts: int) -> None:
        """No one kernel writes keys as well as fields."""

    def finished(self, columns: Columns, batch_shape: tuple[Any, ...]) -> Columns:
        """The batch's columns, with the padded ones read. Axes with equal maxima get one width."""
        rank, widths = len(batch_shape), dict.fromkeys(self._maxima, 0)
        rows = columns if rank == 1 else merge_axes(columns, rank)
        reads = [(part, place, rows[place], rows[place][self._padded[part][0].column]) for part, place in self._places]
        for part, _, own, keys in reads:
            if self._inner_lengths[part]:
                self._store.read_padded(part, keys, own, self._inner_lengths[part])
            for axis in self._axes[part]:
                longest = int(np.maximum.reduce(axis.read(own), None, initial=0))
                widths[axis.maximum] = max(widths[axis.maximum], longest)
        result = list(columns)
        for part, place, own, keys in reads:
            shapes = {padded.column: padded.trimmed_shape(widths) for padded in self._padded[part]}
            self._store.read_padded(part, keys, own, shapes)
            for column, shape in shapes.items():
                result[place.start + column] = own[column] if rank == 1 else own[column].reshape(batch_shape + shape)
        return result


def trimmed_reader(store: RecordStore, layout: Layout, parts: Sequence[int]) -> TrimmedReader | None:
    """None if no array has padding."""
    return TrimmedReader(store, layout, parts) if padded_columns(layout) else None
