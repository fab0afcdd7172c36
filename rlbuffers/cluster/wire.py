"""Arrays in the form in which they cross the network: without their padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlbuffers.core.tree import leaves
from rlbuffers.replay.storage.packing import PaddedColumn, padded_columns

Arrays = list[np.ndarray]  # one for each leaf of a layout


class Wire:
    """Packs the rows of one layout. The arrays are contiguous, or are some columns of a [T, B] rollout, which are
    read and written where they lie."""

    def __init__(self, layout: Any) -> None:
        self._slots, self._runs = leaves(layout), padded_columns(layout)
        self._varying = {runs.column for runs in self._runs}

    def pack(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """Each array that has padding becomes its real bytes, end to end. The others may be the ones given."""
        packed = [array if i in self._varying else np.ascontiguousarray(array) for i, array in enumerate(arrays)]
        for runs in self._runs:
            size, pieces = self._pieces(runs, arrays)
            heap = np.zeros(size + 1, np.uint8)  # the kernel's heap is a ring, which cannot be empty
            for cursors, columns, counts in pieces:
                runs.pack(heap, cursors, columns, counts)
            packed[runs.column] = heap
        return packed

    def unpack_into(self, arrays: Sequence[np.ndarray], packed: Sequence[np.ndarray]) -> None:
        for i, (array, part) in enumerate(zip(arrays, packed, strict=True)):
            if i not in self._varying:
                array[...] = part
        for runs in self._runs:
            for cursors, columns, counts in self._pieces(runs, arrays)[1]:
                runs.unpack(packed[runs.column], cursors, columns, counts)

    def unpack(self, packed: Sequence[np.ndarray], *lead: int) -> Arrays:
        """New arrays, which unlike those from Ray's object store can be written to."""
        arrays = [np.empty((*lead, *slot.shape), slot.dtype) for slot in self._slots]
        self.unpack_into(arrays, packed)
        return arrays

    def _pieces(self, runs: PaddedColumn, arrays: Sequence[np.ndarray]) -> tuple[int, list[Any]]:
        """The real bytes of one array in all, and the kernel's arguments for each of its contiguous parts."""
        array, shape = arrays[runs.column], self._slots[runs.column].shape
        count = math.prod(array.shape[: array.ndim - len(shape)])
        flat = _Flattened(arrays, self._slots, count)
        counts = runs.counts(flat, count)  # type: ignore[arg-type]
        sizes = counts.sum(axis=1)
        size, cursors = int(sizes.sum()), sizes.cumsum() - sizes
        if array.flags.c_contiguous:
            return size, [(cursors, flat, counts)]
        steps = zip(cursors.reshape(len(array), -1), array, counts.reshape(*array.shape[:2], -1), strict=True)
        return size, [(starts, {runs.column: step}, widths) for starts, step, widths in steps]


class _Flattened:
    """The arrays with one leading axis. That copies a strided one, so only those that are asked for are made."""

    def __init__(self, arrays: Sequence[np.ndarray], slots: Sequence[Any], count: int) -> None:
        self._arrays, self._slots, self._count = arrays, slots, count

    def __getitem__(self, column: int) -> np.ndarray:
        return self._arrays[column].reshape(self._count, *self._slots[column].shape)


def array_bytes(packed: Any) -> int:
    """The bytes of a nest's arrays."""
    return sum(leaf.nbytes for leaf in leaves(packed) if isinstance(leaf, np.ndarray))
