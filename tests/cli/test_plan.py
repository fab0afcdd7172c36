import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlbuffers as rb
from tests.cli.commands import CONFIGS, row, sets


class Shelves(gymnasium.Env):
    """Always 2 shelves of 5 numbers each. No built-in network suits it."""

    observation_space = spaces.Sequence(spaces.Sequence(spaces.Discrete(2), stack=True))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return (np.ones(5, np.int64),) * 2, {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def test_padding_is_counted_through_nested_lists(command):
    status, out, _ = command("plan", *sets(f"env.id={__name__}:Shelves", "schema.max_length=10"))
    assert status == 0
    assert row(out, "observation") == ["10", "2", "2.0", "80%"]
    assert row(out, "observation.values") == ["10", "5", "5.0", "90%"]
    # A step has 800 bytes of numbers, 40 of inner lengths and 27 of the rest; 720 and 32 of them are padding.
    assert f"{752 / 867:.0%} of the memory is padding" in out


class Clouds(gymnasium.Env):
    """From 0 to 2 * `mean` points of 4 KiB each, in episodes of 16 steps."""

    observation_space, action_space = spaces.Sequence(spaces.Box(0, 1, (1024,)), stack=True), spaces.Discrete(2)

    def __init__(self, mean=4):
        self.mean, self.steps = mean, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros((self.np_random.integers(2 * self.mean + 1), 1024), np.float32), {}

    def step(self, action):
        self.steps += 1
        return self.reset()[0], 0.0, self.steps % 16 == 0, False, {}


def estimate(out):
    number, unit = re.search(r"Estimate: .* about (\S+) (\S+) in all", out).groups()
    return float(number) * 1024 ** ["B", "KiB", "MiB", "GiB", "TiB", "PiB"].index(unit)


@pytest.mark.parametrize("T", [4, 256])
def test_the_estimate_is_near_what_a_rollout_holds(command, T):
    status, out, _ = command("plan", *sets(f"env.id={__name__}:Clouds", "schema={}", f"batch.T={T}", "batch.B=32"))
    assert status == 0 and row(out, "observation.values") == ["[total,", "1024]", "float32", "varies"]
    maximum, longest, mean, padding = row(out, "observation")
    assert (maximum, longest, padding) == ("none", "8", "0%") and float(mean) == pytest.approx(4, rel=0.1)
    observations = 32 * (T + 1 + T / 16)  # with the bootstrap and final ones
    assert estimate(out) == pytest.approx(observations * 4 * 4096, rel=0.1) and "not fit" not in out


def test_large_entries_make_the_probe_short_and_may_not_fit(command):
    huge = sets(f"env.id={__name__}:Clouds", "schema={}", "env.kwargs.mean=500", "batch.T=1e4", "batch.B=1e3")
    status, out, _ = command("plan", *huge)
    assert status == 0 and int(re.search(r"a probe of (\d+) random", out)[1]) < 200
    assert estimate(out) == pytest.approx(1e7 * 500 * 4096, rel=0.4) and "That would not fit" in out


@pytest.mark.parametrize(
    ("maxima", "outer", "inner", "padding"),
    [
        ("{}", ["none", "2", "2.0", "0%"], ["none", "5", "5.0", "0%"], 0),
        # A step has 80 bytes of numbers and 27 of the rest, and then its inner lengths and any padding of numbers.
        ("{observation = 10}", ["10", "2", "2.0", "80%"], ["none", "5", "5.0", "0%"], 32 / (107 + 40)),
        ("{observation.item = 10}", ["none", "2", "2.0", "0%"], ["10", "5", "5.0", "50%"], 80 / (107 + 8 + 80)),
    ],
)
def test_lists_with_and_without_a_maximum_nest(command, maxima, outer, inner, padding):
    status, out, _ = command("plan", *sets(f"env.id={__name__}:Shelves", f"schema={{max_length = {maxima}}}"))
    sizes = out.partition("In a probe")[2]
    assert status == 0 and (row(sizes, "observation"), row(sizes, "observation.values")) == (outer, inner)
    assert f", {padding:.0%} of the memory is padding" in out and "Estimate" in out


def test_fixed_sizes_have_no_padding(command):
    _, out, _ = command("plan", CONFIGS / "cartpole.toml", *sets("batch.T=128", "batch.B=8"))
    assert row(out, "observation") == ["[128,", "8,", "4]", "float32", "16.0", "KiB"]
    assert ", 0% of the memory is padding" in out
    assert ("C kernels on" in out) == rb.native.ENABLED


def test_crops_are_reported(command):
    _, out, _ = command("plan", *sets(f"env.id={__name__}:Shelves", "schema.max_length=4", "schema.overflow=crop"))
    assert "was cropped" in out


def test_a_mistyped_path_is_named_with_those_that_exist(command):
    status, _, err = command("plan", *sets('schema.max_nodes={ "observation.grpah" = 20 }'))
    assert status == 2 and "schema.max_nodes: got the path 'observation.grpah'" in err and "observation.graph" in err


def test_a_batch_too_large_to_allocate_still_has_a_plan_but_does_not_train(command):
    huge = sets("batch.T=1e6", "batch.B=1e6")
    status, out, _ = command("plan", *huge)
    assert status == 0 and "It does not fit" in out and row(out, "reward")[-2:] == ["3.6", "TiB"]
    assert row(out, "observation.graph.nodes")[:2] == ["20", "20"]
    status, _, err = command("train", *huge)
    assert status == 1 and err.count("\n") == 1 and "TiB" in err


def test_a_step_too_large_to_probe_still_has_a_layout(command):
    status, out, _ = command("plan", *sets("schema.max_edges=2e9"))
    assert status == 0 and "observation.graph.links.values" in out and "No probe" in out
