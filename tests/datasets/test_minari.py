"""Minari's three storages, written and read by the minari package as the oracle."""

import json
import shutil

import h5py
import numpy as np
import pytest
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.datasets import episodic
from rlbuffers.datasets.load import load_dataset
from tests.datasets.files import (
    DATA,
    STORAGES,
    assert_equals_minari,
    counts,
    edit_metadata,
    everything,
    random_episodes,
    real,
    write_minari,
)

BOX, DISCRETE, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=1), spaces.Box(0, 255, (32, 40, 3), "uint8")
NESTED = spaces.Dict(
    arm=spaces.Dict(angles=spaces.Box(-1, 1, (2, 3), "float64"), grip=spaces.MultiBinary(3)),
    pair=spaces.Tuple([spaces.Discrete(9)] * 11 + [spaces.MultiDiscrete([4, 5])]),
    mission=spaces.Text(6, charset="aé界"),
    camera=IMAGE,
    depth=spaces.Box(0, 255, (32, 32), "uint8"),
    grid=spaces.Box(0, 255, (7, 7, 3), "uint8"),
)
every_storage = pytest.mark.parametrize("storage", STORAGES)


def simple(folder, storage="hdf5", lengths=(3, 4, 2), change=lambda episodes: None):
    change(episodes := random_episodes(BOX, DISCRETE, lengths))
    return write_minari(folder, BOX, DISCRETE, episodes, storage)


@every_storage
@pytest.mark.parametrize("jpeg", [True, False])
def test_every_kind_of_space_equals_what_minari_reads(tmp_path, storage, jpeg, any_block_size):
    action = spaces.Tuple((DISCRETE, spaces.Text(4), BOX))
    episodes = random_episodes(NESTED, action, [3, 1, 5])
    episodes[1]["observations"]["camera"][:] = 0  # equal images, whose encodings are stored without their lengths
    folder = write_minari(tmp_path / "set", NESTED, action, episodes, storage, jpeg_encoding=jpeg)
    edit_metadata(folder, jpeg_encoding=None)  # as before Minari had the key
    replay = load_dataset(folder)
    edit_metadata(folder, jpeg_encoding=jpeg)
    assert_equals_minari(replay, folder)
    assert replay.schema["observation"] == rb.schema_from_space(NESTED) and replay.capacity == 12


@every_storage
@pytest.mark.parametrize("kept", [0, 5000, 1 << 20])
def test_episode_10_follows_episode_9_whatever_the_survey_keeps(tmp_path, monkeypatch, storage, kept):
    monkeypatch.setattr(episodic, "_KEPT_BYTES", kept)
    folder = simple(tmp_path / "set", storage, range(1, 13))
    assert_equals_minari(load_dataset(folder), folder)


@every_storage
def test_any_of_its_paths_will_do(tmp_path, storage):
    data = simple(tmp_path / "set", storage) / "data"
    for path in (data, str(data.parent), data / "metadata.json", *data.glob("*.hdf5")):
        assert counts(load_dataset(path)) == (9, 3, 0)


@every_storage
def test_a_missing_final_observation_names_its_episode_and_field(tmp_path, storage):
    def shorten(episodes):
        episodes[1]["observations"] = episodes[1]["observations"][:4]

    with pytest.raises(rb.FormatError, match=r"set: episode.1: observations has 4 rows, but .*4.* needs? 5"):
        load_dataset(simple(tmp_path / "set", storage, change=shorten))


@every_storage
def test_integer_rewards_in_the_first_episode_do_not_round_later_ones(tmp_path, storage):
    def change(episodes):
        episodes[0]["rewards"], episodes[1]["rewards"] = [0, 1, 0], [0.1, 0, 0.5, 1]

    replay = load_dataset(simple(tmp_path / "set", storage, (3, 4), change))
    assert everything(replay).reward.tolist() == [0, 1, 0, 0.1, 0, 0.5, 1]


@every_storage
def test_an_unflagged_end_is_a_truncation_and_an_inner_flag_is_kept(tmp_path, storage):
    def change(episodes):
        episodes[0]["truncations"][:] = False
        episodes[1]["terminations"][1] = True

    with pytest.warns(UserWarning, match="makes 4 episodes"):
        data = everything(load_dataset(simple(tmp_path / "set", storage, change=change)))
    assert (np.flatnonzero(data.truncated).tolist(), np.flatnonzero(data.terminated).tolist()) == ([2, 8], [4, 6])


