"""Where a table lives: private memory, a shared arena, or a mapped file."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import shutil
import struct
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.buffers.arena import Arena
from rlbuffers.core.errors import ConfigError, FormatError, StorageError, warn
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.replay import header
from rlbuffers.replay.lock import Lock

FILE_VERSION = 1
MAX_DESCRIPTION = 16 << 20  # bytes of JSON
_MAGIC = b"\x89rlbuffers table"
_PREFIX = struct.Struct("<16sIII")  # the magic, the version, and the length and CRC-32 of the description
_PAGE = 1 << 16  # the largest in use
_RESERVATION = 1 << 24
# Without MAP_NORESERVE, which Python names only from 3.13, Linux refuses a private mapping that exceeds its memory.
_COPY_ON_WRITE: dict[str, int] = (
    {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}
)


class Memory:
    """Zeroed bytes that only this process sees."""

    block: np.ndarray
    open_lock: Callable[[], int] | None = None

    def __init__(self, size: int) -> None:
        private = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}
        mapping = mmap.mmap(-1, size, **private)
        if size >= 1 << 22:  # a draw touches a page for each row
            _advise(mapping, "MADV_HUGEPAGE")
        self.block = np.frombuffer(mapping, np.uint8)

    def reserve(self, array: np.ndarray, count: int) -> None:
        """See that the first `count` bytes of an array in the block can be written."""

    def flush(self) -> None:
        """Write the block to its disk, if it has one."""


class SharedMemory(Memory):
    def __init__(self, arena: Arena) -> None:
        self.arena, self.block = arena, np.frombuffer(arena, np.uint8)
        _advise(arena, "MADV_HUGEPAGE")
        # Named shared memory cannot be locked everywhere, so there the lock is on an empty file of its own.
        lock_file = Path(tempfile.gettempdir(), f"{arena.name}.lock") if arena.descriptor is None else None
        if lock_file and not lock_file.exists():
            lock_file.touch(0o600)
            weakref.finalize(arena, _unlink_from, os.getpid(), lock_file)
        self.open_lock = lambda: os.open(lock_file or f"/proc/self/fd/{arena.descriptor}", os.O_RDWR)


class FileMemory(Memory):
    """A file that begins with a description of its table. The rest is claimed from the disk before it is written,
    since a write to a mapping that the disk has no room for is a bus error."""

    def __init__(self, path: Any, size: int, description: dict[str, Any], check: Callable[[Any], None]) -> None:
        """`check` is given the description of a file that exists already, before anything is mapped."""
        self.path = path = table_file(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
        except OSError as error:
            raise StorageError(f"{path} cannot be opened for writing: {error.strerror}.") from None
        weakref.finalize(self, os.close, descriptor).atexit = False
        again = f"/proc/self/fd/{descriptor}" if os.path.isdir("/proc/self/fd") else path
        self.open_lock = lambda: os.open(again, os.O_RDWR)
        self._reserved: dict[int, int] = {}
        lock = Lock([0] * header.SLOT.shape[0], self.open_lock)
        lock.hold(None, self._prepare, size, description, check)
        lock.close()
        try:
            self._mapping = mmap.mmap(descriptor, size, offset=self._offset)
        except (OSError, OverflowError) as error:
            raise StorageError(f"{path}: {format_bytes(size)} cannot be mapped ({error}). Lower capacity.") from None
        if size > available_memory():
            _advise(self._mapping, "MADV_RANDOM")
        self.block = np.frombuffer(self._mapping, np.uint8)

    def _prepare(self, size: int, description: dict[str, Any], check: Callable[[Any], None]) -> None:
        self.is_new = os.fstat(self._descriptor).st_size == 0
        try:
            if self.is_new:
                text = json.dumps(description, allow_nan=False).encode()
                with open(self._descriptor, "wb", closefd=False) as file:
                    file.write(_PREFIX.pack(_MAGIC, FILE_VERSION, len(text), zlib.crc32(text)) + text)
            self.description, described = read_description(self.path)
            check(self.description)
            self._offset, found = _whole_pages(described), os.fstat(self._descriptor).st_size
            if found == described:  # new, or its maker died just here
                os.ftruncate(self._descriptor, self._offset + size)
            elif found != self._offset + size:
                raise FormatError(f"{self.path} has {found:,} bytes, not {self._offset + size:,}: it is truncated.")
        except (OSError, OverflowError) as error:
            if self.is_new:
                self.path.unlink()
            problem = f"{self.path} cannot be made {format_bytes(size)} long: {getattr(error, 'strerror', error)}."
            raise StorageError(f"{problem} Lower capacity, or use another disk.") from None
        if self.is_new and size > (free := shutil.disk_usage(self.path).free):
            warn(f"{self.path} will grow to {format_bytes(size)}, but its disk has {format_bytes(free)} free.")

    def reserve(self, array: np.ndarray, count: int) -> None:
        done = self._reserved.get(id(array), 0)
        if min(count, array.nbytes) <= done or not hasattr(os, "posix_fallocate"):
            return
        wanted = min(count + _RESERVATION, array.nbytes)
        start = self._offset + array.ctypes.data - self.block.ctypes.data
        try:
            os.posix_fallocate(self._descriptor, start + done, wanted - done)
        except OSError as error:
            raise StorageError(
                f"{self.path} cannot grow by {format_bytes(wanted - done)}: {error.strerror}. "
                "The table is unchanged. Make room on its disk."
            ) from None
        self._reserved[id(array)] = wanted

    def flush(self) -> None:
        self._mapping.flush()


class FileSnapshot(Memory):
    """A table's file, opened only to be read: what this process writes, such as a repair, stays private.

    Use it only inside `locked`, while no other process changes the file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.description, described = read_description(path)
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size <= _whole_pages(described):
                raise FormatError(f"{path} is truncated: it has a description, but no table.")
            self._mapping = mmap.mmap(file.fileno(), 0, offset=_whole_pages(described), **_COPY_ON_WRITE)
        self.block = np.frombuffer(self._mapping, np.uint8)

    def locked(self, work: Callable[[], None]) -> None:
        lock = Lock([0] * header.SLOT.shape[0], lambda: os.open(self._path, os.O_RDONLY))
        try:
            lock.hold(None, work)
        finally:
            lock.close()


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def table_file(path: Any) -> Path:
    """The file that `path=` means: itself, or one inside it if it is a folder."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"path must name a file, got {path!r}.")
    path = Path(path).expanduser().absolute()
    return path / "table.rlbuffers" if path.is_dir() else path


def is_table_file(path: Any) -> bool:
    with contextlib.suppress(OSError), open(table_file(path), "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def read_description(path: Path) -> tuple[dict[str, Any], int]:
    """What a table's file says of itself, and where that ends."""
    with open(path, "rb") as file:
        prefix = file.read(_PREFIX.size)
        if not prefix.startswith(_MAGIC):
            raise FormatError(f"{path} exists and is not a table's file, so it was left alone. Give another path.")
        _, version, length, checksum = _PREFIX.unpack(prefix.ljust(_PREFIX.size, b"\0"))
        if version > FILE_VERSION:
            raise FormatError(f"{path} has format version {version}, newer than {FILE_VERSION}. Upgrade rlbuffers.")
        text = file.read(min(length, MAX_DESCRIPTION))
    if version < 1 or not text or len(text) != length or zlib.crc32(text) != checksum:
        raise FormatError(f"{path} is corrupt or truncated: its description does not match its checksum.")
    return json.loads(text), _PREFIX.size + length


def _advise(mapping: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(getattr(mmap, advice))


def _unlink_from(pid: int, path: Path) -> None:
    if os.getpid() == pid:
        path.unlink(missing_ok=True)
