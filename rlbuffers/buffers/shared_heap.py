"""A heap that several processes append to."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

from rlbuffers.buffers import arena
from rlbuffers.core.text import format_bytes
from rlbuffers.native.twins.heap import OFFSET_BITS, TAG
from rlbuffers.schema.heap import Heap
from rlbuffers.schema.slots import Slot

_EMPTY = np.empty(0, np.uint8)


def counters_slot(workers: int) -> Slot:
    """The `counters` of a heap for that many workers and their caller."""
    return Slot((workers + 2,), np.dtype(np.int64))


class SharedHeap(Heap):
    """Each segment is a file that only grows: a memfd, or a temporary file where there are none.

    A process appends only to the segment that it has claimed, and reads from any. `counters`, which is in shared
    memory, has each file's size, so that a reader knows when to map one again, and then the count of `expire`.
    """

    def __init__(self, paths: Sequence[str], counters: np.ndarray) -> None:
        super().__init__()
        self.paths, self._sizes, self._expiries = list(paths), counters[:-1], counters[-1:]
        self._segments, self._mapped = [_EMPTY] * len(paths), [0] * len(paths)
        self._number = len(paths) - 1
        self.cursor[TAG] = self._number << OFFSET_BITS

    @staticmethod
    def create(counters: np.ndarray) -> SharedHeap:
        """Its files last as long as this object. The last segment is this process's."""
        with contextlib.ExitStack() as files:
            heap = SharedHeap([_new_file(files) for _ in counters[:-1]], counters)
            weakref.finalize(heap, _remove, files.pop_all(), os.getpid())
        return heap

    def claim(self, worker: int) -> None:
        """Append to that worker's segment from now on."""
        self._number = worker % (len(self.paths) - 1)
        self.own[0], self.cursor[TAG] = self.segments()[self._number], self._number << OFFSET_BITS

    def segments(self) -> list[np.ndarray]:
        if (sizes := self._sizes.tolist()) != self._mapped:
            self._segments = [
                segment if len(segment) == size else self._map(path, size)
                for segment, path, size in zip(self._segments, self.paths, sizes, strict=True)
            ]
            self._mapped = sizes
        return self._segments

    def _bytes_to_move(self) -> int:
        return 0

    def _grown(self, size: int) -> np.ndarray:
        memory = f"Shared memory of {format_bytes(size)} for the fields with no maximum"
        with arena.explaining_refusal(memory, "Hold fewer rows at once"):
            segment = self._map(self.paths[self._number], size, grow=True)
        self._segments[self._number], self._sizes[self._number] = segment, size
        return segment

    @staticmethod
    def _map(path: str, size: int, grow: bool = False) -> np.ndarray:
        with open(path, "r+b") as file:
            if grow and not path.startswith("/proc/") and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)  # a write to a full disk would be a bus error
            elif grow and sys.platform != "win32":  # where mapping extends the file
                file.truncate(size)
            return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)


def _new_file(files: contextlib.ExitStack) -> str:
    if arena.USE_MEMFD:
        files.callback(os.close, descriptor := os.memfd_create("rlbuffers-heap"))
        return f"/proc/{os.getpid()}/fd/{descriptor}"
    descriptor, path = tempfile.mkstemp(prefix="rlbuffers-heap-")
    os.close(descriptor)
    files.callback(os.unlink, path)
    return path


def _remove(files: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # Windows keeps a file that is still mapped
            files.close()
