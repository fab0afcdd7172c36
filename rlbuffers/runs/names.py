"""The names that a log's writer and its readers agree on. Where rlpyt has a name, it is rlpyt's."""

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

_CURRENT = (ITERATION, SECONDS, STEPS, EPISODES, UPDATES, NEW_EPISODES, RATE, TRAINING_SECONDS, EVALUATION_SECONDS)
_SPELLINGS = {
    **{name: name for name in (*_CURRENT, "ReturnAverage", "LengthAverage", "lossAverage")},
    **{name.removeprefix("Diagnostics/"): name for name in _CURRENT},
    "CumTotalSteps": STEPS,
    "CumCompletedSteps": STEPS,
    "CumTotalTime": SECONDS,
    "SamplesPerSecond": RATE,
}


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


_BY_LETTERS = {_letters(spelling): name for spelling, name in _SPELLINGS.items()}


def current_name(column: str) -> str:
    """What `RunLog` calls a column, which versions of rlpyt, and people who retype a header, spell in other ways.

    >>> current_name("CumTotalSteps"), current_name("Return/Average")
    ('Diagnostics/CumSteps', 'ReturnAverage')
    """
    return _BY_LETTERS.get(_letters(column)) or re.sub(r"^(\w+)/(Average|Std|Median|Min|Max)$", r"\1\2", column)
