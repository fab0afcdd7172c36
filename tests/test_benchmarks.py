"""The benchmarks run what a user would, notice wrong data, and give the reason for a peer's failure."""

import ast
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import cloudpickle
import numpy as np
import pytest

import rlbuffers as rb

ROOT = Path(__file__).parents[1]
MAIN = ModuleType("__main__")  # the benchmarks define their environments in it, once for the process


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setitem(sys.modules, "__main__", MAIN)


def test_environments_and_policies_load_where_the_benchmarks_cannot_be_imported():
    from benchmarks.script import define
    from benchmarks.workloads import WORKLOADS

    define("networks")
    defined = {name: value for name, value in vars(MAIN).items() if getattr(value, "__module__", "") == "__main__"}
    assert {"Pixels", "FixedPolicy", "Mlp"} <= set(defined)
    pickled = cloudpickle.dumps([defined, [workload.make_env for workload in WORKLOADS.values()]])
    program = "import pickle, sys; sys.modules['benchmarks'] = None; pickle.load(sys.stdin.buffer)"
    loaded = subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True)
    assert loaded.returncode == 0, loaded.stderr.decode()


def test_a_benchmarks_sampler_refuses_an_importable_environment_or_policy():
    from benchmarks.sampling import sampler
    from benchmarks.workloads import WORKLOADS
    from gymnasium.envs.classic_control import CartPoleEnv

    def policy(step):
        return np.zeros(len(step.first), np.int64)

    with pytest.raises(ValueError, match=r"CartPoleEnv.* by name"):
        sampler(rb.SerialSampler, replace(WORKLOADS["cartpole"], make_env=CartPoleEnv))
    with pytest.raises(ValueError, match=r"policy.* by name"):
        sampler(rb.SerialSampler, WORKLOADS["cartpole"], policy)


def test_the_benchmarks_use_only_the_public_interface():
    public = set(re.findall(r"^rb\.(\w+)", (ROOT / "docs/interface.txt").read_text(), re.MULTILINE))
    used = set()
    for path in (ROOT / "scripts/benchmarks").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("rlbuffers.") for alias in node.names), path
            elif isinstance(node, ast.ImportFrom):  # `rb` does not reach the public interop layers
                assert node.module == "rlbuffers.interop" or not node.module.startswith("rlbuffers"), path
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "rb":
                used.add(node.attr)
    assert "CpuSampler" in used and used <= public


def test_graphs_padded_by_hand_equal_a_buffers():
    from benchmarks.peers import PaddedGraphs
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS["graphs"]
    env, by_hand = workload.make_env(), PaddedGraphs(workload)
    buffer = rb.allocate(rb.schema_from_space(env.observation_space, **workload.maxima), workload.B)
    for first_seed in (0, 1):  # the second graphs go over larger ones too
        graphs = [env.reset(seed=first_seed + b)[0] for b in range(workload.B)]
        by_hand[3] = buffer[:] = graphs
    expected = buffer.nodes.values, buffer.edges.values, buffer.links.values, buffer.nodes.length, buffer.links.length
    for part, same in zip(by_hand[3], expected, strict=True):
        np.testing.assert_array_equal(part, same)


def test_a_peer_is_counted_at_its_fastest_setting():
    from benchmarks.results import Results

    results, rates = Results(), {"ours": [1, 1, 1], "Sync: a": [2, 2, 9], "Sync: b": [3, 3, 3], "Sync: c": [1, 1, 1]}
    assert results.keep_fastest("row", rates) == {"ours": [1, 1, 1], "Sync": [3, 3, 3]}
    assert results.settings == {"Sync": {"row": "b"}}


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
        guest.open("peers:gymnasium", "Sync", WORKLOADS["cartpole"])
        guest(1)
        assert guest.apply("libraries:checked", "Sync", "cartpole") == 1


def test_a_peer_that_did_not_install_gives_pips_reason(tmp_path, monkeypatch):
    from benchmarks.guests import Guest, Unavailable

    (tmp_path / "peers/failed").mkdir(parents=True)
    (tmp_path / "peers/failed/envpool").write_text("WARNING: slow\nERROR: no wheel fits\nSee above.\n")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(Unavailable, match="did not install: ERROR: no wheel fits"):
        Guest("envpool")
