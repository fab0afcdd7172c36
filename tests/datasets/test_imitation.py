"""imitation's .npz."""

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.datasets.load import load_dataset
from tests.datasets.files import DATA, Tripwire, counts, everything, real, transitions


def write(path, save=np.savez_compressed, **changes):
    arrays = {
        "obs": np.array([0, 1, 2, 10, 11, 20, 21, 22, 23], ">f4"),
        "acts": np.arange(6),
        "rews": np.arange(6) / 10,
        "indices": np.array([2, 3]),
        "terminal": np.array([True, False, True]),
        "infos": np.array([Tripwire()] * 6),
    }
    with path.open("wb") as file:
        save(file, **{name: values for name, values in (arrays | changes).items() if values is not None})
    return path


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_episodes_are_split_by_indices(tmp_path, any_block_size, save):
    replay = load_dataset(write(tmp_path / "expert.h5", save))
    assert transitions(replay) == [
        (0, 0, 0.0, 1, False, False),
        (1, 1, 0.1, 2, True, False),
        (10, 2, 0.2, 11, False, True),
        (20, 3, 0.3, 21, False, False),
        (21, 4, 0.4, 22, False, False),
        (22, 5, 0.5, 23, True, False),
    ]
    assert (counts(replay), replay.capacity) == ((6, 3, 0), 9)


def test_one_episode_in_fortran_order_and_without_rewards(tmp_path, any_block_size):
    obs = np.asfortranarray(np.arange(14).reshape(7, 2))
    with pytest.warns(UserWarning, match="no rewards"):
        replay = load_dataset(write(tmp_path / "a", obs=obs, indices=np.array([]), terminal=[True], rews=None))
    np.testing.assert_equal((everything(replay).observation, everything(replay).next_observation), (obs[:-1], obs[1:]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros(8)}, "obs has 8 rows, but 6 acts in 3 episodes need 9"),
        ({"rews": np.zeros(5)}, "rews has 5 rows"),
        ({"terminal": [True]}, "terminal has 1 rows"),
        ({"indices": [3, 2]}, "episode 1: indices"),
        ({"indices": [2, 9]}, "episode 2: indices"),
        ({"indices": [2, 2.5]}, "not whole"),
        ({"obs": np.array([Tripwire()] * 9)}, "obs is pickled"),
        ({"acts": None}, "imitation's also has acts"),
    ],
)
def test_an_inconsistent_archive_is_named_with_the_cause(tmp_path, changes, message):
    with pytest.raises(rb.FormatError, match=f"bad.npz: .*{message}"):
        load_dataset(write(tmp_path / "bad.npz", **changes))


def test_infos_are_never_unpickled(tmp_path):
    with pytest.raises(rb.FormatError, match="pickles its infos"):
        load_dataset(write(tmp_path / "a"), infos=True)


def test_a_changed_byte_in_any_array_is_found(tmp_path, any_block_size):
    obs = np.random.default_rng(0).random((9, 2000))
    whole = write(tmp_path / "a", np.savez, obs=obs).read_bytes()
    for values in (obs[4], np.arange(6), np.arange(6) / 10):
        place = whole.index(values.tobytes()) + 9
        (tmp_path / "b").write_bytes(whole[:place] + b"\x55" + whole[place + 1 :])
        with pytest.raises(rb.FormatError, match="CRC"):
            load_dataset(tmp_path / "b")


@real
def test_the_real_expert():
    replay = load_dataset(path := DATA / "imitation" / "cartpole_expert.npz")
    assert counts(replay) == (26_964, 57, 0)
    with np.load(path) as file:
        episodes, data = np.split(file["obs"], file["indices"] + np.arange(56) + 1), everything(replay)
        np.testing.assert_equal((data.action, data.reward), (file["acts"], file["rews"]))
    np.testing.assert_equal(data.observation, np.concatenate([obs[:-1] for obs in episodes]))
    np.testing.assert_equal(data.next_observation, np.concatenate([obs[1:] for obs in episodes]))
