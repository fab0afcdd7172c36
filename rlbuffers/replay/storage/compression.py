"""The compressed arrays among a table's columns.

Such a column is stored as a field with no maximum is: a record has an address and a length, and the bytes lie in the
table's heap. In rows that are on their way in, or are saved, it is a `Jagged` of those bytes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.core.errors import ConfigError, FormatError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves, named_leaves
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.native.twins.records import Mover, as_bytes
from rlbuffers.replay.storage.codecs import CODECS, most_encoded_bytes
from rlbuffers.schema.heap import Heap, Spans
from rlbuffers.schema.slots import Layout, Slot

Compress = str | Mapping[str, str | None] | None  # a table's argument

LARGE_BYTES = 512  # the least that an array takes, to be compressed without being named
SPAN = Slot((2,), np.dtype(np.int64))  # what a record holds of a compressed array
_ADDRESS, _LENGTH = range(2)
_CHUNK_BYTES = 1 << 23  # decoded at a time


class CompressedColumn:
    """An array of fixed shape, whose rows are encoded one by one."""

    def __init__(self, path: str, slot: Slot, codec: str) -> None:
        self.path, self.slot, self.codec, self._codec = path, slot, codec, CODECS[codec]()
        self._size = _row_bytes(slot)
        self.most_bytes = most_encoded_bytes(self._size)

    def encode(self, rows: np.ndarray | Jagged) -> Jagged:
        if isinstance(rows, Jagged):  # from a save
            return rows
        encoded = list(map(self._codec.encode, as_bytes(rows, len(rows))))
        length = np.fromiter(map(len, encoded), np.int32, len(encoded))
        return Jagged._unchecked(np.frombuffer(b"".join(encoded), np.uint8), length)

    def decode(self, rows: Jagged, out: np.ndarray | None = None) -> np.ndarray:
        """[n, ...], in a new array or in the contiguous `out`."""
        out = np.empty((len(rows.length), *self.slot.shape), self.slot.dtype) if out is None else out
        try:
            fits = self._codec.decode(rows.values, out.reshape(-1).view(np.uint8).data)
        except self._codec.error as error:
            raise self._damaged(str(error)) from None
        if not fits:
            raise self._damaged("they decode to another size than the field's")
        return out

    def check_lengths(self, length: np.ndarray) -> None:
        if len(length) and not 0 < np.minimum.reduce(length) <= np.maximum.reduce(length) <= self.most_bytes:
            raise self._damaged("a row's length is impossible")

    def store(self, ring: np.ndarray, addresses: np.ndarray, rows: Any) -> np.ndarray:
        """Copy encoded rows to their `addresses` [n] in the ring, and return their spans. The addresses advance."""
        spans = np.array([addresses, rows.length]).T.copy()
        native.move_spans(rows.values, [ring], rows.length, spans, _ADDRESS, True)
        addresses += rows.length
        return spans

    def fetch(self, heap: Heap, spans: np.ndarray) -> Jagged:
        """The inverse of `store`."""
        length = spans[:, _LENGTH].astype(np.int32)
        self.check_lengths(length)
        encoded = np.empty(np.add.reduce(length), np.uint8)
        try:
            native.move_spans(encoded, heap.own, length, spans, _ADDRESS, False)
        except ValueError as error:
            raise self._damaged(str(error)) from None
        return Jagged._unchecked(encoded, length)

    def read(self, heap: Heap, span_mover: Mover, keys: np.ndarray, rows: np.ndarray) -> None:
        """Fill contiguous `rows` as a mover's `gather` does. A key that repeats, as frames do, is decoded once."""

        def fetch(keys: np.ndarray) -> Jagged:
            span_mover.gather(keys, [spans := np.empty((len(keys), 2), np.int64)])
            return self.fetch(heap, spans)

        keys, count = keys.reshape(-1), max(_CHUNK_BYTES // self._size, 1)
        rows = rows.reshape(len(keys), *self.slot.shape)
        for low in range(0, len(keys), count):
            some, target = keys[low : low + count], rows[low : low + count]
            if len(found := set(some.tolist())) == len(some) and min(found) >= 0:
                self.decode(fetch(some), target)
                continue
            if len(distinct := np.array(sorted(key for key in found if key >= 0), np.int64)):
                native.gather([target], [self.decode(fetch(distinct))], distinct.searchsorted(some))
            target[some < 0] = self.slot.fill

    def _damaged(self, problem: str) -> FormatError:
        return FormatError(
            f"The {self.codec} bytes of {self.path or 'the rows'} are damaged: {problem}. Load an earlier save."
        )


def chosen_codecs(compress: Compress, layouts: Mapping[str, Layout]) -> dict[str, str]:
    """The codec of each array that `compress` covers, by path. `layouts` are those of a slot's parts, by name.

    A path that names a nest, like a codec alone, covers the large arrays within. The longest path decides.
    """
    given = compress if isinstance(compress, Mapping) else {"": compress}
    for path, codec in given.items():
        if not isinstance(path, str) or not (codec is None or (isinstance(codec, str) and codec in CODECS)):
            raise ConfigError(f'compress must be "lz4", "zstd" or a dict of those by path, got {describe(compress)}.')
    chosen, used, paths = {}, set(), []
    for part, layout in layouts.items():
        for _, path, slot in _fixed_arrays(part, layout):
            paths.append(path)
            around = [name for name in given if not name or f"{path}.".startswith(f"{name}.")]
            name = max(around, key=len, default=None)
            # Beside a Replay's observation, floats are states and latents, which hardly shrink and may be updated.
            is_large = _row_bytes(slot) >= LARGE_BYTES and (name or part != "step" or slot.dtype.kind != "f")
            used.update(around)
            if name is not None and (codec := given[name]) and (is_large or (name == path and given is compress)):
                chosen[path] = codec
    if unknown := [name for name, codec in given.items() if name and codec and name not in used]:
        raise ConfigError(
            f"compress names {unknown[0]!r}, but the arrays of fixed shape are {paths}. Name those, or a nest of them. "
            "Fields that vary in size lose their padding with packed_bytes."
        )
    return chosen


def compressed_columns(part: str, layout: Layout, codecs: Mapping[str, str] | None) -> dict[int, CompressedColumn]:
    """The compressed columns of the part with this name, by their number."""
    arrays = _fixed_arrays(part, layout) if codecs else ()
    return {i: CompressedColumn(path, slot, codecs[path]) for i, path, slot in arrays if codecs and path in codecs}


def _fixed_arrays(part: str, layout: Layout) -> Iterator[tuple[int, str, Slot]]:
    """The column, the path and the slot of each array that can be compressed."""
    column = 0
    for path, node in named_leaves(layout, "observation" if part == "observation" else "", (Padded, Spans)):
        if isinstance(node, Slot) and node.shape and 0 < _row_bytes(node) < 1 << 30:
            yield column, path, node
        column += len(leaves(node))


def _row_bytes(slot: Slot) -> int:
    return math.prod(slot.shape) * slot.dtype.itemsize
