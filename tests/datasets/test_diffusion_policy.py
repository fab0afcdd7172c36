"""Diffusion Policy's zarr."""

import json
import pickle
import shutil
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr

import rlbuffers as rb
from rlbuffers.datasets.inspection.files import summarise
from tests.datasets.files import DATA, Tripwire, counts, everything, real, steps_of

pytestmark = pytest.mark.filterwarnings("error")
STATE = np.arange(1, 21, dtype=">f4").reshape(10, 2)
IMAGE = np.random.default_rng(0).integers(0, 256, (10, 16, 16, 3), "uint8")


def store(folder, version=2, changes=(), **options):
    arrays = {"data/state": STATE, "data/img": IMAGE, "data/action": -STATE, "meta/episode_ends": np.array([3, 10])}
    root = zarr.open_group(folder, mode="w", zarr_format=version)
    blosc = numcodecs.Blosc("lz4") if version == 2 else zarr.codecs.BloscCodec()
    for name, values in (arrays | dict(changes)).items():
        if values is not None:
            chunks = (4, *values.shape[1:])
            shards = {"shards": (8, *chunks[1:])} if options.get("sharded") else {}
            root.create_array(name, data=values, chunks=chunks, compressors=blosc, **shards)
    return folder


def zipped(folder, with_folder):
    inside = (folder.parent, folder.name) if with_folder else (folder,)
    return Path(shutil.make_archive(str(folder.parent / "archive"), "zip", *inside))


@pytest.mark.parametrize(("version", "sharded"), [(2, False), (3, False), (3, True)])
@pytest.mark.parametrize("packing", [None, False, True], ids=["folder", "zip", "zipped-folder"])
def test_every_kind_of_store(tmp_path, version, sharded, packing, any_block_size):
    folder = store(tmp_path / "a", version, sharded=sharded)
    steps = steps_of(folder if packing is None else zipped(folder, packing))
    np.testing.assert_equal((*steps.observation, steps.action), (IMAGE, STATE, -STATE))
    assert np.flatnonzero(steps.truncated).tolist() == [2, 9] and not steps.terminated.any() and not steps.reward.any()


def test_rewards_flags_and_groups(tmp_path):
    changes = {"data/reward": STATE[:, 0], "data/done": np.arange(10) == 2, "data/arm/pose": STATE}
    steps = steps_of(store(tmp_path / "a", changes=changes))
    assert steps.observation._fields == ("arm", "img", "state")
    np.testing.assert_equal((steps.reward, steps.observation.arm.pose), (STATE[:, 0], STATE))
    assert np.flatnonzero(steps.terminated).tolist() == [2] and np.flatnonzero(steps.truncated).tolist() == [9]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("size", [0, 20, -1])
def test_a_cut_chunk_is_named(tmp_path, version, size):
    """Blosc itself would return wrong pixels."""
    chunk = store(tmp_path / "a", version) / "data/img" / ("1.0.0.0" if version == 2 else "c/1/0/0/0")
    chunk.write_bytes(chunk.read_bytes()[:size])
    for path in (tmp_path / "a", zipped(tmp_path / "a", True)):
        with pytest.raises(rb.FormatError, match=r"data/img.* cut short"):
            rb.load_dataset(path)
        assert counts(rb.load_dataset(path, fields="state")) == (10, 2, 2)


def test_a_cut_archive_is_named(tmp_path):
    path = zipped(store(tmp_path / "a"), False)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(rb.FormatError, match=r"archive\.zip is damaged or cut short"):
        rb.load_dataset(path)


def test_a_missing_chunk_is_told(tmp_path):
    (store(tmp_path / "a") / "data/state/1.0").unlink()
    with pytest.warns(UserWarning, match="data/state lacks 1 of its 3 chunks"):
        rb.load_dataset(tmp_path / "a")


@pytest.mark.parametrize(
    ("description", "problem"),
    [
        ({"compressor": {"id": "pickle"}}, "data/img .*pickle"),
        ({"compressor": None, "filters": [{"id": "pickle"}]}, "data/img .*pickle"),
        ({"compressor": None, "filters": [{"id": "pickle"}], "dtype": "|O"}, "data/img .*pickle"),
        ({"compressor": {"id": "imagecodecs_jpegxl"}}, "data/img .* needs a codec .*jpegxl"),
        (None, "data/img is damaged"),
    ],
)
def test_an_array_that_cannot_be_read_can_be_left_out(tmp_path, description, problem):
    path = store(tmp_path / "a") / "data/img/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | description)) if description else path.unlink()
    path.with_name("0.0.0.0").write_bytes(pickle.dumps(Tripwire()))
    with pytest.raises(rb.FormatError, match=problem):
        rb.load_dataset(tmp_path / "a")
    assert list(rb.load_dataset(tmp_path / "a", fields=["state"]).schema["observation"]) == ["state"]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"data/action": None}, "data holds img, state, but needs action.*load_arrays"),
        ({"data/action": STATE[:9]}, "actions has 9 rows"),
        ({"meta/episode_ends": np.array([3, 7])}, "ends at 7, and the arrays have 10 rows"),
    ],
)
def test_an_inconsistent_store_is_refused(tmp_path, changes, problem):
    with pytest.raises(rb.FormatError, match=problem):
        rb.load_dataset(store(tmp_path / "a", changes=changes))


def test_cameras_that_would_not_fit_are_refused_with_the_ways_out(tmp_path):
    root = zarr.open_group(store(tmp_path / "a"), mode="a")
    root.create_array("data/img", shape=(10, 1 << 20, 1 << 20), chunks=(1, 64, 64), dtype="uint8", overwrite=True)
    with pytest.raises(rb.MemoryLimitError, match=r"declares 10 steps.*path=.*compress=.*fields="):
        rb.load_dataset(tmp_path / "a")


@real
def test_action_chunks_of_push_t():
    """As in the manual, against Diffusion Policy's rule: indices are clipped to the episode."""
    path = DATA / "pusht" / "pusht_state.zarr.zip"
    view = rb.Windows(15, burn_in=1, tails="all", pad_mode="edge", next_observation=False, observation_length=1)
    replay, summary = rb.load_dataset(path, view=view), summarise(path)
    assert counts(replay) == (25650, 206, 0) and (summary.steps, summary.truncated, summary.notes) == (25650, 206, [])
    with zarr.storage.ZipStore(path, mode="r") as archive:
        root = zarr.open_group(archive, mode="r")
        state, action, ends = root["data/state"][:], root["data/action"][:], root["meta/episode_ends"][:]
    episode = np.searchsorted(ends, np.arange(25650), side="right")
    wanted = np.arange(25650) + np.arange(-1, 15)[:, None]
    rows, chunks = wanted.clip(np.append(0, ends)[episode], ends[episode] - 1), everything(replay)
    np.testing.assert_array_equal(chunks.action, action[rows])
    np.testing.assert_array_equal(chunks.observation.state, state[rows[:2]])
    np.testing.assert_array_equal(chunks.mask, rows == wanted)
