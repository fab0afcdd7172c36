"""`trim=True` reads only what it returns, which is what cutting a whole draw would leave."""

import tracemalloc

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.buffers.trim import trim_padding
from rlbuffers.core.tree import named_leaves
from tests.random_schemas import assert_same, random_schema, random_value

VIEWS = [None, rb.Transitions(), rb.Transitions(3), rb.Windows(2), rb.Windows(3, 1, tails="all"), rb.Episodes()]


def assert_identical(got, expected):
    assert_same(dict(named_leaves(got)), dict(named_leaves(expected)))
    assert all(array.flags.carray for _, array in named_leaves(got))


def filled(schema, view, seed, **options):
    rng = np.random.default_rng(seed)
    rows = [random_value(schema, rng) for _ in range(9)]
    if view is None:
        (table := rb.Table(schema, 7, seed=0, **options)).extend(rows)
        return table
    replay = rb.Replay({"observation": schema, "action": schema}, 12, view=view, seed=0, **options)
    for some in (rows[:5], rows[3:], rows[1:4]):
        replay.add_episode(some, some[:0:-1], np.ones(len(some) - 1))
    return replay


@pytest.mark.parametrize("seed", range(48))
def test_a_trimmed_draw_is_a_whole_draw_cut(seed):
    rng = np.random.default_rng(seed)
    schema = {"a": random_schema(rng), "b": random_schema(rng), "c": rb.Ragged((5, 4), "int16", (0, 1), pad=-1)}
    options = {"packed_bytes": 100_000} if seed // 6 % 2 else {}
    table, twin = (filled(schema, VIEWS[seed % 6], seed, **options) for _ in range(2))
    for keys in (table.keys()[:1], table.keys()[::-2], table.keys()[:0]):
        assert_identical(table.get(keys, trim=True), trim_padding(table.get(keys)))
    trimmed, whole = (rb.Mixture([(each, 1), (each, 2)], seed=0) for each in (table, twin))
    assert_identical(trimmed.sample(3, trim=True).data, trim_padding(whole.sample(3).data))


def test_trimming_finds_stacked_frames_and_tiled_records():
    observation = {"frames": rb.Array((2,), "int64"), "tokens": rb.Ragged((9,), "int64")}
    replay = rb.Replay({"observation": observation, "action": rb.Array()}, 400, frame_stack=2, view=rb.Windows(3))

    def observe(t):
        return [{"frames": [t, t + 1], "tokens": [t] * ((t + b) % 5)} for b in range(3)]

    for t in range(150):
        replay.add(observe(t), np.zeros(3), np.zeros(3), observe(t + 1), [False] * 3, [False] * 3)
    assert_identical(replay.get(replay.keys(), trim=True), trim_padding(replay.get(replay.keys())))


@pytest.mark.parametrize("options", [{}, {"packed_bytes": 100_000}])
def test_a_trimmed_draw_never_has_the_full_width(options):
    replay = rb.Replay({"observation": rb.Ragged((50_000,)), "action": rb.Array()}, 9, **options)
    replay.add_episode([np.ones(5)] * 4, np.zeros(3), np.zeros(3))
    for source in (replay, rb.Mixture([(replay, 1)])):
        tracemalloc.start()
        source.sample(64, trim=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 200_000  # one row at full width
