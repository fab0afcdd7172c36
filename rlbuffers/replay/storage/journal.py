"""Rewriting stored rows, so that a writer that is killed leaves each row old or new."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from rlbuffers import native
from rlbuffers.core.errors import FormatError, SchemaError
from rlbuffers.core.tree import Columns, leaves
from rlbuffers.native.twins.records import Mover, as_bytes
from rlbuffers.replay.storage.header import DIRTY, HEARTBEAT, JOURNALED, Header
from rlbuffers.replay.storage.memory import Memory
from rlbuffers.replay.storage.records import RecordStore

_LEAST_BYTES = 1 << 18
_KEY_BYTES = 8


def journal_bytes(store: RecordStore) -> int:
    """Room for at least one row."""
    return _flag_bytes(store) + max(_LEAST_BYTES, _KEY_BYTES + store.slots["records"].shape[1])


class Journal:
    """New values go to the journal first, then JOURNALED counts their rows, and only then do they go to the records.
    Whoever finds JOURNALED set copies them again. They belong to the last part of a slot.

    The journal has a flag for each of that part's columns, then the keys, and then each flagged column's rows.
    """

    def __init__(self, store: RecordStore, header: Header, memory: Memory, table_bytes: int) -> None:
        self._store, self._header, self._memory, self._table_bytes = store, header, memory, table_bytes
        self._part, self._flag_bytes = len(store.layouts) - 1, _flag_bytes(store)
        self._movers: dict[tuple[int, ...], Mover] = {}

    @cached_property
    def _bytes(self) -> np.ndarray:
        return self._memory.journal(self._table_bytes, journal_bytes(self._store))

    def write(self, keys: np.ndarray, columns: Mapping[int, np.ndarray]) -> None:
        """Store `columns` [n, ...], given by number, for `keys` [n]. -1 is skipped, and the last duplicate wins."""
        if compressed := [each.path for i, each in self._store.compressed[self._part].items() if i in columns]:
            fix = "Give compress a dict that leaves it out; rb.load takes one too."
            raise SchemaError("is compressed, so it has no fixed size and cannot be updated", fix, compressed[0])
        distinct, from_end = np.unique(keys[::-1], return_index=True)
        rows = len(keys) - 1 - from_end[distinct >= 0]
        if not len(rows) or not columns:
            return
        numbers, header = sorted(columns), self._header
        sources = [as_bytes(keys, len(keys)), *(as_bytes(columns[number], len(keys)) for number in numbers)]
        room = (len(self._bytes) - self._flag_bytes) // sum(source.shape[1] for source in sources)
        self._bytes[: self._flag_bytes] = 0
        self._bytes[numbers] = 1
        header[DIRTY] = 1
        for low in range(0, len(rows), room):
            some = rows[low : low + room]
            native.gather(self._arrays(numbers, len(some)), sources, some)
            header[JOURNALED] = len(some)
            self.apply()
            header[HEARTBEAT] += 1
        header[DIRTY] = 0

    def apply(self) -> None:
        """Copy the journal's rows, if it has any, to the records."""
        if not (count := self._header[JOURNALED]):
            return
        numbers = tuple(self._bytes[: self._flag_bytes].nonzero()[0].tolist())
        try:
            keys, *columns = self._arrays(numbers, count)
            if numbers not in self._movers:
                self._movers[numbers] = self._store.mover(self._part, numbers)
        except (KeyError, ValueError):
            raise FormatError("The table's file is corrupt: its unfinished update makes no sense.") from None
        self._movers[numbers].scatter(keys.reshape(-1).view(np.int64), columns, 0)
        self._header[JOURNALED] = 0

    def _arrays(self, numbers: Sequence[int], count: int) -> Columns:
        """The keys and these columns in the journal, as uint8 [count, size]."""
        arrays, start = [], self._flag_bytes
        for size in (_KEY_BYTES, *(self._store.column_bytes(self._part, number) for number in numbers)):
            arrays.append(self._bytes[start : start + count * size].reshape(count, size))
            start += count * size
        return arrays


def _flag_bytes(store: RecordStore) -> int:
    return -(-len(leaves(store.layouts[-1])) // _KEY_BYTES) * _KEY_BYTES
