"""Playing a scenario round by round, each under a time limit and followed by a search for leaks."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import signal
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import rlbuffers as rb

_ROUND_SECONDS = 90
_MOST_FINDINGS = 10  # a scenario that is this broken may never get to inject its faults


class Finding(BaseException):
    """Not an `Exception`, so that the library cannot swallow one."""


class Hang(Finding):
    pass


class Wrong(Finding):
    pass


class Leak(Finding):
    pass


@dataclass
class Tally:
    faults: Counter[str] = field(default_factory=Counter)  # those that really struck
    findings: Counter[str] = field(default_factory=Counter)
    rows: int = 0


@dataclass
class Round:
    rng: np.random.Generator
    folder: Path
    tally: Tally
    setting: str = ""  # what was being tried, for a finding's report

    def pick(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]


Scenario = Callable[[Round], None]


def expect(truth: Any, otherwise: str) -> None:
    if not np.all(truth):
        raise Wrong(otherwise)


def play(name: str, scenario: Scenario, seed: int, faults: int, only: int | None = None) -> Tally:
    resource_tracker.ensure_running()  # multiprocessing's own, which stays until the end
    rb.CpuSampler(
        "CartPole-v1", None, rb.BatchSpec(1, 1)
    ).close()  # and so does the helper that this starts workers from
    tally = Tally()
    for number in itertools.count() if only is None else [only]:
        with tempfile.TemporaryDirectory(prefix="rlbuffers-chaos-") as folder:
            current = Round(np.random.default_rng([seed, number, *name.encode()]), Path(folder), tally)
            try:
                with _no_leaks(), _time_limit():
                    scenario(current)
            except (Finding, Exception) as error:
                tally.findings[type(error).__name__ if isinstance(error, Finding) else "Wrong"] += 1
                print(f"--seed {seed} --scenarios {name} --round {number}: {current.setting}", flush=True)
                print(traceback.format_exc(), flush=True)
        if tally.faults.total() >= faults or tally.findings.total() >= _MOST_FINDINGS:
            break
    return tally


def shared_memory() -> set[str]:
    """The library's arenas that this process has mapped."""
    paths = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return {path for path in paths if path.startswith(("/memfd:rlbuffers", "/dev/shm/rlbuffers"))}


def _holdings() -> dict[str, set[Any]]:
    gc.collect()
    descriptors = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own
            descriptors.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return {
        "processes": set(psutil.Process().children(recursive=True)),
        "threads": set(threading.enumerate()),
        "descriptors": descriptors,
        "shared memory": shared_memory(),
    }


@contextlib.contextmanager
def _no_leaks() -> Iterator[None]:
    before = _holdings()
    try:
        yield
    finally:
        left = {kind: extra for kind, now in _holdings().items() if (extra := now - before[kind])}
        for process in left.get("processes", ()):
            with contextlib.suppress(psutil.Error):
                process.kill()
    if left:
        raise Leak(f"left behind: {left}")


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    def expire(*_: object) -> None:
        raise Hang(f"the round had not ended after {_ROUND_SECONDS} s")

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, _ROUND_SECONDS, 10)  # again, in case cleaning up hangs too
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
