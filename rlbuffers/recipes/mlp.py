"""Agents for observations of fixed size."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.buffers.step import Decision, Step
from rlbuffers.buffers.tensors import to_numpy
from rlbuffers.learning.categorical import Categorical
from rlbuffers.recipes.agent import Agent, Observations, orthogonal_layer, output_layer
from rlbuffers.recipes.distributions import Distribution, Gaussian, Shifted
from rlbuffers.recipes.inputs import Inputs
from rlbuffers.recipes.numpy_mlp import BoxActions, DiscreteActions, Layer, NumpyMlp


class MlpAgent(Agent):
    """Two small networks, a policy and its value function, for `Discrete` or `Box` actions."""

    centre: Tensor  # of a `Box` of actions
    reach: Tensor  # half of the box's width; the name is a key of saved checkpoints

    def __init__(self, inputs: Inputs, action_space: Any, hidden: int, layers: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.start = int(action_space.start) if isinstance(action_space, spaces.Discrete) else None
        if self.start is None:
            bounded = action_space.bounded_below & action_space.bounded_above
            low, high = np.where(bounded, action_space.low, -1.0), np.where(bounded, action_space.high, 1.0)
            self.register_buffer("centre", torch.tensor(low / 2 + high / 2).float())
            self.register_buffer("reach", torch.tensor(high / 2 - low / 2).float().clamp(min=1e-6))
            self.log_std = nn.Parameter(torch.full(action_space.shape, -0.5))
        outputs = math.prod(action_space.shape) if self.start is None else int(action_space.n)
        self.bodies = nn.ModuleList(_ActorCriticLayer(size, hidden) for size in _input_sizes(inputs, hidden, layers))
        self.actor, self.critic = output_layer(hidden, outputs), nn.Linear(hidden, 1)

    def distribution_and_value(self, observation: Observations) -> tuple[Distribution, Tensor]:
        outputs, value = self._outputs_and_value(observation)
        if self.start is not None:
            choice = Categorical(outputs)
            return Shifted(choice, self.start) if self.start else choice, value
        mean = self.centre.addcmul(self.reach, outputs.view(-1, *self.centre.shape))
        return Gaussian(mean, self.log_std + self.reach.log()), value

    def cpu_policy(self) -> NumpyMlp:
        *bodies, actor, critic = (
            Layer(*to_numpy((layer.weight, layer.bias))) for layer in (*self.bodies, self.actor, self.critic)
        )
        if self.start is None:
            actions: BoxActions | DiscreteActions = BoxActions(*to_numpy((self.centre, self.reach, self.log_std)))
        else:
            actions = DiscreteActions(self.start)
        mean, variance = to_numpy((self.inputs.mean, self.inputs.variance))
        return NumpyMlp(self.inputs.codes, mean, variance, bodies, actor, critic, actions, self.training)

    def _outputs_and_value(self, observation: Observations) -> tuple[Tensor, Tensor]:
        features = self.inputs.forward(observation).expand(2, -1, -1)  # a module's `__call__` costs an operation's time
        for layer in self.bodies:
            features = layer.forward(features)
        for_actor, for_critic = features.unbind()
        return self.actor.forward(for_actor), self.critic.forward(for_critic).view(-1)

    def update_normalization(self, observations: Observations) -> None:
        self.inputs.update_normalization(observations)


class QAgent(Agent):
    """A Q-network for `Discrete` actions. It is greedy after `eval()`, and `epsilon`-greedy in training mode."""

    epsilon: Tensor  # a buffer, so that a captured CUDA graph sees it change

    def __init__(self, inputs: Inputs, action_space: spaces.Discrete, hidden: int, layers: int) -> None:
        super().__init__()
        self.inputs, self.start, self.count = inputs, int(action_space.start), int(action_space.n)
        sizes = _input_sizes(inputs, hidden, layers)
        body = [part for size in sizes for part in (orthogonal_layer(size, hidden), nn.ReLU())]
        self.network = nn.Sequential(*body, output_layer(hidden, self.count))
        self.register_buffer("epsilon", torch.tensor(1.0))

    def q_values(self, observation: Observations) -> Tensor:
        """The values [n, count] of every action, for n observations."""
        return self.network(self.inputs(observation))

    def forward(self, step: Step) -> Decision:
        choice = self.q_values(step.observation).argmax(1)
        if self.training:
            explore_draw, action_draw = step.random(2).unbind(1)
            random_choice = (action_draw * self.count).long().clamp(max=self.count - 1)
            choice = choice.where(explore_draw >= self.epsilon, random_choice)
        return Decision(choice + self.start)

    def update_normalization(self, observations: Observations) -> None:
        self.inputs.update_normalization(observations)


class _ActorCriticLayer(nn.Module):
    """One tanh layer of the actor and one of the critic, [2, n, inputs] to [2, n, outputs].

    A small network's time goes on the number of torch's operations, which one batched product halves.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([orthogonal_layer(inputs, outputs).weight.detach().T for _ in range(2)]))
        self.bias = nn.Parameter(torch.zeros(2, 1, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        # This is tanh, whose own kernel takes six times as long on some CPUs.
        return torch.baddbmm(self.bias, inputs, self.weight, beta=2, alpha=2).sigmoid_().mul(2).sub_(1)


def _input_sizes(inputs: Inputs, hidden: int, layers: int) -> list[int]:
    return [inputs.size] + [hidden] * (layers - 1)
