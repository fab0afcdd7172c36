"""Each path at its usual size and at ten times that: the ratios of its time and its memory for a row or a step."""

from __future__ import annotations

import contextlib
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from benchmarks import scale_replay, scale_sampling
from benchmarks.results import Results
from benchmarks.timing import Side, Timing, progress, repeated

# Given 1 or 10, it yields a job and how many rows or steps that job handles.
Case = Callable[[int], Iterator[tuple[Callable[[], object], int]]]

ROWS: dict[str, dict[str, Case]] = scale_sampling.ROWS | scale_replay.ROWS
MOST_TIME, MOST_MEMORY = 2, 1.25  # the time allows for caches that the larger size no longer fits in
NOTE = (
    "Time is for each row or step that a job handles. Memory is the growth of the calling process's peak, over ten "
    "times the usual size's, so fixed costs bring it below 1."
)
_open: dict[str, Any] = {}  # the case that a child process holds


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results = Results(notes=[NOTE])
    for row in only or ROWS:
        progress(row)
        for label in ROWS[row]:
            with _in_a_child(row, label, 1) as usual, _in_a_child(row, label, 10) as tenfold:
                (one, count, memory), (ten, tenfold_count, tenfold_memory) = usual, tenfold
                rates = timing.race({"usual": one, "tenfold": ten})
            each = {"usual": 1e9 / rates["usual"] / count, "tenfold": 1e9 / rates["tenfold"] / tenfold_count}
            results.show("nanoseconds a row or step", label, each)
            results.compare(f"{label}: time", each["tenfold"], each["usual"], most=MOST_TIME)
            results.compare(f"{label}: memory", np.array([tenfold_memory]), 10 * memory, most=MOST_MEMORY)
    return results


@contextlib.contextmanager
def _in_a_child(row: str, label: str, times: int) -> Iterator[tuple[Side, int, int]]:
    """A case's side, its count and its memory. A new process cannot reuse what other cases have freed."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        measures = child.submit(_begin, row, label, times, folder).result()
        try:
            yield lambda count: child.submit(_repeat, count).result(), *measures
        finally:
            child.submit(_end).result()


def _begin(row: str, label: str, times: int, folder: str) -> tuple[int, int]:
    torch.set_num_threads(1)
    before, stack = _peak(), _open.setdefault("stack", contextlib.ExitStack())
    stack.enter_context(contextlib.chdir(folder))
    _open["job"], count = stack.enter_context(contextlib.contextmanager(ROWS[row][label])(times))
    _open["job"]()
    return count, max(_peak() - before, 1 << 20)


def _repeat(count: int) -> None:
    repeated(_open["job"])(count)


def _end() -> None:
    _open["stack"].close()


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
