"""What comes from Gymnasium's vector environments and from samplers, as users hand it over."""

import warnings

import gymnasium as gym
import numpy as np
import pytest

import rlbuffers as rb


def warnings_of_a_plain_loop(mode):
    envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 4, autoreset_mode=mode)
    replay = rb.Replay({"observation": rb.Array((4,)), "action": rb.Array((), "int64")}, 1000)
    observation, action = envs.reset(seed=0)[0], np.zeros(4, np.int64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(80):
            successor, reward, terminated, truncated, _ = envs.step(action)
            replay.add(observation, action, reward, successor, terminated, truncated)
            observation = successor
            if mode == "Disabled" and terminated.any():
                observation = envs.reset(options={"reset_mask": terminated})[0]
    return caught


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_adding_steps_across_automatic_resets_warns_once_at_the_callers_line(mode):
    (warning,) = warnings_of_a_plain_loop(mode)
    assert "automatic resets" in str(warning.message) and warning.filename == __file__


def test_a_loop_that_resets_for_itself_gets_no_warning():
    assert not warnings_of_a_plain_loop("Disabled")


def test_a_bandit_gets_no_warning(recwarn):
    replay = rb.Replay({"observation": rb.Array(), "action": rb.Array()}, 100)
    for _ in range(20):
        replay.add([0], [1], [1], [0], [True], [False])
    assert not recwarn.list and len(replay) == 20


def test_a_rollouts_info_keys_that_the_schema_lacks_are_left_out_and_those_that_it_needs_are_not():
    def policy(step):
        numbers = step.random(2)
        return rb.Decision(step.env_id % 2, {"a": numbers[:, 0], "more": {"b": numbers[:, 1], "c": step.env_id}})

    with rb.SerialSampler("CartPole-v1", policy, rb.BatchSpec(3, 2), seed=0) as sampler:
        rollout, number = sampler.collect(), rb.Array((), "float64")
    replay = rb.Replay({**sampler.schema, "policy_info": {"more": {"b": number}}}, 100)
    stored = replay.get(replay.extend(rollout)).policy_info
    assert stored._fields == ("more",) and (stored.more.b == rollout.samples.policy_info.more.b).all()
    with pytest.raises(rb.SchemaError, match=r"policy_info\.d"):
        rb.Replay({**sampler.schema, "policy_info": {"a": number, "d": number}}, 100).extend(rollout)
