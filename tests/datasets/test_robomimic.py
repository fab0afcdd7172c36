"""robomimic's and Isaac Lab's HDF5."""

import h5py
import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.datasets.inspection.files import summarise
from tests.datasets.files import DATA, counts, everything, real, steps_of, write_hdf5

pytestmark = pytest.mark.filterwarnings("error")


def demos(path, changes=(), without=()):
    """Demo N has N % 3 + 2 steps, from 10 N on. The even ones are done from their second step on."""
    arrays = {"mask/train": np.array([b"demo_0"])}
    for number in (10, 2, 3):
        x = 10.0 * number + np.arange(number % 3 + 2)
        parts = {"actions": -x, "rewards": x / 2, "dones": (x > x[0]) * (1 - number % 2), "states": x}
        for name, values in (("obs", x), ("next_obs", x + 1)):
            parts |= {f"{name}/x": values, f"{name}/camera": np.tile(values[:, None, None], (4, 4)).astype("uint8")}
        arrays |= {f"data/demo_{number}/{name}": v for name, v in parts.items() if name.split("/")[0] not in without}
    return write_hdf5(path, {name: values for name, values in (arrays | dict(changes)).items() if values is not None})


X = [20, 21, 22, 23, 30, 31, 100, 101, 102]


def test_demos_come_in_the_order_of_their_numbers(tmp_path, any_block_size):
    replay = rb.load_dataset(demos(tmp_path / "a"), infos=True)
    steps = everything(replay)
    assert counts(replay) == (9, 3, 0)
    assert steps.observation.x.tolist() == steps.observation.camera[:, 3, 3].tolist() == X
    assert (-steps.action).tolist() == (2 * steps.reward).tolist() == steps.env_info.states.tolist() == X
    assert (steps.next_observation.x - 1).tolist() == X
    assert np.flatnonzero(steps.terminated).tolist() == [3, 8] and np.flatnonzero(steps.truncated).tolist() == [5]
    assert not everything(rb.load_dataset(tmp_path / "a", ends="truncated")).terminated.any()


def test_without_successors_rewards_or_flags(tmp_path, any_block_size):
    path = demos(tmp_path / "a", without=("next_obs", "rewards", "dones"))
    steps = steps_of(path)
    assert steps.observation.x.tolist() == X and not steps.reward.any() and not steps.terminated.any()
    assert np.flatnonzero(steps.truncated).tolist() == [3, 5, 8]
    assert counts(rb.load_dataset(path)) == (9, 3, 3)
    assert counts(rb.load_dataset(path, ends="terminated")) == (9, 3, 0)


def test_a_successor_that_is_not_the_next_row_is_kept(tmp_path):
    with pytest.warns(UserWarning, match="differs 1 times"):
        steps = everything(rb.load_dataset(demos(tmp_path / "a", {"data/demo_2/next_obs/x": [21.0, 99, 23, 24]})))
    assert steps.next_observation.x[:3].tolist() == [21, 99, 23] and steps.first[2]


def test_done_and_then_not_done_is_told(tmp_path):
    with pytest.warns(UserWarning, match="dones is set 1 times in the middle of an episode"):
        assert counts(rb.load_dataset(demos(tmp_path / "a", {"data/demo_2/dones": [0, 1, 0, 1]}))) == (9, 3, 0)


def test_the_widest_dtype_is_taken_and_empty_demos_are_skipped(tmp_path):
    changes = {"data/demo_2/actions": np.int8([1, 2, 3, 4]), "data/demo_3/actions": [0.1, 0.2]}
    changes |= {"data/demo_0/initial_state/x": [1], "data/demo_1/actions": np.zeros((0, 7))}
    assert steps_of(demos(tmp_path / "a", changes)).action[:6].tolist() == [1, 2, 3, 4, 0.1, 0.2]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"data/demo_3/obs/camera": None}, "demo_3: obs/camera is missing, but earlier demos have it.*fields="),
        ({"data/demo_3/obs/camera": np.zeros((3, 4, 4))}, r"demo_3: obs/camera is float64 \[3, 4, 4\], but 2 actions"),
        ({"data/demo_3/obs/camera": np.zeros((2, 5, 4))}, r"demo_3: obs/camera .* uint8 \[2, 4, 4\]"),
        ({"data/demo_3/obs/depth": np.zeros(2)}, "demo_3: obs/depth is here, but in no earlier demo"),
    ],
)
def test_an_irregular_observation_is_refused_unless_it_is_left_out(tmp_path, changes, problem):
    with pytest.raises(rb.FormatError, match=problem):
        rb.load_dataset(demos(tmp_path / "a", changes))
    replay = rb.load_dataset(tmp_path / "a", fields=["x"])
    assert list(replay.schema["observation"]) == ["x"] and everything(replay).observation.x.tolist() == X


def test_a_cut_file_is_named(tmp_path):
    path = demos(tmp_path / "cut.hdf5")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(rb.FormatError, match=r"cut\.hdf5 is damaged or cut short"):
        rb.load_dataset(path)


def test_raw_states_lead_to_robomimics_script(tmp_path):
    with pytest.raises(rb.FormatError, match="dataset_states_to_obs"):
        rb.load_dataset(demos(tmp_path / "a", without=("obs", "next_obs")))


@real
def test_isaac_labs_own_file():
    path = DATA / "isaaclab" / "reach_generated.hdf5"
    steps, summary = steps_of(path, infos=True), summarise(path)
    assert (summary.steps, summary.truncated, summary.returns.total, summary.notes) == (281, 8, 0, [])
    with h5py.File(path) as file:
        places = {"actions": steps.action, **{f"obs/{name}": values for name, values in steps.observation.items()}}
        places["states/articulation/robot/root_pose"] = steps.env_info.states.articulation.robot.root_pose
        assert len(places) == 8
        for place, values in places.items():
            np.testing.assert_array_equal(values, np.concatenate([file[f"data/demo_{n}/{place}"] for n in range(8)]))
