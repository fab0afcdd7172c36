"""`Replay.extend` with whole episodes, vector rewards and a simulator that loses its final observations."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlbuffers as rb


class Countdown(gym.Env):
    """An episode lasts as many steps as its seed. It pays what is left, and 1."""

    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.left = seed if seed in range(1, 9) else 3
        return [self.left] * self.left, {}

    def step(self, action):
        self.left -= 1
        return [self.left] * self.left, np.array([self.left, 1.0]), self.left == 0, False, {}


@pytest.fixture(params=[8, None], ids=["padded", "jagged"])
def sampler(request):
    schema = {"observation": rb.Ragged((request.param,), "int64"), "reward": rb.Array((2,))}
    with rb.SerialSampler(Countdown, None, rb.BatchSpec(4, 2), schema=schema, seed=0) as opened:
        yield opened


def test_only_the_real_rows_of_whole_episodes_are_stored(sampler):
    rollout = sampler.collect_episodes(3, seeds=[2, 5, 1], max_steps=4)
    options = {"view": rb.Transitions(2, gamma=0.5), "selector": rb.Prioritized(1, eps=0)}
    replay, numbers = (
        rb.Replay({**sampler.schema, "number": rb.Array()}, 10, **options),
        np.arange(1.0, 13).reshape(4, 3),
    )
    keys = replay.extend(rollout, np.where(rollout.mask, numbers, np.nan), number=torch.as_tensor(numbers))
    assert ((keys >= 0) == rollout.mask).all() and (keys[~rollout.mask] == -1).all()
    data = replay.get(keys.T[rollout.mask.T])
    assert len(replay) == 7 and data.number.tolist() == [1, 4, 2, 5, 8, 11, 3]
    assert data.observation.length.tolist() == [2, 1, 5, 4, 3, 2, 1]
    assert data.next_observation.length.tolist() == [0, 0, 3, 2, 1, 1, 0]
    assert data.reward.tolist() == [[1, 1.5], [0, 1], [5.5, 1.5], [4, 1.5], [2.5, 1.5], [1, 1], [0, 1]]
    assert data.discount.tolist() == [0, 0, 0.25, 0.25, 0.25, 0.5, 0]
    drawn = replay.sample(20)
    assert drawn.probabilities == pytest.approx(drawn.data.number / 34)


@pytest.mark.parametrize(
    "view", [rb.Episodes(), rb.Windows(3, tails="all"), rb.Windows(4, across_episodes=True)], ids=repr
)
def test_vector_rewards_come_through_views_of_sequences(sampler, view):
    replay = rb.Replay(sampler.schema, 99, view=view)
    for rollout in (sampler.collect, lambda: sampler.collect_episodes(2, seeds=[2, 4]), sampler.collect):
        replay.extend(rollout())
    data = replay.get(replay.keys())
    assert (data.reward == np.stack([data.next_observation.length, data.mask], axis=-1)).all() and len(replay) == 22


class Clock:
    """Two environments that show a stack of the last two times. One is truncated every 3 steps, and one terminates."""

    num_envs = 2
    single_observation_space, single_action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t = 0
        return torch.tensor([[-1.0, 0.0]] * 2), {}

    def step(self, action):
        self.t = (self.t + 1) % 3
        ended = torch.tensor([[False, True], [True, False]]) & (self.t == 0)
        return torch.tensor([[self.t - 1.0, self.t]] * 2), torch.ones(2), *ended, {}


@pytest.mark.parametrize("frame_stack", [None, 2])
def test_a_simulators_lost_rows_are_unreachable(frame_stack):
    with rb.TensorSampler(Clock(), None, rb.BatchSpec(2, 2), final_observation=None) as sampler:
        replay = rb.Replay(sampler.schema, 99, view=rb.Transitions(3, gamma=1), frame_stack=frame_stack)
        keys = np.concatenate([replay.extend(sampler.collect()) for _ in range(3)])
    assert replay.stats()["unreachable"] == 2 and not np.isin(keys[2::3, 0], replay.keys()).any()
    cut, ended = replay.get(keys[[0, 1, 3, 4], 0]), replay.get(keys[:, 1])
    assert cut.reward.tolist() == [2, 1] * 2 and cut.truncated.all() and (cut.next_observation == [1, 2]).all()
    assert ended.reward.tolist() == [3, 2, 1] * 2 and not ended.discount.any()
