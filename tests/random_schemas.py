"""Seeded random schemas and values, and a comparison of plain values, for property tests."""

import numpy as np

import rlbuffers as rb

DTYPES = ("float32", "float64", "float16", "int64", "int32", "int8", "uint8", "uint16", "bool", "complex64")


def random_schema(rng, depth=3):
    def size(most=4):
        return int(rng.integers(1, most + 1))

    def inner():
        return random_schema(rng, depth - 1)

    dtype = str(rng.choice(DTYPES))
    kinds = ["array", "ragged", "text", "anyshape"]
    kind = rng.choice(kinds + 2 * ["dict", "tuple", "sequence", "graph", "maybe", "oneof"] * (depth > 0))
    if kind == "array":
        return rb.Array([size(3) for _ in range(size(3) - 1)], dtype)
    if kind == "ragged":
        rank = size(3)
        axes = sorted(rng.choice(rank, size(rank), replace=False).tolist())
        return rb.Ragged([size() for _ in range(rank)], dtype, axes, pad=int(rng.integers(2)))
    if kind == "text":
        return rb.Text(size(12))
    if kind == "anyshape":
        return rb.AnyShape(27, 3, dtype)
    if kind == "dict":
        keys = rng.choice(["a", "b", "values", "items", "two words", "_x", "class", "type"], size(3), replace=False)
        return {str(key): inner() for key in keys}
    if kind == "tuple":
        return tuple(inner() for _ in range(size(3)))
    if kind == "sequence":
        return rb.Sequence(inner(), size(), stack=bool(rng.integers(2)))
    if kind == "graph":
        return rb.Graph(inner(), inner() if rng.integers(3) else None, max_nodes=size(), max_edges=size())
    if kind == "maybe":
        item = inner()
        return item if isinstance(item, rb.Maybe) else rb.Maybe(item)
    return rb.OneOf(*(inner() for _ in range(size(3))))


def random_hetero_graph(rng, depth=1):
    """It is apart from `random_schema`, whose seeds keep their schemas."""
    types = [str(name) for name in rng.choice(["job", "items", "_x", "type", "two words"], rng.integers(1, 4), False)]
    ends = rng.choice(types, (rng.integers(4), 2)).tolist()
    nodes = {name: random_schema(rng, depth) for name in types}
    edges = {(a, f"r{i}", b): random_schema(rng, depth) if rng.integers(3) else None for i, (a, b) in enumerate(ends)}
    maxima = [{key: int(rng.integers(1, 5)) for key in part} for part in (nodes, edges)]
    return rb.HeteroGraph(nodes, edges, *maxima)


def without_maxima(schema, rng, chance=0.7):
    """A schema that holds the same values, in which each maximum that can go is gone with that chance."""

    def inner(part):
        return without_maxima(part, rng, chance)

    def kept(maximum):
        return None if rng.random() < chance else maximum

    match schema:
        case dict():
            return {key: inner(member) for key, member in schema.items()}
        case tuple():
            return tuple(map(inner, schema))
        case rb.Ragged() if schema.axes == (0,):
            return rb.Ragged((kept(schema.max_shape[0]), *schema.max_shape[1:]), schema.dtype, pad=schema.pad)
        case rb.Text():
            return rb.Text(kept(schema.max_bytes))
        case rb.AnyShape():
            return rb.AnyShape(kept(schema.max_size), schema.max_rank, schema.dtype)
        case rb.Sequence():
            return rb.Sequence(inner(schema.item), kept(schema.max_length), stack=schema.stack)
        case rb.Graph():
            maxima = {"max_nodes": kept(schema.max_nodes), "max_edges": kept(schema.max_edges)}
            return rb.Graph(inner(schema.nodes), inner(schema.edges), **maxima)
        case rb.HeteroGraph():
            maxima = [{key: kept(most) for key, most in part.items()} for part in (schema.max_nodes, schema.max_edges)]
            return rb.HeteroGraph(inner(schema.nodes), inner(schema.edges), *maxima)
        case rb.Maybe():
            return rb.Maybe(inner(schema.item))
        case rb.OneOf():
            return rb.OneOf(*map(inner, schema.items))
    return schema


