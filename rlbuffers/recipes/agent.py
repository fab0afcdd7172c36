"""The base class of the recipes' networks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor, nn

from rlbuffers.buffers.step import Decision, Step
from rlbuffers.core.tree import ArrayOrTensor
from rlbuffers.recipes.distributions import Distribution
from rlbuffers.schema import Array

_HIDDEN_GAIN = math.sqrt(2)
POLICY_INFO = {"log_prob": Array((), "float32"), "value": Array((), "float32")}

# A tensor, or a named tuple of tensors, `Padded` and `Jagged`, as the schema lays observations out.
Observations: TypeAlias = Any


class Agent(nn.Module):
    """A policy and its value function. It samples in training mode, and takes the likeliest action after `eval()`."""

    # The random baseline. None means the sampler's own random policy, which suits a task whose actions are all legal.
    random_policy: Callable[[Step], Any] | None = None

    def distribution_and_value(self, observation: Observations) -> tuple[Distribution, Tensor]:
        """The distribution of the actions, and the values [n], for n observations."""
        raise NotImplementedError

    def update_normalization(self, observations: Observations) -> None:
        """Update the running statistics of the inputs, if the agent has any, from [T, B] observations."""

    def padded_sizes(self, observations: Observations) -> ArrayOrTensor | None:
        """The sizes [T, B] of observations that are padded, so that a batch of like sizes would cost less."""
        return None

    def forward(self, step: Step) -> Decision:
        distribution, value = self.distribution_and_value(step.observation)
        action = distribution.sample(step) if self.training else distribution.mode
        return Decision(action, {"log_prob": distribution.log_prob(action), "value": value})

    def cpu_policy(self) -> Callable[[Step], Any]:
        """The quickest way to act on the CPU in the present mode. It follows the weights while they change in place."""
        return self

    def value(self, step: Step) -> Tensor:
        """The values [n] of a step's observations, as `Rollout.next_values` asks for them."""
        return self.distribution_and_value(step.observation)[1]


def orthogonal_layer(inputs: int, outputs: int, gain: float = _HIDDEN_GAIN) -> nn.Linear:
    """A linear layer with orthogonal weights and no initial bias."""
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def output_layer(inputs: int, outputs: int) -> nn.Linear:
    """A policy's last layer, whose small weights make the first policy nearly uniform."""
    return orthogonal_layer(inputs, outputs, 0.01)
