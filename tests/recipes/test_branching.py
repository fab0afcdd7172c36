"""The auctions, the network that branches in them, and its learner."""

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.cli.config import load_config
from rlbuffers.cli.main import main
from rlbuffers.recipes.auctions import CONTAINS, EXPERT, SCHEMA, Auctions
from rlbuffers.recipes.branching import Branching, BranchingAgent
from rlbuffers.recipes.settings import BranchingSettings
from tests.cli.commands import CONFIGS, row, sets

pytest.importorskip("gyozas")
CONFIG = str(CONFIGS / "branching.toml")
VALUE, FRACTION = 8, 9  # among a variable's features


@pytest.fixture
def env():
    with Auctions(bids=50) as auctions:
        yield auctions


def test_a_seed_of_any_size_fixes_the_auctions_whatever_is_played(env):
    def auctions(seed, action):
        found = []
        for given in (seed, None, None):
            found.append(env.reset(seed=given)[0]["graph"]["nodes"]["variable"].tolist())
            env.step(action)
        return found

    first = auctions(2**63, 0)
    assert first == auctions(2**63, EXPERT) != auctions(1, 0) and first[0] != first[1]


@pytest.mark.parametrize("seed", range(3))
def test_candidates_and_links_point_at_their_variables_and_the_return_is_minus_the_nodes(env, seed):
    (observation, _), total, done = env.reset(seed=seed), 0, False
    model, rng = env._solver.model, np.random.default_rng(seed)
    while not done:
        variables, candidates = observation["graph"]["nodes"]["variable"], observation["candidates"]
        assert set(np.flatnonzero((variables[:, [VALUE, FRACTION]] > 1e-5).all(1))) == set(candidates)
        pairs = [[i, column.getLPPos()] for i, own in enumerate(model.getLPRowsData()) for column in own.getCols()]
        assert sorted(observation["graph"]["links"][CONTAINS].tolist()) == sorted(pairs)
        action = rng.integers(len(candidates))
        observation, reward, done, _, info = env.step(action)
        total += reward
        assert info == {"choice": action}
    assert observation is None and total == -model.getNNodes() and model.getStatus() == "optimal"


def test_a_feature_that_is_nan_becomes_zero(env, monkeypatch):
    extract = env._solver.observation_function.extract

    def with_nan(*arguments):
        graph = extract(*arguments)
        graph.variable_features[0] = graph.row_features[:, 0] = np.nan
        return graph

    monkeypatch.setattr(env._solver.observation_function, "extract", with_nan)
    variables, constraints = env.reset(seed=0)[0]["graph"]["nodes"].values()
    assert not variables[0].any() and not constraints[:, 0].any() and np.abs(variables).max() == 1


def test_bad_input_is_named(env):
    observation, _ = env.reset(seed=0)
    for action in (len(observation["candidates"]), -2, 0.5):
        with pytest.raises(ValueError, match="Give an index below"):
            env.step(action)
    for name, value in (("bids", 5), ("tail", 1), ("tail", "long")):
        with pytest.raises(rb.ConfigError, match=name):
            Auctions(**{name: value})


def test_a_graph_is_scored_alike_in_any_batch(env):
    rows, agent = [env.reset(seed=seed)[0] for seed in range(3)], BranchingAgent(8, 2)
    torch.nn.init.normal_(agent.score[-1].weight)

    def results(observations):
        choice, value = agent.distribution_and_value(rb.to_torch(rb.collate(SCHEMA["observation"], observations)))
        return torch.stack([choice.log_prob(choice.mode), choice.mode, value], 1)

    torch.testing.assert_close(results(rows), torch.cat([results([observation]) for observation in rows]))


def test_the_learner_makes_the_experts_choices_likely_and_uses_no_others():
    torch.manual_seed(0)
    agent = BranchingAgent(16, 1)
    with rb.SerialSampler(lambda: Auctions(50), agent, rb.BatchSpec(8, 4), schema=SCHEMA, seed=0) as sampler:
        learner = Branching(sampler, agent, BranchingSettings(epochs=60, learning_rate=1e-2, edge_budget=2000))
        rollout = sampler.collect().copy()
    samples = rollout.samples
    asked = samples.action == EXPERT
    assert 0 < asked.sum() < asked.size and (samples.env_info.choice == samples.action)[~asked].all()
    samples.env_info.choice[~asked] = 10**6  # which log_prob would refuse
    assert len(list(learner.learn(rollout))) > 60  # the budget has split the rows
    choice, _ = agent.distribution_and_value(rb.to_torch(samples.observation[asked]))
    assert choice.log_prob(samples.env_info.choice[asked]).mean() > samples.policy_info.log_prob[asked].mean() + 1


def test_the_expert_is_asked_less_on_large_graphs_and_never_in_evaluation():
    def asked(agent, bids):
        agent.expert_share = 1.0
        with rb.SerialSampler(lambda: Auctions(bids, 100), agent, rb.BatchSpec(4, 1), schema=SCHEMA, seed=0) as sampler:
            return (sampler.collect().samples.action == EXPERT).sum()

    agent = BranchingAgent(8, 1)
    assert asked(agent, 60) == 4 and asked(agent, 400) <= 1 and asked(agent.eval(), 60) == 0


def test_the_config_declares_the_schema():
    assert load_config(CONFIG).schema.declared() == SCHEMA


def test_the_command_trains_and_resumes(tmp_path, capsys):
    small = sets("env.kwargs.bids=40", "batch.T=4", "batch.B=2", "learner.steps=8", "learner.eval_episodes=2")
    assert main(["train", CONFIG, "--out", str(tmp_path), *small]) == 0
    assert float(row(capsys.readouterr().out, "learned")[0]) >= 1
    assert main(["train", "--resume", str(tmp_path), *sets("learner.steps=16")]) == 0
    assert "16/16 steps" in capsys.readouterr().out


def test_the_algorithm_refuses_another_task(capsys):
    assert main(["train", str(CONFIGS / "cloning.toml"), *sets("learner.algorithm=branching")]) == 2
    assert "needs schema.observation to be" in capsys.readouterr().err
