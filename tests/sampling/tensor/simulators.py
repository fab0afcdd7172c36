"""One small task in each simulator's conventions, and as single NumPy environments to compare with."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.core.tree import named_leaves

OBSERVATION = spaces.Dict({"clock": spaces.Box(0, 99, (), np.int64), "place": spaces.Box(-np.inf, np.inf, (2,))})
ACTION = spaces.Box(np.float32([-1, -2]), np.float32([1, 0.5]))
SCHEMA = {"state": {"sum": rb.Array((2,))}, "env_info": {"clock": rb.Array((), "int64")}}


class Walk(gym.Env):
    """It terminates past x = 1, and is truncated after 3 to 6 steps. Each episode starts somewhere else."""

    observation_space, action_space = OBSERVATION, ACTION

    def __init__(self, column):
        self.column, self.count = column, 0

    def reset(self, *, seed=None, options=None):
        self.count = 1 if seed is not None else self.count + 1
        self.clock, self.place = 0, np.float32([0, self.column + self.count / 8])
        return {"clock": self.clock, "place": self.place}, {}

    def step(self, action):
        self.clock, self.place = self.clock + 1, self.place + action
        ends = bool(self.place[0] > 1), self.clock >= 3 + self.column % 4
        return {"clock": self.clock, "place": self.place}, self.place[1], *ends, {"clock": self.clock}


class Walks:
    """`Walk` in a batch that never resets itself, as in VMAS. It keeps overwriting all that it takes and returns."""

    single_observation_space, single_action_space = OBSERVATION, ACTION

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.column = num_envs, torch.arange(num_envs, device=device)
        self.count, self.clock = torch.zeros_like(self.column), torch.zeros_like(self.column)
        self.place, self.reward = torch.zeros(num_envs, 2, device=device), torch.zeros(num_envs, device=device)
        self.terminated, self.truncated = self.column < 0, self.column < 0
        self.observation, self.info = {"clock": self.clock, "place": self.place}, {"clock": self.clock}
        self.resets, self.steps = [], 0

    def reset(self, *, seed=None, options=None):
        self.resets.append((seed, options))
        if seed is not None:
            self.count.zero_()
        return self.restart(self.column >= 0), {}

    def restart(self, mask):
        self.count += mask
        self.clock.masked_fill_(mask, 0)
        start = torch.stack([0 * self.count, self.column + self.count / 8], 1)
        self.place.copy_(start.where(mask[:, None], self.place))
        return self.observation

    def reset_some(self, mask):
        observation = self.restart(mask)
        for tensor in (mask, self.reward, self.terminated, self.truncated):
            tensor.zero_()
        return observation

    def step(self, action):
        self.steps += 1
        self.clock += 1
        self.place += action
        action.fill_(torch.nan)
        self.reward.copy_(self.place[:, 1])
        torch.gt(self.place[:, 0], 1, out=self.terminated)
        torch.ge(self.clock, 3 + self.column % 4, out=self.truncated)
        return self.observation, self.reward, self.terminated, self.truncated, self.info


def clone(tensors):
    return {key: tensor.clone() for key, tensor in tensors.items()}


class Brax(Walks):
    """It resets in the same step and loses the last observation. Its flags are floats."""

    def step(self, action):
        _, reward, terminated, truncated, info = super().step(action)
        info = clone(info)
        return self.restart(terminated | truncated), reward, terminated.float(), truncated.float(), info


class Gymnax(Walks):
    """It gives the last observations at every step, and so never has to look whether an episode ended."""

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        info = {**clone(info), "final_observation": clone(observation)}
        return self.restart(terminated | truncated), reward, terminated, truncated, info


class ManiSkill(Walks):
    """Only a step with an end has the last observations. Its info is then the reset's."""

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if (ended := terminated | truncated).any():
            info = {**info, "final_observation": clone(observation), "final_info": clone(info), "_final_info": ended}
            self.restart(ended)
        return observation, reward, terminated, truncated, info


class IsaacLab(Walks, gym.Env):
    """A `gym.Env` whose one dict of extras keeps a stale `final_obs`."""

    metadata: ClassVar = {}

    def __init__(self, *args):
        super().__init__(*args)
        self.extras = {"log": {"a number": 1.0}}

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.extras.update(clone(info))
        if (ended := terminated | truncated).any():
            self.extras["final_obs"] = clone(observation)
            self.restart(ended)
        return observation, reward, terminated, truncated, self.extras


class Policy(torch.nn.Module):
    """It reads every part of a step, by operations that round alike in a batch of any size."""

    def forward(self, step):
        action = step.random(2) - 0.25 + step.prev_action / 4 + step.state.sum / 8
        info = {"value": self.value(step), "draw": step.random(1)}
        return rb.Decision(action, info, {"sum": step.state.sum + action})

    def value(self, step):
        seen = step.observation.place[..., 1] + step.observation.clock + step.state.sum[..., 0] + step.first
        return seen + step.prev_action[..., 0] + step.prev_reward + step.env_id + step.random_key % 7


def sampler_for(kind, T=5, B=6, device="cpu", policy=Policy, **options):
    env = kind(B, device)
    final = {Walks: env.reset_some, Brax: None}.get(kind, "auto")
    options = {"final_observation": final, "seed": 0, "schema": SCHEMA, **options}
    env = gym.wrappers.OrderEnforcing(env) if kind is IsaacLab else env  # as gym.make gives it
    return rb.TensorSampler(env, policy and policy(), rb.BatchSpec(T, B), **options)


def plain_sampler(T=5, B=6, policy=Policy, **options):
    makers = [lambda b=b: Walk(b) for b in range(B)]
    return rb.SerialSampler(makers, policy and policy(), rb.BatchSpec(T, B), seed=0, schema=SCHEMA, **options)


def assert_same(got, expected):
    got, expected = (dict(named_leaves(rb.to_numpy(tree))) for tree in (got, expected))
    assert got.keys() == expected.keys()
    for path in got:
        np.testing.assert_array_equal(got[path], expected[path], path, strict=True)
