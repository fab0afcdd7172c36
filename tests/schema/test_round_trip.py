"""What is written is what `unpad` returns, by every route, over random nested schemas."""

import copy
import io
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.core.tree import leaves, tree_map
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site
from tests.buffers.helpers import SHAPE, contents, random_case, random_rows, spoil_padding, written
from tests.random_schemas import assert_same

pytestmark = pytest.mark.parametrize("seed", range(40))


def test_by_row(seed):
    schema, buffer, rows, _ = random_case(seed)
    assert_same(rb.unpad(buffer), rows)
    assert_same(rb.unpad(buffer[2, 1]), rows[2][1])
    read = as_field(schema).reader(buffer[1])
    assert_same([read(0), read(1)], rows[1])


def test_by_lists_of_rows(seed):
    schema, buffer, rows, _ = random_case(seed)
    whole, by_step, by_name = (rb.allocate(schema, SHAPE) for _ in range(3))
    whole[:] = rows
    by_name["field"] = [[value["field"] for value in row] for row in rows]
    for t, row in enumerate(rows):
        by_step[t] = {"field": [value["field"] for value in row]}
    assert contents(whole) == contents(by_step) == contents(by_name) == contents(buffer)


def test_overwriting_leaves_only_pad_values(seed):
    schema, buffer, _, rng = random_case(seed)
    rows = random_rows(schema, rng)
    spoil_padding(buffer)
    write = as_field(schema).writer(buffer[0], Site())
    write(0, rows[0][0])
    write(1, rows[0][1])
    buffer[1] = rows[1]
    buffer[2, 0], buffer[2, 1] = rows[2]
    assert contents(buffer) == contents(written(schema, rows))


def test_junk_in_a_padded_batch_is_not_stored(seed):
    schema, source, _, rng = random_case(seed)
    expected = contents(source)
    spoil_padding(source)
    whole, direct = (written(schema, random_rows(schema, rng)) for _ in range(2))
    whole[:] = source
    for t in range(SHAPE[0]):
        as_field(schema).assign(direct[t], SHAPE[1], as_dicts(rb.to_torch(source[t])), Site())
    assert contents(whole) == contents(direct) == expected


def as_dicts(node):
    return {name: as_dicts(member) for name, member in node._asdict().items()} if isinstance(node, tuple) else node


def test_buffer_to_buffer_through_any_index(seed):
    schema, source, rows, _ = random_case(seed)
    mask = np.array([[True, False], [False, False], [True, True]])
    places = np.arange(6).reshape(SHAPE)
    for index in [(1, 0), -1, np.s_[::-1], np.s_[:, 1], [2, 0], ([0, 2], [1, 0]), mask, np.s_[:0], (1, ...), ...]:
        target = rb.allocate(schema, SHAPE)
        target[index] = source[index]
        expected = rb.allocate(schema, SHAPE)
        for t, b in (divmod(place, 2) for place in np.ravel(places[index])):
            expected[t, b] = rows[t][b]
        assert contents(target) == contents(expected), index


def test_one_row_fills_many(seed):
    schema, source, rows, _ = random_case(seed)
    from_buffer, from_value = rb.allocate(schema, (5, 7)), rb.allocate({**schema, "n": rb.Array()}, 2)
    from_buffer[:] = source[0, 0]
    from_value[:] = value = {**rows[0][0], "n": np.float32(1)}  # the number shows that this is no batch
    assert_same(rb.unpad(from_buffer[3:, 6]), [rows[0][0]] * 2)
    assert_same(rb.unpad(from_value), [value] * 2)


def test_torch_views_read_and_write_the_same_memory(seed):
    schema, source, rows, _ = random_case(seed)
    buffer = rb.allocate(schema, SHAPE)
    tensors = rb.to_torch(buffer)
    tensors[0, 0], tensors[0, 1] = rows[0][0], rb.to_torch(source)[0, 1]
    tensors[torch.tensor([2, 1])] = source[[2, 1]]
    assert contents(buffer) == contents(source)
    assert_same(rb.unpad(tensors), rows)


