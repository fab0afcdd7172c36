"""The commands on the configs of SAC, hindsight, GRPO and self-play."""

import shutil
from pathlib import Path

import pytest

from tests.cli.commands import CONFIGS, sets
from tests.cli.test_resume import assert_same, checkpoints, column
from tests.cli.test_train import trained

TINY = ("learner.hidden=8", "learner.minibatch=16", "learner.eval_episodes=4")
SHORT = {
    "sac": ("learner.steps=450", "learner.warmup=380"),
    "grpo": ("learner.steps=50", "learner.groups=4", "learner.repeats=4", "batch.B=6"),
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
        ("grpo", ["env.id=CartPole-v1"], "a Sequence of the same Discrete tokens"),
        ("grpo", ["schema.max_length=30"], "GRPO needs an observation of tokens with no maximum"),
        ("grpo", ["learner.hidden=10"], "multiple of the transformer's 4 heads"),
    ],
)
def test_a_recipe_says_what_it_needs_before_any_step(command, name, assignments, expected):
    status, out, err = command("train", *start(name, *assignments))
    assert (status, out, err.count("\n")) == (2, "", 1) and expected in err and not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("sac", -200), ("grpo", 3.7)])
def test_a_config_solves_its_task(command, name, least):
    assert trained(command, CONFIGS / f"{name}.toml")[0] >= least
