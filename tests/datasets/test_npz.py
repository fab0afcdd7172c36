"""D4RL's arrays in an .npz file, which must load as they do from HDF5."""

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.core.tree import leaves
from rlbuffers.datasets.load import load_dataset
from tests.datasets.files import Tripwire, counts, everything, five_rows, transitions, write_hdf5, write_npz

FLAGS = np.array([0, 0, 0, 0, 1])
VARIANTS = {
    "whole": {},
    "no successors": {"next_observations": None},
    "no timeouts": {"next_observations": None, "timeouts": None},
    "columns of floats": {"terminals": FLAGS[:, None].astype("float32"), "rewards": np.ones((5, 1))},
    "other names": {"terminals": None, "terminations": FLAGS, "timeouts": None, "truncations": np.roll(FLAGS, 3)},
    "d3rlpy 1": {"episode_terminals": np.array([0, 0, 1, 0, 1]), "timeouts": None},
    "big-endian": {"actions": np.arange(5, dtype=">i4"), "terminals": FLAGS.astype(">f8")},
    "Fortran order": {"observations": np.asfortranarray(np.arange(15.0).reshape(5, 3)), "next_observations": None},
    "no elements": {"actions": np.zeros((5, 0), "float32")},
    "groups": {
        "observations": None,
        "next_observations": None,
        "observations/arm/angle": np.arange(5.0),
        "observations/task": ["a", "bé", "", "d", "e"],
        "observations/tool": [b"saw", b"", "é".encode(), b"d", b"e"],
    },
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_loads_as_the_same_arrays_in_hdf5_do(tmp_path, any_block_size, save, variant):
    arrays = five_rows(**VARIANTS[variant]) | {"infos/qpos": np.arange(10).reshape(5, 2), "metadata/seed": 3}
    replay = load_dataset(write_npz(tmp_path / "a", arrays, save), infos=True)
    expected = load_dataset(write_hdf5(tmp_path / "b", arrays), infos=True)
    assert (replay.schema, counts(replay)) == (expected.schema, counts(expected)) and len(replay) == 5
    np.testing.assert_equal(leaves(everything(replay)), leaves(everything(expected)))


def test_what_is_pickled_is_skipped_or_refused(tmp_path):
    pickled = np.array([Tripwire()] * 5)
    path = write_npz(tmp_path / "a", five_rows(config=pickled) | {"infos/raw": pickled, "infos/t": np.arange(5)})
    assert transitions(load_dataset(path))[2] == (2, 2, 0.3, 3, False, True)
    assert everything(load_dataset(path, infos=["t"])).env_info.t.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(rb.FormatError, match=r"infos/raw is pickled.*infos=\["):
        load_dataset(path, infos=True)
    with pytest.raises(rb.FormatError, match="observations is pickled"):
        load_dataset(write_npz(tmp_path / "b", five_rows(observations=pickled)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.zeros(4)}, "actions has 4 rows, but observations has 5"),
        ({"actions": 3}, "actions is a single value"),
        ({"actions": np.zeros(5, "i4,i4")}, "actions holds .* only numbers"),
        ({"actions/arm": np.zeros(5)}, "actions is both an array and a group"),
        ({"terminals": np.array([0, 0, 0, 0.5, 1])}, "terminals holds 0.5 in row 3"),
        ({name: values[:0] for name, values in five_rows().items()}, "no steps"),
    ],
)
def test_an_inconsistent_file_is_named_with_the_cause(tmp_path, changes, message):
    with pytest.raises(rb.FormatError, match=f"bad.npz: .*{message}"):
        load_dataset(write_npz(tmp_path / "bad.npz", five_rows(**changes)))


@pytest.mark.parametrize("name", ["observations", "actions", "rewards"])
def test_a_changed_byte_is_found(tmp_path, any_block_size, name):
    wide = np.random.default_rng(0).random((2, 5, 2000))
    arrays = five_rows(observations=wide[0], actions=wide[1], next_observations=None)
    whole = write_npz(tmp_path / "a", arrays).read_bytes()
    place = whole.index(arrays[name].tobytes()) + 9
    (tmp_path / "a").write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    with pytest.raises(rb.FormatError, match=f"{name} is damaged.*CRC"):
        load_dataset(tmp_path / "a")


def test_ends_under_other_names_are_read_or_told(tmp_path):
    steps = {"observations": np.arange(6.0), "actions": np.zeros(6), "rewards": np.ones(6)}
    np.savez(tmp_path / "a.npz", **steps, terminated=np.arange(6) == 5, truncated=np.arange(6) == 2)
    assert rb.load_dataset(tmp_path / "a.npz").stats()["episodes"] == 2
    np.savez(tmp_path / "b.npz", **steps, terminals=np.arange(6) == 5, timeout=np.arange(6) == 2)
    with pytest.warns(Warning, match="timeout was not read.*name it terminals, timeouts"):
        rb.load_dataset(tmp_path / "b.npz")
