"""Finding the fields of a batch that vary in size, to measure them."""

from __future__ import annotations

from collections.abc import Iterator
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np

from rlbuffers.core.tree import ArrayTree, join, named_leaves
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema.heap import Spans

RowMask: TypeAlias = np.ndarray | EllipsisType  # `...` takes every row


class VaryingField(NamedTuple):
    path: str
    node: Padded | Jagged
    real: RowMask  # the rows of `node` that are not the padding of a list around it


def varying_fields(tree: ArrayTree, path: str = "", real: RowMask = ...) -> Iterator[VaryingField]:
    """Each `Padded` and `Jagged` in a nest, at any depth. `real` is for the outermost ones.

    A rollout's entries are gathered only where they vary themselves, and are not kept.
    """
    for name, node in named_leaves(tree, path, stop=Padded):
        if isinstance(node, Padded):
            yield VaryingField(name, node, real)
            if _has_varying(node.values):
                yield from varying_fields(node.values, join(name, "values"), node.mask)
        elif isinstance(node, Jagged):
            yield VaryingField(name, node, real)
            if not isinstance(rows := node._in_place(), Spans):
                yield from varying_fields(node.values, join(name, "values"))
            elif _has_varying(rows.entry.layout):
                yield from varying_fields(rows.gather(), join(name, "values"))


def _has_varying(tree: ArrayTree) -> bool:
    """Of a nest of arrays, or of a layout."""
    return any(isinstance(node, Padded | Jagged | Spans) for _, node in named_leaves(tree, stop=(Padded, Spans)))
