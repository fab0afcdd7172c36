"""`Jagged`, and fields with no maximum, against lists of plain values."""

import pickle

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.schema import as_field, heap
from rlbuffers.schema.field import Site, plain_rows
from tests.random_schemas import assert_same, random_schema, random_value, without_maxima


def example(seed, count=6):
    rng = np.random.default_rng(seed)
    bounded = random_schema(rng)
    return bounded, without_maxima(bounded, rng), [random_value(bounded, rng) for _ in range(count)], rng


def plain(batch):
    rows = rb.unpad(batch)
    return list(rows) if isinstance(rows, np.ndarray) else rows


@pytest.mark.parametrize("seed", range(150))
def test_rows_come_back_however_they_are_picked_or_converted(seed):
    _, schema, rows, rng = example(seed)
    batch, order = rb.collate(schema, rows), rng.integers(6, size=9)
    assert rb.schema_from_json(rb.schema_to_json(schema)) == schema
    for form in (batch, rb.to_torch(batch), pickle.loads(pickle.dumps(batch))):
        assert_same(plain(form), rows)
        assert_same(plain(form[order]), [rows[i] for i in order])
        assert_same(plain(form[1:5][np.arange(4) != 2]), [rows[1], rows[2], rows[4]])
        assert_same(plain(form[:0]), [])
        assert_same(rb.unpad(form[-2]), rows[-2])


@pytest.mark.parametrize("seed", range(150))
def test_a_batch_in_either_form_fits_a_field_of_either_form(seed):
    bounded, schema, rows, _ = example(seed)
    for source in (bounded, schema):
        for target in (bounded, schema):
            for batch in (rb.collate(source, rows), rb.to_torch(rb.collate(source, rows))):
                assert_same(plain_rows(as_field(target), 6, batch, Site()), rows)


def test_a_jagged_has_offsets_rows_and_a_padded_form():
    rows = rb.collate(rb.Ragged((None, 2), "int64", pad=-1), [[[1, 2]], [], [[3, 4], [5, 6]], [[7, 8]]]).reshape(2, 2)
    values, length = rows
    assert (values.tolist(), length.tolist()) == ([[1, 2], [3, 4], [5, 6], [7, 8]], [[1, 0], [2, 1]])
    for form in (rows, rb.to_torch(rows)):
        assert (form.offsets.tolist(), form.row.tolist()) == ([0, 1, 1, 3, 4], [0, 2, 2, 3])
        assert form[:, 0].values.tolist() == [[1, 2], [3, 4], [5, 6]]
        assert form.padded(3).values[1, 0].tolist() == [[3, 4], [5, 6], [-1, -1]]
        assert form.padded().widths == (2,)
        assert form.padded().jagged().values.tolist() == values.tolist()
    with pytest.raises(rb.SchemaError, match="longest row has 2"):
        rows.padded(1)


def test_padding_and_indexing_are_differentiable():
    values = torch.arange(4.0, requires_grad=True)
    rows = rb.Jagged(values, [1, 0, 3])
    (rows[[2, 2, 0]].padded().jagged().values * torch.arange(7)).sum().backward()
    assert values.grad.tolist() == [6, 3, 5, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rb.Jagged(np.zeros(3), [1, 1]), "3 entries, but the lengths add up to 2"),
        (lambda: rb.Jagged(np.zeros(3), [4, -1]), "at least 0"),
        (lambda: rb.Jagged(np.zeros(3), [1.5, 1.5]), "whole numbers"),
        (lambda: rb.Jagged(3, [1]), "rb.collate"),
        (lambda: rb.Ragged((4, None)), "Only the first axis"),
        (lambda: rb.Ragged((None, 4), axes=(0, 1)), "Only the first axis"),
        (lambda: rb.allocate({"x": rb.Text()}, 2), "x: has no maximum.*rb.collate"),
        (lambda: rb.collate(rb.Ragged((None, 2)), [np.zeros((3, 4))]), r"\(3, 4\), but the field's is \(any, 2\)"),
        (lambda: rb.collate(rb.Ragged(None, "int8"), [[1], [300]]), "300"),
        (lambda: rb.collate(rb.Ragged(None), [3.0]), "shape"),
        (lambda: rb.collate(rb.Text(), "text"), "one value for each row"),
        (lambda: rb.collate(rb.Graph(rb.Array()), [{"nodes": [0, 0], "links": [[0, 2]]}]), "the graph has 2 nodes"),
        (lambda: rb.collate(rb.Sequence({"a": rb.Array(), "b": rb.Array()}), [{"a": [1], "b": [1, 2]}]), "one row for"),
        (lambda: rb.collate({"x": rb.Text()}, [{"x": "a"}]).__setitem__(0, {"x": "b"}), "no maximum"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(rb.SchemaError, match=message):
        make()


def test_rows_beyond_the_memory_are_refused_with_their_field_and_size(monkeypatch):
    monkeypatch.setattr(heap, "available_memory", lambda: 40 << 20)
    with pytest.raises(rb.MemoryLimitError, match=r"scan needs 64.0 MiB"):
        rb.collate({"scan": rb.Ragged(None)}, [{"scan": np.broadcast_to(np.float32(0), 16 << 20)}])


def test_a_row_too_long_to_count_or_to_pad_is_refused():
    with pytest.raises(rb.MemoryLimitError, match=r"scan got a row of 100,000,000,000 entries"):
        rb.collate({"scan": rb.Ragged(None, "uint8")}, [{"scan": np.broadcast_to(np.uint8(0), 10**11)}])
    rows = rb.Jagged(np.zeros((10**6, 4)), [10**6] + [0] * 10**6)
    for form in (rows, rb.to_torch(rows)):
        with pytest.raises(rb.MemoryLimitError, match="padded to 1,000,000 entries"):
            form.padded()


def test_spaces_need_no_maxima():
    from gymnasium import spaces

    space = spaces.Dict(a=spaces.Sequence(spaces.Discrete(3)), g=spaces.Graph(spaces.Box(0, 1, (2,)), None), seed=0)
    schema = rb.schema_from_space(space)
    assert schema == {"a": rb.Sequence(rb.Array((), "int64")), "g": rb.Graph(rb.Array(2))}
    samples = [space.sample() for _ in range(4)]
    assert rb.collate(schema, samples).a.length.tolist() == [len(sample["a"]) for sample in samples]
