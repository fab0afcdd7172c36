"""Where a field with no maximum keeps its entries.

In a buffer such a field is a `Spans`: a length and an address for each row, which are ordinary arrays of fixed size. So
whatever copies, gathers or reorders rows needs to know nothing of it. The entries themselves lie in a `Heap`. Users
never meet either: `exposed` and `gathered` turn each `Spans` into a `Jagged`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from rlbuffers import native
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.errors import MemoryLimitError, RLBuffersError
from rlbuffers.core.machine import UNCHECKED_BYTES, available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.core.tree import ArrayTree, assembler, leaves, named_leaves, tree_map
from rlbuffers.core.varying import Jagged, offsets_of
from rlbuffers.native.twins.heap import ALIGNMENT, TAG, USED
from rlbuffers.schema.slots import COUNT, Layout, Slot

_LEAST_BYTES = 1 << 12
_LARGEST_STEP = 1 << 28  # by which a heap grows without asking again whether the memory is there


class Heap:
    """Bytes that rows are appended to. It grows as needed, and `rewind` makes all of it free again.

    A heap has one *segment* for each process that writes to it, and this class has just one. An address is a segment's
    tag plus an offset in that segment. `own` holds this process's segment, in a list since compiled writers must see it
    being replaced.
    """

    def __init__(self) -> None:
        self.own, self.cursor = [np.empty(0, np.uint8)], np.zeros(2, np.int64)
        self._rewinds, self._expiries = 0, np.zeros(1, np.int64)

    @property
    def generation(self) -> int:
        """How often readers have been told to stop reading."""
        return self._rewinds + self._expiries.item()

    def expire(self) -> None:
        """Tell readers to stop, in every process that shares the heap."""
        self._expiries += 1

    def segments(self) -> list[np.ndarray]:
        return self.own

    def rewind(self) -> None:
        self.cursor[USED], self._rewinds = 0, self._rewinds + 1

    def append(self, array: np.ndarray, path: str) -> int:
        """Copy an array in, and return its address."""
        start = int(self.cursor[USED])
        if start + array.nbytes + ALIGNMENT > len(self.own[0]):
            self.make_room(array.nbytes + ALIGNMENT, path)
        self.own[0][start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        self.cursor[USED] += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        return start + int(self.cursor[TAG])

    def make_room(self, size: int, path: str) -> None:
        """Grow, so that `size` more bytes fit, for the field at `path`."""
        used, held = int(self.cursor[USED]), len(self.own[0])
        wanted = max(used + size, held + min(held, _LARGEST_STEP), _LEAST_BYTES)
        if wanted > UNCHECKED_BYTES:
            free = available_memory() - self._bytes_to_move()
            if size > free:
                raise MemoryLimitError(
                    f"{path or 'A field'} needs {format_bytes(size)} more, beyond the {format_bytes(used)} of earlier "
                    f"rows, but {format_bytes(max(free, 0))} is available. Hold fewer rows at once, or give the field "
                    'a maximum with overflow="crop".'
                )
            wanted = max(used + size, min(wanted, used + free // 4))  # other processes may be growing too
        self.own[0] = self._grown(wanted)

    def _bytes_to_move(self) -> int:
        return int(self.cursor[USED])

    def _grown(self, size: int) -> np.ndarray:
        segment, used = np.empty(size, np.uint8), self.cursor[USED]
        segment[:used] = self.own[0][:used]
        return segment

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "own": [self.own[0][: self.cursor[USED]]]}


class Entry:
    """The layout of one entry of a field with no maximum. Each of its arrays is a *column*, with a run of its own."""

    def __init__(self, layout: Layout, path: str) -> None:
        self.layout, self.path = layout, path
        self.slots: list[Slot] = leaves(layout)
        self.bytes = [math.prod(slot.shape) * slot.dtype.itemsize for slot in self.slots]
        self.assemble, self.is_nested = assembler(layout), has_spans(layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.layout, self.path)


class Spans(NamedArrayTuple):
    """`length` [...] int32, and `start` [..., columns] int64: where in `heap` each row's run of each column lies."""

    _fields = ("length", "start")
    entry: Entry
    heap: Heap
    _column = 0
    _generation: int | None = None  # the heap's, if these rows have been handed to a user

    @staticmethod
    def layout(entry: Layout, path: str) -> Spans:
        node = Spans(COUNT, Slot((len(leaves(entry)),), np.dtype(np.int64)))
        node.__dict__["entry"] = Entry(entry, path)
        return node

    @property
    def length(self) -> np.ndarray:
        return self.get(0)

    @property
    def start(self) -> np.ndarray:
        return self.get(1)

    def _with(self, **attributes: Any) -> Self:
        node = self._like(self)
        node.__dict__.update(attributes)
        return node

    # Reading.

    @property
    def is_current(self) -> bool:
        return self._generation is None or self._generation == self.heap.generation

    def gather(self) -> ArrayTree:
        """The entries of all rows, [total, ...], in new arrays. Any field with no maximum among them is a `Jagged`."""
        self._check_current()
        try:
            return self._gather()
        finally:
            self._check_current()  # another thread or process may have begun a rollout meanwhile

    def _check_current(self) -> None:
        if not self.is_current:
            raise RLBuffersError(
                f"These rows of {self.entry.path or 'a Jagged'} are gone: a later rollout has reused their memory. "
                "Keep them with .copy(), or keep the whole rollout with rollout.copy()."
            )

    def _gather(self) -> ArrayTree:
        entry, segments = self.entry, self.heap.segments()
        length, start = np.ascontiguousarray(self.length).reshape(-1), np.ascontiguousarray(self.start)
        total = int(length.sum())
        if (size := total * sum(entry.bytes)) > UNCHECKED_BYTES and size > (free := available_memory()):
            raise MemoryLimitError(
                f"These rows of {entry.path or 'a Jagged'} need {format_bytes(size)}, but {format_bytes(free)} is "
                "available. Take fewer at once."
            )
        columns = [np.empty((total, *slot.shape), slot.dtype) for slot in entry.slots]
        for place, column in enumerate(columns):
            native.move_spans(column, segments, length, start, place, False)
        entries = entry.assemble(columns)
        return gathered(in_heap(entries, self.heap)) if entry.is_nested else entries

    values = property(gather)

    def reshape(self, *shape: Any) -> Self:
        length = self.length.reshape(*shape)
        return self._like((length, self.start.reshape(*length.shape, len(self.entry.slots))))

    # Writing.

    def columns(self) -> ArrayTree:
        """A nest like the entry's, in which each part's `writer` writes that column of these rows."""
        return self.entry.assemble([self._with(_column=column) for column in range(len(self.entry.slots))])

    def writer(self, fit: Callable[[Any], np.ndarray], unequal: Callable[[int, int], None]) -> native.Writer:
        """Compile `write(row, array)` for one column. The first sets the row's length, and the others must match it."""
        slot, heap, path = self.entry.slots[self._column], self.heap, self.entry.path
        template = np.empty((0, *slot.shape), slot.dtype)
        callbacks = fit, lambda size: heap.make_room(size, path), unequal
        return native.heap_writer(template, self.length, self.start, self._column, heap.own, heap.cursor, callbacks)

    def column_writers(self) -> list[native.Writer]:
        """A `writer` for each column, for entries that have been checked already."""
        columns = (self._with(_column=column) for column in range(len(self.entry.slots)))
        return [column.writer(np.ascontiguousarray, lambda *_: None) for column in columns]

    def blank_entries(self, count: int) -> ArrayTree:
        """Room to check `count` entries in, before `put`."""
        return blank(self.entry.layout, count, self.heap)

    def put(self, entries: ArrayTree, length: np.ndarray) -> None:
        """Append `entries` [total, ...], which have the entry's very layout, as these rows."""
        offsets = offsets_of(length)[:-1].reshape(self.length.shape)
        for column, (array, size) in enumerate(zip(leaves(entries), self.entry.bytes, strict=True)):
            self.start[..., column] = self.heap.append(array, self.entry.path) + offsets * size
        self.length[...] = length.reshape(self.length.shape)


