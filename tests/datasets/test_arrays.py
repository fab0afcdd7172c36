"""`load_arrays`, and what `fields=`, `compress=` and `path=` do for every format."""

import itertools
import tracemalloc
import warnings

import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.datasets import fill
from rlbuffers.datasets.load import load_arrays
from tests.datasets.files import counts, everything, five_rows, random_episodes, steps_of, write_hdf5, write_minari

pytestmark = pytest.mark.filterwarnings("error")
X = np.arange(6)


def model(count, stops, terminated, truncated, ends):
    """The flags of each step."""
    flags = []
    for t in range(count):
        terminal, timeout = (given is not None and bool(given[t]) for given in (terminated, truncated))
        ended = t == count - 1 or timeout or (terminal if stops is None else t + 1 in stops)
        if terminated is None:
            terminal = ends == "terminated" and not timeout
        elif ends == "truncated" and (timeout or (truncated is None and stops is None)):
            terminal = False
        flags.append((ended and terminal, timeout or (ended and not terminal)))
    return flags


def test_every_way_to_give_the_ends(any_block_size):
    generator, x = np.random.default_rng(0), np.arange(14.0)
    for *given, ends in itertools.product(*[(False, True)] * 4, (None, "truncated", "terminated")):
        stops = np.append(np.flatnonzero(generator.random(13) < 0.3) + 1, 14)
        values = stops, *(generator.random((2, 14)) < 0.2), x + 1
        stops, terminated, truncated, successors = (v if kept else None for v, kept in zip(values, given, strict=True))
        options = {"episode_ends": stops, "terminated": terminated, "truncated": truncated, "ends": ends}
        with warnings.catch_warnings(action="ignore"):
            steps = steps_of(x, -x, 2 * x, load=load_arrays, next_observations=successors, **options)
            replay = load_arrays(x, -x, next_observations=successors, **options)
        flags = model(14, stops, terminated, truncated, ends)
        assert list(zip(steps.terminated, steps.truncated, strict=True)) == flags
        np.testing.assert_equal((steps.observation, steps.action, steps.reward), (x, -x, 2 * x))
        kept = [t for t, (terminal, timeout) in enumerate(flags) if terminal or not timeout or given[3]]
        drawn = everything(replay)
        assert drawn.observation.tolist() == kept
        assert drawn.next_observation.tolist() == [t + (given[3] or not flags[t][0]) for t in kept]


def test_nests_of_any_kind_of_array(tmp_path, any_block_size):
    with h5py.File(write_hdf5(tmp_path / "a", {"x": X.astype(">i2")}, chunks=(4,))) as file:
        pair = rb.namedarraytuple("Pair", ["a", "b"])(torch.arange(6.0, requires_grad=True), file["x"])
        observations = {"pair": pair, "words": list("abcdeé"), "bytes": X.astype("S")}
        steps = steps_of(observations, (X.tolist(), X[::-1]), load=load_arrays)
    for t in X:
        step = rb.unpad(steps[t])
        assert step["observation"] == {"pair": {"a": t, "b": t}, "words": "abcdeé"[t], "bytes": str(t)}
        assert step["action"] == (t, 5 - t)


def test_the_callers_arrays_are_left_alone():
    arrays = [X.copy(), X.copy(), np.zeros(6), X == 2, X == 3]
    for array in arrays:
        array.flags.writeable = False
    assert counts(load_arrays(*arrays[:3], terminated=arrays[3], truncated=arrays[4])) == (6, 3, 2)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"episode_ends": [3, 3]}, "cumulative.*episode 1 run from row 3 to row 3"),
        ({"episode_ends": np.uint8([4, 2, 6])}, "episode 1 run from row 4 to row 2"),
        ({"episode_ends": [2, 5]}, "ends at 5, and the arrays have 6 rows"),
        ({"episode_ends": []}, "ends at 0"),
        ({"episode_ends": [2.5, 6]}, "cumulative"),
        ({"episode_ends": X == 5}, "cumulative.*bool"),
        ({"episode_ends": 6}, "episode_ends is"),
        ({"observations": np.arange(7)}, "actions has 6 rows, but observations has 7"),
        ({"observations": [[1], [1, 2]] * 3}, "observations is .*add_episode"),
        ({"observations": [{"x": 1}] * 6}, "observations is .*a dict of those"),
        ({"observations": {}}, "observations is"),
        ({"actions": None}, "actions is"),
        ({"rewards": np.zeros((6, 2))}, "one number for each step"),
        ({"terminated": X}, "terminated holds 2 in row 2"),
        ({"next_observations": {"x": X}}, "they must be alike"),
        ({"observations": [], "actions": []}, "no steps"),
    ],
)
def test_bad_arrays_are_refused(changes, problem):
    with pytest.raises(rb.FormatError, match=f"load_arrays: .*{problem}"):
        load_arrays(**{"observations": X, "actions": X} | changes)


