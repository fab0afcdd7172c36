"""What a user's own selector or view can ask of a table."""

import numpy as np
import pytest

import rlbuffers as rb

NUMBER = rb.Array((), "int64")
SCHEMA = {"observation": NUMBER, "action": NUMBER}


class Probe(rb.View):
    """Runs a function on the steps."""

    def __init__(self, function):
        self.function = function

    def fill(self, steps, keys, data):
        self.result = self.function(steps)


@pytest.mark.filterwarnings("ignore:Each of the first")
def test_counts_and_offsets_agree_with_lists_of_keys_through_many_wraps(kernels):
    rng, view, offsets = np.random.default_rng(0), Probe(None), np.array([0, 1, -1, 2, -3, 7, 2**63 - 1, -(2**63)])
    replay, current, episodes = rb.Replay(SCHEMA, 50, view=view), [[], [], []], {}
    for t in range(120):
        now, (ended, unknown) = np.full(3, t), rng.random((2, 3)) < 0.08
        keys = replay.add(now, now, now, now + 1, [False] * 3, ended, successor_unknown=unknown)
        for column, key in enumerate(keys.tolist()):
            if not unknown[column]:
                episodes[key] = current[column]
                current[column].append(key)
            if ended[column] or unknown[column]:
                current[column] = []
        held, asked = set(replay.keys().tolist()), rng.integers(max(keys[-1] - 60, -1), keys[-1] + 3, 12)

        def ask(steps, asked=asked):
            walked = steps.at(asked[:, None], offsets)
            return walked, steps.remaining(asked), steps.preceding(asked), steps.at(asked[:, None], offsets)

        view.function = ask
        replay.sample(1)
        for key, walked, remaining, preceding, indexed in zip(asked.tolist(), *view.result, strict=True):
            steps = [step for step in episodes[key] if step in held] if key in held else []
            place = steps.index(key) if steps else 0
            assert (preceding, remaining) == (place, len(steps) - place)
            expected = [dict(enumerate(steps)).get(place + offset, -1) for offset in offsets.tolist()]
            assert walked.tolist() == indexed.tolist() == expected


class Later(rb.Transitions):
    """Its own fields come first, and are in another order, of another dtype or left unwritten."""

    def __init__(self, gap=2):
        super().__init__(n_step=2, gamma=0.5)
        self.gap = gap

    def fields(self, schema):
        later = {"action": rb.Array((), "float64"), "observation": dict(reversed(schema["observation"].items()))}
        return {"later": later, "unwritten": NUMBER, "luck": rb.Array(), **super().fields(schema)}

    def fill(self, steps, keys, data):
        super().fill(steps, keys, data)
        steps.read(steps.at(keys, self.gap), data.later)
        data.luck[...] = steps.random(len(keys))


@pytest.mark.parametrize(
    "options", [{}, {"frame_stack": 2, "packed_bytes": 999}, {"compress": {"observation.pair": "lz4"}}]
)
def test_a_view_builds_on_transitions_and_its_fields_are_found_by_name(options, tmp_path):
    observation = {"a": NUMBER, "b": NUMBER, "pair": rb.Array((2,), "int64"), "words": rb.Ragged((3,), "int64")}
    replay = rb.Replay({"observation": observation, "action": NUMBER}, 20, view=Later(), **options)
    rows = [{"a": t, "b": -t, "pair": [t, t + 1], "words": [t] * (t % 3)} for t in range(5)]
    data = replay.get(replay.add_episode(rows, [5, 6, 7, 8], [1, 2, 4, 8]))
    assert data.reward.tolist() == [2, 4, 8, 8] and data.next_observation.b.tolist() == [-2, -3, -4, -4]
    later = data.later.observation
    assert (later.a.tolist(), later.b.tolist(), data.later.action.tolist()) == (
        [2, 3, 0, 0],
        [-2, -3, 0, 0],
        [7, 8, 0, 0],
    )
    assert later.pair.tolist() == [[2, 3], [3, 4], [0, 0], [0, 0]] and later.words.values[0].tolist() == [2, 2, 0]
    assert not data.unwritten.any()
    replay.save(tmp_path)
    luck = replay.sample(9).data.luck
    assert len(set(luck)) == 9 and (rb.load(tmp_path).sample(9).data.luck == luck).all()


def test_keys_that_are_no_held_steps_give_empty_rows_and_unknown_names_are_refused():
    view = Probe(lambda steps: [steps.get(range(-1, 8), name).tolist() for name in ("action", "next_observation")])
    replay = rb.Replay(SCHEMA, 4, view=view)
    replay.add_episode([1, 2, 3], [1, 2], [0, 0])
    replay.add_episode([4, 5, 6], [4, 5], [0, 0])
    replay.sample(1)
    assert view.result == [[0, 0, 0, 0, 0, 4, 5, 0, 0], [0, 0, 0, 0, 0, 5, 6, 0, 0]]
    for mistake in (lambda steps: steps.get([4], "acton"), lambda steps: steps.read([4], {"acton": np.zeros(1)})):
        view.function = mistake
        with pytest.raises(rb.SchemaError, match=r"acton.*not stored.*action"):
            replay.sample(1)


class Longest(rb.Selector):
    def __init__(self, extra=()):
        self.extra = extra

    def select(self, pool, n):
        keys = np.array([*pool.keys(np.arange(len(pool))), *self.extra])
        return keys[pool.get(keys).action.length.argsort()[-n:]]


@pytest.mark.parametrize("maximum", [5, None])
def test_a_selector_reads_single_rows_under_any_view(maximum):
    schema, words = {**SCHEMA, "action": rb.Ragged((maximum,))}, [[1], [1, 2, 3], []]
    table, replay = (
        rb.Table(schema, 9, selector=Longest()),
        rb.Replay(schema, 9, selector=Longest(), view=rb.Windows(2, tails="all")),
    )
    keys = table.extend({"observation": [0] * 3, "action": words}), replay.add_episode([0] * 4, words, [0] * 3)
    for each, own in zip((table, replay), keys, strict=True):
        assert each.sample(1).keys == own[1]
        each.selector.extra = [99]
        with pytest.raises(rb.MissingKey, match="99"):
            each.sample(1)
