"""Ordinary mistakes around a sampler, each of which must be named together with its way out."""

import traceback
import warnings
from collections import namedtuple

import gymnasium as gym
import numpy as np
import pytest

import rlbuffers as rb

KINDS = [rb.SerialSampler, rb.CpuSampler]


class Counting(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self, bad_steps=()):
        self.t, self.bad_steps = 0, bad_steps

    def reset(self, *, seed=None, options=None):
        return np.array([self.t], np.float32), {}

    def step(self, action):
        reward, self.t = np.nan if self.t in self.bad_steps else 1.0, self.t + 1
        return np.array([self.t], np.float32), reward, False, False, {}


def make(kind, *arguments, **options):
    return kind(*arguments, **options, **({} if kind is rb.SerialSampler else {"start_method": "fork"}))


def whole_text(error):
    return "".join(traceback.format_exception_only(error))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("vector", [False, True])
def test_a_nan_reward_is_told_once_with_its_environment(kind, vector):
    factories = [Counting, lambda: Counting((2, 8))]
    make_env = (lambda: gym.vector.SyncVectorEnv(factories)) if vector else factories
    with make(kind, make_env, None, rb.BatchSpec(6, 2)) as sampler, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        replay = rb.Replay(sampler.schema, 100, view=rb.Transitions(3))
        for _ in range(2):
            replay.extend(sampler.collect())
        assert [(warning.filename, warning.category) for warning in told] == [(__file__, RuntimeWarning)]
        assert "env 1 at step 2 of rollout 0 is nan" in str(told[0].message)
        rollout = sampler.collect()
        rollout.samples.reward[3, 0] = np.inf  # as a normaliser might
        rb.Replay(sampler.schema, 100).extend(rollout)
        assert "env 0 at step 3 of this write is inf" in str(told[1].message)


class OldGym(Counting):
    def reset(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, {}


class OldGymWithSeeds(OldGym):
    def reset(self, seed=None, options=None):
        return super().reset()


class OldStep(Counting):
    step = OldGym.step


class DmEnv:
    def observation_spec(self): ...

    def action_spec(self): ...

    def reset(self):
        return namedtuple("TimeStep", "step_type reward discount observation")(0, None, None, 0.0)

    def step(self, action):
        return self.reset()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("make_env", "schema", "interface", "in_the_caller"),
    [
        (OldGym, None, "old gym", TypeError),
        (lambda: gym.wrappers.TimeLimit(OldGym(), 9), None, "old gym", TypeError),
        (OldGymWithSeeds, None, "old gym", rb.SchemaError),
        (OldStep, None, "old gym", rb.SchemaError),
        (lambda: gym.wrappers.TimeLimit(OldStep(), 9), None, "old gym", ValueError),
        (DmEnv, None, "dm_env", rb.SchemaError),
        (DmEnv, {"observation": rb.Array(), "action": rb.Array()}, "dm_env", TypeError),
    ],
)
def test_another_interface_is_named_with_its_converter(kind, make_env, schema, interface, in_the_caller):
    expected = in_the_caller if kind is rb.SerialSampler or in_the_caller is rb.SchemaError else rb.WorkerError
    with pytest.raises(expected) as caught, make(kind, make_env, None, (2, 2), schema=schema) as sampler:
        sampler.collect()
    assert f"the {interface} interface" in whole_text(caught.value) and "shimmy" in whole_text(caught.value)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["array", "padded", "list"])
def test_an_info_that_outgrows_the_trial_call_says_how_to_declare_it(kind, form):
    def policy(step):
        n, tokens = len(step.first), 1 + int(step.observation.max())
        values = np.ones((n, tokens), np.float32)
        info = {"array": values, "padded": rb.Padded(values, np.full(n, tokens)), "list": list(values)}[form]
        return rb.Decision(np.zeros(n, np.int64), {"log_prob": info})

    advice = r"one trial call.*schema=\{'policy_info': \{'log_prob': rb.Ragged\("
    with pytest.raises(rb.SchemaError, match=advice), make(kind, Counting, policy, (3, 2)) as sampler:
        sampler.collect()
    with make(kind, Counting, policy, (3, 2), schema={"policy_info": {"log_prob": rb.Ragged((9,))}}) as sampler:
        assert sampler.collect().samples.policy_info.log_prob.length[:, 0].tolist() == [1, 2, 3]


def test_so_does_an_observation_that_outgrows_the_first():
    observe = lambda observation, _: np.zeros(2 + int(observation[0]))  # noqa: E731
    with pytest.raises(rb.SchemaError, match=r"observe's first result.*schema=\{'observation': rb.Ragged\("):
        rb.SerialSampler(Counting, None, (3, 2), observe=observe).collect()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("streaming", [False, True])
def test_minibatches_end_with_their_rollout(kind, streaming):
    with make(kind, Counting, None, rb.BatchSpec(4, 2)) as sampler:
        collect = sampler.stream().__next__ if streaming else sampler.collect
        rollout = collect()
        trees = rollout.samples, {"x": rb.to_torch(rollout.samples.observation), "y": np.zeros((4, 2))}
        stale = [rb.minibatches(tree, 2) for tree in trees]
        next(stale[0])
        kept = [rb.minibatches(tree, 8) for tree in (rollout.copy().samples.observation, trees[1]["x"].clone())]
        current = rb.minibatches(collect().samples.observation, 8)
    for batches in stale:
        with pytest.raises(rb.RLBuffersError, match=r"Rollout 0 is gone.*rollout.copy\(\)"):
            next(batches)
    assert [next(batches).max() for batches in (*kept, current)] == [3, 3, 7]


def test_state_dict_takes_no_word_for_a_switch():
    with rb.SerialSampler(Counting, None, (1, 1)) as sampler, pytest.raises(rb.ConfigError, match="True or False"):
        sampler.state_dict(environments="no")
