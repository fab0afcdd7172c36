"""The names that a log's writer and its readers agree on. They are rlpyt's wherever rlpyt has a name."""

from __future__ import annotations

import re
from collections.abc import Collection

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
# Stable-Baselines3's name for each of our columns, and then RLlib's. Both libraries write a `progress.csv` too.
_FOREIGN = {
    STEPS: ("time/total_timesteps", "num_env_steps_sampled_lifetime", "timesteps_total"),
    "ReturnAverage": ("rollout/ep_rew_mean", "env_runners/episode_return_mean", "episode_reward_mean"),
    "LengthAverage": ("rollout/ep_len_mean", "env_runners/episode_len_mean", "episode_len_mean"),
    ITERATION: ("time/iterations", "training_iteration"),
    SECONDS: ("time/time_elapsed", "time_total_s"),
    RATE: ("time/fps",),
    "lossAverage": ("train/loss",),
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


def foreign_names(columns: Collection[str]) -> dict[str, str]:
    """Our names for the columns of another library's log, which is one that counts its steps under that library's name.

    >>> foreign_names(["Time/Total Timesteps", "train/loss"])
    {'Time/Total Timesteps': 'Diagnostics/CumSteps', 'train/loss': 'lossAverage'}
    >>> foreign_names(["Diagnostics/CumSteps", "train/loss"])
    {}
    """
    spelled = {_normalized(column): column for column in columns}
    renames = {}
    for ours, theirs in _FOREIGN.items():
        found = [spelled[name] for name in map(_normalized, theirs) if name in spelled]
        if found and ours not in columns:
            renames[found[0]] = ours
    return renames if STEPS in renames.values() else {}
