"""Arrays in the form in which they cross the network: without their padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlbuffers.core.tree import ArrayTree, assembler, leaves, named_leaves, tree_map
from rlbuffers.core.varying import Jagged
from rlbuffers.replay.storage.packing import PaddedColumn, padded_columns
from rlbuffers.schema.heap import Heap, Spans, in_heap, store
from rlbuffers.schema.slots import Layout, Slot

Arrays = list[Any]  # one for each leaf of a nest: an array, or a `Jagged`
Packed = list[Any]  # an array for each leaf, and then the `Packed` entries of each field with no maximum


class Wire:
    """Packs the rows of one layout. The arrays are contiguous, or are some columns of a [T, B] rollout, which are
    read and written where they lie.

    Rows with fields that have no maximum come in two forms, and either unpacks what the other has packed:

    | `heap` | the arrays |
    |---|---|
    | None | the leaves of a batch as users get it, where such a field is one `Jagged`. `assemble` nests them |
    | given | the columns of a buffer, where it is a `length` and a `start` in that heap. Unpacking appends there |
    """

    def __init__(self, layout: Layout) -> None:
        lengths_only = tree_map(lambda part: part.length if isinstance(part, Spans) else part, layout, stop=Spans)
        self._slots, self._padded = leaves(lengths_only), padded_columns(lengths_only)
        self._varying = {padded.column for padded in self._padded}
        self._spans = {i: part for i, part in enumerate(_parts(layout)) if isinstance(part, Spans)}
        self._entry_wires = [Wire(spans.entry.layout) for spans in self._spans.values()]
        self._column_slots, self._assemble_columns = leaves(layout), assembler(layout)
        self.assemble = assembler(lengths_only)

    def pack(self, arrays: Sequence[Any], heap: Heap | None = None) -> Packed:
        """Each array that has padding becomes its real bytes, end to end. Other arrays may be returned as is."""
        if not self._spans:
            return self._pack_fixed(arrays)
        parts = arrays if heap is None else self._parts_in(heap, arrays)
        entries = [wire.pack(leaves(parts[i].values)) for i, wire in zip(self._spans, self._entry_wires, strict=True)]
        return self._pack_fixed(self._lengths_only(parts)) + entries

    def unpack_into(self, arrays: Sequence[np.ndarray], packed: Packed, heap: Heap | None = None) -> None:
        """Fill the columns of a buffer. If some field has no maximum, they need a `heap`."""
        if not self._spans:
            self._unpack_fixed(arrays, packed)
            return
        assert heap is not None, "a Jagged cannot be filled in place"
        parts = self._parts_in(heap, arrays)
        self._unpack_fixed(lengths := self._lengths_only(parts), packed)
        for i, rows in self._jagged(lengths, packed).items():
            store(parts[i], rows)

    def unpack(self, packed: Packed, *batch_shape: int, heap: Heap | None = None) -> Arrays:
        """New arrays, which unlike those from Ray's object store can be written to."""
        if heap is None:
            return self.unpack_each(packed, [batch_shape] * len(self._slots))
        arrays = [np.empty((*batch_shape, *slot.shape), slot.dtype) for slot in self._column_slots]
        self.unpack_into(arrays, packed, heap)
        return arrays

    def unpack_each(self, packed: Packed, leading: Sequence[tuple[int, ...]]) -> Arrays:
        """`unpack` without a heap, where each array has a leading shape of its own."""
        shapes = zip(leading, self._slots, strict=True)
        arrays: Arrays = [np.empty((*shape, *slot.shape), slot.dtype) for shape, slot in shapes]
        self._unpack_fixed(arrays, packed)
        for i, rows in self._jagged(arrays, packed).items():
            arrays[i] = rows
        return arrays

    # Fields with no maximum.

    def _parts_in(self, heap: Heap, columns: Sequence[np.ndarray]) -> Arrays:
        return _parts(in_heap(self._assemble_columns(list(columns)), heap))

    def _lengths_only(self, parts: Sequence[Any]) -> list[np.ndarray]:
        return [part.length if i in self._spans else part for i, part in enumerate(parts)]

    def _jagged(self, lengths: Sequence[np.ndarray], packed: Packed) -> dict[int, Jagged]:
        """The rows of each field with no maximum, by its place among the leaves."""
        rows, all_entries = {}, packed[len(self._slots) :]
        for (i, spans), wire, entries in zip(self._spans.items(), self._entry_wires, all_entries, strict=True):
            values = wire.assemble(wire.unpack(entries, int(lengths[i].sum())))
            rows[i] = Jagged._unchecked(values, lengths[i], spans._binding)
        return rows

    # Arrays of fixed size, with padding or without.

    def _pack_fixed(self, arrays: Sequence[np.ndarray]) -> Packed:
        packed = [array if i in self._varying else np.ascontiguousarray(array) for i, array in enumerate(arrays)]
        for padded in self._padded:
            size, pieces = self._pieces(padded, arrays)
            real = np.zeros(size + 1, np.uint8)  # the kernel writes to a ring, which cannot be empty
            for cursors, columns, counts in pieces:
                padded.pack(real, cursors, columns, counts)
            packed[padded.column] = real
        return packed

    def _unpack_fixed(self, arrays: Sequence[np.ndarray], packed: Packed) -> None:
        for i, (array, part) in enumerate(zip(arrays, packed[: len(self._slots)], strict=True)):
            if i not in self._varying:
                array[...] = part
        for padded in self._padded:
            for cursors, columns, counts in self._pieces(padded, arrays)[1]:
                padded.unpack(packed[padded.column], cursors, columns, counts)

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


def _parts(tree: ArrayTree | Layout) -> list[Any]:
    """The leaves, among which a field with no maximum counts as one."""
    return [part for _, part in named_leaves(tree, stop=Spans)]


def array_bytes(packed: Any) -> int:
    """The bytes of a nest's arrays."""
    return sum(leaf.nbytes for leaf in leaves(packed) if isinstance(leaf, np.ndarray))
