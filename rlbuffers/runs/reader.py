"""Finds runs under folders, and reads their logs and parameters."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import ConfigError
from rlbuffers.runs.csv_reader import read_csv
from rlbuffers.runs.names import ITERATION, LOG, PARAMS, STEPS, canonical_name
from rlbuffers.runs.number_parser import parse_columns
from rlbuffers.runs.params import read_params


@dataclass
class Run:
    """A run as `read_run` returns it.

    Attributes:
        path: The CSV file.
        params: The settings by dotted name, such as `algo.lr`.
        columns: The columns of numbers by name. Each is float64 [rows], with NaN for a gap.
        notes: A sentence for each part of the files that was left out or could be read in two ways.
    """

    path: Path
    params: dict[str, Any]
    columns: dict[str, np.ndarray]
    notes: list[str]

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values()), ()))


def read_run(path: str | os.PathLike[str]) -> Run:
    """Read the log and the parameters of a run of `RunLog` or rlpyt, even after a spreadsheet has saved the log.

    Args:
        path: A run's folder, or a CSV file of any name.

    Returns:
        A `Run`, with `params` by dotted name, `columns` of float64 [rows], and `notes` on what was left out.

    Raises:
        FormatError: A file cannot be read, or its numbers cannot be trusted.

    A log has one separator and one decimal mark. The separator is the header's: a tab, a semicolon, a comma or `|`, in
    that order of preference, so a name with a tab or a semicolon needs quotes. The first cell that is a number with
    only one of the two decimal marks decides the mark. Thousands marks count only where they group the digits
    correctly.

    - The numbers are the same despite a byte-order mark, UTF-16, CRLF, blank rows, a repeated header, decimal commas,
      thousands marks or percent signs. Text that is not Unicode is read as Windows-1252, with a note.
    - A title, a row of units or totals, a half-written line and a row with too many cells are left out, with a note.
    - A cell such as `#NUM!`, or a last cell with no line end, is a gap, with a note.
    - If nothing tells the notation of `1,250`, the comma is a decimal mark between semicolons or tabs, and a thousands
      mark between commas, with a note.
    - These are refused: decimal points beside `0,5` or `123.456.789`, unquoted decimal commas between commas, spaces as
      separators, no header, a workbook, and a `params.json` that is not JSON.

    >>> import tempfile, rlbuffers as rb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with rb.RunLog(folder, {"algo": {"lr": 0.01}}, tensorboard=False) as log:
    ...         rows = [log.write(score=score) for score in (1.5, 2.5)]
    ...     run = rb.read_run(log.path)
    >>> run.params["algo.lr"], run.columns["score"]
    (0.01, array([1.5, 2.5]))
    """
    log = Path(path, LOG) if os.path.isdir(path) else Path(path)
    notes: list[str] = []
    numbers = parse_columns(read_csv(log, notes), notes)
    columns = _sorted_by_step(_with_canonical_names(numbers), notes)

    params_files = [file for name in (PARAMS, "variant.json") if os.path.lexists(file := log.with_name(name))]
    if not params_files:
        notes.append(f"there is no {PARAMS} beside it, so it is grouped by its folder")
    params = read_params(params_files[0]) if params_files else {}
    return Run(log, params, columns, [f"{log}: {note}." for note in notes])


def _with_canonical_names(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A column keeps its own name if another column has the canonical name."""
    renamed: dict[str, np.ndarray] = {}
    for name, values in columns.items():
        canonical = canonical_name(name)
        renamed[name if canonical in columns or canonical in renamed else canonical] = values
    return renamed


def _sorted_by_step(columns: dict[str, np.ndarray], notes: list[str]) -> dict[str, np.ndarray]:
    key = STEPS if STEPS in columns else ITERATION
    steps = columns.get(key)
    if steps is None or not (np.diff(steps[~np.isnan(steps)]) < 0).any():
        return columns
    notes.append(f"{key} does not always rise, so the rows were sorted by it")
    order = np.argsort(steps, kind="stable")
    return {name: values[order] for name, values in columns.items()}


def find_logs(paths: Iterable[str | os.PathLike[str]], notes: list[str]) -> list[Path]:
    """The logs under `paths`, without duplicates. A folder without a log is named in `notes`."""
    logs: dict[str, Path] = {}
    for path in paths:
        path = Path(os.path.expanduser(path))
        if not os.path.exists(path):
            raise ConfigError(f"{path} does not exist. Give a run's folder, or a folder with runs under it.")
        found = list(_walk(path, notes)) if path.is_dir() else [path]
        if not found:
            notes.append(f"There is no {LOG} under {path}.")
        for log in found:
            logs.setdefault(os.path.realpath(log), log)
    return list(logs.values())


def _walk(top: Path, notes: list[str]) -> Iterator[Path]:
    def note_error(error: OSError) -> None:
        notes.append(f"{error.filename} cannot be searched: {error.strerror}.")

    seen = set()
    for folder, children, files in os.walk(top, onerror=note_error, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link back to a folder above
            children.clear()
            continue
        seen.add(real)
        # Hidden folders hold copies, such as those of Jupyter's .ipynb_checkpoints.
        children[:] = sorted((name for name in children if not name.startswith(".")), key=lambda n: (len(n), n))
        if LOG in files:
            yield Path(folder, LOG)
