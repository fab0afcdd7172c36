"""Holding Ctrl-C back for a moment."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Run the handler of a SIGINT only when the block is left.

    Python discards an exception that is raised in a fork's hooks or in a `__del__`, and starting a process runs both.
    Blocking the signal would not do, since any other thread could take it.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
