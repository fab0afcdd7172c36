import pickle
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.core.tree import merge_axes
from rlbuffers.recipes.distributions import Gaussian, Shifted
from rlbuffers.recipes.matching import make_agent
from rlbuffers.recipes.ppo import Ppo
from rlbuffers.recipes.routing import Routing
from rlbuffers.recipes.settings import PpoSettings

MAXIMA = {"max_nodes": 20, "max_edges": 94, "max_length": 4}


def agent_for(env, **maxima):
    torch.manual_seed(0)
    schema = {part: rb.schema_from_space(getattr(env, f"{part}_space"), **maxima) for part in ("observation", "action")}
    return make_agent(schema, env.observation_space, env.action_space, 16, 2)


def opinionated(agent):
    """A new agent is nearly uniform, which would hide a mistake in its logits."""
    with torch.no_grad():
        for parameter in agent.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return agent


def routing_rollout(policy, kind=rb.SerialSampler, maxima=MAXIMA):
    with kind(Routing, policy, rb.BatchSpec(12, 6), seed=0, maxima=maxima) as sampler:
        return sampler.collect().copy()


@pytest.mark.parametrize("maxima", [MAXIMA, {}])
def test_every_sampler_takes_the_same_actions(maxima):
    agent = opinionated(agent_for(Routing(), **maxima))
    expected = routing_rollout(agent, maxima=maxima).samples
    for kind in (partial(rb.CpuSampler, workers=2), partial(rb.GpuSampler, workers=2, device="cpu", groups=2)):
        samples = routing_rollout(agent, kind, maxima).samples
        np.testing.assert_array_equal(samples.action.values, expected.action.values)
        np.testing.assert_allclose(samples.policy_info.log_prob, expected.policy_info.log_prob, atol=1e-4)


