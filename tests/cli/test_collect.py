"""`rlbuffers collect`, and `rlbuffers inspect` of what it saves."""

import json

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari import MinariDataset
from minari.data_collector.callbacks import EpisodeMetadataCallback
from minari.namespace import create_namespace, get_namespace_metadata, list_local_namespaces

import rlbuffers as rb
from rlbuffers.datasets import recording
from rlbuffers.datasets.load import load_dataset
from rlbuffers.datasets.minari.writer import MinariWriter
from tests.cli.commands import CONFIGS, run, sets
from tests.datasets.files import assert_equals_minari, counts, everything

FORMATS = ["replay", "minari"]
HERE = "tests.cli.test_collect"


class Counting(gymnasium.Env):
    """Counts from 0, and pays the action. Episodes end after 3 steps, by turns terminated and truncated."""

    action_space = spaces.Discrete(5, start=1)
    observation_space = spaces.Dict(
        t=spaces.Discrete(4),
        more=spaces.Tuple((spaces.Text(3, min_length=0, charset="é"), spaces.MultiBinary(2))),
        image=spaces.Box(0, 255, (32, 32), "uint8"),
    )
    episodes = 0

    def observe(self):
        image = np.arange(1024).reshape(32, 32) * self.t % 256
        return {"t": self.t, "more": ("é" * self.t, np.ones(2, "int8")), "image": image.astype("uint8")}

    def reset(self, *, seed=None, options=None):
        self.t, self.episodes = 0, self.episodes + 1
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        ended, odd = self.t == 3, self.episodes % 2 == 1
        return self.observe(), float(action), ended and odd, ended and not odd, {"score": 10 * self.t}


def following_t(step):
    return step.observation.t + 2


def with_info(step):
    return rb.Decision(step.observation.t + 1, {"value": np.zeros(len(step.first), "float32")})


def failing(step):
    if step.observation.t.max() == 2:
        raise KeyboardInterrupt
    return step.observation.t + 1


@pytest.fixture
def collect(command, tmp_path):
    config = tmp_path / "counting.toml"
    config.write_text(
        f'env.id = "{HERE}:Counting"\nsampler.kind = "serial"\nbatch = {{T = 2, B = 3}}\n'
        'schema.env_info.score = {type = "Array", dtype = "int32"}'
    )
    return lambda steps, out, *more: command("collect", config, "--steps", steps, "--out", out, *more)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("steps", "shares"), [(1, [1]), (2, [1, 1]), (9, [3, 3, 3]), (22, [8, 7, 7])])
def test_exactly_the_steps_asked_for_are_saved_in_whole_runs(collect, tmp_path, format, steps, shares):
    status, out, errors = collect(
        steps, tmp_path / "new" / "set", "--format", format, "--policy", f"{HERE}:following_t"
    )
    assert (status, errors) == (0, "") and f"Saved {steps} steps" in out
    replay = load_dataset(tmp_path / "new" / "set", **({"infos": True} if format == "minari" else {}))
    data, time = everything(replay), np.concatenate([np.arange(share) for share in shares])
    t, last = time % 3, np.append(time[1:] == 0, True)
    np.testing.assert_equal((data.observation.t, data.next_observation.t, data.first), (t, t + 1, t == 0))
    np.testing.assert_equal((data.action, data.reward, data.env_info.score), (t + 2, t + 2, 10 * (t + 1)))
    np.testing.assert_equal((data.terminated, data.truncated), (time % 6 == 2, ((t == 2) | last) & (time % 6 != 2)))
    assert counts(replay) == (steps, (t == 0).sum(), 0) and replay.capacity == steps + (t == 0).sum()
    if format == "minari":
        assert_equals_minari(replay, tmp_path / "new" / "set")
        dataset = MinariDataset(tmp_path / "new" / "set" / "data")
        assert (dataset.observation_space, dataset.action_space) == (Counting.observation_space, Counting.action_space)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["set"]


