"""What a table could lose, spoil or misread in silence."""

import warnings

import numpy as np
import pytest

import rlbuffers as rb

STEPS = {"observation": rb.Array((), "int64"), "action": rb.Array((), "int64")}


@pytest.fixture
def told():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    assert all(warning.filename == __file__ for warning in caught)


def add_episode(replay, length):
    """It is paid at its end."""
    replay.add_episode(np.arange(length + 1), np.arange(length), np.arange(length) == length - 1, terminated=True)


class InHundredths(rb.CustomField):
    def __init__(self, storage):
        self.storage = storage

    def encode(self, value):
        return np.asarray(value) / 100

    def decode(self, stored):
        return stored * 100


@pytest.mark.parametrize("storage", [rb.Array((2,)), rb.Ragged((2,))])
def test_a_batch_that_does_not_look_encoded(told, storage):
    table = rb.Table({"o": InHundredths(storage)}, 10)
    table.extend({"o": [[50, 50]]})
    table.extend({"o": np.array([[0.5, 0.5]], np.float32)})
    table.extend(table.get([0]))
    assert not told
    for _ in range(2):
        table.extend({"o": np.array([[50, 50]])})
    assert [row["o"][0] for row in rb.unpad(table.get(table.keys()))] == [50, 50, 50, 5000, 5000]
    assert len(told) == 1 and "o: a batch of int64" in str(told[0].message) and "give a list" in str(told[0].message)


def test_a_replay_and_a_buffer_say_so_once_too(told):
    replay = rb.Replay({"observation": InHundredths({"a": rb.Array((2,))}), "action": rb.Array()}, 10)
    raw = {"a": np.full((1, 2), 50, np.uint8)}
    replay.add(raw, [0], [0], raw, [False], [False])
    assert len(told) == 1
    rb.allocate({"o": InHundredths(rb.Array((2,)))}, 1)[:] = {"o": raw["a"]}
    assert len(told) == 2


class FillsOnlyStored(rb.View):
    def fields(self, schema):
        return {"extra": rb.Array((64,)), "list": rb.Ragged((3,), pad=-1)}

    def fill(self, steps, keys, data):
        steps.read(keys, data)


class TransitionsAndMore(rb.Transitions):
    def fields(self, schema):
        return {"list": rb.Ragged((3,), pad=-1), **super().fields(schema), "extra": rb.Array((64,))}


@pytest.mark.parametrize("view", [FillsOnlyStored(), TransitionsAndMore(), TransitionsAndMore(2)])
def test_fields_that_a_view_leaves_unfilled_are_empty(view):
    replay = rb.Replay(STEPS, 100, view=view)
    add_episode(replay, 9)
    drawn = replay.sample(8)
    for out in (None, drawn):
        drawn.data.extra[:] = drawn.data.list.values[:] = drawn.data.list.length[:] = 2
        np.full((8, 64), 7, np.float32)  # freed at once, for the next draw to be given
        data = replay.sample(8, out=out).data
        assert not data.extra.any() and not data.list.length.any() and (data.list.values == -1).all()
        assert (data.observation == data.action).all()
        if isinstance(view, TransitionsAndMore):
            assert (data.next_observation == np.minimum(data.action + view.n_step, 9)).all()


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("tails", ["none", "all"])
@pytest.mark.parametrize(("length", "stride"), [(1, 1), (1, 2), (4, 1), (4, 2), (4, 4), (3, 5)])
def test_an_end_that_no_window_holds_is_told_exactly_then(told, length, stride, pad, tails):
    for steps in range(1, 13):
        replay = rb.Replay(STEPS, 100, view=rb.Windows(length, 2, stride, pad, tails))
        for _ in range(2):
            add_episode(replay, steps)
        data = replay.get(replay.keys())
        assert len(told) == (0 if data.terminated.any() else 1)
        assert all(f"an episode of {steps} steps" in str(warning.message) for warning in told)
        assert replay.stats()["unreachable"] == 2 * (steps - len(set(data.action[data.mask].tolist())))
        if tails == "all" and stride <= length:
            assert set(data.action[2:][data.mask[2:]].tolist()) == set(range(steps))
        told.clear()


def test_lost_ends_are_told_for_single_steps_and_for_a_loaded_view(told, tmp_path):
    view = rb.Windows(80, burn_in=40, stride=40, pad=True)
    replay, whole = rb.Replay(STEPS, 1000, view=view), rb.Replay(STEPS, 1000)
    for t in range(150):
        replay.add([t], [t], [t == 149], [t + 1], [t == 149], [False])
    assert len(told) == 1 and 'tails="all"' in str(told[0].message)
    add_episode(whole, 150)
    whole.save(tmp_path)
    rb.load(tmp_path, view=view)
    assert len(told) == 2
    mended = rb.load(tmp_path, view=rb.Windows(80, burn_in=40, stride=40, tails="all"))
    assert mended.get(mended.keys()).reward.any() and len(told) == 2


