"""The thread that fills a stream's next rollout."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from rlbuffers.sampling.loop import Stopped
from rlbuffers.sampling.state import Filled


class Job(threading.Thread):
    """A rollout in the background."""

    def __init__(self, fill: Callable[[], Filled]) -> None:
        super().__init__(name="rlbuffers-stream", daemon=True)
        self._fill: Any = fill
        self._outcome: Any = None
        self.start()

    def run(self) -> None:
        try:
            self._outcome = self._fill()
        except BaseException as error:
            self._outcome = error
        self._fill = None

    def abandon(self, seconds: float) -> None:
        if self is not threading.current_thread():  # the garbage collector may close a sampler from any thread
            self.join(seconds)
        self._outcome = Stopped()  # a traceback would keep the rollout's memory, in a cycle through this job

    def result(self) -> Filled:
        self.join()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome
