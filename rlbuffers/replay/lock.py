"""The lock that a table's threads and processes share."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from rlbuffers.core.errors import WaitTimeout
from rlbuffers.replay.header import BEAT, HOLDER, Header

Result = TypeVar("Result")

PATIENCE = 30.0  # seconds that a caller with no timeout waits for a holder that is not getting on
_LEAST_WAIT = 0.5  # so that timeout=0 does not fail on a holder that is merely busy

if sys.platform == "win32":
    import msvcrt

    _TAKE, _RELEASE = msvcrt.LK_NBLCK, msvcrt.LK_UNLCK

    def _flock(descriptor: int, operation: int) -> None:
        try:
            msvcrt.locking(descriptor, operation, 1)
        except PermissionError:
            if operation == _TAKE:
                raise BlockingIOError from None
else:
    import fcntl

    _flock, _TAKE, _RELEASE = fcntl.flock, fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_UN

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """A thread lock and, given `open_file`, an OS lock on that file, which the kernel releases if its holder dies.

    The OS lock belongs to an open file and not to a process, so each process opens the file for itself.
    """

    def __init__(self, header: Header, open_file: Callable[[], int] | None, name: str = "table") -> None:
        self._header, self._open_file, self._name = header, open_file, name
        self._close: Callable[[], object] = lambda: None
        self._reset()
        _locks.add(self)

    def _reset(self) -> None:
        self._close()
        self._threads, self._descriptor, self._pid = threading.Lock(), -1, os.getpid()

    def hold(self, timeout: float | None, work: Callable[..., Result], *args: Any) -> Result:
        """`work(*args)`, with the lock held. Written so that no KeyboardInterrupt can leave it held."""
        if self._threads.locked():  # `with` has no timeout
            self._wait(self._threads_are_out, timeout)
        with self._threads:
            if self._open_file is None:
                return work(*args)
            if self._descriptor < 0:
                self._descriptor = self._open_file()
                self._close = weakref.finalize(self, os.close, self._descriptor)
                self._close.atexit = False
            try:
                if not self._take():
                    self._wait(self._take, timeout)
                header = self._header
                header[HOLDER] = self._pid
                header[BEAT] += 1
                return work(*args)
            finally:
                _flock(self._descriptor, _RELEASE)

    def close(self, release: Callable[[], None] = lambda: None) -> None:
        """Close the file, and `release` what the lock guards. If a thread will not let go, garbage collection will."""
        if self._threads.acquire(timeout=_LEAST_WAIT):
            try:
                self._close()
                self._header, self._open_file = list(self._header), None
                release()
            finally:
                self._threads.release()

    def _take(self) -> bool:
        try:
            _flock(self._descriptor, _TAKE)
        except BlockingIOError:
            return False
        return True

    def _threads_are_out(self) -> bool:
        return not self._threads.locked()

    def _wait(self, attempt: Callable[[], bool], timeout: float | None) -> None:
        began = since = time.monotonic()
        beat, limit = self._header[BEAT], PATIENCE if timeout is None else max(timeout, _LEAST_WAIT)
        while not attempt():
            now = time.monotonic()
            if timeout is None and beat != self._header[BEAT]:
                beat, since = self._header[BEAT], now
            if now - since > limit:
                holder = "another thread" if attempt == self._threads_are_out else f"process {self._holder()}"
                raise WaitTimeout(
                    f"Waited {limit:g} s for the {self._name}'s lock, which {holder} holds. "
                    "If that is stopped or stuck, continue it or end it; if it is busy, give a longer timeout."
                )
            pause(now - began)

    def _holder(self) -> int:
        """The kernel's list also knows a holder that was stopped before it could write its id."""
        with contextlib.suppress(OSError, ValueError):
            status = os.fstat(self._descriptor)
            file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
            for words in map(str.split, Path("/proc/locks").read_text().splitlines()):
                if words[1:2] == ["FLOCK"] and words[5:6] == [file]:
                    return int(words[4])
        return int(self._header[HOLDER])


def pause(waited: float) -> None:
    """Give way to others, for longer the longer the wait has been."""
    if waited < 2e-4 and hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(min(waited / 8, 5e-3))


def _after_fork() -> None:
    # A child that kept its parent's open file would share its lock, and keep it held after the parent's death.
    for lock in list(_locks):
        lock._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
