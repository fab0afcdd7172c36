"""Finds runs under folders, and reads them: `RunLog`'s, rlpyt's, and either after a spreadsheet has saved it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import ConfigError
from rlbuffers.runs.names import ITERATION, LOG, PARAMS, STEPS, current_name
from rlbuffers.runs.notation import read_numbers
from rlbuffers.runs.params import read_params
from rlbuffers.runs.splitting import read_cells


@dataclass
class Run:
    """`params` is by dotted name. `columns` has those with numbers, each float64 [rows], where NaN is a gap.

    `notes` says what in the files was left out or guessed.
    """

    path: Path
    params: dict[str, Any]
    columns: dict[str, np.ndarray]
    notes: list[str]

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values()), ()))


def read_run(path: str | os.PathLike[str]) -> Run:
    """The run in a folder, or in a CSV file of any name."""
    log = Path(path, LOG) if os.path.isdir(path) else Path(path)
    notes: list[str] = []
    cells = read_cells(log, notes)
    numbers = read_numbers(log, cells.columns, cells.lines, cells.separator, notes)
    columns: dict[str, np.ndarray] = {}
    for name, values in numbers.items():
        columns[name if (new := current_name(name)) in numbers or new in columns else new] = values

    order = next((name for name in (STEPS, ITERATION) if name in columns), None)
    if order and (np.diff(columns[order][~np.isnan(columns[order])]) < 0).any():
        notes.append(f"{order} does not always rise, so the rows were sorted by it")
        places = np.argsort(columns[order], kind="stable")
        columns = {name: values[places] for name, values in columns.items()}

    settings = next((file for name in (PARAMS, "variant.json") if os.path.lexists(file := log.with_name(name))), None)
    if settings is None:
        notes.append(f"there is no {PARAMS} beside it, so it is grouped by its folder")
    return Run(log, read_params(settings) if settings else {}, columns, [f"{log}: {note}." for note in notes])


def find_logs(paths: Iterable[str | os.PathLike[str]], notes: list[str]) -> list[Path]:
    """Each log once, however many of `paths` lead to it. A folder that gives none is named in `notes`."""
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
    def complain(error: OSError) -> None:
        notes.append(f"{error.filename} cannot be searched: {error.strerror}.")

    seen = set()
    for folder, children, files in os.walk(top, onerror=complain, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link back to a folder above
            children.clear()
            continue
        seen.add(real)
        # Hidden folders hold copies, such as those of Jupyter's .ipynb_checkpoints.
        children[:] = sorted((name for name in children if not name.startswith(".")), key=lambda n: (len(n), n))
        if LOG in files:
            yield Path(folder, LOG)