@every_storage
def test_a_steps_info_is_the_one_that_its_action_returned(tmp_path, storage, any_block_size):
    def inform(episodes):
        for episode in episodes:
            t = np.arange(len(episode["rewards"]) + 1)
            episode["infos"] = {"t": t, "arm": {"pose": np.ones((len(t), 2, 3))}, "word": ["é" * n for n in t]}

    folder = simple(tmp_path / "set", storage, change=inform)
    infos = everything(load_dataset(folder, infos=True)).env_info
    assert infos.t.tolist() == [1, 2, 3, 1, 2, 3, 4, 1, 2] and infos.arm.pose.shape == (9, 2, 3)
    assert rb.unpad(infos[6])["word"] == "éééé"
    assert everything(load_dataset(folder, infos="t")).env_info._fields == ("t",)


@every_storage
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"total_episodes": 4}, rb.FormatError, "declares 4 episodes, but there are 3: episode 3 is missing"),
        ({"total_steps": 10}, rb.FormatError, "declares 10 steps, but the episodes hold 9"),
        ({"total_steps": "many"}, rb.FormatError, "total_steps in metadata.json"),
        ({"total_steps": 10**13}, rb.MemoryLimitError, "path="),
        ({"action_space": '{"type": "Graph"}'}, rb.FormatError, "action_space .* 'Graph' is unknown"),
        ({"observation_space": {"type": "Discrete"}}, rb.FormatError, r"observations has rows of \(2,\)"),
    ],
)
def test_metadata_that_disagrees_with_the_data_is_refused(tmp_path, storage, changes, error, message):
    edit_metadata(folder := simple(tmp_path / "set", storage), **changes)
    with pytest.raises(error, match=message):
        load_dataset(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_metadata_may_have_been_saved_again(tmp_path, encoding):
    path = (folder := simple(tmp_path / "set", "arrow")) / "data" / "metadata.json"
    content = json.loads(path.read_text()) | {"author": ["Zoë"], "total_steps": 9.0, "total_episodes": "3"}
    content["action_space"] = json.loads(content["action_space"])
    path.write_text(json.dumps(content, indent="\t", ensure_ascii=False), encoding, newline="\r\n")
    assert counts(load_dataset(folder)) == (9, 3, 0)
    path.write_text(json.dumps(content)[:-20])
    with pytest.raises(rb.FormatError, match=r"metadata\.json is not valid JSON"):
        load_dataset(folder)


def test_an_hdf5_file_loads_alone_and_no_environment_is_made(tmp_path):
    folder = write_minari(tmp_path / "set", NESTED, DISCRETE, random_episodes(NESTED, DISCRETE, [2, 3]))
    assert_equals_minari(load_dataset(shutil.copy(folder / "data" / "main_data.hdf5", tmp_path / "alone")), folder)
    spec = json.dumps({"id": "Absent-v0", "entry_point": "no_such_module:Env"})
    edit_metadata(folder, observation_space=None, action_space=None, env_spec=spec)
    assert counts(load_dataset(folder)) == (5, 2, 0)


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_a_cut_or_missing_episode_file_is_named(tmp_path, storage):
    (part,) = (simple(tmp_path / "set", storage) / "data" / "1").glob("part*")
    part.write_bytes(part.read_bytes()[:-30])
    with pytest.raises(rb.FormatError, match="set: episode 1 is damaged or cut short"):
        load_dataset(tmp_path / "set")
    shutil.rmtree(part.parent)
    with pytest.raises(rb.FormatError, match="episode 1 is missing"):
        load_dataset(tmp_path / "set")


def test_a_damaged_image_or_a_missing_array_is_named(tmp_path):
    folder = write_minari(tmp_path / "set", IMAGE, DISCRETE, random_episodes(IMAGE, DISCRETE, [3, 3]))
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/observations"][2] = file["episode_1/observations"][2][:700]
    with pytest.raises(rb.FormatError, match="episode_1: observations has a damaged JPEG image in row 2"):
        load_dataset(folder)
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        del file["episode_0/rewards"]
    with pytest.raises(rb.FormatError, match="episode_0: rewards is missing"):
        load_dataset(folder)


@real
def test_the_real_door_dataset():
    replay = load_dataset(folder := DATA / "minari" / "D4RL" / "door" / "human-v2", infos=True)
    data = everything(replay)
    assert counts(replay) == (6_729, 25, 0) and data.truncated.sum() == 25 and round(data.reward.sum(), 2) == 20070.33
    assert_equals_minari(replay, folder)
    with pytest.raises(rb.FormatError, match=r"Give one dataset, such as .*human-v2"):
        load_dataset(DATA / "minari")
