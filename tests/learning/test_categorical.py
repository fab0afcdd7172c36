import math

import numpy as np
import pytest
import torch

import rlbuffers as rb
from tests.learning.helpers import FORMS, assert_same_with_gradients, jagged_of, padded_of, random_rows, rows_of

LENGTHS = [3, 0, 1, 6, 2, 0]


def step_of(keys):
    return rb.Step(None, None, None, None, None, None, torch.as_tensor(keys))


def keys_of(*shape):
    return np.random.default_rng(1).integers(-(2**63), 2**63, shape)


def one_row(logits, legal, action):
    """The log-probability of `action`, the entropy and the mode."""
    places = legal.nonzero()[:, 0].tolist()
    if not places:
        assert action == -1
        return logits.new_zeros(()), logits.new_zeros(()), torch.tensor(-1)
    log_p = logits[places].log_softmax(0)
    return log_p[places.index(action)], -(log_p.exp() * log_p).sum(), torch.tensor(places[log_p.argmax()])


def check_against_loop(distribution, logits, legal, inputs, flatten=lambda result: result):
    for action in (distribution.sample(), distribution.mode):
        results = [one_row(*row) for row in zip(logits, legal, flatten(action).tolist(), strict=True)]
        log_prob, entropy, mode = map(torch.stack, zip(*results, strict=True))
        assert_same_with_gradients(flatten(distribution.log_prob(action)), log_prob, inputs)
        assert_same_with_gradients(flatten(distribution.entropy()), entropy, inputs)
        assert torch.equal(flatten(distribution.mode), mode)


@pytest.mark.parametrize("way", ["none", "values", "jagged", "padded", "infinite"])
@pytest.mark.parametrize("form", FORMS)
def test_a_rows_entries_are_its_choices(form, way):
    rows = random_rows(LENGTHS)
    legal = [row.detach() > (-9 if way == "none" else 0) for row in random_rows(LENGTHS, seed=3)]
    masks = {"values": form(legal).values, "jagged": jagged_of(legal), "padded": padded_of(legal, spare=5)}
    junk = -math.inf if way == "infinite" else math.nan
    logits = form([row.where(keep, junk) for row, keep in zip(rows, legal, strict=True)])
    check_against_loop(rb.Categorical(logits, masks.get(way)), rows, legal, rows)


@pytest.mark.parametrize("masked", [False, True])
def test_plain_logits(masked):
    (logits,) = random_rows([20], 3)
    legal = random_rows([20], 3, seed=1)[0] > (0 if masked else -9)
    check_against_loop(rb.Categorical(logits, legal.numpy().astype("int8") if masked else None), logits, legal, logits)
    check_against_loop(rb.Categorical(logits.where(legal, -math.inf)), logits, legal, logits)


@pytest.mark.parametrize("form", FORMS)
def test_each_entry_is_a_distribution(form):
    rows = random_rows(LENGTHS, 3)
    legal = [row.detach() > 0 for row in random_rows(LENGTHS, 3, seed=1)]
    distribution = rb.Categorical(form(rows), form(legal))
    check_against_loop(distribution, torch.cat(rows), torch.cat(legal), rows, lambda got: torch.cat(rows_of(got)))
    action = distribution.sample()
    expected = distribution.log_prob(action)
    assert type(action) is type(expected) is type(form(rows)) and action.length.tolist() == LENGTHS
    assert isinstance(action, rb.Jagged) or not (action.values[~action.mask].any() or expected.values.isnan().any())
    for other in (jagged_of(rows_of(action)), padded_of(rows_of(action), spare=9), action.values):
        assert torch.equal(distribution.log_prob(other).values, expected.values)
    with pytest.raises(rb.SchemaError, match="differ in length"):
        distribution.log_prob(jagged_of(rows_of(action)[::-1]))


