"""GRPO's transformer, its task and its advantages."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.recipes.grpo import Grpo, TokenAgent
from rlbuffers.recipes.packing_list import END, PackingList
from rlbuffers.recipes.settings import GrpoSettings


def test_the_packing_list_pays_for_a_reply_up_to_its_first_mistake():
    env = PackingList(items=9, turns=3)
    first = env.reset(seed=1)[0][0]
    conversation, *outcome, _ = env.step(np.array([first, END]))
    second = conversation[-2]
    assert conversation.tolist() == [first, END, first, END, second, END] and outcome == [1, False, False]
    third = env.step(np.array([first, second, END]))[0][-2]
    assert env.step(np.array([first, second, third, END]))[1:3] == (1, True)
    for reply, reward in (([first, second % 9 + 1, END], 1 / 3), ([first, second], 2 / 3), ([], 0)):
        env.reset(seed=1), env.step(np.array([first, END]))
        assert env.step(np.array(reply, np.int64))[1:3] == (pytest.approx(reward), True)


class Chat(gymnasium.Env):
    """Prompts of 0 to 9 tokens, for 1 to 3 turns. A reply that starts with 2 earns 1, beside what the seed decides."""

    observation_space = action_space = spaces.Sequence(spaces.Discrete(4), stack=True)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.luck = self.np_random.integers(1, 4), 1000 * self.np_random.random()
        return self.prompt(), {}

    def prompt(self):
        return self.np_random.integers(4, size=self.np_random.integers(10))

    def step(self, action):
        self.left -= 1
        return self.prompt(), self.luck + (action[0] == 2), bool(self.left == 0), False, {}


def test_one_pass_gives_the_log_probabilities_that_writing_recorded():
    torch.manual_seed(0)
    agent = TokenAgent(4, 8, 2, max_reply=5)
    torch.nn.init.normal_(agent.head[1].weight, std=0.5)  # far from uniform, so that a wrong place shows
    with rb.SerialSampler(Chat, agent, rb.BatchSpec(1, 5), seed=0) as sampler:
        rollout = sampler.collect_episodes(8, repeats=3)
    samples = rb.to_torch(rollout.samples[rollout.mask])
    log_prob = agent.distribution(samples.observation, samples.action).log_prob(samples.action)
    torch.testing.assert_close(log_prob.values, samples.policy_info.log_prob.values)
    replies = [rb.unpad(rollout.samples.action[t, b]).tolist() for t, b in np.argwhere(rollout.mask)]
    assert all(END not in reply[:-1] and (reply[-1] == END or len(reply) == 5) for reply in replies)
    assert {1, 5} <= set(map(len, replies)) and samples.observation.length.min() == 0


def test_groups_cancel_luck_that_is_a_thousand_times_the_reward():
    torch.manual_seed(0)
    agent = TokenAgent(4, 8, 1, max_reply=1)
    settings = GrpoSettings(steps=1000, groups=4, repeats=8, learning_rate=5e-2)
    with rb.SerialSampler(Chat, agent, rb.BatchSpec(1, 32), seed=0) as sampler:
        learner, steps = Grpo(sampler, agent, settings), 0
        while not learner.finished:
            rollout = learner.collect(sampler)
            steps += sum(episode.length for episode in rollout.episodes)
            list(learner.learn(rollout))
    assert learner.steps == steps and (rollout.samples.action.values == 2).mean() > 0.9
