"""Tables that are loaded or copied: the original stays as it was, and the copy is what was asked for."""

import copy
import resource
import warnings

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.replay.files import manifest

STEPS = {"observation": rb.Array((), "int64"), "action": rb.Array((), "int64")}


def rows(table):
    return table.get(table.keys()).tolist()


@pytest.mark.parametrize("name", ["file", "."])
def test_loading_a_table_file_into_another_leaves_every_byte_of_it(tmp_path, name):
    (tmp_path / "old").mkdir()
    with rb.Table(rb.Array((), "int64"), 10, path=tmp_path / "old" / name, selector=rb.Prioritized(), seed=0) as table:
        table.extend(np.arange(10), np.arange(10))
    (file,) = (tmp_path / "old").iterdir()
    before = file.read_bytes()
    other = rb.load(tmp_path / "old" / name, path=tmp_path / "new" / "other")
    drawn = other.sample(20)
    other.extend(np.arange(10, 15))
    assert file.read_bytes() == before and [path.name for path in (tmp_path / "new").iterdir()] == ["other"]
    assert rows(rb.load(tmp_path / "new" / "other")) == list(range(5, 15))
    assert all((mine == theirs).all() for mine, theirs in zip(drawn, rb.load(file).sample(20), strict=True))


def test_a_copy_of_a_table_file_takes_any_option_and_overwrites_nothing(tmp_path):
    replay = rb.Replay(STEPS, 10, path=tmp_path / "a")
    replay.add_episode(np.arange(5), np.arange(4), np.ones(4))
    replay._header[2] = 1  # as a killed writer leaves it
    other = rb.load(tmp_path / "a", path=tmp_path / "b", capacity=50, view=rb.Windows(4))
    assert other.capacity == 50 and other.sample(1).data.action[:, 0].tolist() == [0, 1, 2, 3]
    with pytest.raises(rb.ConfigError, match="b exists, so it was left alone"):
        rb.load(tmp_path / "a", path=tmp_path / "b")
    with pytest.raises(rb.ConfigError, match="fills 5"):
        rb.load(tmp_path / "a", path=tmp_path / "c", capacity=3)
    with pytest.raises(rb.ConfigError, match=r"rb.load\(file, path=new_file"):
        rb.load(tmp_path / "a", capacity=50)
    (tmp_path / "cut").write_bytes((tmp_path / "a").read_bytes()[:-100])
    with pytest.raises(rb.FormatError, match="truncated"):
        rb.load(tmp_path / "cut", path=tmp_path / "c")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "cut"]
    rb.load(tmp_path / "a", path=tmp_path / "a").add_episode([0, 1], [0], [0])
    assert len(replay) == 5


def test_a_seed_counts_when_a_table_file_is_opened(tmp_path):
    def draws(name, **options):
        with rb.Table(rb.Array((), "int64"), 1000, path=tmp_path / name, seed=0) as table:
            table.extend(np.arange(1000))
        return rb.load(tmp_path / name, **options).sample(8).keys.tolist()

    assert draws("a") == draws("b", seed=0) != draws("c", seed=1) == draws("d", seed=1)


def test_a_folder_with_a_save_and_a_table_file_says_so(tmp_path):
    table = rb.Table(rb.Array((), "int64"), 100, path=tmp_path)
    table.extend(np.arange(10))
    table.save(tmp_path)
    table.extend(np.arange(50))
    with pytest.warns(RuntimeWarning, match="two tables.*load .*table.rlbuffers") as caught:
        assert len(rb.load(tmp_path)) == 10
    assert [warning.filename for warning in caught] == [__file__]
    assert len(rb.load(tmp_path / "table.rlbuffers")) == 60


def test_a_table_of_more_arrays_than_may_be_open(tmp_path):
    table = rb.Table({f"f{i}": rb.Ragged((2,), "int64") for i in range(520)}, 4)
    table.add({f"f{i}": [i] for i in range(520)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        table.save(tmp_path)
        loaded = rb.load(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [field.values[0, 0] for field in loaded.get([0])] == list(range(520))


def test_a_save_leaves_the_arrays_that_are_being_loaded(tmp_path, monkeypatch):
    table, verify = rb.Table(rb.Array((), "int64"), 9), manifest.ArrayReader.verify
    table.add(1)
    table.save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(manifest.ArrayReader, "verify", lambda self: (table.add(2), table.save(tmp_path), verify(self)))
        assert rows(rb.load(tmp_path)) == [1]
    table.save(tmp_path)
    assert rows(rb.load(tmp_path)) == [1, 2] and len(list(tmp_path.glob("data-*"))) == 1


class Draws:
    """A dataset whose every item is a draw, with the warnings that it gave."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __len__(self):
        return 2

    def __getitem__(self, _):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            drawn = (rb.load(self.buffer) if isinstance(self.buffer, str) else self.buffer).sample(8)
        keys = drawn["x"][:, 0] if isinstance(drawn, dict) else drawn.keys
        return str(keys.tolist()), "".join(str(warning.message) for warning in caught)


def loaded(buffer, start_method, epochs=2):
    import torch

    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": start_method}
    loader = torch.utils.data.DataLoader(Draws(buffer), **options)
    return zip(*(item for _ in range(epochs) for item in loader), strict=True)


def thousand(**options):
    table = rb.Table(rb.Array((), "int64"), 1000, **options)
    table.extend(np.arange(1000))
    return table


@pytest.mark.parametrize("kind", ["private", "copied", "loaded", "lazy", "shared", "sequences"])
def test_a_data_loader_draws_anew_in_each_worker_and_epoch(kind, tmp_path):
    buffer = thousand(shared=True, seed=0) if kind == "shared" else thousand()
    if kind in ("loaded", "lazy"):
        buffer.save(tmp_path)
        buffer = rb.load(tmp_path) if kind == "loaded" else str(tmp_path)
    if kind == "sequences":
        buffer = rb.SequenceReplayBuffer()
        for x in range(200):
            buffer.add([{"x": x}])
    draws, told = loaded(copy.deepcopy(buffer) if kind == "copied" else buffer, "fork")
    assert len(set(draws)) == 4 and not any(told)


def test_a_table_that_multiprocessing_copies_draws_anew_too():
    import pickle
    from multiprocessing.reduction import ForkingPickler

    table = thousand()
    sent = [pickle.loads(ForkingPickler.dumps(table)).sample(8).keys.tolist() for _ in range(2)]
    assert sent[0] != sent[1] and copy.deepcopy(table).sample(8).keys.tolist() == table.sample(8).keys.tolist()


def test_a_seeded_copy_in_another_process_keeps_its_draws_and_says_so():
    draws, told = loaded(copy.deepcopy(thousand(seed=0)), "fork", epochs=1)
    assert set(draws) == {str(thousand(seed=0).sample(8).keys.tolist())}
    assert all("shared=True, or without a seed" in message for message in told)
