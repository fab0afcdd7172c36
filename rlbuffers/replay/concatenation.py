"""Joining the draws of several tables into one batch, whose fields may be fewer and wider than theirs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rlbuffers.core.tree import ArrayTree, leaves
from rlbuffers.core.varying import Padded
from rlbuffers.replay.storage.batch_arrays import BatchAllocator
from rlbuffers.replay.storage.packing import trimmed_widths
from rlbuffers.schema.heap import Heap, Spans, gathered, in_heap
from rlbuffers.schema.slots import Layout, Slot

Rows = tuple[slice, ...]  # of a batch's leading axes


def concatenated(allocator: BatchAllocator, batches: Sequence[ArrayTree], axis: int, trim: bool) -> ArrayTree:
    """The `batches` side by side on `axis`, in the allocator's layout. Earlier axes are padded to the longest."""
    shapes = [leaves(batch)[-1].shape[: axis + 1] for batch in batches]
    shape = (*(max(own[i] for own in shapes) for i in range(axis)), sum(own[axis] for own in shapes))
    if trim:
        result = allocator.assemble(allocator.allocate_trimmed(shape, trimmed_widths(allocator.layout, batches)))
    else:
        result = allocator.assemble(allocator.allocate(shape))
    if allocator.has_jagged:
        result = in_heap(result, Heap())
    end = 0
    for batch, own in zip(batches, shapes, strict=True):
        start, end = end, end + own[axis]
        _copy(allocator.layout, result, batch, (*[slice(None)] * axis, slice(start, end)))
    return gathered(result) if allocator.has_jagged else result


def _copy(layout: Layout, target: ArrayTree, source: Any, rows: Rows) -> None:
    """Set `target[rows]` to the members of `source` that the layout has. What `source` does not reach is empty."""
    if isinstance(layout, Slot):
        region = target[rows]
        if region.shape != source.shape:
            region[...] = layout.fill
            common = _common_part(region.shape, source.shape)
            region, source = region[common], source[common]
        region[...] = source
    elif isinstance(layout, Spans):
        region = target[rows]
        region.length[...] = region.start[...] = 0
        source = source.jagged() if isinstance(source, Padded) else source
        common = _common_part(region.length.shape, source.shape)
        source = source if source.shape == region.length.shape else source[common]
        entries = region.blank_entries(int(source.length.sum()))
        _copy(layout.entry.layout, entries, source.values, (slice(None),))
        region[common].put(entries, source.length)
    elif layout is not None:
        if getattr(source, "_fields", None) != layout._fields:
            source = [None if member is None else source[name] for name, member in layout._items()]
        for member, child, part in zip(layout, target, source, strict=True):
            _copy(member, child, part, rows)


def _common_part(shape: tuple[int, ...], other: tuple[int, ...]) -> Rows:
    """Beyond it, either array has only padding."""
    return tuple(slice(min(sizes)) for sizes in zip(shape, other, strict=True))
