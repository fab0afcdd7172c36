"""Packing: the real bytes of padded arrays, moved to and from a heap without their padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.core.tree import Columns
from rlbuffers.core.varying import Padded
from rlbuffers.schema.slots import Layout, Slot


class VaryingAxis(NamedTuple):
    """An axis of a row whose length varies, and where that length is stored."""

    axis: int
    length_column: int
    length_index: int | None  # on the last axis of that column, if the column holds several lengths


class PaddedColumn:
    """One padded column of a layout. Each row is a series of *runs* along the last varying axis, and each run has
    real bytes followed by padding.
    """

    def __init__(self, column: int, slot: Slot, axes: tuple[VaryingAxis, ...]) -> None:
        self.column, self._axes, last = column, axes, axes[-1].axis
        self._outer = slot.shape[:last]
        self._item_bytes = math.prod(slot.shape[last + 1 :]) * slot.dtype.itemsize
        self._pad = np.array(slot.fill, slot.dtype).tobytes()

    def counts(self, columns: Columns, n: int) -> np.ndarray:
        """Int64 [n, runs]: the real bytes in each run, from the columns that hold the lengths."""
        counts = np.full((n, *self._outer), self._item_bytes, np.int64)
        for axis, column, entry in self._axes:
            length = columns[column] if entry is None else columns[column][..., entry]
            length = length.reshape(length.shape + (1,) * (counts.ndim - length.ndim))
            if axis == len(self._outer):
                counts *= length
            else:
                counts *= np.arange(self._outer[axis]).reshape(-1, *[1] * (len(self._outer) - 1 - axis)) < length
        return counts.reshape(n, math.prod(self._outer))

    def pack(self, heap: np.ndarray, cursors: np.ndarray, columns: Columns, counts: np.ndarray) -> None:
        """Copy each row's real bytes to the heap, at its offset in `cursors` [n]. The offsets advance."""
        native.move_runs(heap, cursors, columns[self.column], counts)

    def unpack(self, heap: np.ndarray, cursors: np.ndarray, columns: Columns, counts: np.ndarray) -> None:
        """The reverse of `pack`, which also writes the padding."""
        native.move_runs(heap, cursors, columns[self.column], counts, self._pad)


def padded_columns(layout: Layout) -> list[PaddedColumn]:
    """The columns of a layout that have padding, each after the columns that hold its lengths."""
    found = _leaves_with_axes(layout, (), itertools.count())
    padded = [PaddedColumn(column, slot, axes) for column, (slot, axes) in enumerate(found) if axes]
    return sorted(padded, key=lambda column: len(column._axes))


def _leaves_with_axes(
    node: Layout, axes: tuple[VaryingAxis, ...], numbers: Iterator[int]
) -> list[tuple[Slot, tuple[VaryingAxis, ...]]]:
    if isinstance(node, Slot):
        next(numbers)
        return [(node, axes)]
    if not isinstance(node, Padded):
        return [leaf for child in node or () for leaf in _leaves_with_axes(child, axes, numbers)]
    # The length comes after the values, so its column is known only once they are numbered.
    inner, column, leading = _leaves_with_axes(node.values, (), numbers), next(numbers), len(node.leading_shape)
    own = tuple(
        VaryingAxis(leading + axis, column, i if len(node.axes) > 1 else None) for i, axis in enumerate(node.axes)
    )
    return [*((slot, (*axes, *own, *deeper)) for slot, deeper in inner), (node.length, axes)]