def test_fields_choose_among_any_dict_of_observations(tmp_path):
    space, grouped = (
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3)),
        {"observations/a": X[:5], "observations/b": X},
    )
    sources = [write_hdf5(tmp_path / "d4rl", five_rows(observations=None, next_observations=None) | grouped)]
    sources += [write_minari(tmp_path / "minari", space, space, random_episodes(space, space, [3]))]
    replays = [*(rb.load_dataset(path, fields=["a"]) for path in sources), load_arrays({"a": X, "b": 1}, X, fields="a")]
    assert [everything(replay).next_observation._fields for replay in replays] == [("a",)] * 3
    replays[0].save(tmp_path / "saved")
    for path in (*sources, write_hdf5(tmp_path / "plain", five_rows()), tmp_path / "saved"):
        with pytest.raises(rb.ConfigError, match=r"but the dataset has a, b|Leave fields= out"):
            rb.load_dataset(path, fields=["c"])
    for fields in ([], [1], True):
        with pytest.raises(rb.ConfigError, match="fields must list"):
            load_arrays({"a": X}, X, fields=fields)


@pytest.mark.parametrize("way_out", ["compress", "path"])
def test_cameras_load_straight_into_their_storage(tmp_path, monkeypatch, way_out):
    images = np.broadcast_to(np.arange(1000).astype("uint8")[:, None, None], (1000, 400, 400))  # 153 MiB
    monkeypatch.setattr(fill, "available_memory", lambda: 100 << 20)
    with pytest.raises(rb.MemoryLimitError, match=f"declares 1,000 steps.*{way_out}="):
        load_arrays(images, np.arange(1000))
    tracemalloc.start()
    replay = load_arrays(images, np.arange(1000), **{way_out: "lz4" if way_out == "compress" else tmp_path / "table"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 << 20
    batch = replay.sample(8).data
    np.testing.assert_array_equal(batch.observation, images[batch.action])


def test_what_does_not_compress_enough_is_refused_early(monkeypatch):
    noise = np.broadcast_to(np.random.default_rng(0).integers(0, 256, 1 << 16, "uint8"), (100_000, 1 << 16))
    monkeypatch.setattr(fill, "available_memory", lambda: 1 << 30)
    with pytest.raises(rb.MemoryLimitError, match=r"its first \d{3} steps.*Give path="):
        load_arrays(noise, np.zeros(100_000), compress="lz4")


def test_a_new_field_starts_as_zeros_and_can_be_updated(any_block_size):
    rows, schema = np.arange(6.0), {"latent": rb.Array((3,)), "h": {"count": rb.Array((), "int8")}}
    replay = load_arrays(rows, rows, episode_ends=[2, 3, 6], schema=schema)
    keys = replay.keys()
    assert replay.update(keys[1:], latent=np.ones((2, 3))) == 2
    batch = replay.get(keys)
    assert batch.action.tolist() == [0, 3, 4] and batch.h["count"].tolist() == [0, 0, 0]
    assert batch.latent.tolist() == [[0] * 3, [1] * 3, [1] * 3]
    with pytest.raises(rb.ConfigError, match="starts as zeros"):
        load_arrays(rows, rows, schema={"latent": rb.Ragged(3)})


@pytest.mark.parametrize("name", ["obs", "Observation", "obervation", "actions", "rewrd", "info", "next_obs", "first"])
def test_a_misspelt_part_is_no_new_field(name):
    with pytest.raises(rb.ConfigError, match=f"schema has '{name}', .* Correct it"):
        load_arrays([0, 1], [0, 1], schema={name: rb.Array()})


def test_too_few_steps_for_a_window_are_not_blamed_on_capacity():
    rows = np.arange(6.0)
    with pytest.raises(rb.ConfigError, match=r"has only 6 steps, but Windows\(.* needs 7 in a row"):
        load_arrays(rows, rows, view=rb.Windows(7))
    assert len(load_arrays(rows, rows, view=rb.Windows(6), ends="terminated").keys()) == 1
    assert len(load_arrays(rows, rows, view=rb.Windows(7, pad=True)).keys()) == 1
    with pytest.warns(RuntimeWarning, match="No window"):
        assert len(load_arrays(rows, rows, view=rb.Windows(7), capacity=20)) == 6
