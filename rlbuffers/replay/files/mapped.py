"""A `path=` file: a description of the table, and then the table's memory.

After the description, these arrays follow one another, each aligned to 64 bytes:

- header: 32 int64 counters (`storage/header.py`).
- streams and links, of a `Replay`: as in a save, with the derived columns too (`native/twins/chain.py`).
- ranks, of a `Replay`, and masses: 8-way trees of doubles (`native/twins/tree.py`).
- records: each slot's fields side by side, in the schema's order. A `Replay`'s slots lie in transposed tiles
  (`native/twins/records.py`).
- heap and places, with `packed_bytes` or `compress`: a ring of `packed_bytes` bytes, and where each slot's parts begin
  in it. With both, a slot has one more place, which leaves out the compressed bytes before it.
- sparse heap, with `compress`: the ring instead, from its first multiple of 1 MiB on, with holes where no row lies
  (`storage/ring.py`).
- journal, from the next multiple of 64 KiB: a flag for each column, and the keys and new values of an update. While the
  header counts rows in it, a reader must copy them to the records (`storage/journal.py`).

In a record, a field with no maximum is an int32 length, and an int64 address for each array of its entries. An address
counts the bytes ever stored, so its place in the heap is that modulo the heap's size. Entries that have such fields
hold lengths and addresses in turn (`storage/jagged.py`). A compressed array is an int64 address and an int64 length.

A file of version 1 becomes version 2 at its first `update`, or if it is a `Replay`'s, at its first write. Its old steps
stay without links between episodes.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import shutil
import struct
import sys
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import ConfigError, FormatError, MemoryLimitError, StorageError, warn
from rlbuffers.core.files import PathLike
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.replay.files.manifest import FIRST_VERSION, VERSION
from rlbuffers.replay.storage.header import DIRTY, END, LOADING, START, Header
from rlbuffers.replay.storage.lock import Lock
from rlbuffers.replay.storage.memory import Memory, advise, whole_pages

MAX_DESCRIPTION = 16 << 20  # bytes of JSON
_MAGIC = b"\x89rlbuffers table"
_PREFIX = struct.Struct("<16sIII")  # the magic, the version, and the length and CRC-32 of the description
_RESERVATION = 1 << 24  # bytes claimed from the disk at a time
_ADDRESS_SPACE = 1 << 47
# Without MAP_NORESERVE, which Python names only from 3.13, Linux refuses a private mapping that exceeds its memory.
_COPY_ON_WRITE: dict[str, int] = (
    {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}
)


class FileMemory(Memory):
    """A mapped file. Pages are claimed from the disk before they are written, since a write to a mapping that the
    disk has no room for is a bus error.
    """

    def __init__(
        self, path: PathLike, size: int, description: dict[str, Any], check: Callable[[Any], None], version: int
    ) -> None:
        """`check` is given the description of a file that exists already, before anything is mapped."""
        if size > _ADDRESS_SPACE:
            raise MemoryLimitError(
                f"capacity is {description['capacity']:,}, which needs more than the {format_bytes(_ADDRESS_SPACE)} "
                "that a process can map. Lower capacity or packed_bytes."
            )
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
        self._table_version, self._file_version = version, FIRST_VERSION  # the least that the file is known to have
        lock = Lock(self.open_lock)
        lock.hold(None, self._prepare, size, description, check, version)
        lock.close()
        try:
            self._mapping = mmap.mmap(descriptor, size, offset=self._offset)
        except (OSError, OverflowError) as error:
            raise StorageError(f"{path}: {format_bytes(size)} cannot be mapped ({error}). Lower capacity.") from None
        if size > available_memory():
            advise(self._mapping, "MADV_RANDOM")
        self.block = np.frombuffer(self._mapping, np.uint8)

    def _prepare(self, size: int, description: dict[str, Any], check: Callable[[Any], None], version: int) -> None:
        self.is_new = os.fstat(self._descriptor).st_size == 0
        try:
            if self.is_new:
                text = json.dumps(description, allow_nan=False).encode()
                with open(self._descriptor, "wb", closefd=False) as file:
                    file.write(_PREFIX.pack(_MAGIC, version, len(text), zlib.crc32(text)) + text)
            self.description, described = read_description(self.path)
            check(self.description)
            self._offset, found = whole_pages(described), os.fstat(self._descriptor).st_size
            if found == described:  # new, or its creator died before it could set the size
                os.ftruncate(self._descriptor, self._offset + size)
            elif found != self._offset + size and found <= self._offset + whole_pages(size):  # or it has a journal
                raise FormatError(f"{self.path} has {found:,} bytes, not {self._offset + size:,}: it is truncated.")
        except (OSError, OverflowError) as error:
            if self.is_new:
                self.path.unlink()
            problem = f"{self.path} cannot be made {format_bytes(size)} long: {getattr(error, 'strerror', error)}."
            raise StorageError(f"{problem} Lower capacity, or use another disk.") from None
        if self.is_new and "compress" not in description and size > (free := shutil.disk_usage(self.path).free):
            warn(f"{self.path} will grow to {format_bytes(size)}, but its disk has {format_bytes(free)} free.")

    def reserve(self, array: np.ndarray, count: int) -> None:
        done = self._reserved.get(id(array), 0)
        if min(count, array.nbytes) > done:
            wanted = min(count + _RESERVATION, array.nbytes)
            self._allocate(self.offset_of(array) + done, wanted - done)
            self._reserved[id(array)] = wanted

    def claim(self, pieces: list[np.ndarray]) -> None:
        for piece in pieces:
            self._allocate(self.offset_of(piece), len(piece))

    def release(self, piece: np.ndarray) -> None:
        advise(self._mapping, "MADV_REMOVE", self.offset_of(piece), len(piece))

    def journal(self, table_bytes: int, size: int) -> np.ndarray:
        """The file gets its journal at the first update. A reader of version 1 would overlook that, and must refuse."""
        start = whole_pages(table_bytes)
        self.raise_version(VERSION)
        try:
            if os.fstat(self._descriptor).st_size < self._offset + start + size:
                os.ftruncate(self._descriptor, self._offset + start + size)
            mapping = mmap.mmap(self._descriptor, size, offset=self._offset + start)
        except OSError as error:
            raise StorageError(f"{self.path} cannot take a journal for updates: {error.strerror}.") from None
        self._allocate(start, size)
        return np.frombuffer(mapping, np.uint8)

    def raise_version(self, version: int | None = None) -> None:
        if (version := version or self._table_version) > self._file_version:
            os.lseek(self._descriptor, len(_MAGIC), os.SEEK_SET)
            os.write(self._descriptor, version.to_bytes(4, "little"))
            self._file_version = version

    def _allocate(self, start: int, size: int) -> None:
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._descriptor, self._offset + start, size)
        except OSError as error:
            raise StorageError(
                f"{self.path} cannot grow by {format_bytes(size)}: {error.strerror}. "
                "The table is unchanged. Make room on its disk."
            ) from None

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
            if os.fstat(file.fileno()).st_size <= whole_pages(described):
                raise FormatError(f"{path} is truncated: it has a description, but no table.")
            self._mapping = mmap.mmap(file.fileno(), 0, offset=whole_pages(described), **_COPY_ON_WRITE)
        self.block = np.frombuffer(self._mapping, np.uint8)

    def locked(self, work: Callable[[], None]) -> None:
        lock = Lock(lambda: os.open(self._path, os.O_RDONLY))
        try:
            lock.hold(None, work)
        finally:
            lock.close()


def table_file(path: PathLike) -> Path:
    """The file that `path=` means: itself, or one inside it if it is a folder."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"path must name a file, got {path!r}.")
    path = Path(path).expanduser().absolute()
    return path / "table.rlbuffers" if path.is_dir() else path


