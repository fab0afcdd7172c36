"""`HeteroGraph`, against lists of plain values and against PyG."""

import pickle
import sys
import tomllib

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import HeteroConv, HGTConv, SAGEConv, global_add_pool

import rlbuffers as rb
from rlbuffers import native
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site, plain_rows
from rlbuffers.schema.heap import blank
from rlbuffers.schema.serialize import schema_from_data
from tests.random_schemas import assert_same, random_hetero_graph, random_value, without_maxima

ON, BEFORE, RUNS = ("job", "on", "machine"), ("job", "before", "job"), ("machine", "runs", "job")
NODES, EDGES = {"job": rb.Array(2), "machine": rb.Array(3)}, {ON: rb.Array(1), BEFORE: None, RUNS: None}
MAXIMA = [{}, {"max_nodes": 5, "max_edges": 6}, {"max_nodes": {"job": 5}, "max_edges": {ON: 6, "job__before__job": 6}}]


def shop(**options):
    return rb.HeteroGraph(NODES, EDGES, **options)


def example(seed):
    rng = np.random.default_rng(seed)
    graph = random_hetero_graph(rng)
    bounded = (graph, graph, {"g": graph}, rb.Sequence(graph, 2), rb.Maybe(graph))[seed % 5]
    return bounded, without_maxima(bounded, rng), [random_value(bounded, rng) for _ in range(5)], rng


@pytest.mark.parametrize("seed", range(50))
def test_rows_come_back_and_fit_a_field_of_either_form(seed):
    bounded, schema, rows, rng = example(seed)
    order = rng.integers(5, size=7)
    for source in (bounded, schema):
        assert rb.schema_from_json(rb.schema_to_json(source)) == source
        batch = rb.collate(source, rows)
        for form in (batch, rb.to_torch(batch), pickle.loads(pickle.dumps(batch))):
            assert_same(rb.unpad(form[order]), [rows[i] for i in order])
        for target in (bounded, schema):
            assert_same(plain_rows(as_field(target), 5, batch, Site()), rows)
            assert_same(rb.unpad(rb.collate(target, [batch[3]])), [rows[3]])


def cropped(graph, field):
    """A crop, on lists."""
    nodes = {key: rows[: field.max_nodes[key]] for key, rows in graph["nodes"].items()}
    edges, links = {}, {}
    for key, pairs in graph["links"].items():
        kept = [i for i, (a, b) in enumerate(pairs) if a < len(nodes[key[0]]) and b < len(nodes[key[2]])]
        kept = kept[: field.max_edges[key]]
        edges[key], links[key] = None if EDGES[key] is None else graph["edges"][key][kept], pairs[kept]
    return {"nodes": nodes, "edges": edges, "links": links}


@pytest.mark.parametrize("seed", range(10))
def test_a_crop_drops_the_edges_that_it_cuts(seed):
    rng = np.random.default_rng(seed)
    large = shop(max_nodes=dict.fromkeys(NODES, 5), max_edges=dict.fromkeys(EDGES, 5))
    maxima = [{key: int(rng.integers(6)) for key in part} for part in (NODES, EDGES)]
    field, rows = rb.HeteroGraph(NODES, EDGES, *maxima, overflow="crop"), [random_value(large, rng) for _ in range(8)]
    expected = [cropped(row, field) for row in rows]
    changed = sum(repr(row) != repr(crop) for row, crop in zip(rows, expected, strict=True))
    for batch in (rows, rb.collate(large, rows), rb.collate(shop(), rows), rb.to_pyg(rb.collate(large, rows))):
        buffer = rb.allocate({"g": field}, 8)
        buffer[:] = {"g": batch}
        assert_same(rb.unpad(buffer.g), expected)
        assert rb.crops(buffer) == ({"g": changed} if changed else {})


