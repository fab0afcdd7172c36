"""Getting what was written onto the disk, so that it outlasts a crash."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO


def sync(file: IO[Any]) -> None:
    """Return once what was written to an open file is on its disk."""
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """The same for the names in a folder, where the system allows it."""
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
