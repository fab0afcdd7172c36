"""Locking files, and getting what was written onto the disk, so that it outlasts a crash."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO

PathLike = str | os.PathLike[str]

if sys.platform == "win32":
    import msvcrt

    # Windows keeps every other descriptor from reading or writing a locked byte, so ours lies far beyond any data.
    _LOCKED_BYTE = 1 << 43

    def _set_lock(descriptor: int, operation: int) -> bool:
        os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, operation, 1)
        except PermissionError:
            return False
        return True

    def try_lock(descriptor: int) -> bool:
        return _set_lock(descriptor, msvcrt.LK_NBLCK)

    def unlocker(descriptor: int) -> Callable[[], object]:
        return partial(_set_lock, descriptor, msvcrt.LK_UNLCK)

else:
    import fcntl

    def try_lock(descriptor: int) -> bool:
        """Lock an open file unless another has. The lock ends at the latest when the last duplicate of this
        descriptor closes. Unlike `lockf`'s, it outlasts this process's other reads of the file, as by a backup."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlocker(descriptor: int) -> Callable[[], object]:
        """The function that ends `try_lock`'s lock. It runs no Python code, in which Ctrl-C could stop it."""
        return partial(fcntl.flock, descriptor, fcntl.LOCK_UN)


def sync(file: IO[Any]) -> None:
    """Return once what was written to an open file is on its disk."""
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Return once the names in a folder are on its disk, where the system can promise that."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_file(path: Path, data: bytes) -> None:
    """Return once a new file's `data` is on its disk."""
    with open(path, "wb") as file:
        file.write(data)
        sync(file)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to fill, which then takes the place of `path`. A reader sees the old one or the new, never a part."""
    draft = path.with_name(f".{path.name[:100]}.{os.getpid()}.partial")
    try:
        with open(draft, "wb") as file:
            yield file
            sync(file)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
