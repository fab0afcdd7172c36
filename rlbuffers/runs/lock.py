"""Keeping a run's folder to one process."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import BinaryIO

from rlbuffers.core.errors import RLBuffersError

LOCK = "rlbuffers.lock"


def locked(folder: Path) -> BinaryIO:
    """The system frees this lock when its process dies. Unlike `flock`'s, forked workers do not inherit it."""
    file = open(folder / LOCK, "a+b", buffering=0)  # noqa: SIM115
    file.seek(0)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        holder = b""
        with file, contextlib.suppress(OSError):
            holder = file.read(20).strip()
        who = f"Process {holder.decode()}" if holder.isdigit() else "Another process"
        raise RLBuffersError(f"{who} is training in {folder}. Stop it first, or use another folder.") from None
    except OSError:
        file.close()
        raise
    with contextlib.suppress(OSError):  # the number is only for the message above
        file.truncate(0)
        file.write(b"%d\n" % os.getpid())
    return file
