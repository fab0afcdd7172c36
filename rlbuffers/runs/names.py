"""The names that a log's writer and its readers agree on. They are rlpyt's wherever rlpyt has a name."""

from __future__ import annotations

import re

LOG, PARAMS, RUN_ID = "progress.csv", "params.json", "run_ID"

ITERATION = "Diagnostics/Iteration"
SECONDS = "Diagnostics/CumTime (s)"
STEPS = "Diagnostics/CumSteps"
EPISODES = "Diagnostics/CumCompletedTrajs"
UPDATES = "Diagnostics/CumUpdates"
RESTARTS = "Diagnostics/CumRestarts"
NEW_EPISODES = "Diagnostics/NewCompletedTrajs"
RATE = "Diagnostics/StepsPerSecond"
TRAINING_SECONDS, EVALUATION_SECONDS = "Diagnostics/CumTrainTime", "Diagnostics/CumEvalTime"  # only rlpyt has these
TIME, FILL, CROPS = "Time/", "Fill/", "Crops/"

_DIAGNOSTICS = (ITERATION, SECONDS, STEPS, EPISODES, UPDATES, NEW_EPISODES, RATE, TRAINING_SECONDS, EVALUATION_SECONDS)
_ALIASES = {
    **{name: name for name in (*_DIAGNOSTICS, "ReturnAverage", "LengthAverage", "lossAverage")},
    **{name.removeprefix("Diagnostics/"): name for name in _DIAGNOSTICS},
    "CumTotalSteps": STEPS,
    "CumCompletedSteps": STEPS,
    "CumTotalTime": SECONDS,
    "SamplesPerSecond": RATE,
}


def _normalized(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


_CANONICAL = {_normalized(alias): name for alias, name in _ALIASES.items()}


def canonical_name(column: str) -> str:
    """`RunLog`'s name for a column that an older rlpyt, or a retyped header, spells in another way.

    >>> canonical_name("CumTotalSteps"), canonical_name("Return/Average")
    ('Diagnostics/CumSteps', 'ReturnAverage')
    """
    return _CANONICAL.get(_normalized(column)) or re.sub(r"^(\w+)/(Average|Std|Median|Min|Max)$", r"\1\2", column)
