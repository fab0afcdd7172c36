"""The policies that need no torch. `define("policies")` runs this file in `__main__`."""

from __future__ import annotations

import time
from typing import Any

import numpy as np


class FixedPolicy:
    def __init__(self, actions: np.ndarray) -> None:
        self.actions = actions

    def __call__(self, step: Any) -> np.ndarray:
        return self.actions[: len(step.first)]


class SlowPolicy(FixedPolicy):
    seconds_a_row = 0.0

    def __call__(self, step: Any) -> np.ndarray:
        time.sleep(self.seconds_a_row * len(step.first))
        return super().__call__(step)


class RandomActions:
    """A vector environment's actions, drawn in advance for `steps` steps, so that episodes end at different steps."""

    def __init__(self, env: Any, steps: int) -> None:
        space = env.single_action_space
        space.seed(0)
        self.actions, self.count = np.array([[space.sample() for _ in range(env.num_envs)] for _ in range(steps)]), 0

    def __call__(self, _: Any = None) -> np.ndarray:
        self.count += 1
        return self.actions[self.count % len(self.actions)]


def first_legal(step: Any) -> np.ndarray:
    return step.observation.values.action_mask.argmax(1)
