"""Runs as the data that the report's page draws. Names are never keys in it, so no name is special to a script."""

from __future__ import annotations

import base64
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlbuffers.runs import names
from rlbuffers.runs.names import CROPS, FILL, TIME
from rlbuffers.runs.reader import Run

UNSET = "(not set)"
# Parameters that tell the repeats of one experiment apart.
_REPEAT = re.compile(
    r"(^|[\W_])(?i:seed|run_?(id|name|number)|(log|out|output|save|run|exp)_?(dir|folder|path))$|[a-z]Seed$"
)


def summarise(runs: Sequence[Run], notes: Sequence[str], points: int) -> dict[str, Any]:
    """Each run has at most `points` rows here. Its times and fills are from all its rows."""
    columns = list(dict.fromkeys(name for run in runs for name in run.columns))
    folders = [os.path.abspath(run.path.parent) for run in runs]
    top = os.path.dirname(folders[0]) if len(set(folders)) == 1 else _common(folders)
    labels = [
        os.path.join(folder.removeprefix(top).lstrip(os.sep), "" if run.path.name == names.LOG else run.path.name)
        for run, folder in zip(runs, folders, strict=True)
    ]
    labels = [label.rstrip(os.sep) or os.path.basename(top) for label in labels]
    return {
        "title": os.path.basename(top),
        "columns": columns,
        "axes": [columns.index(name) for name in (names.STEPS, names.ITERATION, names.SECONDS) if name in columns],
        "first": _first_columns(runs, columns),
        "parameters": _parameters(runs, labels),
        "notes": list(notes),
        "points": points,
        "runs": [
            {
                "name": label,
                "rows": run.rows,
                "row": _packed(_thinned("", np.arange(run.rows, dtype=float), points)),
                "columns": [n in run.columns and _packed(_thinned(n, run.columns[n], points)) for n in columns],
                "times": list(_times(run)),
                "fills": list(_fills(run)),
            }
            for run, label in zip(runs, labels, strict=True)
        ],
    }


def _common(folders: Sequence[str]) -> str:
    try:
        return os.path.commonpath(folders)
    except ValueError:  # on different drives
        return ""


def _first_columns(runs: Sequence[Run], columns: list[str]) -> list[int]:
    """Those that the page opens with."""
    filled = [name for name in columns if any(np.isfinite(run.columns.get(name, ())).any() for run in runs)]
    own = [name for name in filled if not name.startswith(("Diagnostics/", TIME, FILL, CROPS))]
    own = [name for name in own if not re.search("(Std|Median|Min|Max)$", name)]
    wishes = ("^ReturnAverage$", "(?i)return|reward|score"), ("^lossAverage$", "(?i)loss")
    found = [next((n for pattern in wish for n in own if re.search(pattern, n)), "") for wish in wishes]
    chosen = [name for name in found if name] or own[-1:]
    chosen += [names.RATE] * (names.RATE in filled)
    return [columns.index(name) for name in dict.fromkeys(chosen or columns[-1:])]


def _parameters(runs: Sequence[Run], labels: Sequence[str]) -> list[dict[str, Any]]:
    """Each with its values as text, in order, the value of each run, and whether runs are at first grouped by it."""
    stated = []
    for name in sorted({name for run in runs for name in run.params}):
        values = [run.params.get(name, ...) for run in runs]
        unseeded = {re.sub(r"(?i)seed[\W_]?\d+", "", repr(value)) for value in values}  # names such as ppo_seed3
        stated.append(_parameter(name, values, not _REPEAT.search(name) and len(unseeded) > 1))
    experiments = list(map(_experiment, labels))
    # Runs whose parameters are unknown must not pass for repeats of one experiment.
    unknown = not all(run.params for run in runs) or _only_folders_differ(runs, experiments)
    folder = _parameter("(folder)", experiments, unknown)
    twin = any((other["values"], other["of"]) == (folder["values"], folder["of"]) for other in stated)
    return stated if twin and not folder["groups"] else [*stated, {**folder, "derived": True}]


