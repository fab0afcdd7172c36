import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.buffers.trim import trim_padding
from rlbuffers.core.tree import leaves
from rlbuffers.schema.heap import Spans
from tests.buffers.helpers import contents, random_case
from tests.random_schemas import assert_same, random_schema, random_value, without_maxima
from tests.sampling.test_jagged import drawing, schemas

IDS = np.arange(6).reshape(3, 2)


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_each_row_comes_once_an_epoch_with_its_own_values(seed, trim):
    _, buffer, rows, _ = random_case(seed)
    batches = list(rb.minibatches({"samples": buffer, "id": [torch.tensor(IDS)]}, 4, 2, seed=seed, trim=trim))
    ids = [batch["id"][0].tolist() for batch in batches]
    assert list(map(len, ids)) == [4, 2, 4, 2]
    assert sorted(ids[0] + ids[1]) == sorted(ids[2] + ids[3]) == list(range(6))
    for batch, drawn in zip(batches, ids, strict=True):
        assert all(isinstance(leaf, torch.Tensor) for leaf in leaves(batch))
        assert_same(rb.unpad(batch["samples"]), [rows[i // 2][i % 2] for i in drawn])
    columns = list(rb.minibatches((buffer, IDS), 1, sequences=True, trim=trim))
    assert sorted(drawn[0, 0] for _, drawn in columns) == [0, 1]
    for samples, drawn in columns:
        assert_same(rb.unpad(samples), [[row[drawn[0, 0]]] for row in rows])


def test_a_seed_fixes_the_order_and_epochs_differ():
    def order(seed):
        return [batch.tolist() for batch in rb.minibatches(np.arange(40).reshape(4, 10).T, 99, 2, seed=seed)]

    assert order(1) == order(1) != order(2) and order(1)[0] != order(1)[1]


def test_trimming_gives_equal_maxima_one_width():
    buffer = rb.allocate({"nodes": rb.Ragged((9, 2)), "action": rb.Ragged(9), "other": rb.Ragged(5)}, (1, 2))
    buffer[0, 0] = {"nodes": np.ones((3, 2)), "action": [1], "other": [1, 2]}
    (batch,) = rb.minibatches(buffer, 2, trim=True)
    assert [member.values.shape for member in batch] == [(2, 3, 2), (2, 3), (2, 2)]


def test_batches_are_copies_that_keep_gradients_and_go_to_the_device():
    source, weights = IDS.copy(), torch.ones(3, 2, requires_grad=True)
    for ids, weight in rb.minibatches((source, weights), 4):
        (ids * weight).sum().backward()
        ids.zero_()
    assert weights.grad.tolist() == source.tolist() == IDS.tolist()
    assert next(rb.minibatches(IDS, 2, device="meta")).is_meta


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"a": IDS, "b": IDS.T}, {}, r"b: begins with the shape \(2, 3\), but a"),
        ({"a": np.zeros(6)}, {}, "a: got an array"),
        ({}, {}, "holds no arrays"),
        (IDS, {"size": 0}, "size must be"),
        (IDS, {"seed": -1}, "seed must be"),
        (IDS, {"cost": IDS}, "come together"),
        (IDS, {"budget": 5}, "come together"),
        (IDS, {"bucket": True}, "needs cost"),
        (IDS, {"cost": IDS.T, "budget": 5}, r"cost: .* the shape \(3, 2\)"),
        (IDS, {"cost": IDS - 1, "budget": 5}, "cost: got -1"),
        (IDS, {"cost": IDS * np.nan, "budget": 5}, "cost: got nan"),
        (IDS, {"cost": rb.Jagged(np.zeros(15), IDS), "budget": 5}, r"its \.length"),
        (IDS, {"cost": IDS, "budget": np.nan}, "budget must be"),
        (IDS, {"mask": IDS[0]}, "mask: got"),
        (IDS, {"sequence_length": 2}, "must divide T, which is 3"),
        (IDS, {"sequence_length": 0}, "sequence_length must be"),
        (rb.Jagged(np.zeros(3), [1, 2]), {}, r"\[T, B, ...\]"),
    ],
)
def test_bad_arguments_raise_at_the_call(tree, options, message):
    with pytest.raises(rb.RLBuffersError, match=message):
        rb.minibatches(tree, **{"size": 2, **options})


@pytest.mark.parametrize("seed", range(40))
def test_rows_with_no_maximum(seed):
    rng = np.random.default_rng(seed)
    bounded = {"field": random_schema(rng)}
    rows = [random_value(bounded, rng) for _ in range(8)]
    ids = np.arange(8).reshape(4, 2)
    tree = rb.collate(without_maxima(bounded, rng), rows)[ids]
    for source, trim, length in itertools.product((tree, rb.to_torch(tree)), (False, True), (None, 2)):
        for batch, drawn in rb.minibatches((source, ids), 3, seed=seed, trim=trim, sequence_length=length):
            assert all(isinstance(array, torch.Tensor) for _, array in batch._arrays())
            expected = [[rows[i] for i in step] for step in drawn] if length else [rows[i] for i in drawn]
            assert_same(rb.unpad(batch), expected)


