import pickle
import sys

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.core.tree import leaves
from rlbuffers.interop.tensordict import TAG, from_tensordict, to_tensordict
from tests.random_schemas import assert_same, random_schema, random_value

tensordict = pytest.importorskip("tensordict")
TensorDict = tensordict.TensorDict

SCHEMA = {
    "position": rb.Array((3,), "float32"),
    "grid": rb.Ragged((3, 4), "int64", axes=(1,), pad=-1),
    "note": rb.Text(8),
    "map": rb.Graph(rb.Array((2,), "float32"), None, max_nodes=4, max_edges=5),
    "score": rb.Maybe(rb.Array((), "float32")),
    "nothing": None,
    "empty": {},
}


def filled(schema, shape=(3, 2), seed=0):
    rng, buffer = np.random.default_rng(seed), rb.allocate(schema, shape)
    values = [[random_value(schema, rng) for _ in range(shape[1])] for _ in range(shape[0])]
    for t, b in np.ndindex(shape):
        buffer[t, b] = values[t][b]
    return buffer, values


def addresses(tree):
    return [leaf.data_ptr() if torch.is_tensor(leaf) else leaf.ctypes.data for leaf in leaves(tree)]


@pytest.mark.parametrize("seed", range(60))
def test_any_schema_goes_there_and_back_in_the_same_memory(seed):
    schema = {"field": random_schema(np.random.default_rng(seed))}
    buffer, values = filled(schema, seed=seed)
    converted, bare = to_tensordict(buffer), to_tensordict(buffer, tensors_only=True)
    assert converted.batch_size == bare.batch_size == (3, 2)
    assert [tensor.data_ptr() for tensor in bare.values(True, True)] == addresses(buffer)
    for back in (from_tensordict(converted), from_tensordict(bare, schema)):
        assert addresses(back) == addresses(buffer)
        assert_same(rb.unpad(back), values)
    assert_same(rb.unpad(from_tensordict(converted[1:, 0])), [row[0] for row in values[1:]])
    assert_same(rb.unpad(from_tensordict(to_tensordict(buffer[2, 1]))), values[2][1])


def written(td):
    other = td.clone()
    other[0] = td[2]
    return other