def test_a_table_file_from_before_tails_opens_with_the_same_arguments(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rb.Windows, "config", lambda self: {"length": 2, "burn_in": 0, "stride": 1, "pad": False})
        add_episode(rb.Replay(STEPS, 9, view=rb.Windows(2), path=tmp_path), 3)
    assert len(rb.Replay(STEPS, 9, view=rb.Windows(2), path=tmp_path)) == len(rb.load(tmp_path)) == 3
    with pytest.raises(rb.ConfigError, match="whose view is"):
        rb.Replay(STEPS, 9, view=rb.Windows(2, tails="all"), path=tmp_path)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("reward", [rb.Array(), rb.Array((2,), "float64")])
def test_a_reward_that_is_not_finite_is_told_once(told, bad, reward):
    replay = rb.Replay({**STEPS, "reward": reward}, 100, view=rb.Transitions(3))
    for t in range(6):
        rewards = np.ones((3, *reward.shape))
        rewards[2] = bad if t in (2, 4) else 1
        replay.add([t] * 3, [0] * 3, rewards, [t + 1] * 3, [False] * 3, [False] * 3)
        assert len(told) == (t >= 2)
    assert f"env 2 at step 0 of this write is {bad}" in str(told[0].message) and len(replay) == 18


def test_the_list_of_streams_follows_the_open_episodes_and_not_the_sources():
    replay = rb.Replay(STEPS, 100_000)
    for source in range(2000):
        replay.add([0], [0], [0], [1], [True], [False], source=source)
        replay.add([source] * 2, [0] * 2, [0] * 2, [source + 1] * 2, [False] * 2, [False] * 2, source="lasting")
    assert len(replay._appender.streams.used) <= 256
    assert replay.stats()["episodes"] == 2002 and not replay.get(replay.keys()).truncated.any()


def test_sizes_may_be_written_as_floats():
    table = rb.Table({"x": rb.Ragged((1e1,))}, 1e3, packed_bytes=np.float32(1e4), min_size=1e0)
    table.add({"x": [1]})
    assert table.sample(2e0).data.x.values.shape == (2, 10) and type(table.capacity) is int
    assert rb.BatchSpec(T=1e2, B=4) == rb.BatchSpec(100, 4) and type(rb.BatchSpec(1e2, 4).T) is int
    for wrong in (10.5, np.nan, np.inf, 1e300, "1e2"):
        with pytest.raises(rb.ConfigError, match="T must be a whole number"):
            rb.BatchSpec(wrong, 4)


@pytest.mark.parametrize("value", ["no", 16])
def test_a_switch_is_not_taken_from_a_word_or_a_size(value, tmp_path):
    table = rb.Table(rb.Array(), 4, selector=rb.Fifo())
    table.add(1)
    calls = {
        "sequences": [lambda **o: rb.minibatches(np.zeros((2, 2)), 1, **o)],
        "shared": [lambda **o: rb.Table(rb.Array(), 4, **o), lambda **o: rb.allocate(rb.Array(), 4, **o)],
        "stack": [lambda **o: rb.Sequence(rb.Array(), 4, **o)],
        "subfolder": [lambda **o: rb.RunLog(tmp_path, **o)],
        "tensorboard": [lambda **o: rb.RunLog(tmp_path, **o)],
        "trim": [
            lambda **o: rb.minibatches(np.zeros((2, 2)), 1, **o),
            lambda **o: table.get([0], **o),
            lambda **o: table.sample(1, **o),
            lambda **o: table.batches(1, **o),
            lambda **o: rb.Mixture([(table, 1)]).sample(1, **o),
        ],
    }
    for name, own in calls.items():
        for call in own:
            with pytest.raises(rb.ConfigError, match=f"{name} must be True or False"):
                call(**{name: value})
    assert table.sample(1, trim=None).data.tolist() == [1]


def test_settings_that_would_be_ignored_are_told(told, tmp_path):
    replay = rb.Replay(STEPS, 10)
    replay.gamma, replay.capacity = 0.5, 5
    assert replay.capacity == 10 and "replay.view.gamma" in str(told[0].message) and len(told) == 2
    replay.save(tmp_path)
    rb.Replay(STEPS, 10, path=tmp_path)
    rb.load(tmp_path / "table.rlbuffers", shared=False)
    assert "starts empty" in str(told[2].message) and "always shared" in str(told[3].message)
