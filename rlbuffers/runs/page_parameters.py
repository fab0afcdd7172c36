"""The runs' parameters for the report's page: their values, which of them group runs, and which name a group."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from rlbuffers.runs.reader import Run

UNSET = "(not set)"
# Parameters that tell the repeats of one experiment apart.
_REPLICATE_PARAM = re.compile(
    r"(^|[\W_])(?i:seed|run_?(id|name|number)|(log|out|output|save|run|exp)_?(dir|folder|path))$|[a-z]Seed$"
)
_SEED_IN_NAME = re.compile(r"(?i)[-_]?seed[\W_]?\d+")  # as in ppo_seed3
# Parameters whose text names a group better than its other settings do, by their role in `page/groups.js`.
_NAMING_PARAMS = {
    "algorithm": re.compile(r"(?i)(^|\.)(alg|algo|algorithm|agent|learner|method)([._]?(id|name|kind|type|class))?$"),
    "environment": re.compile(r"(?i)(^|\.)(env|environment|task|game)([._]?(id|name))?$"),
    "name": re.compile(r"(?i)^((exp|experiment)_?)?name$"),
}


def page_parameters(runs: Sequence[Run], labels: Sequence[str]) -> list[dict[str, Any]]:
    """An entry for each logged parameter, and one for the runs' folders unless a parameter says the same."""
    logged = []
    for name in sorted({name for run in runs for name in run.params}):
        values = [run.params.get(name, ...) for run in runs]
        # Beside a run with no parameters every setting differs, but only a name is worth grouping by.
        names_runs = _role(name, values) in _NAMING_PARAMS
        known = [value for run, value in zip(runs, values, strict=True) if run.params or names_runs]
        unseeded = {_SEED_IN_NAME.sub("", repr(value)) for value in known}
        logged.append(_parameter(name, values, not _REPLICATE_PARAM.search(name) and len(unseeded) > 1))
    experiments = list(map(_experiment_folder, labels))
    unlogged_difference = _only_folders_differ(runs, experiments)
    if unlogged_difference or all(run.params for run in runs):
        folder = _parameter("(folder)", experiments, groups=unlogged_difference)
    else:  # a run with no parameters must not pass for a repeat of another, and the others need no folder
        unknown = [... if run.params else experiment for run, experiment in zip(runs, experiments, strict=True)]
        folder = _parameter("(folder)", unknown, groups=True)
    redundant = any((other["values"], other["of"]) == (folder["values"], folder["of"]) for other in logged)
    return logged if redundant and not folder["groups"] else [*logged, {**folder, "role": "folder"}]


def _only_folders_differ(runs: Sequence[Run], experiments: Sequence[str]) -> bool:
    """Whether two folders have a run with the same settings and seeds. The real difference was then not logged."""
    experiment_by_settings: dict[str, str] = {}
    for run, experiment in zip(runs, experiments, strict=True):
        settings = {
            name: _floats_as_ints(value)
            for name, value in run.params.items()
            if name.lower().endswith("seed") or not _REPLICATE_PARAM.search(name)
        }
        key = json.dumps(settings, sort_keys=True)
        if run.params and experiment_by_settings.setdefault(key, experiment) != experiment:
            return True
    return False


def _experiment_folder(label: str) -> str:
    """A run's folder without a last part such as `run_3` or `seed_1`, and without a seed as in `ppo_seed1`."""
    above, last = os.path.split(label)
    if re.fullmatch(r"(?i)(run|seed)[_-]?\d+|run_.*", last):
        return above or "."
    return os.path.join(above, _SEED_IN_NAME.sub("", last))


def _parameter(name: str, values: Sequence[Any], groups: bool) -> dict[str, Any]:
    """A parameter's distinct `values` as sorted texts, each run's index into them (`of`), and whether it `groups`.

    The argument `values` has each run's value, and `...` for a run that lacks the parameter. `unset` is the index
    of that missing value.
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
    return {
        "name": name,
        "values": shown,
        "of": [places[text] for text in exact],
        "unset": places.get(UNSET),
        "groups": groups,
        "role": _role(name, values),
    }


def _role(name: str, values: Sequence[Any]) -> str:
    if not any(isinstance(value, str) for value in values):
        return "number"
    return next((role for role, pattern in _NAMING_PARAMS.items() if pattern.search(name)), "text")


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
