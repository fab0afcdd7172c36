import gymnasium
import numpy as np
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
