"""Stored states go on exactly as a sampler of today does with the same seed. Commit 30bf99d wrote format 1's."""

import pickle
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import rlbuffers as rb
from rlbuffers.recipes.routing import Routing
from tests.sampling import test_agents
from tests.sampling.kit import NUMBER, SAMPLERS, Walk, build, remembering, whole


def walks(kind):
    sampler = build(kind, Walk, remembering, T=5, B=4, schema={"state": NUMBER}, stagger=9)
    sampler.set_attr("level", [1, 2, 3, 4])
    return sampler


def vectors(kind):
    return SAMPLERS[kind](lambda: gym.vector.SyncVectorEnv([CartPoleEnv] * 2), None, rb.BatchSpec(12, 4), seed=0)


def agents(kind):
    return test_agents.build(kind)


def graphs(kind):
    """With no maxima, which takes format 2."""
    return SAMPLERS[kind](Routing, None, rb.BatchSpec(4, 4), seed=0)


def into_a_stream(sampler):
    """Each state was saved after this, by a `CpuSampler` of two workers."""
    stream = sampler.stream()
    next(stream), next(stream)
    return stream


@pytest.mark.parametrize("kind", ["serial", "cpu2"])
@pytest.mark.parametrize(("make", "version"), [(walks, 1), (vectors, 1), (agents, 1), (graphs, 2)])
def test_a_stored_state_goes_on_exactly(make, version, kind):
    state = pickle.loads((Path(__file__).with_name(f"format{version}") / f"{make.__name__}.pickle").read_bytes())
    assert state["version"] == version
    with make("serial") as unbroken, make(kind) as loader:
        expected = into_a_stream(unbroken)
        assert loader.load_state_dict(state).exact
        loaded = loader.stream()
        for _ in range(3):
            assert whole(next(loaded)) == whole(next(expected))
