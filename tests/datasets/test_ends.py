"""Ends that a file does not tell from time limits, and `ends=`."""

import numpy as np
import pytest
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.datasets.load import load_dataset
from tests.datasets.files import counts, everything, five_rows, random_episodes, write_hdf5, write_minari, write_npz

pytestmark = pytest.mark.filterwarnings("error")
STYLES = ["imitation", "D4RL", "D4RL npz", "no successors"]


def write(path, style, lengths, done=None, timeouts=None):
    """`done` and `timeouts` have a flag for each episode. By default all are done, and there is no timeouts array."""
    done, stops = np.ones(len(lengths), bool) if done is None else np.array(done, bool), np.cumsum(lengths)
    seen = [100.0 * number + np.arange(length + 1) for number, length in enumerate(lengths)]
    ones = np.ones(stops[-1])
    if style == "imitation":
        arrays = {"obs": np.concatenate(seen), "acts": ones, "rews": ones, "indices": stops[:-1], "terminal": done}
        return write_npz(path, arrays)
    arrays = {"observations": np.concatenate([part[:-1] for part in seen]), "actions": ones, "rewards": ones}
    for name, flags in (("terminals", done), ("timeouts", timeouts)):
        if flags is not None:
            arrays[name] = np.isin(np.arange(len(ones)), stops[np.array(flags, bool)] - 1)
    if style != "no successors":
        arrays["next_observations"] = arrays["observations"] + 1
    return (write_npz if style == "D4RL npz" else write_hdf5)(path, arrays)


def end_flags(replay):
    """The last observation that was acted on in each terminated episode, and in each truncated one."""
    data = everything(replay)
    assert ((data.discount == 0) == data.terminated).all()
    return data.observation[data.terminated].tolist(), data.observation[data.truncated].tolist()


@pytest.mark.parametrize("style", STYLES)
def test_episodes_that_all_terminate_at_one_length_are_told_once(tmp_path, any_block_size, style):
    path = write(tmp_path / "a", style, [4, 4, 4])
    with pytest.warns(UserWarning, match='3 episodes "terminate" at one length, 4 steps.*ends="truncated"') as told:
        assert end_flags(load_dataset(path)) == ([3, 103, 203], [])
    assert [warning.filename for warning in told] == [__file__]
    assert end_flags(load_dataset(path, ends="terminated")) == ([3, 103, 203], [])
    replay, lost = load_dataset(path, ends="truncated"), style == "no successors"
    assert end_flags(replay) == ([], [2, 102, 202] if lost else [3, 103, 203])
    assert counts(replay) == (12, 3, 3 * lost) and replay.capacity == 15


@pytest.mark.parametrize("style", STYLES[:3])
def test_an_unfinished_last_episode_hides_nothing_and_stays_truncated(tmp_path, any_block_size, style):
    path = write(tmp_path / "a", style, [4, 4, 2], done=[1, 1, 0])
    with pytest.warns(UserWarning, match="2 longest episodes"):
        load_dataset(path)
    assert end_flags(load_dataset(path, ends="terminated")) == ([3, 103], [201])


def test_terminals_that_are_set_at_timeouts_too_are_told_from_true_ones(tmp_path, any_block_size):
    path = write(tmp_path / "a", "D4RL", [2, 4, 3, 4], timeouts=[0, 1, 0, 1])
    with pytest.warns(UserWarning, match='2 longest episodes all "terminate" at one length, 4 steps'):
        load_dataset(path)
    assert end_flags(load_dataset(path, ends="truncated")) == ([1, 202], [103, 303])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("lengths", "done"),
    [([4], None), ([1, 1, 1], None), ([4, 3, 4], None), ([3, 3, 4], None), ([3, 3, 5], [1, 1, 0])],
    ids=["one episode", "a bandit", "a shorter one", "a longer one", "a longer unfinished one"],
)
def test_other_lengths_raise_no_alarm(tmp_path, any_block_size, style, lengths, done):
    assert len(load_dataset(write(tmp_path / "a", style, lengths, done))) == sum(lengths)


def test_a_file_that_tells_its_ends_is_believed(tmp_path):
    fixed_horizon = write(tmp_path / "a", "D4RL", [4, 4, 4], timeouts=[0, 0, 0])
    falls_at_the_limit = write(tmp_path / "b", "D4RL", [4, 4, 4], done=[1, 0, 1], timeouts=[1, 1, 1])
    assert end_flags(load_dataset(fixed_horizon)) == ([3, 103, 203], [])
    assert end_flags(load_dataset(falls_at_the_limit))[0] == [3, 203]
    space = spaces.Discrete(3)
    minari = write_minari(tmp_path / "c", space, space, random_episodes(space, space, [3, 3]))
    load_dataset(minari).save(tmp_path / "d")
    for path in (fixed_horizon, minari, tmp_path / "d"):
        with pytest.warns(UserWarning, match='ends="truncated" changes nothing'):
            assert end_flags(load_dataset(path, ends="truncated")) == end_flags(load_dataset(path))


def test_a_long_file_with_no_end_at_all_is_told(tmp_path):
    with pytest.warns(UserWarning, match="2,000 steps load as one episode.*add a timeouts array"):
        load_dataset(write(tmp_path / "a", "no successors", [1000, 1000], done=[0, 0]))
    assert counts(load_dataset(write(tmp_path / "b", "no successors", [1000, 1000], [0, 0], [1, 1])))[1] == 2
    for style, length, done in (("no successors", 1000, 0), ("no successors", 2000, 1), ("D4RL", 2000, 0)):
        assert counts(load_dataset(write(tmp_path / "c", style, [length], [done])))[1] == 1


@pytest.mark.parametrize("ends", ["timeout", True, np.array([2, 5])])
def test_another_value_is_refused(tmp_path, ends):
    with pytest.raises(rb.ConfigError, match='ends must be "truncated", "terminated" or None'):
        load_dataset(write_hdf5(tmp_path / "a", five_rows()), ends=ends)
