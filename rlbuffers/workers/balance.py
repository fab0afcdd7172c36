"""Moving a worker to the core on which the caller only waits for it.

Where the workers meet the caller at every step, all of them wait by yielding, so all look busy to the scheduler. With
no core to spare, it is then as content with two workers on one core and the caller alone on another as with a worker on
each. On two cores that is so for about a third of the time, in which a step of 64 CartPoles takes 1.5 times as long.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Collection

from rlbuffers.core.machine import allowed_cpus

_INTERVAL = 5e-3  # seconds between looks, for each worker: reading a process's core takes some microseconds
_CORE_FIELD = 36  # of a /proc stat file, counted from the first after the program's name


class Balancer:
    """Call this when about to wait for the workers. It pins nothing, and does nothing where a core is spare."""

    def __init__(self, pids: Callable[[], Collection[int]], workers: int) -> None:
        needed = hasattr(os, "sched_setaffinity") and 1 < len(allowed_cpus()) <= workers
        self._pids, self._interval = pids, _INTERVAL * workers
        self._due = 0.0 if needed else float("inf")

    def __call__(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + self._interval
        with contextlib.suppress(OSError):  # a worker that has died is reported by the wait
            here, cores = core_of("thread-self"), {pid: core_of(pid) for pid in self._pids()}
            crowds = Counter(cores.values())
            for pid, core in cores.items():
                if crowds[core] > crowds[here] + 1 and _move(pid, here):
                    return


def core_of(process: int | str) -> int:
    with open(f"/proc/{process}/stat", "rb", buffering=0) as file:
        return int(file.read(4096).rpartition(b")")[2].split()[_CORE_FIELD])


def _move(pid: int, core: int) -> bool:
    """Put a process on `core`, if it may run there, and leave it as free to move as it was."""
    if core not in (allowed := os.sched_getaffinity(pid)):
        return False
    try:
        os.sched_setaffinity(pid, {core})
    finally:
        os.sched_setaffinity(pid, allowed)
    return True
