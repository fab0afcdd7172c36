"""Where each stream of steps has got to. A stream is one column of one source."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.core.checks import as_int
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.replay.header import STREAM_CHANGES, STREAM_COUNT, Header
from rlbuffers.replay.intake import Columns
from rlbuffers.schema.field import Slot

MAX_STREAMS = 1 << 16
FEW_STREAMS = 256  # a list of this many is searched in no time
_INT = np.dtype(np.int64)
_NEWEST = np.iinfo(np.int64).max

# An entry: the source's hash, the column, the key of the open episode's last step or 0, the next step's place in that
# episode, the index that the source's next rollout should have, and a digest of its last observation, if evicted.
SOURCE, COLUMN, TIP, POSITION, NEXT_INDEX, DIGEST = range(6)


class Streams:
    """A list in the table's memory, so that any process can continue any stream. A stream with no open episode needs
    no entry, so such entries are used again, and the list stays in proportion to the open episodes. When it is full of
    those, the streams that have been silent for longest give up their entries, and their episodes are cut."""

    def __init__(self, entries: np.ndarray, header: Header) -> None:
        self.entries, self._header = entries, header
        self._found: dict[tuple[int, int], np.ndarray] = {}
        self._changes = -1
        # The tip is written last, since `Appender.rebuild` trusts the rest of an entry whose tip is sound.
        spans = np.array([(8 * column, 8) for column in (NEXT_INDEX, POSITION, TIP)], np.int64)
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

    def known(self, source: int, width: int) -> tuple[np.ndarray, bool]:
        """The entries of a source's first `width` columns, with -1 for any that has none, and whether all have."""
        if self._changes != self._header[STREAM_CHANGES] or len(self._found) > 4096:
            self._found, self._changes = {}, self._header[STREAM_CHANGES]
        if (places := self._found.get((source, width))) is not None:
            return places, True
        used, places = self.used, np.full(width, -1, np.int64)
        own = np.flatnonzero(used[:, SOURCE] == source)
        own = own[used[own, COLUMN] < width]
        places[used[own, COLUMN]] = own
        if complete := bool(places.min() >= 0):
            self._found[source, width] = places
        return places, complete

    def read(self, places: np.ndarray) -> Columns:
        """Each stream's next index, position and tip, which are 0 for the place -1."""
        width = len(places)
        cursors = [np.empty(width, _INT), np.empty(width, _INT), np.empty(width, _INT)]
        self._cursors.gather(places, cursors)
        return cursors

    def write(self, places: np.ndarray, cursors: Columns) -> None:
        """The reverse of `read`."""
        self._cursors.scatter(places, cursors, 0)

    def claim(self, source: int, places: np.ndarray, cut: Callable[[np.ndarray], None]) -> None:
        """Give an entry to each column that has none in `places`."""
        count, columns = self._header[STREAM_COUNT], np.flatnonzero(places < 0)
        tips = self.used[:, TIP].copy()
        tips[places[places >= 0]] = _NEWEST  # the source's own entries stay
        idle = np.flatnonzero(tips == 0)
        # Samplers whose columns are idle only for a moment should not take each other's entries at every write.
        reused = min(len(idle), len(columns)) if count >= FEW_STREAMS and 2 * len(idle) >= count else 0
        new = np.arange(count, min(count + len(columns) - reused, len(self.entries)))
        grown = count + len(new)
        if wanted := len(columns) - len(new):
            taken = idle[:wanted] if wanted <= len(idle) else _least(tips, wanted)
            self._header[STREAM_CHANGES] += 1
            if wanted > len(idle):
                cut(self.entries[taken, TIP])
            new = np.concatenate([new, taken])
        self.entries[new] = 0
        self.entries[new, COLUMN], self.entries[new, SOURCE] = columns, source
        self._header[STREAM_COUNT] = grown
        places[columns] = new


def _least(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` least values, in ascending order of place."""
    return values.argmin(0, keepdims=True) if count == 1 else np.sort(values.argpartition(count - 1)[:count])


def source_id(source: Any) -> int:
    """A name as a positive 63-bit number that is the same in every process."""
    return 1 if source is None else _hash(_spelled(source).encode())


def digests(columns: Columns, rows: np.ndarray) -> list[int]:
    return [_hash(b"".join(column[row].tobytes() for column in columns)) for row in rows.tolist()]


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1 | 2


def _spelled(source: Any) -> str:
    if isinstance(source, tuple):
        return f"({','.join(map(_spelled, source))})"
    if isinstance(source, str):
        return ascii(str(source))
    if (number := as_int(source)) is None:
        raise ConfigError(f"source must be a string, an integer or a tuple of them, got {describe(source)}.")
    return str(number)
