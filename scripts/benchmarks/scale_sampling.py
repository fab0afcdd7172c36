"""The scale suite's cases for samplers and minibatches. The environments cost next to nothing, so that we show."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from pettingzoo import AECEnv

import rlbuffers as rb
from benchmarks.tensors import DEVICE, Drift
from benchmarks.workloads import environments, policies

_SPACE, _ACTIONS = gym.spaces.Box(0, 1, (64,)), gym.spaces.Discrete(2)
_OBSERVATION = np.zeros(64, np.float32)


class Counting(gym.Env):
    observation_space, action_space = _SPACE, _ACTIONS

    def __init__(self, length: int = 20) -> None:
        self._length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._left = self._length
        return _OBSERVATION, {}

    def step(self, action: Any) -> Any:
        self._left -= 1
        return _OBSERVATION, 1.0, False, not self._left, {}


class Turns(AECEnv):
    """Two players take ten turns each."""

    possible_agents, metadata = ("one", "two"), {}

    def observation_space(self, agent: str) -> Any:
        return _SPACE

    def action_space(self, agent: str) -> Any:
        return _ACTIONS

    def observe(self, agent: str) -> np.ndarray:
        return _OBSERVATION

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.agents, self.agent_selection, self._moves = list(self.possible_agents), "one", 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            dict.fromkeys(self.agents, value) for value in (0, 0, False, False, {})
        )

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self._moves += 1
        self.agent_selection = self.agents[self._moves % 2]
        self.terminations = dict.fromkeys(self.agents, self._moves == 20)


def _sampler(kind: Any, make_env: Any, T: int, B: int) -> Any:
    return kind(make_env, policies.FixedPolicy(np.zeros(B, np.int64)), rb.BatchSpec(T, B), seed=0)


def rollouts(kind: Any, make_env: Any, T: int, B: int) -> Iterator[Any]:
    with _sampler(kind, make_env, T, B) as sampler:
        yield lambda: sampler.collect().next_observation(), T * B


def episodes(count: int, length: int) -> Iterator[Any]:
    with _sampler(rb.SerialSampler, partial(Counting, length), 64, 16) as sampler:
        yield partial(sampler.collect_episodes, count), count * length


def games(T: int, B: int) -> Iterator[Any]:
    with _sampler(rb.SerialSampler, Turns, T, B) as sampler:
        replay, value = rb.Replay(sampler.agent_schema, 4 * T * B), np.zeros((T, B), np.float32)

        def job() -> None:
            agents = sampler.collect().agents
            agents.gae(value, value, 0.99, 0.95)
            for source, steps in agents.streams():
                replay.extend(steps, source=source)

        yield job, T * B


def tensors(T: int, B: int) -> Iterator[Any]:
    action = torch.rand(B, 8, device=DEVICE)
    with rb.TensorSampler(Drift(B), lambda _: action, rb.BatchSpec(T, B), final_observation="auto") as sampler:
        yield lambda: sampler.collect().next_observation(), T * B


def minibatches(make_env: Any, T: int, **options: Any) -> Iterator[Any]:
    with _sampler(rb.SerialSampler, make_env, T, 16) as sampler:
        samples = sampler.collect().samples

        def job() -> None:
            flags = samples.terminated, samples.truncated
            advantage, _ = rb.gae(samples.reward, samples.reward, samples.reward, *flags, 0.99, 0.95)
            for _ in rb.minibatches((samples.observation, samples.action, advantage), 256, **options):
                pass

        yield job, T * 16


ROWS = {
    "samplers": {
        "SerialSampler, T = 64": lambda k: rollouts(rb.SerialSampler, Counting, 64 * k, 32),
        "SerialSampler, B = 32": lambda k: rollouts(rb.SerialSampler, Counting, 64, 32 * k),
        "CpuSampler, T = 64": lambda k: rollouts(rb.CpuSampler, Counting, 64 * k, 32),
        "CpuSampler, B = 32": lambda k: rollouts(rb.CpuSampler, Counting, 64, 32 * k),
        "graphs with no maximum, T = 64": lambda k: rollouts(rb.SerialSampler, environments.Graphs, 64 * k, 16),
        "collect_episodes, 64 episodes": lambda k: episodes(64 * k, 50),
        "collect_episodes, 100 steps each": lambda k: episodes(32, 100 * k),
        "games into a Replay, T = 64": lambda k: games(64 * k, 8),
        "games into a Replay, B = 8": lambda k: games(64, 8 * k),
        "TensorSampler, T = 32": lambda k: tensors(32 * k, 1024),
        "TensorSampler, B = 4,096": lambda k: tensors(16, 4096 * k),
    },
    "epochs": {
        "gae and minibatches, 8,192 rows": lambda k: minibatches(Counting, 512 * k),
        "the same of graphs, 2,048 rows": lambda k: minibatches(environments.Graphs, 128 * k),
    },
}
