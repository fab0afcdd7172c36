"""The rows of a table: a ring of records and, for whatever has no fixed size, a ring of bytes beside it."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import check_memory
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.machine import UNCHECKED_BYTES
from rlbuffers.core.tree import Columns, leaves
from rlbuffers.native.twins.records import TILE, Mover, record_places
from rlbuffers.replay.storage.compression import SPAN, compressed_columns
from rlbuffers.replay.storage.header import END, HEAP_END, PACKED_END, START, TILE_WIDTH, Header
from rlbuffers.replay.storage.jagged import JaggedColumns
from rlbuffers.replay.storage.memory import Memory
from rlbuffers.replay.storage.packing import padded_columns
from rlbuffers.replay.storage.ring import resized, slide, sparse_ring, sparse_size
from rlbuffers.schema.heap import Heap
from rlbuffers.schema.slots import Layout, Slot

Reader = Callable[[np.ndarray, Columns], None]  # fills a row of each column for each key; -1 gives an empty row
Write = tuple[int, np.ndarray, list[Any]]  # the number of a part, keys [n], and that part's columns [n, ...]

_BYTE = np.dtype(np.uint8)
_SMALL_RECORD = 2048


class Placement(NamedTuple):
    """Where new rows go in the heap."""

    places: np.ndarray  # [rows, parts]: byte offsets. With compression and `packed_bytes`, then the packed bytes so far
    end: int  # the heap's new end
    packed_end: int  # the same, counting only what `packed_bytes` limits
    counts: list[list[np.ndarray]]  # for each write and each padded column, the real bytes in each run
    writes: Sequence[Write]  # with their compressed columns encoded


class _Decoder(NamedTuple):
    """Reads columns of which some are compressed, as a `Mover` reads the others."""

    gather: Reader


class RecordStore:
    """A ring of records. A record has a row's fields side by side, so that drawing the row touches few cache lines.

    A row has one or more *parts*, each with a layout, that are written and read apart. With `packed_bytes`, the
    padded arrays are stored in a heap instead, without their padding, in the order of their rows. The entries of
    fields with no maximum are always there, and without `packed_bytes` that heap is private, and `grows`.
    Compressed arrays are there too, but do not count against `packed_bytes`: for them a private heap grows, and a
    shared one `is_sparse`.
    """

    def __init__(
        self,
        parts: Mapping[str, Layout],
        capacity: int,
        packed_bytes: int | None,
        codecs: Mapping[str, str] | None,
        is_private: bool,
    ) -> None:
        self.layouts = layouts = list(parts.values())
        self._capacity, self._packed_bytes = capacity, packed_bytes or 0
        self.compressed = [compressed_columns(name, layout, codecs) for name, layout in parts.items()]
        self._padded = [padded_columns(layout) if packed_bytes else [] for layout in layouts]
        self._slots = [
            [SPAN if column in compressed else slot for column, slot in enumerate(leaves(layout))]
            for layout, compressed in zip(layouts, self.compressed, strict=True)
        ]
        self.jagged = [JaggedColumns(layout) for layout in layouts]
        self.has_jagged = any(self.jagged)
        self._has_heap = any(self._padded) or self.has_jagged or any(self.compressed)
        self._counts_apart = any(self.compressed) and bool(packed_bytes)
        self.is_sparse = any(self.compressed) and not is_private and bool(packed_bytes or not self.has_jagged)
        self.grows = self._has_heap and (self._counts_apart or not packed_bytes) and not self.is_sparse
        self.heap = Heap()  # for its one segment, which is read as a ring
        self._spans: list[dict[int, tuple[int, int]]] = [{} for _ in layouts]
        size = 0
        for part, spans in enumerate(self._spans):
            packed = {padded.column for padded in self._padded[part]}
            for column, slot in enumerate(self._slots[part]):
                if column not in packed:
                    spans[column] = size, math.prod(slot.shape) * slot.dtype.itemsize
                    size += spans[column][1]
        self.slots = {"records": Slot((capacity, size), _BYTE)}
        if self._has_heap:
            # The kernel for runs takes no empty ring, so one that will be replaced starts with a byte.
            self.slots["heap"] = Slot((1 if self._counts_apart else self._packed_bytes,), _BYTE)
            self.slots["places"] = Slot((capacity, len(layouts) + self._counts_apart), np.dtype(np.int64))
        if self.is_sparse:  # last, so that the bytes before it are those of a private table
            most = capacity * sum(column.most_bytes for part in self.compressed for column in part.values())
            self.slots["sparse_heap"] = Slot((sparse_size(most + self._packed_bytes),), _BYTE)

    def bind(self, arrays: dict[str, np.ndarray], header: Header, memory: Memory) -> None:
        self._header, self._records, self._width = (
            header,
            arrays["records"],
            arrays["header"][TILE_WIDTH : TILE_WIDTH + 1],
        )
        self._memory, self.is_file = memory, type(memory).reserve is not Memory.reserve
        if self._has_heap:
            self.ring, self._places = arrays["heap"], arrays["places"]
        if self.is_sparse:
            self.ring = sparse_ring(arrays["sparse_heap"], memory)
        self._blank = np.zeros(self._records.shape[1], _BYTE)
        for slots, spans in zip(self._slots, self._spans, strict=True):
            for column, slot in enumerate(slots):
                if column in spans and not slot.fills_with_zero:
                    offset, size = spans[column]
                    self._blank[offset : offset + size].view(slot.dtype)[:] = slot.fill
        self._arrays = [self._arrays_over_records(part) for part in range(len(self.layouts))]
        self._movers = [self._mover(list(spans.values())) for spans in self._spans]

    def _arrays_over_records(self, part: int) -> dict[int, np.ndarray]:
        """Each column that lies in the records, as a strided array [capacity, ...]."""
        slots, arrays = self._slots[part], {}
        for column, (offset, size) in self._spans[part].items():
            elements = self._records[:, offset : offset + size].view(slots[column].dtype)
            arrays[column] = elements.reshape(self._capacity, *slots[column].shape)
        return arrays

    @property
    def ring(self) -> np.ndarray:
        return self.heap.own[0]

    @ring.setter
    def ring(self, ring: np.ndarray) -> None:
        self.heap.own[0] = ring

    def held_addresses(self) -> range:
        """The part of the heap that the table's rows lie in."""
        start, heap_end = self._header[START], self._header[HEAP_END]
        has_rows = self._has_heap and start < self._header[END]
        return range(int(self._places[start % self._capacity, 0]) if has_rows else heap_end, heap_end)

    def with_entries(self, part: int, columns: Columns) -> Columns:
        """Columns that were just read, with a `Jagged` for each field with no maximum. It is valid until a write."""
        return self.jagged[part].with_entries(columns, self.heap)

    def expect_streams(self, width: int) -> None:
        """Lay an empty store out for `width` streams that write in turn, so that each stream's records are adjacent.
        Windows of small records are then drawn three times as fast. Any other pattern of writes still works.
        """
        if self._header[START] == self._header[END] and self._records.shape[1] <= _SMALL_RECORD:
            self._header[TILE_WIDTH] = width

    def mover(self, part: int, columns: Sequence[int]) -> Any:
        """The `Mover` of some columns of a part, none of them packed. If any is compressed, it can only gather."""
        spans, compressed = self._spans[part], self.compressed[part]
        plain = [place for place, column in enumerate(columns) if column not in compressed]
        mover = self._mover([spans[columns[place]] for place in plain])
        decoders = [
            (place, partial(compressed[column].read, self.heap, self._mover([spans[column]])))
            for place, column in enumerate(columns)
            if column in compressed
        ]

        def gather(keys: np.ndarray, arrays: Columns) -> None:
            if plain:
                mover.gather(keys, [arrays[place] for place in plain])
            for place, decode in decoders:
                decode(keys, arrays[place])

        return _Decoder(gather) if decoders else mover

    def column_bytes(self, part: int, column: int) -> int:
        return self._spans[part][column][1]

    def read_stored(self, part: int, keys: np.ndarray) -> Columns:
        """The rows of `keys` [n] as a write takes them, without decoding. They are valid until a write."""
        columns: list[Any] = [np.empty((len(keys), *slot.shape), slot.dtype) for slot in self._slots[part]]
        self._movers[part].gather(keys, [columns[column] for column in self._spans[part]])
        if self._padded[part]:
            self._unpack(part, keys, columns, range(len(columns)))
        for column, compressed in self.compressed[part].items():
            columns[column] = compressed.fetch(self.heap, columns[column])
        return self.with_entries(part, columns)

    def reader(self, part: int, without: Sequence[int] = ()) -> Reader:
        """A function that reads a part. The function takes all the part's columns, and skips those in `without`."""
        fixed, packed = [column for column in self._spans[part] if column not in without], self._padded[part]
        gather, slots = self.mover(part, fixed).gather, leaves(self.layouts[part])
        if len(fixed) == len(slots):
            return gather

        def read(keys: np.ndarray, columns: Columns) -> None:
            gather(keys, [columns[column] for column in fixed])
            if packed:
                n, keys, rows = keys.size, keys.reshape(-1), list(columns)
                for column in (*fixed, *(padded.column for padded in packed)):
                    rows[column] = columns[column].reshape(n, *slots[column].shape)
                self._unpack(part, keys, rows, range(len(rows)))

        return read

    def read_padded(self, part: int, keys: np.ndarray, columns: Columns, shapes: dict[int, tuple[int, ...]]) -> None:
        """Put a new array in `columns` for some of a part's padded columns. `shapes` has the shape of a row of each,
        which may have less padding than is stored. The fixed `columns` must have been read, for the same `keys` [n]."""
        slots = self._slots[part]
        for column, shape in shapes.items():
            if len(keys) * math.prod(shape) * slots[column].dtype.itemsize > UNCHECKED_BYTES:
                check_memory(Slot((len(keys), *shape), slots[column].dtype), "Draw fewer rows at once.")
        if self._padded[part]:
            for column, shape in shapes.items():
                columns[column] = np.empty((len(keys), *shape), slots[column].dtype)
            self._unpack(part, keys, columns, shapes)
            return
        places, (missing,) = record_places(keys, self._capacity, self._header[TILE_WIDTH]), (keys < 0).nonzero()
        for column, shape in shapes.items():
            columns[column] = np.ascontiguousarray(self._arrays[part][column][:, *map(slice, shape)][places])
            if len(missing):
                columns[column][missing] = slots[column].fill

    def _unpack(self, part: int, keys: np.ndarray, columns: Columns, wanted: Container[int]) -> None:
        cursors = np.where(keys >= 0, self._places[keys % self._capacity, part], -1)
        for padded in self._padded[part]:
            if padded.column in wanted:
                counts = padded.counts(columns, len(keys), columns[padded.column].shape[1:])
                padded.unpack(self.ring, cursors, columns, counts)
            else:
                cursors += padded.counts(columns, len(keys)).sum(axis=1)

    def joint_mover(self, *parts: int) -> Mover | None:
        """The kernel that moves all the columns of these parts in one list, or None if any is in the heap."""
        if any(self._padded[part] or self.compressed[part] for part in parts):
            return None
        return self._mover([span for part in parts for span in self._spans[part].values()])

    def _mover(self, spans: list[tuple[int, int]]) -> Mover:
        return native.record_mover(self._records, self._blank, np.array(spans, np.int64).reshape(-1, 2), self._width)

    def plan(self, writes: Sequence[Write], count: int) -> tuple[int, Placement | None]:
        """Plan `writes` to the next `count` keys, changing no row. Returns the oldest key that will stay, and where
        the packed bytes will go.
        """
        start, end = self._header[START], self._header[END]
        new_start = end + count - self._capacity
        if self.is_file:
            self._memory.raise_version()
            self._memory.reserve(
                self._records, (end + count + TILE * self._header[TILE_WIDTH]) * self._records.shape[1]
            )
        if not self._has_heap:
            return new_start if new_start > start else start, None
        placement = self._place(writes, end, count)
        if self.is_sparse:
            slide(self.ring, self._memory, self._header, self.held_addresses(), placement.end)
        elif self.is_file:
            self._memory.reserve(self.ring, placement.end)

        def place(key: int, column: int = 0) -> int:
            return int((placement.places[key - end] if key >= end else self._places[key % self._capacity])[column])

        candidates = range(max(new_start, start), end + count)
        if self._packed_bytes:
            packed_before = partial(place, column=-1) if self._counts_apart else place
            evicted = bisect.bisect_left(candidates, placement.packed_end - self._packed_bytes, key=packed_before)
            candidates = range(candidates.start + evicted, candidates.stop)
        if self.grows:
            needed = placement.end - place(candidates.start) if candidates else 0
            # Compressed rows are alike in size, so those held tell what a full table will need.
            spare = min(self._capacity / max(len(candidates), 1) - 15 / 16, 1 / 2) if any(self.compressed) else 1 / 4
            largest = partial(self._largest_field, placement.writes)
            self.ring = resized(self.ring, self.held_addresses(), needed, spare, largest)
        return candidates.start, placement

    def _largest_field(self, writes: Sequence[Write]) -> tuple[int, str]:
        sizes = [(0, "")]
        for part, _, columns in writes:
            sizes.append(self.jagged[part].largest(columns))
            sizes += ((len(columns[i].values), column.path) for i, column in self.compressed[part].items())
        return max(sizes)

    def write(self, writes: Sequence[Write], new_start: int, placement: Placement | None) -> None:
        """Carry out a plan. Keys below `new_start` must have been evicted already, and are skipped."""
        if placement is None:
            for part, keys, columns in writes:
                self._movers[part].scatter(keys, columns, new_start)
            return
        end = self._header[END]
        self._header[HEAP_END], self._header[PACKED_END] = placement.end, placement.packed_end
        kept = np.arange(max(new_start, end), end + len(placement.places))
        self._places[kept % self._capacity] = placement.places[kept - end]
        for (part, keys, columns), counts in zip(placement.writes, placement.counts, strict=True):
            if new_start > end:  # a write of more than the table holds
                stays = keys >= new_start
                keys, counts = keys[stays], [each[stays] for each in counts]
                columns = [column[stays] for column in columns]
            cursors = placement.places[keys - end, part]
            # A row has its runs, then its compressed arrays, and then its entries.
            if self.compressed[part] or self.jagged[part]:
                addresses, columns = cursors + sum(each.sum(axis=1) for each in counts), list(columns)
                for column, compressed in self.compressed[part].items():
                    columns[column] = compressed.store(self.ring, addresses, columns[column])
                columns = self.jagged[part].write(self.ring, addresses, columns)
            self._movers[part].scatter(keys, [columns[column] for column in self._spans[part]], new_start)
            for padded, byte_counts in zip(self._padded[part], counts, strict=True):
                padded.pack(self.ring, cursors, columns, byte_counts)

    def _place(self, writes: Sequence[Write], end: int, count: int) -> Placement:
        sizes, counts = np.zeros((count, len(self.layouts)), np.int64), []
        writes = [(part, keys, list(columns)) for part, keys, columns in writes]
        for part, keys, columns in writes:
            counts.append([padded.counts(columns, len(keys)) for padded in self._padded[part]])
            sizes[keys - end, part] = sum(each.sum(axis=1) for each in counts[-1])
            if self.jagged[part]:
                sizes[keys - end, part] += self.jagged[part].sizes(columns, len(keys))
        # A step is of no use without the slot before it, so a Replay must have room for two.
        packed = sizes.sum(axis=1)
        if (needed := int(packed.max(initial=0)) * len(self.layouts)) > self._packed_bytes > 0:
            problem = f"a row needs {needed:,} bytes when packed, but packed_bytes is {self._packed_bytes:,}"
            raise SchemaError(problem, "Raise packed_bytes.")
        for part, keys, columns in writes:
            for column, compressed in self.compressed[part].items():
                encoded = columns[column] = compressed.encode(columns[column])
                sizes[keys - end, part] += encoded.length
        places = sizes.cumsum().reshape(sizes.shape) - sizes + self._header[HEAP_END]
        heap_end = packed_end = self._header[HEAP_END] + int(sizes.sum())
        if self._counts_apart:
            places = np.column_stack([places, packed.cumsum() - packed + self._header[PACKED_END]])
            packed_end = self._header[PACKED_END] + int(packed.sum())
        return Placement(places, heap_end, packed_end, counts, writes)
