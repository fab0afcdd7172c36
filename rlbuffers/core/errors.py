"""The library's errors, and the common checks of arguments and extras that raise them."""

from __future__ import annotations

import contextlib
import importlib
import math
import operator
from types import ModuleType
from typing import Any

import numpy as np


class RLBuffersError(Exception):
    """The base of all the library's errors."""


class SchemaError(RLBuffersError, ValueError):
    """A value does not fit its field, or a schema is not well formed.

    `path` names the field. `env` is the environment's index when a sampler met the value, and `row` is the
    value's place when it came in a batch.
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
    """A worker process raised an exception or died."""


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


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise MissingExtraError(
            f"{error.name} is not installed. It comes with the '{extra}' extra: pip install 'rlbuffers[{extra}]'"
        ) from None


def as_int(value: Any) -> int | None:
    """`value` as an int, or None if it is not of an integer type."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def whole_number(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, or a `ConfigError` that names the argument."""
    number = as_int(value)
    if number is None or number < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return number


def real_number(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    """`value` as a finite float, or a `ConfigError` that names the argument."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, bool | str | bytes) and least <= float(value) <= most and math.isfinite(value):
            return float(value)
    bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
    raise ConfigError(f"{name} must be a finite number {bounds}, got {value!r}.")


def generator(seed: Any) -> np.random.Generator:
    """The generator that a `seed` argument stands for, or a `ConfigError`."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ConfigError(f"seed must be a whole number of at least 0, or a NumPy generator, got {seed!r}.") from None
