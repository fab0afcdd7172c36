"""One vector environment among a sampler's columns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from rlbuffers.buffers.rollout import End
from rlbuffers.core.errors import SchemaError
from rlbuffers.sampling.vector.source import VectorSource


class Block:
    """A vector environment, its columns, and the running totals of their episodes.

    Compiled steps hold the arrays and lists, so those are changed only in place.
    """

    def __init__(self, source: VectorSource, columns: range) -> None:
        self.source, self.columns = source, columns
        self.totals = np.zeros(len(columns))
        self.starts = np.zeros(len(columns), np.int64)  # the step of the current rollout at which each episode began
        self.resetting = np.zeros(len(columns), bool)  # whether a column's next step is only a reset
        self.staggers: np.ndarray | None = None  # steps until each column's staggering cut, while any is to come
        self.age = 0  # steps since all columns were reset, up to the start of this rollout
        self.ends: list[End] = []
        self.limited: list[End] = []  # those at `max_steps`, which take no row of final observations

    def begin_episodes(self, staggers: np.ndarray | None) -> None:
        self.totals[:] = self.starts[:] = self.resetting[:] = self.age = 0
        self.staggers = staggers

    def count_down(self, ended: np.ndarray) -> list[int]:
        """Take a step off the staggers. The result has the places of those that run out in mid-episode."""
        assert self.staggers is not None
        due = (self.staggers == 1) & ~ended
        self.staggers = np.maximum(self.staggers - 1, 0) if self.staggers.max() > 1 else None
        return due.nonzero()[0].tolist()

    def finish(self, T: int) -> list[End]:
        """The episodes that ended in the rollout just made."""
        ends = self.ends + self.limited
        self.ends.clear()
        self.limited.clear()
        self.starts -= T
        self.age += T
        return ends


@contextlib.contextmanager
def blame_block(columns: range) -> Iterator[None]:
    """Name the environment in whatever is raised, or all those of the block if it is not known which."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, SchemaError) and error.row is not None and error.row < len(columns):
            error.env = columns[error.row]
        else:
            error.add_note(f"Raised in the vector environment of envs {columns[0]} to {columns[-1]}.")
        raise
