"""The link from a part of a buffer to its field, through which `buffer[index] = value` is checked and padded."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from rlbuffers.core.arraytuple import NamedArrayTuple, namedarraytuple
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import ArrayTree, as_numpy, is_tensor, leaves, namespace, put, tree_map
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema.cast import cast, to_numbers
from rlbuffers.schema.field import Field, Site
from rlbuffers.schema.heap import blank
from rlbuffers.schema.slots import Layout, Slot

Node = TypeVar("Node")


class Binding:
    """Checks the writes to one node. A value is first staged in private arrays, so a refused write changes nothing."""

    def __init__(self, field: Field, site: Site) -> None:
        self.field, self.site = field, site
        self._scratch = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self.field, self.site)

    @cached_property
    def layout(self) -> Layout:
        return self.field.layout(self.site)

    @cached_property
    def slots(self) -> list[Slot]:
        return leaves(self.layout)

    def leading_shape(self, node: ArrayTree) -> tuple[int, ...]:
        if not self.slots:
            return ()
        shape = leaves(node)[0].shape
        return tuple(shape[: len(shape) - len(self.slots[0].shape)])

    def write(self, node: ArrayTree, index: Any, value: Any) -> None:
        arrays, leading = leaves(node), self.leading_shape(node)
        if not arrays:
            return
        if any(isinstance(array, Jagged) for array in arrays):
            raise self.site.error(
                "has a field with no maximum, whose rows are fixed", "Write to its other fields by name."
            )
        for array, slot in zip(arrays, self.slots, strict=True):
            if array.shape != (*leading, *slot.shape):
                raise self.site.error(
                    f"an array has the shape {tuple(array.shape)}, not its field's {(*leading, *slot.shape)}",
                    "Write to the buffer as it was allocated, not to a trimmed or reshaped one.",
                )
            if isinstance(array, np.generic):
                raise self.site.error("a single row is a copy", "Write through its buffer: buffer[t, b] = value.")
        parts = tuple(as_numpy(i) if is_tensor(i) else i for i in (index if type(index) is tuple else (index,)))
        if any(part is Ellipsis for part in parts[:-1]):
            raise IndexError("A buffer is indexed by its leading axes, so ... can only come last.")
        picked = np.broadcast_to(0, leading)[parts].shape

        staged, shape = self._stage(value, picked)
        for array, rows in zip(arrays, staged, strict=True):
            rows = rows.reshape((*shape, *rows.shape[1:]))
            if is_tensor(array):
                put(array, index, namespace(array).from_numpy(rows).to(array))
            else:
                array[parts] = rows

    def write_member(self, node: ArrayTree, name: str, value: Any) -> None:
        """`node[name] = value`. A record's other members are left alone, as other processes may be writing them."""
        if hasattr(self.field, "member_record"):
            record = self.field.member_record(name)
            part = namedarraytuple("Buffer", [name])(node[name])
            Binding(record, self.site).write(part, ..., {record.keys[0]: value})
        else:
            self.write(node, ..., {**node._asdict(), name: value})

    def _stage(self, value: Any, picked: tuple[int, ...]) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """The checked, padded arrays of `value`, and their leading shape."""
        if isinstance(value, int | float | np.number | np.bool_) and hasattr(self.field, "value_filled_with"):
            value, picked = self.field.value_filled_with(value, self.site), ()
        if not picked:
            return self._undoing_crops_on_error(self.stage_row, value), ()
        try:
            return self._undoing_crops_on_error(self._stage_batch, value, picked), picked
        except SchemaError:
            if not (_has_rows(value) or self._lists_rows(value)):
                with contextlib.suppress(SchemaError):
                    return self._undoing_crops_on_error(self.stage_row, value), ()  # one value for every row
            raise

    def _lists_rows(self, value: Any) -> bool:
        """Whether `value` is a list of rows, or a dict of such lists, of any length but 0."""
        first = next(iter(value.values()), None) if isinstance(value, Mapping) else value
        if not isinstance(first, list) or not first:
            return False
        try:
            self.field.assign(blank(self.layout, len(first)), len(first), value, Site())
        except SchemaError:
            return False
        return True

    def _undoing_crops_on_error(self, stage: Callable[..., list[np.ndarray]], *args: Any) -> list[np.ndarray]:
        before = dict(self.site.crops)
        try:
            return stage(*args)
        except BaseException:
            self.site.crops.clear()
            self.site.crops.update(before)
            raise

    def _stage_batch(self, value: Any, picked: tuple[int, ...]) -> list[np.ndarray]:
        batch = value if len(picked) == 1 else _merge(value, picked, self.site)
        node = blank(self.layout, math.prod(picked))
        self.field.assign(node, math.prod(picked), batch, self.site)
        return leaves(node)

    def stage_row(self, value: Any) -> list[np.ndarray]:
        """One value as checked, padded columns [1, ...]. They are valid until this thread's next call."""
        scratch = self._scratch
        if not hasattr(scratch, "write"):
            node = blank(self.layout, 1)
            scratch.arrays, scratch.write = leaves(node), self.field.writer(node, self.site)
        scratch.write(0, value)
        return list(scratch.arrays)


def bind(node: Node, field: Field, site: Site) -> Node:
    """Give a new layout its `Binding`. A bare array cannot carry one."""
    if isinstance(node, NamedArrayTuple):
        node.__dict__["_binding"] = Binding(field, site)
    return node


