"""The tie between a node and its field, through which `buffer[index] = value` is checked and padded."""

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
from rlbuffers.core.padded import Padded
from rlbuffers.core.tree import as_numpy, is_tensor, leaves, namespace, put, tree_map
from rlbuffers.schema.cast import cast, to_numbers
from rlbuffers.schema.field import Field, Site, Slot, blank

Node = TypeVar("Node")


class Binding:
    """Writes go to a private copy first, so one that is refused leaves the buffer as it was."""

    def __init__(self, field: Field, site: Site) -> None:
        self.field, self.site = field, site
        self._scratch = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self.field, self.site)

    @cached_property
    def layout(self) -> Any:
        return self.field.layout(self.site)

    @cached_property
    def slots(self) -> list[Slot]:
        return leaves(self.layout)

    def leading_shape(self, node: Any) -> tuple[int, ...]:
        if not self.slots:
            return ()
        shape = leaves(node)[0].shape
        return tuple(shape[: len(shape) - len(self.slots[0].shape)])

    def write(self, node: Any, index: Any, value: Any) -> None:
        arrays, lead = leaves(node), self.leading_shape(node)
        if not arrays:
            return
        for array, slot in zip(arrays, self.slots, strict=True):
            if array.shape != (*lead, *slot.shape):
                raise self.site.error(
                    f"an array has the shape {tuple(array.shape)}, not its field's {(*lead, *slot.shape)}",
                    "Write to the buffer as it was allocated, not to a trimmed or reshaped one.",
                )
            if isinstance(array, np.generic):
                raise self.site.error("a single row is a copy", "Write through its buffer: buffer[t, b] = value.")
        parts = tuple(as_numpy(i) if is_tensor(i) else i for i in (index if type(index) is tuple else (index,)))
        if any(part is Ellipsis for part in parts[:-1]):
            raise IndexError("A buffer is indexed by its leading axes, so ... can only come last.")
        picked = np.broadcast_to(0, lead)[parts].shape

        staged, shape = self._stage(value, picked)
        for array, rows in zip(arrays, staged, strict=True):
            rows = rows.reshape((*shape, *rows.shape[1:]))
            if is_tensor(array):
                put(array, index, namespace(array).from_numpy(rows).to(array))
            else:
                array[parts] = rows

    def write_member(self, node: Any, name: str, value: Any) -> None:
        """`node[name] = value`. A record's other members are left alone, as others may be writing to them."""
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
            return self._uncounted_if_refused(self._stage_row, value), ()
        try:
            return self._uncounted_if_refused(self._stage_batch, value, picked), picked
        except SchemaError:
            if not (_has_rows(value) or self._lists_rows(value)):
                with contextlib.suppress(SchemaError):
                    return self._uncounted_if_refused(self._stage_row, value), ()  # one value for every row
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

    def _uncounted_if_refused(self, stage: Callable[..., list[np.ndarray]], *args: Any) -> list[np.ndarray]:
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

    def _stage_row(self, value: Any) -> list[np.ndarray]:
        scratch = self._scratch
        if not hasattr(scratch, "write"):
            node = blank(self.layout, 1)
            scratch.arrays, scratch.write = leaves(node), self.field.writer(node, self.site)
        scratch.write(0, value)
        return list(scratch.arrays)


def bind(node: Node, field: Field, site: Site) -> Node:
    """Tie a new layout to its field. A bare array cannot carry the tie."""
    if isinstance(node, NamedArrayTuple):
        node.__dict__["_binding"] = Binding(field, site)
    return node


def binding_of(node: Any) -> Binding | None:
    return getattr(node, "_binding", None) if isinstance(node, NamedArrayTuple) else None


def unpad(node: Any) -> Any:
    """Plain values again: dicts, tuples, lists, exact-size NumPy arrays and strings, all the caller's own.

    Each leading axis that is left becomes a list.
    """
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
    lead = binding.leading_shape(arrays) if binding else arrays.leading_shape
    if lead:
        return [unpad(arrays[i]) for i in range(lead[0])]
    if binding:
        return binding.field.read(arrays)
    return unpad(tree_map(lambda values: values[real_part(arrays)], arrays.values))


def real_part(row: Padded) -> tuple[slice, ...]:
    """The index of what is not padding, in a `Padded` without leading axes."""
    sizes = dict(zip(row.axes, np.atleast_1d(row.length).tolist(), strict=True))
    return tuple(slice(sizes.get(axis)) for axis in range(max(row.axes) + 1))


def plain(value: Any, site: Site) -> Any:
    """`value` itself, or its plain form if it is a row of some buffer."""
    if not isinstance(value, NamedArrayTuple):
        return value
    try:
        return unpad(value) if isinstance(value, Padded) or value._binding else value
    except SchemaError as error:
        raise site.error(error.problem, error.fix, error.row) from None


def checked_lengths(padded: Padded, site: Site) -> np.ndarray:
    """The length of a `Padded` as [rows, axes], refused unless it lies within the widths of the values."""
    length, lead, count = to_numbers(padded.length, site), padded.leading_shape, len(padded.axes)
    shapes = [tuple(getattr(leaf, "shape", ())) for leaf in leaves(padded.values)]
    starts = {shape[: len(lead) + 1] for shape in shapes}
    deep = all(len(shape) > len(lead) + max(padded.axes) and shape[: len(lead)] == lead for shape in shapes)
    if len(starts) != 1 or not deep or length.size != math.prod(lead) * count:
        raise site.error(
            f"got a length of shape {length.shape} for values of shape {', '.join(map(str, shapes))}",
            f"Give each row its values, and one length for each of the axes {padded.axes}.",
        )
    sizes = cast(length.reshape(-1, count), np.dtype(np.int64), site.child("length"), batched=bool(lead))
    wrong = ((sizes < 0) | (sizes > padded.widths)).any(axis=1)
    if wrong.any():
        row = int(np.argmax(wrong))
        came, widths = (", ".join(map(str, numbers)) for numbers in (sizes[row], padded.widths))
        raise site.error(
            f"got the length {came} for values padded to {widths}",
            "A length counts the real entries, from 0 to the padded width.",
            row if lead else None,
        )
    return sizes


def _has_rows(value: Any) -> bool:
    """Whether `value` is plainly a batch, so that a wrong number of rows must not pass for one long value."""
    if binding := binding_of(value):
        return bool(binding.leading_shape(value))
    if isinstance(value, Padded):
        return bool(value.leading_shape)
    return isinstance(value, Mapping) and any(isinstance(v, Padded) and _has_rows(v) for v in value.values())


def _merge(value: Any, lead: tuple[int, ...], site: Site) -> Any:
    """A batch with the leading axes `lead`, as one with a single leading axis."""

    def merge(part: Any) -> Any:
        if isinstance(part, list):
            rows = [part]
            for size in lead:
                if not all(isinstance(row, list | np.ndarray) and len(row) == size for row in rows):
                    raise site.error(f"got lists that are not nested as {lead}", "Give a value for each row.")
                rows = [entry for row in rows for entry in row]
            return rows
        shape = tuple(getattr(part, "shape", ()))
        if shape[: len(lead)] != lead:
            raise site.error(f"got the shape {shape} for rows of shape {lead}", "Give a value for each row.")
        return part.reshape(math.prod(lead), *shape[len(lead) :])

    return tree_map(merge, value, stop=list)
