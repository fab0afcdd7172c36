"""The benchmarks' own guards: wrong data is noticed, and a peer's failure becomes a reason."""

import sys
from pathlib import Path

import numpy as np
import pytest

import rlbuffers as rb


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")


@pytest.mark.parametrize("name", ["cartpole", "pixels", "graphs"])
def test_a_rollout_passes_its_check_only_when_it_is_right(name):
    from benchmarks.checks import WrongData, real_share
    from benchmarks.sampling import collecting
    from benchmarks.workloads import WORKLOADS

    with collecting(rb.SerialSampler, WORKLOADS[name]) as side:
        rows = side.last()
    assert real_share("side", name, rows) == 1
    one_column_lost = rows.observation.copy()
    one_column_lost[:, 3] = 0
    for wrong in (
        {"observation": one_column_lost},
        {"reward": np.zeros_like(rows.reward)},
        {"action": rows.action + 1},
        {"ended": np.ones_like(rows.ended)},
    ):
        with pytest.raises(WrongData):
            real_share("side", name, rows._replace(**wrong))


@pytest.mark.skipif(sys.platform == "win32", reason="guests are stopped with signals")
def test_a_guest_takes_turns_and_says_why_it_cannot():
    from benchmarks.guests import Guest, Unavailable
    from benchmarks.workloads import WORKLOADS

    with Guest() as guest:
        with pytest.raises(Unavailable, match="ModuleNotFoundError"):
            guest.open("missing:side")
        guest.open("peers:vector_env", WORKLOADS["cartpole"], False)
        guest(1)
        assert guest.apply("libraries:checked", "Sync", "cartpole") == 1


def test_a_peer_that_did_not_install_gives_pips_reason(tmp_path, monkeypatch):
    from benchmarks.guests import Guest, Unavailable

    (tmp_path / "peers/failed").mkdir(parents=True)
    (tmp_path / "peers/failed/envpool").write_text("WARNING: slow\nERROR: no wheel fits\nSee above.\n")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(Unavailable, match="did not install: ERROR: no wheel fits"):
        Guest("envpool")