def binding_of(node: ArrayTree) -> Binding | None:
    return getattr(node, "_binding", None) if isinstance(node, NamedArrayTuple | Jagged) else None


def unpad(node: ArrayTree) -> Any:
    """A buffer as plain values: dicts, tuples, lists, exact-size NumPy arrays and strings, all the caller's own.

    Args:
        node: a buffer, a draw or any part of one, as arrays or tensors. Each leading axis becomes a list.

    >>> unpad(Padded(np.array([[1, 2, 0], [3, 0, 0]]), np.array([2, 1])))
    [array([1, 2]), array([3])]
    """
    if isinstance(node, Jagged):
        return _unpad_jagged(node._map(as_numpy))
    if not isinstance(node, tuple | list | Mapping):
        return None if node is None else as_numpy(node).copy()[()]
    binding = binding_of(node)
    if binding is None and not isinstance(node, Padded):
        if isinstance(node, NamedArrayTuple):
            return {name: unpad(child) for name, child in node._items()}
        if isinstance(node, Mapping):
            return {key: unpad(child) for key, child in node.items()}
        return (list if isinstance(node, list) else tuple)(unpad(child) for child in node)
    arrays: Any = tree_map(as_numpy, node)
    if isinstance(arrays, Padded):
        arrays = arrays._like((arrays.values, checked_lengths(arrays, Site()).reshape(arrays.length.shape)))
    leading = binding.leading_shape(arrays) if binding else arrays.leading_shape
    if leading:
        return [unpad(arrays[i]) for i in range(leading[0])]
    if binding:
        return binding.field.read(arrays)
    return unpad(tree_map(lambda values: values[real_part(arrays)], arrays.values))


def _unpad_jagged(rows: Jagged) -> Any:
    if rows.shape:
        return [_unpad_jagged(rows[i]) for i in range(rows.shape[0])]
    return rows._binding.field.read(rows) if rows._binding else unpad(rows.values)


def real_part(row: Padded) -> tuple[slice, ...]:
    """The index of what is not padding, in a `Padded` without leading axes."""
    sizes = dict(zip(row.axes, np.atleast_1d(row.length).tolist(), strict=True))
    return tuple(slice(sizes.get(axis)) for axis in range(max(row.axes) + 1))


def plain(value: Any, site: Site) -> Any:
    """`value` itself, or its plain form if it is a row of some buffer."""
    if not isinstance(value, NamedArrayTuple | Jagged):
        return value
    try:
        return unpad(value) if isinstance(value, Padded | Jagged) or value._binding else value
    except SchemaError as error:
        raise site.error(error.problem, error.fix, error.row) from None


def checked_lengths(padded: Padded, site: Site) -> np.ndarray:
    """The length of a `Padded` as [rows, axes], refused unless it lies within the widths of the values."""
    length, leading, count = to_numbers(padded.length, site), padded.leading_shape, len(padded.axes)
    shapes = [tuple(getattr(leaf, "shape", ())) for leaf in leaves(padded.values)]
    starts = {shape[: len(leading) + 1] for shape in shapes}
    deep = all(len(shape) > len(leading) + max(padded.axes) and shape[: len(leading)] == leading for shape in shapes)
    if len(starts) != 1 or not deep or length.size != math.prod(leading) * count:
        raise site.error(
            f"got a length of shape {length.shape} for values of shape {', '.join(map(str, shapes))}",
            f"Give each row its values, and one length for each of the axes {padded.axes}.",
        )
    sizes = cast(length.reshape(-1, count), np.dtype(np.int64), site.child("length"), batched=bool(leading))
    wrong = ((sizes < 0) | (sizes > padded.widths)).any(axis=1)
    if wrong.any():
        row = int(np.argmax(wrong))
        came, widths = (", ".join(map(str, numbers)) for numbers in (sizes[row], padded.widths))
        raise site.error(
            f"got the length {came} for values padded to {widths}",
            "A length counts the real entries, from 0 to the padded width.",
            row if leading else None,
        )
    return sizes


def _has_rows(value: Any) -> bool:
    """Whether `value` is plainly a batch, so that a wrong number of rows must not pass for one long value."""
    if binding := binding_of(value):
        return bool(binding.leading_shape(value))
    if isinstance(value, Padded | Jagged):
        return bool(value.leading_shape)
    return isinstance(value, Mapping) and any(isinstance(v, Padded | Jagged) and _has_rows(v) for v in value.values())


def _merge(value: Any, leading: tuple[int, ...], site: Site) -> Any:
    """A batch with the leading axes `leading`, as one with a single leading axis."""

    def merge(part: Any) -> Any:
        if isinstance(part, list):
            rows = [part]
            for size in leading:
                if not all(isinstance(row, list | np.ndarray) and len(row) == size for row in rows):
                    raise site.error(f"got lists that are not nested as {leading}", "Give a value for each row.")
                rows = [entry for row in rows for entry in row]
            return rows
        shape = tuple(getattr(part, "shape", ()))
        if shape[: len(leading)] != leading:
            raise site.error(f"got the shape {shape} for rows of shape {leading}", "Give a value for each row.")
        return part.reshape(math.prod(leading), *shape[len(leading) :])

    return tree_map(merge, value, stop=list)