@pytest.mark.parametrize("inner", FORMS)
@pytest.mark.parametrize("padded", [False, True])
def test_each_entry_may_have_its_own_number_of_choices(inner, padded):
    rows = random_rows(LENGTHS)
    logits = rb.Jagged(inner(rows), [2, 0, 4])
    distribution = rb.Categorical(logits.padded() if padded else logits)
    check_against_loop(distribution, rows, [row > -9 for row in rows], rows, lambda got: torch.cat(rows_of(got)))
    step = step_of(keys_of(3))
    assert (
        rb.unpad(distribution.sample(step))[2].tolist()
        == rb.Categorical(logits[2:]).sample(step_of(keys_of(3)[2:])).values.tolist()
    )


@pytest.mark.parametrize("with_step", [False, True])
@pytest.mark.parametrize("form", ["plain", "rows", "entries"])
def test_draws_follow_the_probabilities_and_are_independent(form, with_step):
    n, p = 10_000, torch.tensor([0.5, 0.0, 0.2, 0.3])
    logits, legal = p.log().nan_to_num(neginf=9.0).repeat(n, 2, 1), (p > 0).repeat(n, 2, 1)
    if form == "rows":
        logits, legal = rb.Jagged(logits.flatten(), torch.full((n, 2), 4)), legal.flatten()
    elif form == "entries":
        logits, legal = rb.Jagged(logits.flatten(0, 1), torch.full((n,), 2)), legal.flatten(0, 1)
    torch.manual_seed(0)
    distribution, step = rb.Categorical(logits, legal), step_of(keys_of(n)) if with_step else None
    first, second = (distribution.sample(step) for _ in range(2))
    first, second = (draw.values.view(n, 2) if form == "entries" else draw for draw in (first, second))
    for a, b in ((first[:, 0], first[:, 1]), (first[:, 0], second[:, 0])):
        joint = torch.bincount(4 * a + b, minlength=16).view(4, 4) / n
        assert (joint - p[:, None] * p).abs().max() < 0.02 and not joint[1].any() and not joint[:, 1].any()


@pytest.mark.parametrize("agents", [(), (2,)])
@pytest.mark.parametrize("trailing", [(), (5,)])
def test_draws_depend_neither_on_the_batch_nor_on_the_form(trailing, agents):
    lengths = np.random.default_rng(0).integers(0, 9, 24)
    logits = jagged_of(random_rows(lengths, *trailing)).reshape(-1, *agents)
    keys = keys_of(logits.shape[0])

    def draws(logits, keys):
        action = rb.Categorical(logits).sample(step_of(keys))
        return rb.pack(action).values.tolist() if trailing else action.reshape(-1).tolist()

    expected = draws(logits, keys)
    assert draws(logits.padded(20), keys) == draws(rb.to_numpy(logits), keys) == expected != draws(logits, keys + 1)
    for form in (lambda rows: rows, rb.Jagged.padded):
        alone = [draws(form(logits[i : i + 1]), keys[i : i + 1]) for i in range(len(keys))]
        assert [action for row in alone for action in row] == expected


def test_plain_logits_take_one_call_of_the_steps_uniforms():
    logits, step, twin = torch.randn(50, 3, 4), step_of(keys_of(50)), step_of(keys_of(50))
    expected = (logits - (-twin.random(12).view(50, 3, 4).log()).log()).argmax(-1)
    assert torch.equal(rb.Categorical(logits).sample(step), expected)
    assert torch.equal(step.random(), twin.random())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", FORMS)
def test_extreme_logits_and_illegal_actions_leave_gradients_finite(form, dtype):
    most = torch.finfo(dtype).max
    rows = [torch.tensor(row, dtype=dtype, requires_grad=True) for row in ([most, -most], [-math.inf], [0, -math.inf])]
    distribution = rb.Categorical(form(rows))
    assert distribution.sample().tolist() == [0, -1, 0]
    log_prob = distribution.log_prob([0, -1, 1])
    assert log_prob.tolist() == [0, 0, -math.inf] and log_prob.dtype == dtype
    (log_prob.exp() + 8 * distribution.entropy()).sum().backward()
    assert all(row.grad.isfinite().all() for row in rows)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_logits_masked_with_the_lowest_float_leave_gradients_finite(dtype):
    logits = torch.tensor([[1.0, torch.finfo(dtype).min, 2.0]], dtype=dtype, requires_grad=True)
    (8 * rb.Categorical(logits).entropy()).sum().backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("form", FORMS)
