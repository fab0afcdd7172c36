"""Observations of fixed size as a network's inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.tree import join, leaves, merge_axes, named_leaves

_FURTHEST = 10.0  # standard deviations; an input that was constant until now would otherwise be huge


class Inputs(nn.Module):
    """n observations as [n, size] floats: their arrays flattened and standardised.

    `layout` has the shape of each array. Those that `observation_space` calls `Discrete` are one-hot coded.
    """

    mean: Tensor
    variance: Tensor
    rollouts_seen: Tensor

    def __init__(self, layout: Any, observation_space: Any) -> None:
        super().__init__()
        parts = dict(space_parts(observation_space))
        self.codes = [
            (int(part.start), int(part.n)) if isinstance(part, spaces.Discrete) and not slot.shape else None
            for slot, part in ((slot, parts.get(path)) for path, slot in named_leaves(layout))
        ]
        sizes = zip(self.codes, leaves(layout), strict=True)
        self.size = sum(code[1] if code else math.prod(slot.shape) for code, slot in sizes)
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("variance", torch.ones(self.size))
        self.register_buffer("rollouts_seen", torch.tensor(0))

    def forward(self, observation: Any) -> Tensor:
        standard = nn.functional.batch_norm(self._flatten(observation), self.mean, self.variance, eps=1e-8)
        return standard.clamp_(-_FURTHEST, _FURTHEST)

    def adapt(self, observations: Any) -> None:
        """Take a rollout's [T, B] observations into the mean and the variance."""
        inputs = self._flatten(to_torch(merge_axes(observations), self.mean.device))
        share, shift = 1 / int(self.rollouts_seen.add_(1)), inputs.mean(0) - self.mean
        self.variance.lerp_(inputs.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean.add_(share * shift)

    def _flatten(self, observation: Any) -> Tensor:
        parts = [
            nn.functional.one_hot(leaf.long() - code[0], code[1]) if code else leaf.reshape(leaf.shape[0], -1)
            for leaf, code in zip(leaves(observation), self.codes, strict=True)
        ]
        return parts[0].float() if len(parts) == 1 else torch.cat([part.float() for part in parts], 1)


def space_parts(space: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each space within the dicts and tuples of a space, with its path."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from space_parts(part, join(path, key))
    elif isinstance(space, spaces.Tuple):
        for place, part in enumerate(space.spaces):
            yield from space_parts(part, join(path, f"item{place}"))
    else:
        yield path, space