def test_a_refused_write_changes_nothing(seed):
    inner, _, rows, rng = random_case(seed)
    buffer = rb.allocate({**inner, "last": rb.Array((), "uint8")}, 2)
    buffer[:] = [{**value, "last": 1} for value in rows[0]]
    before, others = contents(buffer), random_rows(inner, rng)[0]
    with pytest.raises(rb.SchemaError, match=r"^last: got 300.*\(row 1\)"):
        buffer[:] = [{**others[0], "last": 2}, {**others[1], "last": 300}]
    with pytest.raises(rb.SchemaError, match=r"^last: got 300"):
        buffer[0] = {**others[0], "last": 300}
    assert contents(buffer) == before


def test_a_batch_with_the_wrong_number_of_rows_is_refused(seed):
    schema, source, _, _ = random_case(seed)
    for count in (1, 5):
        with pytest.raises(rb.SchemaError, match="field"):
            rb.allocate(schema, count)[:] = source[:, 0]


def test_json(seed):
    schema = random_case(seed)[0]
    assert rb.schema_from_json(rb.schema_to_json(schema)) == schema


def test_the_schema_of_examples_holds_them(seed):
    _, _, rows, _ = random_case(seed)
    examples = [{**value, "n": 1} for row in rows for value in row]
    try:
        schema = rb.schema_from_examples(examples)
    except rb.SchemaError as error:  # only where the examples cannot show the field
        assert any(why in error.problem for why in ("no one field", "empty list", "has a node")), error
        return
    buffer = rb.allocate(schema, len(examples))
    buffer[:] = examples
    assert numbers(rb.unpad(buffer)) == numbers(examples)


def numbers(value):
    return Counter(x for leaf in leaves(value) for x in np.ravel(leaf).tolist())


def saved_by_torch(buffer):
    file = io.BytesIO()
    torch.save(buffer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_copies_own_their_data_and_keep_the_schema(seed):
    schema, buffer, rows, rng = random_case(seed, shared=True)
    before, others = contents(buffer), random_rows(schema, rng)
    for other in (pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer), saved_by_torch(rb.to_torch(buffer))):
        assert_same(rb.unpad(other), rows)
        other[:] = others
        assert_same(rb.unpad(other), others)
    assert contents(buffer) == before


JUNK = [
    *(None, 7, 0.5, "text", b"bytes", object(), [], (), {}, {1, 2}, [None], [[1], [2, 3]], (9, 9), {"other": 1}),
    *(np.array(3), np.zeros((2, 0)), np.ones((2, 9)), np.array(["a", "b"]), torch.ones(2), 2**70, [1j, 2j]),
    *(rb.Padded(np.ones(3), 2), rb.Padded(np.ones((2, 3)), [1, 2]), rb.Padded(np.ones(2), [5, -1])),
    *(rb.Padded(np.ones((2, 2)), [1, 1], (0, 1)), rb.namedarraytuple("Pair", "x y")(np.int64(1), np.int64(2))),
]


def damaged(value, rng):
    """`value` with one of its parts replaced by junk."""
    if isinstance(value, dict | list | tuple) and len(value) and rng.random() < 0.8:
        key = list(value)[rng.integers(len(value))] if isinstance(value, dict) else rng.integers(len(value))
        parts = dict(value) if isinstance(value, dict) else list(value)
        parts[key] = damaged(parts[key], rng)
        return type(value)(parts)
    return JUNK[rng.integers(len(JUNK))]


def cropping(schema):
    return rb.schema_from_json(rb.schema_to_json(schema).replace('"error"', '"crop"'))


def test_damaged_values_fit_or_raise_a_schema_error(seed):
    schema, source, rows, rng = random_case(seed)
    refused = 0
    for buffer in (rb.allocate(schema, SHAPE), rb.allocate(cropping(schema), SHAPE)):
        for index, value in 12 * [
            ((0, 0), rows[1][0]),
            (0, rows[1]),
            (0, as_dicts(source[1])),
            (..., as_dicts(source)),
        ]:
            before = contents(buffer)
            try:
                buffer[index] = damaged(value, rng)
            except rb.SchemaError as error:
                assert error.fix and contents(buffer) == before
                refused += 1
        assert_same(rb.unpad(written(schema, rb.unpad(buffer))), rb.unpad(buffer))
    assert refused


def test_cropping_schemas_store_what_fits_unchanged(seed):
    schema, source, rows, _ = random_case(seed)
    by_row, by_batch = written(cropping(schema), rows), rb.allocate(cropping(schema), SHAPE)
    by_batch[:] = tree_map(np.copy, source)
    assert contents(by_row) == contents(by_batch) == contents(source)
    assert rb.crops(by_row) == rb.crops(by_batch) == {}
