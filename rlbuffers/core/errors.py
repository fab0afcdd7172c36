"""The library's errors, and its way of warning."""

from __future__ import annotations

import sys
import warnings

_collected: list[list[str]] = []


def collect_warnings() -> list[str]:
    """For a worker: from now on `warn` only adds to the list that this returns, for the caller to show."""
    _collected[:] = [[]]
    return _collected[0]


def warn(message: str) -> None:
    """A `RuntimeWarning` that points at the user's own line, however deep in the library it arises."""
    if _collected:
        _collected[0].append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("rlbuffers", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


class RLBuffersError(Exception):
    """The base of all the library's errors."""


class SchemaError(RLBuffersError, ValueError):
    """A value does not fit its field, or a schema is not well formed.

    `path` names the field. `env` is the environment's index when a sampler met the value, and `row` is the
    value's place when it came in a batch. `problem` and `fix` are the other parts of the message.
    """

    def __init__(self, problem: str, fix: str = "", path: str = "", row: int | None = None) -> None:
        super().__init__(problem)
        self.problem, self.fix, self.path, self.row = problem, fix, path, row
        self.env: int | None = None

    def __str__(self) -> str:
        subject = f"{self.path}: " if self.path else ""
        unit, number = ("row", self.row) if self.env is None else ("env", self.env)
        place = "" if number is None else f" ({unit} {number})"
        return f"{subject}{self.problem}{place}. {self.fix}".rstrip()


class ConfigError(RLBuffersError, ValueError):
    """An argument or a setting is unknown, of the wrong type, or out of range."""


class WorkerError(RLBuffersError):
    """A worker process raised an exception or died.

    `SystemExit` and `KeyboardInterrupt` in an environment count too. A segfault or an abort shows the Python stack, and
    with a `timeout` set, the environment that was stepping. A stream raises when you next ask it for a rollout.
    """


class NotEnoughData(RLBuffersError):
    """More rows were asked for than exist."""


class WaitTimeout(RLBuffersError, TimeoutError):
    """What a caller waited for did not happen in time."""


class RowsTimeout(WaitTimeout, NotEnoughData):
    """The rows that a reader waited for did not come in time."""


class TableClosed(RLBuffersError):
    """A table was used, or waited on, after `close`."""


class MissingKey(RLBuffersError, KeyError):
    """A row was asked for by a key that the table does not hold."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class StorageError(RLBuffersError, OSError):
    """A file could not be written: the disk is full, say."""


class FormatError(RLBuffersError):
    """A file is damaged, or in a format that this version does not know."""


class MemoryLimitError(RLBuffersError, MemoryError):
    """An allocation would exceed the memory that is available."""


class ClusterError(RLBuffersError):
    """There is no Ray cluster to join, it refuses this process or lacks resources, or a served table is gone."""


class MissingExtraError(RLBuffersError, ImportError):
    """An optional dependency is not installed."""
