"""D4RL's and d3rlpy's HDF5."""

import h5py
import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.datasets.load import load_dataset
from tests.datasets.files import DATA, counts, everything, five_rows, real, transitions, write_hdf5


@pytest.mark.parametrize("flags", [bool, "float32", ">i2"])
@pytest.mark.parametrize("shape", [(5,), (5, 1)])
def test_five_rows_with_successors_are_five_exact_transitions(tmp_path, any_block_size, flags, shape):
    arrays = five_rows()
    arrays |= {name: arrays[name].astype(flags).reshape(shape) for name in ("terminals", "timeouts")}
    replay = load_dataset(write_hdf5(tmp_path / "data.txt", arrays | {"rewards": arrays["rewards"].reshape(shape)}))
    assert transitions(replay) == [
        (0, 0, 0.1, 1, False, False),
        (1, 1, 0.2, 2, False, False),
        (2, 2, 0.3, 3, False, True),
        (10, 3, 0.4, 11, False, False),
        (11, 4, 0.5, 12, True, False),
    ]
    assert (counts(replay), replay.capacity) == ((5, 2, 0), 7)
    assert [everything(replay)[name].dtype for name in ("observation", "action", "reward")] == ["f4", "i4", "f8"]


def test_without_successors_the_timeout_is_lost_and_the_terminal_reward_stays(tmp_path, any_block_size):
    replay = load_dataset(write_hdf5(tmp_path / "data", five_rows(next_observations=None)))
    assert transitions(replay) == [
        (0, 0, 0.1, 1, False, False),
        (1, 1, 0.2, 2, False, True),
        (10, 3, 0.4, 11, False, False),
        (11, 4, 0.5, 11, True, False),
    ]
    assert counts(replay) == (5, 2, 1) and everything(replay).discount[-1] == 0


@pytest.mark.parametrize(("timeouts", "capacity"), [([0, 8, 11], 14), ([7, 8, 9, 10], 13), (range(12), 12)])
def test_a_one_step_timeout_takes_one_slot_unless_the_view_draws_it(tmp_path, any_block_size, timeouts, capacity):
    rows = np.arange(12.0)
    arrays = dict.fromkeys(("observations", "actions", "rewards"), rows)
    path = write_hdf5(tmp_path / "data", arrays | {"terminals": rows < 0, "timeouts": np.isin(rows, timeouts)})
    replay, ends = load_dataset(path, capacity=capacity), {*timeouts, 11}
    assert everything(replay).action.tolist() == [row for row in range(12) if row not in ends]
    assert counts(replay) == (12, len(ends), len(ends))
    windows = load_dataset(path, view=rb.Windows(1, next_observation=False))
    assert everything(windows).action[0].tolist() == rows.tolist()


def write_d3rlpy_2(path, episodes, **changes):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": len(episodes)}
    for number, (rows, terminated) in enumerate(episodes):
        column = np.array(rows, "float32")[:, None]
        arrays |= {f"{name}_{number}": column for name in ("observations", "actions", "rewards")}
        arrays[f"terminated_{number}"] = terminated
    return write_hdf5(path, {k: v for k, v in (arrays | {"version": "2.1"} | changes).items() if v is not None})


@pytest.mark.parametrize("style", ["successors", "d4rl", "d3rlpy 1", "d3rlpy 2"])
@pytest.mark.parametrize("seed", range(4))
def test_random_files_agree_with_a_list_of_episodes(tmp_path, any_block_size, style, seed):
    generator, episodes, expected, lost = np.random.default_rng(seed), [], [], 0
    for number in range(12):
        rows, terminated = [100 * number + t for t in range(generator.integers(1, 5))], bool(generator.integers(2))
        episodes.append((rows, terminated))
        kept = rows if terminated or style == "successors" else rows[:-1]
        lost += len(rows) - len(kept)
        for row in kept:
            last, unknown = row == kept[-1], row == rows[-1] and style != "successors"
            expected.append((row, row, row, row + (not unknown), last and terminated, last and not terminated))
    values = np.concatenate([rows for rows, _ in episodes]).astype("float32")
    ends = np.isin(values, [rows[-1] for rows, _ in episodes])
    terminals = np.isin(values, [rows[-1] for rows, terminated in episodes if terminated])
    arrays = {"observations": values, "actions": values, "rewards": values, "terminals": terminals}
    if style == "d3rlpy 2":
        path = write_d3rlpy_2(tmp_path / "data", episodes)
    elif style == "d3rlpy 1":
        early = np.roll(terminals, -1) & ~ends
        path = write_hdf5(tmp_path / "data", arrays | {"terminals": terminals | early, "episode_terminals": ends})
    else:
        timeouts = ends & ~terminals & (values != values[-1])  # the last episode has no flag
        more = {"next_observations": values + 1} if style == "successors" else {}
        path = write_hdf5(tmp_path / "data", arrays | {"timeouts": timeouts} | more, compression="gzip")
    replay = load_dataset(path, view=rb.Transitions(n_step=1))
    assert transitions(replay) == expected
    assert counts(replay) == (len(values), 12, lost)
    assert replay.capacity == len(expected) + sum(row[4] or row[5] for row in expected) + lost
    assert len(load_dataset(path, view=rb.Transitions(n_step=3)).keys()) == len(expected), "an episode was left open"


def test_a_jump_in_the_observations_ends_an_episode_that_no_flag_does(tmp_path, any_block_size):
    with pytest.warns(UserWarning, match="next_observations differs 1 times"):
        replay = load_dataset(write_hdf5(tmp_path / "data", five_rows(timeouts=None)))
    assert transitions(replay)[2] == (2, 2, 0.3, 3, False, True) and counts(replay) == (5, 2, 0)


