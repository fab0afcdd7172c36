"""Windows on small literal episodes, and with what the model test lacks: mixtures, `out=`, `trim=` and old files."""

import copy
import gzip
import itertools

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.native.twins.chain import COUNT_LIMIT
from rlbuffers.replay.episodes import streams
from tests.replay.test_compression import contents
from tests.replay.test_files import FORMAT_1
from tests.replay.test_interruptions import interrupted

NUMBER = rb.Array((), "int64")
SCHEMA = {"observation": NUMBER, "action": NUMBER}
FORMS = [
    {"tails": "all", "pad_mode": "edge", "keys": True},
    {"across_episodes": True, "observation_length": 1},
    {"tails": "all", "next_observation": False},
    {"tails": "all", "next_observation": False, "observation_length": 0, "keys": True},
]


def filled(view, *lengths, **options):
    """Episodes whose actions count up from 1, as their observations do."""
    replay = rb.Replay(SCHEMA, 100, view=view, seed=0, **options)
    for first, length in zip(np.cumsum([1, *lengths]), lengths, strict=False):
        steps = [*range(first, first + length)]
        replay.add_episode([*steps, -first], steps, np.zeros(length))
    return replay


def actions(replay):
    return " ".join("".join(map(str, window)) for window in replay.get(replay.keys()).action.T)


@pytest.mark.filterwarnings("ignore:No window")
@pytest.mark.parametrize(
    ("view", "windows"),
    [
        (rb.Windows(3), "123 234 345"),
        (rb.Windows(2, stride=2), "12 34 67"),
        (rb.Windows(2, stride=2, tails="all"), "12 34 50 67"),
        (rb.Windows(3, pad=True), "123 234 345 670"),
        (rb.Windows(2, burn_in=1, stride=2, tails="all"), "012 234 450 067"),
        (rb.Windows(2, burn_in=1, stride=2, tails="all", pad_mode="edge"), "112 234 455 667"),
        (rb.Windows(3, stride=2, across_episodes=True), "123 345 567"),
        (rb.Windows(3, stride=3, across_episodes=True, tails="all"), "123 456 700"),
    ],
    ids=repr,
)
def test_the_manuals_table(view, windows):
    assert actions(filled(view, 5, 2)) == windows


def test_a_save_under_any_view_can_be_drawn_across_episodes(tmp_path):
    filled(rb.Transitions(), 2, 1, 2).save(tmp_path)
    replay = rb.load(tmp_path, view=rb.Windows(5, across_episodes=True))
    data = replay.sample(1).data[:, 0]
    assert data.observation.tolist() == [1, 2, 3, 4, 5] and data.next_observation.tolist() == [2, -1, -3, 5, -4]
    assert data.first.tolist() == [1, 0, 1, 1, 0] and data.truncated.tolist() == [0, 1, 1, 0, 1]
    replay.add_episode([6, -6], [6], [0])
    assert actions(replay) == "12345 23456"


def test_steps_of_version_1_refuse_windows_across_episodes(tmp_path):
    view, file = rb.Windows(2, across_episodes=True), tmp_path / "old"
    file.write_bytes(gzip.decompress((FORMAT_1 / "replay.rlbuffers.gz").read_bytes()))
    rb.load(FORMAT_1 / "replay").save(tmp_path / "saved again")
    for source in (FORMAT_1 / "replay", tmp_path / "saved again", file):
        with pytest.raises(rb.ConfigError, match="version 1"):
            rb.load(source, view=view, path=tmp_path / "new")
        assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("written_under", [rb.Transitions(), rb.Windows(1, next_observation=False)], ids=repr)
def test_only_views_that_need_no_successor_draw_a_step_without_one(written_under, tmp_path):
    replay = rb.Replay(SCHEMA, 20, view=written_under)
    for steps in ([1, 2, 3], [4], [5, 6, 7, 8]):
        replay.add_episode(steps, steps, steps, successor_unknown=True)
    replay.save(tmp_path)

    returns = rb.load(tmp_path, view=rb.Transitions(2, gamma=1))
    data = returns.get(returns.keys())
    assert data.reward.tolist() == [3, 2, 11, 13, 7] and data.next_observation.tolist() == [3, 3, 7, 8, 8]
    assert data.truncated.tolist() == [1, 1, 0, 1, 1]
    assert [returns.stats()[name] for name in ("rows", "episodes", "unreachable")] == [8, 3, 3]
    assert actions(rb.load(tmp_path, view=rb.Windows(2, stride=2, across_episodes=True))) == "12 56"

    chunks = rb.load(tmp_path, view=rb.Windows(1, next_observation=False))
    assert chunks.get(chunks.keys()).truncated[0].tolist() == [0, 0, 1, 1, 0, 0, 0, 1]
    assert chunks.stats()["unreachable"] == 0


