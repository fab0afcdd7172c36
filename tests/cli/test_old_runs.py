"""Runs that format 1 saved must resume in every later version. The folders in `format1` are never made again."""

import shutil
from pathlib import Path

import pytest
import torch

from rlbuffers.cli.signing import key_path
from tests.cli.commands import sets

FORMAT_1 = Path(__file__).parent / "format1"  # each has trained for 32 steps, with a key of zeros


def learner(run):
    return torch.load(max(run.glob("checkpoint-*")) / "learner.pt", weights_only=True)


@pytest.mark.parametrize("name", ["ppo", "routing", "dqn"])
def test_a_run_in_format_1_goes_on_from_its_weights_and_its_log(name, command):
    run = Path(shutil.copytree(FORMAT_1 / name, name))
    key_path().parent.mkdir()
    key_path().write_bytes(bytes(32))
    key_path().chmod(0o600)
    rows, before = (run / "progress.csv").read_text().splitlines(), learner(run)

    status, _, errors = command("train", "--resume", run, *sets("learner.steps=48"))

    assert status == 0 and "not signed" not in errors
    after = learner(run)
    assert (before["steps"], after["steps"]) == (32, 48)
    assert (run / "progress.csv").read_text().splitlines()[:-1] == rows
    # A few gradient steps move a weight far less than a fresh start would.
    old, new = (
        torch.cat([tensor.flatten() for key, tensor in state["agent"].items() if key.endswith("weight")])
        for state in (before, after)
    )
    assert 0 < (new - old).abs().max() < 0.02
