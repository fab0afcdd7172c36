"""Environments and policies for fields with no maximum. Workers import it, so it does not import torch."""

import os

import gymnasium as gym
import numpy as np

import rlbuffers as rb
from tests.random_schemas import random_schema, random_value, without_maxima


class Drawing:
    """Draws its observations and infos from `schema`, and lists every transition."""

    def __init__(self, schema):
        self.schema, self.transitions = schema, []

    def reset(self, seed=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.observation = random_value(self.schema["observation"], self.rng)
        return self.observation, {}

    def step(self, action):
        before, self.observation = self.observation, random_value(self.schema["observation"], self.rng)
        info = random_value(self.schema["env_info"], self.rng)
        self.transitions.append((before, action, self.observation, info))
        return self.observation, 1.0, bool(self.rng.random() < 0.3), False, info


def drawing_policy(bounded, schema, step):
    """It returns lists, `Padded` and `Jagged` in turn, and its info repeats what it saw."""
    rngs = [np.random.default_rng(key) for key in step.random_key.view(np.uint64).tolist()]
    action, state = ([random_value(bounded[name], rng) for rng in rngs] for name in ("action", "state"))
    form = (None, bounded, schema)[int(step.random_key[0]) % 3]
    seen = {"observation": step.observation, "prev_action": step.prev_action, "state": step.state}
    return rb.Decision(rb.collate(form["action"], action) if form else action, seen, state)


def schemas(seed):
    rng = np.random.default_rng(seed)
    bounded = {name: random_schema(rng, 2) for name in ("observation", "action", "state")}
    bounded["env_info"] = {"extra": random_schema(rng, 2), "text": rb.Text(5)}
    both = bounded, {**without_maxima(bounded, rng), "env_info": without_maxima(bounded["env_info"], rng, 1.0)}
    for each in both:
        each["policy_info"] = {
            "observation": each["observation"],
            "prev_action": each["action"],
            "state": each["state"],
        }
    return both


def everything(rollout):
    parts = rollout.samples, rollout.next_observation(), rollout.bootstrap_observation, rollout.inputs()
    return [rb.unpad(part) for part in (*parts, rollout.final_observations())]


class Growing(gym.Env):
    """Observes that many copies of its step's number, where the size grows tenfold with each `level`."""

    observation_space = gym.spaces.Sequence(gym.spaces.Box(0, 1e9, ()), stack=True)
    action_space = gym.spaces.Sequence(gym.spaces.Discrete(9), stack=True)

    def __init__(self, length=3, last=True):
        self.level, self.count, self.length, self.last = 0, 0, length, last

    def observe(self):
        return np.full(self.count % 4 * 10**self.level, self.count, np.float32)

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.count, self.steps = self.count + 1, self.steps + 1
        over = self.steps == self.length
        return (
            self.observe() if self.last or not over else None,
            len(action),
            over,
            False,
            {"seen": self.observe().tolist()[:3]},
        )

    def pid(self):
        return os.getpid()
