"""`update` and `clear`. `test_interruptions.py` stops them at every line."""

import gzip
import threading
import time

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.replay.storage import header, journal
from tests.replay.test_compression import SOME_STORAGES, VIEWS, contents, options
from tests.replay.test_files import FORMAT_1, check_is_the_sample, step

NUMBER, VECTOR = rb.Array((), "int64"), rb.Array((3,))
STATE = {"h": VECTOR, "inner": (NUMBER, VECTOR)}
STEP = {"observation": rb.Array((200,), "int64"), "action": NUMBER, "words": rb.Ragged(3, "int64"), "state": STATE}


def state(number):
    return {"h": [number] * 3, "inner": (number, [number] * 3)}


def add(table, t, ended=(False, False)):
    """A step of two streams, or two rows."""
    now = np.array([t, 1000 + t])
    seen, rest = now[:, None].repeat(200, 1), {"words": [[t] * (t % 4)] * 2, "state": [state(0)] * 2}
    if table.kind == "Table":
        return table.extend({"observation": seen, "action": now, **rest})
    following = seen + 1 + 500 * np.array(ended)[:, None]
    return table.add(seen, now, now, following, list(ended), [False] * 2, **rest)


@pytest.mark.parametrize("compress", [None, "lz4"])
@pytest.mark.parametrize("storage", SOME_STORAGES)
@pytest.mark.parametrize("kind", [rb.Table, rb.Replay])
def test_updates_agree_with_a_dict_of_rows(kind, storage, compress, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_BYTES", 0)
    rng, actions, values = np.random.default_rng(0), {}, {}
    table = kind(STEP, 140, compress=compress, **options(storage, tmp_path / "file"))
    for t in range(100):
        for key, action in zip(add(table, t, rng.random(2) < 0.1).tolist(), (t, 1000 + t), strict=True):
            actions[key], values[key] = action, {"h": 0, "item0": 0}
        shape = [(), (0,), (9,), (4, 3), (2, 0), (2, 2, 2)][t % 6]
        keys, new = rng.integers(-1, max(actions) + 3, shape), rng.integers(1, 99, shape)
        given = {"h": np.stack([new] * 3, axis=-1), "inner": {"item0": new}}
        given = {name: given[name] for name in (["h"], ["inner"], ["inner", "h"])[rng.integers(3)]}
        held = set(table.keys().tolist())
        assert table.update(keys, state=given) == sum(key in held for key in np.ravel(keys).tolist())
        for key, value in zip(np.ravel(keys).tolist(), np.ravel(new).tolist(), strict=True):
            if key in held:
                values[key].update({"h" if name == "h" else "item0": value for name in given})
        if t == 80:
            table.save(tmp_path / "saved")
            table = rb.load(tmp_path / "file" if storage == "path" else tmp_path / "saved")
        rows, keys = table.get(table.keys()), table.keys().tolist()
        assert rows.state.h.tolist() == [[values[key]["h"]] * 3 for key in keys]
        assert rows.state.inner.item0.tolist() == [values[key]["item0"] for key in keys]
        assert rows.action.tolist() == rows.observation[:, -1].tolist() == [actions[key] for key in keys]
        assert not rows.state.inner.item1.any()


def test_an_update_larger_than_the_journal():
    table = rb.Table({"x": rb.Array((1000,))}, 500, shared=True)
    keys, new = table.extend({"x": np.zeros((500, 1000))}), np.random.default_rng(0).random((1000, 1000), np.float32)
    assert table.update(np.tile(keys, 2), x=new) == 1000
    assert (table.get(keys).x == new[500:]).all()


def test_values_come_in_the_forms_that_a_draw_or_a_network_gives():
    schema = {"keys": NUMBER, "state": STATE, "note": rb.Maybe(VECTOR), 7: NUMBER}
    table = rb.Table(schema, 9)
    keys = table.extend([{"keys": n, "state": state(n), "note": [n] * 3, 7: n} for n in range(4)])
    grid = keys.reshape(2, 2)
    drawn = table.get(grid)
    table.update(torch.from_numpy(grid[::-1].copy()), **rb.to_torch(drawn)._asdict())
    assert contents(table.get(grid[::-1])) == contents(drawn)
    table.update(keys[:2], state=[state(8), state(9)], note=[None, [1, 2, 3]])
    table.update(keys[2], state={"h": torch.ones(3, requires_grad=True).bfloat16() * 5}, keys=6)
    rows = table.get(keys)
    assert rows.state.h[:, 0].tolist() == [8, 9, 5, 1] and rows["keys"].tolist() == [2, 3, 6, 1]
    assert rows.note.present.tolist() == [False, True, True, True]
    assert table.update(keys) == 4


def test_any_held_step_qualifies_though_no_draw_starts_there():
    replay = rb.Replay(STEP, 99, view=rb.Windows(3, tails="all"))
    keys = np.stack([add(replay, t) for t in range(3)])
    assert len(replay.keys()) == 2 and replay.update(np.arange(99), action=np.arange(99)) == 6
    assert (replay.get(keys[0]).action == keys).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"observation": np.zeros((2, 200))}, "observation.*cannot be updated"),
        ({"reward": [1, 2]}, "reward.*cannot be updated"),
        ({"truncated": [True] * 2}, "truncated.*cannot be updated"),
        ({"words": [[1], [2]]}, "words.*varies in size"),
        ({"stat": [1, 2]}, "stat.*not in the schema"),
        ({"state": {"c": [1, 2]}}, r"state\.c.*not in the schema"),
        ({"state": np.zeros((2, 3))}, "state.*dict"),
        ({"state": {"h": np.zeros((3, 3))}}, r"state\.h"),
        ({"state": {"h": np.zeros(3)}}, r"state\.h"),
        ({"state": {"inner": {"item0": [0.5, 1]}}}, r"state\.inner\.item0"),
        ({"state": {"inner": {"item1": np.ones((2, 3))}}}, r"item1.*is compressed"),
    ],
)
def test_a_refused_update_changes_nothing(fields, message):
    replay = rb.Replay(STEP, 9, compress={"state.inner.item1": "lz4"})
    keys = add(replay, 1)
    before = contents(replay.get(keys))
    with pytest.raises(rb.SchemaError, match=message):
        replay.update(keys, action=[5, 5], **fields)
    assert contents(replay.get(keys)) == before


