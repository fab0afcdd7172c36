"""The commands on the configs of SAC, hindsight, GRPO and self-play."""

import shutil
from pathlib import Path

import pytest

from tests.cli.commands import CONFIGS, row, sets
from tests.cli.test_resume import assert_same, checkpoints, column
from tests.cli.test_train import trained
from tests.recipes.test_sac import Needle

TINY = ("learner.hidden=8", "learner.minibatch=16", "learner.eval_episodes=4")
NEEDLE = ("env={id = 'tests.recipes.test_sac:Needle', success = 'hit'}",)
SHORT = {
    "sac": ("learner.steps=450", "learner.warmup=380"),
    "hindsight": (*NEEDLE, "learner.steps=230", "learner.warmup=190"),
    "grpo": ("learner.steps=50", "learner.groups=4", "learner.repeats=4", "batch.B=6"),
    "selfplay": (
        "env.id=tests.recipes.test_selfplay:Nim",
        "learner.steps=180",
        "learner.pool_every=1",
        "batch.T=5",
        "batch.B=6",
    ),
}


def start(name, *more):
    return [CONFIGS / f"{name}.toml", *sets(*TINY, *SHORT[name], *more)]


@pytest.mark.parametrize("name", SHORT)
def test_a_run_that_goes_on_from_an_earlier_checkpoint_ends_the_same(command, name):
    whole = trained(command, *start(name, "checkpoint.seconds=0"), "--out", "whole")[2]
    shutil.copytree("whole", "run")
    shutil.rmtree(checkpoints("run")[-1])
    resumed = trained(command, "--resume", "run")[2]
    assert "Resuming" in resumed and resumed.partition("unseen")[2] == whole.partition("unseen")[2] != ""
    assert_same("run", "whole")


def test_sac_takes_a_gradient_step_for_each_step_and_logs_a_row_for_many(command):
    trained(command, *start("sac"), "--out", "run")
    assert column("run", "CumSteps") == [200, 400, 450] and column("run", "CumUpdates") == [0, 21, 71]


class Fickle(Needle):
    """The first step is always a hit. The last is one in every fourth episode that it plays."""

    episodes = 0

    def step(self, action):
        self.episodes += self.steps
        return *super().step(action)[:4], {"hit": self.steps == 1 or self.episodes % 4 == 0}


def test_success_is_read_at_the_last_step_of_each_episode(command):
    out = trained(command, *start("hindsight", f"env.id={__name__}:Fickle", "learner.steps=2"))[2]
    assert "success on 25% of them, and the random policy on 25%" in out


def test_a_replay_too_small_for_an_episode_ends_the_run(command):
    status, _, err = command("train", *start("hindsight", "learner.capacity=2", "learner.warmup=0"))
    assert status == 2 and "Raise learner.capacity" in err


def only_the_pile(observation, info):
    return observation["pile"]


def test_games_are_counted_from_each_seat(command):
    out = trained(command, *start("selfplay", "env.kwargs.piles=[3]", "learner.eval_episodes=41", "learner.steps=900"))[
        2
    ]
    assert row(out, "1") == ["20", "100.0%", "0.0%", "0.0%"]  # whatever the first player takes, the rest can be taken
    games, won, drawn, lost = row(out, "0")
    assert (games, drawn) == ("21", "0.0%") and 0 < float(won[:-1]) < 100 and 0 < float(lost[:-1]) < 100


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
@pytest.mark.parametrize("name", SHORT)
def test_other_samplers_train_the_same_weights(command, name, kind):
    for each in ("serial", kind):
        trained(command, *start(name, f"sampler.kind={each}", "sampler.device=cpu", "sampler.workers=1"), "--out", each)
    assert_same("serial", kind)


@pytest.mark.parametrize(
    ("name", "assignments", "expected"),
    [
        ("sac", ["env.id=CartPole-v1"], "SAC needs observations of fixed size and a Box"),
        ("sac", ["learner.hindsight=0.8"], "Pendulum-v1 has no compute_reward"),
        ("hindsight", ["schema.env_info={type = 'Array', shape = [], dtype = 'bool'}"], "must be a table of the info"),
        ("grpo", ["env.id=CartPole-v1"], "a Sequence of the same Discrete tokens"),
        ("grpo", ["schema.max_length=30"], "GRPO needs an observation of tokens with no maximum"),
        ("grpo", ["learner.hidden=10"], "multiple of the transformer's 4 heads"),
        ("selfplay", ["env.id=CartPole-v1"], "not a turn-based game"),
        ("selfplay", [f"env.observe={__name__}:only_the_pile"], "action_mask marks the legal ones of 2 moves"),
        ("selfplay", ["env.success=won"], "env.success is not for games"),
        ("sac", ["env.id=tests.recipes.test_selfplay:Nim"], "Set learner.algorithm to selfplay"),
    ],
)
def test_a_recipe_says_what_it_needs_before_any_step(command, name, assignments, expected):
    status, out, err = command("train", *start(name, *assignments))
    assert (status, out, err.count("\n")) == (2, "", 1) and expected in err and not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("sac", -200), ("grpo", 3.7), ("selfplay", 0.8)])
def test_a_config_solves_its_task(command, name, least):
    status, out, _ = command("train", CONFIGS / f"{name}.toml")
    assert status == 0 and float(row(out, "learned")[0]) >= least
