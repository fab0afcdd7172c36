"""A write that stops at any line, as by Ctrl-C or a kill, leaves whole rows, true links and right sums."""

import copy
import itertools
import sys

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.replay.storage import ring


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


@pytest.mark.parametrize("packed_bytes", [None, 400])
def test_a_replay(packed_bytes):
    """Column b's observations count up from 100 b, and the interrupted write makes column 1 jump."""
    schema = {"observation": rb.Ragged(3, "int64"), "action": rb.Array((), "int64")}
    options = {"selector": rb.Prioritized(1, 1, 0), "packed_bytes": packed_bytes, "seed": 0}
    original = rb.Replay(schema, 17, view=rb.Transitions(2, 0.5), **options)

    def step(replay, t, jump=0):
        now = np.array([t, 100 + t + jump, 200 + t])
        replay.add(ragged(now), now, now, ragged(now + 1), [False] * 3, [False] * 3, priorities=now + 1)

    for t in range(6):
        step(original, t)
    for line in itertools.count():
        replay = copy.deepcopy(original)
        if not interrupted(lambda replay=replay: step(replay, 6, jump=50), line):
            break
        step(replay, 6)
        step(replay, 7)
        replay.cut()
        data, drawn = replay.get(replay.keys()), replay.sample(30)
        now, span = data.action, np.where(data.discount == 0.5, 1, 2)
        assert (data.observation.values[:, 0] == now).all() and (data.next_observation.values[:, 0] == now + span).all()
        assert (data.reward == now + (span == 2) * 0.5 * (now + 1)).all() and data.truncated[span == 1].all()
        assert (drawn.probabilities == (drawn.data.action + 1) / (now + 1).sum()).all()
        assert len(replay) == len(now) and {6, 7, 106, 107, 206, 207} <= set(now)
    assert line > 100


@pytest.mark.parametrize("capacity", [14, 100])
def test_a_replay_whose_episodes_all_go_on(capacity):
    """Fixed arrays take a shorter path. Column b's observations count up from 100 b."""
    schema = {"observation": rb.Array((), "int64"), "action": rb.Array((), "int64")}
    original = rb.Replay(schema, capacity, view=rb.Transitions(2, 0.5), selector=rb.Prioritized(1, 1, 0), seed=0)

    def step(replay, t):
        now = np.array([t, 100 + t])
        replay.add(now, now, now, now + 1, [False] * 2, [False] * 2, priorities=now + 1)

    for t in range(6):
        step(original, t)
    for line in itertools.count():
        replay = copy.deepcopy(original)
        if not interrupted(lambda replay=replay: step(replay, 6), line):
            break
        step(replay, 6)
        step(replay, 7)
        replay.cut()
        data, drawn = replay.get(replay.keys()), replay.sample(30)
        now, span = data.action, np.where(data.discount == 0.5, 1, 2)
        assert (data.observation == now).all() and (data.next_observation == now + span).all()
        assert (data.reward == now + (span == 2) * 0.5 * (now + 1)).all() and data.truncated[span == 1].all()
        assert (drawn.probabilities == (drawn.data.action + 1) / (now + 1).sum()).all()
        assert len(replay) == len(now) and {6, 7, 106, 107} <= set(now)
    assert line > 40
