"""Arrays in the form in which they cross the network: without their padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlbuffers.core.tree import leaves
from rlbuffers.replay.storage.packing import PaddedColumn, padded_columns
from rlbuffers.schema.slots import Layout, Slot

Arrays = list[np.ndarray]  # one for each leaf of a layout


class Wire:
    """Packs the rows of one layout. The arrays are contiguous, or are some columns of a [T, B] rollout, which are
    read and written where they lie."""

    def __init__(self, layout: Layout) -> None:
        self._slots, self._padded = leaves(layout), padded_columns(layout)
        self._varying = {padded.column for padded in self._padded}

    def pack(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """Each array that has padding becomes its real bytes, end to end. Other arrays may be returned as is."""
        packed = [array if i in self._varying else np.ascontiguousarray(array) for i, array in enumerate(arrays)]
        for padded in self._padded:
            size, pieces = self._pieces(padded, arrays)
            heap = np.zeros(size + 1, np.uint8)  # the kernel's heap is a ring, which cannot be empty
            for cursors, columns, counts in pieces:
                padded.pack(heap, cursors, columns, counts)
            packed[padded.column] = heap
        return packed

    def unpack_into(self, arrays: Sequence[np.ndarray], packed: Sequence[np.ndarray]) -> None:
        for i, (array, part) in enumerate(zip(arrays, packed, strict=True)):
            if i not in self._varying:
                array[...] = part
        for padded in self._padded:
            for cursors, columns, counts in self._pieces(padded, arrays)[1]:
                padded.unpack(packed[padded.column], cursors, columns, counts)

    def unpack(self, packed: Sequence[np.ndarray], *batch_shape: int) -> Arrays:
        """New arrays, which unlike those from Ray's object store can be written to."""
        arrays = [np.empty((*batch_shape, *slot.shape), slot.dtype) for slot in self._slots]
        self.unpack_into(arrays, packed)
        return arrays

    def _pieces(self, padded: PaddedColumn, arrays: Sequence[np.ndarray]) -> tuple[int, list[Any]]:
        """The real bytes of one array in all, and the kernel's arguments for each of its contiguous parts."""
        array, shape = arrays[padded.column], self._slots[padded.column].shape
        count = math.prod(array.shape[: array.ndim - len(shape)])
        flat = _Flattened(arrays, self._slots, count)
        counts = padded.counts(flat, count)  # type: ignore[arg-type]
        sizes = counts.sum(axis=1)
        size, cursors = int(sizes.sum()), sizes.cumsum() - sizes
        if array.flags.c_contiguous:
            return size, [(cursors, flat, counts)]
        steps = zip(cursors.reshape(len(array), -1), array, counts.reshape(*array.shape[:2], -1), strict=True)
        return size, [(starts, {padded.column: step}, widths) for starts, step, widths in steps]


class _Flattened:
    """The arrays with one leading axis. Reshaping copies a strided array, so each is reshaped only when asked for."""

    def __init__(self, arrays: Sequence[np.ndarray], slots: Sequence[Slot], count: int) -> None:
        self._arrays, self._slots, self._count = arrays, slots, count

    def __getitem__(self, column: int) -> np.ndarray:
        return self._arrays[column].reshape(self._count, *self._slots[column].shape)


def array_bytes(packed: Any) -> int:
    """The bytes of a nest's arrays."""
    return sum(leaf.nbytes for leaf in leaves(packed) if isinstance(leaf, np.ndarray))
