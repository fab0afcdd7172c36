"""The ring of bytes of a private table without `packed_bytes`, whose size follows the rows that it holds.

An address counts the bytes ever stored, and its place is that modulo the ring's size. So addresses outlive a new size.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rlbuffers.core.errors import MemoryLimitError
from rlbuffers.core.machine import UNCHECKED_BYTES, available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.replay.storage.memory import Memory

_LEAST_BYTES = 1 << 16


def resized(ring: np.ndarray, held: range, needed: int, largest: Callable[[], tuple[int, str]]) -> np.ndarray:
    """A ring with the same bytes at the addresses `held`, and room for `needed` bytes: this one, if its size suits.

    `largest()` gives the bytes and the path of the largest field that is being written, for the error.
    """
    needed = max(needed, len(held))
    if needed <= len(ring) <= max(2 * needed, _LEAST_BYTES):
        return ring
    size = max(needed + needed // 4, _LEAST_BYTES)
    if size > UNCHECKED_BYTES and size > (free := available_memory()):
        if needed <= len(ring):
            return ring
        if needed > free:
            added, path = largest()
            raise MemoryLimitError(
                f"{path or 'The rows'} needs {format_bytes(added)} more, so the table's fields with no maximum would "
                f"move to {format_bytes(needed)} of new memory, but {format_bytes(free)} is available. Lower capacity, "
                "or give packed_bytes, so that the oldest rows make room; with path= too, the table may exceed memory."
            )
        size = (needed + free) // 2
    new, address = Memory(size).block, held.start
    while address < held.stop:
        source, target = ring[address % len(ring) :], new[address % size :]
        count = min(len(source), len(target), held.stop - address)
        target[:count] = source[:count]
        address += count
    return new