def test_values_must_have_the_shape_of_the_keys():
    table = rb.Table({"x": NUMBER}, 9)
    keys = table.extend({"x": np.arange(6)}).reshape(2, 3)
    for wrong in (keys.T, keys.ravel(), [[1, 2, 3], [4]], 1):
        with pytest.raises(rb.SchemaError, match=r"keys' shape, \(2, 3\)"):
            table.update(keys, x=wrong)


@pytest.mark.parametrize("storage", SOME_STORAGES)
@pytest.mark.parametrize("view", [None, *VIEWS], ids=repr)
def test_a_cleared_table_goes_on_as_a_new_one(view, storage, tmp_path):
    def make(**more):
        common = {"selector": rb.Prioritized(1, 1, 0), "compress": "lz4", **more}
        return rb.Replay(STEP, 30, view=view, **common) if view else rb.Table(STEP, 30, **common)

    table, new = make(**options(storage, tmp_path / "file")), make()
    old = np.concatenate([add(table, t, (t == 17, False)) for t in range(20)])
    table.update_priorities(old, 50)
    table.clear()
    table.clear()
    assert len(table) == len(table.keys()) == table.stats()["episodes"] == table.stats()["unreachable"] == 0
    assert table.update(old, action=old) == table.update_priorities(old, 1) == 0
    with pytest.raises(rb.NotEnoughData):
        table.sample(1, timeout=0)
    table.save(tmp_path / "saved")
    tables = [table, rb.load(tmp_path / "saved")]
    tables[0] = rb.load(tmp_path / "file") if storage == "path" else table
    for t in range(20, 45):
        ended = t % 7 == 0, t % 5 == 0
        assert all(add(each, t, ended).min() > old.max() for each in tables) and len(add(new, t, ended))
        for each in (*tables, new):
            each.update_priorities(each.keys()[:1], 0.5)
        for each in tables:
            assert contents(each.get(each.keys())) == contents(new.get(new.keys()))
            assert {**each.stats(), "nbytes": 0} == {**new.stats(), "nbytes": 0}
            assert each._pool.total_mass() == new._pool.total_mass()