def test_nan_a_signed_zero_and_a_wider_copy_are_no_jumps(tmp_path, any_block_size):
    values = np.array([0.1, np.nan, -0.0, 0.3, 0.4, 0.7])
    arrays = five_rows(observations=values[:-1].astype("float32"), next_observations=values[1:] + 0, timeouts=None)
    replay = load_dataset(write_hdf5(tmp_path / "data", arrays))
    assert counts(replay) == (5, 1, 0) and everything(replay).next_observation[-1] == 0.7


def test_groups_become_dicts_and_infos_come_on_request(tmp_path):
    arrays = five_rows(observations=None, next_observations=None, rewards=np.arange(5) + 2**24)
    arrays |= {"observations/arm/angle": np.arange(5.0), "observations/task": ["a", "bé", "", "d", "e"]}
    arrays |= {"infos/qpos": np.arange(10).reshape(5, 2), "infos/odd": np.zeros(3), "metadata/policy": np.zeros(9)}
    path = write_hdf5(tmp_path / "data", arrays)
    data = everything(load_dataset(path))
    assert rb.unpad(data[1])["observation"] == {"arm": {"angle": 1}, "task": "bé"} and "env_info" not in data._fields
    assert data.reward.tolist() == [2**24 + row for row in (0, 1, 3, 4)]
    assert everything(load_dataset(path, infos=["qpos"])).env_info.qpos[:, 0].tolist() == [0, 2, 6, 8]
    with pytest.raises(rb.FormatError, match=r"infos/odd has 3 rows.*infos=\["):
        load_dataset(path, infos=True)
    with pytest.raises(rb.ConfigError, match="no info named 'qvel'"):
        load_dataset(path, infos=["qvel"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.zeros(4)}, "actions has 4 rows, but observations has 5"),
        ({"timeouts": np.zeros(6)}, "timeouts has 6 rows"),
        ({"next_observations": np.zeros((5, 2))}, r"next_observations is \(5, 2\)"),
        ({"rewards": np.zeros((5, 2))}, "rewards is .* one number for each step"),
        ({"rewards": None}, "rewards is missing"),
        ({"terminals": None}, "terminals is missing"),
        ({"terminals": np.array([0, 0, 0, np.nan, 1])}, "terminals holds nan in row 3"),
        ({"actions": 3}, "actions is a single value"),
        ({"actions": np.zeros(5, "i4,i4")}, "actions holds .* only numbers"),
        ({name: values[:0] for name, values in five_rows().items()}, "no steps"),
    ],
)
def test_an_inconsistent_file_is_named_with_the_cause(tmp_path, changes, message):
    with pytest.raises(rb.FormatError, match=f"bad.h5: .*{message}"):
        load_dataset(write_hdf5(tmp_path / "bad.h5", five_rows(**changes)))


def test_what_is_doubtful_is_loaded_with_a_warning(tmp_path):
    path = write_hdf5(tmp_path / "a", five_rows(episode_terminals=[0, 0, 1, 0, 1], terminals=[1, 0, 0, 0, 1]))
    with pytest.warns(UserWarning, match="terminals is set 1 times in the middle"):
        assert counts(load_dataset(path)) == (5, 2, 0)
    with h5py.File(write_hdf5(tmp_path / "b", five_rows(observations=None, next_observations=None)), "a") as file:
        file.create_dataset("observations", (5, 1), "float32", chunks=(1, 1))[:3] = 1
    with pytest.warns(UserWarning, match="observations .* never written"):
        load_dataset(tmp_path / "b")


def test_d3rlpy_2_has_tuples_and_its_own_faults(tmp_path):
    episodes = [([0, 1], True), ([10, 11, 12], False), ([20], True)]
    pair = {"observations_0": None, "observations_0_0": np.ones((2, 3)), "observations_0_1": np.array([7, 8])}
    data = everything(load_dataset(write_d3rlpy_2(tmp_path / "pair", episodes[:1], **pair)))
    assert data.observation.item0.shape == (2, 3) and data.observation.item1.tolist() == [7, 8]
    for changes, message in (
        ({"observations_1": np.zeros((2, 1))}, "episode 1: observations has 2 rows, but actions has 3"),
        ({"actions_2": None}, "episode 2: actions_2 is missing"),
        ({"num_episodes": 10**12}, "num_episodes is 1000000000000"),
        ({"version": "3.0"}, "version 3.0"),
    ):
        with pytest.raises(rb.FormatError, match=message):
            load_dataset(write_d3rlpy_2(tmp_path / "bad", episodes, **changes))


@real
@pytest.mark.filterwarnings("error")
def test_the_real_d3rlpy_file():
    replay = load_dataset(path := DATA / "agilerl" / "cartpole_v1.1.0.h5")
    assert counts(replay) == (99_866, 1_582, 134)
    with h5py.File(path) as file:
        observations, actions, ends, terminals = (
            file[name][:] for name in ("observations", "actions", "episode_terminals", "terminals")
        )
    kept, data = np.flatnonzero((ends == 0) | (terminals == 1)), everything(replay)
    np.testing.assert_equal((data.observation, data.action), (observations[kept], actions[kept]))
    np.testing.assert_equal(data.terminated, ends[kept] == 1)
    np.testing.assert_equal(data.next_observation[~data.terminated], observations[kept[~data.terminated] + 1])