@pytest.mark.parametrize("form", FORMS, ids=repr)
def test_every_kind_of_draw_agrees(form):
    """With padding, trimmed, into `out`, from a mixture and with no maximum."""
    view, replays = rb.Windows(3, burn_in=1, **form), []
    for maximum in (9, None):
        words = rb.Ragged((maximum,), "int64")
        replays.append(rb.Replay({"observation": words, "action": words}, 12, view=view, seed=0))
        for length in (4, 1, 3, 4):
            rows = [[length + t] * t for t in range(length + 1)]
            replays[-1].add_episode(rows, rows[1:], np.ones(length))
    padded, jagged = replays
    whole, observed = padded.get(keys := padded.keys()), 1 + form.get("observation_length", 3)
    assert whole.observation.values.shape == (observed, len(keys), 9) and whole.action.length.shape == (4, len(keys))

    def lists(data):
        plain = {name: rb.unpad(field) if hasattr(field, "length") else field for name, field in data._asdict().items()}
        return {name: [[np.asarray(cell).tolist() for cell in row] for row in rows] for name, rows in plain.items()}

    assert padded.get(keys, trim=True).action.values.shape == (4, len(keys), 4)
    assert lists(padded.get(keys, trim=True)) == lists(jagged.get(keys)) == lists(whole)
    drawn = padded.sample(5, out=padded.sample(5))
    assert contents(drawn.data) == contents(padded.get(drawn.keys))
    for other, trim in itertools.product(replays, (False, True)):
        mixed = rb.Mixture([(padded, 1), (other, 1)], seed=0).sample(6, trim=trim)
        expected = padded.get(mixed.keys // 2)
        if view.keys:
            expected.step_key[...] = np.where(expected.mask, expected.step_key * 2 + mixed.source, -1)
        assert lists(mixed.data) == lists(expected)


def test_a_mixtures_step_keys_lead_updates_to_their_own_buffers():
    replays = [filled(rb.Windows(3, tails="all", keys=True), length) for length in (1, 2)]
    mixture = rb.Mixture([(replay, 1) for replay in replays], seed=0)
    drawn = mixture.sample(40)
    with pytest.raises(rb.SchemaError, match="reward"):
        mixture.update(drawn.data.step_key, reward=drawn.data.reward)
    assert mixture.update(drawn.data.step_key, action=drawn.data.action + 3 + 2 * drawn.source) == drawn.data.mask.sum()
    assert [actions(replay) for replay in replays] == ["400", "670 700"]
    with pytest.raises(rb.ConfigError, match="observation_length"):
        rb.Mixture([(replays[0], 1), (filled(rb.Windows(3, tails="all", observation_length=1), 1), 1)])


def test_many_streams_whose_episodes_end_together_keep_their_places():
    replay, ones = rb.Replay(SCHEMA, 9000, view=rb.Windows(3, across_episodes=True)), np.ones(300, int)
    for t, source in itertools.product(range(3), (1, 2)):
        replay.add(t * ones, source * ones, ones, -ones, ones > 0, ones < 0, source=source)
    assert actions(replay).split() == ["111"] * 300 + ["222"] * 300


def test_a_very_long_stream_keeps_its_stride(kernels):
    replay = filled(rb.Windows(2, burn_in=1, stride=17, across_episodes=True), 1)
    start = (COUNT_LIMIT - 20) // 17 * 17
    replay._appender.streams.entries[0, streams.LAST_KEY : streams.POSITION + 1] = 0, start << 32
    for first in (0, 35):
        replay.add_episode(np.arange(36), np.arange(first, first + 35), np.zeros(35))
    assert replay.get(replay.keys()).action[1].tolist() == [17, 34, 51, 68]


def test_an_interrupted_write_never_forks_a_stream():
    original = filled(rb.Windows(2, across_episodes=True), 2)
    outcomes = set()
    for line in itertools.count():
        replay = copy.deepcopy(original)
        if not interrupted(
            lambda replay=replay: replay.add_episode([3, 4], [3, 4], [0, 0], successor_unknown=True), line
        ):
            break
        replay.add_episode([5, 6, 0], [5, 6], [0, 0])
        outcomes.add(actions(replay))
    assert outcomes == {"12 25 56", "12 23 56", "12 23 35 56"}


@pytest.mark.parametrize(
    "bad", [{"pad_mode": "wrap"}, {"observation_length": 4}, {"observation_length": -1}, {"keys": "step"}], ids=repr
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(rb.ConfigError, match=next(iter(bad))):
        rb.Windows(3, **bad)
