"""A vector environment's infos: taking one environment's from them, and keeping their values exact.

Gymnasium batches each key in the dtype of the first environment that has it, so 0.5 after 0 would be 0.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from rlbuffers.core.tree import leaves
from rlbuffers.schema import Field
from rlbuffers.schema.record import Record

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


def merging_exactly(base: Any, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a method of `base` or of a wrapper of it. Only meanwhile does `base` widen its infos to hold each value."""
    own = getattr(base, "__dict__", None)
    if own is None or "_add_info" in own or not hasattr(base, "_add_info"):
        return call(*arguments, **keywords)
    own["_add_info"] = partial(_add_info, base._add_info)  # which comes back here for a nested dict
    try:
        return call(*arguments, **keywords)
    finally:
        del own["_add_info"]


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


def truncation_watch(kind: Field, node: Any) -> Callable[[Any], None]:
    """Compile `watch(infos)`, which warns once for each float field of `env_info` that comes as whole numbers."""
    paths = list(_float_paths(kind, node, ()))

    def watch(infos: Any) -> None:
        for path in paths[:]:
            found = [member(infos, each) for each in (path, ("final_info", *path))]
            if any(isinstance(array, np.ndarray) and array.dtype.kind in "biu" for array in found):
                paths.remove(path)
                warnings.warn(
                    f"env_info.{'.'.join(map(str, path))} is declared as floats, but this vector environment returns "
                    "integers or bools for it. If it takes the dtype from its first environment, the others' "
                    "fractions are lost. Return a float from every reset and step, or declare the dtype that comes.",
                    RuntimeWarning,
                    stacklevel=1,
                )

    return watch


def _float_paths(kind: Field, node: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(kind, Record):
        for key, member, child in zip(kind.keys, kind.fields, node, strict=True):
            yield from _float_paths(member, child, (*path, key))
    elif any(leaf.dtype.kind == "f" for leaf in leaves(node)):
        yield path


def member(infos: Any, path: tuple[Any, ...]) -> Any:
    """The entry at `path` in nested dicts, or None."""
    for key in path:
        infos = infos.get(key) if isinstance(infos, Mapping) else None
    return infos
