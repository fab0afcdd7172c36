"""What the commands show while they work."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from rlbuffers import native
from rlbuffers.buffers.rollout import Episode

_RECENT = 100  # episodes in the mean return
_PLAIN_LINES = 10


def say(text: str = "") -> None:
    """Print text as it is, at once, and without failing on a character that the terminal lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def kernels() -> str:
    return "C kernels on" if native.ENABLED else f"NumPy twins in use, which are slower: {native.REASON}"


def follow(training: Iterable[list[Episode]], updates: int, steps_each: int) -> None:
    """Run a learner to its end, under a progress bar on a terminal and with a few plain lines elsewhere."""
    statuses = _statuses(training, updates, steps_each)
    if not sys.stdout.isatty() or (console := Console()).is_dumb_terminal:
        for done, text in statuses:
            if done * _PLAIN_LINES // updates > (done - 1) * _PLAIN_LINES // updates:
                say(text)
        return
    columns = (
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        bar = progress.add_task("starting", total=updates)
        for done, text in statuses:
            progress.update(bar, completed=done, description=text)


def _statuses(training: Iterable[list[Episode]], updates: int, steps_each: int) -> Iterator[tuple[int, str]]:
    returns: deque[float] = deque(maxlen=_RECENT)
    start, total = time.perf_counter(), f"{updates * steps_each:,}"
    for done, episodes in enumerate(training, 1):
        returns.extend(episode.total_reward for episode in episodes)
        steps, mean = done * steps_each, f"{fmean(returns):.2f}" if returns else "-"
        rate = steps / (time.perf_counter() - start)
        yield done, f"{steps:>{len(total)},}/{total} steps  {rate:6,.0f} steps/s  mean return {mean}"
