"""Waiting on the pipes between the caller and its workers."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Collection
from multiprocessing.connection import wait
from typing import Any

_LINGER = 2e-3  # seconds


def readable(connections: Collection[Any], timeout: float) -> list[Any]:
    """`multiprocessing.connection.wait`, which costs several times as much: it builds a selector for each call."""
    if not hasattr(select, "poll"):
        return wait(list(connections), timeout)
    poller, by_number = select.poll(), {connection.fileno(): connection for connection in connections}
    for number in by_number:
        poller.register(number, select.POLLIN)
    return [by_number[number] for number, _ in poller.poll(1000 * timeout)]


def linger(connection: Any) -> None:
    """Wait a moment for the next message without sleeping, and give way to anything else that wants the core.

    A worker that sleeps is slow to wake, and may be woken on the core of another.
    """
    if hasattr(os, "sched_yield"):
        deadline = time.perf_counter() + _LINGER
        while not readable([connection], 0) and time.perf_counter() < deadline:
            os.sched_yield()
