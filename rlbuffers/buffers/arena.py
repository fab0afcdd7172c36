"""One block of memory that other processes can map."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.errors import MemoryLimitError, RLBuffersError
from rlbuffers.core.machine import UNCHECKED_BYTES, available_memory
from rlbuffers.core.text import format_bytes

# A memfd has no name to unlink and does not count against /dev/shm. Without one, memory is shared by name.
USE_MEMFD = (
    hasattr(os, "memfd_create")
    and os.path.isdir("/proc/self/fd")
    and os.environ.get("RLBUFFERS_MEMFD", "").strip() != "0"
)

_mapped: weakref.WeakValueDictionary[str, Arena] = weakref.WeakValueDictionary()


class Locator(NamedTuple):
    """How another process finds an arena: by `name`, or through the descriptor at `path` if there is one."""

    name: str
    size: int
    path: str


class Arena(mmap.mmap):
    """Zeroed shared memory, which stays mapped for as long as any array over it lives. Pickles by reference."""

    name: str
    address: int
    descriptor: int | None

    @staticmethod
    def create(size: int) -> Arena:
        name, size = f"rlbuffers-{secrets.token_hex(8)}", max(size, 1)
        with explaining_refusal(f"A shared buffer of {format_bytes(size)}", "Lower the sizes"):
            if not USE_MEMFD:
                return _open_named(name, size, create=True)
            descriptor = os.memfd_create(name)
            try:
                os.ftruncate(descriptor, size)
            except BaseException:
                os.close(descriptor)
                raise
            return Arena.adopt(name, size, descriptor)

    @staticmethod
    def open(locator: Locator) -> Arena:
        name, size, path = locator
        if (arena := _mapped.get(name)) is not None:
            return arena
        try:
            if not path:
                return _open_named(name, size, create=False)
            # The process or its descriptor may since have been replaced by another with the same number.
            if os.readlink(path).startswith(f"/memfd:{name} "):
                return Arena.adopt(name, size, os.open(path, os.O_RDWR))
        except FileNotFoundError:
            pass
        except PermissionError:
            raise RLBuffersError("This buffer belongs to another user, and cannot be opened.") from None
        raise RLBuffersError(
            "This buffer no longer exists where its handle was made. "
            "Keep the buffer, and the process that made the handle, alive until others have attached."
        )

    @staticmethod
    def adopt(name: str, size: int, descriptor: int) -> Arena:
        """Map a memfd, taking over its descriptor."""
        try:
            if (arena := _mapped.get(name)) is not None:
                return arena
            arena = Arena(descriptor, size)._register(name, os.dup(descriptor))
        finally:
            os.close(descriptor)
        weakref.finalize(arena, os.close, arena.descriptor or 0).atexit = False
        return arena

    def _register(self, name: str, descriptor: int | None) -> Arena:
        self.name, self.descriptor = name, descriptor
        self.address = np.frombuffer(self, np.uint8).ctypes.data
        _mapped[name] = self
        return self

    @property
    def locator(self) -> Locator:
        path = "" if self.descriptor is None else f"/proc/{os.getpid()}/fd/{self.descriptor}"
        return Locator(self.name, len(self), path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena.open, (self.locator,)


@contextlib.contextmanager
def explaining_refusal(memory: str, fix: str) -> Iterator[None]:
    """Around the making or growing of shared memory."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOMEM, errno.EFBIG, errno.ENOSPC):
            raise
        raise MemoryLimitError(
            f"{memory} was refused: {error.strerror}. {fix}, or raise the limits that ulimit -v and ulimit -f show."
        ) from None


def arena_at(address: int) -> Arena | None:
    """The arena that holds `address`, if one does."""
    arenas = (reference() for reference in _mapped.valuerefs())
    return next((a for a in arenas if a is not None and 0 <= address - a.address < len(a)), None)


def _open_named(name: str, size: int, create: bool) -> Arena:
    # multiprocessing.shared_memory would do this, but unlinks a segment when a process that attached exits.
    if sys.platform == "win32":
        return Arena(-1, size, tagname=name)._register(name, None)
    import _posixshmem
    from multiprocessing import resource_tracker

    descriptor = _posixshmem.shm_open(f"/{name}", os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)
    owner = os.getpid()

    def unlink() -> None:
        if create and os.getpid() == owner:
            with contextlib.suppress(FileNotFoundError):
                _posixshmem.shm_unlink(f"/{name}")
            resource_tracker.unregister(f"/{name}", "shared_memory")

    try:
        if create:
            # Only the owner registers, so the tracker's one task is to unlink the name if the owner is killed.
            resource_tracker.register(f"/{name}", "shared_memory")
            _reserve(descriptor, size)
        arena = Arena(descriptor, size)._register(name, None)
    except BaseException:
        unlink()
        raise
    finally:
        os.close(descriptor)
    weakref.finalize(arena, unlink)
    return arena


def _reserve(descriptor: int, size: int) -> None:
    """Claim the pages now: a write beyond what the file system has would be a bus error."""
    os.ftruncate(descriptor, size)
    if hasattr(os, "posix_fallocate"):
        if size > UNCHECKED_BYTES and size > (free := available_memory()):  # claiming them could get us killed
            raise MemoryLimitError(
                f"A shared buffer needs {format_bytes(size)}, but {format_bytes(free)} is available. Lower the sizes."
            )
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError:
            room = os.fstatvfs(descriptor)
            raise MemoryLimitError(
                f"A shared buffer needs {format_bytes(size)}, but /dev/shm has "
                f"{format_bytes(room.f_bavail * room.f_frsize)} free. Enlarge it, or lower the sizes."
            ) from None
