"""`extend` reads a rollout in its sampler's memory where it can, and stores what it would from a copy."""

import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest

import rlbuffers as rb


def cart_pole(T, B, **options):
    return rb.SerialSampler(lambda: gym.make("CartPole-v1"), None, rb.BatchSpec(T, B), seed=0, **options)


@pytest.mark.parametrize(("T", "B"), [(1, 1), (1, 3), (4, 2)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rollout_is_stored_as_its_copy_is(T, B, dtype):
    with cart_pole(T, B) as sampler:
        schema = {"observation": rb.Array((4,), dtype), "action": sampler.schema["action"]}
        direct, copied = (rb.Replay(schema, 50, view=rb.Transitions(2), seed=0) for _ in range(2))
        for turn in range(120):
            rollout = sampler.collect()
            rollout.samples.reward[...] = turn
            if turn % 17 == 16:  # a gap in the index
                continue
            if turn % 13 == 12:
                rollout.bootstrap_observation[...] = 5
            keys = direct.extend(rollout)
            np.testing.assert_array_equal(keys, copied.extend(rollout.copy()), strict=True)
            assert (direct._memory.block == copied._memory.block).all()


def test_a_reward_that_the_caller_has_spoilt_is_warned_of():
    with cart_pole(1, 1) as sampler:
        replay = rb.Replay(sampler.schema, 50)
        replay.extend(sampler.collect())
        (rollout := sampler.collect()).samples.reward[...] = np.nan
        with pytest.warns(RuntimeWarning, match="reward of env 0"):
            replay.extend(rollout)


def test_an_expired_rollout_is_refused():
    with cart_pole(1, 1) as sampler:
        replay, rollout = rb.Replay(sampler.schema, 50), sampler.collect()
        sampler.collect()
        with pytest.raises(rb.RLBuffersError, match="is gone"):
            replay.extend(rollout)


def test_a_replay_does_not_keep_a_samplers_memory():
    with cart_pole(1, 1) as sampler:
        replay, rollout = rb.Replay(sampler.schema, 50), sampler.collect()
        replay.extend(rollout)
        memory = weakref.ref(rollout.samples.reward.base)
    del sampler, rollout
    gc.collect()
    assert memory() is None
