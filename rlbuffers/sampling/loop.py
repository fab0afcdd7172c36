"""The one rollout loop, its stop rules, and the flags by which its halves meet when they are in different processes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate
from rlbuffers.envs.source import EnvSource
from rlbuffers.sampling.spec import EnvSlice
from rlbuffers.schema import Array
from rlbuffers.workers.channel import Patience
from rlbuffers.workers.messages import Stopped
from rlbuffers.workers.pool import LOOK_AROUND

Phase = Callable[[int], None]  # a part of one step, given the step's number


POLICY, ENVIRONMENTS, WAITING = range(3)  # what a phase's seconds count as
Phases = list[tuple[int, Phase]]  # those of one step in order, each after what it counts as


def run(steps: Iterable[int], phases: Phases, signals: Signals) -> list[float]:
    """At each of `steps`, for each group: act, then step the environments.

    `steps` is the stop rule: `range(T)`, or `until_episodes_end`. The result has the seconds of each kind of phase.
    """
    stopped, clock = signals.stop.data, time.perf_counter
    seconds, before = [0.0, 0.0, 0.0], clock()
    for t in steps:
        if stopped[0, 0]:
            raise Stopped
        try:
            for kind, phase in phases:
                phase(t)
                now = clock()
                seconds[kind] += now - before
                before = now
        except Exception as error:
            error.__dict__["rollout_step"] = t  # so that the earliest of several workers' errors is reported
            raise
    return seconds


def until_episodes_end(T: int, sources: Sequence[EnvSource]) -> Iterator[int]:
    """Steps until every source has played its episodes, or until a storage of `T` steps is full."""
    for t in range(T):
        if all(source.finished for source in sources):
            return
        yield t


class Signals:
    """Counters in a cache line each: a stop flag, the steps served to each group, and those ready in each slice."""

    def __init__(self, slices: Sequence[EnvSlice], shared: bool, spare_core: bool) -> None:
        self._slices, self._patience = list(slices), Patience.given(spare_core)
        flags = allocate(Array(native.FLAG_WIDTH, "int32"), 2 + slices[-1].group + len(slices), shared=shared)
        self.stop, self._ready, self._served = np.split(flags, [1, 1 + len(slices)])

    def served(self, group: int) -> np.ndarray:
        return self._served[group : group + 1]

    def ready(self, group: int, worker: int | None = None) -> np.ndarray:
        """The flags of a group's slices, or of one worker's slice in it."""
        rows = [i for i, each in enumerate(self._slices) if each.group == group and worker in (None, each.worker)]
        return self._ready[rows[0] : rows[-1] + 1]

    def rewind(self) -> None:
        """Only between rollouts, when nobody waits."""
        self._ready[:] = self._served[:] = 0  # the counts of sleepers too, which a killed worker leaves raised

    def halt(self) -> None:
        native.post(self.stop, 1)

    def waiter(self, flags: np.ndarray, look_around: Callable[[], None]) -> Phase:
        """A phase that returns once `flags` have passed the step. `look_around` may raise to end a long wait."""
        wait, (spin, give_way), stop = native.wait, self._patience, self.stop

        def phase(t: int) -> None:
            if wait(flags, t + 1, spin, give_way, LOOK_AROUND):
                return
            while not wait(flags, t + 1, 0.0, 0.0, 0.0 if stop[0, 0] else LOOK_AROUND):
                if stop[0, 0]:
                    raise Stopped
                look_around()

        return phase

    @staticmethod
    def poster(flags: np.ndarray, ahead: int = 0) -> Phase:
        """A phase that lets the waiters for step `t + ahead` go."""
        post = native.post
        return lambda t: post(flags, t + 1 + ahead)
