"""Each field type on small literal values: what it stores, crops and refuses."""

import collections
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import GraphInstance

import rlbuffers as rb
from tests.buffers.helpers import contents
from tests.random_schemas import assert_same

INT = rb.Array((), "int64")
PAIR = {"a": INT, "b": INT}


def graph(nodes, links, edges=None):
    return {"nodes": list(range(nodes)), "edges": list(range(len(links))) if edges is None else edges, "links": links}


def small_graph(**options):
    return rb.Graph(INT, INT, max_nodes=3, max_edges=2, **options)


def test_ranks_that_vary():
    buffer = rb.allocate(rb.AnyShape(27, 3), 3)
    actions = [np.arange(n**n, dtype="float32").reshape([n] * n) for n in (1, 2, 3)]
    buffer[:] = actions
    assert_same(rb.unpad(buffer), actions)


def test_lists_of_records_and_nested_lists():
    records, lists = rb.allocate(rb.Sequence(PAIR, 4), 3), [[{"a": i, "b": -i} for i in range(n)] for n in (0, 1, 4)]
    records[:] = lists
    assert records.length.tolist() == [0, 1, 4] and rb.unpad(records) == lists
    nested = rb.allocate(rb.Sequence(rb.Sequence(INT, 2), 3))
    nested[()] = [[1, 2], [], [3]]
    assert nested.values.length.tolist() == [2, 0, 1] and rb.unpad(nested) == [[1, 2], [], [3]]


def test_members_are_matched_by_name():
    buffer, other = rb.allocate(PAIR, 3), rb.allocate({"b": INT, "a": INT}, 1)
    other[0] = {"a": 1, "b": 2}
    buffer[:1], buffer[1], buffer[2] = other, other[0], collections.namedtuple("Swapped", "b a")(2, 1)
    assert rb.unpad(buffer) == [{"a": 1, "b": 2}] * 3


def test_a_maybe_may_be_left_out():
    buffer = rb.allocate({"score": rb.Maybe(INT)}, 3)
    buffer[:] = [{}, {"score": None}, {"score": 0}]
    assert buffer.score.present.tolist() == [False, False, True]


def test_a_number_fills_arrays_and_zero_empties_the_rest():
    schema = {"x": rb.Array(2), "r": rb.Ragged(2, pad=-1), "m": rb.Maybe(INT), "g": small_graph()}
    buffer, fixed = rb.allocate(schema, 2), rb.allocate(PAIR, 2)
    buffer[:] = {"x": [1, 2], "r": [3], "m": 4, "g": graph(2, [[0, 1]])}
    buffer[:], fixed[1] = 0, 7
    assert contents(buffer) == contents(rb.allocate(schema, 2))
    assert fixed.b.tolist() == [0, 7]
    with pytest.raises(rb.SchemaError, match=r"^r: .*Only 0"):
        buffer[0] = 1


def test_assignment_by_name_is_checked_and_touches_one_member():
    buffer = rb.allocate({"two words": rb.Array((), "uint8"), 5: rb.Ragged(2)}, (2, 2))
    buffer["5"].length[0, 0] = 99
    buffer["two words"] = 3
    assert buffer["two words"].tolist() == [[3, 3], [3, 3]] and buffer["5"].length[0, 0] == 99
    with pytest.raises(rb.SchemaError, match="two words: got 300"):
        buffer["two words"] = np.full((2, 2), 300)


def test_a_padded_keeps_the_axes_that_it_states():
    columns, both = rb.allocate(rb.Ragged((2, 2), axes=1), 1), rb.allocate(rb.Ragged((2, 2), axes=(0, 1)), 1)
    columns[0] = [[1], [2]]
    both[:] = columns
    assert rb.unpad(both[0]).tolist() == [[1], [2]]
    for field in (rb.Ragged((2, 2)), rb.Sequence(rb.Array(2), 2), rb.Sequence(rb.Ragged(2), 2)):
        with pytest.raises(rb.SchemaError):
            rb.allocate(field, 1)[:] = columns


