"""Keys that stay unique when a table goes back to its checkpoint."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_SHIFT = 48


class Lives:
    """A table that has gone back hands out the keys of the rows that it lost again. So the keys that clients see
    have, in their high bits, the number of the life in which their row was stored.

    `spans` has that number and the first key of each life that has left rows.
    """

    def __init__(self, spans: Sequence[Sequence[int]] = ((0, 0),)) -> None:
        self.spans = [(int(life), int(first)) for life, first in spans]
        self._lives, self._firsts = np.array(self.spans, np.int64).T
        self.count = self.spans[-1][0]

    def following(self, end: int) -> Lives:
        """With one more life, whose first key is `end`."""
        return Lives([*(span for span in self.spans if span[1] < end), (self.count + 1, end)])

    def outward(self, keys: np.ndarray) -> np.ndarray:
        if not self.count:
            return keys
        return keys + (self._lives[self._firsts.searchsorted(keys, "right") - 1] << _SHIFT)

    def inward(self, keys: np.ndarray) -> np.ndarray:
        """The table's own keys, with -1 for those of rows that were lost."""
        own = keys & (1 << _SHIFT) - 1
        return np.where(self.outward(own) == keys, own, -1)