def test_clear_frees_a_private_heap():
    table = rb.Table(rb.Ragged(None, "uint8"), 9)
    table.add(np.zeros(1 << 22, np.uint8))
    table.clear()
    assert table.stats()["nbytes"] < 1 << 17


def test_clear_restarts_the_rate_limit_and_the_epoch():
    table = rb.Table(NUMBER, 99, selector=rb.Epochs(), samples_per_insert=1, min_size=3)
    table.extend(np.arange(20))
    table.sample(5)
    table.clear()
    table.extend([1, 2])
    with pytest.raises(rb.NotEnoughData, match="min_size"):
        table.sample(1, timeout=0)
    table.add(3)
    assert sorted(table.sample(3).data.tolist()) == [1, 2, 3]
    with pytest.raises(rb.NotEnoughData, match="samples_per_insert"):
        table.sample(1, timeout=0)


def test_clear_lets_a_blocked_writer_go_on():
    queue = rb.Table(NUMBER, 2, selector=rb.Fifo(), timeout=20)
    queue.extend([1, 2])
    writer = threading.Thread(target=queue.extend, args=([3, 4],))
    writer.start()
    queue.clear()
    writer.join()
    assert queue.sample(2).data.tolist() == [3, 4]


def test_a_draw_from_before_a_clear_is_not_put_back():
    table = rb.Table(NUMBER, 99, samples_per_insert=1)
    table.extend(np.arange(20))
    unused = table.sample(4)
    table.clear()
    table._put_back(unused.keys)
    table.add(1)
    with pytest.raises(rb.NotEnoughData, match="allow 1 more"):
        table.sample(2, timeout=0)


def version_of(file):
    return int.from_bytes(file.read_bytes()[16:20], "little")


def test_a_file_of_version_1_becomes_version_2_only_when_a_write_needs_that(tmp_path):
    (file := tmp_path / "file").write_bytes(gzip.decompress((FORMAT_1 / "replay.rlbuffers.gz").read_bytes()))
    replay = rb.load(file)
    assert len(replay.get(replay.keys()).reward) and version_of(file) == 1
    check_is_the_sample(replay)
    assert version_of(file) == 2  # a new step has links that version 1 lacks
    replay.clear()
    step(replay, 11)
    assert len(rb.load(file)) == 1

    table = rb.Table({"x": NUMBER}, 9, path=(file := tmp_path / "table"))
    keys, other = table.extend({"x": [1, 2]}), rb.load(file)
    assert table.update([5], x=[3]) == 0 and version_of(file) == 1
    assert table.update(keys, x=[3, 4]) == 2 and version_of(file) == 2
    other.update(keys[0], x=5)
    for each in (table, rb.load(file), rb.load(file, path=tmp_path / "copy")):
        assert each.get(keys).x.tolist() == [5, 4]


@pytest.mark.parametrize("mixed", [False, True])
def test_batches_drawn_ahead_of_a_clear_are_dropped(mixed):
    table, other = rb.Table(NUMBER, 9), rb.Table(NUMBER, 9)
    table.add(1), other.add(2)
    batches = (rb.Mixture([(other, 1), (table, 1)]) if mixed else table).batches(4, count=5)
    next(batches)
    deadline = time.monotonic() + 20
    while table._header[header.SAMPLED] < (6 if mixed else 12) and time.monotonic() < deadline:
        time.sleep(0.001)
    table.clear()
    table.add(2)
    assert [batch.data.tolist() for batch in batches] == [[2] * 4] * 4
