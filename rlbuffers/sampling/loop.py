"""The one rollout loop, and the flags by which its halves meet when they are in different processes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate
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

    `steps` is the stop rule: `range(T)`, or `EpisodePlayer.steps`. The result has the seconds of each kind of phase.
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


class Signals:
    """Counters in a cache line each: a stop flag, the steps that are ready in each slice, and those that were served.

    The slices of a group share one count of steps served, unless they are `served_apart`. Then each also raises
    `any_ready` with its own flag.
    """

    def __init__(
        self, slices: Sequence[EnvSlice], shared: bool, spare_core: bool, served_apart: bool = False, spins: bool = True
    ) -> None:
        self._slices, self._served_apart = list(slices), served_apart
        self._patience = Patience.given(spare_core, spins)
        flags = allocate(Array(native.FLAG_WIDTH, "int32"), 2 + 2 * len(slices), shared=shared)
        self.stop, self.any_ready, self._ready, self._served = np.split(flags, [1, 2, 2 + len(slices)])

    def served(self, group: int, worker: int | None = None) -> np.ndarray:
        return self._served[self._rows(group, worker) if self._served_apart else slice(group, group + 1)]

    def ready(self, group: int, worker: int | None = None) -> np.ndarray:
        """The flags of a group's slices, or of one worker's slice in it."""
        return self._ready[self._rows(group, worker)]

    def _rows(self, group: int, worker: int | None) -> slice:
        rows = [i for i, each in enumerate(self._slices) if each.group == group and worker in (None, each.worker)]
        return slice(rows[0], rows[-1] + 1)

    def rewind(self) -> None:
        """Only between rollouts, when nobody waits."""
        # The counts of sleepers too, which a killed worker leaves raised.
        self._ready[:] = self._served[:] = self.any_ready[:] = 0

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

    def ready_poster(self, own: EnvSlice) -> Phase:
        """A phase that tells the caller that a slice has the inputs of step `t + 1`."""
        post, ready, any_ready = native.post, self.ready(own.group, own.worker), self.any_ready

        def post_both(t: int) -> None:
            post(ready, t + 2)
            post(any_ready, 1)

        return post_both if self._served_apart else lambda t: post(ready, t + 2)

    def served_poster(self, group: int, worker: int | None = None) -> Phase:
        """A phase that tells the workers that they have the actions of step `t`."""
        post, served = native.post, self.served(group, worker)
        return lambda t: post(served, t + 1)
