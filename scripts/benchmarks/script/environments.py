"""The environments. `define("environments")` runs this file in `__main__`."""

from __future__ import annotations

import os
import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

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


class HeavyTail(FreeEnv):
    """Log-normal about 50 nodes, and one graph in 200 of 5,000. A node is 19 floats, the first of which is the graph's
    size, and has 4 edges."""

    observation_space, scale = spaces.Graph(spaces.Box(0, np.inf, (19,)), None), 1

    def __init__(self) -> None:
        rng, self.pid = np.random.default_rng(), os.getpid()
        sizes = rng.permutation([5000, *np.ceil(rng.lognormal(np.log(50), 0.6, 199)).astype(int)]) * self.scale
        graphs = [
            spaces.GraphInstance(
                np.full((nodes, 19), nodes, np.float32), None, rng.integers(nodes, size=(4 * nodes, 2), dtype=np.int32)
            )
            for nodes in sizes
        ]
        super().__init__(graphs)


class TenfoldHeavyTail(HeavyTail):
    scale = 10


class Sleepy(gym.Env[Any, Any]):
    """A step sleeps 1 ms, or 100 ms one time in twenty, and pays those seconds."""

    observation_space, action_space = spaces.Box(0, 1, (4,)), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(seconds := 0.1 if self.np_random.random() < 0.05 else 0.001)
        return np.zeros(4, np.float32), seconds, False, False, {}


class ShortCheetah(gym.Wrapper[Any, Any, Any, Any]):
    """HalfCheetah, for as many steps as the option `length` says."""

    def __init__(self) -> None:
        super().__init__(halfcheetah())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._left = options["length"] if options else 1000
        return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, _, info = self.env.step(action)
        self._left -= 1
        return observation, reward, terminated, not self._left, info


class WithoutInfo(gym.Wrapper[Any, Any, Any, Any]):
    def reset(self, **options: Any) -> Any:
        return self.env.reset(**options)[0], {}  # TorchRL expects a reset's keys at every episode's end

    def step(self, action: Any) -> Any:
        return *self.env.step(action)[:4], {}


def cartpole() -> gym.Env[Any, Any]:
    env = gym.make("CartPole-v1")
    env.pid = os.getpid()  # so that `get_attr("pid")` finds a sampler's workers
    return env


def halfcheetah() -> gym.Env[Any, Any]:
    import mujoco

    mujoco.set_mju_user_warning(lambda message: None)  # it warns about Gymnasium's model file, once for each copy
    return gym.make("HalfCheetah-v5")


def pong() -> gym.Env[Any, Any]:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def connect_four() -> Any:
    from pettingzoo.classic.connect_four import connect_four

    return connect_four.env()
