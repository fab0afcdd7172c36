"""Keys that stay unique when a table goes back to its checkpoint."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_SHIFT = 48


class KeyMap:
    """Translates between the table's keys and the keys that clients see.

    A table that has gone back to its checkpoint reuses the keys of the rows that it lost. So the high bits of a
    client's key count the restarts before its row was stored. `spans` has that count and the first key for each run of
    the table that has left rows.
    """

    def __init__(self, spans: Sequence[Sequence[int]] = ((0, 0),)) -> None:
        self.spans = [(int(restarts), int(first)) for restarts, first in spans]
        self._restarts, self._firsts = np.array(self.spans, np.int64).T
        self.restarts = int(self._restarts[-1])

    def after_restart(self, end: int) -> KeyMap:
        """The map after one more restart, from which the table's keys go on at `end`."""
        return KeyMap([*((restarts, first) for restarts, first in self.spans if first < end), (self.restarts + 1, end)])

    def to_client(self, keys: np.ndarray) -> np.ndarray:
        if not self.restarts:
            return keys
        return np.where(keys < 0, -1, keys + (self._restarts[self._firsts.searchsorted(keys, "right") - 1] << _SHIFT))

    def to_table(self, keys: np.ndarray) -> np.ndarray:
        """The table's own keys, with -1 for those of rows that were lost."""
        own = keys & (1 << _SHIFT) - 1
        return np.where(self.to_client(own) == keys, own, -1)
