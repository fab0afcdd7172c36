"""`GpuSampler(min_batch=)`: serving whichever workers are ready, each at a step of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rlbuffers import native
from rlbuffers.sampling import loop
from rlbuffers.sampling.policy.partial import PartialAct
from rlbuffers.sampling.spec import EnvSlice


class ReadySlices:
    """The stop rule and the phases of the caller's loop, in which one pass serves one batch."""

    def __init__(
        self, signals: loop.Signals, slices: Sequence[EnvSlice], T: int, min_batch: int, look_around: Callable[[], None]
    ) -> None:
        self._signals, self._T, self._min_batch = signals, T, min_batch
        self._await_any = signals.waiter(signals.any_ready, look_around)
        self._ready = [signals.ready(each.group, each.worker) for each in slices]
        self._release = [signals.served_poster(each.group, each.worker) for each in slices]
        self._columns = [np.arange(each.columns.start, each.columns.stop) for each in slices]
        self._next_step: dict[int, int] = {}  # of each slice that has steps left
        self._batch: list[int] = []  # the slices that are being served

    def batches(self) -> Iterator[int]:
        """For each batch, the earliest step that is still to be served."""
        self._next_step = dict.fromkeys(range(len(self._ready)), 0)
        while self._next_step:
            yield min(self._next_step.values())

    def phases(self, act: PartialAct, playing: np.ndarray | None) -> loop.Phases:
        """With `playing` [B], only the columns that it marks get an action."""

        def serve(_: int) -> None:
            columns = np.concatenate([self._columns[i] for i in self._batch])
            steps = np.repeat([self._next_step[i] for i in self._batch], [len(self._columns[i]) for i in self._batch])
            if playing is not None:
                steps, columns = steps[playing[columns]], columns[playing[columns]]
            if len(columns):
                act(steps, columns)

        return [(loop.WAITING, self._await_batch), (loop.POLICY, serve), (loop.WAITING, self._release_batch)]

    def _await_batch(self, _: int) -> None:
        while True:
            native.post(self._signals.any_ready, 0)  # before looking, so that no slice that comes later is missed
            self._batch = [i for i, t in self._next_step.items() if native.wait(self._ready[i], t + 1, 0.0, 0.0, 0.0)]
            waiting = sum(len(self._columns[i]) for i in self._batch)
            if waiting >= self._min_batch or len(self._batch) == len(self._next_step):
                return
            self._await_any(0)

    def _release_batch(self, _: int) -> None:
        for i in self._batch:
            self._release[i](self._next_step[i])
            self._next_step[i] += 1
            if self._next_step[i] == self._T:
                del self._next_step[i]
