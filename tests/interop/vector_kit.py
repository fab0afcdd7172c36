"""Environments for the vector bridges' tests, and a comparison that tells types apart."""

import gc
import os
import time
from multiprocessing import resource_tracker

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rlbuffers.workers import pool
from tests.sampling.kit import holdings

FORK = {"start_method": "fork"}  # a tenth of the time to start; other tests cover the default


@pytest.fixture
def nothing_is_left(monkeypatch):
    monkeypatch.setattr(pool, "_CLOSING", 0.5)
    resource_tracker.ensure_running()
    gc.collect()
    before = holdings()
    yield
    if holdings() != before:
        gc.collect()  # a traceback's frames may still hold memory
    assert all(now <= then for now, then in zip(holdings(), before, strict=True))


def assert_same(ours, theirs, path="result"):
    assert type(ours) is type(theirs), f"{path}: {ours!r} is not like {theirs!r}"
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), path
        for key in ours:
            assert_same(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(ours, np.ndarray) and ours.dtype != object:
        np.testing.assert_array_equal(ours, theirs, err_msg=path, strict=True)
        assert ours.flags.writeable, path
    elif isinstance(ours, tuple | list | np.ndarray):
        assert len(ours) == len(theirs), path
        for i, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{path}[{i}]")
    else:
        assert ours == theirs or (ours != ours and theirs != theirs), f"{path}: {ours!r} != {theirs!r}"


class Sampled(gym.Env):
    """Observes samples of a space, and shows in its info the very action that it got."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {"options": [options], "seed": [seed]}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.2
        return self.observation_space.sample(), self.np_random.normal(), terminated, truncated, {"action": [action]}


class Counting(gym.Env):
    """Observes its number, its steps so far and its last action. `trouble(self)` runs in the third step."""

    observation_space, action_space = spaces.Box(0, 1e6, (3,), np.float64), spaces.Discrete(1000)

    def __init__(self, number=0, trouble=None, length=None):
        self.number, self.trouble, self.length, self.steps = number, trouble, length, 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.array([self.number, 0.0, 0.0]), {}

    def step(self, action):
        self.steps += 1
        result = self.trouble(self) if self.trouble and self.steps == 3 else None
        observation = np.array([self.number, self.steps, action], float)
        return result or (observation, float(self.number), self.steps == self.length, False, {"number": self.number})

    def pid(self):
        return os.getpid()


def await_file(path):
    while not path.exists():
        time.sleep(0.002)
