"""The ring of bytes of a table with compression or without `packed_bytes`, whose memory follows the rows that it holds.

An address counts the bytes ever stored, and its place is that modulo the ring's size. So addresses outlive a new size,
which a private ring takes as needed. A shared or mapped ring cannot move. If it holds compressed arrays, it is
*sparse*: long enough for rows that do not shrink at all, but with pages only where rows lie.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rlbuffers.core.errors import MemoryLimitError
from rlbuffers.core.machine import UNCHECKED_BYTES, available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.replay.storage.header import HEAP_FREED, Header
from rlbuffers.replay.storage.memory import Memory

_LEAST_BYTES = 1 << 16
_BLOCK = 1 << 20  # a sparse ring takes and gives back pages in blocks of this many bytes


def resized(
    ring: np.ndarray, held: range, needed: int, spare: float, largest: Callable[[], tuple[int, str]]
) -> np.ndarray:
    """A ring with the same bytes at the addresses `held`, and room for `needed` bytes: this one, if its size suits.

    A new ring has the share `spare` more. `largest()` gives the bytes and the path of the largest field that is being
    written, for the error.
    """
    needed = max(needed, len(held))
    if needed <= len(ring) <= max(2 * needed, _LEAST_BYTES):
        return ring
    size = max(needed + int(needed * spare), _LEAST_BYTES)
    if size > UNCHECKED_BYTES and size > (free := available_memory()):
        if needed <= len(ring):
            return ring
        if needed > free:
            added, path = largest()
            raise MemoryLimitError(
                f"{path or 'The rows'} needs {format_bytes(added)} more, so the table's fields that vary in size would "
                f"move to {format_bytes(needed)} of new memory, but {format_bytes(free)} is available. Lower capacity, "
                "or give packed_bytes, which limits all but compressed fields. With path=, the table may exceed memory."
            )
        size = (needed + free) // 2
    return moved(ring, held, size)


def moved(ring: np.ndarray, held: range, size: int) -> np.ndarray:
    """A new ring of `size` bytes, with the same bytes at the addresses `held`."""
    new, address = Memory(size).block, held.start
    while address < held.stop:
        source, target = ring[address % len(ring) :], new[address % size :]
        count = min(len(source), len(target), held.stop - address)
        target[:count] = source[:count]
        address += count
    return new


def sparse_size(most_held: int) -> int:
    """The bytes to set aside for a sparse ring, with room to align it."""
    return (most_held // _BLOCK + 4) * _BLOCK


def sparse_ring(array: np.ndarray, memory: Memory) -> np.ndarray:
    """The whole blocks in an array of `sparse_size`."""
    return array[-memory.offset_of(array) % _BLOCK :][: len(array) - _BLOCK]


def slide(ring: np.ndarray, memory: Memory, header: Header, held: range, new_end: int) -> None:
    """Give back a sparse ring's blocks before the addresses `held`, and claim those from there up to `new_end`."""
    first, claimed, count = held.start // _BLOCK, -(-held.stop // _BLOCK), len(ring) // _BLOCK
    for block in range(max(header[HEAP_FREED], claimed - count), first):
        memory.release(ring[block % count * _BLOCK :][:_BLOCK])
    header[HEAP_FREED] = first
    wanted = range(claimed, -(-new_end // _BLOCK))[:count]
    if wanted:
        memory.claim([ring[block % count * _BLOCK :][:_BLOCK] for block in wanted])
