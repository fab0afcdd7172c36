"""Bad input gets its cause and its fix."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlbuffers as rb
from tests.sampling.tensor.simulators import Brax, Gymnax, IsaacLab, Walks, sampler_for

SPEC = rb.BatchSpec(8, 6)
BATCH = gym.vector.utils.batch_space(Walks.single_observation_space, 6)


def changed(kind=Gymnax, **attributes):
    env = kind(6)
    vars(env).update(attributes)
    return env


def returning(place, change):
    class Changed(Gymnax):
        def step(self, action):
            result = list(super().step(action))
            result[place] = change(result[place])
            return result

    return Changed(6)


def in_mode(mode):
    return changed(metadata={"autoreset_mode": gym.vector.AutoresetMode[mode]})


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: "CartPole-v1", {}, "the simulator itself"),
        (lambda: gym.make("CartPole-v1"), {}, "no num_envs.*CpuSampler"),
        (lambda: gym.make_vec("CartPole-v1", 6), {}, "NumPy arrays, use a SerialSampler"),
        (lambda: Gymnax(5), {}, r"BatchSpec\(T, 5\)"),
        (lambda: in_mode("NEXT_STEP"), {"final_observation": None}, "Make it in same-step mode"),
        (lambda: in_mode("DISABLED"), {}, r"reset\(mask\)"),
        (lambda: in_mode("SAME_STEP"), {"final_observation": print}, "resets itself"),
        (changed, {"final_observation": True}, "final_observation got the bool"),
        (lambda: changed(single_action_space=None), {}, "single_action_space is None. .*schema="),
        (lambda: changed(single_action_space=spaces.Sequence(spaces.Discrete(2))), {}, "action: has no maximum"),
        (changed, {"schema": {"env_info": {"x": rb.Ragged((None,))}}}, "env_info.x: has no maximum"),
        (changed, {"schema": {"env_info": {"x": rb.Text(4)}}}, "is a Text"),
        (changed, {"schema": {"action": rb.Ragged((4,))}}, "Give a policy"),
        (changed, {"schema": {"reward": rb.Array((2, 2))}}, "k objectives"),
        (changed, {"schema": {"observation": rb.Array((2,))}}, "observation: got the dict"),
        (lambda: changed(reset=lambda seed: torch.zeros(6, 2)), {}, r"Return \(observation, info\)"),
    ],
)
def test_refused_before_any_step(make, options, message):
    with pytest.raises(rb.RLBuffersError, match=message):
        rb.TensorSampler(env := make(), None, SPEC, **options)
    assert not isinstance(env, Walks) or not env.steps


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Brax(6), {}, "env . ended at step .*'final_obs' or 'final_observation'.*or None"),
        (lambda: Walks(6), {}, r"final observation is missing.*reset\(mask\)"),
        (lambda: IsaacLab(6), {"final_observation": "last"}, "the info has no 'last'"),
        (
            lambda: returning(4, lambda _: {"final_obs": {"clock": torch.zeros(2), "place": 0}}),
            {},
            r"final_observation",
        ),
        (lambda: returning(1, lambda reward: reward[:, None]), {}, r"reward: got the shape \(6, 1\).*declare a vector"),
        (lambda: returning(1, lambda reward: reward.double() * 1e300), {}, "reward: .*float32 cannot hold"),
        (lambda: returning(2, lambda _: False), {}, "terminated: got the bool"),
        (lambda: returning(3, lambda _: torch.arange(6) / 2), {}, r"truncated: .*bool cannot hold \(env 1\)"),
        (lambda: changed(step=lambda _: (1, 2, 3, 4)), {}, "step: returned the tuple"),
        (changed, {"schema": {"env_info": {"absent": rb.Array()}}}, "env_info.absent: is missing"),
        (lambda: Walks(6), {"final_observation": lambda mask: None}, "whole batch's observation"),
    ],
)
def test_a_fault_in_a_rollout_closes_the_sampler(make, options, message):
    sampler = rb.TensorSampler(make(), None, SPEC, seed=0, **options)
    with pytest.raises(rb.RLBuffersError, match=message):
        sampler.collect()
    with pytest.raises(rb.RLBuffersError, match="closed by an earlier"):
        sampler.collect()


def act(**parts):
    return lambda step: rb.Decision(torch.zeros(6, 2), **parts)


@pytest.mark.parametrize(
    ("policy", "schema", "message"),
    [
        (lambda step: torch.zeros(2), {}, r"action: got the shape \(2,\), but 6 environments need \(6, 2\)"),
        (lambda step: torch.full((6, 2), 0.5), {"action": rb.Array(2, "int64")}, "int64 cannot hold"),
        (lambda step: torch.full((6, 2), -1, dtype=torch.int8), {"action": rb.Array(2, "uint8")}, "uint8 cannot hold"),
        (lambda step: step.observation.place.mul_(2), {}, "changed step.observation.place in place"),
        (act(), {"state": rb.Array()}, "the policy returned none"),
        (act(state=torch.zeros(6)), {}, "state: .*Declare it"),
        (act(info=rb.Jagged(torch.zeros(6), [1] * 6)), {}, "policy_info: has no maximum"),
        (act(info={"loss": torch.zeros(())}), {}, "policy_info.loss: .*each row"),
        (act(info=rb.Padded(torch.zeros(6, 2), [3] * 6)), {}, "length outside"),
        (act(info=rb.Padded(torch.zeros(6, 3), [1] * 6)), {"policy_info": rb.Ragged((2,))}, r"need \(6, 2\)"),
    ],
)
def test_a_policys_mistakes(policy, schema, message):
    env = Gymnax(6)
    env.step = lambda action: Gymnax.step(env, action.float())
    with pytest.raises(rb.RLBuffersError, match=message):
        rb.TensorSampler(env, policy, SPEC, schema=schema).collect()


def test_a_rollout_that_is_too_long_is_refused():
    with pytest.raises(rb.ConfigError, match="at most"):
        rb.TensorSampler(Gymnax(1), None, rb.BatchSpec(1e7, 1))


def test_calls_that_are_refused_leave_the_sampler_as_it_was():
    with rb.TensorSampler(env := Gymnax(6), None, SPEC) as sampler:
        for call, message in [
            (sampler.stream, "Call collect"),
            (sampler.state_dict, "no saved state"),
            (lambda: sampler.load_state_dict({}), "no saved state"),
            (lambda: sampler.evaluate(3), "collect_episodes"),
            (lambda: sampler.reset(options=[{}]), "1 items for 6 environments"),
            (lambda: sampler.collect_episodes(2, seeds=[1]), "1 items for 2 episodes"),
            (lambda: sampler.collect_episodes(2, options=[1, 2]), "a dict for each"),
            (lambda: sampler.collect_episodes(1, seeds=[-1]), "at least 0"),
            (lambda: sampler.set_policy("greedy"), "policy must be"),
        ]:
            with pytest.raises(rb.ConfigError, match=message):
                call()
        assert (env.steps, len(env.resets)) == (0, 1)
        sampler.reset(options={"level": 2})
        assert sampler.collect().index == 0 and env.resets[-1] == (None, {"level": 2})


def test_closing_from_within_a_rollout_ends_it():
    sampler = sampler_for(Gymnax, policy=None, schema={})
    sampler.set_policy(lambda step: sampler.close() or torch.zeros(6, 2))
    with pytest.raises(rb.RLBuffersError, match="while it was at work"):
        sampler.collect()


def test_a_reward_that_is_not_finite_is_warned_of_once_and_spoils_only_its_episode():
    env = returning(1, lambda reward: reward.index_fill(0, torch.tensor(4), np.nan) if env.steps in (2, 17) else reward)
    with rb.TensorSampler(env, None, SPEC, seed=0) as sampler, pytest.warns(RuntimeWarning) as caught:
        episodes = [episode for _ in range(4) for episode in sampler.collect().episodes]
    assert len(caught) == 1 and "env 4 at step 1 of rollout 0 is nan" in str(caught[0].message)
    assert sum(np.isnan(episode.total_reward) for episode in episodes) == 2


def test_a_final_observation_that_the_reset_overwrote_is_warned_of():
    env = returning(4, lambda _: {"final_obs": env.observation})
    with pytest.warns(RuntimeWarning, match="clone its observation"):
        rb.TensorSampler(env, None, SPEC).collect()


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize(
    "make_env",
    [
        lambda: Gymnax(6),
        lambda: in_mode("SAME_STEP"),
        lambda: gym.wrappers.OrderEnforcing(IsaacLab(6)),
        lambda: gym.wrappers.OrderEnforcing(changed(IsaacLab, observation_space=BATCH, action_space=BATCH["place"])),
    ],
)
def test_the_other_samplers_point_to_this_one(make_env):
    with pytest.raises(Exception, match=r"needs rb\.TensorSampler"), rb.SerialSampler(make_env, None, SPEC) as sampler:
        sampler.collect()
