"""`rlbuffers report`: one page that compares the runs under some folders.

A CSV file of any name may be given in place of a folder. rlpyt's older columns, such as `CumTotalSteps` and
`Return/Average`, get today's names. The standard deviation across runs is the sample's, with n - 1.

Hidden folders are skipped, and `--out` replaces only an earlier report. The page holds plotly.js (4.5 MiB) and every
column of numbers, and shows all names and values as text. Downsampling to `--points` keeps the extremes of `Min` and
`Max` columns. If two folders have the same parameters and seed, all runs are grouped by folder.

Each run is interpolated between its own points, and never extended. An empty cell, `nan` or an infinity leaves a gap in
a run's line. The line is joined instead if more than half of its segments would be missing, or more than three and more
than a tenth. Stable-Baselines3's lines are always joined.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from rlbuffers.cli.display import echo, warn
from rlbuffers.cli.terminal import printable
from rlbuffers.core.errors import ConfigError, FormatError, MemoryLimitError, StorageError
from rlbuffers.core.files import replacing
from rlbuffers.core.text import format_bytes
from rlbuffers.runs.names import LOG
from rlbuffers.runs.reader import find_logs, read_run
from rlbuffers.runs.report import SIGNATURE, plotly_script, render


def run(folders: Sequence[str], out: str, points: int) -> None:
    """A run that cannot be read is left out, and fails the command once the others have their page."""
    page = Path(os.path.realpath(os.path.expanduser(out)))
    _check_replaceable(page, out)
    notes: list[str] = []
    logs, runs, failures = find_logs(folders, notes), [], []
    if not logs:
        raise ConfigError(f"{' '.join(notes)} Give a folder with runs of rb.RunLog, rlbuffers train or rlpyt.")
    plotly_script()  # a missing extra is reported before the logs are read
    for log in logs:
        try:
            logged_run = read_run(log)
        except (FormatError, MemoryLimitError) as error:
            failures.append(str(error))
            continue
        notes += logged_run.notes
        if logged_run.rows:
            runs.append(logged_run)
        else:
            notes.append(f"{log} has no row of numbers, and was left out.")
    for note in (*notes, *failures):
        warn(printable(note, keep=""))
    if not runs:
        raise FormatError(f"No {LOG} has rows that can be read, so {out} was not written.")

    html = render(runs, [f"Left out: {failure}" for failure in failures] + notes, points).encode()
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        with replacing(page) as file:
            file.write(html)
    except OSError as error:
        raise StorageError(f"{out} cannot be written: {error.strerror}.") from None
    echo(printable(f"{out}: {len(runs):,} run{'s' * (len(runs) != 1)}, {format_bytes(len(html))}", keep=""))
    if failures:
        raise FormatError(f"The report leaves out {len(failures):,} of {len(logs):,} runs, which could not be read.")


def _check_replaceable(page: Path, name: str) -> None:
    """Only an earlier report or an empty file is replaced, so that a slip in `--out` costs no log."""
    try:
        if not page.exists():
            return
        if page.is_file():
            with open(page, "rb") as file:
                if not (start := file.read(200)) or SIGNATURE.encode() in start:
                    return
    except OSError as error:
        raise ConfigError(f"{name} cannot be written: {error.strerror}.") from None
    raise ConfigError(f"{name} exists and is not a report, so it was left alone. Give --out a new file.")
