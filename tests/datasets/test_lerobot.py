"""LeRobot's datasets. The lerobot package wrote the samples, and read them back: see scripts/lerobot_samples.py."""

import json
import os
import re
import shutil
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlbuffers as rb
from rlbuffers.datasets.inspection.files import summarise
from tests.datasets.files import counts, everything, steps_of

SAMPLES = Path(__file__).with_name("lerobot")
COMPARED = sorted(Path(os.environ.get("LEROBOT_SAMPLES", SAMPLES)).glob("v*.npz"))
TOP = "observation.images.top"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["v2.1", "v3"])
def folder(request, tmp_path):
    return Path(shutil.copytree(SAMPLES / request.param, tmp_path / "set"))


@pytest.fixture
def v2(tmp_path):
    return Path(shutil.copytree(SAMPLES / "v2.1", tmp_path / "set"))


def feature(data, name):
    for part in name.split("."):
        data = data[part]
    return data


def edit_info(folder, **changes):
    info = json.loads((folder / "meta/info.json").read_text())
    (folder / "meta/info.json").write_text(json.dumps(info | changes))
    return info


def rename(folder, names):
    """Rename features, or with None remove them."""
    features = {names.get(name, name): value for name, value in edit_info(folder)["features"].items()}
    edit_info(folder, features={name: value for name, value in features.items() if name})
    for path in folder.glob("data/*/*"):
        table = pq.read_table(path)
        pq.write_table(table.rename_columns([names.get(name) or name for name in table.column_names]), path)


def replace_column(path, name, values):
    table = pq.read_table(path)
    pq.write_table(table.set_column(table.column_names.index(name), name, pa.array(values)), path)


def last(folder, pattern):
    path = max(folder.glob(pattern))
    return path, re.escape(path.relative_to(folder).as_posix())


def last_video(folder):
    return last(folder, f"videos/**/{TOP}/**/*.mp4")


@pytest.mark.parametrize("path", COMPARED, ids=lambda path: path.stem)
@pytest.mark.parametrize("compress", [None, "lz4"])
def test_every_frame_and_window_is_what_lerobot_reads_back(path, compress, any_block_size):
    view = rb.Windows(4, tails="all", pad_mode="edge", next_observation=False)
    replay = rb.load_dataset(path.with_suffix(""), view=view, infos=True, compress=compress)
    windows, expected = everything(replay), dict(np.load(path))
    steps, names = windows[0], [name for name in expected if name.startswith(("observation", "action"))]
    assert len(names) >= 5
    for name in names:
        np.testing.assert_array_equal(feature(steps, name), expected[name], name)
        assert feature(steps, name).shape == expected[name].shape
        if f"window:{name}" in expected:
            np.testing.assert_array_equal(feature(windows, name).swapaxes(0, 1), expected[f"window:{name}"], name)
    np.testing.assert_array_equal(~windows.mask.T, expected["window:action_is_pad"])
    np.testing.assert_array_equal(steps.reward, expected["next.reward"])
    ends = np.diff(expected["episode_index"], append=-1) != 0
    np.testing.assert_array_equal(steps.terminated, ends & expected["next.done"])
    np.testing.assert_array_equal(steps.truncated, ends & ~expected["next.done"])
    np.testing.assert_array_equal(steps.first, expected["frame_index"] == 0)
    for name in ("timestamp", "task_index", "index", "next.success"):
        np.testing.assert_array_equal(steps.env_info[name], expected[name])
    assert [rb.unpad(steps.env_info[t])["task"] for t in range(len(ends))] == expected["task"].tolist()


def test_transitions_lack_only_the_last_step_of_a_truncated_episode(folder):
    assert counts(rb.load_dataset(folder)) == (12, 3, 1)
    assert counts(replay := rb.load_dataset(folder / "meta/info.json", ends="truncated")) == (12, 3, 3)
    assert not everything(replay).terminated.any()