def test_a_legal_nan_shows_in_the_log_probability(form):
    distribution = rb.Categorical(form([torch.tensor([-math.inf, math.nan, 1.0])]))
    assert distribution.log_prob([2]).isnan().all()


def test_no_choices_at_all():
    values = torch.zeros(2, 0, requires_grad=True)
    for logits in (values, rb.Padded(values, [0, 0]), rb.Jagged(values.flatten(), [0, 0])):
        distribution = rb.Categorical(logits)
        assert distribution.sample(step_of([1, 2])).tolist() == distribution.mode.tolist() == [-1, -1]
        assert distribution.log_prob([-1, -1]).tolist() == distribution.entropy().tolist() == [0, 0]
        distribution.entropy().sum().backward()


def test_one_long_row_does_not_widen_the_others():
    length = torch.ones(200_000, dtype=int)
    length[0] = 200_000  # padded, the logits would take 160 GB
    logits = rb.Jagged(torch.zeros(int(length.sum())), length)
    distribution = rb.Categorical(logits)
    action = distribution.sample(step_of(keys_of(len(length))))
    assert distribution.log_prob(action)[0].item() == pytest.approx(-math.log(200_000))
    assert rb.take(logits, action).shape == rb.masked_mean(logits).shape == length.shape


def test_bad_arguments():
    logits = torch.zeros(2, 3)
    padded = rb.Padded(logits, [2, 3])
    for call, message in [
        (lambda: rb.Categorical(logits.long()), "Give floats"),
        (lambda: rb.Categorical({"a": logits}), "Give one array"),
        (lambda: rb.Categorical(rb.Jagged(torch.zeros(2, 3, 4), [2])), "one row of logits"),
        (lambda: rb.Categorical(logits, torch.ones(2)), "Give the same shape"),
        (lambda: rb.Categorical(logits, padded), "for plain logits"),
        (lambda: rb.Categorical(logits, logits - math.inf), "additive"),
        (lambda: rb.Categorical(logits).sample(step_of([1])), "the logits have"),
        (lambda: rb.Categorical(logits).sample((4,)), "the policy's step"),
        (lambda: rb.Categorical(logits).log_prob([0, -1]), "got -1"),
        (lambda: rb.Categorical(logits).log_prob([[0], [0]]), "one index for each"),
        (lambda: rb.Categorical(logits).log_prob([0.5, 0]), "integers"),
        (lambda: rb.Categorical(padded).log_prob([2, 2]), "for a row of 2"),
        (lambda: rb.Categorical(padded.jagged()).log_prob([2, 2]), "for a row of 2"),
    ]:
        with pytest.raises(rb.SchemaError, match=message):
            call()


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_a_legal_logit_that_is_not_finite_is_refused(bad):
    logits = torch.tensor([[1.0, bad, 2.0]])
    for form in (logits, rb.Padded(logits, [3]), rb.Jagged(logits[0], [3])):
        for draw in (rb.Categorical.sample, rb.Categorical.mode.fget):
            with pytest.raises(rb.SchemaError, match="NaN or"):
                draw(rb.Categorical(form))
    assert rb.Categorical(logits, torch.tensor([[True, False, True]])).mode.tolist() == [2]


def test_a_mask_may_change_once_the_distribution_is_made():
    mask = torch.tensor([[True, True, False]])
    choice = rb.Categorical(torch.zeros(1, 3), mask)
    mask[0] = torch.tensor([False, False, True])
    assert choice.mode.tolist() == [0] and choice.log_prob(torch.tensor([1])).item() == pytest.approx(-math.log(2))
