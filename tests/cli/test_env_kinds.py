"""The commands on vector and PettingZoo environments."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlbuffers.cli import tune
from rlbuffers.datasets.load import load_dataset
from tests.cli.commands import row, sets
from tests.datasets.files import everything

SMALL = sets("batch.T=8", "batch.B=6", "sampler.kind=serial")
SHORT = sets("learner.steps=96", "learner.eval_episodes=12")


def single():
    return gymnasium.make("CartPole-v1")


def vector():
    return gymnasium.vector.SyncVectorEnv([single] * 3)


def native():
    return gymnasium.make_vec("CartPole-v1", 3)


class Lottery(gymnasium.Env):
    """The return is drawn at the reset. The actions decide only how long the episode lasts."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize, self.left = self.np_random.random(), 6
        return 0, {}

    def step(self, action):
        self.left -= 1 + action
        return 0, self.prize * (self.left <= 0), bool(self.left <= 0), False, {}


class Objectives(Lottery):
    reward_space = spaces.Box(0, 1, (2,))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.float32([action, 1 - action]), *rest


def nim():
    return pytest.importorskip("tests.recipes.test_selfplay").Nim()


def lotteries():
    return gymnasium.vector.SyncVectorEnv([Lottery] * 3)


def lagging():
    return gymnasium.wrappers.vector.NormalizeReward(vector())


def pool():
    return pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=6, num_threads=1)


def halved(observation, info):
    return observation[:2]


class Pair:
    """Of two possible agents only one ever comes, and it sees 3 numbers."""

    def __init__(self, possible=("here", "away")):
        self.possible_agents, self.agents = possible, ["here"]

    def observation_space(self, agent):
        return spaces.Sequence(spaces.Discrete(2), stack=True)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return {"here": np.ones(3, np.int64)}, {}

    def step(self, actions):
        return self.reset()[0], {"here": 1.0}, {}, {}, {}


def named(name, *more):
    return [*SMALL, *sets(f"env.id={__name__}:{name}", *more)]


@pytest.mark.parametrize(("more", "size"), [((), "4]"), ((f"env.observe={__name__}:halved",), "2]")])
def test_a_plan_has_one_column_of_a_vector_environment(command, more, size):
    status, out, _ = command("plan", *named("vector", *more))
    assert status == 0 and row(out, "observation")[:3] == ["[8,", "6,", size] and "384 random steps" in out


def test_a_plan_has_the_agents_axis_and_counts_the_lengths_of_those_that_act(command):
    status, out, _ = command("plan", *named("Pair", "schema.max_length=6"))
    assert status == 0 and row(out, "action")[:3] == ["[8,", "6,", "2]"]
    assert row(out, "observation.values") == ["6", "3", "3.0", "75%"] and "Agents act in 50%" in out
    status, out, _ = command("plan", *named("Pair", "schema.max_length=none"))
    assert status == 0 and row(out, "observation.values") == ["none", "3", "3.0", "0%"]


def test_a_plan_has_the_mover_of_a_turn_based_game(command):
    status, out, _ = command("plan", *named("nim"))
    assert status == 0 and row(out, "observation.player")[:2] == ["[8,", "6]"]


def test_vector_rewards_are_planned_and_collected(command):
    assert row(command("plan", *named("Objectives"))[1], "reward")[:3] == ["[8,", "6,", "2]"]
    assert command("collect", *named("Objectives"), "--steps", 50, "--out", "data")[0] == 0
    steps = everything(load_dataset("data"))
    assert steps.reward.tolist() == [[action, 1 - action] for action in steps.action] and len(steps.reward) == 50


@pytest.mark.parametrize("steps", [2, 200])
def test_a_vector_environment_gives_the_dataset_of_its_single_ones(command, steps):
    for name in ("single", "vector"):
        assert command("collect", *named(name), "--steps", steps, "--out", name)[0] == 0
    singles, vectors = (everything(load_dataset(name)) for name in ("single", "vector"))
    assert len(vectors.reward) == steps
    for name in ("observation", "action", "next_observation", "terminated", "truncated"):
        np.testing.assert_array_equal(vectors[name], singles[name])


def test_minari_gets_no_spec_of_a_vector_environment(command, tmp_path):
    assert command("collect", *named("native"), "--steps", 9, "--format", "minari", "--out", tmp_path / "a-v0")[0] == 0
    metadata = json.loads((tmp_path / "a-v0/data/metadata.json").read_text())
    assert "env_spec" not in metadata and json.loads(metadata["observation_space"])["shape"] == [4]


def test_a_vector_environment_trains_as_its_single_ones_do(command):
    weights = []
    for name in ("single", "vector"):
        status, out, _ = command("train", *named(name), *SHORT, "--out", name)
        assert status == 0 and "On 12 unseen instances" in out
        weights.append(torch.load(max(Path(name).glob("checkpoint-*/learner.pt")))["agent"])
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_both_policies_meet_the_same_instances_in_a_vector_environment(command):
    status, out, _ = command("train", *named("lotteries", "learner.steps=48", "learner.eval_episodes=20"))
    assert status == 0 and "better on 0, equal on 20 and worse on 0" in out


def test_tune_counts_every_column_and_shows_no_limit(command, monkeypatch):
    monkeypatch.setattr(tune, "usable_cores", lambda: 8)
    monkeypatch.setattr(tune, "_collect_for", lambda sampler, seconds: (1, 1.0))
    status, out, _ = command("tune", *named("vector", "batch.B=3", "sampler.start_method=fork", "sampler.device=cpu"))
    assert status == 0 and "limit" not in out and "failed" not in out
    assert row(out, "kind=serial") == ["24"] and "workers=2" not in out


@pytest.mark.parametrize(
    ("words", "config", "said"),
    [
        ("tune", ["Pair"], "PettingZoo environment, which tune"),
        ("train", ["Pair"], "PettingZoo environment, which train"),
        ("collect --steps 8 --out data", ["Pair"], "PettingZoo environment, which collect"),
        ("collect --steps 8 --out data", ["nim"], "rollout.agents.streams()"),
        ("train", ["nim"], "Set learner.algorithm to selfplay"),
        ("train", ["Objectives"], "has vector rewards"),
        ("collect --steps 8 --format minari --out data", ["Objectives"], "Use --format replay"),
        ("plan", ["Pair", "env.kwargs.possible=[]"], "no possible_agents"),
        ("plan", ["vector", "batch.B=4"], "Set batch.B to 3 or a multiple"),
        ("plan", ["pool", "batch.B=12"], "Set batch.B to 6"),
        ("train", ["pool"], "EnvPool"),
        ("train", ["lagging"], "same-step mode"),
    ],
)
def test_what_cannot_be_right_is_refused_at_once(command, words, config, said):
    status, out, err = command(*words.split(), *named(*config, "schema.max_length=6"))
    assert status == 2 and not out and err.count("\n") == 1 and said in err and f":{config[0]}" in err
    assert not list(Path().iterdir())
