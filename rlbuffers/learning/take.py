"""Each row's entries at that row's own indices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayOrTensor, ArrayTree, is_tensor, leaves, namespace, tree_map
from rlbuffers.core.varying import Jagged, Padded, select, spread
from rlbuffers.learning.indices import as_indices, check_within


def take(entries: Padded | Jagged, indices: Padded | Jagged | ArrayOrTensor) -> Any:
    """Each row's entries at that row's own indices, in the form of `indices`. It is differentiable.

    Args:
        entries: n rows, as a `Padded` or a `Jagged`, such as the embeddings of each graph's nodes. The values may be a
            nest. The rows may have several leading axes in place of n.
        indices: integers that count from 0 within each row: [n, ...], or a `Padded` or a `Jagged` of n rows. One that
            is negative or past its row raises. Their padding is ignored, and the result's padding is 0.

    >>> nodes = Jagged(np.array([10, 11, 12, 20, 21]), np.array([3, 2]))
    >>> take(nodes, np.array([2, 0]))
    array([12, 20])
    >>> take(nodes, Padded(np.array([[1, 0], [1, -1]]), np.array([2, 1]))).values.tolist()
    [[11, 10], [21, 0]]
    """
    if not isinstance(entries, (Padded, Jagged)):
        fix = "Give a Padded or a Jagged. For a network's outputs, that is rb.unpack(outputs, like=nodes)."
        raise SchemaError(f"got {describe(entries)}", fix, "entries")
    if not isinstance(indices, (Padded, Jagged)) and not is_tensor(indices):
        indices = np.asarray(indices)
    entries, indices = _of_one_kind(entries, indices)
    _check_rows(entries, indices)
    values, starts = _flattened(entries)

    if isinstance(indices, Jagged):
        row = indices.row
        places = _places(indices.values, starts.reshape(-1)[row], entries.length.reshape(-1)[row])
        return Jagged._unchecked(tree_map(lambda leaf: select(leaf, places), values), indices.length)
    if isinstance(indices, Padded):
        places = _places(indices.values, starts, entries.length, indices.mask)
        mask = namespace(places).broadcast_to(_with_axes(indices.mask, places.ndim), places.shape)
        return Padded(tree_map(lambda leaf: _select_real(leaf, places, mask), values), indices.length)
    places = _places(indices, starts, entries.length)
    return tree_map(lambda leaf: select(leaf, places), values)


def _of_one_kind(entries: Padded | Jagged, indices: Any) -> tuple[Any, Any]:
    """Both as tensors on one device, if either has a tensor."""
    arrays = [leaf.length if isinstance(leaf, Jagged) else leaf for leaf in leaves((entries, indices))]
    devices = [array.device for array in arrays if is_tensor(array)]
    if not devices or (len(devices) == len(arrays) and all(device == devices[0] for device in devices)):
        return entries, indices
    return to_torch((entries, indices), devices[0])


def _check_rows(entries: Padded | Jagged, indices: Any) -> None:
    for name, rows in (("entries", entries), ("indices", indices)):
        if isinstance(rows, Padded) and rows.axes != (0,):
            raise SchemaError(f"varies on the axes {rows.axes}", "Give rows that vary on their first axis only.", name)
    shape = entries.leading_shape
    given = indices.leading_shape if isinstance(indices, (Padded, Jagged)) else tuple(indices.shape[: len(shape)])
    if given != shape:
        raise SchemaError(f"got rows of shape {given} for entries in {shape}", "Give indices for each row.", "indices")


def _flattened(entries: Padded | Jagged) -> tuple[ArrayTree, ArrayOrTensor]:
    """The values of all rows on one axis, and where on that axis each row starts."""
    if isinstance(entries, Jagged):
        return entries.values, entries.offsets[:-1].reshape(entries.shape)
    shape, (width,), length = entries.leading_shape, entries.widths, entries.length
    count = math.prod(shape)
    rows = namespace(length).arange(count, device=length.device) if is_tensor(length) else np.arange(count)
    values = tree_map(lambda leaf: leaf.reshape((count * width, *leaf.shape[len(shape) + 1 :])), entries.values)
    return values, rows.reshape(shape) * width


def _places(
    indices: ArrayOrTensor, starts: ArrayOrTensor, length: ArrayOrTensor, mask: ArrayOrTensor = None
) -> ArrayOrTensor:
    """Indices within rows as indices into the flattened values. The other arguments cover their first axes."""
    indices = as_indices(indices, "indices")
    used = None if mask is None else _with_axes(mask, indices.ndim)
    check_within(indices, _with_axes(length, indices.ndim), used, "indices")
    return indices + _with_axes(starts, indices.ndim)


def _select_real(leaf: ArrayOrTensor | Jagged, places: ArrayOrTensor, mask: ArrayOrTensor) -> ArrayOrTensor | Jagged:
    """`select`, with 0 outside `mask`. For an array, no shape depends on the mask, as CUDA graphs require."""
    if isinstance(leaf, Jagged) or not leaf.shape[0]:
        return spread(leaf[places[mask]], mask)
    library, picked = namespace(leaf), select(leaf, places * mask)
    return library.where(_with_axes(mask, picked.ndim), picked, library.zeros_like(leaf[0]))


def _with_axes(array: ArrayOrTensor, count: int) -> ArrayOrTensor:
    """`array` with axes of size 1 added at the end, to make `count`."""
    return array.reshape((*array.shape, *[1] * (count - array.ndim)))
