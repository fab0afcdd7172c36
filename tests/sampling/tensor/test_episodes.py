import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.core.tree import leaves
from rlbuffers.sampling.tensor import episodes
from tests.sampling.tensor.simulators import Brax, Gymnax, Policy, Walks, assert_same, sampler_for


class Countdown:
    """An episode lasts `seed % 40 + 1` steps, or its option's. A list has a seed for each column."""

    num_envs = 4
    schema = {"observation": rb.Array((), "int64"), "action": rb.Array()}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.left = (torch.tensor(seed) if isinstance(seed, list) else seed + 7 * torch.arange(4)) % 40 + 1
        if options:
            self.left = torch.tensor([each["steps"] for each in ([options] * 4 if "steps" in options else options)])
        return self.left, {}

    def step(self, action):
        last = self.left - 1
        self.left = last.where(last != 0, 5)
        return self.left, action, last == 0, torch.zeros(4, dtype=torch.bool), {"final_obs": last}


def countdown(env=None):
    def policy(step):
        return rb.Decision(step.random()[:, 0], {"env_id": step.env_id})

    return rb.TensorSampler(env or Countdown(), policy, rb.BatchSpec(3, 4), seed=0, schema=Countdown.schema)


@pytest.mark.parametrize("max_steps", [None, 16, 20])
def test_each_column_has_one_whole_episode(max_steps):
    seeds = [0, 15, 16, 33, 19]
    with countdown() as sampler:
        rollout = sampler.collect_episodes(5, seeds=np.array(seeds), repeats=2, max_steps=max_steps)
        assert sampler.collect().samples.first[0].all()
    whole = torch.tensor(seeds).repeat_interleave(2) + 1
    lengths = whole.clamp(max=max_steps or 99)
    t = torch.arange(lengths.max())[:, None]
    for each in (rollout, rollout.copy(), rollout.numpy()):
        samples, mask, inputs, successor = rb.to_torch(
            [each.samples, each.mask, each.inputs(), each.next_observation()]
        )
        assert_same([mask, each.group], [t < lengths, torch.arange(10) // 2])
        assert_same([samples.observation, successor], [(whole - t) * mask, (whole - t - 1) * mask])
        assert_same(samples.terminated, (t == whole - 1) & mask)
        assert_same(samples.truncated, (t == lengths - 1) & (lengths < whole))
        assert not any(leaf[~mask].any() for leaf in leaves(samples))
        assert_same(samples.policy_info.env_id, inputs.env_id * mask)
        assert_same(inputs.random()[..., 0] * mask, samples.action)
        totals = samples.reward.double().sum(0).tolist()
        assert each.episodes == list(zip(range(10), lengths.tolist(), totals, strict=True))
    assert len(set(samples.action[0].tolist())) == 10


def test_repeats_start_alike_without_seeds_and_calls_differ():
    with countdown() as sampler:
        starts = [sampler.collect_episodes(6, repeats=3).samples.observation[0].view(6, 3) for _ in range(2)]
        assert sampler.collect_episodes(2, options=[{"steps": 3}, {"steps": 1}]).mask.sum(0).tolist() == [3, 1]
    assert all((each == each[:, :1]).all() for each in starts) and not torch.equal(*starts)


def test_a_simulator_that_ignores_its_seed_is_warned_of():
    class Unseeded(Gymnax):
        def reset(self, **_):
            return super().reset()

    with sampler_for(Unseeded) as sampler, pytest.warns(RuntimeWarning, match="no fair group"):
        sampler.collect_episodes(2, repeats=2)


@pytest.mark.parametrize("kind", [Walks, Gymnax, Brax])
def test_next_values_and_a_replay(kind):
    with sampler_for(kind) as sampler:
        rollout = sampler.collect_episodes(9, max_steps=4)
    samples, mask, value_fn = rollout.samples, rollout.mask, Policy().value
    assert_same(value_fn(rollout.inputs())[mask], samples.policy_info.value[mask])
    assert rollout.lost.any() == (kind is Brax) and (samples.truncated & ~rollout.lost).any()
    known = mask & ~rollout.lost & ~samples.terminated
    next_sum = rollout.next_values(samples.state.sum, lambda step: step.state.sum)
    assert_same(next_sum[known], (samples.state.sum + samples.action)[known])
    assert_same(rollout.next_observation().place[known], (samples.observation.place + samples.action)[known])
    assert sum(len(batch.reward) for batch in rb.minibatches(samples, 8, mask=mask)) == mask.sum()
    replay = rb.Replay(sampler.schema, 100, seed=0)
    replay.extend(rollout)
    assert len(set(replay.sample(2000).keys.tolist())) == (mask & ~rollout.lost).sum()


def test_an_endless_episode_is_refused_by_the_memory_limit(monkeypatch):
    monkeypatch.setattr(episodes, "UNCHECKED_BYTES", 0)
    monkeypatch.setattr(episodes, "available_memory", lambda: 10_000)
    with countdown() as sampler:
        with pytest.raises(rb.MemoryLimitError, match="Give max_steps"):
            sampler.collect_episodes(1, options=[{"steps": -1}])
        assert sampler.collect().samples.first[0].all()
