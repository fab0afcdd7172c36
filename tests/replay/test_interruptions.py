"""A write that stops at any line, as by Ctrl-C or a kill, leaves whole rows, true links and right sums."""

import copy
import itertools
import sys

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers import native
from rlbuffers.native import twins
from rlbuffers.replay.storage import header, journal, ring

NUMBER = rb.Array((), "int64")


def interrupted(work, line):
    """Run `work`, and stop it before that line of the table's code. Returns whether it got so far."""
    count = itertools.count()

    def trace(frame, event, _):
        if "rlbuffers" not in frame.f_code.co_filename or frame.f_code.co_filename.endswith("lock.py"):
            return None
        if event == "line" and next(count) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def ragged(numbers):
    return rb.Padded(np.repeat(np.asarray(numbers)[:, None], 3, axis=1), np.asarray(numbers) % 3 + 1)


@pytest.mark.parametrize("packed_bytes", [None, 80])
@pytest.mark.parametrize("count", [2, 9])
def test_a_table(packed_bytes, count):
    original = rb.Table(rb.Ragged(3, "int64"), 6, selector=rb.Prioritized(1, 1, 0), packed_bytes=packed_bytes, seed=0)
    original.extend(ragged(range(8)), np.arange(8) + 1)
    new = np.arange(8, 8 + count)
    for line in itertools.count():
        table = copy.deepcopy(original)
        if not interrupted(lambda table=table: table.extend(ragged(new), new + 1), line):
            break
        keys = table.keys()
        assert [row.tolist() for row in rb.unpad(table.get(keys))] == [[k] * (k % 3 + 1) for k in keys]
        assert set(keys) >= set(range(8 + count - 4, 8))
        if len(keys):
            drawn = table.sample(30)
            assert (drawn.probabilities == (drawn.keys + 1) / (keys + 1).sum()).all()
    assert line > 40


@pytest.mark.parametrize(
    ("size", "packed_bytes"), [(90, None), (0, None), (20, 1000)], ids=["grows", "shrinks", "wraps"]
)
def test_a_table_with_no_maximum(size, packed_bytes, monkeypatch):
    monkeypatch.setattr(ring, "_LEAST_BYTES", 16)
    rows = [[key] * (25 if key < 6 else 1 if key < 9 else size) for key in range(13)]
    original = rb.Table(rb.Ragged(None, "int64"), 4, packed_bytes=packed_bytes)
    original.extend(rows[:5])
    original.extend(rows[5:9])
    for line in itertools.count():
        table = copy.deepcopy(original)
        was_interrupted = interrupted(lambda table=table: table.extend(rows[9:11]), line)
        keys = [*table.keys()[-3:], table.add(rows[8])]
        assert [row.tolist() for row in rb.unpad(table.get(keys))] == [*(rows[key] for key in keys[:-1]), rows[8]]
        assert 8 in keys
        if not was_interrupted:
            break
    assert line > 100


@pytest.mark.parametrize(
    ("is_ragged", "capacity", "packed_bytes", "jump"),
    [(True, 17, None, 50), (True, 17, 400, 50), (False, 20, None, 0), (False, 100, None, 0)],
)
def test_a_replay(is_ragged, capacity, packed_bytes, jump):
    """Column b's observations count up from 100 b, and the interrupted write may make column 1 jump. Fixed arrays whose
    episodes all go on take a shorter path."""
    field, observe = (rb.Ragged(3, "int64"), ragged) if is_ragged else (NUMBER, np.asarray)
    options = {"selector": rb.Prioritized(1, 1, 0), "packed_bytes": packed_bytes, "seed": 0}
    original = rb.Replay({"observation": field, "action": NUMBER}, capacity, view=rb.Transitions(2, 0.5), **options)

    def step(replay, t, jump=0):
        now = np.array([t, 100 + t + jump, 200 + t])
        replay.add(observe(now), now, now, observe(now + 1), [False] * 3, [False] * 3, priorities=now + 1)

    for t in range(6):
        step(original, t)
    for line in itertools.count():
        replay = copy.deepcopy(original)
        if not interrupted(lambda replay=replay: step(replay, 6, jump), line):
            break
        step(replay, 6)
        step(replay, 7)
        replay.cut()
        data, drawn = replay.get(replay.keys()), replay.sample(30)
        now, span = data.action, np.where(data.discount == 0.5, 1, 2)
        seen, then = (each.values[:, 0] if is_ragged else each for each in (data.observation, data.next_observation))
        assert (seen == now).all() and (then == now + span).all()
        assert (data.reward == now + (span == 2) * 0.5 * (now + 1)).all() and data.truncated[span == 1].all()
        assert (drawn.probabilities == (drawn.data.action + 1) / (now + 1).sum()).all()
        assert len(replay) == len(now) and {6, 7, 106, 107, 206, 207} <= set(now)
    assert line > (100 if is_ragged else 40)


@pytest.mark.parametrize("then", ["go on", "reopen", "copy"])
def test_an_update_leaves_each_row_old_or_new(then, tmp_path, monkeypatch):
    """The twin copies one field at a time, so it can be stopped within a row, as a kill stops the C kernel."""
    monkeypatch.setattr(native, "record_mover", twins.record_mover)
    monkeypatch.setattr(journal, "_LEAST_BYTES", 48)  # two rows
    table = rb.Table({"a": NUMBER, "b": NUMBER}, 3, path=None if then == "go on" else tmp_path / "file")
    keys, seen = table.extend({"a": [0] * 3, "b": [0] * 3}), set()
    for line in itertools.count():
        table.update(keys, a=keys * 0, b=keys * 0)
        if not interrupted(lambda: table.update(keys, a=keys + 1, b=keys + 1), line):
            break
        survivor = table
        if then != "go on" and table._header[header.JOURNALED]:
            survivor = rb.load(tmp_path / "file", **({"path": tmp_path / str(line)} if then == "copy" else {}))
        rows = survivor.get(keys)
        assert rows.a.tolist() == rows.b.tolist()
        seen.add(tuple(rows.a.tolist()))
    assert seen == {(0, 0, 0), (1, 2, 0), (1, 2, 3)}


def test_a_clear_leaves_every_step_or_none():
    original = rb.Replay({"observation": NUMBER, "action": NUMBER}, 9, selector=rb.Prioritized(1, 1, 0))
    for t in range(3):
        original.add([t], [t], [0], [t + 1], [False], [False])
    for line in itertools.count():
        replay = copy.deepcopy(original)
        if not interrupted(replay.clear, line):
            break
        replay.add([3], [3], [0], [4], [False], [False])
        actions = replay.get(replay.keys()).action.tolist()
        assert actions in ([3], [0, 1, 2, 3]) and len(replay) == len(actions)
        assert set(replay.sample(200).data.action.tolist()) == set(actions)
    assert line > 20
