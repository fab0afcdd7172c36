import copy
import threading
import time

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.replay.mixture import Mixture
from tests.random_schemas import DTYPES, assert_same, random_schema, random_value
from tests.replay import model

ID = rb.Array((), "int64")


def numbers(values, capacity=20, **options):
    table = rb.Table({"x": ID}, capacity, seed=0, **options)
    table.extend({"x": np.array(values, np.int64)})
    return table


def of(schema, *rows):
    table = rb.Table(schema, 9, seed=0)
    table.extend(list(rows))
    return table


def episodes(view, start, lengths, **fields):
    replay = rb.Replay({"observation": ID, "action": rb.Ragged((2,), "int64", pad=-1), **fields}, 99, view=view, seed=0)
    for length in lengths:
        extra = {name: np.zeros(length) for name in fields}
        replay.add_episode(start + np.arange(length + 1), [[7]] * length, np.ones(length), terminated=True, **extra)
        start += 10
    return replay


def halves(*buffers, **options):
    return Mixture([(buffer, 1) for buffer in buffers], seed=0, **options)


@pytest.mark.parametrize(
    ("weights", "n"), [((0.5, 0.5), 8), ((0.1, 0.2, 0.7), 10), ((1, 1, 1), 4), ((1, 99), 1), ((3, 0, 4, 0), 5)]
)
def test_each_buffer_gives_its_share_rounded_without_bias(weights, n):
    tables = [numbers([100 * i, 100 * i + 1] if weight else []) for i, weight in enumerate(weights)]
    mixture, exact, counts = Mixture(zip(tables, weights, strict=True), 0), np.divide(weights, sum(weights)) * n, []
    for _ in range(1000):
        drawn = mixture.sample(n)
        counts.append(np.bincount(drawn.source, minlength=len(weights)))
        assert (drawn.data.x // 100 == drawn.source).all() and (abs(counts[-1] - exact) < 0.999).all()
    fraction = exact - np.floor(exact + 1e-9)
    assert (abs(np.mean(counts, axis=0) - exact) <= 3 * np.sqrt(abs(fraction * (1 - fraction)) / 1000) + 1e-9).all()
    assert drawn.probabilities == pytest.approx(exact[drawn.source] / n / 2) and (drawn.weights == 1).all()
    assert [array.dtype for array in drawn[1:]] == [np.int64, np.float32, np.float64, np.int64]


def test_weights_can_change_and_a_seed_or_a_copy_repeats():
    first, second = (halves(numbers(range(9)), numbers(range(10, 19))) for _ in range(2))
    for other in (second, copy.deepcopy(first)):
        twin = copy.deepcopy(first)
        model.assert_equal_batches([twin.sample(3) for _ in range(9)], [other.sample(3) for _ in range(9)])
    first.weights = [1e308, 1e308 / 3]
    assert first.weights == pytest.approx((0.75, 0.25)) and first.sample(4).source.tolist() == [0, 0, 0, 1]
    assert len(first) == 18


def test_only_common_fields_are_drawn_and_they_are_matched_by_name():
    a = of({"o": {"p": ID, "q": ID, "own": ID}, "r": ID, "s": None}, {"o": {"p": 1, "q": 2, "own": 0}, "r": 3})
    b = of({"s": ID, "r": ID, "o": {"q": ID, "p": ID}, "o.p": ID}, {"s": 0, "r": 6, "o": {"q": 5, "p": 4}, "o.p": 0})
    assert rb.unpad(halves(a, b).sample(2).data) == [{"o": {"p": 1, "q": 2}, "r": 3}, {"o": {"p": 4, "q": 5}, "r": 6}]
    assert halves(a, b, ignore=["o.q", "r"]).schema == {"o": {"p": ID}}
    assert halves(of(ID, 1), of(ID, 2)).sample(2).data.tolist() == [1, 2]


def test_graphs_keep_their_common_attributes():
    a = rb.Graph({"x": ID, "y": ID}, ID, max_nodes=2, max_edges=3)
    b = rb.Graph({"y": ID}, None, max_nodes=3, max_edges=1)
    tables = (
        of(a, {"nodes": {"x": [1, 2], "y": [3, 4]}, "edges": [5, 6], "links": [[0, 1], [1, 1]]}),
        of(b, {"nodes": {"y": [7, 8, 9]}, "links": [[2, 0]]}),
    )
    data = halves(*tables).sample(2).data
    assert data.edges is None and data.nodes.values._fields == ("y",)
    assert data.nodes.values.y.tolist() == [[3, 4, 0], [7, 8, 9]] and data.links.length.tolist() == [2, 1]


def widened(schema, rng):
    """A schema that holds whatever `schema` does, with some maxima raised."""
    if isinstance(schema, dict):
        return {key: widened(member, rng) for key, member in reversed(schema.items())}
    if isinstance(schema, tuple):
        return tuple(widened(member, rng) for member in schema)
    if not isinstance(schema, rb.Field):
        return schema
    config = {name: widened(value, rng) for name, value in schema.config().items()}
    for name in sorted(config.keys() & {"max_length", "max_nodes", "max_edges", "max_bytes", "max_size", "max_rank"}):
        config[name] += int(rng.integers(3))
    if isinstance(schema, rb.Ragged):
        config["max_shape"] = [n + int(rng.integers(3)) * (a in schema.axes) for a, n in enumerate(schema.max_shape)]
    return type(schema).from_config(config)


@pytest.mark.parametrize("seed", range(40))
def test_any_schema_with_other_maxima(seed):
    rng = np.random.default_rng(seed)
    base = {"id": ID, "value": random_schema(rng)}
    schemas = [widened(base, rng) for _ in range(3)]
    rows = [{**random_value(schemas[i // 2], rng), "id": i} for i in range(6)]
    mixture = halves(*(of(schema, *rows[2 * i : 2 * i + 2]) for i, schema in enumerate(schemas)))
    for n in (1, 7):
        data = mixture.sample(n).data
        model.assert_rows(data, mixture.schema, [rows[i] for i in data.id])
    for row in rb.unpad(mixture.sample(7, trim=True).data):
        assert_same(row["value"], rows[row["id"]]["value"])


@pytest.mark.parametrize("first", [*DTYPES, "uint64"])
def test_dtypes_widen_only_where_no_value_can_change(first):
    def extremes(dtype):
        limits = np.iinfo(dtype) if "int" in dtype else None if dtype == "bool" else np.finfo(dtype)
        return np.array([limits.min, limits.max] if limits else [0, 1], dtype)

    for second in DTYPES:
        tables = [of(rb.Array((2,), dtype), extremes(dtype)) for dtype in (first, second)]
        pair = {first, second}
        floats, signed = any("int" not in d and d != "bool" for d in pair), any(d.startswith("int") for d in pair)
        if ("int64" in pair and floats) or ("uint64" in pair and (floats or signed)):
            with pytest.raises(rb.SchemaError, match="no one dtype holds"):
                halves(*tables)
        else:
            assert halves(*tables).sample(2).data.tolist() == [extremes(first).tolist(), extremes(second).tolist()]


def test_trim_pads_to_the_longest_of_any_buffer():
    a, b = of(rb.Ragged((9,), "int8", pad=-1), [1]), of(rb.Ragged((5,), "float32", pad=-1), [2, 3])
    assert halves(a, b).sample(2, trim=True).data.values.tolist() == [[1, -1], [2, 3]]
    assert halves(a, b).sample(2).data.values.tolist() == [[1] + [-1] * 8, [2, 3] + [-1] * 7]


@pytest.mark.parametrize(
    "view", [rb.Transitions(n_step=2), rb.Windows(3, burn_in=1, pad=True), rb.Episodes()], ids=repr
)
def test_views_give_what_each_replay_would(view):
    replays = episodes(view, 100, [2, 3], extra=rb.Array()), episodes(view, 200, [1, 6])
    mixture, timed = halves(*replays), not isinstance(view, rb.Transitions)
    for _ in range(10):
        drawn = mixture.sample(5)
        assert "extra" not in drawn.data and len(drawn.keys) == drawn.data.reward.shape[-1] == 5
        for i, (source, key) in enumerate(zip(drawn.source, drawn.keys, strict=True)):
            own = rb.unpad(replays[source].get(key // 2))
            rows = [{name: row[name] for name in mixture.schema} for row in (own if timed else [own])]
            rows += [rb.unpad(rb.allocate(mixture.schema))] * (len(drawn.data.mask) - len(rows) if timed else 0)
            model.assert_rows(drawn.data[:, i] if timed else drawn.data[i : i + 1], mixture.schema, rows)
        if isinstance(view, rb.Episodes):
            assert drawn.data.mask[-1].any()


def test_a_table_mixes_with_transitions():
    table = of({"observation": ID, "next_observation": ID}, {"observation": 1, "next_observation": 2})
    data = halves(table, episodes(rb.Transitions(), 100, [1])).sample(2).data
    assert rb.unpad(data) == [{"observation": 1, "next_observation": 2}, {"observation": 100, "next_observation": 101}]


def priorities_of(table):
    drawn = table.sample(500)
    return dict(zip(drawn.data.x.tolist(), (drawn.probabilities / drawn.probabilities.min()).round(4), strict=True))


def prioritized():
    tables = [numbers([10 * i, 10 * i + 1], 2, selector=rb.Prioritized(alpha=1, beta=1, eps=0)) for i in range(2)]
    mixture = halves(*tables, numbers([20, 21]))
    drawn = mixture.sample(300)
    return tables, mixture, dict(zip(drawn.data.x.tolist(), drawn.keys.tolist(), strict=True))


def test_priorities_reach_their_rows_by_the_keys_alone():
    tables, mixture, key = prioritized()
    assert len(set(key.values())) == 6
    mixture.sample(5)
    keys, values = torch.tensor([key[x] for x in (11, 0, 21, 11)]), torch.tensor([[9.0], [2], [5], [4]])
    assert mixture.update_priorities(keys, values.requires_grad_()) == 4
    assert [priorities_of(table) for table in tables] == [{0: 2, 1: 1}, {10: 1, 11: 4}]
    drawn = mixture.sample(300)
    expected = {0: (2 / 9, 1 / 2), 1: (1 / 9, 1), 10: (1 / 15, 1), 11: (4 / 15, 1 / 4), 20: (1 / 6, 1), 21: (1 / 6, 1)}
    np.testing.assert_allclose(np.c_[drawn.probabilities, drawn.weights], [expected[x] for x in drawn.data.x], 1e-6)
    tables[0].add({"x": 2}, 1)
    assert mixture.update_priorities([key[0], key[1], -1], 3) == 1 and mixture.update_priorities([], []) == 0
    assert priorities_of(tables[0]) == {1: 3, 2: 1}


@pytest.mark.parametrize("bad", [[5, np.nan, 1], [5, 1, -1], [5, 1e300, 1], [5, 1]])
def test_a_refused_update_reaches_no_buffer(bad):
    tables, mixture, key = prioritized()
    with pytest.raises(rb.SchemaError, match=r"priorities: .*(row [12]|shape)"):
        mixture.update_priorities([key[0], key[10], key[20]], bad)
    assert priorities_of(tables[0]) == {0: 1, 1: 1}


def test_epochs_run_on_so_that_the_shares_hold():
    mixture = halves(numbers(range(5), selector=rb.Epochs()), numbers([9]))
    seen = np.concatenate([next(mixture.batches(6)).data.x[:3] for _ in range(5)])
    assert np.sort(seen.reshape(3, 5)).tolist() == [list(range(5))] * 3


def test_an_empty_buffer_is_named_and_the_others_lose_nothing():
    queue, epochs, empty = (
        numbers([1, 2], selector=rb.Fifo()),
        numbers(range(10, 14), selector=rb.Epochs()),
        numbers([]),
    )
    limited = numbers([20, 20], samples_per_insert=1)
    mixture = halves(queue, epochs, limited, empty)
    with pytest.raises(rb.NotEnoughData, match=r"Buffer 3 of the mixture.*has 0"):
        mixture.sample(8)
    with pytest.raises(rb.WaitTimeout, match="Buffer 3 of the mixture"):
        mixture.sample(8, timeout=0.01)
    later = threading.Timer(0.05, empty.add, [{"x": 30}])
    later.start()
    x = mixture.sample(8, timeout=60).data.x.tolist()
    assert x[:2] + x[4:] == [1, 2, 20, 20, 30, 30] and sorted(x[2:4] + epochs.sample(4).data.x.tolist()) == [
        10,
        11,
        12,
        13,
    ]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches(prefetch):
    limited = numbers([1] * 20, samples_per_insert=1)
    mixture = halves(limited, numbers([2]))
    batches = list(mixture.batches(4, prefetch=prefetch, count=3))
    assert [batch.data.x.tolist() for batch in batches] == [[1, 1, 2, 2]] * 3
    assert isinstance(batches[0].weights, torch.Tensor) and batches[0].source.tolist() == [0, 0, 1, 1]
    assert mixture.update_priorities(batches[0].keys, batches[0].weights) == 4
    endless = mixture.batches(4, prefetch=prefetch)
    next(endless)
    time.sleep(0.05)  # for the thread to draw ahead
    endless.close()
    assert len(limited.sample(12, timeout=0).keys) == 12  # what nobody saw was put back


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, "half", None, [1]])
def test_a_bad_weight(weight):
    with pytest.raises(rb.ConfigError, match="weight of buffer 1"):
        Mixture([(numbers([1]), 1), (numbers([1]), weight)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: Mixture([]), "takes pairs"),
        (lambda a: Mixture(a), "takes pairs"),
        (lambda a: Mixture([a, a]), "takes pairs"),
        (lambda a: Mixture([(0.5, a)]), "Buffer 0 must be a Table or a Replay"),
        (lambda a: Mixture([(a, 0)]), "Every weight is 0"),
        (lambda a: Mixture([(a, 1)], seed=-1), "seed must be"),
        (lambda a: halves(a).sample(0), "n must be"),
        (lambda a: halves(a, ignore="y"), "ignore has 'y'"),
        (lambda a: setattr(halves(a), "weights", [1, 1]), "one for each of 1 buffers"),
        (lambda a: halves(*(numbers([1], selector=rb.Fifo()) for _ in range(2))), "one Fifo"),
        (lambda a: halves(a, episodes(rb.Episodes(), 0, [])), r"a table's rows, but buffer 1 draws Episodes\(\)"),
        (lambda a: halves(*(episodes(rb.Windows(n), 0, []) for n in (2, 3))), "do not line up"),
        (lambda a: halves(*(episodes(rb.Windows(3 - n, burn_in=n), 0, []) for n in (0, 1))), "do not line up"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(rb.ConfigError, match=message):
        call(numbers([1]))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (rb.Array((2,)), rb.Array((3,))),
        (rb.Array(()), rb.Array((1,))),
        (rb.Array((2,)), rb.Ragged((2,))),
        (rb.Ragged((2, 3)), rb.Ragged((2, 4))),
        (rb.Ragged((2, 2)), rb.Ragged((2, 2), axes=1)),
        (rb.Ragged((2,)), rb.Ragged((2,), pad=np.nan)),
        (rb.Text(2), rb.Ragged((2,), "uint8")),
        ((ID,), (ID, ID)),
        ((ID,), {"item0": ID}),
        (rb.Maybe(ID), ID),
        (rb.OneOf(ID), rb.OneOf(ID, ID)),
        (rb.Sequence({"p": ID}, 2), rb.Sequence({"q": ID}, 2)),
    ],
    ids=repr,
)
def test_fields_that_cannot_be_reconciled_are_named_and_can_be_ignored(a, b):
    tables = [rb.Table({"x": ID, "info": {"y": field}}, 2) for field in (a, b)]
    with pytest.raises(rb.SchemaError, match=r"^info.y: .*ignore=\['info.y'\]"):
        halves(*tables)
    assert halves(*tables, ignore="info.y").schema == {"x": ID, "info": {}}


def test_nothing_in_common():
    with pytest.raises(rb.SchemaError, match="no field in common"):
        halves(rb.Table({"x": ID}, 2), rb.Table({"y": ID}, 2))
    with pytest.raises(rb.SchemaError, match="observation: has no member"):
        halves(*(rb.Replay({"observation": {name: ID}, "action": ID}, 9) for name in "xy"))
