"""A file's arrays, by path, and the checks that all formats share."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np

from rlbuffers.core.errors import ConfigError, FormatError
from rlbuffers.datasets.reader import Fields, Infos, block_rows
from rlbuffers.schema import Array, Schema, Text

Key = tuple[str | int, ...]  # an int is a place in a tuple
TEXT = np.dtype(object)


class Column(Protocol):
    """An array that is read a range of rows at a time. Strings have the dtype `TEXT`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


def name_of(key: Key) -> str:
    return "/".join(map(str, key))


def row_bytes(column: Column) -> int:
    return math.prod(column.shape[1:]) * (256 if column.dtype == TEXT else column.dtype.itemsize)


def rows_of(key: Key, column: Column) -> int:
    if not column.shape:
        raise FormatError(f"{name_of(key)} is a single value, but needs a row for each step.{info_advice(key)}")
    return column.shape[0]


def info_advice(key: Key) -> str:
    return " To leave it out, name the infos that you want: infos=[...]." if key[0] == "infos" else ""


def wanted(infos: Infos, name: str) -> bool:
    return infos if isinstance(infos, bool) else name in infos


def chosen(names: Collection[str], fields: Fields) -> list[str]:
    """The `names` of observations that `fields` keeps, in the file's order."""
    for name in fields or ():
        if name not in names:
            has = f"has {', '.join(names)}" if names else "has no observations by name. Leave fields= out"
            raise ConfigError(f"fields has {name!r}, but the dataset {has}.")
    return [name for name in names if fields is None or name in fields]


def check_scalars(key: Key, column: Column) -> None:
    """Rewards and flags are real numbers, [N] or [N, 1]."""
    if math.prod(column.shape[1:]) != 1 or column.dtype.kind not in "biuf":
        kind = "text" if column.dtype == TEXT else column.dtype
        raise FormatError(f"{name_of(key)} is {column.shape} of {kind}, but must hold one number for each step.")


def flags(name: str, values: np.ndarray, start: int = 0) -> np.ndarray:
    """[N] booleans of the caller's own. `start` is the number of the first row."""
    values = values.reshape(-1)
    if values.dtype.kind == "b":
        values = values.view(np.uint8)  # a damaged byte is neither True nor False
    result = values == 1
    if np.count_nonzero(values) != np.count_nonzero(result):
        row = int(np.argmax(~result & (values != 0)))
        raise FormatError(f"{name} holds {values[row]} in row {start + row}, but a flag is 0 or 1.")
    return result


def reward_field(dtype: np.dtype) -> Array:
    """The narrower of float32 and float64 that holds the file's rewards."""
    return Array((), "float32" if np.can_cast(dtype, np.float32) else "float64")


def longest_text(column: Column) -> int:
    step = block_rows(row_bytes(column))
    parts = (column[start : start + step] for start in range(0, column.shape[0], step))
    return max((len(text.encode()) for part in parts for text in part), default=0)


def field_of(key: Key, shape: tuple[int, ...], dtype: np.dtype, text_bytes: int = 0) -> Schema:
    """The field for rows of `shape`."""
    if dtype == TEXT and not shape:
        return Text(text_bytes)
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        kind = "arrays of strings" if dtype == TEXT else dtype
        raise FormatError(f"{name_of(key)} holds {kind}, but only numbers and strings are read.{info_advice(key)}")
    return Array(shape, dtype)


def nest(flat: Mapping[Key, Any]) -> dict[str, Any]:
    """Values by path as dicts and tuples."""

    def build(items: list[tuple[Key, Any]]) -> Any:
        if not items[0][0]:
            return items[0][1]
        groups: dict[Any, list[tuple[Key, Any]]] = {}
        for key, value in items:
            groups.setdefault(key[0], []).append((key[1:], value))
        if all(isinstance(name, int) for name in groups):
            return tuple(build(groups[place]) for place in sorted(groups))
        return {name: build(group) for name, group in groups.items()}

    return build(list(flat.items()))


def step_fields(flat: Mapping[Key, Any]) -> dict[str, Any]:
    """A file's parts under the names that a `Replay` gives them."""
    names = {"observations": "observation", "actions": "action", "rewards": "reward", "infos": "env_info"}
    return {names.get(name, name): part for name, part in nest(flat).items()}