REFUSED = [
    (rb.Array(3), np.zeros(1), r"x: got the shape \(1,\), but the field's is \(3,\)"),
    (INT, None, "x: got None.*Maybe"),
    (rb.Ragged((2, 3)), np.zeros((3, 3)), r'x: got the shape \(3, 3\), but max_shape is \(2, 3\).*overflow="crop"'),
    (rb.Ragged((2, 3)), np.zeros((1, 2)), r"x: .*\(up to 2, 3\)"),
    (rb.Ragged(3), rb.Padded(np.zeros(2), 3), "x: got the length 3 for values padded to 2"),
    (rb.Ragged(3), rb.Padded(np.zeros(2), 1.5), "x: got 1.5"),
    (rb.Sequence(PAIR, 1), [{"a": 1, "b": 1}] * 2, "x: got 2 items, but max_length is 1"),
    (rb.Sequence(PAIR, 2), {"a": [1], "b": [1, 2]}, r"x: got members with \[1, 2\] rows"),
    (rb.Sequence(PAIR, 1, overflow="crop"), {"a": [1, 2], "b": [1, 2, 3]}, r"x: got members with \[2, 3\] rows"),
    (rb.Sequence(rb.Text(3), 3), "abc", "x: got the str"),
    (rb.Text(3), "éé", "x: got 4 bytes, but max_bytes is 3"),
    (rb.Text(3), "\ud800", "x: .*not valid Unicode"),
    (rb.AnyShape(4, 1), np.zeros((1, 1)), "x: .*max_rank is 1"),
    (rb.AnyShape(4, 2), np.zeros(5), "x: .*max_size is 4"),
    (rb.OneOf(INT, INT), (-1, 0), "x: got the index -1"),
    (PAIR, {"a": 1}, r"x\.b: is missing"),
    (PAIR, {"a": 1, "b": 1, "c": 1}, r"x\.c: is not in the schema"),
    ((INT, INT), (1,), "x: got 1 members"),
    (small_graph(), graph(4, []), r"x\.nodes: got 4 rows, but max_nodes is 3"),
    (small_graph(), graph(2, [[0, 1]] * 3), r"x\.edges: got 3 rows, but max_edges is 2"),
    (small_graph(), graph(2, [[0, 2]]), r"x\.links: link 0 is \[0, 2\], but the graph has 2 nodes"),
    (small_graph(), graph(2, [[-1, 0]]), r"x\.links: link 0 is \[-1, 0\]"),
    (small_graph(overflow="crop"), graph(4, [[0, 4]]), r"x\.links: link 0 is \[0, 4\]"),
    (small_graph(), graph(2, [[0, 1]], edges=[]), r"x\.edges: got 0 edges for 1 links"),
    (small_graph(), {**graph(1, []), "edge_links": None}, r"x\.edge_links: is not part of a graph"),
    (small_graph(), {**graph(1, []), "globals": 1}, r"x\.globals: is not part of a graph"),
    (rb.Graph(INT, max_nodes=2, max_edges=2), graph(2, [[0, 1]]), r"x\.edges: .*no edge features"),
]


@pytest.mark.parametrize(("field", "value", "message"), REFUSED)
def test_refusals_name_the_path_what_came_and_the_fix(field, value, message):
    buffer = rb.allocate({"x": field}, 1)
    for index, given in ((0, {"x": value}), (slice(None), [{"x": value}])):
        with pytest.raises(rb.SchemaError, match=f"^{message}") as caught:
            buffer[index] = given
        assert caught.value.fix
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_values_of_a_choice_must_have_a_row_for_each_flag(rows):
    with pytest.raises(rb.SchemaError, match=f"got {rows} rows as a batch of 2"):
        rb.allocate(rb.Maybe(INT), 2)[:] = {"values": np.arange(rows), "present": [True, False]}


def test_a_short_list_of_rows_does_not_pass_for_one_value():
    for field, rows in ((rb.AnyShape(9, 2), [np.ones(2)] * 2), (rb.Sequence(rb.Ragged(2), 3), [[], []])):
        with pytest.raises(rb.SchemaError, match="x: got a list of length 2"):
            rb.allocate({"x": field}, 3)[:] = {"x": rows}


@pytest.mark.parametrize("length", [-1, 3])
def test_a_batch_with_a_length_outside_its_width(length):
    with pytest.raises(rb.SchemaError, match=rf"got the length {length} for values padded to 2 \(row 1\)"):
        rb.allocate(rb.Ragged(2, "float64"), 2)[:] = rb.Padded(np.ones((2, 2)), [1, length])


