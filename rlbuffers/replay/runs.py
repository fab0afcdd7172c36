"""Which bytes of a padded array are real."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.core.padded import Padded
from rlbuffers.replay.intake import Columns
from rlbuffers.schema.field import Slot


class Limit(NamedTuple):
    """An axis of a row that varies, and the column, and the entry on its last axis if any, that has its length."""

    axis: int
    column: int
    entry: int | None


class Runs:
    """One column of a layout, seen as runs along its last varying axis, each real up to some point."""

    def __init__(self, column: int, slot: Slot, limits: tuple[Limit, ...]) -> None:
        self.column, self._limits, last = column, limits, limits[-1].axis
        self._outer = slot.shape[:last]
        self._item_bytes = math.prod(slot.shape[last + 1 :]) * slot.dtype.itemsize
        self._pad = np.array(slot.fill, slot.dtype).tobytes()

    def counts(self, columns: Columns, n: int) -> np.ndarray:
        """Int64 [n, runs]: the real bytes in each run, from the columns that hold the lengths."""
        counts = np.full((n, *self._outer), self._item_bytes, np.int64)
        for axis, column, entry in self._limits:
            length = columns[column] if entry is None else columns[column][..., entry]
            length = length.reshape(length.shape + (1,) * (counts.ndim - length.ndim))
            if axis == len(self._outer):
                counts *= length
            else:
                counts *= np.arange(self._outer[axis]).reshape(-1, *[1] * (len(self._outer) - 1 - axis)) < length
        return counts.reshape(n, math.prod(self._outer))

    def pack(self, heap: np.ndarray, cursors: np.ndarray, columns: Columns, counts: np.ndarray) -> None:
        native.move_runs(heap, cursors, columns[self.column], counts)

    def unpack(self, heap: np.ndarray, cursors: np.ndarray, columns: Columns, counts: np.ndarray) -> None:
        native.move_runs(heap, cursors, columns[self.column], counts, self._pad)


def varying_columns(layout: Any) -> list[Runs]:
    """The columns of a layout that have padding, each after those that hold its lengths."""
    found = [Runs(column, *leaf) for column, leaf in enumerate(_limited(layout, (), itertools.count())) if leaf[1]]
    return sorted(found, key=lambda runs: len(runs._limits))


def _limited(node: Any, limits: tuple[Limit, ...], numbers: Iterator[int]) -> list[tuple[Slot, tuple[Limit, ...]]]:
    if isinstance(node, Slot):
        next(numbers)
        return [(node, limits)]
    if not isinstance(node, Padded):
        return [leaf for child in node or () for leaf in _limited(child, limits, numbers)]
    # The length comes after the values, so its column is known only once they are numbered.
    inner, column, lead = _limited(node.values, (), numbers), next(numbers), len(node.leading_shape)
    own = tuple(Limit(lead + axis, column, i if len(node.axes) > 1 else None) for i, axis in enumerate(node.axes))
    return [*((slot, (*limits, *own, *deeper)) for slot, deeper in inner), (node.length, limits)]
