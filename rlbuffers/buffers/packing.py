"""The real entries of a `Padded` or a `Jagged` end to end, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe, dtype_name
from rlbuffers.core.tree import (
    ArrayTree,
    as_numpy,
    is_tensor,
    leaves,
    named_leaves,
    namespace,
    tree_map,
    with_leaves,
)
from rlbuffers.core.varying import Jagged, Padded, offsets_of, spread
from rlbuffers.schema.binding import binding_of
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import Spans


class Packed(NamedArrayTuple):
    """`values` [total, ...] of all rows end to end, and int64 `offsets` [rows + 1] of where each row starts.

    `pack` makes it, and has an example.
    """

    _fields = ("values", "offsets")

    @property
    def values(self) -> Any:
        return self.get(0)

    @property
    def offsets(self) -> Any:
        return self.get(1)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            raise TypeError("A Packed has no rows to index. Row i is values[offsets[i] : offsets[i + 1]].")
        return super().__getitem__(index)


def pack(padded: ArrayTree) -> ArrayTree:
    """A `Padded` or a `Jagged` as a `Packed`, with no padding. Tensors keep their device and their gradients.

    Args:
        padded: a `Padded` [..., width, ...], whose leading and varying axes become the first axis of `values`. In a
            nest, each `Padded` is packed. A `Jagged` gives its own `values` and `offsets`, with no copy.

    >>> import numpy as np
    >>> packed = pack(Padded(np.array([[1, 2, 0], [3, 0, 0]]), np.array([2, 1])))
    >>> packed.values, packed.offsets
    (array([1, 2, 3]), array([0, 2, 3]))
    """
    if not any(isinstance(node, Padded | Jagged) for _, node in named_leaves(padded, stop=Padded)):
        raise SchemaError(f"got {describe(padded)}, which has no padding", "Give a Padded or a Jagged.", "pack")
    return _pack_within(padded)


def unpack(values: ArrayTree, like: Padded | Jagged) -> Any:
    """The inverse of `pack`: packed values in the rows of `like`, as a `Padded` or a `Jagged`. It is differentiable.

    Args:
        values: [total, ...], or a `Packed`. The dtype and the trailing shape may differ from what was packed, so that
            a network's output for each node can become an action.
        like: gives the lengths and widths. The padding is zero, or `like`'s own if `values` have its dtype and shape.

    >>> import numpy as np
    >>> like = Padded(np.zeros((2, 3)), np.array([2, 1]))
    >>> unpack(np.array([7, 8, 9]), like).values.tolist()
    [[7, 8, 0], [9, 0, 0]]
    """
    if not isinstance(like, (Padded, Jagged)):
        raise SchemaError(f"got {describe(like)}", "Give a Padded or a Jagged, such as graphs.nodes.", "like")
    values = values.values if isinstance(values, Packed) else values
    values = to_numbers(values, Site("values")) if isinstance(values, list) else values
    arrays = leaves(values)
    if not arrays or not all(hasattr(array, "dtype") or isinstance(array, Jagged) for array in arrays):
        raise SchemaError(f"got {describe(values)}", "Give an array or a tensor, or a nest of them.", "values")
    first = arrays[0].length if isinstance(arrays[0], Jagged) else arrays[0]
    if is_tensor(first):  # torch.compile cannot follow to_torch
        length = like.length.to(first.device) if is_tensor(like.length) else to_torch(like.length, first.device)
    else:
        length = as_numpy(like.length)
    if isinstance(like, Padded):
        return _unpack_padded(values, like._like((like.values, length)))
    _check_total(arrays, leaves(like.values)[0].shape[0])
    same_form = type(values) is type(like.values) and _entry_forms(arrays) == _entry_forms(leaves(like.values))
    return like._like(values, length) if same_form else Jagged._unchecked(values, length)


def _unpack_padded(values: ArrayTree, like: Padded) -> Padded:
    arrays, mask, binding = leaves(values), like.mask, binding_of(like)
    leading, count = len(like.leading_shape), len(like.axes)
    _check_total(arrays, int(mask.sum()))

    originals = [_varying_first(leaf, like) for leaf in leaves(like.values)]
    same_form = _entry_forms(arrays) == _entry_forms(originals, leading + count)
    # Only where there are as many axes as before is it known where the varying ones go.
    axes = like.axes if all(a.ndim - 1 + count > max(like.axes) for a in arrays) else tuple(range(count))
    pads = [0] * len(arrays)
    if same_form and binding:
        pads = [getattr(part, "fill", 0) for _, part in named_leaves(binding.layout.values, stop=Spans)]

    def pad(array: Any, fill: Any) -> Any:
        places = tuple(leading + axis for axis in axes)
        return _move_axes(spread(array, mask, fill), tuple(range(leading, leading + count)), places)

    padded = with_leaves(values, map(pad, arrays, pads))
    if same_form and type(padded) is type(like.values):
        return like._like((padded, like.length))
    return Padded(padded, like.length, axes)


def _check_total(arrays: list[Any], total: int) -> None:
    for array in arrays:
        if tuple(array.shape[:1]) != (total,):
            fix = "Give one row for each real entry, in the order of rb.pack."
            raise SchemaError(f"got {describe(array)}, but `like` has {total} real entries", fix, "values")


def _entry_forms(arrays: list[Any], outer_axes: int = 1) -> list[Any]:
    """The dtype and the shape of one entry of each array."""
    return [
        _entry_forms(leaves(array.values))
        if isinstance(array, Jagged)
        else (dtype_name(array.dtype), tuple(array.shape[outer_axes:]))
        for array in arrays
    ]


def _pack(padded: Padded) -> Packed:
    mask, leading = padded.mask, len(padded.leading_shape)
    offsets = offsets_of(mask.sum(tuple(range(leading, mask.ndim))))
    return Packed(tree_map(lambda leaf: _varying_first(leaf, padded)[mask], padded.values), offsets)


def _varying_first(leaf: Any, padded: Padded) -> Any:
    leading = len(padded.leading_shape)
    places = tuple(range(leading, leading + len(padded.axes)))
    return _move_axes(leaf, tuple(leading + axis for axis in padded.axes), places)


def _move_axes(leaf: Any, source: tuple[int, ...], destination: tuple[int, ...]) -> Any:
    return leaf if source == destination else namespace(leaf).moveaxis(leaf, source, destination)


def _pack_within(node: Any) -> Any:
    if isinstance(node, Jagged):
        return Packed(node.values, node.offsets)
    if isinstance(node, Padded):
        return _pack(node)
    if isinstance(node, NamedArrayTuple):  # made anew, since with packed members it no longer follows its schema
        return node._make(map(_pack_within, node))
    return tree_map(_pack_within, node, stop=NamedArrayTuple) if isinstance(node, tuple | list | Mapping) else node
