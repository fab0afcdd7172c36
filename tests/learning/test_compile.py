"""`Padded` and `Jagged` under torch.compile and as pytree nodes, against the same functions run eagerly."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import rlbuffers as rb
from tests.learning.helpers import FORMS, padded_of, random_rows

Pair = rb.namedarraytuple("Pair", ["rows", "any key"])


@pytest.fixture(autouse=True)
def fresh_cache():
    torch.compiler.reset()


def assert_same(got, expected):
    (got, got_form), (expected, expected_form) = pytree.tree_flatten(got), pytree.tree_flatten(expected)
    assert got_form == expected_form
    torch.testing.assert_close(got, expected, equal_nan=True)


def check(function, *inputs):
    """The later inputs meet the guards that the first one left."""
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    for each in inputs:
        assert_same(compiled(each), function(each))


def rows(form, lengths, seed=0):
    return form([row.detach() for row in random_rows(lengths, 2, seed=seed)])


def reductions(rows):
    return rb.masked_sum(rows), rb.masked_mean(rows), rb.masked_softmax(rows), rb.masked_log_softmax(rows, fill=-9.0)


def square(axes):
    return rb.Padded(torch.arange(32.0).reshape(2, 4, 4), [[1, 2], [3, 0]] if len(axes) > 1 else [1, 3], axes)


@pytest.mark.parametrize("form", FORMS)
def test_rows_pass_through_and_are_reduced_in_one_graph(form):
    def function(rows):
        values, length = rows
        made = type(rows)(values.nan_to_num() * 2, length)
        return rows.values * 2, rows, made, reductions(rows), rb.masked_mean(made.values, rows, dim=(1, -1))

    check(function, rows(form, [3, 0, 2]), rows(form, [2, 3, 0], 1), rows(form, [4, 1, 0, 5]))


@pytest.mark.parametrize("form", FORMS)
def test_taking_and_choosing_compile_whole(form):
    def function(rows):
        logits = rows.values[..., 0]
        choice = rb.Categorical(
            rb.unpack(logits, rows) if isinstance(rows, rb.Jagged) else rows._replace(values=logits)
        )
        return rb.take(rows, choice.mode), choice.log_prob(choice.mode), choice.entropy()

    check(function, rows(form, [3, 1, 2]))


def test_axes_are_kept_and_guarded():
    def function(p):
        made = rb.Padded(p.values + 1, p.length, p.axes), rb.Padded(p.values, p["length"], axes=list(p.axes))
        return p.mask, rb.masked_sum(p), made, p._replace(values=p.values + 1), p[1:], pytree.tree_map(torch.clone, p)

    check(function, square((0,)), square((1,)), square((0, 1)))


def test_a_plain_mask_compiles():
    check(lambda p: (rb.masked_mean(p.values, p.mask), rb.masked_softmax(p.values, p.mask.float())), square((0,)))


@pytest.mark.parametrize("maximum", [4, None])
def test_within_a_step_and_other_namedarraytuples(maximum):
    schema = {"graph": rb.Graph(rb.Array((1,)), max_nodes=maximum, max_edges=maximum), "any key": rb.Array(())}

    def step(*counts):
        graphs = [{"nodes": np.ones((count, 1)), "links": [[0, count - 1]]} for count in counts]
        observation = rb.collate(schema, [{"graph": graph, "any key": 2} for graph in graphs])
        return rb.to_torch(rb.Step(observation, None, np.ones(2), None, None, None, np.arange(2))._rewound())

    def policy(step):
        nodes = step.observation.graph.nodes
        value = rb.masked_sum(nodes)[:, 0] * step.observation["any key"] + step.prev_reward
        return rb.Decision(Pair(type(nodes)(nodes.values + 1, nodes.length), value), step.observation.graph.links)

    check(policy, step(3, 1), step(2, 4))


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_draws_from_a_step_break_the_graph_and_stay_the_same():
    def draws(step):
        return rb.Categorical(step.observation).sample(step), step.random(2)

    steps = [rb.Step(torch.zeros(9, 5), None, None, None, None, None, torch.arange(9))._rewound() for _ in range(2)]
    assert_same(torch.compile(draws, backend="eager")(steps[0]), draws(steps[1]))


@pytest.mark.parametrize("form", FORMS)
def test_gradients(form):
    inputs = random_rows([3, 0, 2], 2)

    def loss(rows):
        return rb.masked_softmax(rows).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    got, expected = (torch.autograd.grad(function(form(inputs)), inputs) for function in (compiled, loss))
    torch.testing.assert_close(got, expected)


def test_pytrees():
    tree = {"a": square((0, 1)), "b": rb.Jagged(rb.Jagged(torch.ones(3), [1, 2]), [2, 0])}
    members, form = pytree.tree_flatten(tree)
    assert len(members) == 5
    again = pytree.tree_unflatten(members, pytree.treespec_loads(pytree.treespec_dumps(form)))
    assert again["a"].axes == (0, 1) and again["b"].values.offsets.tolist() == [0, 1, 3]
    assert pytree.keystr(pytree.tree_flatten_with_path(tree)[0][3][0]) == "['b'].values.length"
    assert pytree.tree_map(lambda _: 0, tree)["a"].length == 0
    assert pytree.tree_structure(square((0,))) != pytree.tree_structure(square((1,)))
    batched = torch.vmap(rb.masked_sum)(padded_of(random_rows([3, 0, 2])))
    torch.testing.assert_close(batched, rb.masked_sum(padded_of(random_rows([3, 0, 2]))))


@pytest.mark.parametrize("first", ["", "import torch"])
def test_nodes_are_registered_in_either_order_of_imports(first):
    program = f"""{first}
import sys, numpy as np, rlbuffers as rb
assert ("torch" in sys.modules) == {bool(first)}
rows = rb.Padded(np.zeros((1, 2, 2)), [1], axes=1), rb.Jagged([1], [1])
import torch
padded, jagged = torch.utils._pytree.tree_map(torch.as_tensor, rows)
assert padded.axes == (1,) and torch.is_tensor(jagged.length)
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)
