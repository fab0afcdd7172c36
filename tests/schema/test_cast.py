"""Floats may round, and nothing else may change, at the edges of every dtype."""

import math

import numpy as np
import pytest
import torch

import rlbuffers as rb

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]
WHOLE = sorted(
    {s * 2**n + d for s in (1, -1) for n in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for d in (-1, 0, 1)}
)
REAL = [0.5, -0.5, 1e-50, 65504.0, 65520.0, 3.4e38, 3.5e38, 1e308, math.inf, -math.inf, math.nan, *map(float, WHOLE)]


def edges(dtype):
    if dtype == "bool":
        return [np.False_, np.True_]
    if dtype in INTEGERS:
        return [np.dtype(dtype).type(n) for n in WHOLE if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max]
    with np.errstate(over="ignore"):
        return list(np.array(REAL).astype(dtype))


def expected(number, dtype):
    """What a field holds for a Python number, or None if it must refuse it."""
    if dtype == "bool":
        return number if number in (0, 1) else None
    if dtype in INTEGERS:
        fits = math.isfinite(number) and number == int(number) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
        return number if fits else None
    with np.errstate(over="ignore"):
        rounded = np.dtype(dtype).type(float(number)).item().real
    if isinstance(number, int):
        return number if rounded == number and -(2**63) <= number < 2**64 else None
    return None if math.isinf(rounded) and not math.isinf(number) else rounded


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_edge_of_every_dtype(dtype):
    scalar, ragged = rb.allocate({"x": rb.Array((), dtype)}, 1), rb.allocate({"x": rb.Ragged(2, dtype)}, 1)
    for value in [*WHOLE, *REAL, True, *(edge for source in ["bool", *INTEGERS, *FLOATS] for edge in edges(source))]:
        right = expected(value.item() if isinstance(value, np.generic) else value, dtype)
        for buffer, index, given in (
            (scalar, 0, value),
            (ragged, 0, np.array([value])),
            (scalar, ..., np.array([value])),
        ):
            if right is None:
                with pytest.raises(rb.SchemaError, match=r"^x: got"):
                    buffer[index] = {"x": given}
            else:
                buffer[index] = {"x": given}
                got = rb.unpad(buffer[0])["x"].item()
                assert got == right or (got != got and right != right), (value, type(value))


def stored(field, value):
    buffer = rb.allocate({"x": field}, 1)
    buffer[0] = {"x": value}
    return rb.unpad(buffer[0])["x"].tolist()


def test_a_first_integer_reward_does_not_make_the_field_whole():
    assert stored(rb.schema_from_examples([0, 0.5]), 0.5) == 0.5


@pytest.mark.parametrize(
    ("value", "dtype"),
    [([1, 2**63 + 1], "uint64"), ([2**53 + 1, 1.0], "int64"), ([np.int64(-1), np.uint64(2**53 + 1)], "int64")],
)
def test_numpy_does_not_round_a_mixed_list(value, dtype):
    assert stored(rb.Array(2, dtype), value) == [int(v) for v in value]
    assert stored(rb.Array(2, dtype), np.array(value, object)) == [int(v) for v in value]


@pytest.mark.parametrize(
    "value",
    [[2**53 + 1, 0.5], [2**53 + 1, math.nan], [1j, 0], ["1", "2"], [None, 1], np.ma.array([1, 2], mask=[0, 1])],
)
def test_what_would_change_is_refused(value):
    with pytest.raises(rb.SchemaError, match=r"^x: got"):
        stored(rb.Array(2, "float64"), value)


@pytest.mark.parametrize(
    "value",
    [
        np.array([1, 2], ">i4"),
        np.array([2, 0, 1], "float32")[::-2],
        torch.tensor([1.0, 2.0], requires_grad=True),
        torch.tensor([1, 2], dtype=torch.bfloat16),
        [torch.tensor(1.0, requires_grad=True), torch.tensor(2)],
        range(1, 3),
    ],
)
def test_arrays_of_other_kinds(value):
    assert stored(rb.Array(2), value) == stored(rb.Ragged(3), value) == [1, 2]
