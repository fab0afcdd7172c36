"""Keeping a run's folder to one process."""

from __future__ import annotations

import contextlib
import os
import weakref
from pathlib import Path

from rlbuffers.core.errors import RLBuffersError
from rlbuffers.core.files import try_lock
from rlbuffers.core.forks import watch_forks

LOCK = "rlbuffers.lock"

_open_locks: weakref.WeakSet[RunLock] = weakref.WeakSet()


class RunLock:
    """A lock on a folder, held until `close` or until the process dies. Forked workers do not inherit the lock.

    The same process may lock the folder again, as a notebook does when a cell is run twice.
    """

    def __init__(self, folder: Path) -> None:
        self._file = file = open(folder / LOCK, "a+b", buffering=0)  # noqa: SIM115
        if (earlier := self._lock_on_same_file()) is not None:  # a duplicate of its descriptor shares its lock
            os.dup2(earlier._file.fileno(), file.fileno(), inheritable=False)
        else:
            self._acquire(folder)
        _open_locks.add(self)
        watch_forks(self)

    def _lock_on_same_file(self) -> RunLock | None:
        descriptor = self._file.fileno()
        return next((lock for lock in _open_locks if os.path.sameopenfile(lock._file.fileno(), descriptor)), None)

    def _acquire(self, folder: Path) -> None:
        file = self._file
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(file)
            if not try_lock(file.fileno()):
                file.seek(0)
                pid = file.read(20).strip()
                owner = f"Process {pid.decode()}" if pid.isdigit() else "Another process"
                raise RLBuffersError(f"{owner} is training in {folder}. Stop it first, or use another folder.")
            on_failure.pop_all()
        with contextlib.suppress(OSError):  # the process ID is only for the message above
            file.truncate(0)
            file.write(b"%d\n" % os.getpid())

    def close(self) -> None:
        _open_locks.discard(self)
        self._file.close()

    _after_fork = close