def blank(layout: Layout, count: int, heap: Heap | None = None) -> ArrayTree:
    """A private node of `count` empty rows. Its fields with no maximum append to `heap`, or else to a new one."""
    heaps = [heap] if heap else []

    def empty(part: Slot | Spans) -> np.ndarray | Spans:
        if isinstance(part, Slot):
            return np.full((count, *part.shape), part.fill, part.dtype)
        heaps[:] = heaps or [Heap()]
        return part._like(blank(slot, count) for slot in part)._with(heap=heaps[0])

    return tree_map(empty, layout, stop=Spans)


def spans_in(tree: ArrayTree) -> list[Spans]:
    return [node for _, node in named_leaves(tree, stop=Spans) if isinstance(node, Spans)]


def has_spans(tree: ArrayTree | Layout) -> bool:
    """Whether a node or a layout has a field with no maximum."""
    return bool(spans_in(tree))


def heap_of(node: ArrayTree) -> Heap | None:
    return next((spans.heap for spans in spans_in(node)), None)


def in_heap(tree: ArrayTree, heap: Heap) -> ArrayTree:
    """The same arrays, whose addresses are in `heap`."""
    return _map_spans(lambda spans: spans._with(heap=heap), tree)


def exposed(tree: ArrayTree) -> ArrayTree:
    """Each `Spans` as a `Jagged` that gathers its entries when first read, until the heap's next generation."""

    def expose(spans: Spans) -> Jagged:
        own = spans._like(map(np.array, spans))._with(_generation=spans.heap.generation)
        own.length.flags.writeable = False
        return Jagged._over(own, spans._binding)

    return _map_spans(expose, tree)


