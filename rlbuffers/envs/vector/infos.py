"""A vector environment's infos: taking one environment's from them, and keeping their values exact.

Gymnasium batches each key in the dtype of the first environment that has it, so 0.5 after 0 would be 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from rlbuffers.core.errors import warn
from rlbuffers.core.tree import leaves
from rlbuffers.schema import Field
from rlbuffers.schema.field import Site
from rlbuffers.schema.record import Record

_OBJECT = np.dtype(object)
_DTYPES = {kind: np.dtype(kind) for kind in (bool, int, float)}


def info_row(infos: Any, i: int, keys: Any = None) -> dict[Any, Any]:
    """One environment's info, from a dict of arrays with or without their `_key` masks, or from a list."""
    if isinstance(infos, list | tuple):
        return dict(infos[i])
    if keys is None:
        masks = {f"_{key}" for key in infos}
        keys = [key for key in infos if key not in masks and key != "final_obs"]
    row = {}
    for key in keys:
        if key in infos and ((mask := infos.get(f"_{key}")) is None or mask[i]):
            if isinstance(value := infos[key], Mapping):
                row[key] = info_row(value, i)
            else:
                row[key] = value[i] if isinstance(value, list | tuple) or getattr(value, "shape", None) else value
    return row


def final_info(infos: Any, i: int) -> dict[Any, Any]:
    """The info of an environment's last step, in same-step mode."""
    return info_row(infos, i, ("final_info",)).get("final_info") or {}


def has_every_row(infos: Any, keys: Iterable[Any]) -> bool:
    """Whether each of these keys has an array of numbers that is set for every environment."""
    return type(infos) is dict and all(
        np.ndim(column := infos.get(key, 0))
        and getattr(column, "dtype", None) is not _OBJECT
        and infos.get(f"_{key}", np.True_).all()
        for key in keys
    )


def widening(add_info: Callable[..., Any]) -> Callable[..., Any]:
    """A vector environment's `_add_info`, which now widens the batch's arrays to hold each value."""
    return partial(_add_info, add_info)


def _add_info(add: Callable[..., Any], vector_infos: dict[Any, Any], env_info: Mapping[Any, Any], env_num: int) -> Any:
    for key, value in env_info.items():
        if type(array := vector_infos.get(key)) is np.ndarray and not isinstance(value, dict):
            dtype = _DTYPES.get(type(value)) or getattr(value, "dtype", None)
            alike = dtype is array.dtype and getattr(value, "shape", ()) == array.shape[1:]
            if not alike and (array.dtype != object or array.ndim > 1):
                vector_infos[key] = _widened(array, value)
    return add(vector_infos, env_info, env_num)


def _widened(array: np.ndarray, value: Any) -> np.ndarray:
    """`array`, or a copy with a row that can hold `value`. Numbers stay numbers if they can, for wrappers' sake."""
    if isinstance(value, int | float | np.generic | np.ndarray):
        new = np.asarray(value)
        if new.shape == array.shape[1:] and {new.dtype.kind, array.dtype.kind} <= set("biuf"):
            wide = np.result_type(array.dtype, new.dtype)
            if all(_fits(each, wide) for each in (array, new)):
                return array.astype(wide, copy=False)
    rows = np.empty(len(array), object)
    for i, row in enumerate(array):
        rows[i] = row
    return rows


def _fits(array: np.ndarray, wide: np.dtype) -> bool:
    """NumPy promotes 64-bit integers to float64, which rounds the large ones."""
    return wide.kind != "f" or array.dtype.kind == "f" or bool((np.abs(array.astype(float)) < 2**53).all())


def truncation_watch(field: Field) -> Callable[[Any], None]:
    """Compile `watch(infos)`, which warns once for each float field of `env_info` that comes as whole numbers."""
    paths = list(_float_paths(field, ()))

    def watch(infos: Any) -> None:
        for path in paths[:]:
            found = [member(infos, each) for each in (path, ("final_info", *path))]
            if any(isinstance(array, np.ndarray) and array.dtype.kind in "biu" for array in found):
                paths.remove(path)
                warn(
                    f"env_info.{'.'.join(map(str, path))} is declared as floats, but this vector environment returns "
                    "integers or bools for it. If it takes the dtype from its first environment, the others' "
                    "fractions are lost. Return a float from every reset and step, or declare the dtype that comes."
                )

    return watch


def _float_paths(field: Field, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(field, Record):
        for key, member in zip(field.keys, field.fields, strict=True):
            yield from _float_paths(member, (*path, key))
    elif any(slot.dtype.kind == "f" for slot in leaves(field.layout(Site()))):
        yield path


def member(infos: Any, path: tuple[Any, ...]) -> Any:
    """The entry at `path` in nested dicts, or None."""
    for key in path:
        infos = infos.get(key) if isinstance(infos, Mapping) else None
    return infos