def _only_folders_differ(runs: Sequence[Run], experiments: Sequence[str]) -> bool:
    """Whether two folders have a run with the same settings and seeds. What sets them apart was then not logged."""
    homes: dict[str, str] = {}
    for run, experiment in zip(runs, experiments, strict=True):
        settings = {n: _whole(v) for n, v in run.params.items() if n.lower().endswith("seed") or not _REPEAT.search(n)}
        if homes.setdefault(json.dumps(settings, sort_keys=True), experiment) != experiment:
            return True
    return False


def _experiment(label: str) -> str:
    above, last = os.path.split(label)
    return (above or ".") if re.fullmatch(r"(?i)(run|seed)[_-]?\d+|run_.*", last) else label


def _parameter(name: str, values: Sequence[Any], groups: bool) -> dict[str, Any]:
    exact = [
        UNSET if value is ... else json.dumps(_whole(value), ensure_ascii=False, sort_keys=True) for value in values
    ]
    by_text = dict(zip(exact, values, strict=True))
    order = sorted(by_text, key=lambda text: _rank(by_text[text], text))
    bare = [
        value if isinstance(value := by_text[text], str) and value == value.strip() != "" else text for text in order
    ]
    places = {text: place for place, text in enumerate(order)}
    shown = bare if len(set(bare)) == len(bare) else order  # the text "1" beside the number 1 keeps its quotes
    return {"name": name, "values": shown, "of": [places[text] for text in exact], "groups": groups}


def _whole(value: Any) -> Any:
    """So that 1e6 and 1000000 are one setting."""
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _rank(value: Any, text: str) -> tuple[int, Any]:
    if type(value) in (int, float) and value == value:
        return 0, value
    return 1 + (value is ...), re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def _thinned(name: str, values: np.ndarray, points: int) -> np.ndarray:
    """Neighbouring rows merged: by their mean, but a column of extremes by its extreme."""
    values = np.where(np.isfinite(values), values, np.nan)
    if len(values) <= points:
        return values
    starts = np.arange(points) * len(values) // points
    if name.endswith(("Max", "/Longest", "Min")):
        return (np.fmin if name.endswith("Min") else np.fmax).reduceat(values, starts)
    with np.errstate(all="ignore"):
        return np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(~np.isnan(values), starts)


def _packed(values: np.ndarray) -> str:
    return base64.b64encode(values.astype("<f8").tobytes()).decode()


def _finite(run: Run, name: str) -> np.ndarray:
    values = run.columns.get(name, np.zeros(0))
    return values[np.isfinite(values)]


def _times(run: Run) -> Iterator[tuple[str, float]]:
    parts = {name.removeprefix(TIME): sum(_finite(run, name).tolist()) for name in run.columns if name.startswith(TIME)}
    rlpyt = ("training", names.TRAINING_SECONDS), ("evaluation", names.EVALUATION_SECONDS)
    parts = parts or {part: float(_finite(run, name).max(initial=0)) for part, name in rlpyt if name in run.columns}
    return ((part, seconds) for part, seconds in parts.items() if 0 <= seconds < math.inf)


def _fills(run: Run) -> Iterator[dict[str, Any]]:
    for name in run.columns:
        path = name.removeprefix(FILL).removesuffix("/Share")
        parts = [
            run.columns.get(f"{FILL}{path}/{part}", np.full(run.rows, np.nan)) for part in ("Share", "Longest", "Limit")
        ]
        share, longest, limit = rows = np.array(parts)[:, np.isfinite(parts).all(0) & (parts[2] > 0)]
        if name == f"{FILL}{path}/Share" and rows.size and ((share >= 0) & (share <= 1)).all():
            peak = (longest / limit).argmax()
            crops = min(sum(_finite(run, CROPS + path).tolist()), 2**53)
            yield {"field": path, "share": share.mean(), "longest": longest[peak], "limit": limit[peak], "crops": crops}
