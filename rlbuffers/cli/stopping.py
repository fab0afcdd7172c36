"""Putting SIGTERM and Ctrl-C off until a checkpoint is written, but not for long."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

_REPEAT_SECONDS = 1.0  # seconds in which a second Ctrl-C is taken for the first, passed on by a launcher


class Overdue(KeyboardInterrupt):
    """Ends an `abandonable` block when the grace has run out."""


class Stop:
    """While it is entered, either signal unwinds the stack at once, except within `deferred`."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._since = 0.0
        self._grace: float | None = None
        self._abandonable = False
        self._timer: threading.Timer | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._earlier[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._handle)
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as in a shell's background job
                self._earlier[signal.SIGINT] = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        for number, handler in self._earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if kind is SystemExit and self.signal == signal.SIGTERM:
            print("rlbuffers: terminated.", file=sys.stderr)

    @property
    def overdue(self) -> bool:
        return self.signal is not None and time.monotonic() - self._since >= (self._grace or 0)

    @contextlib.contextmanager
    def deferred(self, grace: float) -> Iterator[None]:
        """A signal only sets `signal`, and takes effect when the block ends. A second Ctrl-C does not wait."""
        self._grace = grace
        try:
            yield
        finally:
            self._grace = None
        if self.signal is not None:
            self._leave()

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """For work that may hang, and that a checkpoint can do without."""
        self._abandonable = True
        try:
            yield
        finally:
            self._abandonable = False

    def _handle(self, number: int, _: Any) -> None:
        if self.signal is None:
            self.signal, self._since = number, time.monotonic()
            if self._grace is None:
                self._leave()
            self._timer = threading.Timer(self._grace + 0.01, _wake)
            self._timer.start()
        elif number == signal.SIGINT and time.monotonic() - self._since > _REPEAT_SECONDS:
            raise KeyboardInterrupt
        elif self._abandonable and self.overdue:
            self._abandonable = False
            raise Overdue

    def _leave(self) -> NoReturn:
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)


def _wake() -> None:
    """Run the handler again. Only a real signal ends a sleep or a wait."""
    if sys.platform == "win32":
        _thread.interrupt_main(signal.SIGTERM)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def outlasting_sigterm(make_env: Callable[[], Any], trainer: int) -> Any:
    """`make_env()`, in a worker that from now on leaves SIGTERM to the process `trainer`.

    Schedulers send it to every process of a job at once, and the checkpoint needs the workers' environments.
    """
    if os.getpid() != trainer and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _in_a_worker(os.getpid()))
    return make_env()


def _in_a_worker(worker: int) -> Callable[[int, Any], None]:
    def handle(number: int, _: Any) -> None:
        if os.getpid() != worker:  # a process that an environment forked must still obey its terminate()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    return handle
