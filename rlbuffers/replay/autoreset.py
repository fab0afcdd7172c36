"""Noticing a loop that gives `Replay.add` a vector environment's results across its automatic resets."""

from __future__ import annotations

import numpy as np

from rlbuffers.core.errors import warn
from rlbuffers.replay.intake import Columns, unequal_rows

_ENOUGH = 8  # episodes


class AutoresetWatch:
    """Warns if each of the first few episodes starts from the final observation of the one before it.

    In next-step mode that first row is a reset, and in same-step mode that final observation is the new episode's.
    One episode that starts elsewhere ends the watch, so a right loop pays for it only until then.
    """

    def __init__(self) -> None:
        self.active, self._count = True, 0
        self._last: tuple[int, np.ndarray, Columns] | None = None  # a step's width, ended columns and their finals

    def see(self, observations: Columns, successors: Columns, ended: np.ndarray) -> None:
        last, self._last = self._last, None
        if last is not None and last[0] == len(ended):
            self._count += len(last[1])
            if unequal_rows(_rows(observations, last[1]), last[2], len(last[1])).any():
                self.active = False
            elif self._count >= _ENOUGH:
                self.active = False
                warn(
                    f"Each of the first {self._count} new episodes started from the final observation of the one "
                    "before. If they come from a vector environment, its automatic resets are being stored as "
                    "transitions. Collect with a sampler and use extend, or disable autoreset and reset the ended "
                    "environments after add."
                )
        if len(columns := ended.nonzero()[0]):
            finals = _rows(successors, columns)
            # An observation that never changes, as a bandit's, says nothing.
            moved = unequal_rows(_rows(observations, columns), finals, len(columns))
            self._last = (len(ended), columns[moved], _rows(finals, moved)) if moved.any() else None


def _rows(columns: Columns, index: np.ndarray) -> Columns:
    return [column[index] for column in columns]
