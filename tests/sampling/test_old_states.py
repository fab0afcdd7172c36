"""States of format 1, as commit 30bf99d wrote them, go on exactly as a sampler of today does with the same seed."""

import pickle
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import rlbuffers as rb
from tests.sampling import test_agents
from tests.sampling.kit import NUMBER, SAMPLERS, Walk, build, remembering, whole

FOLDER = Path(__file__).with_name("format1")


def walks(kind):
    sampler = build(kind, Walk, remembering, T=5, B=4, schema={"state": NUMBER}, stagger=9)
    sampler.set_attr("level", [1, 2, 3, 4])
    return sampler


def vectors(kind):
    return SAMPLERS[kind](lambda: gym.vector.SyncVectorEnv([CartPoleEnv] * 2), None, rb.BatchSpec(12, 4), seed=0)


def agents(kind):
    return test_agents.build(kind)


def into_a_stream(sampler):
    """Each state was saved after this, by a `CpuSampler` of two workers."""
    stream = sampler.stream()
    next(stream), next(stream)
    return stream


@pytest.mark.parametrize("kind", ["serial", "cpu2"])
@pytest.mark.parametrize("make", [walks, vectors, agents])
def test_a_state_of_format_1_goes_on_exactly(make, kind):
    state = pickle.loads((FOLDER / f"{make.__name__}.pickle").read_bytes())
    with make("serial") as unbroken, make(kind) as loader:
        expected = into_a_stream(unbroken)
        assert loader.load_state_dict(state).exact
        loaded = loader.stream()
        for _ in range(3):
            assert whole(next(loaded)) == whole(next(expected))
