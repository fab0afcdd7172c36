"""The values that a caller logs, as the cells of one row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import as_numpy

Row: TypeAlias = dict[str, float | str]  # cells by column name

_STATISTICS: dict[str, Callable[[np.ndarray], float]] = {
    "Average": np.mean,
    "Std": np.std,
    "Median": np.median,
    "Min": np.min,
    "Max": np.max,
}
_MAX_TEXT_LENGTH = 10_000  # characters; with its apostrophes, it still fits a spreadsheet's cell


def as_row(*tables: Mapping[str, object]) -> Row:
    """A number or a text is one cell, a list or an array gives five statistics, and a dict's keys are prefixed.

    >>> as_row({"eval": {"score": 3}}), list(as_row({"loss": [1, 2]}))
    ({'eval/score': 3}, ['lossAverage', 'lossStd', 'lossMedian', 'lossMin', 'lossMax'])
    """
    row: Row = {}
    for table in tables:
        for name, cell in _cells(table, ""):
            if name in row:
                raise ConfigError(f"The column {name!r} was given twice for one row. Rename one of the values.")
            row[name] = cell
    return row


def _cells(table: Mapping[str, object], prefix: str) -> Iterator[tuple[str, float | str]]:
    for key, value in table.items():
        if not isinstance(key, str) or not key or key != key.strip() or len(prefix + key) > _MAX_TEXT_LENGTH:
            raise ConfigError(f"A column's name must be a short text without spaces at its ends, got {describe(key)}.")
        name = prefix + key
        if isinstance(value, Mapping):
            yield from _cells(value, f"{name}/")
        elif isinstance(value, str):
            if len(value) > _MAX_TEXT_LENGTH:
                raise ConfigError(f"{name}: got {len(value):,} characters, but a cell holds {_MAX_TEXT_LENGTH:,}.")
            yield name, str.__str__(value)
        elif value is None:
            yield name, math.nan
        elif (array := _unmasked_numbers(name, value)).ndim:
            with np.errstate(all="ignore"):  # a NaN or an infinity among the values shows in the cells
                floats = array.astype(float)
                cells = [
                    (name + suffix, float(statistic(floats)) if floats.size else math.nan)
                    for suffix, statistic in _STATISTICS.items()
                ]
            yield from cells
        else:  # by way of text, so that a float32 of 0.1 is written as 0.1
            yield name, float(str(array)) if array.dtype.kind == "f" else int(array)


def _unmasked_numbers(name: str, value: object) -> np.ndarray:
    try:
        if (array := _as_array(value)).dtype.kind in "biuf":
            if not np.ma.is_masked(array):
                return np.asarray(array)
            return np.ma.compressed(array) if array.ndim else np.array(math.nan)
    except (ValueError, TypeError, RuntimeError):
        pass
    raise ConfigError(f"{name}: got {describe(value)}. Log a number, a text, or a list or array of numbers.")


def _as_array(value: Any) -> np.ndarray:
    """NumPy's own conversion of a list would drop its members' masks, and refuse tensors that have gradients."""
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        members = list(map(_as_array, value))
        return np.ma.stack(members) if any(map(np.ma.is_masked, members)) else np.array(members)
    return value if np.ma.isMaskedArray(value) else as_numpy(value)
