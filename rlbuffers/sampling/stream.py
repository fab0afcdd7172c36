"""The thread that fills a stream's next rollout."""

from __future__ import annotations

import threading
from collections.abc import Callable

from rlbuffers.sampling.state import Filled
from rlbuffers.workers.messages import Stopped

_STOPPING = 2.0  # seconds for a rollout to notice that it should stop


class Background:
    """Runs one rollout at a time in a thread."""

    def __init__(self) -> None:
        self._job: _Job | None = None

    def start(self, fill: Callable[[], Filled]) -> Callable[[], Filled]:
        """The result waits for the rollout."""
        self._job = job = _Job(fill)
        job.start()
        return job.result

    @property
    def is_running(self) -> bool:
        return self._job is not None and self._job.is_alive()

    @property
    def is_this_thread(self) -> bool:
        return self._job is not None and self._job is threading.current_thread()

    def abandon(self) -> None:
        if self._job is not None:
            if not self.is_this_thread and self.is_running:  # the garbage collector may close a sampler from any thread
                self._job.join(_STOPPING)
            self._job.outcome = Stopped()  # a traceback would keep the rollout's memory, in a cycle through the job
            self._job = None


class _Job(threading.Thread):
    def __init__(self, fill: Callable[[], Filled]) -> None:
        super().__init__(name="rlbuffers-stream", daemon=True)
        self._fill = fill
        self.outcome: Filled | BaseException = Stopped()

    def run(self) -> None:
        try:
            self.outcome = self._fill()
        except BaseException as error:
            self.outcome = error
        del self._fill

    def result(self) -> Filled:
        self.join()
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        return self.outcome
