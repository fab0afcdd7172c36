"""Dropping the padding that no row of a batch needs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlbuffers.core.tree import ArrayTree, as_numpy, is_tensor, leaves, named_leaves, namespace, with_leaves
from rlbuffers.core.varying import Jagged, Padded


def _padded_nodes(tree: ArrayTree) -> Iterator[Padded]:
    """Each `Padded` in a nest, at any depth, but for those inside a `Jagged`."""
    for _, node in named_leaves(tree, stop=Padded):
        if isinstance(node, Padded):
            yield node
            yield from _padded_nodes(node.values)


def trim_padding(batch: ArrayTree) -> ArrayTree:
    """A nest in which each varying axis is as wide as the longest entry among axes of its width.

    A `Jagged` is left alone, with all that it holds.
    """
    longest = {width: int(length) for width, length in longest_by_width(batch).items()}
    parts = zip(leaves(batch), varying_widths(batch), strict=True)
    cut = (_contiguous(leaf[kept_part(widths, longest)]) if widths else leaf for leaf, widths in parts)
    return with_leaves(batch, cut)


def longest_by_width(tree: ArrayTree, leading: int = 0) -> dict[int, np.ndarray]:
    """For each padded width in a nest, the longest entry at each place of the first `leading` axes."""
    longest: dict[int, np.ndarray] = {}
    for node in _padded_nodes(tree):
        for axis, width in enumerate(node.widths):
            length = node.length if len(node.axes) == 1 else node.length[..., axis]
            inner = tuple(range(leading, length.ndim))
            if is_tensor(length) and inner and length.numel():  # so that little comes back from a device
                length, inner = namespace(length).amax(length, inner), ()
            longest[width] = np.maximum(longest.get(width, 0), as_numpy(length).max(inner, initial=0))
    return longest


def varying_widths(tree: ArrayTree, outer: Mapping[int, int] | None = None) -> list[Mapping[int, int]]:
    """For each leaf, the padded width of each of its axes that varies."""
    found, outer = [], outer or {}
    for _, node in named_leaves(tree, stop=Padded):
        if isinstance(node, Padded):
            own = {len(node.leading_shape) + axis: width for axis, width in zip(node.axes, node.widths, strict=True)}
            found += varying_widths(node.values, {**outer, **own})
        found.append(outer)  # of a plain leaf, or of a `Padded`'s length
    return found


def kept_part(widths: Mapping[int, int], longest: Mapping[int, int]) -> tuple[slice, ...]:
    """The index of what trimming keeps of a leaf, given its `varying_widths` and the longest entry of each width."""
    return tuple(slice(longest[widths[axis]] if axis in widths else None) for axis in range(max(widths) + 1))


def _contiguous(leaf: Any) -> Any:
    if isinstance(leaf, Jagged):
        return leaf
    return leaf.contiguous() if is_tensor(leaf) else np.ascontiguousarray(leaf)
