"""The JSON data of the report's page. A logged name is never a key there, so no name is special to a script."""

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
_REPLICATE_PARAM = re.compile(
    r"(^|[\W_])(?i:seed|run_?(id|name|number)|(log|out|output|save|run|exp)_?(dir|folder|path))$|[a-z]Seed$"
)


def page_data(runs: Sequence[Run], notes: Sequence[str], points: int) -> dict[str, Any]:
    """Each run's curves are downsampled to at most `points` rows. Its times and fills come from all its rows."""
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
        "axes": [columns.index(name) for name in (names.STEPS, names.ITERATION, names.SECONDS) if name in columns],
        "first": _default_columns(runs, columns),
        "parameters": _parameters(runs, labels),
        "notes": list(notes),
        "points": points,
        "runs": [
            {
                "name": label,
                "rows": run.rows,
                "row": _base64(_downsampled("", np.arange(run.rows, dtype=float), points)),
                "columns": [
                    name in run.columns and _base64(_downsampled(name, run.columns[name], points)) for name in columns
                ],
                "times": list(_times(run)),
                "fills": [*_fills(run), *_sizes(run)],
            }
            for run, label in zip(runs, labels, strict=True)
        ],
    }


def _common_folder(folders: Sequence[str]) -> str:
    try:
        return os.path.commonpath(folders)
    except ValueError:  # on different drives
        return ""


def _default_columns(runs: Sequence[Run], columns: list[str]) -> list[int]:
    """The indexes of the columns that the page opens with: a return, a loss and the speed."""
    filled = [name for name in columns if any(np.isfinite(run.columns.get(name, ())).any() for run in runs)]
    metrics = [name for name in filled if not name.startswith(("Diagnostics/", TIME, FILL, CROPS))]
    metrics = [name for name in metrics if not re.search("(Std|Median|Min|Max)$", name)]

    def first_match(*patterns: str) -> list[str]:
        return [name for pattern in patterns for name in metrics if re.search(pattern, name)][:1]

    chosen = first_match("^ReturnAverage$", "(?i)return|reward|score") + first_match("^lossAverage$", "(?i)loss")
    chosen = chosen or metrics[-1:]
    if names.RATE in filled:
        chosen.append(names.RATE)
    return [columns.index(name) for name in dict.fromkeys(chosen or columns[-1:])]


def _parameters(runs: Sequence[Run], labels: Sequence[str]) -> list[dict[str, Any]]:
    """An entry for each logged parameter, and one for the runs' folders unless a parameter says the same."""
    logged = []
    for name in sorted({name for run in runs for name in run.params}):
        values = [run.params.get(name, ...) for run in runs]
        unseeded = {re.sub(r"(?i)seed[\W_]?\d+", "", repr(value)) for value in values}  # names such as ppo_seed3
        logged.append(_parameter(name, values, not _REPLICATE_PARAM.search(name) and len(unseeded) > 1))
    experiments = list(map(_experiment_folder, labels))
    # Runs whose parameters are unknown must not pass for repeats of one experiment.
    unknown = not all(run.params for run in runs) or _only_folders_differ(runs, experiments)
    folder = _parameter("(folder)", experiments, unknown)
    redundant = any((other["values"], other["of"]) == (folder["values"], folder["of"]) for other in logged)
    return logged if redundant and not folder["groups"] else [*logged, {**folder, "derived": True}]


def _only_folders_differ(runs: Sequence[Run], experiments: Sequence[str]) -> bool:
    """Whether two folders have a run with the same settings and seeds. The real difference was then not logged."""
    experiment_by_settings: dict[str, str] = {}
    for run, experiment in zip(runs, experiments, strict=True):
        settings = {
            name: _floats_as_ints(value)
            for name, value in run.params.items()
            if name.lower().endswith("seed") or not _REPLICATE_PARAM.search(name)
        }
        if experiment_by_settings.setdefault(json.dumps(settings, sort_keys=True), experiment) != experiment:
            return True
    return False


def _experiment_folder(label: str) -> str:
    """A run's folder without a last part such as `run_3` or `seed_1`."""
    above, last = os.path.split(label)
    return (above or ".") if re.fullmatch(r"(?i)(run|seed)[_-]?\d+|run_.*", last) else label


def _parameter(name: str, values: Sequence[Any], groups: bool) -> dict[str, Any]:
    """A parameter's distinct `values` as sorted texts, each run's index into them (`of`), and whether it `groups`.

    The argument `values` has each run's value, and `...` for a run that lacks the parameter.
    """
    exact = [
        UNSET if value is ... else json.dumps(_floats_as_ints(value), ensure_ascii=False, sort_keys=True)
        for value in values
    ]
    by_text = dict(zip(exact, values, strict=True))
    order = sorted(by_text, key=lambda text: _sort_key(by_text[text], text))
    bare = [
        value if isinstance(value := by_text[text], str) and value == value.strip() != "" else text for text in order
    ]
    places = {text: place for place, text in enumerate(order)}
    shown = bare if len(set(bare)) == len(bare) else order  # the text "1" beside the number 1 keeps its quotes
    return {"name": name, "values": shown, "of": [places[text] for text in exact], "groups": groups}


def _floats_as_ints(value: Any) -> Any:
    """Whole floats as ints, so that 1e6 and 1000000 are one setting."""
    if isinstance(value, list):
        return list(map(_floats_as_ints, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _sort_key(value: Any, text: str) -> tuple[int, float | str]:
    """Numbers come first, then texts in natural order, then the missing value."""
    if type(value) in (int, float) and value == value:
        return 0, value
    return 1 + (value is ...), re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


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
