"""Noticing a loop that gives `Replay.add` a vector environment's results across its automatic resets."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rlbuffers.core.errors import warn
from rlbuffers.core.tree import Columns
from rlbuffers.replay.storage.validate import unequal_rows

_EPISODES_TO_WARN = 8


class _Ends(NamedTuple):
    """The episodes that ended in one step of B environments."""

    B: int
    envs: np.ndarray
    final_observations: Columns


class AutoresetWatch:
    """Warns if each of the first few episodes starts from the final observation of the one before it.

    In next-step mode that first row is a reset, and in same-step mode that final observation is the new episode's.
    One episode that starts elsewhere ends the watch, so a correct loop pays for it only until then.
    """

    def __init__(self) -> None:
        self.active, self._count = True, 0
        self._last: _Ends | None = None

    def check(self, observations: Columns, next_observations: Columns, ended: np.ndarray) -> None:
        """Look at one step of B environments, of which `ended` [B] ended an episode."""
        last, self._last = self._last, None
        if last is not None and len(ended) == last.B:
            self._count += len(last.envs)
            if unequal_rows(_rows(observations, last.envs), last.final_observations, len(last.envs)).any():
                self.active = False
            elif self._count >= _EPISODES_TO_WARN:
                self.active = False
                warn(
                    f"Each of the first {self._count} new episodes started from the final observation of the one "
                    "before. If they come from a vector environment, its automatic resets are being stored as "
                    "transitions. Collect with a sampler and use extend, or disable autoreset and reset the ended "
                    "environments after add."
                )
        if len(envs := ended.nonzero()[0]):
            finals = _rows(next_observations, envs)
            # An observation that never changes, as a bandit's, says nothing.
            moved = unequal_rows(_rows(observations, envs), finals, len(envs))
            self._last = _Ends(len(ended), envs[moved], _rows(finals, moved)) if moved.any() else None


def _rows(columns: Columns, index: np.ndarray) -> Columns:
    return [column[index] for column in columns]
