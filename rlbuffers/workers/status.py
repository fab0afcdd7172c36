"""What a worker is doing, as one number in shared memory that outlives the worker."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_COLUMN_SHIFT, _COUNT_SHIFT, _COUNTS = 4, 36, 1 << 27


class Activity(enum.IntEnum):
    STARTING = 0
    WAITING = 1  # for the caller
    OTHER = 2  # anything without a name of its own: imports, `call`, copying environments
    CLOSING = 3
    CONSTRUCTOR = 4
    RESET = 5
    STEP = 6
    POLICY = 7


class Status(NamedTuple):
    activity: Activity
    column: int

    @staticmethod
    def of(number: int) -> Status:
        return Status(Activity(number % (1 << _COLUMN_SHIFT)), number % (1 << _COUNT_SHIFT) >> _COLUMN_SHIFT)

    def __str__(self) -> str:
        if Activity.CONSTRUCTOR <= self.activity <= Activity.STEP:
            return f"in the {self.activity.name.lower()} of env {self.column}"
        places = {Activity.STARTING: "while starting", Activity.POLICY: "in the policy"}
        return places.get(self.activity, "outside any reset or step")


class WorkerStatus:
    """The worker's end. Every mark is a new number, so a number that stays the same means that the worker is stuck.

    Single steps are marked only if the worker is `watched`, since that costs a call for each.
    """

    def __init__(self, cell: np.ndarray | None = None, watched: bool = False) -> None:
        self.watched = watched
        self._cell: Any = (np.zeros(1, np.int64) if cell is None else cell).data
        self._counts = itertools.count(1)

    def mark(self, activity: int, column: int = 0) -> None:
        self._cell[0] = next(self._counts) % _COUNTS << _COUNT_SHIFT | column << _COLUMN_SHIFT | activity

    def note_progress(self) -> None:
        self.mark(*Status.of(self._cell[0]))

    def marking(self, function: Callable[..., Any], activity: Activity, column: int = 0) -> Callable[..., Any]:
        """`function`, which in a watched worker makes a mark before each call."""
        if not self.watched:
            return function
        cell, counts, code = self._cell, self._counts, column << _COLUMN_SHIFT | activity

        def marked(*arguments: Any) -> Any:
            cell[0] = next(counts) % _COUNTS << _COUNT_SHIFT | code
            return function(*arguments)

        return marked