def cropping_cases(**options):
    return [
        (rb.Ragged(2, "int64", **options), rb.Ragged(9, "int64"), [1, 2, 3], [1, 2]),
        (rb.Text(3, **options), rb.Text(9), "éé", "é"),
        (rb.Sequence(PAIR, 1, **options), rb.Sequence(PAIR, 9), {"a": [1, 2], "b": [3, 4]}, [{"a": 1, "b": 3}]),
        (rb.Sequence(rb.Text(1), 1, **options), rb.Sequence(rb.Text(1), 9), ["a", "b"], ["a"]),
        (rb.AnyShape(5, 2, **options), rb.AnyShape(9, 2), np.ones((3, 2)), np.ones((2, 2))),
        (
            small_graph(**options),
            rb.Graph(INT, INT, max_nodes=9, max_edges=9),
            graph(4, [[0, 3], [0, 1], [1, 2], [2, 0]]),
            graph(3, [[0, 1], [1, 2]], edges=[1, 2]),
        ),
    ]


@pytest.mark.parametrize(("field", "roomy", "value", "kept"), cropping_cases(overflow="crop"))
def test_each_cropped_value_counts_once(field, roomy, value, kept):
    buffer, expected, source = (rb.allocate({"x": f, "n": INT}, 2) for f in (field, field, roomy))
    for row in range(2):
        buffer[row], expected[row], source[row] = ({"x": v, "n": 0} for v in (value, kept, value))
    assert contents(buffer) == contents(expected) and rb.crops(buffer) == {"x": 2}
    buffer[:] = source
    assert contents(buffer) == contents(expected) and rb.crops(buffer) == {"x": 4}
    with pytest.raises(rb.SchemaError):
        buffer[0] = {"x": value, "n": 0.5}
    assert rb.crops(buffer) == {"x": 4}


def test_a_graph_instance_without_edges_after_one_with():
    buffer = rb.allocate(small_graph(), 1)
    for _ in range(2):  # the second time, the writer knows the type
        buffer[0] = GraphInstance(np.arange(2), np.array([7]), np.array([[0, 1]]))
        assert rb.unpad(buffer[0])["edges"].tolist() == [7]
        buffer[0] = GraphInstance(np.arange(1), None, None)
        empty = {"nodes": np.arange(1), "edges": np.zeros(0, "int64"), "links": np.zeros((0, 2), "int32")}
        assert_same(rb.unpad(buffer[0]), empty)


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda: rb.Array((None, 2)), "shape"),
        (lambda: rb.Array([np.ones(2, int)]), "shape"),
        (lambda: rb.Array(2, str), "dtype"),
        (lambda: rb.Ragged((2, 2), axes=2), "axes"),
        (lambda: rb.Ragged(2, "uint8", pad=-1), "pad"),
        (lambda: rb.Text(-1), "max_bytes"),
        (lambda: rb.Sequence(INT, 2.5), "max_length"),
        (lambda: rb.Text(2, overflow="clip"), "overflow"),
        (lambda: rb.allocate({"a": {"b": np.zeros(2)}}), r"a\.b"),
    ],
)
def test_bad_declarations(make, path):
    with pytest.raises(rb.SchemaError, match=f"^{path}: got"):
        make()


def test_fields_compare_by_their_arguments():
    field = rb.Ragged(2, torch.float32, pad=np.nan)
    assert pickle.loads(pickle.dumps(field)) == field == rb.Ragged((2,), pad=float("nan")) != rb.Ragged(2)


class Members(rb.CustomField):
    def __init__(self, max_size):
        self.max_size, self.storage = max_size, rb.Ragged(max_size, "int64")

    def encode(self, value):
        return sorted(value.union())

    def decode(self, stored):
        return set(stored.tolist())


def test_a_custom_field_nests_copies_and_serialises():
    schema = {"groups": rb.Sequence(rb.Maybe(Members(2)), 3)}
    buffer, other = rb.allocate(schema, 2, shared=True), rb.allocate(rb.schema_from_json(rb.schema_to_json(schema)), 2)
    rows = [{"groups": [{7, 3}, None, set()]}, {"groups": []}]
    buffer[:] = rows
    other[:] = rb.attach(rb.handle(buffer))
    assert rb.unpad(other) == rows
    for wrong, message in ((5, "Members refused"), ({1, 2, 3}, "max_shape")):
        with pytest.raises(rb.SchemaError, match=f"^groups: .*{message}"):
            buffer[0] = {"groups": [wrong]}


def test_custom_fields_that_json_would_misread():
    class Forgetful(rb.CustomField):
        def __init__(self, size):
            self.storage = rb.Array(size)

    class Text(Members):
        pass

    for field, message in ((Forgetful(2), "Set self.size"), (Text(2), "named Text too")):
        with pytest.raises(rb.SchemaError, match=message):
            rb.schema_to_json(field)
