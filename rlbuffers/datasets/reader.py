"""What the reader of a format provides: a survey of the file, and then its steps in blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from rlbuffers.core.errors import FormatError, RLBuffersError
from rlbuffers.datasets.progress import Report
from rlbuffers.schema import Schema

BLOCK_BYTES = 4 << 20
BLOCK_ROWS = 1 << 16
_FEW_ROWS = 8

Infos = bool | Collection[str]  # all, none, or some by name
Ends = Literal["truncated", "terminated"] | None  # what an ambiguous end counts as; by default, terminated if flagged
Fields = Collection[str] | None  # the observations to keep; by default, all


class ReadOptions(NamedTuple):
    """The arguments of `load_dataset` that decide what a reader gives."""

    infos: Infos = False
    ends: Ends = None
    fields: Fields = None


class Block(NamedTuple):
    """Consecutive steps. The last step of every episode has a flag, and an episode may go on in the next block."""

    rows: dict[str, Any]  # [N] columns, as `Replay.extend` takes them
    unknown: np.ndarray  # [N]: the file has no successor, and `next_observation` repeats the observation


@dataclass
class Counts:
    steps: int = 0
    episodes: int = 0
    lost: int = 0  # steps whose successor is unknown, and matters
    lost_episodes: int = 0  # episodes of nothing but such a step, which are only counted and take one slot
    # An end is ambiguous where its flag means either a true termination or a time limit, or the file has no flag.
    ambiguous_ends: int = 0
    flagged: bool = True  # whether the file has one
    # The greatest length of an episode, how many episodes have it, and how many of those end ambiguously.
    longest: int = 0
    longest_episodes: int = 0
    longest_ambiguous: int = 0

    @property
    def slots(self) -> int:
        return self.steps + self.episodes - self.lost_episodes

    def add_ends(self, lengths: np.ndarray, ambiguous: np.ndarray) -> None:
        """Formats that can have ambiguous ends give each episode's length, and whether its end is ambiguous."""
        if (longest := int(lengths.max(initial=0))) > self.longest:
            self.longest, self.longest_episodes, self.longest_ambiguous = longest, 0, 0
        self.ambiguous_ends += int(ambiguous.sum())
        self.longest_episodes += int((lengths == self.longest).sum())
        self.longest_ambiguous += int(ambiguous[lengths == self.longest].sum())

    @property
    def suggests_time_limit(self) -> bool:
        """Whether the episodes that end ambiguously are exactly the longest ones, and more than one.

        Episodes of a single step are a bandit's, whose ends are true.
        """
        longest_only = 1 < self.ambiguous_ends == self.longest_episodes == self.longest_ambiguous
        return self.flagged and self.longest > 1 and longest_only


class SurveyProgress:
    """Shows a survey's progress. A subclass may stop the survey by raising in `check_size`."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def check_size(self, steps: int, schema: dict[str, Schema]) -> None:
        """Called once the file is known to have at least `steps` steps, before any work that grows with them."""

    def advance(self, done: int, total: int) -> None:
        self._report("Checking", done, total)


class Reader:
    """An open file. `schema` and `notes` are complete once `survey` has run, which must precede `blocks`."""

    def __init__(self, path: Path, format: str, close: Callable[[], Any] = lambda: None) -> None:
        self.path, self.format, self.close = path, format, close
        self.schema: dict[str, Schema] = {}
        self.notes: list[str] = []  # what a user should know before trusting the data

    def survey(self, progress: SurveyProgress) -> Counts:
        """Check the whole file, and count its steps and episodes."""
        raise NotImplementedError

    def blocks(self) -> Iterator[Block]:
        """The file's steps, in order."""
        raise NotImplementedError


def block_rows(row_bytes: int) -> int:
    """Each block reads one observation twice, so a block of large images may take several times the usual bytes."""
    rows = BLOCK_BYTES / max(row_bytes, 1)
    return min(int(max(rows, min(_FEW_ROWS * rows, _FEW_ROWS), 1)), BLOCK_ROWS)


@contextlib.contextmanager
def errors_about(subject: object) -> Iterator[None]:
    """Put `subject` in front of a `FormatError`, and turn a library's error on damaged bytes into a `FormatError`."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{subject}: {error}") from error.__cause__
    except (RLBuffersError, Warning):
        raise
    except Exception as error:  # h5py, zipfile, pyarrow and Pillow raise a dozen types between them
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        state = "cannot be read" if isinstance(error, PermissionError) else "is damaged or cut short"
        raise FormatError(f"{subject} {state} ({cause}).") from error
