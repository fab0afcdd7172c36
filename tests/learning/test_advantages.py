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


def random_rows(*shape, seed=0):
    rng = np.random.default_rng(seed)
    return (*rng.normal(size=(3, *shape)), *(rng.random((2, *shape[:2])) < 0.2)), rng.normal(size=shape[:2])


def plain_vtrace(reward, value, next_value, terminated, truncated, log_ratio, gamma, lam, rho_max, c_max):
    """The paper's sums, for one column."""
    T, ratio, ends = len(reward), np.exp(log_ratio), terminated | truncated
    rho, after = np.minimum(ratio, rho_max), np.where(terminated, 0, next_value)
    target = value.copy()
    for start in range(T):
        weight = 1
        for t in range(start, T):
            target[start] += weight * rho[t] * (reward[t] + gamma * after[t] - value[t])
            weight *= gamma * lam * min(ratio[t], c_max)
            if ends[t]:
                break
    onward = [after[t] if ends[t] or t == T - 1 else target[t + 1] for t in range(T)]
    return rho * (reward + gamma * np.array(onward) - value), target


@pytest.mark.parametrize("settings", [(0.9, 1.0, 1.0, 1.0), (0.9, 0.7, 2.0, 0.5), (1.0, 1.0, np.inf, np.inf)])
def test_vtrace_against_the_papers_sums(settings):
    (reward, value, next_value, terminated, truncated), log_ratio = random_rows(12, 5)
    next_value[:-1] = np.where((terminated | truncated)[:-1], next_value[:-1], value[1:])
    next_value[terminated] = np.nan
    arrays = reward, value, next_value, terminated, truncated, log_ratio
    expected = np.stack([plain_vtrace(*(array[:, b] for array in arrays), *settings) for b in range(5)], -1)
    np.testing.assert_allclose(rb.vtrace(*arrays, *settings), expected)


def test_vtrace_on_policy_is_gae_and_a_huge_ratio_is_clipped():
    arrays, log_ratio = random_rows(12, 5)
    for on_policy in (0 * log_ratio, log_ratio + 1e4):
        np.testing.assert_allclose(rb.vtrace(*arrays, on_policy), rb.gae(*arrays, lam=1))


def estimate(name, arrays, log_ratio, **options):
    return rb.gae(*arrays, **options) if name == "gae" else rb.vtrace(*arrays, log_ratio, **options)


@pytest.mark.parametrize("name", ["gae", "vtrace"])
def test_each_part_of_a_vector_reward_is_estimated_alone(name):
    arrays, log_ratio = random_rows(4, 4, 4)  # equal sizes, so that broadcasting along a wrong axis would pass unseen
    mask = log_ratio > -1
    together = np.array(estimate(name, arrays, log_ratio, mask=mask))
    for k in range(4):
        part = [array[..., k] for array in arrays[:3]]
        np.testing.assert_array_equal(together[..., k], estimate(name, (*part, *arrays[3:]), log_ratio, mask=mask))


@pytest.mark.parametrize("name", ["gae", "vtrace"])
def test_whole_episodes_under_a_mask_are_estimated_as_if_alone(name):
    arrays, log_ratio = random_rows(6, 3)
    lengths = [6, 1, 4]
    mask = np.arange(6)[:, None] < lengths
    for array in (*arrays[:3], log_ratio):
        array[~mask] = np.nan
    together = np.array(estimate(name, arrays, log_ratio, mask=mask))
    assert not together[:, ~mask].any()
    for b, length in enumerate(lengths):
        alone = estimate(name, [array[:length, b] for array in arrays], log_ratio[:length, b])
        np.testing.assert_array_equal(together[:, :length, b], alone)


@pytest.mark.parametrize("name", ["gae", "vtrace"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tensors_stay_on_their_device(name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    arrays, log_ratio = random_rows(6, 3, 2)
    moved = rb.to_torch(arrays, device)
    results = estimate(name, (moved[0], moved[1].requires_grad_(), *moved[2:]), log_ratio, mask=log_ratio > -1)
    assert [(each.device.type, each.shape, each.requires_grad) for each in results] == [(device, (6, 3, 2), False)] * 2
    if device == "cuda":
        np.testing.assert_allclose(rb.to_numpy(results), estimate(name, arrays, log_ratio, mask=log_ratio > -1))


def test_bad_shapes_and_limits():
    (reward, value, next_value, terminated, truncated), log_ratio = random_rows(4, 3, 2)
    with pytest.raises(rb.SchemaError, match=r"^value: .*vector rewards"):
        rb.gae(reward, value[..., 0], next_value, terminated, truncated)
    with pytest.raises(rb.SchemaError, match=r"^terminated: got the shape \(4,\)"):
        rb.gae(*[reward[..., 0]] * 3, terminated[:, 0], truncated)
    with pytest.raises(rb.SchemaError, match=r"^log_ratio: got"):
        rb.vtrace(reward, value, next_value, terminated, truncated, log_ratio.T)
    for name, limit in (("rho_max", -1), ("c_max", np.nan), ("c_max", None)):
        with pytest.raises(rb.ConfigError, match=name):
            rb.vtrace(reward, value, next_value, terminated, truncated, log_ratio, **{name: limit})
