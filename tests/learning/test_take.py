import numpy as np
import pytest
import torch

import rlbuffers as rb
from tests.learning.helpers import FORMS, assert_same_with_gradients, random_rows, rows_of


@pytest.mark.parametrize("trailing", [(), (2,)])
@pytest.mark.parametrize("index_form", FORMS)
@pytest.mark.parametrize("form", FORMS)
def test_each_row_is_indexed_on_its_own(form, index_form, trailing):
    rows, rng = random_rows([0, 3, 1, 5, 2, 0], 4), np.random.default_rng(0)
    counts = [0, 4, 2, 0, 1, 0]
    picks = [
        torch.tensor(rng.integers(max(len(row), 1), size=(count, *trailing)), dtype=torch.int16)
        for row, count in zip(rows, counts, strict=True)
    ]
    entries, indices = form(rows), index_form(picks)
    expected = torch.cat([row[pick.long()] for row, pick in zip(rows, picks, strict=True)])
    for got in (rb.take(entries, indices), rb.take(entries, rb.to_numpy(indices))):
        assert type(got) is type(indices) and got.length.tolist() == counts
        assert_same_with_gradients(torch.cat(rows_of(got)), expected, rows)
        assert isinstance(got, rb.Jagged) or not got.values[~got.mask].any()
    in_numpy = rb.take(rb.to_numpy(entries), rb.to_numpy(indices))
    assert rb.pack(in_numpy).values.tolist() == expected.tolist()


@pytest.mark.parametrize("form", FORMS)
def test_plain_indices_and_several_leading_axes(form):
    rows, picks = random_rows([3, 1, 5, 2], 4), [2, 0, 4, 1]
    expected = torch.stack([row[pick] for row, pick in zip(rows, picks, strict=True)])
    assert_same_with_gradients(rb.take(form(rows), picks), expected, rows)
    square = np.arange(4).reshape(2, 2)
    assert torch.equal(rb.take(form(rows)[square], np.array(picks)[square]), expected[square])
    assert torch.equal(rb.take(form(rows)[2], 4), rows[2][4])


@pytest.mark.parametrize("outer", [None, 3])
@pytest.mark.parametrize("inner", [None, 4])
def test_entries_may_be_nests_with_rows_of_their_own(outer, inner):
    schema = rb.Sequence({"id": rb.Array((), "int64"), "stops": rb.Ragged((inner,), "int64")}, outer)
    rows = [[{"id": 1, "stops": [5]}, {"id": 2, "stops": [6, 7]}], [], [{"id": 3, "stops": []}]]
    entries, indices = rb.collate(schema, rows), rb.Jagged([1, 1, 0, 0], [3, 0, 1])
    for got in (rb.take(entries, indices), rb.take(entries, indices.padded())):
        packed = rb.pack(got).values
        assert packed.id.tolist() == [2, 2, 1, 3]
        assert [stops.tolist() for stops in rb.unpad(packed.stops)] == [[6, 7], [6, 7], [5], []]
    again = rb.unpad(rb.unpack(rb.pack(entries), like=entries))
    assert [[item["stops"].tolist() for item in row] for row in again] == [[[5], [6, 7]], [], [[]]]


def test_no_entries_at_all():
    got = rb.take(rb.Jagged(torch.zeros(0, 3), [0, 0]), rb.Padded(torch.zeros(2, 4, dtype=int), [0, 0]))
    assert got.values.shape == (2, 4, 3) and not got.values.any()


@pytest.mark.parametrize("form", FORMS)
def test_bad_indices(form):
    entries = form(random_rows([2, 3]))
    for indices, message in [
        ([2, 0], r"got 2 at \[0\], for a row of 2 entries"),
        ([0, -1], "got -1"),
        (rb.Jagged([0, 3], [1, 1]), "got 3"),
        (rb.Padded([[2], [0]], [1, 1]), "got 2"),
        ([0.0, 1.0], "integers"),
        ([True, False], "integers"),
        ([0, 0, 0], "for each row"),
        (rb.Jagged([0], [1]), "for each row"),
    ]:
        with pytest.raises(rb.SchemaError, match=message):
            rb.take(entries, indices)
    with pytest.raises(rb.SchemaError, match="Give a Padded or a Jagged"):
        rb.take(entries.values, [0, 0])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "uint64", "float16"])
def test_dtypes_are_kept(dtype):
    entries = rb.to_torch(rb.Jagged(np.array([0, 1, 1]).astype(dtype), [2, 1]))
    got = rb.take(entries, rb.Padded([[1, 0], [0, 0]], [2, 1])).values
    assert got.dtype == entries.values.dtype and got.tolist() == [[1, 0], [1, 0]]
