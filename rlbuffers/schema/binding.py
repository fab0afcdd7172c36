"""The tie between a node and its field, through which `buffer[index] = value` is checked and padded."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.padded import Padded
from rlbuffers.core.tree import as_numpy, is_tensor, leaves, namespace, tree_map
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
                raise TypeError("A single row is a copy. Write through its buffer: buffer[t, b] = value")
        parts = tuple(as_numpy(i) if is_tensor(i) else i for i in (index if type(index) is tuple else (index,)))
        if any(part is Ellipsis for part in parts[:-1]):
            raise IndexError("A buffer is indexed by its leading axes, so ... can only come last.")
        picked = np.broadcast_to(0, lead)[parts].shape

        before = self.site.crops.copy()
        try:
            staged, shape = self._stage(value, picked)
        except BaseException:
            self.site.crops.clear()
            self.site.crops.update(before)
            raise
        for array, rows in zip(arrays, staged, strict=True):
            rows = rows.reshape((*shape, *rows.shape[1:]))
            if is_tensor(array):
                array[index] = namespace(array).from_numpy(rows).to(array)
            else:
                array[parts] = rows

    def _stage(self, value: Any, picked: tuple[int, ...]) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """The checked, padded arrays of `value`, and their leading shape."""
        if isinstance(value, int | float | np.number | np.bool_) and hasattr(self.field, "spread"):
            value = self.field.spread(value, self.site)
        if not picked:
            return self._stage_row(value), ()
        try:
            node = blank(self.layout, math.prod(picked))
            batch = value if len(picked) == 1 else _merge(value, picked, self.site)
            self.field.assign(node, math.prod(picked), batch, self.site)
            return leaves(node), picked
        except SchemaError as as_batch:
            try:
                return self._stage_row(value), ()  # one value for every row
            except SchemaError:
                raise as_batch from None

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
    if isinstance(value, Padded) and not value.leading_shape:
        checked_lengths(value, as_numpy(value.length)[None], site, batched=False)
    return unpad(value) if isinstance(value, Padded) or value._binding else value


def checked_lengths(padded: Padded, length: np.ndarray, site: Site, batched: bool = True) -> np.ndarray:
    """`length` [n] or [n, axes] as [n, axes], refused unless it lies within the widths of `padded`."""
    sizes = length.reshape(len(length), len(padded.axes))
    wrong = ~((sizes >= 0) & (sizes <= padded.widths) & (sizes == np.floor(sizes))).all(axis=1)
    if wrong.any():
        row = int(np.argmax(wrong))
        raise site.error(
            f"got the length {length[row].tolist()} for values padded to {', '.join(map(str, padded.widths))}",
            "A length counts the real entries, from 0 to the padded width.",
            row if batched else None,
        )
    return sizes.astype(np.int64)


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
