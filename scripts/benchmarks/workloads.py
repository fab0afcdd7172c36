"""The five workloads. Each fills a rollout of T steps under one fixed action."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

T = 64
FRAMES = (4, 84, 84)


class FreeEnv(gym.Env[Any, Any]):
    """Costs next to nothing: it hands out observations that were made in advance, in episodes of 200 steps."""

    action_space = spaces.Discrete(6)

    def __init__(self, observations: list[Any]) -> None:
        self._observations, self._count, self._steps = observations, len(observations), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._steps = 0 if seed is None else seed % 200
        return self._observations[self._steps % self._count], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        return self._observations[self._steps % self._count], 1.0, self._steps == 200, False, {}


class Pixels(FreeEnv):
    observation_space = spaces.Box(0, 255, FRAMES, np.uint8)

    def __init__(self) -> None:
        super().__init__([np.random.default_rng(0).integers(256, size=FRAMES, dtype=np.uint8)])


class Graphs(FreeEnv):
    """5 to 64 nodes of 8 floats, and 4 edges a node of 2 floats."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (8,)), spaces.Box(0, 1, (2,)))

    def __init__(self) -> None:
        rng = np.random.default_rng()
        graphs = [
            spaces.GraphInstance(
                rng.random((nodes, 8), np.float32),
                rng.random((4 * nodes, 2), np.float32),
                rng.integers(nodes, size=(4 * nodes, 2), dtype=np.int32),
            )
            for nodes in rng.permutation(np.arange(5, 65))
        ]
        super().__init__(graphs)


def halfcheetah() -> gym.Env[Any, Any]:
    import mujoco

    mujoco.set_mju_user_warning(lambda message: None)  # it warns about Gymnasium's model file, once for each copy
    return gym.make("HalfCheetah-v5")


def pong() -> gym.Env[Any, Any]:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


@dataclass(frozen=True)
class Workload:
    make_env: Callable[[], Any]
    B: int
    action: np.ndarray
    maxima: dict[str, int] = field(default_factory=dict)

    @property
    def actions(self) -> np.ndarray:
        return np.stack([self.action] * self.B)


class FixedPolicy:
    def __init__(self, workload: Workload) -> None:
        self.actions = workload.actions

    def __call__(self, step: Any) -> np.ndarray:
        return self.actions[: len(step.first)]


_ZERO = np.zeros((), np.int64)
WORKLOADS = {
    "cartpole": Workload(partial(gym.make, "CartPole-v1"), 64, _ZERO),
    "halfcheetah": Workload(halfcheetah, 32, np.full(6, 0.1, np.float32)),
    "pong": Workload(pong, 16, _ZERO),
    "pixels": Workload(Pixels, 32, _ZERO),
    "graphs": Workload(Graphs, 32, _ZERO, {"max_nodes": 64, "max_edges": 256}),
}
