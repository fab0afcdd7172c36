import numpy as np
import pytest
import torch

import rlbuffers as rb
from tests.learning.helpers import assert_same_with_gradients, jagged_of, random_rows

LENGTHS = [3, 0, 1, 4]
PLAIN = {
    rb.masked_sum: lambda row: row.sum(0),
    rb.masked_mean: lambda row: row.sum(0) / max(len(row), 1),
    rb.masked_softmax: lambda row: torch.cat([row.softmax(0), row.new_zeros(4 - len(row), 2)]),
    rb.masked_log_softmax: lambda row: torch.cat([row.log_softmax(0), row.new_zeros(4 - len(row), 2)]),
}


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("masked", PLAIN)
def test_values_and_gradients_match_the_rows_alone(masked, junk):
    rng = np.random.default_rng(0)
    padded = rb.Padded(torch.tensor(rng.normal(1000, 2, (4, 4, 2))), LENGTHS)
    padded.values[~padded.mask] = junk
    values = padded.values.requires_grad_()
    expected = torch.stack([PLAIN[masked](row[:n]) for row, n in zip(values, LENGTHS, strict=True)])
    weights = torch.tensor(rng.normal(size=expected.shape))
    gradient = torch.autograd.grad(expected, values, weights)
    for got in (masked(padded), masked(values, padded.mask.numpy()), masked(values, padded, dim=np.int64(-2))):
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(torch.autograd.grad(got, values, weights), gradient)
    np.testing.assert_allclose(masked(rb.to_numpy(padded)), expected.detach().numpy())


@pytest.mark.parametrize("convert", [rb.to_numpy, rb.to_torch])
def test_other_axes_widths_and_dtypes(convert):
    square = convert(rb.Padded(np.arange(9).reshape(1, 3, 3), [[2, 1]], axes=(0, 1)))
    assert rb.masked_mean(square).tolist() == [1.5]
    assert rb.masked_sum(square, dim=(0, 1, 2)) == 3
    empty = convert(rb.Padded(np.zeros((2, 0)), [0, 0]))
    assert rb.masked_mean(empty).tolist() == [0, 0] and rb.masked_softmax(empty).shape == (2, 0)
    halves = convert(rb.Padded(np.full((1, 4), 60000, "float16"), [4]))
    mean = rb.masked_mean(halves)
    assert mean.tolist() == [60000] and mean.dtype == halves.values.dtype


def test_bad_arguments():
    values = np.zeros((2, 3))
    for arguments in ((values,), (values, np.ones(3)), (rb.Padded(values, [1, 1]), 1)):
        with pytest.raises(rb.SchemaError):
            rb.masked_sum(*arguments)
    with pytest.raises(rb.ConfigError, match="dim must name"):
        rb.masked_sum(values, values, dim=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_log_probabilities_can_be_filled_so_that_nothing_illegal_is_chosen(dtype, fill):
    logits = torch.tensor([[1.0, 3.0, np.nan], [9.0, 2.0, 9.0]], dtype=dtype, requires_grad=True)
    mask = torch.tensor([[True, True, False], [False, True, False]])
    filled = rb.masked_log_softmax(logits, mask, fill=fill)
    assert filled.dtype == dtype and filled.argmax(-1).tolist() == [1, 1]
    assert torch.equal(filled[mask], rb.masked_log_softmax(logits, mask)[mask])
    distribution = torch.distributions.Categorical(logits=filled.float())
    assert not distribution.probs[~mask].any()
    (distribution.entropy() + distribution.log_prob(torch.tensor([0, 1]))).sum().backward()
    assert logits.grad.isfinite().all() and not logits.grad[~mask].any()
    assert rb.masked_log_softmax(logits.detach().numpy(), mask.numpy(), fill=fill).argmax(-1).tolist() == [1, 1]
    with pytest.raises(rb.ConfigError, match="fill must be a number"):
        rb.masked_log_softmax(logits, mask, fill="-inf")


def test_an_additive_mask_is_refused():
    with pytest.raises(rb.SchemaError, match=r"additive mask.*mask == 0"):
        rb.masked_log_softmax(np.array([1.0, 2, 3]), np.array([0, -np.inf, 0]))


@pytest.mark.parametrize("dim", [None, 2, -1, (2, 3), (0, 2), (0, 1, 2, 3)])
@pytest.mark.parametrize("masked", PLAIN)
def test_a_jagged_gives_what_its_padded_rows_give(masked, dim):
    rows = random_rows([3, 0, 1, 4, 2, 0], 2)
    jagged = jagged_of([1000 + row for row in rows]).reshape(2, 3)
    padded = jagged.padded()
    expected = masked(padded, dim=dim)
    expected = expected[padded.mask] if expected.shape[:3] == padded.mask.shape else expected
    for got in (masked(jagged, dim=dim), masked(jagged.values, rb.to_numpy(jagged), dim)):
        assert_same_with_gradients(got, expected, rows)
    np.testing.assert_allclose(masked(rb.to_numpy(jagged), dim=dim), expected.detach().numpy())


@pytest.mark.parametrize("convert", [rb.to_numpy, rb.to_torch])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32"])
@pytest.mark.parametrize("lengths", [[300, 0], [0, 0], []])
def test_a_jagged_keeps_the_dtypes_of_a_padded(convert, dtype, lengths):
    jagged = convert(rb.Jagged(np.full(sum(lengths), 100).astype(dtype), np.array(lengths, "int32")))
    for masked in (rb.masked_sum, rb.masked_mean):
        got, expected = masked(jagged), masked(jagged.padded())
        assert got.dtype == expected.dtype and got.tolist() == expected.tolist()
    assert rb.masked_softmax(jagged).shape == jagged.values.shape


def test_a_long_row_keeps_its_digits():
    assert rb.masked_mean(rb.Jagged(torch.full((10**6,), 0.1), [10**6])).item() == pytest.approx(0.1, rel=1e-6)


def test_bad_arguments_with_a_jagged():
    jagged = rb.Jagged(np.zeros(3), [1, 2])
    with pytest.raises(rb.ConfigError, match="do not line up"):
        rb.masked_sum(jagged, dim=0)
    with pytest.raises(rb.SchemaError, match="add up to 3"):
        rb.masked_sum(np.zeros(4), jagged)
    with pytest.raises(rb.SchemaError, match="needs one array"):
        rb.masked_sum(rb.Jagged(jagged, [2]))
