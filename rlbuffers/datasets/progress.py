"""A progress bar on standard error, if that is a terminal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

Report = Callable[[str, int, int], None]  # what is being done, how much of it is done, and of how much


@contextlib.contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Report]:
    if not wanted or not getattr(sys.stderr, "isatty", bool)():
        yield lambda doing, done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=console.is_dumb_terminal
    ) as progress:
        bar = progress.add_task("Opening", total=None)

        def report(doing: str, done: int, total: int) -> None:
            if doing != progress.tasks[0].description:
                progress.reset(bar, total=total, description=doing)
            progress.update(bar, completed=done)

        yield report
