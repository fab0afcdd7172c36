"""The processes that environments start, which must not outlive their worker.

A worker leads a process group, which its descendants inherit. Those that leave it are known only by their ancestry,
so they must be noted while the worker lives.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

_GRACE = 0.25  # seconds between SIGTERM and SIGKILL


def find(pids: Iterable[int]) -> dict[int, list[Any]]:
    """The `psutil.Process`es below each of these processes, which are this one or descend from it."""
    import psutil

    children = defaultdict(list)
    for process in psutil.Process().children(recursive=True):  # one pass over the system's processes
        with contextlib.suppress(psutil.Error):
            children[process.ppid()].append(process)
    found = {pid: children.pop(pid, []) for pid in pids}
    for family in found.values():
        for process in family:
            family += children.pop(process.pid, [])
    return found


def end(groups: Collection[int], strays: Collection[Any]) -> None:
    """Ask some process groups and single processes to end, and then make them."""
    if _signal(groups, strays, signal.SIGTERM):
        deadline = time.monotonic() + _GRACE
        while time.monotonic() < deadline and _signal(groups, strays, 0):
            time.sleep(0.005)
        _signal(groups, strays, getattr(signal, "SIGKILL", signal.SIGTERM))


def _signal(groups: Collection[int], strays: Collection[Any], number: int) -> bool:
    """Whether any was there. psutil sees to it that a process id that has been reused is left alone."""
    import psutil

    found = False
    for group in groups if hasattr(os, "killpg") else ():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            found = True
    for process in strays:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if number:
                    process.send_signal(number)
                found = True
    return found
