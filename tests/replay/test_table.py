"""`Table`: its contract for batches, priorities, memory reuse and bad input."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch

import rlbuffers as rb
from tests.random_schemas import assert_same, random_schema, random_value

SCHEMA = {"x": rb.Array((), "int64"), "v": rb.Array((2,))}
RAGGED = {"r": rb.Ragged((8,), "int16", pad=-1)}


def rows(start, stop):
    x = np.arange(start, stop)
    return {"x": x, "v": np.stack([x, -x], axis=1).astype(np.float32)}


def filled(count, capacity=None, **options):
    table = rb.Table(SCHEMA, capacity or count, **{"seed": 0, **options})
    table.extend(rows(0, count))
    return table


def chances(table):
    drawn = table.sample(2000)
    return dict(zip(drawn.keys.tolist(), drawn.probabilities.tolist(), strict=True))


BATCHES = {
    "columns": lambda batch: batch,
    "list": lambda batch: [{"x": x, "v": v} for x, v in zip(*batch.values(), strict=True)],
    "lists": lambda batch: {name: column.tolist() for name, column in batch.items()},
    "tensors": lambda batch: {"x": torch.tensor(batch["x"]), "v": torch.tensor(batch["v"], requires_grad=True)},
    "reordered": lambda batch: dict(reversed(batch.items())),
    "strided": lambda batch: {name: np.asfortranarray(column[::-1])[::-1] for name, column in batch.items()},
    "wider": lambda batch: {"x": batch["x"].astype(np.uint8), "v": batch["v"].astype(np.float64)},
    "big-endian": lambda batch: {name: a.astype(a.dtype.newbyteorder(">")) for name, a in batch.items()},
    "little-endian": lambda batch: {name: a.astype(a.dtype.newbyteorder("<")) for name, a in batch.items()},
    "buffer": lambda batch: rb.namedarraytuple("Rows", "v x")(batch["v"], batch["x"]),
}


@pytest.mark.parametrize("form", BATCHES)
def test_every_form_of_a_batch_is_stored_alike(form):
    table = rb.Table(SCHEMA, 5)
    assert table.extend(BATCHES[form](rows(3, 6))).tolist() == [0, 1, 2]
    assert_same(table.get([0, 1, 2])._asdict(), rows(3, 6))


@pytest.mark.parametrize("seed", range(40))
def test_any_schema_round_trips_packed_or_not_and_through_a_file(seed, tmp_path):
    rng = np.random.default_rng(seed)
    schema = {"value": random_schema(rng)}
    values = [random_value(schema, rng) for _ in range(13)]
    table = rb.Table(schema, 5, packed_bytes=1 << 20 if seed % 2 else None)
    table.extend(values[:9])
    table.extend(table.get(table.keys()[:2]))
    for value in values[11:]:
        table.add(value)
    table.save(tmp_path)
    expected, padded = [values[8], *values[4:6], *values[11:]], rb.allocate(schema, 5)
    padded[:] = expected
    for each in (table, rb.load(tmp_path), rb.load(tmp_path, packed_bytes=None if seed % 2 else 1 << 20)):
        data = each.get(each.keys())
        assert_same(rb.unpad(data), expected)
        assert_same(dict(data._arrays()), dict(padded._arrays()))  # the padding too


@pytest.mark.parametrize(
    "priorities",
    [
        [1, 3],
        np.array([1, 3], np.float16),
        np.array([[1.0], [3.0]]),
        np.array([1.0, 0, 3.0])[::2],
        torch.tensor([[1.0], [3.0]], requires_grad=True),
        torch.tensor([1.0, 3.0], dtype=torch.bfloat16),
        [torch.tensor(1.0), torch.tensor(3.0)],
    ],
)
def test_every_form_of_priorities(priorities):
    added, updated = (rb.Table(SCHEMA, 2, selector=rb.Prioritized(1, 1, 0), seed=0) for _ in range(2))
    added.extend(rows(0, 2), priorities)
    assert updated.update_priorities(torch.tensor(updated.extend(rows(0, 2), 7)), priorities) == 2
    assert chances(added) == chances(updated) == {0: 0.25, 1: 0.75}


def test_the_last_of_a_repeated_key_wins_and_new_rows_get_the_highest_seen():
    table = rb.Table(SCHEMA, 3, selector=rb.Prioritized(1, 1, 0), seed=0)
    table.extend(rows(0, 2), [0.125, 0.125])
    assert table.update_priorities([0, 1, 0], [0.25, 0.375, 0.25]) == 3
    table.add({"x": 2, "v": [0, 0]})
    assert chances(table) == {0: 0.25, 1: 0.375, 2: 0.375}
    table.update_priorities([2] * 600 + [1], [9.0] * 599 + [0.5, 0.25])
    assert chances(table) == {0: 0.25, 1: 0.25, 2: 0.5}


def test_weights_are_scaled_by_the_tables_largest_and_beta_can_change():
    selector = rb.Prioritized(alpha=0.5, beta=1, eps=0)
    table = rb.Table(SCHEMA, 3, selector=selector, seed=0)
    table.extend(rows(0, 3), [1e-12, 1e12, 0])
    assert table.sample(4).weights == pytest.approx(1e-12, rel=1e-6, abs=0)
    selector.beta = 0.5
    assert table.sample(4).weights == pytest.approx(1e-6, rel=1e-6, abs=0)
    with pytest.raises(rb.ConfigError, match="beta"):
        table.selector.beta = float("nan")
    table.update_priorities(table.keys(), 0)
    with pytest.raises(rb.NotEnoughData, match="mass of 0"):
        table.sample(1)


def test_a_late_update_does_not_reach_the_row_that_took_its_place():
    table = filled(1, 4, selector=rb.Prioritized())
    drawn = table.sample(1)
    table.extend(rows(1, 5))
    assert table.update_priorities(drawn.keys, 1000) == 0
    assert list(chances(table).values()) == pytest.approx([0.25] * 4)
    with pytest.raises(rb.MissingKey, match="key 0"):
        table.get(drawn.keys)


def test_a_million_wild_updates_leave_no_drift():
    table, rng = filled(70, 300, selector=rb.Prioritized(1, 1, 0)), np.random.default_rng(0)
    for _ in range(500):
        table.update_priorities(rng.integers(70, size=2000), 10 ** rng.uniform(-8, 8, 2000))
        drawn = table.sample(64)
        assert (drawn.data.x == drawn.keys).all() and drawn.keys.max() < 70
        assert ((drawn.weights > 0) & (drawn.weights <= 1)).all()
    table.update_priorities(table.keys(), 2.0**-30)
    assert set(chances(table).values()) == {1 / 70}


@pytest.mark.parametrize("selector", [rb.Prioritized(), rb.Prioritized(alpha=0), rb.Uniform()], ids=repr)
@pytest.mark.parametrize("bad", [[1, np.nan], [1, np.inf], [1, -1e-9], [1, 2, 3], [[1, 2]], "12", [1, None], [1j, 1]])
def test_bad_priorities_change_nothing(selector, bad):
    table = filled(2, selector=selector)
    before = table._memory.block.copy()
    for change in (lambda: table.update_priorities([0, 1], bad), lambda: table.extend(rows(5, 7), bad)):
        with pytest.raises(rb.SchemaError, match="priorities"):
            change()
    assert (table._memory.block == before).all()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": np.arange(2)}, "v: is missing"),
        ({**rows(0, 2), "y": np.arange(2)}, "y: is not in the schema"),
        ({**rows(0, 2), "v": np.zeros((3, 2), np.float32)}, "v: .* as a batch of 2"),
        ({**rows(0, 2), "x": np.array([1, 0.5])}, r"x: got 0.5.*row 1"),
        ({**rows(0, 2), "v": np.full((2, 2), 1e300)}, "v: got 1e"),
        ([{"x": 1, "v": [1, 2]}, {"x": 1, "v": [1]}], r"v: got the shape \(1,\).*row 1"),
        ({"x": 1, "v": np.zeros(2)}, "leading axis"),
    ],
)
def test_a_batch_that_does_not_fit_changes_nothing(bad, message):
    table = filled(2)
    with pytest.raises(rb.SchemaError, match=message):
        table.extend(bad)
    assert_same(table.get(table.keys())._asdict(), rows(0, 2))


@pytest.mark.parametrize(
    "options",
    [{"capacity": 0}, {"capacity": 1.5}, {"selector": rb.Uniform}, {"min_size": 11}, {"seed": -1}, {"timeout": -1},
     {"samples_per_insert": 0}, {"max_lead": 5}, {"packed_bytes": 0}, {"path": 3}],
    ids=str,
)  # fmt: skip
def test_bad_options_are_named(options):
    with pytest.raises(rb.ConfigError, match=next(iter(options))):
        rb.Table(SCHEMA, **{"capacity": 10, **options})


@pytest.mark.parametrize("capacity", [10**12, 10**30])
def test_a_table_beyond_memory_is_refused_with_advice(capacity):
    with pytest.raises(rb.MemoryLimitError, match="path="):
        rb.Table(SCHEMA, capacity, selector=rb.Prioritized())


def test_too_few_rows_and_too_many_asked_for():
    with pytest.raises(rb.NotEnoughData, match="has 0"):
        rb.Table(SCHEMA, 5).sample(1)
    table = filled(3, 5, selector=rb.Uniform(replace=False))
    assert sorted(table.sample(3).keys) == [0, 1, 2]
    with pytest.raises(rb.NotEnoughData, match=r"needs 4 rows.*has 3"):
        table.sample(4)
    with pytest.raises(rb.NotEnoughData, match="needs 6 rows"):
        table.sample(6, timeout=1000)  # more than it can ever have
    with pytest.raises(rb.MemoryLimitError):
        filled(3).sample(10**12)


def test_a_draw_is_the_callers_own_unless_it_is_given_back():
    table = filled(50)
    first, second = table.sample(8), table.sample(8)
    kept = first.data.x.copy()
    assert table.sample(8, out=second) is second and (second.data.x == second.keys).all()
    assert (first.data.x == kept).all() and (second.data.x != kept).any()
    buffer = rb.allocate(SCHEMA, 8)
    drawn = table.sample(8, out=buffer)
    assert drawn.data is buffer and (buffer.x == drawn.keys).all()
    others = [
        rb.allocate({**SCHEMA, "x": rb.Array((), "float64")}, 8),
        rb.allocate(SCHEMA, 16)[::2],
        rb.to_torch(buffer),
    ]
    for wrong in (table.sample(7), *others, 3):
        with pytest.raises(rb.ConfigError, match="out"):
            table.sample(8, out=wrong)


def test_out_is_refused_where_a_draw_would_come_out_wrong():
    table = rb.Table({"a": rb.Array(), "b": rb.Array()}, 300, seed=0)
    table.extend({"a": np.zeros(300), "b": np.ones(300)})
    drawn = table.sample(4)
    with pytest.raises(rb.ConfigError, match="keys, weights and probabilities"):
        table.sample(4, out=drawn._replace(keys=drawn.keys.astype(np.int8)))
    with pytest.raises(rb.ConfigError, match=r"out\.a and out\.b share memory"):
        table.sample(4, out=drawn.data._replace(b=drawn.data.a))
    out = drawn.data._asdict()
    for _ in range(2):
        out["b"] = np.zeros(4, np.float32)
        assert table.sample(4, out=out).data["b"].all()


class Given(rb.Selector):
    def __init__(self, chosen):
        self.chosen = chosen

    def select(self, pool, n):
        return self.chosen


@pytest.mark.parametrize("keys", [[5, 3], np.arange(6, dtype=np.int32)[:2:-2]])
def test_a_selector_of_ones_own_may_return_any_integers(keys):
    assert filled(6, 4, selector=Given(keys)).sample(2).data.x.tolist() == [5, 3]
    drawn = filled(6, 4, selector=Given((keys, [1, 0.5], [0.1, 0.2]))).sample(2)
    assert [array.dtype.name for array in drawn[1:]] == ["int64", "float32", "float64"]


@pytest.mark.parametrize(
    ("chosen", "error"),
    [
        (np.array([3, 1]), rb.MissingKey),
        (np.array([3, 6]), rb.MissingKey),
        (np.array([3]), rb.ConfigError),
        (np.array([3.5, 4]), rb.ConfigError),
        ((np.array([3, 4]), np.ones(1), np.ones(2)), rb.ConfigError),
        (None, rb.ConfigError),
    ],
)
def test_a_selector_of_ones_own_cannot_draw_what_is_not_there(chosen, error):
    with pytest.raises(error, match=r"Given\.select returned"):
        filled(6, 4, selector=Given(chosen)).sample(2)


@pytest.mark.parametrize("make", [lambda: rb.Uniform("false"), lambda: rb.Windows(2, pad="no")])
def test_text_is_not_taken_for_true(make):
    with pytest.raises(rb.ConfigError, match="True or False"):
        make()


def test_a_file_too_large_to_map_is_never_made(tmp_path):
    with pytest.raises(rb.MemoryLimitError, match="Lower capacity"):
        rb.Table(SCHEMA, 2**62, path=tmp_path / "table")
    assert not any(tmp_path.iterdir())


def test_out_follows_an_epochs_short_batch():
    table, drawn, seen = filled(10, selector=rb.Epochs()), None, []
    for _ in range(4):
        drawn = table.sample(4, out=drawn)
        seen.append(drawn.data.x.tolist())
    assert list(map(len, seen)) == [4, 4, 2, 4] and sorted(seen[0] + seen[1] + seen[2]) == list(range(10))


def test_trim_pads_to_the_longest_row_drawn():
    table = rb.Table(RAGGED, 4, selector=rb.Fifo())
    table.extend({"r": [[1], [2, 2, 2], [3] * 8]})
    assert table.sample(2, trim=True).data.r.values.tolist() == [[1, -1, -1], [2, 2, 2]]


def test_packed_rows_are_evicted_by_their_bytes():
    table = rb.Table(RAGGED, 100, packed_bytes=12, selector=rb.Prioritized(), seed=0)
    table.extend({"r": [[0, 0, 0], [1, 1], [2]]})
    assert len(table) == 3
    table.add({"r": [3, 3, 3, 3]})
    assert table.keys().tolist() == sorted(chances(table)) == [2, 3]
    with pytest.raises(rb.SchemaError, match=r"14 bytes.*packed_bytes is 12"):
        table.extend({"r": [[4], [5] * 7]})
    assert [row["r"].tolist() for row in rb.unpad(table.get([2, 3]))] == [[2], [3, 3, 3, 3]]


@pytest.mark.parametrize("prefetch", [0, 1, 5])
def test_batches_by_epochs_lose_no_row_when_the_caller_stops(prefetch):
    table = filled(10, selector=rb.Epochs())
    for stops in ([3], [1, 2], [2, 1], [1, 1, 1]):
        batches = [batch for stop in stops for batch in itertools.islice(table.batches(4, prefetch=prefetch), stop)]
        assert [len(batch.keys) for batch in batches] == [4, 4, 2]
        assert torch.cat([batch.data.x for batch in batches]).sort().values.tolist() == list(range(10))


def test_batches_take_nothing_from_a_queue_ahead_of_time():
    table = filled(10, selector=rb.Fifo())
    batches = table.batches(3, prefetch=4)
    assert next(batches).data.x.tolist() == [0, 1, 2] and len(table) == 7
    assert [next(batches).keys.tolist() for _ in range(2)] == [[3, 4, 5], [6, 7, 8]]
    with pytest.raises(rb.NotEnoughData):
        next(batches)


def test_batches_are_the_draws_as_tensors():
    fed, plain = filled(50, selector=rb.Prioritized()), filled(50, selector=rb.Prioritized())
    for batch in [*fed.batches(5, count=7, device="cpu"), rb.to_torch(fed.sample(5))]:
        assert batch.data.x.tolist() == plain.sample(5).keys.tolist() and batch.weights.dtype is torch.float32
    with pytest.raises(rb.ConfigError, match="device"):
        fed.batches(5, device="abacus")


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_stay_intact_behind_a_slow_learner_on_a_gpu():
    table = rb.Table(rb.Array((4096,), "int32"), 500, selector=rb.Prioritized(), seed=0)
    table.extend(np.arange(500, dtype=np.int32).repeat(4096).reshape(500, -1))
    sums, expected = [], []
    for batch in table.batches(64, device="cuda", prefetch=3, count=60):
        torch.cuda._sleep(20_000_000)
        sums.append(batch.data.sum(1))
        expected.append(batch.keys * 4096)
    assert (torch.stack(sums).cpu().numpy() == expected).all()
    assert table.update_priorities(batch.keys, batch.weights[:, None]) == 64


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_copy_draws_the_same_and_is_its_own(shared, clone):
    table = filled(7, 5, selector=rb.Prioritized(), shared=shared)
    other = clone(table)
    assert other.sample(9).keys.tolist() == table.sample(9).keys.tolist()
    other.extend(rows(0, 2))
    assert table.keys().tolist() == [2, 3, 4, 5, 6]


def test_crops_are_counted():
    table = rb.Table({"r": rb.Ragged((2,), overflow="crop")}, 5)
    table.extend({"r": [[1, 2, 3], [1]]})
    assert table.stats()["crops"] == {"r": 1}


def test_add_takes_its_priority_under_either_name_but_not_both():
    table = rb.Table(rb.Array(), 4, selector=rb.Prioritized(alpha=1, eps=0), seed=0)
    table.add(0.0, priority=1)
    table.add(1.0, priorities=3)
    with pytest.raises(rb.ConfigError, match="both priority and priorities"):
        table.add(2.0, 1, priorities=3)
    drawn = table.sample(50)
    assert len(table) == 2 and dict(zip(drawn.keys, drawn.probabilities, strict=True)) == {0: 0.25, 1: 0.75}
