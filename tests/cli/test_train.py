"""Real training, as short as will show that each config learns."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from rlbuffers.cli.evaluation import comparison
from rlbuffers.runs.reader import read_run
from tests.cli.commands import CONFIGS, demonstrations, row, sets

EXPERT = CONFIGS.parent.parent / "shared/data/imitation/cartpole_expert.npz"


def trained(command, *arguments):
    status, out, err = command("train", *arguments)
    assert (status, err) == (0, "")
    return float(row(out, "learned")[0]), float(row(out, "random")[0]), out


def test_routing_beats_random(command):
    short = sets("learner.steps=8000", "batch.T=16", "learner.eval_episodes=128", "sampler.kind=serial")
    learned, random, out = trained(command, *short)
    assert learned > 1.5 * random > 0
    assert "steps/s" in out and "On 128 unseen instances" in out


def test_routing_with_no_maxima_beats_random_on_maps_five_times_as_large(command, capsys):
    short = sets("learner.steps=5000", "batch.T=16", "learner.eval_episodes=64", "sampler.kind=serial")
    learned, random, _ = trained(command, CONFIGS / "routing_jagged.toml", *short, "--out", "run")
    assert learned > 1.5 * random > 0
    runpy.run_path(str(CONFIGS.parent / "scripts/larger_maps.py"))["main"](["run", "--episodes", "50"])
    out = capsys.readouterr().out
    assert float(row(out, "learned")[0]) > 1.5 * float(row(out, "random")[0]) > 10


def test_cartpole_learns_to_balance(command):
    short = sets("learner.steps=40000", "learner.eval_episodes=16", "sampler.kind=gpu", "sampler.device=cpu")
    learned, random, out = trained(command, CONFIGS / "cartpole.toml", *short)
    assert learned > 250 > 50 > random and "GpuSampler" in out


def test_dqn_learns_to_balance(command):
    short = sets("learner.steps=24000", "learner.eval_episodes=16")
    learned, random, _ = trained(command, CONFIGS / "dqn.toml", *short)
    assert learned > 150 > 50 > random


@pytest.mark.skipif(not EXPERT.exists(), reason="needs the expert's file")
def test_cloning_the_expert_solves_cartpole(command):
    assert trained(command, CONFIGS / "cloning.toml", *sets(f"learner.dataset={EXPERT}"))[0] >= 475


def test_cloning_takes_discrete_actions_that_are_stored_as_a_column_of_floats(command):
    seen = np.random.default_rng(0).normal(0, [0.5, 0.5, 0.05, 0.5], (4000, 4))
    demonstrations("data.h5", observations=seen, actions=np.float32(seen @ [[0.1], [0.5], [10], [1]] > 0))
    short = sets("learner.dataset=data.h5", "learner.steps=100000", "learner.eval_episodes=8")
    assert trained(command, CONFIGS / "cloning.toml", *short)[0] >= 475


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"observations": np.zeros((2000, 3))}, "observation: got the shape (3,), but the field's is (4,)"),
        ({"observations": np.full((2000, 4), 9.0)}, "observation: 2,000 of 2,000 steps lie outside Box"),
        ({"observations": np.full((2000, 4), np.inf)}, "infinity"),
        ({"actions": np.arange(2000) % 3}, "action: holds 2, which is not in Discrete(2)"),
        ({"actions": np.full(2000, 0.5)}, "action: "),
        ({"actions": np.zeros((2000, 2), int)}, "action: got the shape (2,)"),
    ],
)
def test_a_dataset_of_another_environment_is_refused(command, columns, expected):
    demonstrations("data.h5", **columns)
    status, _, err = command("train", CONFIGS / "cloning.toml", *sets("learner.dataset=data.h5"))
    assert status == 2 and "data.h5 does not match CartPole-v1" in err and expected in err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "assignments", "expected"),
    [
        ("cloning", [], "learner.dataset is missing. Cloning needs a dataset: add --set learner.dataset=PATH"),
        ("cloning", ["learner.dataset=absent.npz"], "absent.npz does not exist"),
        ("dqn", ["env.id=Pendulum-v1"], "DQN needs observations of fixed size and a Discrete action space"),
    ],
)
def test_a_recipe_says_what_it_needs(command, name, assignments, expected):
    status, _, err = command("train", CONFIGS / f"{name}.toml", *sets(*assignments))
    assert status == 2 and expected in err


def test_each_run_gets_a_folder_of_its_own(command):
    short = sets("learner.steps=1", "learner.eval_episodes=2", "batch.B=2", "sampler.kind=serial")
    outputs = [trained(command, *short)[2] for _ in range(2)]
    for folder, out in zip(sorted(Path("runs").iterdir()), outputs, strict=True):
        assert f"are in {folder}\n" in out and len((folder / "progress.csv").read_text().splitlines()) == 2
        params = json.loads((folder / "params.json").read_text())
        assert (params["run_ID"], params["batch"]["B"]) == (folder.name, 2)
        logged = read_run(folder).columns
        assert 8 <= logged["Fill/observation.graph.nodes/Longest"] <= logged["Fill/observation.graph.nodes/Limit"] == 20
        assert {"ReturnAverage", "lossAverage", "Diagnostics/StepsPerSecond", "Time/waiting"} <= set(logged)


@pytest.mark.slow
def test_job_shop_beats_random_dispatch_through_workers(command):
    pytest.importorskip("job_shop_lib")
    small = sets("env.kwargs={jobs = [5, 6], machines = [3, 4]}", "batch.T=32", "batch.B=16")
    short = sets("learner.steps=6000", "learner.eval_episodes=64")
    learned, random, out = trained(command, CONFIGS / "jobshop.toml", *small, *short)
    assert 0 < learned < 0.92 * random
    assert "CpuSampler" in out and "mean makespan" in out


def test_job_shop_names_its_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "job_shop_lib.generation", None)
    status, _, err = command("train", CONFIGS / "jobshop.toml")
    assert status == 1 and err.count("\n") == 1 and "rlbuffers[jobshop]" in err


@pytest.mark.parametrize("name", ["Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_other_gymnasium_ids_train(command, name):
    short = sets(f"env.id={name}", "learner.steps=256", "batch.B=4", "learner.eval_episodes=4", "sampler.kind=serial")
    assert np.isfinite(trained(command, *short)[:2]).all()


def test_a_maximum_that_is_too_small_gets_one_line(command):
    status, _, err = command("train", *sets("schema.max_nodes=9"))
    assert status == 1 and err.count("\n") == 1 and "max_nodes is 9 (env" in err


def test_a_cost_is_shown_as_minus_the_return():
    text = comparison(np.array([-1.0, -3.0, -5.0]), np.array([-4.0, -3.0, -11.0]), "makespan")
    assert row(text, "learned") == ["3.00", "1.15"] and row(text, "random")[0] == "6.00"
    assert "better on 2, equal on 1 and worse on 0" in text