def test_the_episodes_form_one_stream(folder):
    view = rb.Windows(12, across_episodes=True, next_observation=False)
    window = everything(rb.load_dataset(folder, view=view, infos=["index"]))
    assert window.env_info["index"].T.tolist() == [list(range(12))]
    assert np.flatnonzero(window.first).tolist() == [0, 5, 8]


def test_without_rewards_and_flags(v2):
    rename(v2, {"next.reward": None, "next.done": None})
    steps = steps_of(v2)
    assert not steps.reward.any() and not steps.terminated.any() and steps.truncated.sum() == 3
    assert np.flatnonzero(steps_of(v2, ends="terminated").terminated).tolist() == [4, 7, 11]


def test_done_with_truncated_is_a_time_limit(v2):
    rename(v2, {"next.success": "next.truncated"})
    for number, flags in enumerate([[0, 0, 0, 0, 1], [0, 0, 0], [0, 0, 0, 0]]):
        replace_column(v2 / f"data/chunk-000/episode_00000{number}.parquet", "next.truncated", np.array(flags, bool))
    assert np.flatnonzero(steps_of(v2).terminated).tolist() == [11]


def test_cameras_outside_fields_need_not_exist(folder):
    video, name = last_video(folder)
    video.unlink()
    with pytest.raises(rb.FormatError, match=f"{name} is missing.*fields="):
        rb.load_dataset(folder)
    shutil.rmtree(folder / "videos")
    replay = rb.load_dataset(folder, fields=["observation.images.wrist", "task_index"])
    image = {"wrist": rb.Array((32, 48, 3), "uint8")}
    assert replay.schema["observation"] == {"images": image, "task_index": rb.Array((), "int64")}
    with pytest.raises(rb.ConfigError, match=r"fields has 'state', but the dataset has .*observation\.state"):
        rb.load_dataset(folder, fields=["state"])


@pytest.mark.parametrize(
    ("names", "observation", "action"),
    [
        ({"observation.grid": "observation.state.grid"}, ["state", "state.grid"], None),
        ({"observation.grid": "action.grid", "action": "action.arm"}, ["state"], ["arm", "grid"]),
        ({"observation.grid": "action.original"}, ["state"], None),
        ({"observation.grid": "grid", "observation.state": "state", "action": "actions"}, ["grid", "state"], None),
    ],
)
def test_other_names_of_features(v2, names, observation, action):
    rename(v2, names | {TOP: None, "observation.images.wrist": None})
    steps = steps_of(v2)
    assert sorted(steps.observation._fields) == observation
    assert sorted(getattr(steps.action, "_fields", [])) == (action or [])