class LiveRows:
    """`exposed` compiled for rows that are shown again and again, as a step's are. Its `Jagged`s are views of them."""

    def __init__(self, tree: ArrayTree, heap: Heap) -> None:
        self._heap, self._views = heap, list[tuple[Jagged, dict[str, Any]]]()
        self._tree = _map_spans(self._view, tree)

    def _view(self, spans: Spans) -> Jagged:
        jagged = Jagged._over(own := spans._with(), spans._binding)
        self._views.append((jagged, own.__dict__))
        return jagged

    def show(self) -> ArrayTree:
        """The rows as they are now."""
        generation = self._heap.generation
        for jagged, attributes in self._views:
            jagged._values = jagged._offsets = None
            attributes["_generation"] = generation
        return self._tree

    def release(self) -> None:
        """Free whatever has been gathered."""
        for jagged, _ in self._views:
            jagged._values = None


def gathered(tree: ArrayTree) -> ArrayTree:
    """Each `Spans` as a `Jagged` in memory of its own. The other arrays are not copied."""
    return _map_spans(lambda spans: Jagged._unchecked(spans.gather(), np.array(spans.length), spans._binding), tree)


def store(node: ArrayTree, rows: ArrayTree) -> None:
    """The inverse of `gathered`: copy `rows` into a node of their own layout and leading shape, with no checks."""

    def copy(target: np.ndarray | Spans, source: np.ndarray | Jagged | Spans) -> None:
        if not isinstance(target, Spans):
            target[...] = source
            return
        assert not isinstance(source, np.ndarray)
        entries = source.values
        if target.entry.is_nested:
            store(staged := target.blank_entries(int(source.length.sum())), entries)
            entries = staged
        target.put(entries, np.array(source.length))

    tree_map(copy, node, rows, stop=Spans)


class _Column(NamedTuple):
    """One column of some rows that are to be moved."""

    length: np.ndarray
    start: np.ndarray
    place: int
    entry_bytes: int
    target_start: np.ndarray
    path: str


def rewinder(heap: Heap, sources: list[Spans], targets: list[Spans]) -> Callable[[], None]:
    """Compile the rewinding of `heap`, into which each of `sources` is then copied as its target.

    The sources may lie in that heap, so they are gathered first. Both are contiguous, and their lengths are equal.
    """
    if any(spans.entry.is_nested for spans in sources):

        def rewind_nested() -> None:
            kept = gathered(sources)
            heap.rewind()
            store(targets, kept)

        return rewind_nested

    rows = [(source.reshape(-1), target.reshape(-1)) for source, target in zip(sources, targets, strict=True)]
    columns = [
        _Column(source.length, source.start, place, size, target.start[:, place], source.entry.path)
        for source, target in rows
        for place, size in enumerate(source.entry.bytes)
    ]

    def rewind() -> None:
        segments, runs = sources[0].heap.segments() if sources else [], []
        for length, start, place, size, _, _ in columns:
            *offsets, total = itertools.accumulate(length.tolist(), initial=0)
            native.move_spans(run := np.empty((total, size), np.uint8), segments, length, start, place, False)
            runs.append((run, offsets))
        heap.rewind()
        for column, (run, offsets) in zip(columns, runs, strict=True):
            address, size = heap.append(run, column.path), column.entry_bytes
            column.target_start[:] = [address + offset * size for offset in offsets]

    return rewind


def moved_to(heap: Heap, tree: ArrayTree) -> ArrayTree:
    """A copy of a node, with its entries appended to `heap`."""
    store(copy := in_heap(tree_map(np.array, tree), heap), tree)
    return copy


def _map_spans(function: Callable[[Spans], Any], tree: ArrayTree) -> ArrayTree:
    return tree_map(lambda node: function(node) if isinstance(node, Spans) else node, tree, stop=Spans)
