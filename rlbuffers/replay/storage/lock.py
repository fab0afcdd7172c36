"""The lock that a table's threads and processes share."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rlbuffers.core.errors import WaitTimeout
from rlbuffers.core.files import try_lock, unlocker
from rlbuffers.core.forks import watch_forks
from rlbuffers.replay.storage.header import HEARTBEAT, HOLDER, SLOT, STARVING, Header

Result = TypeVar("Result")

STALL_SECONDS = 30.0  # seconds that a caller with no timeout waits for a holder that makes no progress
_LEAST_WAIT = 0.5  # so that timeout=0 does not fail on a holder that is merely busy
_LONGEST_PAUSE = 5e-3  # seconds between a waiter's attempts
_STARVING_AFTER = 2e-3  # seconds of waiting after which a process asks the others to let it go first

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """A thread lock and, given `open_file`, an OS lock on that file, which the kernel releases if its holder dies.

    The OS lock belongs to an open file and not to a process, so each process opens the file for itself.

    A thread that holds the lock can take it again: a signal handler, a finaliser or a user's selector may call the
    table in the middle of another call. `depth` counts the holder's calls that are under way.
    """

    def __init__(self, open_file: Callable[[], int] | None, header: Header = None, name: str = "table") -> None:
        """`header` is where holders and waiters in different processes see each other's progress, if anywhere."""
        self._open_file, self._name = open_file, name
        self._header = [0] * SLOT.shape[0] if header is None else header
        self._close: Callable[[], object] = lambda: None
        self._after_fork()
        _locks.add(self)
        watch_forks(self)

    def _after_fork(self) -> None:
        # A child that kept its parent's open file would share its lock, and keep it held after the parent's death.
        self._close()
        self._descriptor, self._has_file, self._pid, self.depth = -1, False, os.getpid(), 0
        self._threads: Any = threading.RLock()
        # Waiting threads pass the turnstile one by one, so a thread that has just let go cannot push in again.
        self._turnstile: Any = threading.RLock()
        self._waiting_threads: list[None] = []

    def hold(self, timeout: float | None, work: Callable[..., Result], *args: Any) -> Result:
        """`work(*args)`, with the lock held. Written so that no KeyboardInterrupt can leave it held."""
        threads = self._threads
        try:
            if self._waiting_threads or not threads.acquire(False):
                self._wait_for_threads(timeout)
            if self._open_file is not None and self._descriptor < 0:
                self._open(self._open_file)
            depth = self.depth
            try:
                self.depth = depth + 1
                if self._descriptor >= 0 and not self._has_file:
                    self._lock_file(timeout)
                return work(*args)
            finally:
                if self._descriptor >= 0 and not depth:
                    self._has_file, self.depth = False, 0
                    self._unlock_file()
                else:
                    self.depth = depth
        finally:
            try:  # noqa: SIM105 (Ctrl-C could strike in any call before the release)
                threads.release()
            except RuntimeError:  # the wait failed
                pass

    def is_held_here(self) -> bool:
        """Whether the calling thread holds the lock."""
        return bool(self._threads._is_owned())

    def close(self, release: Callable[[], None] = lambda: None) -> None:
        """Close the file, and `release` what the lock guards. If a call is under way, garbage collection will."""
        if not self.is_held_here() and self._threads.acquire(timeout=_LEAST_WAIT):
            try:
                self._close()
                self._header, self._open_file, self._descriptor = list(self._header), None, -1
                release()
            finally:
                self._threads.release()

    def _wait_for_threads(self, timeout: float | None) -> None:
        if self.is_held_here():
            self._threads.acquire()
            return
        self._waiting_threads.append(None)
        try:
            for lock in (self._turnstile, self._threads):
                self._wait(partial(_acquire_soon, lock), timeout, lambda: "another thread")
        finally:
            try:  # noqa: SIM105
                self._turnstile.release()
            except RuntimeError:
                pass
            self._waiting_threads.pop()

    def _open(self, open_file: Callable[[], int]) -> None:
        descriptor = open_file()
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        self._descriptor, self._unlock_file = descriptor, unlocker(descriptor)

    def _lock_file(self, timeout: float | None) -> None:
        header = self._header
        if header[STARVING] and self.depth == 1:
            self._let_starving_process_go_first()
        if not try_lock(self._descriptor):
            self._wait(self._try_file_again, timeout, lambda: f"process {self._holder()}")
            header[STARVING] = 0
        self._has_file = True
        header[HOLDER] = self._pid
        header[HEARTBEAT] += 1

    def _try_file_again(self, waited: float) -> bool:
        if waited > _STARVING_AFTER:
            self._header[STARVING] = 1
        return try_lock(self._descriptor)

    def _let_starving_process_go_first(self) -> None:
        """The OS lock has no queue, so a process that takes it without a pause would keep the others out."""
        began = time.monotonic()
        while self._header[STARVING] and (waited := time.monotonic() - began) < 2 * _LONGEST_PAUSE:
            back_off(waited)
        self._header[STARVING] = 0  # that process may have died; if not, it asks again

    def _wait(self, attempt: Callable[[float], bool], timeout: float | None, holder: Callable[[], str]) -> None:
        """Repeat `attempt(seconds waited)` until it succeeds."""
        now = began = since = time.monotonic()
        beat, limit = self._header[HEARTBEAT], STALL_SECONDS if timeout is None else max(timeout, _LEAST_WAIT)
        while not attempt(now - began):
            now = time.monotonic()
            if timeout is None and beat != self._header[HEARTBEAT]:
                beat, since = self._header[HEARTBEAT], now
            if now - since > limit:
                raise WaitTimeout(
                    f"Waited {limit:g} s for the {self._name}'s lock, which {holder()} holds. "
                    "If that is stopped or stuck, continue it or end it; if it is busy, give a longer timeout."
                )
            back_off(now - began)

    def _holder(self) -> int:
        """Linux's list of locks also knows a holder that was stopped before it could write its id."""
        with contextlib.suppress(OSError, ValueError):
            locks, status = Path("/proc/locks").read_text(), os.fstat(self._descriptor)
            if hasattr(os, "major"):
                file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
                for words in map(str.split, locks.splitlines()):
                    if words[1:2] == ["FLOCK"] and words[5:6] == [file]:
                        return int(words[4])
        return int(self._header[HOLDER])


def holds_any_lock() -> bool:
    """Whether the calling thread is in the middle of a call of some table."""
    return any(lock.is_held_here() for lock in list(_locks))


def back_off(waited: float) -> None:
    """Yield the core, or sleep for a time that grows with the seconds already `waited`."""
    if waited < 2e-4 and hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(min(waited / 8, _LONGEST_PAUSE))


def _acquire_soon(lock: Any, _waited: float) -> bool:
    return bool(lock.acquire(timeout=_LEAST_WAIT / 5))
