"""Each selector's distribution, over many seeded draws from a table and from every view of a replay."""

import collections
import itertools

import numpy as np
import pytest

import rlbuffers as rb
from tests.replay import model

ID = rb.Array((), "int64")
VIEWS = {
    "transitions": model.Transitions(n_step=3),
    "windows": model.Windows(3, burn_in=1, stride=2),
    "episodes": model.WholeEpisodes(),
    "rare windows": model.Windows(17),  # nearly every slot starts none
}
KINDS = ("table", "table with room", "packed table", *VIEWS)


def filled(kind, selection, seed=0):
    """A buffer whose rows have uneven priorities, and its drawable keys, oldest first. All but one have wrapped."""
    rng = np.random.default_rng(1)

    def priorities(count):
        return rng.choice([0.0, 0.5, 1, 2, 7], count)

    if kind not in VIEWS:
        capacity = 300 if kind == "table with room" else 70
        options = {"packed_bytes": 1 << 16} if kind == "packed table" else {}
        schema = {"id": ID, "tail": rb.Ragged((3,), "int8")}
        table, keys = rb.Table(schema, capacity, selector=selection.selector(), seed=seed, **options), []
        for _ in range(7 if capacity == 300 else 16):
            keys += table.extend([{"id": 0, "tail": [1]}] * 10, values := priorities(10)).tolist()
            selection.set(keys[-10:], values)
        return table, keys[-70:]

    view, episodes, schema = VIEWS[kind], model.Episodes(150), {"observation": ID, "action": ID}
    replay = rb.Replay(schema, 150, view=view.view(), selector=selection.selector(), seed=seed)
    witness, own_keys = rb.Replay(schema, 150), {}
    lengths, times, now = np.array([2, 7, 20]), np.zeros(3, np.int64), np.array([0, 10**6, 2 * 10**6])
    for _ in range(130):
        times += 1
        ends = times % lengths == 0
        given = now, now, np.zeros(3), now + 1, ends, np.zeros(3, bool)
        keys = replay.add(*given, priorities=(values := priorities(3))).tolist()
        own_keys.update(zip(witness.add(*given).tolist(), keys, strict=True))
        selection.set(keys, values)
        episodes.write(None, [model.Step(now[b], now[b] + 1, {}, ends[b], False, key=keys[b]) for b in range(3)])
        now = now + 1 + ends
    held = episodes.holding({own_keys[key] for key in witness.keys().tolist()})
    drawable = {episode.steps[start].key for episode, oldest in held for start in view.starts(episode, oldest)}
    assert set(replay.keys().tolist()) == drawable and len(drawable) >= 4
    return replay, replay.keys().tolist()


def assert_frequencies(outcomes, chances):
    """No count is five deviations off, nor is their chi-squared."""
    counts = collections.Counter(outcomes)
    assert set(counts) <= set(chances)
    expected = np.array(list(chances.values())) * len(outcomes)
    deviations = (np.array([counts[key] for key in chances]) - expected) / np.sqrt(expected)
    assert np.abs(deviations).max() < 5
    assert (deviations**2).sum() < len(chances) + 5 * np.sqrt(2 * len(chances))


def draws(table, n, count):
    return [table.sample(n).keys.tolist() for _ in range(count)]


def flat(batches):
    return list(itertools.chain(*batches))


def test_the_measure_notices_one_row_that_is_a_third_too_likely():
    chances = np.array([4 / 3] + [1] * 69) / (69 + 4 / 3)
    outcomes = np.random.default_rng(0).choice(70, 40_000, p=chances).tolist()
    assert_frequencies(outcomes, dict(enumerate(chances)))
    with pytest.raises(AssertionError):
        assert_frequencies(outcomes, dict.fromkeys(range(70), 1 / 70))


@pytest.mark.parametrize("name", ["uniform", "stratified", "prioritized"])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_come_as_often_as_their_probabilities_say(kind, name):
    selection = model.Selection(name)
    table, keys = filled(kind, selection)
    chances = selection.probabilities(keys)
    assert_frequencies(flat(draws(table, 500, 80)), chances)
    assert_frequencies(flat(draws(table, 3, 1000)), chances)
    selection.check(table.sample(500), 500, keys)


@pytest.mark.parametrize("kind", KINDS)
def test_uniform_draws_are_independent(kind):
    table, keys = filled(kind, model.Selection("uniform"))
    quarter = {key: 4 * i // len(keys) for i, key in enumerate(keys)}
    share = {q: count / len(keys) for q, count in collections.Counter(quarter.values()).items()}
    chances = {(a, b): share[a] * share[b] for a in share for b in share}
    batches = np.vectorize(quarter.get)(draws(table, 100, 100))
    for a, b in [(batches[:, ::2], batches[:, 1::2]), (batches[::2], batches[1::2])]:  # in a batch, and in the next
        assert_frequencies(list(zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)), chances)


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_distinct_draws_favour_no_row_at_any_place_in_the_batch(kind, share):
    selection = model.Selection("distinct")
    table, keys = filled(kind, selection)
    n, chances = max(2, int(share * len(keys))), selection.probabilities(keys)
    batches = draws(table, n, 700)
    assert all(len(set(batch)) == n for batch in batches)
    for outcomes in (flat(batches), [batch[0] for batch in batches], [batch[-1] for batch in batches]):
        assert_frequencies(outcomes, chances)
    selection.check(table.sample(n), n, keys)


