"""What is in no known format is refused with what was seen there, and with the way out."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.datasets.load import load_dataset
from tests.datasets.files import five_rows, random_episodes, write_hdf5, write_minari, write_npz

ZARR = [".zgroup", "data/.zgroup", "data/action/0.0", "meta/episode_ends/0"]


def refusal(path):
    with pytest.raises(rb.FormatError) as caught:
        load_dataset(path)
    seen, _, way_out = str(caught.value).removeprefix(f"{path}: ").partition(" load_dataset reads ")
    assert all(words in way_out for words in ("D4RL", "Minari", "Replay.add_episode")), caught.value
    assert len(seen) < 500 and "damaged" not in seen
    return seen


def npy():
    np.save(file := io.BytesIO(), np.zeros(3))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "seen"),
    [
        (b"", "empty"),
        (pickle.dumps([1]), "pickle"),
        (gzip.compress(b"steps", mtime=0), "gzip"),
        (b"PAR1", "Parquet"),
        (npy(), ".npy"),
        (b"PK,reward\n1,2\n", "text, as CSV and JSON are, in no known format: it starts with 'PK,reward"),
        (("a" + "é" * 99).encode(), "starts with 'aéé"),
        (b"\0\0\0\x18ftypmp42", "ftypmp42"),
    ],
    ids=lambda value: value[:8] if isinstance(value, str) else "",
)
def test_a_file_is_described_by_its_start(tmp_path, content, seen):
    (tmp_path / "a.hdf5").write_bytes(content)
    assert seen in refusal(tmp_path / "a.hdf5")


@pytest.mark.parametrize(("write", "kind"), [(write_hdf5, "an HDF5 file"), (write_npz, "an .npz file")])
@pytest.mark.parametrize(
    ("names", "seen"),
    [
        (["actions", "dones", "obs"], "It holds actions, dones, obs."),
        (["action", "observations/qpos"], "It holds action, observations/{qpos}."),
        (["actions", "dones", "observations", "rewards"], "dones, observations, rewards. For D4RL's layout, terminals"),
        (["data/demo_0/actions", "data/demo_1/actions", "mask/train"], "data/{demo_0/{actions}, demo_1}, mask/{train}"),
        (["episode_0/act", "episode_0/obs"], "episode_0/{act, obs}"),
        ([f"run{number:03}/obs" for number in range(300)], "run019 and 280 more"),
        ([], "nothing in it"),
    ],
)
def test_a_file_of_other_arrays_is_described_by_their_names(tmp_path, write, kind, names, seen):
    found = refusal(write(tmp_path / "a", dict.fromkeys(names, np.zeros(3))))
    assert seen in found and "imitation" not in found and (kind in found or not names)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("names", "seen"),
    [
        (ZARR, "zarr store"),
        (ZARR, "meta/{episode_ends/{0}}"),
        (["data/chunk-000/file.parquet", "meta/info.json"], "meta/{info.json}"),
        (["manifest.json", "steps.csv"], "manifest.json, steps.csv"),
        (["0/frame.png", "metadata.json"], "0/{frame.png}, metadata.json"),
    ],
)
def test_a_folder_or_an_archive_is_described_by_its_entries(tmp_path, zipped, names, seen):
    with zipfile.ZipFile(tmp_path / "archive", "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
        archive.extractall(tmp_path / "folder")
    found = refusal(tmp_path / ("archive" if zipped else "folder"))
    assert seen in found and ("a zip archive" if zipped else "a folder") in found and "Minari" not in found


def test_another_programs_manifest_does_not_hide_a_dataset(tmp_path):
    space = spaces.Discrete(3)
    folder = write_minari(tmp_path / "set", space, space, random_episodes(space, space, [3]))
    (folder / "manifest.json").write_text('{"files": []}')
    assert len(load_dataset(folder)) == 3


def test_a_damaged_save_is_not_called_unknown(tmp_path):
    load_dataset(write_hdf5(tmp_path / "a", five_rows())).save(tmp_path / "saved")
    (tmp_path / "saved" / "manifest.json").write_text('{"form')
    with pytest.raises(rb.FormatError, match="corrupt or truncated"):
        load_dataset(tmp_path / "saved")


def test_the_id_of_a_local_minari_dataset_leads_to_its_folder(tmp_path, monkeypatch):
    space = spaces.Discrete(3)
    folder = write_minari(tmp_path / "set-v0", space, space, random_episodes(space, space, [3]))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(rb.FormatError, match="no such file") as caught:
        load_dataset("set-v0")
    assert f"give its folder, {folder}" in str(caught.value)
