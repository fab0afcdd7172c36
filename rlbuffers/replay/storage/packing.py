"""Packing: the real bytes of padded arrays, moved to and from a heap without their padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.tree import ArrayTree, Columns, leaves, with_leaves
from rlbuffers.core.varying import Padded
from rlbuffers.schema.heap import Spans
from rlbuffers.schema.slots import Layout, Slot

Widths = dict[int, int]  # for each maximum, how wide a trimmed batch's axes with that maximum are


class VaryingAxis(NamedTuple):
    """An axis of a row whose length varies, and where that length is stored."""

    axis: int
    length_column: int
    length_index: int | None  # on the last axis of that column, if the column holds several lengths
    maximum: int

    def read(self, columns: Columns) -> np.ndarray:
        lengths = columns[self.length_column]
        return lengths if self.length_index is None else lengths[..., self.length_index]


class PaddedColumn:
    """One padded column of a layout. Each row is a series of *runs* along the last varying axis, and each run has
    real bytes followed by padding.
    """

    def __init__(self, column: int, slot: Slot, axes: tuple[VaryingAxis, ...]) -> None:
        self.column, self.slot, self.axes, last = column, slot, axes, axes[-1].axis
        self._outer = slot.shape[:last]
        self._item_bytes = math.prod(slot.shape[last + 1 :]) * slot.dtype.itemsize
        self._pad = np.array(slot.fill, slot.dtype).tobytes()

    def trimmed_shape(self, widths: Widths) -> tuple[int, ...]:
        """The shape of a row in a trimmed batch. It packs to the same bytes."""
        shape = list(self.slot.shape)
        for varying in self.axes:
            shape[varying.axis] = widths[varying.maximum]
        return tuple(shape)

    def counts(self, columns: Columns, n: int, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Int64 [n, runs]: the real bytes in each run, from the columns that hold the lengths. `shape` is a row's, if
        that is trimmed."""
        outer = self._outer if shape is None else shape[: len(self._outer)]
        counts = np.full((n, *outer), self._item_bytes, np.int64)
        for varying in self.axes:
            axis, length = varying.axis, varying.read(columns)
            length = length.reshape(length.shape + (1,) * (counts.ndim - length.ndim))
            if axis == len(outer):
                counts *= length
            else:
                counts *= np.arange(outer[axis]).reshape(-1, *[1] * (len(outer) - 1 - axis)) < length
        return counts.reshape(n, math.prod(outer))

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
    return sorted(padded, key=lambda column: len(column.axes))


def trimmed_widths(layout: Layout, batches: Sequence[ArrayTree]) -> Widths:
    """The widths that hold all the rows of `batches`, which have at least the layout's members."""
    widths: Widths = {}
    for batch in batches:
        _measure(layout, batch, widths)
    return widths


def _measure(layout: Layout, source: ArrayTree, widths: Widths) -> None:
    """Raise `widths` to the longest rows of `source`."""
    if isinstance(layout, Padded):
        longest = source.length.reshape(-1, len(layout.axes)).max(axis=0, initial=0).tolist()
        for maximum, length in zip(layout.widths, longest, strict=True):
            widths[maximum] = max(widths.get(maximum, 0), length)
    if isinstance(layout, NamedArrayTuple) and not isinstance(layout, Spans):
        for name, member in layout._items():
            if isinstance(member, NamedArrayTuple):
                _measure(member, source[name], widths)


def trimmed_layout(layout: Layout, widths: Widths) -> Layout:
    """The layout of a trimmed batch's rows."""
    slots = leaves(layout)
    for padded in padded_columns(layout):
        slots[padded.column] = replace(padded.slot, shape=padded.trimmed_shape(widths))
    return with_leaves(layout, slots)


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
        VaryingAxis(leading + axis, column, i if len(node.axes) > 1 else None, node.widths[i])
        for i, axis in enumerate(node.axes)
    )
    return [*((slot, (*axes, *own, *deeper)) for slot, deeper in inner), (node.length, axes)]
