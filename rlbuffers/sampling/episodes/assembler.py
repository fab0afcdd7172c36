"""Putting the real rows of many chunks together, with one episode in each column."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import check_memory, fill, repeat
from rlbuffers.buffers.rollout import End, Restart, Times
from rlbuffers.buffers.storage import Storage, samples_schema, storage_slots
from rlbuffers.core.errors import MemoryLimitError
from rlbuffers.core.tree import ArrayTree, leaves, merge_axes, with_leaves
from rlbuffers.sampling.episodes.dealer import Chunk
from rlbuffers.sampling.limits import MAX_SIDE
from rlbuffers.sampling.state import Filled
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import Heap, has_spans, spans_in, store

_FIX = "If an episode may never end, cut it with max_steps. Otherwise collect fewer episodes at once."


class _Piece(NamedTuple):
    """Copies of some rows of a chunk, and where they belong in the result."""

    steps: np.ndarray
    columns: np.ndarray
    arrays: list[np.ndarray]


class Assembler:
    """The result's length is known only at the end, so until then it keeps just the real rows."""

    def __init__(self, schema: Mapping[str, Schema], count: int) -> None:
        self._schema, self._row = schema, as_field(samples_schema(schema)).layout(Site())
        self._heap = Heap() if has_spans(self._row) else None
        self._lengths = [0] * count
        self._ends: dict[int, End] = {}
        self._rows: list[_Piece] = []
        self._finals: list[_Piece] = []
        self._crops: Counter[str] = Counter()
        self._restarts: list[Restart] = []
        self._seconds = np.zeros(3)
        self._lost_writes: list[str] = []
        self._check_room()

    def add(self, chunk: Chunk) -> None:
        filled, storage, lengths = chunk.filled, chunk.filled.storage, self._lengths
        if chunk.abandoned:
            self._forget(chunk.abandoned)
        rows, steps, columns, ended, final_rows = list[int](), list[int](), list[int](), [], []
        for number, column, start, stop, end in filled.segments:
            rows += range(start * storage.B + column, stop * storage.B, storage.B)
            steps += range(lengths[number], lengths[number] + stop - start)
            columns += [number] * (stop - start)
            lengths[number] += stop - start
            if end is not None:
                _, _, final_row, _, total_reward, _ = end
                self._ends[number] = lengths[number] - 1, number, number, lengths[number], total_reward, True
                ended.append(number)
                final_rows.append(final_row)
        self._check_room()
        self._rows.append(self._copied(merge_axes(storage.samples), rows, steps, columns))
        self._finals.append(self._copied(storage.finals, final_rows, [0] * len(ended), ended))
        self._crops.update(filled.crops)
        self._restarts += filled.restarts
        self._seconds += filled.times
        self._lost_writes += filled.lost_writes

    def _copied(self, node: ArrayTree, rows: list[int], steps: list[int], columns: list[int]) -> _Piece:
        sources = leaves(node)
        arrays = [np.empty((len(rows), *source.shape[1:]), source.dtype) for source in sources]
        native.gather(arrays, sources, np.array(rows, np.int64))
        if self._heap and rows:  # the chunk's own heap is about to be reused
            for spans in spans_in(with_leaves(node, arrays)):
                store(spans._with(heap=self._heap), spans)
        return _Piece(np.array(steps, np.int64), np.array(columns, np.int64), arrays)

    def _forget(self, numbers: list[int]) -> None:
        for place, (steps, columns, arrays) in enumerate(self._rows):
            kept = ~np.isin(columns, numbers)
            self._rows[place] = _Piece(steps[kept], columns[kept], [array[kept] for array in arrays])
        for number in numbers:
            self._lengths[number] = 0

    def _check_room(self) -> None:
        """Every column is as long as the longest episode."""
        if (longest := max(self._lengths)) > MAX_SIDE:
            number = self._lengths.index(longest)
            raise MemoryLimitError(f"The episode in column {number} has passed {MAX_SIDE:,} steps. {_FIX}")
        check_memory(repeat(self._row, longest + 1, len(self._lengths)), _FIX)

    def finish(self, random_keys: Sequence[int | None]) -> tuple[Filled, np.ndarray]:
        """The whole rollout, and the mask of its real rows."""
        T, B = max(self._lengths), len(self._lengths)
        storage = Storage(self._schema, T, B, shared=False, heap=self._heap, final_rows=B)
        slots = storage_slots(self._schema, T, B)[0]
        fill([storage.rows, storage.carry, storage.opening], [slots["rows"], slots["carry"], slots["opening"]])
        storage.opening.key[:] = random_keys
        for node, pieces in ((merge_axes(storage.samples), self._rows), (storage.finals, self._finals)):
            targets = leaves(node)
            while pieces:  # each is freed as soon as it is in place
                steps, columns, arrays = pieces.pop()
                rows = steps * B + columns
                for target, array in zip(targets, arrays, strict=True):
                    target[rows] = array
        ends, times = list(self._ends.values()), Times(*self._seconds.tolist())
        filled = Filled(storage, ends, dict(self._crops), self._restarts, times, None, self._lost_writes)
        return filled, np.arange(T)[:, None] < np.array(self._lengths)
