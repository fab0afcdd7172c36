"""What a rollout offers beyond its samples, and how long it lasts."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch

import rlbuffers as rb
from tests.sampling.kit import KINDS, NUMBER, Constant, Counting, Scripted, as_bytes, build, uniform

every_sampler = pytest.mark.parametrize("kind", KINDS)


def advantages(rollout, value, value_fn, gamma):
    samples, next_value = rollout.samples, rollout.next_values(value, value_fn)
    return rb.gae(samples.reward, value, next_value, samples.terminated, samples.truncated, gamma, 1.0)


@every_sampler
@pytest.mark.parametrize(("ending", "target"), [("truncated", 19), ("terminated", 1), ("both", 1)])
def test_the_target_at_an_end_uses_the_final_observation(kind, ending, target):
    with build(kind, partial(Counting, 1, ending), T=3) as sampler:
        rollout = sampler.collect()
    _, returns = advantages(rollout, np.full((3, 3), 100.0), lambda s: np.where(s.observation[:, 1], 20, 100), 0.9)
    np.testing.assert_allclose(returns, target)


@every_sampler
def test_a_rollout_with_no_end_leads_into_the_next(kind):
    make = partial(Scripted, np.arange(27).reshape(9, 3), rewards=[0, 0, 0, 1])
    with build(kind, make) as sampler:
        rollout = sampler.collect().copy()
        assert advantages(rollout, np.zeros((4, 3)), Constant(0), 0.9)[0][-1].tolist() == [1] * 3
        assert rollout.bootstrap_observation.tolist() == [[12, 13, 14]] * 3
        assert sampler.collect().samples.observation[0].tolist() == [[12, 13, 14]] * 3
    assert (rollout.episodes, rollout.final_observations().observation.shape) == ([], (0, 3))


@every_sampler
def test_value_fn_gets_the_step_that_the_policy_would(kind):
    """An episode that goes on shows what the policy would have seen, had the shorter one not ended."""

    def policy(step):
        return rb.Decision(uniform(step), state=step.state + 1 + step.prev_action)

    def value_fn(step):
        sizes.append(len(step.first))
        parts = step.observation.sum(-1), step.prev_action, step.prev_reward, step.first, step.state, step.env_id
        return sum(part * (i + 1.0) for i, part in enumerate(parts)) + step.random()[..., 0]

    rollouts, sizes = [], []
    for length in (3, 99):
        with build(kind, partial(Counting, length, "truncated"), policy, T=5, schema={"state": NUMBER}) as sampler:
            rollouts.append(sampler.collect())
    short, long = rollouts
    value = np.arange(15.0).reshape(5, 3)
    result = short.next_values(value, value_fn)
    assert sizes == [3, 3]
    np.testing.assert_array_equal(result[2], value_fn(long.inputs()[3]))
    np.testing.assert_array_equal(result[[0, 1, 3]], value[[1, 2, 4]])
    with build(kind, partial(Counting, 3, "truncated"), policy, T=6, schema={"state": NUMBER}) as sampler:
        np.testing.assert_array_equal(result[4], value_fn(sampler.collect().inputs()[5]))


def test_a_module_values_tensors_without_gradients():
    class Critic(torch.nn.Linear):
        def value(self, step):
            assert not torch.is_grad_enabled()
            return self(step.observation)

    critic = Critic(3, 1)
    with build("serial") as sampler:
        rollout = sampler.collect()
    result = rollout.next_values(critic(rb.to_torch(rollout.samples.observation))[..., 0], critic.value)
    torch.testing.assert_close(result, critic(rb.to_torch(rollout.next_observation()))[..., 0].detach())
    assert not result.requires_grad


def test_values_of_the_wrong_shape_are_refused():
    with build("serial") as sampler:
        rollout = sampler.collect()
    with pytest.raises(rb.SchemaError, match=r"value: got the shape \(3, 4\)"):
        rollout.next_values(np.zeros((3, 4)), Constant(0))
    with pytest.raises(rb.SchemaError, match="value_fn: returned the shape"):
        rollout.next_values(np.zeros((4, 3)), lambda step: 0.0)


@every_sampler
@pytest.mark.parametrize("streaming", [False, True])
def test_a_rollout_expires_and_its_copies_last(kind, streaming):
    def contents(rollout):
        return as_bytes([rollout.samples, rollout.inputs(), rollout.next_observation()]), rollout.episodes

    with build(kind, policy=uniform) as sampler:
        take = sampler.stream().__next__ if streaming else sampler.collect
        rollout = take()
        before, taken = contents(rollout), rollout.samples.observation
        copies = [rollout.copy(), pickle.loads(pickle.dumps(rollout)), rollout.copy().copy()]
        later = [take().index for _ in range(2)]
    assert later == [1, 2]
    assert taken[0, 0, 0] > 0
    for name in ("samples", "bootstrap_observation", "episodes", "final_observations", "inputs", "copy"):
        with pytest.raises(rb.RLBuffersError, match=r"rollout.copy\(\)"):
            getattr(rollout, name)()
    assert "expired" in repr(rollout)
    for other in copies:
        assert (contents(other), other.source, other.index) == (before, sampler.source, 0)


@every_sampler
def test_writes_reach_minibatches_and_not_later_collection(kind):
    with build(kind, policy=lambda step: step.prev_reward + step.prev_action) as sampler:
        rollout = sampler.collect()
        rollout.samples.reward[:] = rollout.samples.action[:] = rollout.bootstrap_observation[:] = 50
        assert next(iter(rb.minibatches(rollout.samples, 12))).reward.tolist() == [50] * 12
        assert rollout.inputs().prev_reward[:, 0].tolist() == [0, 1, 1, 0]
        samples = sampler.collect().samples
        assert (samples.action[:, 0].tolist(), samples.observation[0, 0].tolist()) == ([1, 2, 0, 1], [1, 1, 0])