def is_table_file(path: PathLike) -> bool:
    with contextlib.suppress(OSError), open(table_file(path), "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def read_description(path: Path) -> tuple[dict[str, Any], int]:
    """A table file's description, and the offset at which the description ends."""
    with open(path, "rb") as file:
        prefix = file.read(_PREFIX.size)
        if not prefix.startswith(_MAGIC):
            raise FormatError(f"{path} exists and is not a table's file, so it was left alone. Give another path.")
        _, version, length, checksum = _PREFIX.unpack(prefix.ljust(_PREFIX.size, b"\0"))
        if version > VERSION:
            raise FormatError(f"{path} has format version {version}, newer than {VERSION}. Upgrade rlbuffers.")
        text = file.read(min(length, MAX_DESCRIPTION))
    if version < 1 or not text or len(text) != length or zlib.crc32(text) != checksum:
        raise FormatError(f"{path} is corrupt or truncated: its description does not match its checksum.")
    return json.loads(text), _PREFIX.size + length


def check_header(header: Header, capacity: int, path: Path) -> None:
    """Refuse a file whose counters no complete table could have."""
    start, end = header[START], header[END]
    if header[LOADING]:
        raise FormatError(f"{path} is incomplete: loading into it never finished. Delete it.")
    if not (0 <= start < 1 << 61 and end - start <= capacity and (start <= end or header[DIRTY])):
        raise FormatError(f"{path} is corrupt: it claims the keys {start} to {end}.")
