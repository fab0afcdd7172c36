"""How a vector environment and its workers reach each other between steps, without a system call."""

from __future__ import annotations

import contextlib
import copyreg
import io
import marshal
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate
from rlbuffers.sampling.pickling import Pickler, ReplyPickler, dumps
from rlbuffers.schema import Array

STEP, READ_MAIL = 1, 2  # what a worker's `go` flag may say
_FIRST_BODY = 1 << 14  # bytes
_ADDRESS = 1 << 10  # bytes for the pickled reference to a later body


class Mailbox:
    """One message of built-in values at a time, from one process to another. Flags say whose turn it is.

    For a message that does not fit, the sender moves to a larger body, so sizes need no maximum.
    """

    def __init__(self, header: np.ndarray, address: np.ndarray, body: np.ndarray) -> None:
        self._first = header, address, body
        self._header: Any = header.data  # the message's size, and how often the body has moved
        self._address, self._body, self._moves = address, body.data, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, self._first

    def put(self, message: Any) -> None:
        data = b"" if message is None else marshal.dumps(message, 2)
        if len(data) > len(self._body):
            body = allocate(Array((), "uint8"), 2 * len(data), shared=True)
            address = dumps(body)
            self._address.data[: len(address)] = address
            self._body = body.data
            self._header[1] += 1
        self._body[: len(data)] = data
        self._header[0] = len(data)

    def take(self) -> Any:
        if not (size := self._header[0]):
            return None
        if self._header[1] != self._moves:
            self._body, self._moves = pickle.loads(self._address.data).data, self._header[1]
        return marshal.loads(self._body[:size])


class Switchboard:
    """Each worker's flags and mailboxes. A flag is raised by one side and lowered by the other, so none overflows."""

    def __init__(self, workers: int) -> None:
        flags = allocate(Array(native.FLAG_WIDTH, "int32"), 2 + 2 * workers, shared=True)
        # `bell` is raised with every `done`, for a caller that waits for whichever worker comes first.
        self.stop, self.bell, self.go, self.done = np.split(flags, [1, 2, 2 + workers])
        box = Array(8, "int64"), Array(_ADDRESS, "uint8"), Array(_FIRST_BODY, "uint8")
        boxes = [Mailbox(*parts) for parts in zip(*allocate(box, 2 * workers, shared=True), strict=True)]
        self.orders, self.replies = boxes[:workers], boxes[workers:]

    def halt(self) -> None:
        """`stop` comes first: a worker may be lowering its `go` just now, and looks at `stop` after that."""
        native.post(self.stop, 1)
        native.post(self.go, READ_MAIL)


def freeze(value: Any) -> Any:
    """A worker's snapshot of any value, in built-in ones. NumPy's own pickling costs more than many a step."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value.shape, value.dtype.str, value.tobytes()
    with contextlib.suppress(Exception):  # the classes of the caller's script cannot be found by name here
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = _REDUCERS
        pickler.dump(value)
        return file.getvalue()
    return dumps(value, ReplyPickler)


def freeze_order(value: Any) -> Any:
    """`freeze` for the caller, whose script's classes must travel by value."""
    return freeze(value) if type(value) is np.ndarray and not value.dtype.hasobject else dumps(value, _OrderPickler)


def thaw(frozen: Any) -> Any:
    return _array(*frozen) if type(frozen) is tuple else pickle.loads(frozen)


def _array(shape: tuple[int, ...], dtype: str, data: bytes) -> np.ndarray:
    return np.ndarray(shape, dtype, data).copy()


def _reduce_array(array: np.ndarray) -> Any:
    return (_array, freeze(array)) if array.dtype.kind in "biufc" else array.__reduce__()


def _reduce_scalar(scalar: np.generic) -> Any:
    return type(scalar), (scalar.item(),)


class _Reducers(dict[type, Callable[[Any], Any]]):
    def __missing__(self, kind: type) -> Any:
        return copyreg.dispatch_table[kind]


_QUICK: dict[type, Callable[[Any], Any]] = {
    np.ndarray: _reduce_array,
    **dict.fromkeys((np.bool_, np.int32, np.int64, np.float32, np.float64), _reduce_scalar),
}
_REDUCERS = _Reducers(_QUICK)


class _OrderPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if obj is _array:
            return NotImplemented
        reduce = _QUICK.get(type(obj))
        return reduce(obj) if reduce else super().reducer_override(obj)
