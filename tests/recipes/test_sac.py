"""SAC on tasks whose answers are known."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.recipes.matching import make_sac_agent
from rlbuffers.recipes.sac import Sac, replay_view
from rlbuffers.recipes.settings import SacSettings
from tests.recipes.test_replay_recipes import finish, network


class Dial(gymnasium.Env):
    """The best action is 3 for the observation 0, and 5 for 1, and pays 1. Only a time limit ends an episode."""

    observation_space, action_space = spaces.Discrete(2), spaces.Box(2, 6, (1, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(2))
        return self.shown, {}

    def step(self, action):
        return self.shown, 1 - (action.item() - 3 - 2 * self.shown) ** 2, False, True, {}


def test_the_density_of_an_action_is_that_of_a_squashed_normal():
    agent, inputs, noise = network(Dial(), make_sac_agent), torch.randn(9, 2), torch.randn(9, 1)
    mean, log_std = agent.actor(inputs)[0].chunk(2, 1)
    normal = torch.distributions.Normal(mean, log_std.exp())
    action, log_prob = agent.act(inputs, noise)
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_prob, squashed.log_prob(action), atol=1e-3, rtol=0)


def test_sac_finds_the_best_actions_and_their_values_through_time_limits():
    agent = network(Dial(), make_sac_agent)
    settings = SacSettings(steps=500, warmup=100, minibatch=32, learning_rate=1e-2, gamma=0.5, tau=0.2)
    with rb.SerialSampler(Dial, agent, rb.BatchSpec(1, 2), seed=0, sync="live") as sampler:
        replay = rb.Replay(sampler.schema, 2000, view=replay_view(settings, None), seed=0)
        losses = finish(Sac(sampler, agent, settings, replay), sampler)
        episodes = sampler.evaluate(20, policy=agent.eval())
    assert len(losses) == 500 - 98  # one for each step, from the rollout that ends the warm-up
    assert np.min([episode.total_reward for episode in episodes]) > 0.97
    # 1 / (1 - 0.5), less a little for the noise. If the time limit were taken for an end, it would be 1.
    values = agent.critics(agent.inputs(torch.arange(2)), torch.tensor([[-0.5], [0.5]]))
    assert values.flatten().tolist() == pytest.approx([1.9] * 4, abs=0.15)


class Needle(gymnasium.Env):
    """Two moves on a plane, paid only very near the goal. `info["hit"]` repeats the reward."""

    point = spaces.Box(-2, 2, (2,))
    observation_space = spaces.Dict(achieved_goal=point, desired_goal=point)
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.here, self.goal, self.steps = np.zeros(2), self.np_random.uniform(-1, 1, 2), 0
        return {"achieved_goal": self.here, "desired_goal": self.goal}, {}

    def step(self, action):
        self.here, self.steps = self.here + action, self.steps + 1
        reward = self.compute_reward(self.here, self.goal, None)
        return {"achieved_goal": self.here, "desired_goal": self.goal}, reward, False, self.steps == 2, {"hit": reward}

    def compute_reward(self, achieved, goal, info):
        return 1.0 * (np.linalg.norm(achieved - goal, axis=-1) < 0.15)
