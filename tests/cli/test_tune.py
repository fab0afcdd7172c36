"""`rlbuffers tune`."""

import tomllib

import pytest

from rlbuffers.cli.config import load_config
from rlbuffers.cli.main import main
from rlbuffers.cli.tune import trials
from rlbuffers.core.machine import usable_cores
from tests.cli.commands import run, sets


def test_it_tries_each_setting_and_prints_the_fastest_as_a_config(tmp_path):
    small = sets("batch.T=8", "batch.B=4", "sampler.start_method=fork", "sampler.device=cpu", "sampler.seed=7")
    result = run("tune", "--seconds", "0.05", *small, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    table, _, best = result.stdout.partition("# The fastest, to put in place of the config's own table:")
    rows = [line.split() for line in table.splitlines() if line.startswith("kind=")]
    assert len(rows) == len(list(trials(usable_cores(), 4, "cpu"))) and "failed" not in table
    rates = {tuple(row[:-2]): int(row[-2].replace(",", "")) for row in rows}
    chosen = tomllib.loads(best)["sampler"]
    settings = tuple(f"{key}={str(value).lower()}" for key, value in chosen.items())
    fastest = [row for row, rate in rates.items() if rate == max(rates.values())]
    assert any(settings[: len(row)] == row for row in fastest)
    assert (chosen["seed"], chosen["start_method"]) == (7, "fork")  # the config's own, which no trial sets
    assert load_config(None, [f"sampler.{setting}" for setting in settings]).sampler.kind == chosen["kind"]


@pytest.mark.parametrize(("cores", "B"), [(1, 1), (2, 1), (2, 64), (16, 3), (96, 256)])
def test_trials_fit_the_machine_and_the_batch(cores, B):
    tried = list(trials(cores, B, "cuda"))
    assert tried[0] == {"kind": "serial"} and len({str(trial) for trial in tried}) == len(tried) <= 17
    assert all(trial.get("workers", 1) <= min(cores, B) and trial.get("groups", 1) <= B for trial in tried)
    assert any(trial.get("cuda_graph") for trial in tried)


def test_a_bad_duration_is_refused(capsys):
    assert main(["tune", "--seconds", "nan"]) == 2 and "--seconds" in capsys.readouterr().err
