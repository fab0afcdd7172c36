"""Dropping the padding that no row of a batch needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlbuffers.core.tree import ArrayTree, is_tensor, join, named_leaves, namespace, tree_map
from rlbuffers.core.varying import Padded


def padded_nodes(
    tree: ArrayTree, path: str = "", outer: Padded | None = None
) -> Iterator[tuple[str, Padded, Padded | None]]:
    """Each `Padded` in a nest, at any depth, with its path and the `Padded` that contains it, if any."""
    for name, node in named_leaves(tree, path, stop=Padded):
        if isinstance(node, Padded):
            yield name, node, outer
            yield from padded_nodes(node.values, join(name, "values"), node)


def trim_padding(batch: ArrayTree) -> ArrayTree:
    """A nest in which each varying axis is as wide as the longest entry among axes of its width."""
    longest: dict[int, int] = {}
    for _, node, _ in padded_nodes(batch):
        lengths = node.length.reshape(-1, len(node.axes))
        most = namespace(lengths).amax(lengths, 0).tolist() if len(lengths) else [0] * len(node.axes)
        for width, length in zip(node.widths, most, strict=True):
            longest[width] = max(longest.get(width, 0), length)

    def cut(node: Any) -> Any:
        if not isinstance(node, Padded):
            return node
        kept = {
            len(node.leading_shape) + axis: longest[width] for axis, width in zip(node.axes, node.widths, strict=True)
        }
        index = tuple(slice(kept.get(axis)) for axis in range(max(kept) + 1))
        values = tree_map(lambda leaf: _contiguous(leaf[index]), tree_map(cut, node.values, stop=Padded))
        return node._like((values, node.length))

    return tree_map(cut, batch, stop=Padded)


def _contiguous(leaf: Any) -> Any:
    return leaf.contiguous() if is_tensor(leaf) else np.ascontiguousarray(leaf)
