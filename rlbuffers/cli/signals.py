"""Defers SIGTERM and Ctrl-C until a checkpoint is written, for at most a grace period."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn, Self, TypeAlias, TypeVar

_Env = TypeVar("_Env")
_Handler: TypeAlias = Callable[[int, FrameType | None], object]

_DUPLICATE_SIGINT_SECONDS = 1.0  # a second SIGINT this soon is the same Ctrl-C, forwarded by a launcher


class GraceExpired(KeyboardInterrupt):
    """Raised in an `interruptible` block when the grace period has run out."""


class StopSignals:
    """A context in which SIGTERM and SIGINT unwind the stack at once, except within `deferred`.

    `signal` is the first signal that arrived, or None.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._signalled_at = 0.0
        self._grace: float | None = None
        self._interruptible = False
        self._timer: threading.Timer | None = None
        self._previous_handlers: dict[int, _Handler | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._handle)
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as in a shell's background job
                self._previous_handlers[signal.SIGINT] = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if kind is SystemExit and self.signal == signal.SIGTERM:
            print("rlbuffers: terminated.", file=sys.stderr)

    @property
    def grace_expired(self) -> bool:
        return self.signal is not None and time.monotonic() - self._signalled_at >= (self._grace or 0)

    @contextlib.contextmanager
    def deferred(self, grace: float) -> Iterator[None]:
        """A signal only sets `signal`, and takes effect when the block ends. A second Ctrl-C does not wait."""
        self._grace = grace
        try:
            yield
        finally:
            self._grace = None
        if self.signal is not None:
            self._exit_now()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks work that may hang, and that a checkpoint can do without. `GraceExpired` may end the block."""
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._signalled_at = number, time.monotonic()
            if self._grace is None:
                self._exit_now()
            self._timer = threading.Timer(self._grace + 0.01, _resend_signal)
            self._timer.start()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _DUPLICATE_SIGINT_SECONDS:
            raise KeyboardInterrupt
        elif self._interruptible and self.grace_expired:
            self._interruptible = False
            raise GraceExpired

    def _exit_now(self) -> NoReturn:
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)


def _resend_signal() -> None:
    """Run the handler again. Only a real signal ends a sleep or a wait."""
    if sys.platform == "win32":
        _thread.interrupt_main(signal.SIGTERM)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def make_env_ignoring_sigterm(make_env: Callable[[], _Env], trainer_pid: int) -> _Env:
    """Call `make_env`, and if this process is a worker, make it ignore SIGTERM from now on.

    Schedulers send SIGTERM to every process of a job at once, and the checkpoint needs the workers' environments.
    """
    if os.getpid() != trainer_pid and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _worker_sigterm_handler(os.getpid()))
    return make_env()


def _worker_sigterm_handler(worker_pid: int) -> _Handler:
    def handle(number: int, _: FrameType | None) -> None:
        if os.getpid() != worker_pid:  # a process that an environment forked must still obey its terminate()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    return handle
