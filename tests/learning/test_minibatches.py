import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.core.tree import leaves
from tests.buffers.helpers import random_case
from tests.random_schemas import assert_same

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
    ],
)
def test_bad_arguments_raise_at_the_call(tree, options, message):
    with pytest.raises(rb.RLBuffersError, match=message):
        rb.minibatches(tree, **{"size": 2, **options})
