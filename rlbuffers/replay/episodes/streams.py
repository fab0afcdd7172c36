"""Where each stream of steps has got to. A stream is one column of one source, such as one sampler's environment.

In a file, a stream is six int64: its source's hash; its column; the key of its last step (negated if that ended an
episode) or 0; the next step's place in its episode, and in the high 32 bits, in the stream; the next rollout's index;
and a digest of its last observation, if that was evicted. A source's hash is 1 for None and 4 for `add_episode`. Other
hashes and the digests come from BLAKE2b.
"""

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
from rlbuffers.native.twins.chain import STREAM_PART
from rlbuffers.replay.storage.header import START, STREAM_CHANGES, STREAM_COUNT, Header
from rlbuffers.replay.storage.jagged import row_bytes
from rlbuffers.schema.slots import Slot

MAX_STREAMS = 1 << 16
FEW_STREAMS = 256  # a list of this many is searched in no time
WHOLE_EPISODES = 4  # the source of episodes that come whole; no name has this hash
_INT = np.dtype(np.int64)
_OPEN, _NEWEST = 1 << 62, np.iinfo(np.int64).max

SourceName: TypeAlias = "str | int | tuple[SourceName, ...] | None"

# The columns of an entry. `native.step_appender` relies on their order, and so does the file format.
SOURCE = 0  # the hash of the source's name
COLUMN = 1  # which of the source's environments
LAST_KEY = 2  # the key of the stream's last step, negated if that ended an episode, or 0
POSITION = 3  # the next step's place in its episode, and in the high 32 bits its place in the stream
NEXT_INDEX = 4  # the `index` that the source's next rollout should have
DIGEST = 5  # a hash of the last observation, once that observation has been evicted


class Streams:
    """A list of streams in the table's memory, so that any process can continue any stream.

    In a long list, the entry of a stream with no open episode may be reused, and the stream then starts anew. When the
    list is full, the streams that have been silent for longest give up their entries, and their episodes are cut.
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
        if self._cached_at != self._header[STREAM_CHANGES] or len(self._cache) > MAX_STREAMS:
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

    def end_episodes(self, rows: np.ndarray | slice) -> None:
        """Note that these streams have no open episode."""
        self.used[rows, LAST_KEY] = -abs(self.used[rows, LAST_KEY])
        self.used[rows, POSITION] &= STREAM_PART

    def restore(self, saved: np.ndarray) -> None:
        """Fill an empty list with saved entries."""
        if len(saved) > len(self.entries):  # after a change of capacity; the episodes of the rest are cut
            saved = saved[_worth(saved[:, LAST_KEY]).argsort()[-len(self.entries) :]]
        self.entries[: len(saved)], self._header[STREAM_COUNT] = saved, len(saved)

    def claim(self, source: int, rows: np.ndarray, cut: Callable[[np.ndarray], None], across: bool) -> None:
        """Give an entry to each column whose row is -1, and update `rows`. `cut` ends the episodes that lose theirs.
        For a view `across` episodes, a stream is idle only once all its steps have been evicted.
        """
        count, columns = self._header[STREAM_COUNT], np.flatnonzero(rows < 0)
        worth = _worth(self.used[:, LAST_KEY])
        worth[rows[rows >= 0]] = _NEWEST  # the source's own entries stay
        idle = np.flatnonzero(worth < (max(self._header[START], 1) if across else _OPEN))
        # Samplers whose columns are idle only for a moment should not take each other's entries at every write.
        reused = min(len(idle), len(columns)) if count >= FEW_STREAMS and 2 * len(idle) >= count else 0
        new = np.arange(count, min(count + len(columns) - reused, len(self.entries)))
        grown = count + len(new)
        if wanted := len(columns) - len(new):
            taken = idle[:wanted] if wanted <= len(idle) else _smallest(worth, wanted)
            self._header[STREAM_CHANGES] += 1
            if wanted > len(idle):
                cut(self.entries[taken, LAST_KEY])
            new = np.concatenate([new, taken])
        self.entries[new] = 0
        self.entries[new, COLUMN], self.entries[new, SOURCE] = columns, source
        self._header[STREAM_COUNT] = grown
        rows[columns] = new


def _worth(last_keys: np.ndarray) -> np.ndarray:
    """Ranks streams for keeping: those with an open episode above the rest, and then the latest first."""
    return np.where(last_keys > 0, last_keys + _OPEN, -last_keys)


def _smallest(values: np.ndarray, count: int) -> np.ndarray:
    """The indexes of the `count` smallest values, in ascending order of index."""
    return values.argmin(0, keepdims=True) if count == 1 else np.sort(values.argpartition(count - 1)[:count])


def source_id(source: SourceName) -> int:
    """A name as a positive 63-bit number that is the same in every process."""
    if type(source) is str or type(source) is int:
        return _simple_id(source)
    return 1 if source is None else _hash(_canonical(source).encode())


@functools.lru_cache(MAX_STREAMS)
def _simple_id(source: str | int) -> int:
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
