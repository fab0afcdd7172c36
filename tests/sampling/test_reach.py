"""A policy that reads state through the user's importable modules is followed into workers."""

import functools
import importlib
import sys

import pytest

import rlbuffers as rb
from tests.sampling.kit import KINDS, SCHEMA, Counting, build

SETTINGS = "level = 0\nunused = (i for i in 'cannot be pickled')\n"
AGENT = """
import dataclasses, threading
import numpy as np
import own_settings

K, LOCK = 0, threading.Lock()

def act(step): return np.full(len(step.first), K)
def through_a_helper(step): return act(step)
def through_a_module(step): return np.full(len(step.first), own_settings.level)
def locking(step):
    with LOCK:
        return act(step)

class Base:
    def __call__(self, step): return act(step)
class Derived(Base):
    def __call__(self, step): return super().__call__(step)

@dataclasses.dataclass
class Defaults:
    value: int = 0
class Attribute:
    value = 0
    def __call__(self, step): return np.full(len(step.first), self.value)
class Holder:
    def __init__(self): self.settings = own_settings
    @property
    def level(self): return self.settings.level
    def act(self, step): return np.full(len(step.first), self.level)
"""
POLICIES = {
    "lambda": lambda agent: lambda step: agent.act(step),
    "partial": lambda agent: functools.partial(agent.act),
    "helper": lambda agent: agent.through_a_helper,
    "module": lambda agent: agent.through_a_module,
    "inherited method": lambda agent: agent.Derived(),
    "class attribute": lambda agent: agent.Attribute(),
    "dataclass default": lambda agent: lambda step: step.env_id * 0 + agent.Defaults.value,
    "bound method": lambda agent: agent.Holder().act,
}


@pytest.fixture
def agent(tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text(SETTINGS)
    (tmp_path / "own_agent.py").write_text(AGENT)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_agent")
    del sys.modules["own_agent"], sys.modules["own_settings"]


def actions(sampler, agent, value):
    agent.K = agent.own_settings.level = agent.Attribute.value = agent.Defaults.value = value
    return set(sampler.collect().samples.action.flat)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", POLICIES)
def test_every_sampler_follows(agent, kind, name):
    with build(kind, policy=POLICIES[name](agent)) as sampler:
        assert [actions(sampler, agent, value) for value in (1, 2)] == [{1}, {2}]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_spawned_workers_follow(agent):
    with rb.CpuSampler(Counting, None, rb.BatchSpec(2, 2), schema=SCHEMA) as sampler:
        for value, policy in enumerate(POLICIES.values(), 1):
            sampler.set_policy(policy(agent))
            assert actions(sampler, agent, value) == {value}
        assert sampler.collect().policy_version == sampler.collect().policy_version


def test_state_that_cannot_travel_is_warned_of(agent):
    with pytest.warns(RuntimeWarning, match="miss the changes"), build("cpu2", policy=agent.locking) as sampler:
        assert actions(sampler, agent, 0) == {0}
