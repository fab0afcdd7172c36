import numpy as np
import pytest
import torch

import rlbuffers as rb
from tests.learning.helpers import FORMS, random_rows, rows_of


def assert_moments_of(moments, values):
    assert moments.count == len(values)
    np.testing.assert_allclose([moments.mean, moments.var], [values.mean(0), values.var(0)], rtol=1e-7)


def test_batches_of_any_size_give_the_moments_of_all():
    values = np.random.default_rng(0).normal(1e6, 2, (61, 3))
    moments = rb.RunningMoments(3)
    for batch in (values[:0], values[0], values[1:25].reshape(4, 6, 3), torch.tensor(values[25:]), values[:0]):
        moments.update(batch)
    assert_moments_of(moments, values)
    np.testing.assert_allclose(moments(values), (values - values.mean(0)) / values.std(0), atol=1e-7)
    restored = rb.RunningMoments(3)
    restored.load_state_dict(moments.state_dict())
    assert_moments_of(restored, values)  # which calling the module has not changed


@pytest.mark.parametrize("form", FORMS)
def test_padding_and_masked_rows_are_left_out(form):
    rows, moments = random_rows([3, 0, 5, 2], 2), rb.RunningMoments((2,))
    moments.update(form(rows), mask=[False] * 4)
    moments.update(rb.to_numpy(form(rows)), mask=[True, True, False, True])
    assert_moments_of(moments, torch.cat([rows[0], rows[3]]).detach().numpy())
    result = moments(form(rows))
    torch.testing.assert_close(rows_of(result), [moments(row) for row in rows])
    assert type(result) is type(form(rows)) and result.values.isfinite().all()
    assert torch.autograd.grad(result.values.sum(), rows[0])[0].isfinite().all()


def test_a_later_axis_may_vary():
    moments = rb.RunningMoments(())
    moments.update(rb.Padded(np.array([[[1, 9], [3, 9]]]), np.array([1]), axes=1))
    assert_moments_of(moments, np.array([1, 3]))


def test_dtypes():
    moments = rb.RunningMoments(())
    moments.update(np.array([7, 7], np.uint8))
    for dtype, result in ((torch.uint8, torch.float32), (torch.float16,) * 2, (torch.float64,) * 2):
        torch.testing.assert_close(moments(torch.tensor([7], dtype=dtype)), torch.zeros(1, dtype=result))


def test_nothing_is_read_from_a_device():
    moments, values = rb.RunningMoments(2).to("meta"), torch.zeros(4, 3, 2, device="meta")
    moments.update(values, mask=values[..., 0] > 0)
    assert moments(values).is_meta


def test_bad_input_changes_nothing():
    moments = rb.RunningMoments(2)
    for x, mask, message in [
        (np.zeros((2, 3)), None, "the moments have"),
        (rb.Padded(np.zeros((3, 2)), [1, 1, 2]), None, "the moments have"),
        (rb.Jagged({"a": np.zeros((1, 2))}, [1]), None, "its own RunningMoments"),
        (np.zeros((3, 2)), np.ones((3, 2)), "covers the first axes"),
        (np.array([[1, np.inf]]), None, "NaN or infinite"),
    ]:
        with pytest.raises(rb.SchemaError, match=message):
            moments.update(x, mask)
    assert (moments.count, moments.mean.tolist(), moments.var.tolist()) == (0, [0, 0], [1, 1])
