"""The one rollout loop, and the flags by which its two halves meet when they are in different processes."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate
from rlbuffers.sampling.spec import Lane
from rlbuffers.schema import Array

Phase = Callable[[int], None]

# Seconds of spinning, then of yielding the core, before a waiter sleeps.
_WITH_SPARE_CORES = (100e-6, 2e-3)
_WITHOUT_SPARE_CORES = (0.0, 2e-3)
_LOOK_AROUND = 0.05  # seconds between a sleeper's checks on the other side


class Stopped(Exception):
    """The sampler is closing, so the rollout was abandoned."""


def run(T: int, phases: Sequence[Phase], signals: Signals) -> list[float]:
    """For each step, for each group: act, then step the environments. `phases` holds those in order.

    The result has the seconds spent in each phase.
    """
    stopped, clock = signals.stop[0].data, time.perf_counter
    numbered, spent, before = list(enumerate(phases)), [0.0] * len(phases), clock()
    for t in range(T):
        if stopped[0]:
            raise Stopped
        try:
            for place, phase in numbered:
                phase(t)
                now = clock()
                spent[place] += now - before
                before = now
        except Exception as error:
            error.__dict__["rollout_step"] = t  # so that the earliest of several workers' errors is reported
            raise
    return spent


class Signals:
    """Counters in a cache line each: a stop flag, the steps served to each group, and those ready in each lane."""

    def __init__(self, lanes: Sequence[Lane], shared: bool, spare_cores: bool) -> None:
        self._lanes = list(lanes)
        self._patience = _WITH_SPARE_CORES if spare_cores else _WITHOUT_SPARE_CORES
        flags = allocate(Array(native.FLAG_WIDTH, "int32"), 2 + lanes[-1].group + len(lanes), shared=shared)
        self.stop, self._ready, self._served = np.split(flags, [1, 1 + len(lanes)])

    def served(self, group: int) -> np.ndarray:
        return self._served[group : group + 1]

    def ready(self, group: int, worker: int | None = None) -> np.ndarray:
        """The flags of a group's lanes, or of one worker's lane in it."""
        rows = [i for i, lane in enumerate(self._lanes) if lane.group == group and worker in (None, lane.worker)]
        return self._ready[rows[0] : rows[-1] + 1]

    def rewind(self) -> None:
        """Only between rollouts, when nobody waits."""
        self._ready[:] = self._served[:] = 0  # the counts of sleepers too, which a killed worker leaves raised

    def halt(self) -> None:
        native.post(self.stop, 1)

    def waiter(self, flags: np.ndarray, look_around: Callable[[], None] = lambda: None) -> Phase:
        """A phase that returns once `flags` have passed the step. `look_around` may raise to end a long wait."""
        wait, (spin, give_way), stop = native.wait, self._patience, self.stop

        def phase(t: int) -> None:
            if wait(flags, t + 1, spin, give_way, _LOOK_AROUND):
                return
            while not wait(flags, t + 1, 0.0, 0.0, 0.0 if stop[0, 0] else _LOOK_AROUND):
                if stop[0, 0]:
                    raise Stopped
                look_around()

        return phase

    @staticmethod
    def poster(flags: np.ndarray, ahead: int = 0) -> Phase:
        """A phase that lets the waiters for step `t + ahead` go."""
        post = native.post
        return lambda t: post(flags, t + 1 + ahead)
