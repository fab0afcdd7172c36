"""An agent for observations of fixed size, and for `Discrete` or `Box` actions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.tree import join, leaves, merge_axes, named_leaves
from rlbuffers.recipes.agent import Agent, output_layer
from rlbuffers.recipes.distributions import Categorical, Distribution, Gaussian

_FURTHEST = 10.0  # standard deviations; an input that was constant until now would otherwise be huge


class MlpAgent(Agent):
    """Two small networks over the observation's arrays, flattened and standardised.

    `layout` has the shape of each array. Those that `observation_space` calls `Discrete` are one-hot coded.
    """

    mean: Tensor
    variance: Tensor
    centre: Tensor
    reach: Tensor

    def __init__(self, layout: Any, observation_space: Any, action_space: Any, hidden: int, layers: int) -> None:
        super().__init__()
        discrete = dict(_discrete_parts(observation_space))
        self.codes = [None if slot.shape else discrete.get(path) for path, slot in named_leaves(layout)]
        sizes = zip(self.codes, leaves(layout), strict=True)
        inputs = sum(code[1] if code else math.prod(slot.shape) for code, slot in sizes)
        self.rollouts_seen = 0
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("variance", torch.ones(inputs))

        self.start = int(action_space.start) if isinstance(action_space, spaces.Discrete) else None
        if self.start is None:
            bounded = action_space.bounded_below & action_space.bounded_above
            low, high = np.where(bounded, action_space.low, -1.0), np.where(bounded, action_space.high, 1.0)
            self.register_buffer("centre", torch.tensor(low / 2 + high / 2).float())
            self.register_buffer("reach", torch.tensor(high / 2 - low / 2).float().clamp(min=1e-6))
            self.log_std = nn.Parameter(torch.full(action_space.shape, -0.5))
        outputs = math.prod(action_space.shape) if self.start is None else int(action_space.n)
        self.actor = nn.Sequential(*_body(inputs, hidden, layers), output_layer(hidden, outputs))
        self.critic = nn.Sequential(*_body(inputs, hidden, layers), nn.Linear(hidden, 1))

    def assess(self, observation: Any) -> tuple[Distribution, Tensor]:
        inputs = ((self._flatten(observation) - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(
            -_FURTHEST, _FURTHEST
        )
        outputs, value = self.actor(inputs), self.critic(inputs)[:, 0]
        if self.start is not None:
            return Categorical(outputs, start=self.start), value
        mean = self.centre + self.reach * outputs.view(-1, *self.centre.shape)
        return Gaussian(mean, self.log_std + self.reach.log()), value

    def adapt(self, observations: Any) -> None:
        inputs = self._flatten(to_torch(merge_axes(observations), self.mean.device))
        self.rollouts_seen += 1
        share, shift = 1 / self.rollouts_seen, inputs.mean(0) - self.mean
        self.variance.lerp_(inputs.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean.add_(share * shift)

    def _flatten(self, observation: Any) -> Tensor:
        parts = [
            nn.functional.one_hot(leaf.long() - code[0], code[1]) if code else leaf.reshape(len(leaf), -1)
            for leaf, code in zip(leaves(observation), self.codes, strict=True)
        ]
        return torch.cat([part.float() for part in parts], 1)


def _body(inputs: int, hidden: int, layers: int) -> Iterator[nn.Module]:
    for size in [inputs] + [hidden] * (layers - 1):
        layer = nn.Linear(size, hidden)
        nn.init.orthogonal_(layer.weight, math.sqrt(2))
        nn.init.zeros_(layer.bias)
        yield from (layer, nn.Tanh())


def _discrete_parts(space: Any, path: str = "") -> Iterator[tuple[str, tuple[int, int]]]:
    """The path of each `Discrete` in a space, with its first value and its count."""
    if isinstance(space, spaces.Discrete):
        yield path, (int(space.start), int(space.n))
    elif isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from _discrete_parts(part, join(path, key))
    elif isinstance(space, spaces.Tuple):
        for place, part in enumerate(space.spaces):
            yield from _discrete_parts(part, join(path, f"item{place}"))
