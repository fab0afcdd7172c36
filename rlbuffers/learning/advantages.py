"""Generalised advantage estimation."""

from __future__ import annotations

import numpy as np

from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.tree import ArrayOrTensor, is_tensor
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

    The results are tensors, without gradients, if any input is a tensor.

    Args:
        reward: [T, ...].
        value: [T, ...], of the observation before each row's action.
        next_value: [T, ...], of the observation that the action really led to; see `rollout.next_values`.
        terminated, truncated: [T, ...]. A terminated row ignores `next_value`, and a truncated row bootstraps from it.
            The trace stops at both.
        gamma, lam: the discount, and the trace's decay.
        mask: [T, ...]. Rows outside it, such as an absent agent's, give 0 and reach no other row, whatever they hold.

    >>> gae([1.0, 1.0], [0.0, 0.0], [20.0, 20.0], [False, True], [True, False], gamma=0.9)[1]
    array([19.,  1.])
    """
    given = {
        "reward": reward,
        "value": value,
        "next_value": next_value,
        "terminated": terminated,
        "truncated": truncated,
        **({} if mask is None else {"mask": mask}),
    }
    arrays = {name: to_numbers(array, Site(name)) for name, array in given.items()}
    for name, array in arrays.items():
        if array.shape != arrays["reward"].shape or not array.ndim:
            problem = f"got the shape {array.shape}, and reward has {arrays['reward'].shape}"
            raise SchemaError(problem, "Give them all the same shape, [T, B]; squeeze a value head's last axis.", name)
    for name, factor in (("gamma", gamma), ("lam", lam)):
        if not (hasattr(factor, "__float__") and np.ndim(factor) == 0 and 0 <= factor <= 1):
            raise ConfigError(f"{name} must be from 0 to 1, got {factor!r}.")

    if mask is not None:
        real = arrays.pop("mask") != 0
        arrays = {name: np.where(real, array, array.dtype.type(0)) for name, array in arrays.items()}
        arrays["truncated"] = np.logical_or(arrays["truncated"], ~real)
    reward, value, next_value, terminated, truncated = arrays.values()
    floats = [array.dtype for array in (reward, value, next_value) if array.dtype.kind == "f"]
    # Selecting, not multiplying by zero: the value of a terminal observation may be anything, NaN included.
    advantage = reward + float(gamma) * np.where(terminated, 0, next_value).astype(np.float64) - value
    continues, decay = ~np.logical_or(terminated, truncated), float(gamma) * float(lam)
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += np.where(continues[t], decay * advantage[t + 1], 0)
    results = tuple(array.astype(np.result_type(np.float32, *floats)) for array in (advantage, advantage + value))
    devices = [array.device for array in (given["value"], *given.values()) if is_tensor(array)]
    return to_torch(results, devices[0]) if devices else results
