"""One worker, as the caller sees it: starting it, telling how it died, and ending it."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Collection, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from rlbuffers.core.errors import WorkerError
from rlbuffers.sampling.pickling import Parcel
from rlbuffers.sampling.workers import offspring, worker
from rlbuffers.sampling.workers.lifetime import STACK_SIGNAL
from rlbuffers.sampling.workers.pulse import Activity, Reading

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_DYING = 5.0  # seconds for SIGKILL to take: a process in a driver or on a lost file server may never go
_starting = threading.Lock()


class WorkerProcess:
    def __init__(
        self, setup: worker.Setup, parcel: Parcel, cell: np.ndarray, start_method: str, others: Sequence[WorkerProcess]
    ) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.index, self._cell, self._parcel = setup.number, cell, parcel
        self.strays: set[Any] = set()  # its descendants, as last seen
        self.verdict = self._stack = ""
        self._lock = threading.RLock()  # against the watchdog
        self._ended = False
        cell[0] = Activity.STARTING
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as theirs:
            self.connection, their_connection = context.Pipe()
            on_failure.enter_context(self.connection)
            theirs.enter_context(their_connection)
            self._report, their_report = context.Pipe(duplex=False)
            on_failure.enter_context(self._report)
            theirs.enter_context(their_report)
            forked = start_method == "fork"
            inherited = [end for other in (*others, self) for end in (other.connection, other._report) if forked]
            arguments = (setup, their_connection, their_report, inherited, parcel, cell)
            # Not a daemon, so that environments may start processes of their own.
            self._process = context.Process(target=worker.main, args=arguments, name=f"rlbuffers-{self.index}")
            with _without_collections() if forked else _plain_start():
                self._process.start()
            on_failure.pop_all()
        self.pid: int = self._process.pid

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # waiting for the reply finds out how it died
            if self._parcel.data is not None:
                contents, self._parcel.data = self._parcel.data, None
                self.connection.send_bytes(contents)
            self.connection.send_bytes(message)

    @property
    def pulse(self) -> int:
        return int(self._cell[0])

    def is_alive(self) -> bool:
        return not (self._ended or self.verdict) and self._process.is_alive()

    def is_stopped(self) -> bool:
        import psutil

        with contextlib.suppress(psutil.Error, OSError):
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def condemn(self, verdict: str) -> None:
        """Kill it for being stuck, after it has written its stack if it can."""
        with self._lock:
            if self._ended or self.verdict:
                return
            self.verdict = verdict
            with contextlib.suppress(OSError):
                note_strays([self])
                if STACK_SIGNAL is not None:
                    os.kill(self.pid, STACK_SIGNAL)
                    os.kill(self.pid, signal.SIGCONT)
                    self._read_stack(0.5)
            self._process.kill()

    def death(self, columns: list[int]) -> WorkerError:
        with self._lock:
            self._join(0.5)
            self._read_stack(0)
            code, reading = self._process.exitcode, Reading.of(self.pulse)
        if code is not None and code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            cause = f"was killed by {name}"
        else:
            cause = "closed its pipe" if code is None else f"exited with status {code}"
        if reading.activity >= Activity.CONSTRUCTOR or reading.activity == Activity.STARTING:
            cause += f" {reading}"
        if code == -9:
            cause += ", perhaps for lack of memory"
        text = f"Worker {self.index} (pid {self.pid}, envs {columns}) {self.verdict or cause}."
        threads = [part for part in self._stack.strip().split("\n\n") if part and "in _await_parent" not in part]
        return WorkerError("\n\n".join([text, *threads]))

    def _read_stack(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while STACK_SIGNAL is not None and wait([self._report], max(deadline - time.monotonic(), 0)):
            if not (data := os.read(self._report.fileno(), 1 << 16)):
                return
            self._stack += data.decode(errors="replace")

    def _join(self, seconds: float) -> bool:
        """In short waits, since an environment's child may hold open the pipe that `join` waits on."""
        deadline = time.monotonic() + seconds
        while self._process.is_alive():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if wait([self._process.sentinel], min(left, 0.01)):
                time.sleep(0.0005)  # it is on its way out, or has closed every descriptor and lives on
        return True

    def _ask_to_exit(self) -> None:
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                os.set_blocking(self.connection.fileno(), False)  # a stuck worker's pipe may be full
            self.connection.send_bytes(worker.EXIT)
        self.connection.close()

    def _finish(self) -> None:
        with self._lock:
            self._ended = True
            self._process.kill()
            if self._join(_DYING):
                self._process.close()
            self.connection.close()
            self._report.close()


def note_strays(workers: Collection[WorkerProcess]) -> None:
    found = offspring.descendants(each.pid for each in workers)
    for each in workers:
        each.strays = {*found[each.pid], *(stray for stray in each.strays if stray.is_running())}


def end(workers: Collection[WorkerProcess], to_stop: float, to_close: float) -> None:
    """End workers and all that they started. Each has `to_stop` seconds to leave its command, and `to_close` seconds
    from now to close its environments."""
    import psutil

    workers = [each for each in workers if not each._ended]
    try:
        with contextlib.suppress(OSError):  # for lack of descriptors, say
            note_strays(workers)
        start = time.monotonic()
        for each in workers:
            each._ask_to_exit()
        for each in workers:
            each._join(start + to_stop - time.monotonic())
        for each in workers:
            if Reading.of(each.pulse).activity in (Activity.WAITING, Activity.CLOSING) and not each.is_stopped():
                each._join(start + to_close - time.monotonic())
    finally:  # on a second Ctrl-C too
        for each in workers:
            each._process.kill()
        for each in workers:
            each._finish()
        # An id is not reused while its group has members, so a process that has it now is a stranger.
        groups = [each.pid for each in workers if not psutil.pid_exists(each.pid)]
        offspring.end(groups, [stray for each in workers for stray in each.strays])


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """So that a forked worker collects nothing before `lifetime.disown_garbage`."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


@contextlib.contextmanager
def _plain_start() -> Iterator[None]:
    """Start a process with one thread for linear algebra, and without running the main script in it.

    What a worker needs from the script travels by value. So the script needs no `__main__` guard, and a worker
    does not import torch just because the script does.
    """
    with _starting:
        main, stand_in = sys.modules["__main__"], types.ModuleType("__main__")
        stand_in.__dict__.update({key: value for key, value in vars(main).items() if key != "__file__"})
        stand_in.__spec__ = None
        limits = dict.fromkeys((name for name in _THREAD_LIMITS if name not in os.environ), "1")
        sys.modules["__main__"] = stand_in
        os.environ.update(limits)
        try:
            yield
        finally:
            sys.modules["__main__"] = main
            for name in limits:
                del os.environ[name]