def test_both_formats_hold_the_same_steps_through_a_file_as_in_memory(collect, tmp_path, monkeypatch):
    collect(20, tmp_path / "memory")
    monkeypatch.setattr(recording, "available_memory", lambda: 0)
    expected = everything(load_dataset(tmp_path / "memory"))
    for format in FORMATS:
        assert collect(20, tmp_path / format, "--format", format)[0] == 0
        data = everything(load_dataset(tmp_path / format))
        for name in ("observation", "action", "reward", "next_observation", "truncated"):
            np.testing.assert_equal(rb.unpad(data[name]), rb.unpad(expected[name]))
    assert len(set(expected.action)) > 1
    assert "Collect fewer" in collect("1e15", tmp_path / "huge")[2]


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_field_with_no_maximum_is_saved_in_a_replay(collect, tmp_path, monkeypatch, in_memory):
    more = spaces.Tuple((Counting.observation_space["more"][0], spaces.Sequence(spaces.Discrete(9), stack=True)))
    monkeypatch.setattr(Counting, "observation_space", spaces.Dict(t=spaces.Discrete(4), more=more))
    monkeypatch.setattr(Counting, "observe", lambda self: {"t": self.t, "more": ("", np.full(self.t, self.t))})
    if not in_memory:
        monkeypatch.setattr(recording, "available_memory", lambda: 0)
    assert collect(22, tmp_path / "set")[::2] == (0, "")
    data = everything(load_dataset(tmp_path / "set"))
    assert data.observation.t.tolist() == [t % 3 for share in (8, 7, 7) for t in range(share)]
    for part in (data.observation, data.next_observation):
        assert [row.tolist() for row in rb.unpad(part.more.item1)] == [[t] * t for t in part.t]
    assert "Minari cannot store" in collect(22, tmp_path / "other", "--format", "minari")[2]
    with pytest.raises(rb.ConfigError, match=r"observation is text with no maximum.*max_bytes"):
        MinariWriter({"observation": rb.Text(), "action": rb.Array()}, {})


def test_minari_recovers_the_environment_and_finds_the_dataset_by_name(tmp_path, monkeypatch):
    arguments = "--steps", "3e2", "--out", tmp_path / "pole-v3", "--format", "minari"
    result = run("collect", CONFIGS / "cartpole.toml", *arguments, *sets("sampler.kind=cpu", "sampler.workers=1"))
    assert (result.returncode, result.stderr) == (0, "")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset("pole-v3")
    assert list(minari.list_local_datasets()) == ["pole-v3"] and dataset.spec.total_steps == 300
    assert dataset.recover_environment().spec.id == "CartPole-v1"
    assert_equals_minari(load_dataset(tmp_path / "pole-v3"), tmp_path / "pole-v3")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


@pytest.mark.filterwarnings("error:Misconfigured")
@pytest.mark.parametrize(
    ("name", "namespaces"), [("set-v0", []), ("lab/set-v2", ["lab"]), ("lab/arm/set-v0", ["lab", "lab/arm"])]
)
def test_under_minaris_root_a_datasets_place_is_its_id(collect, root, name, namespaces):
    assert collect(22, root / name, "--format", "minari")[::2] == (0, "")
    assert list(minari.list_local_datasets()) == [name] and list_local_namespaces() == namespaces
    dataset = minari.load_dataset(name)
    assert (dataset.spec.dataset_id, dataset.total_steps) == (name, 22)
    described = dataset.storage.get_episode_metadata(range(dataset.total_episodes))
    for number, (found, episode) in enumerate(zip(described, dataset, strict=True)):
        expected = EpisodeMetadataCallback()({"rewards": episode.rewards})
        assert found == pytest.approx(expected | {"id": number, "total_steps": len(episode)})


@pytest.mark.parametrize("way", ["default root", "relative", "linked root", "linked namespace"])
def test_minaris_root_is_found_however_the_folder_is_named(collect, root, tmp_path, monkeypatch, way):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    out = root / "lab" / "set-v0"
    if way == "default root":
        monkeypatch.delenv("MINARI_DATASETS_PATH")
        monkeypatch.setenv("HOME", str(elsewhere))
        out = "~/.minari/datasets/lab/set-v0"
    elif way == "relative":
        create_namespace("lab", "mine")
        monkeypatch.chdir(root / "lab")
        out = "set-v0/"
    elif way == "linked root":
        root.symlink_to(elsewhere)
        out = elsewhere / "lab" / "set-v0"
    else:
        root.mkdir()
        (root / "lab").symlink_to(elsewhere)
    assert collect(4, out, "--format", "minari")[::2] == (0, "")
    assert list(minari.list_local_datasets()) == ["lab/set-v0"]
    assert get_namespace_metadata("lab") == ({"description": "mine"} if way == "relative" else {})


def test_outside_minaris_root_the_id_is_the_folders_name(collect, root, tmp_path):
    assert collect(4, tmp_path / "lab" / "my set", "--format", "minari")[::2] == (0, "")
    assert MinariDataset(tmp_path / "lab" / "my set" / "data").spec.dataset_id == "my_set-v0"
    assert [path.name for path in (tmp_path / "lab").iterdir()] == ["my set"] and not root.exists()


