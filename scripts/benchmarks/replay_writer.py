"""A shared buffer in use by several processes: writers add as fast as they can while this one draws and updates."""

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
    adds: float  # a second, by all the writers
    least_share: float  # of the adds, that any writer had


@contextlib.contextmanager
def with_writers(buffer: Any, count: int) -> Iterator[Callable[[float], Speeds]]:
    """Gives a function that runs a turn of some seconds. The writers sleep between turns."""
    context = multiprocessing.get_context("fork")  # the writers inherit `buffer`, whatever its library
    adding, pipes, writers, values = context.RawValue("b"), [], [], priorities(BATCH)
    for number in range(count):
        pipe, theirs = context.Pipe()
        pipes.append(pipe)
        writers.append(context.Process(target=_write, args=(buffer, (count, number), theirs, adding)))
        writers[-1].start()
        theirs.close()  # so that the writer's death raises here

    def turn(seconds: float) -> Speeds:
        adding.value = True
        for pipe in pipes:
            pipe.send(True)
        for pipe in pipes:
            pipe.recv()  # the writer is awake
        draws, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < seconds:
            buffer.update(buffer.draw(), values)
            draws += 1
        adding.value = False
        adds = [pipe.recv() for pipe in pipes]
        return Speeds(draws / spent, sum(adds), min(adds) / sum(adds))

    try:
        yield turn
    finally:
        for writer in writers:
            writer.kill()
            writer.join()


def _write(buffer: Any, source: Any, pipe: Any, adding: Any) -> None:
    buffer.write_as(source)
    steps = itertools.cycle([buffer.prepared(step) for step in vector_steps(EPISODE)])  # whole episodes can repeat
    values = priorities(STREAMS)
    while pipe.recv():
        pipe.send(None)
        adds, start = 0, time.perf_counter()
        while adding.value or not adds:
            buffer.add(next(steps), values)
            adds += 1
        pipe.send(adds / (time.perf_counter() - start))
