import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data

import rlbuffers as rb

SIZES = [(3, 2), (1, 0), (5, 8), (0, 0)]
LIMITS = {"max_nodes": 5, "max_edges": 8}
FORMS = {
    "arrays": (rb.Graph(rb.Array(2), rb.Array(2), **LIMITS), ["x"], ["edge_attr"]),
    "no edge features": (rb.Graph(rb.Array(2), **LIMITS), ["x"], []),
    "dicts": (rb.Graph({"pos": rb.Array(2), "z": rb.Array(2)}, {"w": rb.Array(2)}, **LIMITS), ["pos", "z"], ["w"]),
}


def graphs(node_names, edge_names):
    rng = np.random.default_rng(0)

    def features(names, count):
        return {name: torch.tensor(rng.random((count, 2), np.float32)) for name in names}

    return [
        Data(
            edge_index=torch.tensor(rng.integers(n or 1, size=(2, e))),
            **features(node_names, n),
            **features(edge_names, e),
        )
        for n, e in SIZES
    ]


def assert_same_data(got, expected):
    for name in set(expected.keys()) - {"num_nodes"}:
        torch.testing.assert_close(got[name], expected[name], rtol=0, atol=0)
    assert got.num_nodes == expected.num_nodes


@pytest.mark.parametrize("form", FORMS)
def test_data_in_and_a_batch_out(form):
    field, *names = FORMS[form]
    data, buffer = graphs(*names), rb.allocate(field, (2, 2))
    buffer[0, 0], buffer[0, 1] = data[:2]
    buffer[1] = Batch.from_data_list(data[2:])
    batch = rb.to_pyg(buffer)
    assert_same_data(rb.to_pyg(buffer[1, 0]), data[2])  # which must leave the earlier batch alone
    assert_same_data(batch, Batch.from_data_list(data))
    assert batch.num_graphs == 4
    for got, expected in zip(batch.to_data_list(), data, strict=True):
        assert_same_data(got, expected)
    assert rb.schema_from_examples(data[:3]) == field


@pytest.mark.parametrize("maxima", [{}, {"max_nodes": 5}, {"max_edges": 8}])
@pytest.mark.parametrize("form", FORMS)
def test_parts_with_no_maximum_give_the_same_batch(form, maxima):
    field, *names = FORMS[form]
    data = graphs(*names)
    rows = rb.collate(rb.Graph(field.nodes, field.edges, **maxima), data)
    for picked in ([0, 1, 2, 3], [[3, 2], [2, 0]], [3]):
        chosen = [data[i] for i in np.ravel(picked)]
        for batch in (rb.to_pyg(rows[np.array(picked)]), rb.to_pyg(rb.to_torch(rows)[torch.tensor(picked)])):
            assert_same_data(batch, Batch.from_data_list(chosen))
            for got, expected in zip(batch.to_data_list(), chosen, strict=True):
                assert_same_data(got, expected)
    assert_same_data(rb.to_pyg(rows[2]), data[2])
    assert rb.to_pyg(rows[:0]).edge_index.shape == (2, 0)


def test_an_attribute_with_no_maximum_of_its_own_is_refused():
    rows = rb.collate(rb.Graph({"label": rb.Text()}), [{"nodes": {"label": ["a"]}, "links": None}])
    with pytest.raises(rb.SchemaError, match="'label' varies in size"):
        rb.to_pyg(rows)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Data(x=torch.zeros(1, 2), y=torch.zeros(1)), "g.y: is an attribute of the Data that the schema lacks"),
        (Data(pos=torch.zeros(1, 2)), "g.x: is missing"),
        (Data(x=torch.zeros(1, 2), edge_index=torch.zeros(2, 1).long()), "g.edge_attr: is missing"),
        (Data(x=torch.zeros(1, 2), num_nodes=2), "g.nodes: got 1 rows, but num_nodes is 2"),
        (Data(x=torch.zeros(6, 2)), "g.nodes: got 6 rows, but max_nodes is 5"),
    ],
)
def test_data_that_does_not_fit(data, message):
    with pytest.raises(rb.SchemaError, match=message):
        rb.allocate({"g": FORMS["arrays"][0]}, 1)[0] = {"g": data}


def test_only_graphs_convert():
    with pytest.raises(rb.SchemaError, match="Graph field"):
        rb.to_pyg(rb.allocate(rb.Ragged(2), 1))
