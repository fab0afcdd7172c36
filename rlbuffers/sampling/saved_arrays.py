"""The arrays in a sampler's state: a flat list for each nest, which loads under any maxima that hold its rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, join, leaves, merge_axes, named_leaves, tree_map
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import Spans, blank, gathered, has_spans
from rlbuffers.schema.slots import Layout, Slot


def flattened(tree: ArrayTree) -> list[np.ndarray]:
    """A `Jagged` gives its values and then its length, as a `Padded` does."""
    arrays = []
    for leaf in leaves(tree):
        arrays += [*flattened(leaf.values), leaf.length] if isinstance(leaf, Jagged) else [leaf]
    return arrays


def in_words(layout: Layout, path: str = "", outer: tuple[int | None, ...] = ()) -> Iterator[str]:
    """Each array's path, dtype and shape, in the order of `flattened`."""
    for name, part in named_leaves(layout, path, stop=Spans):
        if isinstance(part, Spans):
            yield from in_words(part.entry.layout, join(name, "values"), (None,))
            name, part = join(name, "length"), part.length
        yield f"{name} {part.dtype}{[*outer, *part.shape]}".strip()


def jagged_paths(layout: Layout, path: str = "") -> Iterator[str]:
    for name, part in named_leaves(layout, path, stop=Spans):
        if isinstance(part, Spans):
            yield name
            yield from jagged_paths(part.entry.layout, join(name, "values"))


def restored(
    schema: Schema, arrays: Iterator[np.ndarray], jagged: Collection[str], leading: tuple[int, ...], refit: bool
) -> ArrayTree:
    """The next of `arrays` as rows of `schema`. They were saved with no maximum at the paths in `jagged`.

    Only with `refit` may they have had other maxima. Rows that do not fit raise `SchemaError`, and are never cropped.
    """
    field, site, count = as_field(schema), Site(), math.prod(leading)
    batch = _nested(layout := field.layout(site), arrays, jagged, "")
    if not (refit or has_spans(layout)):
        for array, slot in zip(leaves(batch), leaves(layout), strict=True):
            if (array.shape, array.dtype) != ((*leading, *slot.shape), slot.dtype):
                raise ValueError(f"{describe(array)} stands in place of {slot.dtype}{[*leading, *slot.shape]}")
        return batch
    field.assign(node := blank(layout, count), count, merge_axes(batch, len(leading)), site)
    if site.crops:
        raise SchemaError("a saved value is larger than the maximum", path=next(iter(site.crops)))
    return tree_map(lambda leaf: leaf.reshape(*leading, *leaf.shape[1:]), gathered(node))


def _nested(layout: Layout, arrays: Iterator[np.ndarray], jagged: Collection[str], path: str) -> ArrayTree:
    if layout is None or isinstance(layout, Slot):
        return layout and np.asarray(next(arrays))
    if not isinstance(layout, Padded | Spans):
        return layout._make([_nested(child, arrays, jagged, join(path, name)) for name, child in layout._items()])
    inner, axes = (layout.entry.layout, (0,)) if isinstance(layout, Spans) else (layout.values, layout.axes)
    values, length = _nested(inner, arrays, jagged, join(path, "values")), np.asarray(next(arrays))
    return Jagged(values, length) if path in jagged else Padded(values, length, axes)
