import numpy as np
import pytest
import torch

import rlbuffers as rb


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_against_a_plain_sum(convert):
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, 12, 5)).astype(np.float32)
    terminated, truncated = rng.random((2, 12, 5)) < 0.2
    next_value[terminated] = np.nan
    expected = np.zeros((12, 5))
    for start, b in np.ndindex(12, 5):
        for t in range(start, 12):
            target = reward[t, b] + (0 if terminated[t, b] else 0.9 * next_value[t, b])
            expected[start, b] += (0.9 * 0.8) ** (t - start) * (target - value[t, b])
            if terminated[t, b] or truncated[t, b]:
                break
    advantage, returns = rb.gae(reward, convert(value), next_value, terminated, truncated, 0.9, 0.8)
    assert advantage.dtype == returns.dtype == convert(value).dtype
    np.testing.assert_allclose(rb.to_numpy([advantage, returns]), [expected, expected + value], atol=1e-5)


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(0, 1, 19), (1, 0, 1), (1, 1, 1)])
def test_the_trace_stops_at_an_end(terminated, truncated, target):
    _, returns = rb.gae([1, 50], [0, 100], [20, 100], [terminated, 0], [truncated, 0], gamma=0.9)
    assert returns[0] == pytest.approx(target)


def test_a_reward_on_the_last_step_counts():
    zeros = np.zeros(4)
    assert rb.gae([0, 0, 0, 1], zeros, zeros, zeros, zeros, 0.5, 1)[0].tolist() == [0.125, 0.25, 0.5, 1]


def test_bad_arguments():
    zeros = np.zeros((2, 2))
    for value in (zeros[..., None], None, [[1], [1, 2]]):
        with pytest.raises(rb.SchemaError, match=r"^value: got"):
            rb.gae(zeros, value, zeros, zeros, zeros)
    for gamma in (1.5, np.nan, "0.9", None):
        with pytest.raises(rb.ConfigError, match="gamma must be from 0 to 1"):
            rb.gae(*[zeros] * 5, gamma=gamma)
