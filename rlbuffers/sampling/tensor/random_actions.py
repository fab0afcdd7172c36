"""What `policy=None` does on a device: the draws of `policy/random_actions.py`, as tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlbuffers.buffers.step import Step
from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree
from rlbuffers.sampling.policy.random_actions import _bounds
from rlbuffers.sampling.tensor.simulator import subspaces
from rlbuffers.schema import Array, Field
from rlbuffers.schema.record import Record


def random_actions(field: Field, space: Any, device: Any) -> Callable[[Step], ArrayTree]:
    """A policy that draws from `step.random`, within the bounds of `space`."""
    import torch

    if space is not None and not hasattr(space, "np_random"):
        raise ConfigError(f"policy=None needs a Gymnasium single_action_space, got {describe(space)}. Convert it.")
    if isinstance(field, Record):
        members = [
            random_actions(*member, device) for member in zip(field.fields, subspaces(field, space), strict=True)
        ]
        return lambda step: field.join([draw(step) for draw in members])
    if not isinstance(field, Array):
        raise ConfigError("policy=None cannot know which sizes of action a simulator takes. Give a policy.")
    shape, dtype = field.shape, getattr(torch, field.dtype.name)
    *bounds, whole = _bounds(space, field.dtype, shape)
    bounded = bool(np.isfinite(bounds).all())
    low, high = to_torch([np.array(bound) for bound in bounds], device)

    def draw(step: Step) -> ArrayTree:
        uniforms = step.random(math.prod(shape)).reshape(len(step.first), *shape).double()
        if whole:
            return (low + (uniforms * (high - low + 1)).floor()).to(dtype)
        numbers = (low * (1 - uniforms) + high * uniforms).clamp(low, high)
        if not bounded:  # exponential beyond a single bound, and logistic with none
            tail = -uniforms.log()
            one_sided = (low + tail).where(low.isfinite(), high - tail)
            unbounded = one_sided.where(one_sided.isfinite(), tail + (-uniforms).log1p())
            numbers = numbers.where(low.isfinite() & high.isfinite(), unbounded)
        return numbers.to(dtype)

    return draw
