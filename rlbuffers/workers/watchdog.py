"""The caller's thread that enforces `timeout`. It kills a stuck worker, and the rest follows as for any death."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rlbuffers.workers.process import WorkerProcess
from rlbuffers.workers.status import Activity, Status

# Starting Python, loading a policy or copying an environment may take far longer than a step.
_OTHER_SECONDS, _OTHER_TIMEOUTS = 60.0, 10


@dataclass
class _Stall:
    number: int
    seconds: float = 0.0
    stopped_seconds: float = 0.0


class Watchdog(threading.Thread):
    def __init__(self, timeout: float, awaited: Callable[[], Iterable[WorkerProcess]]) -> None:
        super().__init__(name="rlbuffers-watchdog", daemon=True)
        self._timeout, self._awaited = timeout, awaited
        self._interval = min(max(timeout / 8, 0.005), 0.1)
        self._ended = threading.Event()
        self.start()

    def run(self) -> None:
        stalls: dict[WorkerProcess, _Stall] = {}
        before = time.monotonic()
        while not self._ended.wait(self._interval):
            # A long gap means that the whole job was suspended, which is no worker's fault.
            now = time.monotonic()
            passed, before = min(now - before, 0.25), now
            stalls = {worker: self._look(worker, stalls.get(worker), passed) for worker in self._awaited()}

    def _look(self, worker: WorkerProcess, stall: _Stall | None, passed: float) -> _Stall:
        number = worker.status_number
        if stall is None or stall.number != number:
            return _Stall(number)
        stall.seconds += passed
        stall.stopped_seconds = stall.stopped_seconds + passed if worker.is_stopped() else 0.0
        status, timeout = Status.of(number), self._timeout
        limit = timeout if status.activity >= Activity.CONSTRUCTOR else max(_OTHER_SECONDS, _OTHER_TIMEOUTS * timeout)
        if stall.stopped_seconds >= timeout or (stall.seconds >= limit and status.activity != Activity.WAITING):
            how = "it was stopped, by SIGSTOP or a debugger," if stall.stopped_seconds else "it was stuck"
            worker.kill_as_stuck(f"timed out: {how} {status} for {stall.seconds:.3g} s, and timeout is {timeout:g} s")
        return stall

    def close(self) -> None:
        self._ended.set()
        if self is not threading.current_thread():  # the garbage collector may close a sampler from any thread
            self.join()
