"""A schema that is too large, or holds itself, is refused at once and with the library's own errors."""

import itertools
import json
import random

import pytest
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.schema.limits import MAX_DEPTH, MAX_FIELDS, MAX_JSON_BYTES, MAX_RANK
from rlbuffers.schema.serialize import schema_from_data
from tests.random_schemas import random_entry

ONE = rb.Array((), "int64")
WRAPPERS = {
    "dict": (lambda s: {"a": s}, lambda v: {"a": v}),
    "numbered dict": (lambda s: {0: s}, lambda v: {0: v}),
    "tuple": (lambda s: (s,), lambda v: (v,)),
    "Maybe": (rb.Maybe, lambda v: v),
    "OneOf": (rb.OneOf, lambda v: (0, v)),
    "Sequence": (lambda s: rb.Sequence(s, 1), lambda v: [v]),
}


def nested(wrap, core, levels):
    for _ in range(levels):
        core = wrap(core)
    return core


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_deepest_schema_works_and_one_level_more_is_refused(name):
    wrap, wrap_value = WRAPPERS[name]
    schema, value = nested(wrap, ONE, MAX_DEPTH - 1), nested(wrap_value, 7, MAX_DEPTH - 1)
    buffer = rb.allocate(rb.schema_from_json(rb.schema_to_json(schema)), 1)
    buffer[0] = value
    assert rb.unpad(buffer[0]) == value
    with pytest.raises(rb.SchemaError, match="more than 32 levels"):
        rb.allocate(wrap(schema), 1)


def test_what_holds_itself():
    class Loop(rb.CustomField):
        @property
        def storage(self):
            return {"again": self}

    cycle, ring, space = {}, [], spaces.Dict()
    cycle.update(a=cycle, b=cycle)
    ring += [ring, ring]
    space.spaces["a"] = space
    attempts = [
        lambda: rb.allocate(cycle, 1),
        lambda: rb.allocate(Loop(), 1),
        lambda: rb.allocate({"a": Loop()}, 1),
        lambda: rb.Sequence(cycle, 1),
        lambda: rb.schema_to_json(cycle),
        lambda: schema_from_data(cycle),
        lambda: rb.schema_from_examples([cycle]),
        lambda: rb.schema_from_examples([ring]),
        lambda: rb.schema_from_space(space),
        lambda: rb.SerialSampler("CartPole-v1", None, rb.BatchSpec(1, 1), schema={"state": cycle}),
        lambda: rb.SerialSampler("CartPole-v1", lambda step: rb.Decision(0, cycle), rb.BatchSpec(1, 1)),
    ]
    for attempt in attempts:
        with pytest.raises(rb.SchemaError, match="or holds itself"):
            attempt()


def test_too_many_fields_however_they_come():
    assert len(rb.allocate(dict.fromkeys(range(MAX_FIELDS - 1), ONE), 1)) == MAX_FIELDS - 1
    attempts = [
        lambda: rb.allocate(dict.fromkeys(range(MAX_FIELDS), ONE), 1),
        lambda: rb.allocate(nested(lambda s: (s, s, s), ONE, 30), 1),
        lambda: nested(lambda s: rb.OneOf(s, s), ONE, 30),
        lambda: nested(lambda s: rb.Graph(s, s, max_nodes=1, max_edges=1), {str(i): ONE for i in range(600)}, 8),
        lambda: rb.schema_from_space(nested(lambda s: spaces.Tuple([s, s]), spaces.Discrete(2), 30)),
        lambda: rb.schema_from_json(json.dumps([None] * 20_000)),
    ]
    for attempt in attempts:
        with pytest.raises(rb.SchemaError, match="more than 10,000 fields"):
            attempt()


@pytest.mark.parametrize("levels", [40, 900, 200_000])
def test_deep_json(levels):
    for opening, closing in (("[", "]"), ('{"a":', "}"), ('{"type": "Maybe", "item":', "}")):
        with pytest.raises(rb.SchemaError, match=r"levels deep|not readable JSON"):
            rb.schema_from_json(opening * levels + "null" + closing * levels)


def test_long_json_and_many_axes():
    with pytest.raises(rb.SchemaError, match="limit is 16,777,216"):
        rb.schema_from_json(" " * MAX_JSON_BYTES + "null")
    with pytest.raises(rb.SchemaError, match="axes"):
        rb.Array(itertools.repeat(1))
    with pytest.raises(rb.SchemaError, match="with its leading ones"):
        rb.allocate(rb.Array([1] * MAX_RANK), 1)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("schema", "shape"),
    [
        (rb.Array([2**31 - 1] * 3), 1),
        (rb.Array([0, *[2**31 - 1] * 3]), 1),
        (rb.Array((2**30, 2**30), "uint8"), 16),  # 2**64, which wraps to 0
        (rb.Array(0), 10**30),
        (rb.Text(8), (10**5000, 2)),
        (rb.Sequence(rb.Ragged(2**31 - 1, "float64"), 2**31 - 1), 0),
        (rb.Array(2**20), 2**30),
    ],
    ids=range(7),
)
def test_sizes_that_overflow(schema, shape, shared):
    with pytest.raises(rb.MemoryLimitError, match="Lower the leading sizes"):
        rb.allocate(schema, shape, shared=shared)


def test_damaged_json_gives_only_the_librarys_errors():
    graph = rb.Graph({"x": rb.Array(2)}, ONE, max_nodes=3, max_edges=4)
    parts = rb.Ragged((3, 2), pad=float("nan")), rb.OneOf(rb.Text(3), graph), {1: rb.AnyShape(4, 2)}
    text, rng = rb.schema_to_json({"a": rb.Sequence(rb.Maybe(parts), 2)}), random.Random(0)
    junk = [
        None,
        -1,
        2**31 - 1,
        10**400,
        1e308,
        True,
        "",
        "Record",
        "CustomField",
        "dict",
        "V9",
        [],
        [[]],
        {},
        [0] * 99,
    ]
    junk += [{"type": name} for name in (*rb.schema.Field.types, "float", "dict")] + [
        {"type": "float", "value": 10**400}
    ]
    refused = 0
    for _ in range(1500):
        node, key = random_entry(data := json.loads(text), rng, 0.9)
        node[key] = rng.choice(junk)
        try:
            rb.allocate(rb.schema_from_json(json.dumps(data)), 0)
        except rb.RLBuffersError:
            refused += 1
    assert refused > 1000
