"""Forked children that go wrong at a chosen line of the library's replay code."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import rlbuffers.replay
from faults.ledger import strike
from faults.rounds import Wrong

_FOLDER = os.path.dirname(rlbuffers.replay.__file__)


def at_line(work: Callable[[], object], line: int, hit: Callable[[], None], counts: Callable[[], bool]) -> int:
    """Do `work`, and call `hit` before the `line`th of its lines that `counts`. Returns how many there were."""
    seen = 0

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal seen
        if event == "line" and counts():
            seen += 1
            if seen == line:
                hit()
        return on_line

    def on_call(frame: FrameType, *_: Any) -> Any:
        # An exception raised between the lines of the lock's own `finally` is one that Python never raises.
        file = frame.f_code.co_filename
        return on_line if file.startswith(_FOLDER) and not file.endswith("lock.py") else None

    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(None)
    return seen


def hitter(fault: str, struck: Any) -> Callable[[], None]:
    """`struck` is an array in shared memory. In the library's own code, what can be raised anywhere is Ctrl-C."""

    def hit() -> None:
        struck[...] = 1
        if fault == "raise":
            raise KeyboardInterrupt
        strike(fault)

    return hit


@contextlib.contextmanager
def child(target: Callable[..., object], *arguments: Any) -> Iterator[Any]:
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
        process.close()


def wait_until(condition: Callable[[], Any], process: Any) -> None:
    """The round's time limit ends a wait that is in vain."""
    while not condition():
        if not process.is_alive() and not condition():
            raise Wrong(f"a child ended early, with the status {process.exitcode}")
        time.sleep(0.001)
