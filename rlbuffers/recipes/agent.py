"""What a learner needs of a network."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rlbuffers.buffers.step import Decision, Step
from rlbuffers.recipes.distributions import Distribution
from rlbuffers.schema import Array

_HIDDEN_GAIN = math.sqrt(2)
POLICY_INFO = {"log_prob": Array((), "float32"), "value": Array((), "float32")}


class Agent(nn.Module):
    """A policy and its value function. It samples in training mode, and takes the likeliest action after `eval()`."""

    # The baseline to beat. None is the samplers' own random policy, which suits a task whose actions are all legal.
    random_policy: Callable[[Step], Any] | None = None

    def assess(self, observation: Any) -> tuple[Distribution, Tensor]:
        """The distribution of the actions, and the values [n], for n observations."""
        raise NotImplementedError

    def adapt(self, observations: Any) -> None:
        """Learn the scale of the inputs from a rollout's [T, B] observations."""

    def forward(self, step: Step) -> Decision:
        distribution, value = self.assess(step.observation)
        action = distribution.sample(step) if self.training else distribution.likeliest()
        return Decision(action, {"log_prob": distribution.log_prob(action), "value": value})

    def value(self, step: Step) -> Tensor:
        return self.assess(step.observation)[1]


def orthogonal_layer(inputs: int, outputs: int, gain: float = _HIDDEN_GAIN) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def output_layer(inputs: int, outputs: int) -> nn.Linear:
    """A policy's last layer, whose small weights make the first policy nearly uniform."""
    return orthogonal_layer(inputs, outputs, 0.01)
