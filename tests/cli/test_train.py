"""Real training, as short as will show that each config learns."""

import sys

import numpy as np
import pytest

from rlbuffers.cli.train import comparison
from tests.cli.commands import CONFIGS, row, sets


def trained(command, *arguments):
    status, out, err = command("train", *arguments)
    assert (status, err) == (0, "")
    return float(row(out, "learned")[0]), float(row(out, "random")[0]), out


def test_routing_beats_random(command):
    short = sets("learner.steps=8000", "batch.T=16", "learner.eval_episodes=128", "sampler.kind=serial")
    learned, random, out = trained(command, *short)
    assert learned > 1.5 * random > 0
    assert "steps/s" in out and "On 128 unseen instances" in out


def test_cartpole_learns_to_balance(command):
    short = sets("learner.steps=40000", "learner.eval_episodes=16", "sampler.kind=gpu", "sampler.device=cpu")
    learned, random, out = trained(command, CONFIGS / "cartpole.toml", *short)
    assert learned > 250 > 50 > random and "GpuSampler" in out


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
