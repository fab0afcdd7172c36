import numpy as np
import pytest
import torch
from gymnasium.spaces import GraphInstance

import rlbuffers as rb

INT, REAL = rb.Array((), "int64"), rb.Array((), "float64")
NO_EDGES = {"nodes": {"a": np.arange(2)}, "edges": {"w": np.zeros(0)}, "links": np.zeros((0, 2), int)}


@pytest.mark.parametrize(
    ("examples", "schema"),
    [
        ([0, 0.5], REAL),
        ([torch.zeros(2)], rb.Array(2)),
        ([np.zeros((2, 3)), np.zeros((2, 5)), np.zeros(0)], rb.Ragged((2, 5), "float64", axes=1)),
        ([np.zeros((3, 2), "int8"), []], rb.Ragged((3, 2), "int8")),
        ([np.zeros(2), np.zeros((3, 3))], rb.AnyShape(9, 2, "float64")),
        ([rb.Padded(np.zeros(9), 1), rb.Padded(np.zeros(9), 2)], rb.Ragged(2, "float64")),
        (["a", "éé"], rb.Text(4)),
        ([[], [1, 2]], rb.Sequence(INT, 2)),
        ([(1,), (1, 2)], rb.Sequence(INT, 2)),
        ([(1, "a")], (INT, rb.Text(1))),
        ([{}, {"score": 1.0}], {"score": rb.Maybe(REAL)}),
        (
            [GraphInstance(np.arange(3), None, None), GraphInstance(np.arange(2), np.ones(1), np.array([[0, 1]]))],
            rb.Graph(INT, REAL, max_nodes=3, max_edges=1),
        ),
        ([NO_EDGES], rb.Graph({"a": INT}, {"w": REAL}, max_nodes=2, max_edges=0)),
    ],
)
def test_the_narrowest_schema(examples, schema):
    assert rb.schema_from_examples(examples) == schema
    rb.allocate({"x": schema}, len(examples))[:] = {"x": examples}


def test_headroom_widens_only_what_varies():
    schema = rb.schema_from_examples([np.zeros((2, 4)), np.zeros((5, 4))], headroom=1.5, overflow="crop")
    assert schema == rb.Ragged((8, 4), "float64", overflow="crop")


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([], {}, "no list of examples"),
        ({"a": 1}, {}, "no list of examples"),
        (rb.allocate({"a": INT}, 2), {}, "no list of examples"),
        ([{"a": 1}, {"a": "one"}], {}, "a: no one field"),
        ([{"a": []}], {}, "a: every example is an empty list"),
        ([1], {"headroom": "2"}, "headroom"),
    ],
)
def test_bad_examples(examples, options, message):
    with pytest.raises(rb.SchemaError, match=message):
        rb.schema_from_examples(examples, **options)
