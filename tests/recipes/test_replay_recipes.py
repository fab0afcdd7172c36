"""DQN and cloning on tasks whose answers are known."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.recipes.cloning import Cloning
from rlbuffers.recipes.demonstrations import Demonstrations
from rlbuffers.recipes.dqn import Dqn
from rlbuffers.recipes.matching import make_agent, make_q_agent
from rlbuffers.recipes.routing import Routing
from rlbuffers.recipes.settings import CloningSettings, DqnSettings
from tests.recipes.test_agents import MAXIMA, Aim


def network(env, make=make_agent, **maxima):
    torch.manual_seed(0)
    schema = {part: rb.schema_from_space(getattr(env, f"{part}_space"), **maxima) for part in ("observation", "action")}
    return make(schema, env.observation_space, env.action_space, 32, 2)


def finish(learner, sampler):
    losses = []
    while not learner.finished:
        losses += learner.learn(sampler.collect())
    return losses


class Fork(gymnasium.Env):
    """Action 5 pays 1 and stays, until a time limit of 3 steps. Action 6 pays `prize` and ends the episode."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2, start=5)
    prize = 1.5

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 1, {5: 1.0, 6: self.prize}[int(action)], action == 6, action == 5 and self.steps == 3, {}


@pytest.mark.parametrize("n_step", [1, 3])
def test_dqn_finds_the_true_values_through_time_limits(n_step):
    agent = network(Fork(), make_q_agent)
    own = {"updates": 16, "warmup": 0, "capacity": 200, "epsilon": 0.02, "target_every": 16, "n_step": n_step}
    settings = DqnSettings(steps=2560, gamma=0.5, learning_rate=1e-2, minibatch=32, reward_scale=2, **own)
    with rb.SerialSampler(Fork, agent, rb.BatchSpec(8, 8), seed=0) as sampler:
        learner = Dqn(sampler, agent, settings)
        finish(learner, sampler)
    # Staying is worth 1 / (1 - 0.5); if the time limit were taken for an end, it would be worth less than 1.75.
    assert (agent.q_values(torch.arange(2)) / 2).flatten().tolist() == pytest.approx([2, 1.5, 2, 1.5], abs=0.06)
    assert learner.replay.selector.beta == pytest.approx(1, abs=0.02) and agent.epsilon == pytest.approx(0.02)
    assert np.ptp(learner.replay.sample(64).probabilities) > 0


def test_a_nan_reward_stops_the_learner_before_it_reaches_the_weights(monkeypatch):
    monkeypatch.setattr(Fork, "prize", np.nan)
    agent = network(Fork(), make_q_agent)
    with rb.SerialSampler(Fork, agent, rb.BatchSpec(8, 8), seed=0) as sampler, pytest.raises(rb.RLBuffersError):
        finish(Dqn(sampler, agent, DqnSettings(steps=64, warmup=0)), sampler)
    assert all(parameter.isfinite().all() for parameter in agent.parameters())


def test_cloning_learns_box_actions_and_matches_fields_by_name():
    env, agent = Aim(), network(Aim())
    observation = {"switch": rb.Array((), "int8"), "reading": rb.Array((1, 1), "float64")}  # not the space's order
    dataset = rb.Table({"action": rb.Array((1,), "float64"), "observation": observation}, 500)
    dataset.extend([{"observation": env.reset(seed=seed)[0], "action": [env.best]} for seed in range(500)])
    with rb.SerialSampler(Aim, agent, rb.BatchSpec(1, 16), seed=0) as sampler:
        shown = Demonstrations(dataset, sampler.schema, env.observation_space, env.action_space)
        finish(Cloning(sampler, agent, CloningSettings(steps=32768, minibatch=64, learning_rate=1e-2), shown), sampler)
        episodes = sampler.evaluate(100, policy=agent.eval())
    assert np.mean([episode.total_reward for episode in episodes]) > -0.1  # ignoring either input scores -0.5


@pytest.mark.parametrize("maxima", [MAXIMA, {}])
def test_cloning_learns_a_graph_policy_from_a_dataset_with_other_maxima(maxima):
    def stay(step):
        return step.observation.positions

    with rb.SerialSampler(Routing, stay, rb.BatchSpec(10, 8), seed=0, maxima={**MAXIMA, "max_nodes": 30}) as sampler:
        dataset = rb.Replay(sampler.schema, 200)
        dataset.extend(sampler.collect())
    env, agent = Routing(), network(Routing(), **maxima)
    with rb.SerialSampler(Routing, agent, rb.BatchSpec(4, 8), seed=1, maxima=maxima) as sampler:
        shown = Demonstrations(dataset, sampler.schema, env.observation_space, env.action_space)
        settings = CloningSettings(steps=2560, updates=40, minibatch=16, learning_rate=2e-2)
        finish(Cloning(sampler, agent, settings, shown), sampler)
        agent.eval()
        samples = sampler.collect().copy().samples
    assert (rb.pack(samples.action).values == rb.pack(samples.observation.positions).values).mean() > 0.9
