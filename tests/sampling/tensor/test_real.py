"""Real simulators under the manual's wrappers, against plain loops over the simulators themselves."""

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.envs.seeds import Seeds
from tests.sampling.tensor.simulators import assert_same
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow  # the manual's test runs both simulators, and importing them takes seconds


def from_the_manual(name):
    gym = pytest.importorskip("gymnasium")
    pytest.importorskip(name.lower())
    (block,) = [block for block in blocks(ROOT / "docs/guides/simulators.md", "python") if f"class {name}:" in block]
    exec(block, names := {"gym": gym, "torch": torch, "rb": rb})
    return names[name]


def rows_of(rollouts):
    """Observation, action, reward, terminated, truncated and the successor, for each step."""
    for rollout in rollouts:
        yield from zip(*tuple(rollout.samples)[:5], rollout.next_observation(), strict=True)


def test_vmas():
    env = from_the_manual("Vmas")("balance", 5, max_steps=4)
    with rb.TensorSampler(env, None, rb.BatchSpec(3, 5), final_observation=env.reset_some, seed=0) as sampler:
        rollouts = [sampler.collect().copy() for _ in range(3)]
    assert [len(rollout.episodes) for rollout in rollouts] == [0, 5, 5]
    seen = env.env.reset(seed=Seeds(0).environment(0))
    for row in rows_of(rollouts):
        following, rewards, terminated, truncated, _ = env.env.step([each.clone() for each in row[1].unbind(1)])
        assert_same(row, (torch.stack(seen, 1), row[1], sum(rewards), terminated, truncated, torch.stack(following, 1)))
        seen = following
        for column in (terminated | truncated).nonzero()[:, 0].tolist():
            seen = env.env.reset_at(column)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_gymnax(name):
    Gymnax = from_the_manual("Gymnax")
    import jax

    class Strict(Gymnax):
        def step(self, action):
            assert isinstance(action, jax.Array)
            return super().step(action)

    with rb.TensorSampler(Strict(name, 4), None, rb.BatchSpec(110, 4), seed=0, clip_actions=True) as sampler:
        rollouts = [sampler.collect().copy() for _ in range(2)]
        whole = sampler.collect_episodes(3, repeats=2, max_steps=30)
    assert rollouts[1].episodes and torch.equal(*whole.samples.observation[0].unflatten(0, (3, 2)).unbind(1))
    env = Gymnax(name, 4)
    seen, _ = env.reset(seed=Seeds(0).environment(0))
    for row in rows_of(rollouts):
        following, *outcome, info = env.step(jax.numpy.array(row[1].numpy()))
        for got, expected in zip(row, (seen, row[1], *outcome, info["final_observation"]), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)  # XLA computes an observation twice
        seen = following
