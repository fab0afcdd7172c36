"""Laying a schema out in one block of memory."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlbuffers.buffers.arena import Arena
from rlbuffers.buffers.sharing import share_tensors_through_multiprocessing, share_through_multiprocessing
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.checks import switched_on, whole_number
from rlbuffers.core.errors import MemoryLimitError, SchemaError
from rlbuffers.core.machine import UNCHECKED_BYTES, available_memory
from rlbuffers.core.text import describe, format_bytes
from rlbuffers.core.tree import ArrayTree, leaves, named_leaves, tree_map, with_leaves
from rlbuffers.core.varying import Jagged
from rlbuffers.schema.binding import binding_of
from rlbuffers.schema.field import Schema, Site
from rlbuffers.schema.heap import blank, gathered, spans_in
from rlbuffers.schema.record import as_field
from rlbuffers.schema.slots import Layout, Slot

ALIGNMENT = 64  # a cache line


def allocate(schema: Schema, shape: int | Iterable[int] = (), *, shared: bool = False) -> ArrayTree:
    """A buffer of empty rows: NumPy arrays in one block of memory, which lives as long as any view of it.

    Args:
        schema: the fields of one row. The buffer is nested in the same way.
        shape: the leading axes, such as (T, B).
        shared: whether other processes can open the buffer.

    Each array starts on a cache line. A field with no maximum is refused: use `collate`, or a `Table`. Shared memory is
    a memfd on Linux. Elsewhere it has a name, and is claimed at once, so that a small `/dev/shm` gives a
    `MemoryLimitError`; if its owner is killed, `multiprocessing`'s resource tracker removes it.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate({"targets": rb.Ragged((4,), "int64")}, (3, 2))
    >>> buffer[0, 1] = {"targets": [7, 8]}
    >>> buffer.targets.values[0, 1], int(buffer.targets.length[0, 1])
    (array([7, 8, 0, 0]), 2)
    """
    sizes: Any = shape if np.iterable(shape) else [shape]
    slots = repeat(as_field(schema).layout(Site()), *(whole_number("A leading axis", n, 0) for n in sizes))
    if without_maximum := spans_in(slots):
        fix = "Give it one, or use rb.collate for a batch, or an rb.Table for rows that come one by one."
        raise SchemaError("has no maximum, so its memory cannot be laid out ahead", fix, without_maximum[0].entry.path)
    check_memory(slots)
    buffer = carve(slots, new_memory(nbytes(slots), switched_on("shared", shared)))
    fill(buffer, slots)
    return buffer


def collate(schema: Schema, rows: Iterable[Any]) -> ArrayTree:
    """A batch [n] of plain values, checked and in the form that a policy gets: NumPy arrays, `Padded` and `Jagged`.

    Args:
        schema: of one row.
        rows: n values, such as an environment's observations.

    >>> import rlbuffers as rb
    >>> batch = rb.collate({"tokens": rb.Ragged((None,), "int64")}, [{"tokens": [7, 8]}, {"tokens": [9]}])
    >>> batch.tokens.values, batch.tokens.length.tolist()
    (array([7, 8, 9]), [2, 1])
    """
    if isinstance(rows, str | Mapping | NamedArrayTuple | Jagged) or not np.iterable(rows):
        raise SchemaError(f"got {describe(rows)}", "Give a list with one value for each row.", "rows")
    field, site, rows = as_field(schema), Site(), list(rows)
    check_memory(repeat(layout := field.layout(site), len(rows)))
    field.assign(node := blank(layout, len(rows)), len(rows), rows, site)
    return gathered(node)


def crops(buffer: ArrayTree) -> dict[str, int]:
    """How many values this process's writes to a buffer have cropped, by field.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate({"words": rb.Ragged((2,), overflow="crop")}, 1)
    >>> buffer[0] = {"words": [1, 2, 3]}
    >>> rb.crops(buffer)
    {'words': 1}
    """
    binding = binding_of(buffer)
    return dict(binding.site.crops) if binding else {}


def repeat(layout: Layout, *counts: int) -> Layout:
    """A layout with leading axes."""
    return tree_map(lambda slot: slot.repeated(*counts), layout)


def nbytes(slots: Layout) -> int:
    return sum(map(_aligned_bytes, leaves(slots)))


def check_memory(slots: Layout, fix: str = "Lower the leading sizes or the maxima, or use a narrower dtype.") -> None:
    """Refuse a layout that would not fit, since the system would grant it and then kill the process."""
    needed = nbytes(slots)
    if needed > UNCHECKED_BYTES and needed > (free := available_memory()):
        path, slot = max(named_leaves(slots), key=lambda named: _aligned_bytes(named[1]))
        raise MemoryLimitError(
            f"This buffer needs {format_bytes(needed)}, but {format_bytes(free)} is available. The largest array"
            f" is {path or 'its only one'}: {slot.shape} of {slot.dtype}, {format_bytes(_aligned_bytes(slot))}."
            f" {fix}"
        )


def new_memory(size: int, shared: bool) -> Any:
    """`size` zeroed, aligned bytes, whose pages cost nothing until they are written."""
    if shared:
        share_through_multiprocessing()
        if "torch" in sys.modules:  # for views that the user makes with torch.from_numpy
            share_tensors_through_multiprocessing()
        return Arena.create(size + 1)  # so that an empty array at the end still lies inside
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :]


def carve(slots: Layout, memory: np.ndarray | mmap.mmap) -> ArrayTree:
    """An array over `memory` for each slot, one after another."""
    whole, arrays, start = np.frombuffer(memory, np.uint8), [], 0
    for slot in leaves(slots):
        size = math.prod(slot.shape) * slot.dtype.itemsize
        arrays.append(whole[start : start + size].view(slot.dtype).reshape(slot.shape))
        start += _aligned_bytes(slot)
    return with_leaves(slots, arrays)


def fill(buffer: ArrayTree, slots: Layout) -> None:
    """Put the pad values into zeroed memory."""
    for array, slot in zip(leaves(buffer), leaves(slots), strict=True):
        if not slot.fills_with_zero:
            array[...] = slot.fill


def _aligned_bytes(slot: Slot) -> int:
    return -(-math.prod(slot.shape) * slot.dtype.itemsize // ALIGNMENT) * ALIGNMENT
