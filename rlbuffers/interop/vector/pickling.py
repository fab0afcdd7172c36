"""Pickling the values that a step cannot put into shared memory.

NumPy's own pickling of a small array or a scalar costs more than many a step, so these go as their bytes. An array is
always copied, even if it is in shared memory.
"""

from __future__ import annotations

import contextlib
import copyreg
import io
import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.workers.pickling import CallPickler, Reduction, ReplyPickler, dumps

RawArray: TypeAlias = tuple[tuple[int, ...], str, bytes]  # the shape, the dtype and the data
Pickled: TypeAlias = bytes | RawArray  # built-in values only, so that it fits in a plain `Call` or its reply


def pickle_result(value: object, path: str) -> Pickled:
    """For what a worker sends to the caller. `path` names the value in the error."""
    if type(value) is np.ndarray and _is_numeric(value):
        return _raw(value)
    with contextlib.suppress(Exception):  # the classes of the caller's script cannot be found by name here
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = _REDUCERS
        pickler.dump(value)
        return file.getvalue()
    try:
        return dumps(value, ReplyPickler)
    except Exception as error:
        problem = f"cannot be pickled, so it cannot leave its worker: {error}"
        raise SchemaError(problem, "Leave that object out, or convert it in a wrapper.", path) from error


def pickle_argument(value: object, subject: str) -> Pickled:
    """For what the caller sends to a worker. `subject` names the value in the error."""
    if type(value) is np.ndarray and _is_numeric(value):
        return _raw(value)
    try:
        return dumps(value, _ArgumentPickler)
    except Exception as error:
        raise ConfigError(f"{subject} must be sent to the workers, but cannot be pickled: {error}") from error


def unpickle(data: Pickled) -> Any:
    return _from_raw(*data) if isinstance(data, tuple) else pickle.loads(data)


def _is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biufc"


def _raw(array: np.ndarray) -> RawArray:
    return array.shape, array.dtype.str, array.tobytes()


def _from_raw(shape: tuple[int, ...], dtype: str, data: bytes) -> np.ndarray:
    return np.ndarray(shape, dtype, data).copy()


def _reduce_array(array: np.ndarray) -> Reduction | str:
    return (_from_raw, _raw(array)) if _is_numeric(array) else array.__reduce__()


def _reduce_scalar(scalar: np.generic) -> Reduction:
    return type(scalar), (scalar.item(),)


class _Reducers(dict[type, Callable[[Any], Any]]):
    """A pickler's `dispatch_table`, which falls back on the global table."""

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        return copyreg.dispatch_table[kind]


_SCALARS = np.bool_, np.int32, np.int64, np.float32, np.float64
_REDUCERS = _Reducers({np.ndarray: _reduce_array, **dict.fromkeys(_SCALARS, _reduce_scalar)})


class _ArgumentPickler(CallPickler):
    def reducer_override(self, obj: Any) -> Any:
        if obj is _from_raw:  # by name, without cloudpickle's slow search for its module
            return NotImplemented
        reduce = _REDUCERS.get(type(obj))
        return reduce(obj) if reduce else super().reducer_override(obj)
