"""Saved folders and `path=` files, as datasets."""

import pytest
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.datasets.inspection.files import summarise
from rlbuffers.datasets.load import load_dataset
from tests.datasets.files import everything, random_episodes, transitions, write_minari

pytestmark = pytest.mark.filterwarnings("error")
SCHEMA = {"observation": rb.Array(), "action": rb.Array(), "env_info": {"score": rb.Array()}}


def add(replay, *times):
    for t in times:
        replay.add([t], [0], [1], [t + 1], [False], [False], env_info={"score": [t]})


def with_open_episode(**options):
    """Two steps, which cannot be drawn until their episode goes on or is cut."""
    add(replay := rb.Replay(SCHEMA, 9, view=rb.Transitions(n_step=3), **options), 0, 1)
    return replay


@pytest.fixture(params=["folder", "file", "file in a folder"])
def source(request, tmp_path):
    path = tmp_path / "source"
    if request.param == "folder":
        with_open_episode().save(path)
    else:
        if request.param == "file in a folder":
            path.mkdir()
        with_open_episode(path=path).close()
    return path


def contents(path):
    return {file: file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}


def test_a_saved_folder_is_a_dataset_with_no_episode_left_open(tmp_path):
    (replay := with_open_episode()).save(tmp_path / "saved")
    loaded = load_dataset(tmp_path / "saved", capacity=30, schema={"action": rb.Array((), "int8")})
    assert transitions(loaded) == [(0, 0, pytest.approx(1.99), 2, False, True), (1, 0, 1, 2, False, True)]
    assert (len(replay.keys()), loaded.capacity, everything(loaded).action.dtype) == (0, 30, "int8")


@pytest.mark.parametrize("changes", [{}, {"capacity": 30, "schema": {"action": rb.Array((), "int8")}}])
def test_another_path_gets_a_copy_and_the_original_is_untouched(source, tmp_path, changes):
    before = contents(source)
    with load_dataset(source, path=tmp_path / "copy", **changes) as copy:
        assert everything(copy).truncated.tolist() == [True, True] and copy.capacity == changes.get("capacity", 9)
        add(copy, *range(50, 90))
        held = len(copy)
    assert contents(source) == before and len(rb.load(source)) == 2 and len(rb.load(tmp_path / "copy")) == held


def test_a_path_that_holds_a_table_is_refused(source, tmp_path):
    with_open_episode(path=tmp_path / "taken").close()
    before = contents(tmp_path)
    with pytest.raises(rb.ConfigError, match="taken exists"):
        load_dataset(source, path=tmp_path / "taken")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("own_path", [False, True])
def test_in_place_a_file_is_the_table_itself_and_nothing_is_cut(tmp_path, own_path):
    writer = with_open_episode(path=tmp_path / "table")
    reader = load_dataset(tmp_path / "table", path=tmp_path / "table" if own_path else None)
    add(writer, 2)
    assert transitions(reader) == [(0, 0, pytest.approx(2.9701), 3, False, False)]


def test_a_samplers_schema_is_taken_as_for_any_file(source):
    assert len(load_dataset(source, schema=SCHEMA | {"env_info": None, "policy_info": {}})) == 2


def test_infos_that_it_lacks_are_told(source):
    for infos in (True, None, "score", ["score"]):
        assert "score" in load_dataset(source, infos=infos).schema["env_info"]
    for infos in (["lives"], 3):
        with pytest.warns(UserWarning, match="does not name infos that it has") as told:
            assert len(load_dataset(source, infos=infos)) == 2
        assert [warning.filename for warning in told] == [__file__]


@pytest.mark.parametrize("inner", ["", "data"])
def test_a_table_that_hides_the_dataset_in_its_folder_is_told(tmp_path, inner):
    space = spaces.Discrete(3)
    folder = write_minari(tmp_path / "set", space, space, random_episodes(space, space, [3])) / inner
    load_dataset(folder, path=folder, capacity=9).add_episode([0, 1], [0], [1])
    with pytest.warns(UserWarning, match="both a Replay and a Minari dataset") as told:
        assert len(load_dataset(folder)) == 4
    assert len(load_dataset(str(told[0].message).partition("For the other, give ")[2].removesuffix("."))) == 3
    assert "both a Replay and a Minari dataset" in summarise(folder).notes[0]