@pytest.mark.parametrize(
    "pattern", [f"videos/**/{TOP}/**/*.mp4", "data/*/*.parquet", "meta/episodes/*/*", "videos/*depth/*/*"]
)
def test_a_cut_file_is_named(tmp_path, pattern):
    folder = Path(shutil.copytree(SAMPLES / "v3", tmp_path / "set"))
    path, name = last(folder, pattern)
    whole = path.read_bytes()
    for size in (0, 40, len(whole) // 2, len(whole) - 60, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(rb.FormatError, match=name):
            rb.load_dataset(folder, path=tmp_path / "table")
        assert not (tmp_path / "table").exists()


def test_a_missing_data_file_is_named(folder):
    path, name = last(folder, "data/*/*")
    path.unlink()
    with pytest.raises(rb.FormatError, match=f"{name} is missing"):
        rb.load_dataset(folder)


def test_a_shorter_episodes_file_is_not_taken_for_anothers(v2):
    for pattern, problem in ((f"videos/*/{TOP}/*", "no frame at 0.300 s"), ("data/*/*", "4 steps .* It has 3")):
        _, shorter, longer = sorted(v2.glob(pattern))
        shutil.copy(shorter, longer)
        with pytest.raises(rb.FormatError, match=f"{longer.name}.*{problem}"):
            rb.load_dataset(v2)


def test_a_longer_episodes_video_is_not_taken_for_anothers(v2):
    longest, _, shorter = sorted(v2.glob(f"videos/*/{TOP}/*"))
    shutil.copy(longest, shorter)
    with pytest.raises(rb.FormatError, match=f"{shorter.name}: it lasts 0.500 s, but its episode 0.400 s"):
        rb.load_dataset(v2)


@pytest.mark.parametrize(("counter", "other"), [("index", "frame_index"), ("frame_index", "index")])
def test_rows_out_of_order_are_refused(folder, counter, other):
    rename(folder, {other: None})
    path, name = last(folder, "data/*/*")
    table = pq.read_table(path)
    pq.write_table(table.take([*range(len(table) - 2), len(table) - 1, len(table) - 2]), path)
    with pytest.raises(rb.FormatError, match=f"{name} has the rows of episode 2 out of order: {counter} goes"):
        rb.load_dataset(folder)


def test_frames_are_found_by_their_time(v2):
    """In a long video, whose frames are stored out of order."""
    with av.open(last_video(v2)[0], "w") as container:
        stream = container.add_stream(
            "libx264", 10, {"g": "25", "x264-params": "open-gop=1:scenecut=0"}, width=48, height=32
        )
        for level in range(200):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), level, "uint8"), "rgb24")))
        container.mux(stream.encode())
    with av.open(last_video(v2)[0]) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    replace_column(max(v2.glob("data/*/*")), "timestamp", np.float32([14.9, 2.4, 2.41, 19.9]))
    np.testing.assert_array_equal(steps_of(v2).observation.images.top[8:], frames[[149, 24, 24, 199]])


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ([[0.0] * 6] * 3 + [[0.0] * 5], "observation.state holds rows of varying length"),
        ([[0.0] * 6] * 3 + [None], "observation.state has empty values"),
        ([[0.0] * 5] * 4, r"observation.state holds float64 \[5\] from row 8 on, but float32 \[6\]"),
        ([{"x": 1}] * 4, "observation.state holds struct"),
    ],
)
def test_irregular_rows_are_refused(v2, values, problem):
    replace_column(max(v2.glob("data/*/*")), "observation.state", values)
    with pytest.raises(rb.FormatError, match=problem):
        rb.load_dataset(v2)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"codebase_version": "v1.6"}, "1.6, but only v2 and v3"),
        ({"total_episodes": 4}, "declares 4 episodes, but meta/episodes.* lists 3"),
        ({"features": []}, "features in meta/info.json"),
        ({"features": {"observation.state": {"dtype": "float32"}}}, "no feature named action"),
        ({"data_path": "../other.parquet"}, "only the dataset's own files"),
        ({"video_path": "{camera}.mp4"}, "video_path in meta/info.json"),
        ({"video_path": None}, "video_path in meta/info.json"),
    ],
)
def test_wrong_metadata_is_refused(folder, changes, problem):
    edit_info(folder, **changes)
    with pytest.raises(rb.FormatError, match=problem):
        rb.load_dataset(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_metadata_that_an_editor_saved(v2, encoding):
    for path in v2.glob("meta/*"):
        path.write_bytes((path.read_text("utf-8") + "\n\n").replace("\n", "\r\n").encode(encoding))
    assert rb.unpad(steps_of(v2, infos=["task"]).env_info[5]) == {"task": 'Öffne die Tür, "links"'}


@pytest.mark.parametrize(
    ("name", "problem"), [("episodes.jsonl", "line 3 of meta/episodes"), ("info.json", "info.json is not")]
)
def test_cut_metadata_is_named(v2, name, problem):
    (v2 / "meta" / name).write_bytes((v2 / "meta" / name).read_bytes()[:-5])
    with pytest.raises(rb.FormatError, match=problem):
        rb.load_dataset(v2)


def test_a_folder_above_leads_to_the_dataset(folder):
    with pytest.raises(rb.FormatError, match=f"Give one dataset, such as {re.escape(str(folder))}"):
        rb.load_dataset(folder.parent)


def test_inspect(folder):
    summary = summarise(folder)
    assert summary.format in ("LeRobot 2.1", "LeRobot 3.0") and not summary.notes
    assert (summary.steps, summary.terminated, summary.truncated, summary.lost) == (12, 2, 1, 1)
