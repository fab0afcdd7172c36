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

_held: weakref.WeakSet[RunLock] = weakref.WeakSet()


class RunLock:
    """Held until `close`, or until the process dies. The same process may take it again, as a notebook does when a
    cell is run twice. Forked workers do not inherit it."""

    def __init__(self, folder: Path) -> None:
        self._file = file = open(folder / LOCK, "a+b", buffering=0)  # noqa: SIM115
        if (earlier := self._earlier_lock()) is not None:  # a duplicate of its descriptor shares its lock
            os.dup2(earlier._file.fileno(), file.fileno(), inheritable=False)
        else:
            self._take(folder)
        _held.add(self)
        watch_forks(self)

    def _earlier_lock(self) -> RunLock | None:
        return next((lock for lock in _held if os.path.sameopenfile(lock._file.fileno(), self._file.fileno())), None)

    def _take(self, folder: Path) -> None:
        file = self._file
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(file)
            if not try_lock(file.fileno()):
                file.seek(0)
                holder = file.read(20).strip()
                who = f"Process {holder.decode()}" if holder.isdigit() else "Another process"
                raise RLBuffersError(f"{who} is training in {folder}. Stop it first, or use another folder.")
            on_failure.pop_all()
        with contextlib.suppress(OSError):  # the number is only for the message above
            file.truncate(0)
            file.write(b"%d\n" % os.getpid())

    def close(self) -> None:
        _held.discard(self)
        self._file.close()

    _after_fork = close
