"""The recipes' settings. They are apart from the learners so that checking a config needs no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError

_LARGEST_MINIBATCH = 2**24


def bounded(default: float | None, least: float, most: float = math.inf) -> Any:
    """A dataclass field whose value a config must keep from `least` to `most`."""
    return field(default=default, metadata={"range": (least, most)})


def int_range(name: str, value: object, least: int) -> tuple[int, int]:
    """Check an environment's argument of the form [least, most], whose numbers must not be below `least`."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ConfigError(f"{name} must be [least, most], got {value!r}.")
    low = whole_number(f"The least of {name}", value[0], least)
    return low, whole_number(f"The most of {name}", value[1], low)


@dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """The settings that every algorithm has. docs/commands.md describes each setting."""

    algorithm: str = "ppo"
    steps: int = bounded(200_000, 1)
    hidden: int = bounded(64, 1, 4096)
    layers: int = bounded(2, 1, 64)
    threads: int = bounded(1, 1, 1024)
    eval_episodes: int = bounded(100, 2)
    learning_rate: float = bounded(1e-3, 0, 1)
    minibatch: int = bounded(256, 1, _LARGEST_MINIBATCH)
    max_grad_norm: float = bounded(0.5, 0)


@dataclass(frozen=True, kw_only=True)
class ClippingSettings(LearnerSettings):
    """The settings of PPO's update, which self-play shares."""

    epochs: int = bounded(4, 1)
    gamma: float = bounded(0.99, 0, 1)
    lam: float = bounded(0.95, 0, 1)
    clip: float = bounded(0.2, 0, 1)
    entropy_weight: float = bounded(0.01, 0)
    value_weight: float = bounded(0.5, 0)
    reward_scale: float = bounded(1.0, 0)


@dataclass(frozen=True, kw_only=True)
class PpoSettings(ClippingSettings):
    """The keys of a config's `[learner]` table for `algorithm = "ppo"`."""

    overlap: bool | None = None  # collect during the update; if None, `rlbuffers train` chooses by the sampler's kind
    bucket: bool = False  # put padded graphs of like size into one minibatch


@dataclass(frozen=True, kw_only=True)
class DqnSettings(LearnerSettings):
    """The settings of DQN: the keys of a config's `[learner]` table for `algorithm = "dqn"`.

    Args:
        updates: Gradient steps for each rollout.
        gamma: The discount.
        reward_scale: Multiplies the rewards, for the learner only.
        n_step: Rewards in each return.
        capacity: The replay's size, in steps.
        warmup: Steps to collect before learning starts.
        alpha: The exponent of the priorities.
        beta: The first exponent of the importance weights, which rises linearly to 1.
        epsilon: The final share of random actions.
        exploration: The share of the run over which the share of random actions falls from 1 to `epsilon`.
        target_every: Gradient steps between copies to the target network.

    The other arguments are those of `LearnerSettings`, such as `steps`, `learning_rate` and `minibatch`.

    >>> DqnSettings(steps=50_000, n_step=5).gamma
    0.99
    """

    algorithm: str = "dqn"
    updates: int = bounded(64, 1)
    gamma: float = bounded(0.99, 0, 1)
    reward_scale: float = bounded(1.0, 0)
    n_step: int = bounded(3, 1, 1000)
    capacity: int = bounded(100_000, 2)
    warmup: int = bounded(1000, 0)
    alpha: float = bounded(0.6, 0, 1)
    beta: float = bounded(0.4, 0, 1)
    epsilon: float = bounded(0.05, 0, 1)
    exploration: float = bounded(0.2, 0, 1)
    target_every: int = bounded(100, 1)


@dataclass(frozen=True, kw_only=True)
class CloningSettings(LearnerSettings):
    """The keys of a config's `[learner]` table for `algorithm = "cloning"`."""

    algorithm: str = "cloning"
    updates: int = bounded(64, 1)
    dataset: str = ""


@dataclass(frozen=True, kw_only=True)
class BranchingSettings(LearnerSettings):
    """The keys of a config's `[learner]` table for `algorithm = "branching"`."""

    algorithm: str = "branching"
    epochs: int = bounded(4, 1)
    edge_budget: int = bounded(20_000, 1)
    expert_share: float = bounded(0.5, 0.001, 1)


@dataclass(frozen=True, kw_only=True)
class SacSettings(LearnerSettings):
    """The keys of a config's `[learner]` table for `algorithm = "sac"`."""

    algorithm: str = "sac"
    max_grad_norm: float = bounded(100.0, 0)  # the critics' errors are not standardised, as PPO's advantages are
    gamma: float = bounded(0.99, 0, 1)
    reward_scale: float = bounded(1.0, 0)
    capacity: int = bounded(100_000, 2)
    warmup: int = bounded(1000, 0)
    tau: float = bounded(0.005, 0, 1)
    hindsight: float = bounded(0.0, 0, 1)


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(LearnerSettings):
    """The keys of a config's `[learner]` table for `algorithm = "grpo"`."""

    algorithm: str = "grpo"
    groups: int = bounded(16, 1)
    repeats: int = bounded(8, 2)
    max_turns: int = bounded(100, 1)
    max_reply: int = bounded(16, 1, 4096)
    epochs: int = bounded(1, 1)
    clip: float = bounded(0.2, 0, 1)
    entropy_weight: float = bounded(0.05, 0)


@dataclass(frozen=True, kw_only=True)
class SelfPlaySettings(ClippingSettings):
    """The keys of a config's `[learner]` table for `algorithm = "selfplay"`."""

    algorithm: str = "selfplay"
    reward_scale: float = bounded(1.0, 1e-9)
    pool: int = bounded(10, 1)
    pool_every: int = bounded(5, 1)


SETTINGS: dict[str, type[LearnerSettings]] = {
    "ppo": PpoSettings,
    "dqn": DqnSettings,
    "cloning": CloningSettings,
    "branching": BranchingSettings,
    "sac": SacSettings,
    "grpo": GrpoSettings,
    "selfplay": SelfPlaySettings,
}