@pytest.mark.parametrize("maxima", MAXIMA)
def test_an_absent_type_is_empty_and_an_edge_type_has_two_spellings(maxima):
    jobs = np.ones((2, 2))
    rows = [{"nodes": {}}, {"nodes": {"job": jobs, "machine": None}, "links": {"job__before__job": [[1, 0]]}}]
    columns = {"nodes": {"job": rb.Jagged(jobs, [0, 2])}, "links": {BEFORE: [[], [[1, 0]]]}}
    graphs = rb.collate(shop(**maxima), rows)
    assert [part.length.tolist() for part in graphs.nodes] == [[0, 2], [0, 0]]
    assert [part.length.tolist() for part in graphs.links] == [[0, 0], [0, 1], [0, 0]]
    assert graphs.edges["job__before__job"] is None
    assert isinstance(graphs.nodes["job"], rb.Padded if maxima else rb.Jagged)
    assert isinstance(graphs.nodes["machine"], rb.Padded if maxima == MAXIMA[1] else rb.Jagged)
    assert_same(plain_rows(shop(**maxima), 2, columns, Site()), rb.unpad(graphs))


def test_a_write_empties_the_types_that_the_row_had():
    buffer = rb.allocate(shop(**MAXIMA[1]), 1)
    buffer[0] = hetero_data(3, 2, 4)
    buffer[0] = {"nodes": {}}
    assert not any(array.any() for _, array in buffer._arrays())


@pytest.mark.skipif(native.record_writer.__module__.endswith("twins.sampling"), reason="needs the C kernels")
@pytest.mark.parametrize("maxima", MAXIMA)
def test_a_row_that_needs_no_conversion_is_written_without_python(maxima):
    field = shop(**maxima)
    row, calls = rb.unpad(rb.collate(field, [hetero_data(3, 2, 4)]))[0], []
    write = field.writer(blank(field.layout(Site()), 2), Site())
    write(0, row)  # the heap grows
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    write(1, row)
    sys.setprofile(None)
    assert calls == []


def graph(**parts):
    return {"nodes": {"job": np.zeros((3, 2)), "machine": np.zeros((1, 3))}, **parts}


def with_attributes(key, **attributes):
    data = hetero_data(3, 1, 2)
    for name, value in attributes.items():
        (data if key is None else data[key])[name] = value
    return data


def without(key, attribute):
    del (data := hetero_data(3, 1, 2))[key][attribute]
    return data


@pytest.mark.parametrize("options", [{}, MAXIMA[1], {"max_nodes": {"job": 2}, "overflow": "crop"}])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: graph(links={RUNS: [[1, 0]]}),
            r"g.links.machine__runs__job: link 0 is \[1, 0\].* 1 machine and 3 job",
        ),
        (lambda: graph(links={RUNS: [[0, 2], [0, 3]]}), r"link 1 is \[0, 3\]"),
        (lambda: graph(links={RUNS: [[0, -1]]}), r"link 0 is \[0, -1\]"),
        (lambda: graph(links={RUNS: np.zeros((2, 3), int)}), "Transpose it"),
        (lambda: {"nodes": {"job": np.zeros((3, 2))}, "links": {RUNS: [[0, 0]]}}, "0 machine and 3 job nodes"),
        (lambda: graph(links={ON: [[0, 0]]}), "g.edges.job__on__machine: got 0 edges for 1 links"),
        (lambda: graph(edges={ON: [[0.5]]}), "got 1 edges for 0 links"),
        (lambda: graph(links={RUNS: [[0, 0]]}, edges={RUNS: [[0.5]]}), "the schema has no edge features"),
        (lambda: graph(links={("job", "of", "job"): []}), r"g.links: got the type \('job', 'of', 'job'\)"),
        (lambda: graph(links={RUNS: [], "machine__runs__job": []}), "twice"),
        (lambda: graph(links=[[0, 0]]), "g.links: .*Give a dict by type"),
        (lambda: graph(link={}), "g.link: is not part of a graph"),
        (lambda: {"nodes": {"jobs": []}}, "g.nodes: got the type 'jobs'"),
        (lambda: None, "has no nodes by type"),
        (lambda: Data(x=torch.zeros(1, 2)), "Give a PyG HeteroData"),
        (lambda: with_attributes(None, y=torch.zeros(1)), "g.y: is an attribute of the HeteroData"),
        (lambda: with_attributes("job", y=torch.zeros(3)), "g.nodes.job.y: is an attribute"),
        (lambda: with_attributes(RUNS, edge_attr=torch.zeros(2)), "machine__runs__job.edge_attr: is an attribute"),
        (lambda: with_attributes("tool", x=torch.zeros(3)), "got the type 'tool'"),
        (lambda: with_attributes("job", num_nodes=4), "got 3 rows, but num_nodes is 4"),
        (lambda: without(ON, "edge_attr"), "job__on__machine.edge_attr: is missing"),
        (lambda: without(ON, "edge_index"), "got 2 edges for 0 links"),
        (lambda: HeteroData(job={"num_nodes": 2}), "g.nodes.job.x: is missing"),
    ],
)
def test_a_graph_that_does_not_fit_is_named(make, message, options):
    with pytest.raises(rb.SchemaError, match=message):
        rb.collate({"g": shop(**options)}, [{"g": make()}])