def test_padding_changes_neither_probabilities_nor_values():
    agent = opinionated(agent_for(Routing(), **MAXIMA))
    samples = routing_rollout(agent, maxima={"max_nodes": 31, "max_edges": 150, "max_length": 7}).samples
    for batch in rb.minibatches(samples, 1, seed=0, trim=True):  # so without any padding
        distribution, value = agent.distribution_and_value(batch.observation)
        torch.testing.assert_close(distribution.log_prob(batch.action), batch.policy_info.log_prob, atol=1e-4, rtol=0)
        torch.testing.assert_close(value, batch.policy_info.value, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(agent.value(batch), value)


@pytest.mark.parametrize("maxima", [MAXIMA, {}, {"max_nodes": 20, "max_length": 4}])
@pytest.mark.parametrize("which", ["learned", "random"])
def test_vehicles_keep_to_the_roads(which, maxima):
    agent = opinionated(agent_for(Routing(), **maxima))
    samples, moves = routing_rollout(agent if which == "learned" else agent.random_policy, maxima=maxima).samples, []
    for index in np.ndindex(12, 6):
        observation, action = rb.unpad(samples.observation[index]), rb.unpad(samples.action[index])
        taken = np.stack([observation["positions"], action], 1).tolist()
        assert all(move in observation["graph"]["links"].tolist() for move in taken)
        moves += [a != b for a, b in taken]
    assert 0.3 < np.mean(moves) < 1


def graph_schema(task, nodes, edges, length):
    graph = rb.Graph(rb.Array((2,)), rb.Array((1,)), max_nodes=nodes, max_edges=edges)
    if task == "positions":
        moves = rb.Ragged((length,), "int64")
        return {"observation": {"graph": graph, "positions": moves}, "action": moves}
    return {
        "observation": {"graph": graph, "legal": rb.Ragged((length, 2), "int64")},
        "action": rb.Array((1,), "int64"),
    }


def odd_step(task, rng):
    """A graph that may have repeated links, nodes with none, or no choice, and an action that may be illegal."""
    nodes, edges, length = rng.integers(1, 6), rng.integers(9), rng.integers(4)
    links, picked = rng.integers(nodes, size=(edges, 2)), rng.integers(nodes, size=length)
    graph = {"nodes": rng.normal(size=(nodes, 2)), "edges": rng.normal(size=(edges, 1)), "links": links}
    if task == "positions":
        return {"observation": {"graph": graph, task: picked}, "action": rng.integers(nodes, size=length)}
    return {
        "observation": {"graph": graph, task: np.c_[picked, 7 + np.arange(length)]},
        "action": [rng.integers(7, 10)],
    }


@pytest.mark.parametrize("maxima", [(None, None, None), (20, None, 4), (None, 9, 4), (20, 9, None)])
@pytest.mark.parametrize("task", ["positions", "legal"])
def test_a_network_is_one_function_with_maxima_and_without(task, maxima):
    rng = np.random.default_rng(0)
    steps = [odd_step(task, rng) for _ in range(40)]

    def results(schema):
        torch.manual_seed(0)
        agent, batch = opinionated(make_agent(schema, None, None, 16, 2)), rb.to_torch(rb.collate(schema, steps))
        distribution, value = agent.distribution_and_value(batch.observation)
        outputs = torch.stack([distribution.log_prob(batch.action), distribution.entropy(), value])
        mode = distribution.mode
        gradients = torch.autograd.grad(outputs.sum(), list(agent.parameters()))
        return outputs, rb.pack(mode).values if task == "positions" else mode, gradients

    expected = results(graph_schema(task, 20, 9, 4))
    torch.testing.assert_close(results(graph_schema(task, *maxima)), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("task", ["positions", "legal"])
def test_with_maxima_nothing_is_read_back_from_the_device(task):
    """CUDA graphs require it, and a tensor on the meta device has no values to read."""
    schema, rng = graph_schema(task, 20, 9, 4), np.random.default_rng(0)
    observation = rb.to_torch(rb.collate(schema, [odd_step(task, rng) for _ in range(3)]).observation, "meta")
    agent = make_agent(schema, None, None, 16, 2).to("meta").eval()
    assert agent(rb.Step(observation, *[None] * 6)).info["log_prob"].shape == (3,)


def test_scoring_every_node_as_a_gpu_does_gives_what_scoring_the_linked_ones_does(monkeypatch):
    schema, rng = graph_schema("positions", 20, 9, 4), np.random.default_rng(0)
    batch = rb.to_torch(rb.collate(schema, [odd_step("positions", rng) for _ in range(40)]))
    agent = opinionated(make_agent(schema, None, None, 16, 2))
    expected = agent.distribution_and_value(batch.observation)[0].log_prob(batch.action)
    monkeypatch.setattr("rlbuffers.recipes.graph_agents.is_on_host", lambda tensor: False)
    torch.testing.assert_close(agent.distribution_and_value(batch.observation)[0].log_prob(batch.action), expected)


def test_distributions_agree_with_torch_and_draw_as_they_say():
    count = 20_000
    step = rb.Step(*[None] * 6, torch.from_numpy(np.random.default_rng(0).integers(2**63, size=count)))

    logits, mask = torch.tensor([0.0, 9.0, 1.0, 2.0]), torch.tensor([True, False, True, True])
    ours = Shifted(rb.Categorical(logits.expand(count, 4), mask.expand(count, 4)), 5)
    theirs, drawn = torch.distributions.Categorical(logits=logits.where(mask, -torch.inf)), ours.sample(step)
    torch.testing.assert_close((drawn - 5).bincount() / count, theirs.probs, atol=0.015, rtol=0)
    torch.testing.assert_close(ours.log_prob(drawn), theirs.log_prob(drawn - 5))
    torch.testing.assert_close(ours.entropy()[0], theirs.entropy())
    assert ours.mode[0] == 8

    mean, log_std = torch.tensor([1.0, -2.0]), torch.tensor([0.0, -1.0])
    ours, theirs = Gaussian(mean.expand(count, 2), log_std), torch.distributions.Normal(mean, log_std.exp())
    drawn = ours.sample(step)
    torch.testing.assert_close((drawn.mean(0), drawn.std(0)), (mean, log_std.exp()), atol=0.03, rtol=0)
    torch.testing.assert_close(ours.log_prob(drawn), theirs.log_prob(drawn).sum(1))
    torch.testing.assert_close(ours.entropy()[0], theirs.entropy().sum())


class Aim(gymnasium.Env):
    """One step, whose best action is 10 plus a large reading, rescaled, whose sign a switch flips."""

    observation_space = spaces.Dict(reading=spaces.Box(900, 1100, (1, 1)), switch=spaces.Discrete(2, start=3))
    action_space = spaces.Box(8, 12, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        target, switch = self.np_random.uniform(-1, 1), self.np_random.integers(2)
        self.best = 10 + (target if switch else -target)
        self.observation = {"reading": np.float32([[1000 + 100 * target]]), "switch": 3 + switch}
        return self.observation, {}

    def step(self, action):
        return self.observation, -abs(action[0] - self.best), True, False, {}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "space", [*(spaces.Box(8, 14, shape) for shape in [(), (3,), (2, 2)]), spaces.Discrete(5, start=2)]
)
def test_numpy_acts_as_the_agent_does_and_follows_its_training(space, training):
    env = Aim()
    env.action_space = space
    agent = agent_for(env).train(training)
    policy, schema = agent.cpu_policy(), rb.schema_from_space(env.observation_space)
    observation = rb.collate(schema, [env.reset(seed=seed)[0] for seed in range(50)])
    opinionated(agent).update_normalization(observation[None, :20])
    observation.reading[0] = 1e6  # which is clipped
    step = rb.Step(observation, *[None] * 5, np.arange(50))
    decision, expected = policy(step._rewound()), agent(rb.to_torch(step)._rewound())
    torch.testing.assert_close(rb.to_torch(tuple(decision)), tuple(expected), atol=1e-4, rtol=1e-4)


def test_the_policy_in_numpy_needs_no_torch():
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); sys.exit('torch' in sys.modules)"
    policy = pickle.dumps(agent_for(Aim()).cpu_policy())
    assert subprocess.run([sys.executable, "-c", code], input=policy).returncode == 0


def test_a_layer_of_the_actor_and_the_critic_is_a_tanh_layer():
    layer, inputs = opinionated(agent_for(Aim())).bodies[1], torch.randn(2, 5, 16) * 3
    torch.testing.assert_close(layer(inputs), torch.tanh(inputs @ layer.weight + layer.bias))


@pytest.mark.parametrize(("maxima", "bucket"), [(MAXIMA, True), (MAXIMA, False), ({}, True)])
def test_ppo_puts_padded_graphs_of_like_size_together_if_asked(maxima, bucket, monkeypatch):
    sizes, agent = [], agent_for(Routing(), **maxima)
    monkeypatch.setattr("rlbuffers.recipes.ppo.ppo_loss", lambda *given: sizes.append(given[-1][0].graph.nodes.length))
    with rb.SerialSampler(Routing, agent, rb.BatchSpec(3, 16), seed=0, maxima=maxima) as sampler:
        rollout, learner = sampler.collect(), Ppo(sampler, agent, PpoSettings(epochs=1, minibatch=12, bucket=bucket))
        learner.gradient_step = lambda loss: 0.0
        list(learner.learn(rollout))
        everything = sorted(rollout.samples.observation.graph.nodes.length.ravel())
    seen = [size for batch in sorted(sorted(each.tolist()) for each in sizes) for size in batch]
    assert sorted(seen) == everything and (seen == everything) == (bucket and bool(maxima))


@pytest.mark.parametrize("overlap", [False, True])
def test_ppo_learns_box_actions_from_a_dict_of_unscaled_arrays(overlap):
    agent = agent_for(Aim())
    with rb.SerialSampler(Aim, agent, rb.BatchSpec(8, 64), seed=0, clip_actions=True) as sampler:
        learner, losses = Ppo(sampler, agent, PpoSettings(steps=20 * 512, learning_rate=1e-2, overlap=overlap)), []
        while not learner.finished:
            losses.append(list(learner.learn(learner.collect(sampler))))
        episodes = sampler.evaluate(100, policy=agent.eval())
    assert [len(each) for each in losses] == [8] * 20
    assert np.mean([episode.total_reward for episode in episodes]) > -0.2  # ignoring either input scores -0.5


def test_ppo_clips_around_the_present_policy_and_discounts_what_that_would_not_do(monkeypatch):
    batches, agent = [], agent_for(Aim())
    monkeypatch.setattr("rlbuffers.recipes.ppo.ppo_loss", lambda *arguments: batches.append(arguments[-1]))
    with rb.SerialSampler(Aim, agent, rb.BatchSpec(3, 5), seed=0) as sampler:
        rollout, learner = sampler.collect(), Ppo(sampler, opinionated(agent), PpoSettings(epochs=1))
        learner.gradient_step, samples = lambda loss: 0.0, rb.to_torch(merge_axes(rollout.samples))
        distribution, value = agent.distribution_and_value(samples.observation)
        present = distribution.log_prob(samples.action)
        list(learner.learn(rollout))
    ((_, action, log_prob, advantage, target),) = batches
    rows = (action == samples.action.T).int().argmax(1)
    weight = (present - samples.policy_info.log_prob).exp().clamp(max=2)
    assert weight.min() < 0.9
    torch.testing.assert_close(log_prob, present[rows])
    torch.testing.assert_close(target, samples.reward[rows])  # an episode is one step
    error = samples.reward - value
    torch.testing.assert_close(advantage, (weight * (error - error.mean()) / error.std(correction=0))[rows])


def test_the_input_statistics_are_those_of_every_rollout_so_far():
    agent = agent_for(gymnasium.make("CartPole-v1"))
    seen = np.random.default_rng(0).normal([[[[0.0]]], [[[5.0]]], [[[-2.0]]]], 2, (3, 5, 7, 4)).astype(np.float32)
    for observations in seen:
        agent.update_normalization(observations)
    np.testing.assert_allclose(agent.inputs.mean, merge_axes(seen, 3).mean(0), rtol=1e-4)
    np.testing.assert_allclose(agent.inputs.variance, merge_axes(seen, 3).var(0), rtol=1e-4)


@pytest.mark.parametrize(
    ("observation", "action", "reason"),
    [
        (spaces.Dict(mission=spaces.Text(9)), spaces.Discrete(2), "observation.mission varies in size"),
        (spaces.Box(0, 1, (2,)), spaces.MultiBinary(2), "action space is a MultiBinary"),
        (Routing().observation_space, spaces.Discrete(2), "a list of up to 4 nodes"),
    ],
)
def test_a_task_that_no_network_suits_is_told_why(observation, action, reason):
    env = gymnasium.Env()
    env.observation_space, env.action_space = observation, action
    with pytest.raises(rb.ConfigError, match=f"No built-in network suits.*{reason}"):
        agent_for(env, **MAXIMA)


def test_a_field_with_no_maximum_does_not_pass_for_one_of_fixed_size():
    with pytest.raises(rb.ConfigError, match=r"observation\.mission varies in size"):
        make_agent({"observation": {"mission": rb.Text()}, "action": rb.Array((), "int64")}, None, spaces.Discrete(2))
