"""The recipes' settings. They are apart from the learners so that checking a config needs no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError

_LARGEST_MINIBATCH = 2**24


def within(default: float | None, least: float, most: float = math.inf) -> Any:
    """A dataclass field whose value a config must keep from `least` to `most`."""
    return field(default=default, metadata={"range": (least, most)})


def span(name: str, value: Any, least: int) -> tuple[int, int]:
    """An environment's argument of the form [least, most]."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ConfigError(f"{name} must be [least, most], got {value!r}.")
    low = whole_number(f"The least of {name}", value[0], least)
    return low, whole_number(f"The most of {name}", value[1], low)


@dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """What every algorithm has. docs/commands.md describes each setting."""

    algorithm: str = "ppo"
    steps: int = within(200_000, 1)
    hidden: int = within(64, 1, 4096)
    layers: int = within(2, 1, 64)
    threads: int = within(1, 1, 1024)
    eval_episodes: int = within(100, 2)
    learning_rate: float = within(1e-3, 0, 1)
    minibatch: int = within(256, 1, _LARGEST_MINIBATCH)
    max_grad_norm: float = within(0.5, 0)


@dataclass(frozen=True, kw_only=True)
class PpoSettings(LearnerSettings):
    epochs: int = within(4, 1)
    gamma: float = within(0.99, 0, 1)
    lam: float = within(0.95, 0, 1)
    clip: float = within(0.2, 0, 1)
    entropy_weight: float = within(0.01, 0)
    value_weight: float = within(0.5, 0)
    reward_scale: float = within(1.0, 0)


@dataclass(frozen=True, kw_only=True)
class DqnSettings(LearnerSettings):
    algorithm: str = "dqn"
    updates: int = within(64, 1)
    gamma: float = within(0.99, 0, 1)
    reward_scale: float = within(1.0, 0)
    n_step: int = within(3, 1, 1000)
    capacity: int = within(100_000, 2)
    warmup: int = within(1000, 0)
    alpha: float = within(0.6, 0, 1)
    beta: float = within(0.4, 0, 1)
    epsilon: float = within(0.05, 0, 1)
    exploration: float = within(0.2, 0, 1)
    target_every: int = within(100, 1)


@dataclass(frozen=True, kw_only=True)
class CloningSettings(LearnerSettings):
    algorithm: str = "cloning"
    updates: int = within(64, 1)
    dataset: str = ""


SETTINGS: dict[str, type[LearnerSettings]] = {"ppo": PpoSettings, "dqn": DqnSettings, "cloning": CloningSettings}