def test_a_batch_is_checked_too():
    batch = rb.collate(shop(), [hetero_data(3, 2, 4), hetero_data(4, 1, 1)])
    with pytest.raises(rb.SchemaError, match=r"nodes\.job: got 4 rows, but max_nodes is 3"):
        rb.allocate(shop(max_nodes=3, max_edges=4), 2)[:] = batch
    batch.links["job__on__machine"].values[-1] = 3, 1
    with pytest.raises(rb.SchemaError, match="4 job and 1 machine nodes") as caught:
        plain_rows(shop(), 2, batch, Site())
    assert caught.value.row == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({},), "nodes: .*for each node type"),
        (({"a__b": rb.Array()},), "no `__` or dot"),
        (({"a.b": rb.Array()},), "no `__` or dot"),
        (({"a": None},), "nodes.a: .*holds no array"),
        (({"a": {"x": 3}},), "nodes.a.x: got"),
        ((NODES, [ON]), "edges: .*Give a dict"),
        ((NODES, {("job", "machine"): None}), "three strings"),
        ((NODES, {("job", "a.b", "job"): None}), "no `__` or dot"),
        ((NODES, {("job", "on", "tool"): None}), "joins 'tool'"),
        ((NODES, {"job__machine": None}), "does not name a relation"),
        ((NODES, {ON: None, "job__on__machine": None}), "twice"),
        (({"a": rb.Array(), "a_": rb.Array()}, {("a_", "r", "a"): None}), "more than one way"),
        ((NODES, EDGES, {"jobs": 3}), "max_nodes: got the type 'jobs'"),
        ((NODES, EDGES, 3, {ON: -1}), "max_edges.job__on__machine: got"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(rb.SchemaError, match=message):
        rb.HeteroGraph(*arguments)


def test_a_config_can_declare_one():
    text = """
        type = "HeteroGraph"
        nodes = { job = { type = "Array", shape = [2] }, machine = { type = "Array", shape = [3] } }
        edges = { job__on__machine = { type = "Array", shape = [1] }, job__before__job = {}, machine__runs__job = {} }
        max_edges = { job__on__machine = 6 }
    """
    field = schema_from_data(tomllib.loads(text))
    assert field == shop(max_edges={ON: 6}) != shop()
    assert (field.edges, field.max_edges) == (EDGES, {ON: 6})


# PyG.


def hetero_data(jobs, machines, edges, names=("x", "edge_attr")):
    rng, data, sizes = np.random.default_rng([jobs, machines, edges]), HeteroData(), {"job": jobs, "machine": machines}
    for key, item in NODES.items():
        data[key][names[0]] = torch.tensor(rng.random((sizes[key], *item.shape), np.float32))
        data[key].update({} if names[0] == "x" else {"num_nodes": sizes[key]})
    for key in EDGES:
        ends = sizes[key[0]], sizes[key[2]]
        data[key].edge_index = torch.tensor(rng.integers(np.maximum(ends, 1), size=(edges * all(ends), 2)).T)
    data[ON][names[1]] = torch.tensor(rng.random((data[ON].num_edges, 1), np.float32))
    return data


SIZES = [(3, 2, 4), (2, 0, 1), (0, 0, 0), (5, 4, 6), (1, 1, 0), (0, 2, 0)]


def assert_same_data(got, expected):
    assert got.metadata() == expected.metadata()
    torch.testing.assert_close(got.to_dict(), expected.to_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("names", [("x", "edge_attr"), ("h", "w")])
@pytest.mark.parametrize("maxima", MAXIMA)
def test_hetero_data_in_and_a_batch_out(maxima, names):
    field, data = shop(**maxima), [hetero_data(*sizes, names) for sizes in SIZES]
    if names[0] != "x":
        field = rb.HeteroGraph({k: {"h": v} for k, v in NODES.items()}, {**EDGES, ON: {"w": EDGES[ON]}}, **maxima)
    graphs = rb.collate(field, data)
    for picked in (range(6), [[5, 3], [3, 1]]):
        chosen = [data[i] for i in np.ravel(picked)]
        batch = rb.to_pyg(rb.to_torch(graphs[np.array(picked)]))
        assert isinstance(batch, HeteroData) and isinstance(batch, Batch) and batch.num_graphs == len(chosen)
        assert_same_data(batch, Batch.from_data_list(chosen))
        for got, expected in zip(pickle.loads(pickle.dumps(batch)).to_data_list(), chosen, strict=True):
            assert_same_data(got, expected)
    assert_same_data(rb.to_pyg(graphs[3])[0], data[3])
    for batch in (Batch.from_data_list(data), rb.to_pyg(graphs)):
        assert_same(plain_rows(field, 6, batch, Site()), rb.unpad(graphs))


def test_pyg_layers_give_each_graph_what_it_gets_alone():
    data = [hetero_data(*sizes) for sizes in [(3, 2, 4), (5, 4, 6), (1, 1, 1)]]
    batch = rb.to_pyg(rb.collate(shop(), data))
    sizes = {key: item.shape[0] for key, item in NODES.items()}
    sage = HeteroConv({key: SAGEConv((sizes[key[0]], sizes[key[2]]), 4) for key in EDGES})
    for layer in (sage, HGTConv(sizes, 4, batch.metadata())):
        pooled = global_add_pool(layer(batch.x_dict, batch.edge_index_dict)["job"], batch["job"].batch)
        torch.testing.assert_close(
            pooled, torch.stack([layer(d.x_dict, d.edge_index_dict)["job"].sum(0) for d in data])
        )


def test_types_without_features_or_attributes():
    data = HeteroData(job={"x": torch.ones(1, 2)}, tool={"num_nodes": 3})
    data["job", "needs", "tool"].edge_index = torch.tensor([[0], [2]])
    assert not data["never set"]
    field = rb.schema_from_examples([data])
    assert field.nodes == {"job": rb.Array(2), "tool": rb.Array(0)}
    for schema in (field, rb.HeteroGraph(field.nodes, field.edges)):
        batch = rb.to_pyg(rb.collate(schema, [data, HeteroData(), data]))
        assert batch["tool"].ptr.tolist() == [0, 3, 3, 6]
        assert batch["job", "needs", "tool"].edge_index.tolist() == [[0, 1], [2, 5]]


def test_examples_give_every_type_that_one_of_them_has():
    full, lacking = hetero_data(3, 2, 4), HeteroData(job={"x": torch.zeros(5, 2)})
    plain = rb.unpad(rb.collate(shop(), [full]))[0]
    joined = {
        name: {"__".join(k) if name != "nodes" else k: v for k, v in part.items()} for name, part in plain.items()
    }
    expected = shop(max_nodes={"job": 10, "machine": 4}, max_edges=dict.fromkeys(EDGES, 8))
    for examples in ([lacking, full], [plain, lacking], [{"nodes": {"job": np.zeros((5, 2), "float32")}}, joined]):
        assert rb.schema_from_examples(examples, headroom=2) == expected
        schema = rb.schema_from_examples([*examples, None], headroom=2)
        assert schema == rb.Maybe(expected)
        assert rb.to_pyg(rb.collate(schema, [*examples, None]).values)["job"].ptr.tolist()[2:] == [8, 8]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_attributes(None, y=torch.zeros(1)), "y: belongs to neither"),
        (lambda: with_attributes("job", y=torch.zeros(7)), "nodes.job.y: does not have a row for each node"),
        (lambda: {"nodes": {"job": []}, "links": {}}, "nodes.job: no example has such a node"),
        (lambda: {"nodes": {"job": [1.0]}, "links": {ON: []}}, "joins 'machine'"),
    ],
)
def test_examples_that_give_no_schema(make, message):
    with pytest.raises(rb.SchemaError, match=message):
        rb.schema_from_examples([make()])