def random_value(schema, rng):
    """A value that fits `schema`, in the form that `rb.unpad` gives."""

    def upto(most):
        return int(rng.integers(most + 1))

    def array(shape):
        return (rng.random(shape) * (2 if schema.dtype == bool else 100) // 1 * np.ones(shape)).astype(schema.dtype)

    def stack(item, count):
        return stacked(item, [random_value(item, rng) for _ in range(count)])

    match schema:
        case None:
            return None
        case dict():
            return {key: random_value(member, rng) for key, member in schema.items()}
        case tuple():
            return tuple(random_value(member, rng) for member in schema)
        case rb.Array():
            return array(schema.shape)
        case rb.Ragged():
            return array([upto(n) if axis in schema.axes else n for axis, n in enumerate(schema.max_shape)])
        case rb.Text():
            text = "".join(rng.choice(list("ab é✓"), upto(schema.max_bytes)))
            return text.encode()[: schema.max_bytes].decode(errors="ignore")
        case rb.AnyShape():
            return array([upto(3) for _ in range(upto(3))])
        case rb.Sequence():
            items = [random_value(schema.item, rng) for _ in range(upto(schema.max_length))]
            return stacked(schema.item, items) if schema.stack else items
        case rb.Graph():
            nodes = upto(schema.max_nodes)
            edges = upto(schema.max_edges) if nodes else 0
            features = [random_value(schema.edges, rng) for _ in range(edges)]
            return {
                "nodes": stacked(schema.nodes, [random_value(schema.nodes, rng) for _ in range(nodes)]),
                "edges": None if schema.edges is None else stacked(schema.edges, features),
                "links": rng.integers(max(nodes, 1), size=(edges, 2), dtype=np.int32),
            }
        case rb.HeteroGraph():
            sizes, links = {key: upto(most) for key, most in schema.max_nodes.items()}, {}
            for key, most in schema.max_edges.items():
                ends = sizes[key[0]], sizes[key[2]]
                links[key] = rng.integers(np.maximum(ends, 1), size=(upto(most) * all(ends), 2), dtype=np.int32)
            return {
                "nodes": {key: stack(item, sizes[key]) for key, item in schema.nodes.items()},
                "edges": {key: item and stack(item, len(links[key])) for key, item in schema.edges.items()},
                "links": links,
            }
        case rb.Maybe():
            return random_value(schema.item, rng) if upto(1) else None
        case rb.OneOf():
            which = upto(len(schema.items) - 1)
            return which, random_value(schema.items[which], rng)
    raise TypeError(schema)


def stacked(schema, items):
    if isinstance(schema, rb.Array):
        return np.array(items, schema.dtype).reshape(len(items), *schema.shape)
    if isinstance(schema, dict):
        return {key: stacked(member, [item[key] for item in items]) for key, member in schema.items()}
    if isinstance(schema, tuple):
        return tuple(stacked(member, [item[i] for item in items]) for i, member in enumerate(schema))
    return items


def assert_same(got, expected, path="value"):
    """Equal in nesting, container types, shapes, dtypes and contents."""
    if isinstance(expected, np.ndarray | np.generic):
        assert isinstance(got, np.ndarray | np.generic), f"{path}: {got!r} is no array"
        np.testing.assert_array_equal(got, expected, err_msg=path, strict=True)
        return
    assert type(got) is type(expected), f"{path}: {got!r} != {expected!r}"
    if isinstance(expected, dict):
        assert got.keys() == expected.keys(), path
        for key in expected:
            assert_same(got[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), path
        for i, (a, b) in enumerate(zip(got, expected, strict=True)):
            assert_same(a, b, f"{path}[{i}]")
    else:
        assert got == expected, path


def random_entry(tree, rng, deeper):
    """A dict or list somewhere in JSON-like data, and one of its keys. `rng` is a `random.Random`, and `deeper` the
    chance of going down each level."""
    while True:
        key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        if not (isinstance(tree[key], dict | list) and tree[key] and rng.random() < deeper):
            return tree, key
        tree = tree[key]
