"""Advantages and value targets: GAE, and V-trace for rollouts of an older policy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.checks import real_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.tree import ArrayOrTensor, is_tensor, namespace
from rlbuffers.learning.reductions import cast, is_inexact
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Site


def gae(
    reward: ArrayOrTensor,
    value: ArrayOrTensor,
    next_value: ArrayOrTensor,
    terminated: ArrayOrTensor,
    truncated: ArrayOrTensor,
    gamma: float = 0.99,
    lam: float = 0.95,
    *,
    mask: ArrayOrTensor = None,
) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    """Generalised advantage estimation: the advantages and the returns, each [T, ...].

    If any input is a tensor, the results are tensors without gradients, computed on its device. Shapes that differ
    from those below are refused, and never broadcast.

    Args:
        reward: [T, ...]. For vector rewards it is [T, B, k], as the values are, and the flags and the mask stay [T, B].
        value: [T, ...], of the observation before each row's action.
        next_value: [T, ...], of the observation that the action really led to; see `rollout.next_values`.
        terminated, truncated: [T, ...]. A terminated row ignores `next_value`, and a truncated row bootstraps from it.
            The trace stops at both.
        gamma, lam: the discount, and the trace's decay.
        mask: [T, ...]. Rows outside it, such as an absent agent's, give 0 and reach no other row, whatever they hold.

    >>> gae([1.0, 1.0], [0.0, 0.0], [20.0, 20.0], [False, True], [True, False], gamma=0.9)[1]
    array([19.,  1.])
    """
    rows = _Rows(reward, value, next_value, terminated=terminated, truncated=truncated, mask=mask)
    gamma, lam = _fraction("gamma", gamma), _fraction("lam", lam)
    advantage = rows.sum_to_episode_end(rows.td_error(gamma), gamma * lam)
    return rows.results(advantage, advantage + rows.value)


def vtrace(
    reward: ArrayOrTensor,
    value: ArrayOrTensor,
    next_value: ArrayOrTensor,
    terminated: ArrayOrTensor,
    truncated: ArrayOrTensor,
    log_ratio: ArrayOrTensor,
    gamma: float = 0.99,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    *,
    mask: ArrayOrTensor = None,
) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    """IMPALA's V-trace: the policy-gradient advantages and the value targets, each [T, ...].

    An advantage is `rho * (reward + gamma * next target - value)`. Where the trace stops, `next_value` is that target.

    Args:
        reward, value, next_value, terminated, truncated, gamma, mask: as for `gae`.
        log_ratio: [T, ...], shaped as the flags are: each action's log-probability under the policy that is being
            trained, less that under the policy that acted.
        lam: a factor on each of the trace's weights `c`.
        rho_max, c_max: the most that a ratio counts for, as `rho` in a row's own error and as `c` in the trace.

    With equal policies the targets are `gae`'s returns, and at `lam=1` the advantages are `gae`'s too.

    >>> vtrace([1.0, 1.0], [0.0, 0.0], [0.0, 0.0], [False, True], [False, False], np.log([2.0, 0.5]), gamma=1.0)
    (array([1.5, 0.5]), array([1.5, 0.5]))
    """
    rows = _Rows(reward, value, next_value, terminated=terminated, truncated=truncated, mask=mask, log_ratio=log_ratio)
    gamma, lam = _fraction("gamma", gamma), _fraction("lam", lam)
    rho, c = rows.ratio(_limit("rho_max", rho_max)), lam * rows.ratio(_limit("c_max", c_max))
    error = rows.td_error(gamma)
    correction = rows.sum_to_episode_end(rho * error, gamma * c)  # each target less its value
    error[:-1] += gamma * rows.library.where(rows.continues[:-1], correction[1:], 0)
    return rows.results(rho * error, correction + rows.value)


class _Rows:
    """The arrays of `gae` or `vtrace`, checked, and zero outside the mask.

    They are tensors if one came on an accelerator, and otherwise NumPy arrays. Those in `per_row` get an axis of size
    1 where the reward is a vector.
    """

    def __init__(self, reward: ArrayOrTensor, value: ArrayOrTensor, next_value: ArrayOrTensor, **per_row: Any) -> None:
        if per_row["mask"] is None:
            del per_row["mask"]
        given = {"reward": reward, "value": value, "next_value": next_value, **per_row}
        devices = [array.device for array in (value, *given.values()) if is_tensor(array)]
        self._device = devices[0] if devices else None
        on_host = self._device is None or self._device.type == "cpu"
        arrays = {
            name: array.detach() if is_tensor(array) and not on_host else to_numbers(array, Site(name))
            for name, array in given.items()
        }
        arrays = arrays if on_host else to_torch(arrays, self._device)
        shape = tuple(arrays["reward"].shape)
        for name, array in arrays.items():
            if name in per_row and len(shape) > 2 and array.shape == shape[:-1]:
                arrays[name] = array[..., None]
            elif array.shape != shape or not shape:
                fix = (
                    "Give them all the same shape, [T, B]; squeeze a value head's last axis. With vector rewards, the "
                    "reward and both values are [T, B, k]."
                )
                raise SchemaError(f"got the shape {tuple(array.shape)}, and reward has {shape}", fix, name)

        self.library = library = namespace(arrays["reward"])
        self._dtype = library.float32
        for array in (arrays["reward"], arrays["value"], arrays["next_value"]):
            if is_inexact(array):
                self._dtype = library.promote_types(self._dtype, array.dtype)
        self._wide = library.float32 if getattr(arrays["reward"], "is_mps", False) else library.float64
        self.continues = (arrays["terminated"] == 0) & (arrays["truncated"] == 0)
        if "mask" in arrays:
            real = arrays.pop("mask") != 0
            arrays = {name: library.where(real, array, 0) for name, array in arrays.items()}
            self.continues = self.continues & real
        self._arrays, self.value = arrays, arrays["value"]

    def td_error(self, gamma: float) -> ArrayOrTensor:
        # Selecting, not multiplying by zero: the value of a terminal observation may be anything, NaN included.
        next_value = self.library.where(self._arrays["terminated"] != 0, 0, self._arrays["next_value"])
        return self._arrays["reward"] + gamma * cast(next_value, self._wide) - self.value

    def ratio(self, most: float) -> ArrayOrTensor:
        with np.errstate(over="ignore"):
            return self.library.exp(cast(self._arrays["log_ratio"], self._wide)).clip(max=most)

    def sum_to_episode_end(self, terms: ArrayOrTensor, decay: ArrayOrTensor | float) -> ArrayOrTensor:
        """In place: each row's term, plus its `decay` times the next row's sum unless its episode ends there."""
        for t in reversed(range(len(terms) - 1)):
            factor = decay if isinstance(decay, float) else decay[t]
            terms[t] += self.library.where(self.continues[t], factor * terms[t + 1], 0)
        return terms

    def results(self, *arrays: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """In the kind and the precision of the inputs."""
        advantage, target = (cast(array, self._dtype) for array in arrays)
        return (advantage, target) if self._device is None else to_torch((advantage, target))


def _fraction(name: str, factor: Any) -> float:
    if not (hasattr(factor, "__float__") and np.ndim(factor) == 0 and 0 <= factor <= 1):
        raise ConfigError(f"{name} must be from 0 to 1, got {factor!r}.")
    return float(factor)


def _limit(name: str, most: Any) -> float:
    return math.inf if isinstance(most, float) and most == math.inf else real_number(name, most)