@pytest.mark.parametrize(
    ("name", "cause"), [("lab/set", "such as set-v0"), ("a/set-v0", "unlike 'a'"), ("data/set-v0", "named data")]
)
def test_a_place_that_minari_cannot_list_is_told(collect, root, name, cause):
    status, _, errors = collect(4, root / name, "--format", "minari")
    assert status == 0 and "Minari will not list" in errors and cause in errors and errors.count("\n") == 1
    assert MinariDataset(root / name / "data").spec.total_steps == 4


def test_what_is_not_used_is_said(collect, tmp_path):
    unused = "--policy", f"{HERE}:with_info", *sets("sampler.stagger=2", "sampler.on_failure=restart")
    out = collect(4, tmp_path / "a", "--format", "minari", *unused)[1]
    assert all(words in out for words in ("policy_info was left out", "stagger was not", "on_failure was not"))
    assert collect(4, tmp_path / "b", "--policy", f"{HERE}:with_info")[1].count("\n") == 1
    assert "value" in load_dataset(tmp_path / "b").schema["policy_info"]


def test_graphs_are_saved_as_a_replay_and_refused_as_minari(command, tmp_path):
    arguments = "collect", "--steps", 50, "--out", tmp_path / "set", *sets("sampler.kind=serial", "batch.B=2")
    status, _, errors = command(*arguments, "--format", "minari")
    assert status == 2 and "Minari cannot store" in errors and list(tmp_path.iterdir()) == []
    assert command(*arguments)[0] == 0
    assert everything(load_dataset(tmp_path / "set")).next_observation.graph.nodes.length.min() >= 8
    assert "Graph(" in command("inspect", tmp_path / "set")[1]


def test_a_schema_that_departs_from_the_space_gets_a_space_of_its_own(collect, tmp_path):
    narrow = sets('schema.action={type="Array", dtype="uint8"}')
    assert collect(5, tmp_path / "set", "--format", "minari", *narrow)[0] == 0
    assert MinariDataset(tmp_path / "set" / "data").action_space == spaces.Box(0, 255, (), "uint8")
    assert_equals_minari(load_dataset(tmp_path / "set"), tmp_path / "set")
    with pytest.raises(rb.ConfigError, match="observation has the key 'a/b'"):
        MinariWriter({"observation": {"a/b": rb.Array()}, "action": rb.Array()}, {})


@pytest.mark.parametrize("old", FORMATS)
@pytest.mark.parametrize("new", FORMATS)
def test_a_dataset_is_replaced_whole_or_not_at_all(collect, tmp_path, old, new):
    (out := tmp_path / "sets" / "set").mkdir(parents=True)
    assert "in place" not in collect(4, out, "--format", old)[1]
    assert collect(30, out, "--format", new, "--policy", f"{HERE}:failing")[0] == 130
    assert counts(load_dataset(out))[0] == 4
    assert "in place of the dataset there" in collect(7, out, "--format", new)[1]
    assert counts(load_dataset(out))[0] == 7 and list(out.parent.iterdir()) == [out]
    for notes in (out / "notes.txt", *([out / "data" / "notes.txt"] if new == "minari" else [])):
        notes.write_text("mine")
        status, _, errors = collect(9, out)
        assert status == 2 and "notes.txt" in errors and notes.read_text() == "mine"
        notes.unlink()


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "data/metadata.json"])
def test_nothing_else_is_overwritten(collect, tmp_path, name):
    (mine := tmp_path / "mine" / name).parent.mkdir(parents=True)
    mine.write_text(json.dumps({"name": "mine"}))
    for out in (tmp_path / "mine", mine, mine / "below"):
        status, _, errors = collect(4, out)
        assert status == 2 and str(out) in errors and json.loads(mine.read_text()) == {"name": "mine"}


@pytest.mark.parametrize(
    ("steps", "more", "message"),
    [
        (0, [], "--steps"),
        (2.5, [], "--steps"),
        (5, ["--format", "csv"], "--format"),
        (5, ["--policy", "random"], "--policy must name"),
        (5, ["--policy", f"{HERE}:Counting"], "--policy must name"),
        (5, ["--policy", f"{HERE}:absent"], "no callable 'absent'"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(collect, tmp_path, steps, more, message):
    status, _, errors = collect(steps, tmp_path / "deep" / "set", *more)
    assert status == 2 and message in errors and not (tmp_path / "deep").exists()
