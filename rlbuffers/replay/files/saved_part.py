"""The arrays in which a save keeps one part of each row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import check_memory, repeat
from rlbuffers.core.errors import FormatError
from rlbuffers.core.tree import Columns, leaves, named_leaves
from rlbuffers.core.varying import Jagged
from rlbuffers.replay.files.manifest import CHUNK, ArrayReader
from rlbuffers.replay.storage.compression import compressed_columns
from rlbuffers.replay.storage.jagged import JaggedColumns, columns_with_entries
from rlbuffers.replay.storage.packing import padded_columns
from rlbuffers.schema.slots import Layout


class SavedArray(NamedTuple):
    name: str
    dtype: np.dtype
    row_shape: tuple[int, ...]


class SavedPart:
    """An array with padding is saved as its real elements, end to end. A field with no maximum is saved as its lengths,
    and its entries as the rows of a part of their own, named `values`. A compressed array is saved as its bytes and
    their lengths. No address is saved.

    `taken` has the names of the arrays around such an inner part.
    """

    def __init__(
        self, name: str, layout: Layout, codecs: Mapping[str, str] | None = None, taken: set[str] | None = None
    ) -> None:
        self.name, self.layout, self.jagged = name, layout, JaggedColumns(layout)
        self._slots, self._padded = leaves(layout), padded_columns(layout)
        self.compressed = compressed_columns(name, layout, codecs)
        self._flat = {padded.column for padded in self._padded}
        self._names = _distinct([f"{name}.{path}".rstrip(".") for path, _ in named_leaves(layout)], taken or set())
        taken = set() if taken is None else taken
        taken.update(self._names)
        self._entries = {
            column: SavedPart(self._names[column].rpartition(".")[0] + ".values", spans.entry.layout, None, taken)
            for column, spans, _ in self.jagged.fields
        }
        self._padded = [padded for padded in self._padded if padded.column not in self._entries]
        self._own = {
            i: SavedArray(name, slot.dtype, () if i in self._flat else slot.shape)
            for i, (name, slot) in enumerate(zip(self._names, self._slots, strict=True))
            if i not in self._entries and i not in self.compressed
        }
        self._encoded = {
            i: (
                SavedArray(f"{self._names[i]}.length", np.dtype(np.int32), ()),
                SavedArray(f"{self._names[i]}.{column.codec}", np.dtype(np.uint8), ()),
            )
            for i, column in self.compressed.items()
        }
        self._arrays = [*self._own.values(), *(array for pair in self._encoded.values() for array in pair)]
        inner = (array for part in self._entries.values() for array in part.arrays)
        self.arrays: list[SavedArray] = [*self._arrays, *inner]

    def packed(self, columns: list[Any]) -> Iterator[np.ndarray]:
        """What some rows add to each of `arrays`."""
        result = list(columns)
        for padded in self._padded:
            column = columns[padded.column]
            counts = padded.counts(columns, len(column))
            heap = np.empty(counts.sum() + 1, np.uint8)
            padded.pack(heap, _row_offsets(counts), columns, counts)
            result[padded.column] = heap[:-1].view(column.dtype)
        yield from (result[i] for i in self._own)
        for i in self._encoded:
            yield from (columns[i].length, columns[i].values)
        for i, part in self._entries.items():
            yield from part.packed(columns_with_entries(columns[i].values))

    def read(self, arrays: dict[str, ArrayReader], count: int) -> Columns:
        """The next `count` rows, in which compressed arrays are still encoded."""
        for name, dtype, shape in self._arrays:
            if (arrays[name].dtype.name, arrays[name].shape[1:]) != (dtype.name, shape):
                raise FormatError(f"{arrays[name].path} does not have the dtype and the shape of its field.")
        columns: list[Any] = [np.empty((count, *slot.shape), slot.dtype) for slot in self._slots]
        for i in self._encoded:
            columns[i] = self._read_encoded(arrays, i, count)
        for i in self._own.keys() - self._flat:
            columns[i] = arrays[self._names[i]].read(count)
        for padded in self._padded:
            column, counts = columns[padded.column], padded.counts(columns, count)
            if not 0 <= (size := int(counts.sum())) <= column.nbytes:
                raise ValueError("a length passes its maximum")
            heap = arrays[self._names[padded.column]].read(size // column.itemsize).view(np.uint8)
            padded.unpack(heap if size else np.zeros(1, np.uint8), _row_offsets(counts), columns, counts)
        for i, spans, inner in self.jagged.fields:
            part, length = self._entries[i], columns[i - 1]
            if length.min(initial=0) < 0:
                raise ValueError("a length is negative")
            check_memory(repeat(part.layout, total := int(length.sum())), f"It holds rows of {part.name}.")
            columns[i] = Jagged._unchecked(inner.as_batch(part.read(arrays, total)), length, spans._binding)
        return columns

    def check_compressed(self, arrays: dict[str, ArrayReader]) -> None:
        """Read the compressed arrays through and decode them, so that damage raises `FormatError`."""
        for i, column in self.compressed.items():
            total, count = arrays[self._encoded[i][0].name].shape[0], max(CHUNK // column.most_bytes, 1)
            for done in range(0, total, count):
                column.decode(self._read_encoded(arrays, i, min(count, total - done)))

    def _read_encoded(self, arrays: dict[str, ArrayReader], column: int, count: int) -> Jagged:
        lengths, encoded = self._encoded[column]
        self.compressed[column].check_lengths(length := arrays[lengths.name].read(count))
        return Jagged._unchecked(arrays[encoded.name].read(int(length.sum())), length)


def _distinct(paths: list[str], taken: set[str]) -> list[str]:
    """Keys with dots in them can give two arrays one path."""
    uses = Counter([*paths, *taken])
    return [path if uses[path] == 1 else f"{path}#{len(taken) + i}" for i, path in enumerate(paths)]


def _row_offsets(counts: np.ndarray) -> np.ndarray:
    sizes = counts.sum(axis=1)
    return sizes.cumsum() - sizes
