"""The bytes that a table lives in: private or shared. `files/mapped.py` has a third kind."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rlbuffers.buffers.allocate import check_memory, nbytes, new_memory
from rlbuffers.buffers.arena import Arena
from rlbuffers.core.errors import MemoryLimitError
from rlbuffers.core.machine import UNCHECKED_BYTES, available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.schema.slots import Slot

_PAGE = 1 << 16  # the largest in use


class Memory:
    """Zeroed bytes that only this process sees."""

    block: np.ndarray
    open_lock: Callable[[], int] | None = None  # opens the file that processes lock, if several can use the block

    def __init__(self, size: int) -> None:
        private = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}
        mapping = mmap.mmap(-1, size, **private)
        if size >= 1 << 22:  # a draw touches a page for each row
            advise(mapping, "MADV_HUGEPAGE")
        self.block = np.frombuffer(mapping, np.uint8)

    def reserve(self, array: np.ndarray, count: int) -> None:
        """Make sure that the first `count` bytes of an array in the block can be written."""

    def claim(self, pieces: list[np.ndarray]) -> None:
        """Make sure that these pieces of the block, which may have no pages, can be written."""

    def release(self, piece: np.ndarray) -> None:
        """Give back the pages of a piece of the block, where the system can."""

    def journal(self, table_bytes: int, size: int) -> np.ndarray:
        """`size` bytes after the table's own, which all who use the table see. A private table's may lie anywhere."""
        tail = self.block[whole_pages(table_bytes) :][:size]
        return tail if len(tail) == size else np.zeros(size, np.uint8)

    def raise_version(self, version: int | None = None) -> None:
        """Make a file say that it has this format version, by default its table's, before a write that needs it."""

    def offset_of(self, array: np.ndarray) -> int:
        return array.ctypes.data - self.block.ctypes.data

    def flush(self) -> None:
        """Write the block to its disk, if it has one."""


class SharedMemory(Memory):
    """An arena, which other processes can map."""

    def __init__(self, arena: Arena) -> None:
        self.arena, self.block = arena, np.frombuffer(arena, np.uint8)
        advise(arena, "MADV_HUGEPAGE")
        # Named shared memory cannot be locked everywhere, so there the lock is on an empty file of its own.
        lock_file = Path(tempfile.gettempdir(), f"{arena.name}.lock") if arena.descriptor is None else None
        if lock_file and not lock_file.exists():
            lock_file.touch(0o600)
            weakref.finalize(arena, _unlink_from, os.getpid(), lock_file)
        self.open_lock = lambda: os.open(lock_file or f"/proc/self/fd/{arena.descriptor}", os.O_RDWR)

    def claim(self, pieces: list[np.ndarray]) -> None:
        if (size := sum(map(len, pieces))) + UNCHECKED_BYTES > (free := available_memory()):
            raise MemoryLimitError(
                f"The table's compressed fields need {format_bytes(size)} more, but only {format_bytes(free)} is "
                "available. Lower capacity, or give path=."
            )

    def release(self, piece: np.ndarray) -> None:
        advise(self.arena, "MADV_REMOVE", self.offset_of(piece), len(piece))


def advise(mapping: mmap.mmap, advice: str, *start_and_length: int) -> None:
    """Call `madvise` with the flag of that name, where the system has both."""
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(getattr(mmap, advice), *start_and_length)


def anonymous_memory(slots: dict[str, Slot], shared: bool, journal_bytes: int) -> Memory:
    """Zeroed memory for a table that has no file."""
    check_memory(
        {name: slot for name, slot in slots.items() if name != "sparse_heap"},
        'Lower capacity, shrink images with compress="lz4" and fields that vary with packed_bytes=, or keep the table '
        "in a file with path=.",
    )
    size = nbytes(slots)
    return SharedMemory(new_memory(whole_pages(size) + journal_bytes, True)) if shared else Memory(size)


def whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _unlink_from(pid: int, path: Path) -> None:
    if os.getpid() == pid:
        path.unlink(missing_ok=True)
