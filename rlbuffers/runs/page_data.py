"""The JSON data of the report's page. A logged name is never a key there, so no name is special to a script."""

from __future__ import annotations

import base64
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlbuffers.runs import names
from rlbuffers.runs.names import CROPS, FILL, TIME
from rlbuffers.runs.page_parameters import page_parameters
from rlbuffers.runs.reader import Run


def page_data(runs: Sequence[Run], notes: Sequence[str], points: int) -> dict[str, Any]:
    """Each run's curves are downsampled to at most `points` rows. Its times and fills come from all its rows."""
    renames = [names.foreign_names(run.columns) for run in runs]
    runs = list(map(_renamed, runs, renames))
    columns = list(dict.fromkeys(name for run in runs for name in run.columns))
    folders = [os.path.abspath(run.path.parent) for run in runs]
    top = os.path.dirname(folders[0]) if len(set(folders)) == 1 else _common_folder(folders)
    labels = [
        os.path.join(folder.removeprefix(top).lstrip(os.sep), "" if run.path.name == names.LOG else run.path.name)
        for run, folder in zip(runs, folders, strict=True)
    ]
    labels = [label.rstrip(os.sep) or os.path.basename(top) for label in labels]
    return {
        "title": os.path.basename(top),
        "columns": columns,
        "axes": [name for name in (names.STEPS, names.ITERATION, names.SECONDS) if name in columns],
        "first": _default_columns(runs, columns),
        "parameters": page_parameters(runs, labels),
        "notes": [*notes, *_rename_notes(renames)],
        "points": points,
        "runs": [
            {
                "name": label,
                "rows": run.rows,
                # Stable-Baselines3 gives an evaluation a row of its own, whose empty cells are no gaps in training.
                "joined": bool(renamed),
                "row": _base64(_downsampled("", np.arange(run.rows, dtype=float), points)),
                "columns": [
                    name in run.columns and _base64(_downsampled(name, run.columns[name], points)) for name in columns
                ],
                "times": list(_times(run)),
                "fills": [*_fills(run), *_sizes(run)],
            }
            for run, label, renamed in zip(runs, labels, renames, strict=True)
        ],
    }


def _renamed(run: Run, renames: dict[str, str]) -> Run:
    return dataclasses.replace(run, columns={renames.get(name, name): values for name, values in run.columns.items()})


def _rename_notes(renames: Sequence[dict[str, str]]) -> list[str]:
    pairs = dict.fromkeys(f"{theirs} as {ours}" for renamed in renames for theirs, ours in renamed.items())
    caveat = "Their returns may be means of the last 100 episodes, which lag behind ours."
    return [f"Other libraries' columns are shown under our names: {', '.join(pairs)}. {caveat}"] if pairs else []


def _common_folder(folders: Sequence[str]) -> str:
    try:
        return os.path.commonpath(folders)
    except ValueError:  # on different drives
        return ""


def _default_columns(runs: Sequence[Run], columns: list[str]) -> list[str]:
    """The columns that the page opens with: a return, a loss and the speed."""
    filled = [name for name in columns if any(np.isfinite(run.columns.get(name, ())).any() for run in runs)]
    metrics = [name for name in filled if not name.startswith(("Diagnostics/", TIME, FILL, CROPS))]
    metrics = [name for name in metrics if not re.search("(Std|Median|Min|Max)$", name)]

    def first_match(*patterns: str) -> list[str]:
        return [name for pattern in patterns for name in metrics if re.search(pattern, name)][:1]

    chosen = first_match("^ReturnAverage$", "(?i)return|reward|score") + first_match("^lossAverage$", "(?i)loss")
    chosen = chosen or metrics[-1:]
    if names.RATE in filled:
        chosen.append(names.RATE)
    return list(dict.fromkeys(chosen or columns[-1:]))


def _downsampled(name: str, values: np.ndarray, points: int) -> np.ndarray:
    """At most `points` values: the means of neighbouring rows, or their extremes in a `Min` or `Max` column."""
    values = np.where(np.isfinite(values), values, np.nan)
    if len(values) <= points:
        return values
    starts = np.arange(points) * len(values) // points
    if name.endswith(("Max", "/Longest", "Min")):
        return (np.fmin if name.endswith("Min") else np.fmax).reduceat(values, starts)
    with np.errstate(all="ignore"):
        return np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(~np.isnan(values), starts)


def _base64(values: np.ndarray) -> str:
    return base64.b64encode(values.astype("<f8").tobytes()).decode()


def _finite(run: Run, name: str) -> np.ndarray:
    values = run.columns.get(name, np.zeros(0))
    return values[np.isfinite(values)]


def _times(run: Run) -> Iterator[tuple[str, float]]:
    """The run's total seconds in each part of the work."""
    parts = {name.removeprefix(TIME): sum(_finite(run, name).tolist()) for name in run.columns if name.startswith(TIME)}
    rlpyt = ("training", names.TRAINING_SECONDS), ("evaluation", names.EVALUATION_SECONDS)
    parts = parts or {part: float(_finite(run, name).max(initial=0)) for part, name in rlpyt if name in run.columns}
    return ((part, seconds) for part, seconds in parts.items() if 0 <= seconds < math.inf)


def _fills(run: Run) -> Iterator[dict[str, Any]]:
    """For each field with a maximum, its mean share of real entries, its longest value and its crops."""
    missing = np.full(run.rows, np.nan)
    for name in run.columns:
        path = name.removeprefix(FILL).removesuffix("/Share")
        if name != f"{FILL}{path}/Share":
            continue
        share, longest, limit = (
            run.columns.get(f"{FILL}{path}/{part}", missing) for part in ("Share", "Longest", "Limit")
        )
        valid = np.isfinite([share, longest, limit]).all(0) & (limit > 0)
        share, longest, limit = share[valid], longest[valid], limit[valid]
        if valid.any() and ((share >= 0) & (share <= 1)).all():
            peak = (longest / limit).argmax()
            crops = min(sum(_finite(run, CROPS + path).tolist()), 2**53)
            yield {"field": path, "share": share.mean(), "longest": longest[peak], "limit": limit[peak], "crops": crops}


def _sizes(run: Run) -> Iterator[dict[str, Any]]:
    """For each field with no maximum, its mean length and its longest value."""
    for name in run.columns:
        path = name.removeprefix(FILL).removesuffix("/Mean")
        if name != f"{FILL}{path}/Mean":
            continue
        mean, longest = run.columns[name], run.columns.get(f"{FILL}{path}/Longest", np.full(run.rows, np.nan))
        if (valid := (mean >= 0) & (mean <= longest) & (longest < 2**53)).any():
            yield {
                "field": path,
                "mean": mean[valid].mean(),
                "longest": longest[valid].max(),
                "limit": None,
                "crops": 0,
            }
