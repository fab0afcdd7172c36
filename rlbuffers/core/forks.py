"""Objects that must not carry on unchanged in a forked child, such as locks and unseeded generators."""

from __future__ import annotations

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watchers: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def watch_forks(watcher: ForkAware) -> None:
    """Have every forked child call `watcher._after_fork()` as it starts, for as long as `watcher` lives."""
    _watchers.add(watcher)


def _notify_watchers() -> None:
    for watcher in list(_watchers):
        watcher._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify_watchers)
