"""Rewards with several objectives, in samplers, `VectorEnv` and logs."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import rlbuffers as rb
from tests.sampling.kit import SAMPLERS, as_bytes

pytestmark = pytest.mark.usefixtures("nothing_is_left")


class Undeclared(gym.Env):
    """Pays [1, step, -0.1], in episodes of 2 to 5 steps. It observes [episode, step]."""

    observation_space, action_space, episode = gym.spaces.Box(0, 1e9, (2,)), gym.spaces.Discrete(2), 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps, self.length = self.episode + 1, 0, self.np_random.integers(2, 6)
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.steps += 1
        observation = np.array([self.episode, self.steps], np.float32)
        return observation, np.array([1, self.steps, -0.1]), bool(self.steps == self.length), False, {}


class Objectives(Undeclared):
    reward_space = gym.spaces.Box(-np.inf, np.inf, (3,))


class Summed(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, float(reward.sum()), *rest


def wrapped():
    return gym.wrappers.TimeLimit(Objectives(), 100)


def vector(mode, partial_resets=True):
    env = rb.VectorEnv([wrapped] * 2, workers=1, autoreset_mode=mode, start_method="fork")
    env.resets_partially = partial_resets
    return env


def policy(step):
    return (step.prev_reward[:, 1] % 2).astype(np.int64)


def check(rollout):
    samples, mask = rollout.samples, rollout.mask
    steps = samples.observation[..., 1] + 1
    expected = np.stack([np.ones_like(steps), steps, np.full_like(steps, -0.1)], -1)
    assert samples.reward.dtype == np.float32 and (samples.reward[mask] == expected[mask]).all()
    assert (samples.action == (steps - 1) % 2).all() and (rollout.inputs().prev_reward[..., 1] == steps - 1).all()
    assert rollout.episodes
    for _, length, total in rollout.episodes:
        assert total.tolist() == [length, length * (length + 1) / 2, sum([-0.1] * length)]


@pytest.mark.parametrize(
    ("kind", "make_env", "schema"),
    [
        ("serial", Undeclared, {"reward": rb.Array((3,))}),
        *((kind, wrapped, None) for kind in ("cpu2", "gpu-groups", "gpu-ready")),
        *(("serial", partial(vector, mode), None) for mode in ("NextStep", "SameStep")),
        ("serial", partial(vector, "NextStep", False), None),
    ],
)
def test_every_path_keeps_each_objective(kind, make_env, schema):
    with SAMPLERS[kind](make_env, policy, rb.BatchSpec(7, 4), schema=schema, seed=0) as sampler:
        assert sampler.schema["reward"] == rb.Array((3,))
        for _ in range(3):
            check(sampler.collect())
        check(sampler.collect_episodes(5))
        assert all(total[0] == length for _, length, total in sampler.evaluate(3))


def test_a_saved_state_holds_the_running_totals_and_a_streams_rollout():
    def make(make_env=Objectives, policy=policy):
        return rb.SerialSampler(make_env, policy, rb.BatchSpec(7, 4), seed=0)

    with make() as sampler, make() as resumed, make(lambda: Summed(Objectives()), None) as scalar:
        next(sampler.stream())
        state = sampler.state_dict()
        assert resumed.load_state_dict(state).exact
        for _ in range(2):
            check(rollout := resumed.collect())
            assert as_bytes(rollout.samples) == as_bytes(sampler.collect().samples)
        with pytest.raises(rb.ConfigError, match="reward"):
            scalar.load_state_dict(state)


def test_a_wrapper_that_adds_the_objectives_up_still_gives_numbers_from_untouched_environments():
    with rb.SerialSampler(lambda: Summed(Objectives()), None, rb.BatchSpec(2, 3)) as sampler:
        samples = sampler.collect().samples
        assert "reward" not in sampler.schema and samples.reward.shape == (2, 3)
        assert (samples.observation[0, :, 0] == 1).all()
    with rb.VectorEnv([lambda: Summed(Objectives())] * 2, workers=1, start_method="fork") as envs:
        envs.reset()
        assert envs.step(np.zeros(2, int))[1].shape == (2,)


def test_an_environment_that_cannot_be_copied_is_tried_itself():
    def locked():
        env = Objectives()
        env.numbers = (x for x in ())
        return env

    with rb.SerialSampler(locked, policy, rb.BatchSpec(7, 2)) as sampler:
        check(sampler.collect())


def test_a_vector_env_gives_a_row_for_each_environment():
    with rb.VectorEnv([Undeclared] * 2, workers=1, start_method="fork", schema={"reward": rb.Array((3,))}) as envs:
        envs.reset(seed=0)
        rewards = [envs.step(np.zeros(2, int))[1] for _ in range(6)]
    assert rewards[0].tolist() == [[1, 1, -0.1]] * 2 and [0, 0, 0] in np.concatenate(rewards).tolist()


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (None, r"rb.Array\(\(k,\)\)"),
        ({"reward": rb.Array((2,))}, "Return 2 numbers"),
        ({"reward": rb.Array((3,), "int64")}, "float32"),
        ({"reward": rb.Ragged((3,))}, "float32"),
    ],
)
def test_a_reward_that_does_not_fit_is_refused(schema, words):
    with (
        pytest.raises(rb.SchemaError, match=words),
        rb.SerialSampler(Undeclared, None, (2, 2), schema=schema) as sampler,
    ):
        sampler.collect()


def test_a_log_counts_real_steps_and_each_objective(tmp_path):
    with (
        rb.SerialSampler(Objectives, policy, rb.BatchSpec(7, 4), seed=0) as sampler,
        rb.RunLog(tmp_path / "run") as log,
    ):
        log.add(rollout := sampler.collect_episodes(6))
        row = log.write()
    assert row["Diagnostics/CumSteps"] == rollout.mask.sum() < rollout.mask.size
    assert row["Return0Average"] == row["LengthAverage"]
    assert row["ReturnAverage"] == pytest.approx(rollout.samples.reward.sum() / 6)
