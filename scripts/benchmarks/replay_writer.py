"""A shared buffer in use by two processes: a writer adds as fast as it can while this one draws and updates."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.replay_data import EPISODE, STREAMS, priorities, vector_steps
from benchmarks.replay_sides import BATCH


class Speeds(NamedTuple):
    draws: float  # a second, each with its update of priorities
    adds: float  # a second


@contextlib.contextmanager
def with_a_writer(buffer: Any) -> Iterator[Callable[[float], Speeds]]:
    """Gives a function that runs a turn of some seconds. The writer sleeps between turns."""
    context = multiprocessing.get_context("fork")  # the writer inherits `buffer`, whatever its library
    adding, (pipe, theirs) = context.RawValue("b"), context.Pipe()
    writer = context.Process(target=_write, args=(buffer, theirs, adding))
    writer.start()
    theirs.close()  # so that the writer's death raises here
    values = priorities(BATCH)

    def turn(seconds: float) -> Speeds:
        adding.value = True
        pipe.send(True)
        pipe.recv()  # the writer is awake
        draws, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < seconds:
            buffer.update(buffer.draw(), values)
            draws += 1
        adding.value = False
        return Speeds(draws / spent, pipe.recv())

    try:
        yield turn
    finally:
        writer.kill()
        writer.join()


def _write(buffer: Any, pipe: Any, adding: Any) -> None:
    steps = itertools.cycle([buffer.prepared(step) for step in vector_steps(EPISODE)])  # whole episodes can repeat
    values = priorities(STREAMS)
    while pipe.recv():
        pipe.send(None)
        adds, start = 0, time.perf_counter()
        while adding.value or not adds:
            buffer.add(next(steps), values)
            adds += 1
        pipe.send(adds / (time.perf_counter() - start))
