"""Where each stream of steps has got to. A stream is one column of one source, such as one sampler's environment."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from rlbuffers import native
from rlbuffers.core.checks import as_int
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import Columns
from rlbuffers.replay.storage.header import STREAM_CHANGES, STREAM_COUNT, Header
from rlbuffers.replay.storage.jagged import row_bytes
from rlbuffers.schema.slots import Slot

MAX_STREAMS = 1 << 16
FEW_STREAMS = 256  # a list of this many is searched in no time
_INT = np.dtype(np.int64)
_NEWEST = np.iinfo(np.int64).max

SourceName: TypeAlias = "str | int | tuple[SourceName, ...] | None"

# The columns of an entry. `native.step_appender` relies on their order, and so does the file format.
SOURCE = 0  # the hash of the source's name
COLUMN = 1  # which of the source's environments
LAST_KEY = 2  # the key of the open episode's last step, or 0 if no episode is open
POSITION = 3  # the next step's place in that episode
NEXT_INDEX = 4  # the `index` that the source's next rollout should have
DIGEST = 5  # a hash of the last observation, once that observation has been evicted


class Streams:
    """A list of streams in the table's memory, so that any process can continue any stream.

    A stream with no open episode needs no entry, so its entry may be reused. When every entry has an open episode, the
    streams that have been silent for longest give up their entries, and their episodes are cut.
    """

    def __init__(self, entries: np.ndarray, header: Header) -> None:
        self.entries, self._header = entries, header
        self._cache: dict[tuple[int, int], np.ndarray] = {}
        self._cached_at = -1
        # LAST_KEY is written last, since `Appender.rebuild` trusts the rest of an entry whose LAST_KEY is valid.
        spans = np.array([(8 * column, 8) for column in (NEXT_INDEX, POSITION, LAST_KEY)], np.int64)
        records, untiled = entries.view(np.uint8), np.zeros(1, np.int64)
        self._cursors = native.record_mover(records, np.zeros_like(records[0]), spans, untiled)

    @staticmethod
    def slot(capacity: int) -> Slot:
        return Slot((min(max(capacity, FEW_STREAMS), MAX_STREAMS), DIGEST + 1), np.dtype(np.int64))

    @property
    def used(self) -> np.ndarray:
        return self.entries[: self._header[STREAM_COUNT]]

    def check_width(self, width: int) -> None:
        if width > len(self.entries):
            raise ConfigError(
                f"Got {width} columns, but this Replay follows at most {len(self.entries)} streams. "
                f"Raise capacity; the limit is {MAX_STREAMS:,}."
            )

    def look_up(self, source: int, width: int) -> tuple[np.ndarray, bool]:
        """The row in `entries` of each of a source's `width` columns, or -1, and whether every column has a row."""
        if self._cached_at != self._header[STREAM_CHANGES] or len(self._cache) > 4096:
            self._cache, self._cached_at = {}, self._header[STREAM_CHANGES]
        if (rows := self._cache.get((source, width))) is not None:
            return rows, True
        used, rows = self.used, np.full(width, -1, np.int64)
        own = np.flatnonzero(used[:, SOURCE] == source)
        own = own[used[own, COLUMN] < width]
        rows[used[own, COLUMN]] = own
        if complete := bool(rows.min() >= 0):
            self._cache[source, width] = rows
        return rows, complete

    def read(self, rows: np.ndarray) -> Columns:
        """The NEXT_INDEX, POSITION and LAST_KEY [n] of these entries. All three are 0 for the row -1."""
        width = len(rows)
        cursors = [np.empty(width, _INT), np.empty(width, _INT), np.empty(width, _INT)]
        self._cursors.gather(rows, cursors)
        return cursors

    def write(self, rows: np.ndarray, cursors: Columns) -> None:
        """The reverse of `read`."""
        self._cursors.scatter(rows, cursors, 0)

    def restore(self, saved: np.ndarray) -> None:
        """Fill an empty list with saved entries."""
        if len(saved) > FEW_STREAMS:
            saved = saved[saved[:, LAST_KEY] > 0]
        if len(saved) > len(self.entries):  # after a change of capacity; the episodes of the rest are cut
            saved = saved[saved[:, LAST_KEY].argsort()[-len(self.entries) :]]
        self.entries[: len(saved)], self._header[STREAM_COUNT] = saved, len(saved)

    def claim(self, source: int, rows: np.ndarray, cut: Callable[[np.ndarray], None]) -> None:
        """Give an entry to each column whose row is -1, and update `rows`. `cut` ends the episodes that lose theirs."""
        count, columns = self._header[STREAM_COUNT], np.flatnonzero(rows < 0)
        last_keys = self.used[:, LAST_KEY].copy()
        last_keys[rows[rows >= 0]] = _NEWEST  # the source's own entries stay
        idle = np.flatnonzero(last_keys == 0)
        # Samplers whose columns are idle only for a moment should not take each other's entries at every write.
        reused = min(len(idle), len(columns)) if count >= FEW_STREAMS and 2 * len(idle) >= count else 0
        new = np.arange(count, min(count + len(columns) - reused, len(self.entries)))
        grown = count + len(new)
        if wanted := len(columns) - len(new):
            taken = idle[:wanted] if wanted <= len(idle) else _smallest(last_keys, wanted)
            self._header[STREAM_CHANGES] += 1
            if wanted > len(idle):
                cut(self.entries[taken, LAST_KEY])
            new = np.concatenate([new, taken])
        self.entries[new] = 0
        self.entries[new, COLUMN], self.entries[new, SOURCE] = columns, source
        self._header[STREAM_COUNT] = grown
        rows[columns] = new


def _smallest(values: np.ndarray, count: int) -> np.ndarray:
    """The indexes of the `count` smallest values, in ascending order of index."""
    return values.argmin(0, keepdims=True) if count == 1 else np.sort(values.argpartition(count - 1)[:count])


def source_id(source: SourceName) -> int:
    """A name as a positive 63-bit number that is the same in every process."""
    if type(source) is str:
        return _string_id(source)
    return 1 if source is None else _hash(_canonical(source).encode())


@functools.lru_cache(1024)
def _string_id(source: str) -> int:
    """Cached, since each of a sampler's rollouts brings the same name."""
    return _hash(_canonical(source).encode())


def digests(columns: Columns, rows: np.ndarray) -> list[int]:
    """A hash of each of these rows of an observation's columns."""
    return [_hash(b"".join(row_bytes(column, row) for column in columns)) for row in rows.tolist()]


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1 | 2


def _canonical(source: SourceName) -> str:
    if isinstance(source, tuple):
        return f"({','.join(map(_canonical, source))})"
    if isinstance(source, str):
        return ascii(str(source))
    if (number := as_int(source)) is None:
        raise ConfigError(f"source must be a string, an integer or a tuple of them, got {describe(source)}.")
    return str(number)
