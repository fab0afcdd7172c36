"""Moving rows to and from a ring. A row's key is int64, and its slot is the key modulo the ring's length."""

from __future__ import annotations

import numpy as np

TILE = 64


class Mover:
    """Moves columns to and from uint8 `records` [N, size], at the `spans` [F, 2] of an offset and a size each.

    A column is a contiguous array with a row for each key, whatever the shapes of the two. While the int64 `width`
    [1] is above 1, each whole tile of [TILE, width] slots is stored transposed. So the steps of one of `width`
    environments, whose keys are that far apart, lie side by side.
    """

    def __init__(self, records: np.ndarray, blank: np.ndarray, spans: np.ndarray, width: np.ndarray, /) -> None:
        self._records, self._blank, self._width = records, blank, width
        self._spans = [slice(offset, offset + size) for offset, size in spans.reshape(-1, 2).tolist()]

    def gather(self, keys: np.ndarray, columns: list[np.ndarray], /) -> None:
        """Fill the columns. A negative key gives the record `blank` [size]."""
        self._gather(keys, self._spans, columns)

    def gather_steps(self, steps: np.ndarray, origins: np.ndarray, columns: list[np.ndarray], split: int, /) -> None:
        """`gather` for the keys `steps` [L, n], but the first `split` columns come from the record before each step.

        That is the step in the row above, or where there is none, the column's key in `origins` [n].
        """
        if not steps.size:
            return
        steps, origins = steps.reshape(-1, origins.size), origins.reshape(1, -1)
        before = np.concatenate([origins, np.where(steps[:-1] < 0, origins, steps[:-1])])
        self._gather(np.where(steps < 0, -1, before), self._spans[:split], columns[:split])
        self._gather(steps, self._spans[split:], columns[split:])

    def compare(self, marks: np.ndarray, keys: np.ndarray, columns: list[np.ndarray], floor: int, /) -> None:
        """Set the bool `marks` [n] where a row differs from its key's record in any byte, from the key `floor` on."""
        if not len(keys):
            return
        slots, kept = self._places(keys), keys >= max(floor, 0)
        for span, column in zip(self._spans, columns, strict=True):
            marks |= kept & (self._records[slots, span] != as_bytes(column, len(keys))).any(axis=1)

    def scatter(self, keys: np.ndarray, columns: list[np.ndarray], floor: int, /) -> None:
        """Store the columns' rows, but for those whose key is below `floor`."""
        if not len(keys := keys.reshape(-1)):
            return
        kept = np.flatnonzero(keys >= max(floor, 0))
        slots = self._places(keys[kept])
        for span, column in zip(self._spans, columns, strict=True):
            self._records[slots, span] = as_bytes(column, len(keys))[kept]

    def _gather(self, keys: np.ndarray, spans: list[slice], columns: list[np.ndarray]) -> None:
        if not len(keys := keys.reshape(-1)):
            return
        slots, missing = self._places(keys), np.flatnonzero(keys < 0)
        for span, column in zip(spans, columns, strict=True):
            cells = as_bytes(column, len(keys))
            cells[:] = self._records[slots, span]
            cells[missing] = self._blank[span]

    def _places(self, keys: np.ndarray) -> np.ndarray:
        return record_places(keys, len(self._records), int(self._width[0]))


def record_places(keys: np.ndarray, capacity: int, width: int) -> np.ndarray:
    """Where each key's record lies, in tiles of this `width`."""
    slots = keys % capacity
    if not 1 < width <= capacity:
        return slots
    time, column = np.divmod(slots, width)
    transposed = (time - time % TILE) * width + column * TILE + time % TILE
    return np.where(slots < capacity - capacity % (width * TILE), transposed, slots)


def mark_unequal(marks: np.ndarray, a: np.ndarray, b: np.ndarray, /) -> None:
    """Set the bool `marks` [n] where a row of `a` and of `b` differ in any byte."""
    marks |= (as_bytes(a, marks.size) != as_bytes(b, marks.size)).any(axis=1).reshape(marks.shape)


def move_runs(
    heap: np.ndarray, cursors: np.ndarray, rows: np.ndarray, counts: np.ndarray, pad: bytes | None = None, /
) -> None:
    """Pack `rows` into the uint8 ring `heap`; or, given the element `pad`, unpack them from it and pad them.

    A row is R runs of equal width, of which the first `counts` [n, R] bytes are real. They lie end to end from
    the row's place in `cursors` [n], which advances. A row whose cursor is negative has nothing in the heap.
    """
    if not counts.size:
        return
    runs = as_bytes(rows, counts.size)
    counts = counts.reshape(len(cursors), -1) * (cursors >= 0)[:, None]
    if counts.min() < 0 or counts.max() > min(runs.shape[1], len(heap)):
        raise ValueError("the runs do not fit their rows or their heap")
    real, totals = np.arange(runs.shape[1]) < counts.reshape(-1, 1), counts.sum(axis=1)
    places = (np.repeat(cursors - (totals.cumsum() - totals), totals) + np.arange(totals.sum())) % len(heap)
    if pad is None:
        heap[places] = runs[real]
    else:
        runs[:] = np.resize(np.frombuffer(pad, np.uint8), runs.shape[1])
        runs[real] = heap[places]
    cursors += totals


def as_bytes(array: np.ndarray, count: int) -> np.ndarray:
    """A contiguous array as uint8 [count, bytes]."""
    return array.reshape(-1).view(np.uint8).reshape(count, array.nbytes // count if count else 1)
