"""Padded values without their padding, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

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
    put,
    tree_map,
    with_leaves,
)
from rlbuffers.core.varying import Padded
from rlbuffers.schema.binding import binding_of
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Site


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
    """A `Padded` as a `Packed`, without its padding. Tensors keep their device and their gradients.

    Args:
        padded: a `Padded` [..., width, ...], whose leading and varying axes become the first axis of `values`. In a
            nest, each `Padded` is packed.

    >>> packed = pack(Padded(np.array([[1, 2, 0], [3, 0, 0]]), np.array([2, 1])))
    >>> packed.values, packed.offsets
    (array([1, 2, 3]), array([0, 2, 3]))
    """
    if not any(isinstance(node, Padded) for _, node in named_leaves(padded, stop=Padded)):
        raise SchemaError(f"got {describe(padded)}, which has no padding", "Give a Padded.", "pack")
    return _pack_within(padded)


def unpack(values: ArrayTree, like: Padded) -> Padded:
    """The inverse of `pack`: packed values spread over padded rows. It is differentiable.

    Args:
        values: [total, ...], or a `Packed`. The dtype and the trailing shape may differ from what was packed, so that
            a network's output for each node can become a padded action.
        like: gives the lengths and widths. The padding is zero, or `like`'s own if `values` have its dtype and shape.

    >>> like = Padded(np.zeros((2, 3)), np.array([2, 1]))
    >>> unpack(np.array([7, 8, 9]), like).values.tolist()
    [[7, 8, 0], [9, 0, 0]]
    """
    if not isinstance(like, Padded):
        raise SchemaError(f"got {describe(like)}", "Give a Padded, such as graphs.nodes.", "like")
    values = values.values if isinstance(values, Packed) else values
    values = to_numbers(values, Site("values")) if isinstance(values, list) else values
    arrays = leaves(values)
    if not arrays or not all(hasattr(array, "dtype") for array in arrays):
        raise SchemaError(f"got {describe(values)}", "Give an array or a tensor, or a nest of them.", "values")
    length = to_torch(like.length, arrays[0].device) if is_tensor(arrays[0]) else as_numpy(like.length)
    like = like._like((like.values, length))
    mask, leading, count = like.mask, len(like.leading_shape), len(like.axes)
    total = int(mask.sum())
    for array in arrays:
        if tuple(array.shape[:1]) != (total,):
            fix = "Give one row for each real entry, in the order of rb.pack."
            raise SchemaError(f"got {describe(array)}, but `like` has {total} real entries", fix, "values")

    originals, binding = leaves(like.values), binding_of(like)
    same_form = [(dtype_name(a.dtype), tuple(a.shape[1:])) for a in arrays] == [
        (dtype_name(o.dtype), tuple(_varying_first(o, like).shape[leading + count :])) for o in originals
    ]
    # Only where there are as many axes as before is it known where the varying ones go.
    axes = like.axes if all(a.ndim - 1 + count > max(like.axes) for a in arrays) else tuple(range(count))
    pads = [slot.fill for slot in binding.slots] if same_form and binding else [0] * len(arrays)

    def spread(array: Any, pad: Any) -> Any:
        shape = (*mask.shape, *array.shape[1:])
        out = array.new_full(shape, pad) if is_tensor(array) else np.full(shape, pad, array.dtype)
        put(out, mask, array)
        return namespace(out).moveaxis(out, tuple(range(leading, leading + count)), tuple(leading + a for a in axes))

    spread_values = with_leaves(values, map(spread, arrays, pads))
    if same_form and type(spread_values) is type(like.values):
        return like._like((spread_values, length))
    return Padded(spread_values, length, axes)


def _pack(padded: Padded) -> Packed:
    mask, leading = padded.mask, len(padded.leading_shape)
    counts = mask.sum(tuple(range(leading, mask.ndim))).reshape(-1)
    if is_tensor(counts):
        offsets = namespace(counts).cat([counts.new_zeros(1), counts.cumsum(0)])
    else:
        offsets = np.concatenate([[0], counts.cumsum()], dtype=np.int64)
    return Packed(tree_map(lambda leaf: _varying_first(leaf, padded)[mask], padded.values), offsets)


def _varying_first(leaf: Any, padded: Padded) -> Any:
    leading = len(padded.leading_shape)
    places = tuple(range(leading, leading + len(padded.axes)))
    return namespace(leaf).moveaxis(leaf, tuple(leading + axis for axis in padded.axes), places)


def _pack_within(node: Any) -> Any:
    if isinstance(node, Padded):
        return _pack(node)
    if isinstance(node, NamedArrayTuple):  # made anew, since with packed members it no longer follows its schema
        return node._make(map(_pack_within, node))
    return tree_map(_pack_within, node, stop=NamedArrayTuple) if isinstance(node, tuple | list | Mapping) else node