def test_every_set_of_distinct_rows_is_equally_likely():
    table = rb.Table({"id": ID}, 6, selector=rb.Uniform(replace=False), seed=0)
    keys = flat(table.extend({"id": np.arange(5)}).tolist() for _ in range(2))[-6:]
    chances = dict.fromkeys(map(frozenset, itertools.combinations(keys, 3)), 1 / 20)
    assert_frequencies(list(map(frozenset, draws(table, 3, 4000))), chances)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stratified_batch_has_one_row_from_each_slice(kind):
    table, keys = filled(kind, model.Selection("stratified"))
    rank, count = {key: i for i, key in enumerate(keys)}, len(keys)
    assert sorted(table.sample(count).keys.tolist()) == sorted(keys)
    for n in (2, 4, count // 2):
        ranks, slices = np.vectorize(rank.get)(draws(table, n, 50)), np.arange(n)

        def fits(shift, ranks=ranks, slices=slices, n=n):  # a row on the border of two slices belongs to both
            places = np.sort((ranks + shift) % count)
            return (((places + 1) * n > slices * count) & (places * n < (slices + 1) * count)).all()

        assert any(map(fits, range(count)))  # the first slice may start anywhere in the ring


@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_has_each_row_once_in_a_fresh_order(kind):
    selection = model.Selection("epochs")
    table, keys = filled(kind, selection)
    n = 2 * len(keys) // 5 + 1
    sizes, orders = [min(n, len(keys) - start) for start in range(0, len(keys), n)], []
    for _ in range(400):
        batches = draws(table, n, len(sizes))
        orders.append(flat(batches))
        assert list(map(len, batches)) == sizes and sorted(orders[-1]) == sorted(keys)
    for place in (0, 1, -1):
        assert_frequencies([order[place] for order in orders], selection.probabilities(keys))
    # A rotation of one order would pass all that, and keep each row's neighbour.
    followers = [order[(order.index(keys[0]) + 1) % len(keys)] for order in orders]
    assert_frequencies(followers, selection.probabilities(keys[1:]))
    selection.check(table.sample(n), n, keys)


@pytest.mark.parametrize(("alpha", "beta", "eps"), [(1, 1, 0.5), (0, 0.4, 0.01), (0.5, 0, 0.1), (2, 0.7, 0.5)])
@pytest.mark.parametrize("kind", ["table", "transitions", "windows", "episodes"])
def test_frequencies_follow_updated_priorities(kind, alpha, beta, eps):
    selection = model.Selection("prioritized", alpha, beta, eps)
    table, keys = filled(kind, selection)
    values = np.random.default_rng(0).uniform(0, 3, len(keys[::2]))
    assert table.update_priorities(keys[::2], values) == len(values)
    selection.set(keys[::2], values)
    assert_frequencies(flat(draws(table, 500, 80)), selection.probabilities(keys))
    selection.check(table.sample(500), 500, keys)


@pytest.mark.parametrize("kind", ["table", "windows"])
def test_weights_at_a_beta_of_one_undo_the_priorities(kind):
    table, keys = filled(kind, model.Selection("prioritized", alpha=1, beta=1, eps=1))
    drawn = table.sample(100_000)
    totals = np.array([drawn.weights[drawn.keys == key].sum() for key in keys])
    assert totals / totals.mean() == pytest.approx(np.ones(len(keys)), rel=0.2)


def test_priorities_that_span_sixteen_orders_leave_no_drift():
    selection, rng = model.Selection("prioritized", alpha=1, eps=1e-12), np.random.default_rng(0)
    table, keys = filled("table with room", selection)
    for _ in range(1000):
        table.update_priorities(rng.choice(keys, 1000), 10 ** rng.uniform(-8, 8, 1000))
    drawn = table.sample(1000)
    assert set(drawn.keys.tolist()) <= set(keys) and np.isfinite(drawn.weights).all()
    values = rng.uniform(1e-8, 3e-8, len(keys))
    table.update_priorities(keys, values)
    selection.set(keys, values)
    assert_frequencies(flat(draws(table, 500, 80)), selection.probabilities(keys))
    selection.check(table.sample(500), 500, keys)


@pytest.mark.parametrize("name", ["uniform", "distinct", "stratified", "epochs", "prioritized"])
@pytest.mark.parametrize("kind", ["table", "windows"])
def test_the_seed_decides_the_draws(kind, name):
    first, again, other = (draws(filled(kind, model.Selection(name), seed)[0], 4, 10) for seed in (0, 0, 1))
    assert first == again != other
