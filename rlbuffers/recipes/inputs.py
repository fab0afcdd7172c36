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
from rlbuffers.recipes.agent import Observations
from rlbuffers.recipes.numpy_mlp import LARGEST_INPUT, LEAST_VARIANCE, OneHot


class Inputs(nn.Module):
    """n observations as [n, size] floats: their arrays flattened and standardised.

    `layout` has the shape of each array. The arrays that `observation_space` calls `Discrete` are one-hot coded.
    """

    mean: Tensor
    variance: Tensor
    rollouts_seen: Tensor

    def __init__(self, layout: Any, observation_space: spaces.Space | None) -> None:
        super().__init__()
        spaces_by_path = dict(space_parts(observation_space))
        self.codes: list[OneHot | None] = []  # for each array of an observation; None passes the array as it is
        self.size = 0
        for path, slot in named_leaves(layout):
            space = spaces_by_path.get(path)
            if isinstance(space, spaces.Discrete) and not slot.shape:
                self.codes.append(OneHot(int(space.start), int(space.n)))
                self.size += int(space.n)
            else:
                self.codes.append(None)
                self.size += math.prod(slot.shape)
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("variance", torch.ones(self.size))
        self.register_buffer("rollouts_seen", torch.tensor(0))

    def forward(self, observation: Observations) -> Tensor:
        normalized = nn.functional.batch_norm(self._flatten(observation), self.mean, self.variance, eps=LEAST_VARIANCE)
        return normalized.clamp_(-LARGEST_INPUT, LARGEST_INPUT)

    def update_normalization(self, observations: Observations) -> None:
        """Update the running mean and variance from a rollout's [T, B] observations."""
        inputs = self._flatten(to_torch(merge_axes(observations), self.mean.device))
        share, shift = 1 / int(self.rollouts_seen.add_(1)), inputs.mean(0) - self.mean
        self.variance.lerp_(inputs.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean.add_(share * shift)

    def _flatten(self, observation: Observations) -> Tensor:
        parts = []
        for leaf, code in zip(leaves(observation), self.codes, strict=True):
            if code is None:
                parts.append(leaf.reshape(leaf.shape[0], -1))
            else:
                start, classes = code
                parts.append(nn.functional.one_hot(leaf.long() - start, classes))
        return parts[0].float() if len(parts) == 1 else torch.cat([part.float() for part in parts], 1)


def space_parts(space: spaces.Space | None, path: str = "") -> Iterator[tuple[str, spaces.Space | None]]:
    """Each space within the dicts and tuples of a space, with its path."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from space_parts(part, join(path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from space_parts(part, join(path, f"item{index}"))
    else:
        yield path, space
