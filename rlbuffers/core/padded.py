"""`Padded`: values of varying size, side by side with their lengths."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.checks import as_int
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import ArrayOrTensor, ArrayTree, is_tensor, leaves, namespace, tree_map


class Padded(NamedArrayTuple):
    """`values` [..., width, ...], of which each row's first `length` [...] entries are real.

    Indexing goes over the leading axes.

    Args:
        values: an array or a tensor, or a nest of them.
        length: integers [...], or [..., len(axes)] if several axes vary.
        axes: the axes that vary, counted from 0 after the leading axes.

    >>> Padded(np.array([[1, 2, 0], [3, 0, 0]]), np.array([2, 1])).mask.tolist()
    [[True, True, False], [True, False, False]]
    """

    _fields = ("values", "length")
    axes: tuple[int, ...] = (0,)

    def __new__(cls, values: ArrayTree, length: ArrayOrTensor, axes: int | Iterable[int] = (0,)) -> Self:
        if isinstance(values, list):
            values = _rectangular(values, "values")
        if not hasattr(length, "shape"):
            length, first = _rectangular(length, "length"), next(iter(leaves(values)), None)
            if first is not None and is_tensor(first):
                length = namespace(first).as_tensor(length, device=first.device)
        node = tuple.__new__(cls, (values, length))
        node.__dict__["axes"] = _checked_axes(axes)
        return node

    @property
    def values(self) -> ArrayTree:
        return tuple.__getitem__(self, 0)

    @property
    def length(self) -> ArrayOrTensor:
        return tuple.__getitem__(self, 1)

    @property
    def leading_shape(self) -> tuple[int, ...]:
        return tuple(self.length.shape if len(self.axes) == 1 else self.length.shape[:-1])

    @property
    def widths(self) -> tuple[int, ...]:
        """The padded size of each axis that varies."""
        shape, leading = leaves(self.values)[0].shape, len(self.leading_shape)
        return tuple(shape[leading + axis] for axis in self.axes)

    @property
    def mask(self) -> ArrayOrTensor:
        """True where an entry is real: [leading axes..., varying axes...], on the device of `length`."""
        count, length = len(self.axes), self.length
        options = {"device": length.device} if is_tensor(length) else {}
        mask = None
        for i, width in enumerate(self.widths):
            places = namespace(length).arange(width, **options).reshape(width, *[1] * (count - 1 - i))
            limit = length if count == 1 else length[..., i]
            real = places < limit.reshape((*limit.shape, *[1] * count))
            mask = real if mask is None else mask & real
        return mask

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return super().__getitem__(index)
        if isinstance(index, tuple) and any(part is Ellipsis for part in index[:-1]):
            raise IndexError("A Padded is indexed by its leading axes. Index .values to reach the others.")
        if len(self.axes) > 1:
            # The last axis of `length` is not a leading one, and must stay out of the index's reach.
            np.broadcast_to(0, self.leading_shape)[tree_map(_on_host, index)]
        return self._like((tree_map(lambda leaf: leaf[index], self.values), self.length[index]))

    def _value_per_field(self, value: Any) -> list[Any]:
        if not isinstance(value, Padded) or (value.axes, value.widths) != (self.axes, self.widths):
            raise SchemaError(
                "this Padded has no schema, so it takes only another Padded of its own width",
                "Make it with rb.allocate to have plain values padded.",
            )
        return list(value)


def _checked_axes(axes: Any) -> tuple[int, ...]:
    if type(axes) is tuple and axes == (0,):
        return (0,)
    given = [as_int(axis) for axis in (axes if np.iterable(axes) else [axes])]
    valid = sorted({axis for axis in given if axis is not None and axis >= 0})
    if not valid or valid != given:  # a negative axis would be taken for a leading axis
        fix = "Count them from 0 after the leading axes, in ascending order."
        raise SchemaError(f"got {axes!r}", fix, "Padded.axes")
    return tuple(valid)


def _rectangular(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        fix = "Pad them to one width, or write the list to a buffer, which pads it."
        raise SchemaError("got rows that differ in size", fix, f"Padded.{name}") from None


def _on_host(index: Any) -> Any:
    return index.cpu().numpy() if is_tensor(index) else index
