"""What the commands show while they work."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from rlbuffers import native

_RECENT_EPISODES = 100  # episodes in the mean return
_PLAIN_LINES = 10


def echo(text: str = "") -> None:
    """Print text as it is, at once, and without failing on a character that the terminal lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def kernel_status() -> str:
    return "C kernels on" if native.ENABLED else f"NumPy twins in use, which are slower: {native.REASON}"


def warn(text: str) -> None:
    with contextlib.suppress(OSError):  # stderr may be a file on the very disk that is full
        print(f"rlbuffers: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def status_line(first_step: int, total: int) -> Iterator[Callable[[int, list[float]], None]]:
    """Yields `show(steps, returns)`, which moves a progress bar on a terminal, and prints a few lines elsewhere."""
    recent: deque[float] = deque(maxlen=_RECENT_EPISODES)
    start, printed_steps, width = time.perf_counter(), first_step, len(f"{total:,}")

    def status(steps: int, returns: list[float]) -> str:
        recent.extend(returns)
        rate, mean = (steps - first_step) / (time.perf_counter() - start), f"{fmean(recent):.2f}" if recent else "-"
        return f"{steps:>{width},}/{total:,} steps  {rate:6,.0f} steps/s  mean return {mean}"

    def show_plainly(steps: int, returns: list[float]) -> None:
        nonlocal printed_steps
        text = status(steps, returns)
        if steps * _PLAIN_LINES // total > printed_steps * _PLAIN_LINES // total:
            printed_steps = steps
            echo(text)

    if not sys.stdout.isatty() or (console := Console()).is_dumb_terminal:
        yield show_plainly
        return
    columns = (
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stderr=sys.stderr.isatty()) as progress:
        bar = progress.add_task("starting", total=total, completed=first_step)
        yield lambda steps, returns: progress.update(bar, completed=steps, description=status(steps, returns))
