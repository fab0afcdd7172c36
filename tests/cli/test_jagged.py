"""The commands on tasks whose fields have no maximum."""

import json

import pytest

import rlbuffers as rb
from rlbuffers.cli.tune import trials
from rlbuffers.datasets import recording
from tests.cli.commands import row, sets
from tests.cli.test_resume import assert_same as assert_same_run
from tests.cli.test_resume import checkpoints, log
from tests.datasets.files import everything
from tests.random_schemas import assert_same

ROUTING = sets("sampler.kind=serial", "batch.T=8", "batch.B=4")
NO_MAXIMA = sets("schema={}")
SHORT = sets("learner.steps=96", "learner.minibatch=16", "learner.hidden=8", "learner.eval_episodes=4")


def test_the_routing_task_has_a_plan(command):
    status, out, _ = command("plan", *ROUTING, *NO_MAXIMA)
    assert status == 0 and row(out, "observation.graph.nodes")[:2] == ["none", "20"] and "Estimate" in out


def first_road(step):
    """Each vehicle takes the first road that leads out of its town."""
    return [
        [next(end for start, end in seen["graph"]["links"] if start == town != end) for town in seen["positions"]]
        for seen in rb.unpad(step.observation)
    ]


@pytest.mark.parametrize("free", [10**9, 100_000, 0], ids=["in memory", "the replay on disk", "both on disk"])
def test_collect_saves_what_it_saves_with_maxima(command, monkeypatch, free):
    arguments = "collect", *ROUTING, "--steps", 70, "--policy", f"{__name__}:first_road"
    assert command(*arguments, "--out", "padded")[0] == 0
    monkeypatch.setattr(recording, "available_memory", lambda: free)
    assert command(*arguments, *NO_MAXIMA, "--out", "jagged")[0] == 0
    padded, jagged = (everything(rb.load_dataset(name)) for name in ("padded", "jagged"))
    assert isinstance(jagged.next_observation.graph.nodes, rb.Jagged) and len(jagged.reward) == 70
    assert_same(rb.unpad(jagged), rb.unpad(padded))
    (status, out, _), expected = command("inspect", "jagged"), command("inspect", "padded")[1]
    assert status == 0 and "Graph(" in out and "max_nodes" not in out
    assert all(row(out, name) == row(expected, name) for name in ("steps", "episodes", "length", "return"))
    assert ("packed_bytes" in out) == (free < 10**9)  # which only a table in a file needs


@pytest.mark.parametrize("algorithm", ["ppo", "cloning"])
def test_a_run_trains_logs_its_sizes_and_resumes(command, algorithm):
    arguments = [*ROUTING, *NO_MAXIMA, *SHORT, *sets("checkpoint.seconds=0")]
    if algorithm == "cloning":
        assert command("collect", *ROUTING, *NO_MAXIMA, "--steps", 70, "--out", "data")[0] == 0
        learner = 'learner={algorithm = "cloning", dataset = "data", updates = 2}'
        arguments = [*sets(learner), *arguments]
    for name in ("whole", "resumed"):
        status, out, err = command("train", *arguments, "--out", name)
        assert status == 0 and "On 4 unseen instances" in out, err
    checkpoints("resumed")[-1].rename("dropped")
    assert command("train", "--resume", "resumed")[0] == 0
    assert_same_run("resumed", "whole")
    last = log("whole")[-1]
    assert 8 <= float(last["Fill/observation.graph.nodes/Mean"]) <= float(last["Fill/observation.graph.nodes/Longest"])
    assert command("report", "whole")[0] == 0


def test_tune_takes_them_and_tries_no_cuda_graph(command):
    small = sets("sampler.start_method=fork", "sampler.device=cpu")
    status, out, _ = command("tune", "--seconds", "0.01", *ROUTING, *NO_MAXIMA, *small)
    assert status == 0 and "kind=gpu" in out and "failed" not in out
    assert "cuda_graph" not in json.dumps(list(trials(4, 4, "cuda", cuda_graphs=False)))
