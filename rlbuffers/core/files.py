"""Getting what was written onto the disk, so that it outlasts a crash."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import IO, Any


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
