import numpy as np
import pytest
import torch

import rlbuffers as rb


@pytest.mark.parametrize("convert", [rb.to_numpy, rb.to_torch])
def test_a_mask_has_the_leading_and_the_varying_axes(convert):
    padded = convert(rb.Padded(np.zeros((1, 2, 5, 3)), [[1, 2]], axes=(0, 2)))
    assert padded.mask.tolist() == [[[True, True, False], [False, False, False]]]
    assert padded[0].mask.shape == (2, 3) and type(padded.mask) is type(padded.values)


def test_lengths_and_masks_follow_the_values_device():
    assert rb.Padded({"x": torch.zeros(2, 3, device="meta")}, [1, 2]).mask.device.type == "meta"


def test_an_index_cannot_reach_past_the_leading_axes():
    padded = rb.Padded(np.zeros((2, 3, 3)), np.ones((2, 2), int), axes=(0, 1))
    for index in ((0, 0), (..., 0)):
        with pytest.raises(IndexError):
            padded[index]


def test_without_a_schema_it_takes_only_its_like():
    padded = rb.Padded({"x": np.zeros((2, 2))}, [0, 0])
    padded[1] = rb.Padded({"x": np.array([5, 0])}, 1)
    assert [row["x"].tolist() for row in rb.unpad(padded)] == [[], [5]]
    for wrong in ([1, 2], rb.Padded({"x": np.ones(1)}, 1)):
        with pytest.raises(rb.SchemaError, match="no schema"):
            padded[0] = wrong


@pytest.mark.parametrize(("values", "length"), [([[1], [1, 2]], [1, 2]), ([[1, 2]], [-1]), ([[1, 2]], [1, 1])])
def test_values_and_lengths_that_disagree(values, length):
    with pytest.raises(rb.SchemaError, match="got"):
        rb.unpad(rb.Padded(values, length))


def test_axes_count_from_the_first_after_the_leading_ones():
    assert rb.Padded(np.zeros((2, 2, 3)), [3, 1], axes=1).mask.tolist() == [[True] * 3, [True, False, False]]
    for wrong in ((-1,), (), (0, 0), (1, 0), (0.5,)):
        with pytest.raises(rb.SchemaError, match=r"Padded\.axes"):
            rb.Padded(np.zeros((2, 2, 3)), [3, 1], axes=wrong)