def test_a_rollouts_jagged_is_gathered_once_and_only_where_picked(monkeypatch):
    bounded, schema = schemas(0)
    gather, gathered = Spans.gather, []
    with drawing("serial", bounded, schema) as sampler:
        text = sampler.collect().samples.env_info.text
        expected = rb.unpad(text.copy().reshape(-1))
        monkeypatch.setattr(Spans, "gather", lambda spans: gathered.append(spans.length.size) or gather(spans))
        batches = rb.minibatches((text, np.arange(12).reshape(4, 3)), 5)
        batch, ids = next(batches)
        assert gathered == [5] and rb.unpad(batch) == [expected[i] for i in ids]
        sampler.collect()
        with pytest.raises(rb.RLBuffersError, match="gone"):
            next(batches)


def test_a_jagged_keeps_its_gradients():
    values = torch.ones(15, requires_grad=True)
    for rows, ids in rb.minibatches((rb.Jagged(values, IDS), IDS), 4):
        (rb.masked_sum(rows) * ids).sum().backward()
    assert values.grad.tolist() == [i for i in range(6) for _ in range(i)]


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_trimming_while_gathering_is_trimming_afterwards(seed, sequences):
    buffer = random_case(seed)[1]
    trimmed, whole = (rb.minibatches(buffer, 2, seed=0, trim=trim, sequences=sequences) for trim in (True, False))
    for got, batch in zip(trimmed, whole, strict=True):
        assert contents(got) == contents(trim_padding(batch))
        assert all(leaf.is_contiguous() for leaf in leaves(got))


def test_trimming_never_copies_the_padding():
    nodes = rb.Padded(np.zeros((4, 4, 50_000, 4), "float32"), np.full((4, 4), 3))
    list(rb.minibatches(IDS, 2))  # whatever is imported on first use
    tracemalloc.start()
    (batch,) = rb.minibatches(nodes, 16, trim=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.widths == (3,) and peak < nodes.values.nbytes / 50


def test_trimming_leaves_a_jagged_alone():
    rows = rb.Jagged(rb.Padded(np.zeros((6, 9)), np.ones(6, int)), np.ones((3, 2), int))
    assert next(rb.minibatches(rows, 2, trim=True)).values.widths == trim_padding(rows).values.widths == (9,)


@pytest.mark.parametrize("bucket", [False, True])
@pytest.mark.parametrize("length", [None, 1, 3, 12])
@pytest.mark.parametrize("seed", range(5))
def test_budgets_buckets_and_masks(seed, length, bucket):
    rng, ids, size = np.random.default_rng(seed), np.arange(12 * 7).reshape(12, 7), 4
    cost, mask, budget = rng.lognormal(2, 1.5, ids.shape).astype(int), rng.random(ids.shape) < 0.4, 40 * (length or 1)
    pieces = [tuple(ids[t : t + (length or 1), b]) for t in range(0, 12, length or 1) for b in range(7)]
    costs = {piece: cost.take(piece).sum() for piece in pieces if mask.take(piece).any()}
    options = {"cost": torch.tensor(cost), "budget": budget, "mask": mask, "bucket": bucket, "sequence_length": length}
    batches = [
        list(map(tuple, batch.reshape(length or 1, -1).T.tolist()))
        for batch in rb.minibatches(ids, size, 2, seed=seed, **options)
    ]
    first_epoch = batches[: list(itertools.accumulate(map(len, batches))).index(len(costs)) + 1]
    for epoch in (first_epoch, batches[len(first_epoch) :]):
        assert sorted(piece for batch in epoch for piece in batch) == sorted(costs)
        spent = [[costs[piece] for piece in batch] for batch in epoch]
        assert all(len(batch) == 1 or (1 < len(batch) <= size and sum(batch) <= budget) for batch in spent)
        if bucket:
            assert [each for batch in sorted(spent, key=lambda b: (b[0], b[-1])) for each in batch] == sorted(
                costs.values()
            )
        else:  # no batch ends early
            assert all(len(a) == size or sum(a) + b[0] > budget for a, b in itertools.pairwise(spent))


def test_buckets_come_in_a_random_order():
    ids = np.arange(100).reshape(10, 10)
    lowest = [int(batch.min()) for batch in rb.minibatches(ids, 10, seed=0, cost=ids, budget=math.inf, bucket=True)]
    assert lowest != sorted(lowest) == list(range(0, 100, 10))


@pytest.mark.parametrize("options", [{}, {"cost": IDS, "budget": 3, "bucket": True}, {"sequences": True}])
def test_a_mask_of_nothing_gives_no_batches(options):
    assert list(rb.minibatches(IDS, 2, mask=IDS < 0, **options)) == []


def test_the_order_for_a_seed_is_its_generators_permutation():
    assert torch.cat(list(rb.minibatches(IDS, 4, seed=3))).tolist() == np.random.default_rng(3).permutation(6).tolist()
    (columns,) = rb.minibatches(IDS, 4, seed=3, sequences=True)
    assert columns.tolist() == IDS[:, np.random.default_rng(3).permutation(2)].tolist()
