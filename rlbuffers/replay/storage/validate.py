"""Checking a caller's rows, keys and priorities, and turning them into arrays, before a table is changed."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers import native
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import Columns, as_numpy, is_tensor, leaves
from rlbuffers.replay.storage.jagged import JaggedColumns, mark_unequal
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.binding import Binding
from rlbuffers.schema.field import Field, Site
from rlbuffers.schema.heap import Heap, blank
from rlbuffers.schema.record import Record
from rlbuffers.schema.sequence import batch_size

_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
_FLOATS = {_FLOAT32, _FLOAT64}


class Validator:
    """Turns values of one field into columns. An array that already has the right dtype and shape is not copied.

    `columns(batch, count)` gives the columns [count, ...] of a batch, and `row(value)` those [1, ...] of one value.
    Both raise a `SchemaError` for a value that does not fit. Among the columns, the entries of a field with no
    maximum are a `Jagged`: see `JaggedColumns`.
    """

    def __init__(self, field: Field, site: Site) -> None:
        self.field, self._site = field, site
        self._layout, self._scratch = field.layout(site), threading.local()
        self._jagged = JaggedColumns(self._layout)
        self.row = self._row_with_entries if self._jagged else Binding(field, site).stage_row
        self.columns = _compile_converter(field, site)

    def _row_with_entries(self, value: Any) -> Columns:
        """The columns are valid until this thread's next call."""
        scratch = self._scratch
        if not hasattr(scratch, "write"):
            scratch.heap = Heap()
            node = blank(self._layout, 1, scratch.heap)
            scratch.arrays, scratch.write = leaves(node), self.field.writer(node, self._site)
        scratch.heap.rewind()
        scratch.write(0, value)
        return self._jagged.with_entries(scratch.arrays, scratch.heap)

    def rows_or_empty(self, rows: list[Any]) -> Columns:
        """`columns` for a list of values, in which None stands for an empty row."""
        node = blank(self._layout, len(rows), heap := Heap())
        write = self.field.writer(node, self._site)
        for row, value in enumerate(rows):
            try:
                if value is not None:
                    write(row, value)
            except SchemaError as error:
                error.row = row
                raise
        return self._jagged.with_entries(leaves(node), heap)

    def count(self, batch: Any) -> int:
        """How many rows a batch has. `columns` checks that all its members agree."""
        first = batch
        while type(first) is dict and first:
            first = next(iter(first.values()))
        if type(first) is np.ndarray and first.ndim:
            return len(first)
        if hasattr(first, "to_data_list"):
            return int(first.num_graphs)
        try:
            return batch_size(self.field, batch, self._site)
        except SchemaError as error:
            raise SchemaError(
                error.problem, "Give a list of rows, or arrays with one leading axis.", error.path
            ) from None


def _compile_converter(field: Field, site: Site) -> Callable[[Any, int], Columns]:
    layout = field.layout(site)
    jagged = JaggedColumns(layout)

    def convert_slowly(batch: Any, count: int) -> Columns:
        heap = Heap() if jagged else None
        node = blank(layout, count, heap)
        field.assign(node, count, batch, site)
        return jagged.with_entries(leaves(node), heap) if heap else leaves(node)

    if type(field) is Array:
        dtype, shape = field.dtype, field.shape
        narrows = dtype == _FLOAT32

        def array(batch: Any, count: int) -> Columns:
            if type(batch) is np.ndarray and batch.shape == (count, *shape):
                if batch.dtype == dtype:
                    return [np.ascontiguousarray(batch)]
                if narrows and batch.dtype == _FLOAT64 and _surely_fits_float32(batch):  # as Gymnasium's rewards come
                    return [batch.astype(dtype, "C")]
            return convert_slowly(batch, count)

        return native.column_converter(np.ndarray, dtype, shape, array)
    if not isinstance(field, Record):
        return convert_slowly
    members = [
        _compile_converter(member, site.child(name)) for name, member in zip(field.names, field.fields, strict=True)
    ]
    keyed, keys = list(zip(field.keys, members, strict=True)), set(field.keys)

    def record(batch: Any, count: int) -> Columns:
        columns: Columns = []
        if type(batch) is dict and batch.keys() == keys:
            for key, member in keyed:
                columns += member(batch[key], count)
        elif field.is_rows(batch):
            return convert_slowly(batch, count)
        else:
            for member, part in zip(members, field.split(batch, site), strict=True):
                columns += member(part, count)
        return columns

    return record


def _surely_fits_float32(values: np.ndarray) -> bool:
    """For a few values the sum of squares is the cheapest proof. For many, BLAS would wake its threads."""
    return bool(np.vdot(values, values) < 9e76 if values.size <= 4096 else abs(values).max() < 3e38)


def unequal_rows(ours: Columns, theirs: Columns, count: int) -> np.ndarray:
    """[count]: whether each row differs in any column, bit for bit."""
    marks = np.zeros(count, bool)
    for one, other in zip(ours, theirs, strict=True):
        mark_unequal(marks, one, other)
    return marks


def row_priority(priority: ArrayLike | None, priorities: ArrayLike | None) -> ArrayLike | None:
    """`Table.add` takes its priority under the name that the other writes use, too."""
    if priority is not None and priorities is not None:
        raise ConfigError("add got both priority and priorities, which are the same. Give one of them.")
    return priorities if priority is None else priority


def as_priorities(priorities: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Contiguous floats: one for each of the rows of `shape`, or a single one for all."""
    if type(priorities) is np.ndarray and priorities.shape == shape and priorities.dtype in _FLOATS:
        return np.ascontiguousarray(priorities)
    array = as_numbers(priorities)
    if array is None or array.dtype.kind not in "biuf":
        raise SchemaError(f"got {describe(priorities)}", "Give real numbers.", "priorities")
    count = math.prod(shape)
    if array.shape not in ((), shape, (*shape, 1), (count,), (count, 1)):
        fix = "Give one for each row, or a single number for all."
        raise SchemaError(f"got the shape {array.shape} for rows of shape {shape}", fix, "priorities")
    return np.ascontiguousarray(array, _FLOAT64).reshape(-1)


def as_keys(keys: ArrayLike) -> np.ndarray:
    """Int64 keys, in the shape that they came in."""
    if type(keys) is np.ndarray and keys.dtype == _INT64 and keys.ndim == 1:
        return np.ascontiguousarray(keys)
    array = as_numbers(keys)
    if array is None or (array.size and array.dtype.kind not in "iu"):
        raise ConfigError(f"keys must be integers, as drawn.keys are, got {describe(keys)}.")
    return np.array(array, _INT64, order="C")


def as_numbers(value: Any) -> np.ndarray | None:
    try:
        if isinstance(value, list | tuple) and value and is_tensor(value[0]):
            value = [as_numpy(part) for part in value]
        return as_numpy(value)
    except (TypeError, ValueError, RuntimeError):
        return None