OPERATIONS = {
    "mask": (lambda td: td[torch.tensor([True, False, True])], lambda v: [v[0], v[2]]),
    "gather": (lambda td: td[torch.tensor([2, 2, 0])], lambda v: [v[2], v[2], v[0]]),
    "no rows": (lambda td: td[:0], lambda v: []),
    "reshape": (lambda td: td.reshape(-1), lambda v: [x for row in v for x in row]),
    "permute": (lambda td: td.permute(1, 0), lambda v: [list(column) for column in zip(*v, strict=True)]),
    "stack": (lambda td: torch.stack([td[2], td[0]]), lambda v: [v[2], v[0]]),
    "lazy stack": (lambda td: tensordict.lazy_stack([td[2], td[0]]), lambda v: [v[2], v[0]]),
    "cat": (lambda td: torch.cat([td, td[:1]]), lambda v: v + v[:1]),
    "write": (written, lambda v: [v[2], *v[1:]]),
    "clone": (lambda td: td.clone().to("cpu").contiguous(), lambda v: v),
    "pickle": (lambda td: pickle.loads(pickle.dumps(td)), lambda v: v),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_fields_keep_their_kind_through_tensordicts_operations(name):
    buffer, values = filled(SCHEMA)
    operation, model = OPERATIONS[name]
    assert_same(rb.unpad(from_tensordict(operation(to_tensordict(buffer)))), model(values))


def test_a_saved_tensordict_comes_back(tmp_path):
    buffer, values = filled(SCHEMA)
    to_tensordict(buffer).memmap(tmp_path)
    assert_same(rb.unpad(from_tensordict(TensorDict.load_memmap(tmp_path))), values)


def test_writes_on_either_side_reach_the_other_and_are_checked():
    buffer, values = filled(SCHEMA)
    converted = to_tensordict(buffer)
    converted["position"][1, 1] = 7
    assert buffer.position[1, 1].tolist() == [7, 7, 7]
    back = from_tensordict(converted)
    back[0, 0] = {**values[2][1], "grid": np.ones((3, 1), int), "note": "né"}
    assert rb.unpad(buffer.note[0, 0]) == "né"
    assert converted["grid", "values"][0, 0, 0].tolist() == [1, -1, -1, -1]
    assert back.grid.mask[0, 0].tolist() == [True, False, False, False]
    with pytest.raises(rb.SchemaError, match="note: got 9 bytes"):
        back[0, 0] = {**values[2][1], "note": "123456789"}


def test_names_that_are_tensordicts_methods_or_look_like_other_fields():
    names = ["keys", "values", "items", "shape", "device", "batch_size", "get", "to", "data", "names", "a.b", "_x", ""]
    number = rb.Array((), "int64")
    schema = {name: rb.Ragged((3,), "int64") if i % 2 else number for i, name in enumerate(names)}
    schema |= {"like padded": {"values": rb.Array((3,), "int64"), "length": number}, "like tuple": {"item0": number}}
    schema |= {"numbered": {3: number, 1: rb.Text(3)}, "long": (number,) * 12}
    buffer, values = filled(schema)
    converted = to_tensordict(buffer)
    assert converted.shape == (3, 2) and converted["keys"].data_ptr() == buffer["keys"].ctypes.data
    assert_same(rb.unpad(from_tensordict(converted)), values)


class Percent(rb.CustomField):
    storage = rb.Array((), "uint8")

    def encode(self, value):
        return int(value.removesuffix("%"))

    def decode(self, stored):
        return f"{stored}%"


def test_entries_may_be_added_and_removed_beside_a_custom_field():
    buffer = rb.allocate({"charge": Percent(), "x": rb.Array()}, 1)
    buffer[0] = {"charge": "40%", "x": 1}
    converted = to_tensordict(buffer).exclude("x").set("y", torch.tensor([5]))
    assert rb.unpad(from_tensordict(converted)) == [{"charge": "40%", "y": 5}]


def test_a_padded_made_by_hand_keeps_its_axes_and_its_gradients():
    values = torch.ones(2, 3, 4, requires_grad=True)
    nest = {
        "a": rb.Padded(values, torch.tensor([1, 4]), axes=(1,)),
        "b": rb.Padded({"x": values[:, 0], "y": (values[:, 1],)}, torch.tensor([2, 0])),
    }
    back = from_tensordict(to_tensordict(nest))
    assert back.a.values is values and back.a.mask.sum() == 5 and back.b.mask.sum() == 2
    assert rb.unpad(back[0])["a"].shape == (3, 1)
    assert rb.unpad(back[0])["b"] == [{"x": 1, "y": (1,)}] * 2


def test_rollouts_and_trimmed_minibatches():
    with rb.SerialSampler("CartPole-v1", None, rb.BatchSpec(4, 2), seed=0) as sampler:
        rollout = sampler.collect()
    converted = to_tensordict({"samples": rollout.samples, "advantage": np.zeros((4, 2))})
    assert converted.batch_size == (4, 2) and converted["samples", "state"] is None
    assert_same(rb.unpad(from_tensordict(converted).samples), rb.unpad(rollout.samples))
    with pytest.raises(rb.SchemaError, match="Give its samples"):
        to_tensordict(rollout)

    buffer = rb.allocate({"note": rb.Text(50)}, (1, 2))
    buffer[0] = [{"note": "ab"}, {"note": "c"}]
    converted = to_tensordict(next(iter(rb.minibatches(buffer, 2, trim=True))))
    assert converted["note", "values"].shape == (2, 2)
    assert sorted(rb.unpad(from_tensordict(converted).note)) == ["ab", "c"]


def test_batch_sizes():
    nest = {"a": np.zeros((4, 2, 3)), "b": np.zeros((4, 2, 3, 5))}
    assert to_tensordict(nest).batch_size == (4, 2, 3)
    assert to_tensordict(nest, batch_dims=1).batch_size == (4,)
    assert to_tensordict({"a": np.zeros(2), "b": np.zeros(3)}).batch_size == ()
    buffer, values = filled(SCHEMA)
    assert to_tensordict(rb.allocate({"a": rb.Array((3,))}, (4, 2))).batch_size == (4, 2)
    assert rb.unpad(from_tensordict(to_tensordict(buffer, batch_dims=1)).note) == [
        [v["note"] for v in row] for row in values
    ]
    with pytest.raises(rb.ConfigError, match=r"share are \(3, 2\)"):
        to_tensordict(buffer, batch_dims=3)


def test_a_tensordict_from_elsewhere_feeds_a_table():
    source = TensorDict({"x": torch.arange(6.0).reshape(3, 2), "next": {"done": torch.ones(3, dtype=bool)}}, [3])
    buffer = from_tensordict(source)
    assert buffer.x is source["x"]
    table = rb.Table({"x": rb.Array((2,)), "next": {"done": rb.Array((), bool)}}, 8)
    assert table.get(table.extend(buffer)).x.tolist() == source["x"].tolist()
    assert from_tensordict(source.to(torch.bfloat16))[1].x.dtype == torch.bfloat16


def test_what_does_not_fit_is_named():
    def fresh():
        return to_tensordict(filled(SCHEMA)[0])

    def ragged(pad):
        return to_tensordict(rb.allocate({"x": rb.Ragged((2,), pad=pad)}, 1))

    cases = [
        (fresh().exclude(("map", "links")), None, "map: has the entries"),
        (fresh().set(("note", "length"), torch.zeros(3, 2)), None, "note.length: got float32"),
        (fresh().set(("note", "values"), torch.zeros(3, 2, 9, dtype=torch.uint8)), None, "note.values: got the shape"),
        (fresh().set_non_tensor("name", "x"), None, "name: .* no tensor"),
        (fresh().set_non_tensor(TAG, "{"), None, "cannot be read"),
        (torch.stack([ragged(0), ragged(1)]), None, "x: its rows came from different schemas"),
        (fresh(), {**SCHEMA, "position": rb.Array((4,))}, "position: got the shape"),
        (fresh(), {**SCHEMA, "position": rb.Array(())}, "leading axes differ"),
        (fresh(), {**SCHEMA, "position": rb.Text(3)}, "position: .* has a group"),
        (fresh(), {**SCHEMA, "note": rb.Array()}, "note: .* has an array"),
        ({"x": torch.zeros(1)}, None, "Give a TensorDict"),
    ]
    for source, schema, message in cases:
        with pytest.raises(rb.SchemaError, match=message):
            from_tensordict(source, schema)
    packed = rb.pack(filled(SCHEMA)[0].note)
    for tree, message in [(np.zeros(2), "dict of arrays"), ({TAG: np.zeros(1)}, "taken"), ({"p": packed}, "p: a Pack")]:
        with pytest.raises(rb.SchemaError, match=message):
            to_tensordict(tree)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensordict", None)
    with pytest.raises(rb.MissingExtraError, match=r"rlbuffers\[tensordict\]"):
        to_tensordict({})


def test_tensors_only_that_is_no_bool_is_told():
    with pytest.warns(RuntimeWarning, match="tensors_only must be True or False.* counts as True"):
        to_tensordict(rb.allocate(SCHEMA, 2), tensors_only="no")
