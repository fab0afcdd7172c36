"""Policies for the benchmarks."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import rlbuffers as rb
from rlbuffers.recipes.graph_network import GraphNetwork


class Convolutions(nn.Module):
    """The usual Atari network, acting greedily."""

    def __init__(self, actions: int = 6) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions)),
        )

    def act(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layers(frames / 255).argmax(-1)

    def forward(self, step: rb.Step) -> torch.Tensor:
        return self.act(step.observation)


class Mlp(nn.Module):
    """Two hidden layers of 64. It gives the likeliest of `outputs` choices, or else that many numbers within 1."""

    def __init__(self, inputs: int, outputs: int, discrete: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
        )
        self.discrete = discrete

    def act(self, observation: torch.Tensor) -> torch.Tensor:
        outputs = self.layers(observation.float())
        return outputs.argmax(-1) if self.discrete else outputs.tanh()

    def forward(self, step: rb.Step) -> torch.Tensor:
        return self.act(step.observation)


class MessagePassing(nn.Module):
    """The recipes' graph network, two layers of 64 with gated edges, and a greedy choice from the nodes' mean."""

    def __init__(self, maxima: dict[str, int], actions: int = 6) -> None:
        super().__init__()
        self.network = GraphNetwork(rb.Graph(rb.Array((8,), "float32"), rb.Array((2,), "float32"), **maxima), 64, 2)
        self.head = nn.Linear(64, actions)

    def act(self, graph: Any) -> torch.Tensor:
        return self.head(rb.masked_mean(self.network(graph)[0], graph.nodes.mask)).argmax(-1)

    def forward(self, step: rb.Step) -> torch.Tensor:
        return self.act(step.observation)


def pushing_left() -> Mlp:
    """A CartPole network that takes the workload's fixed action, so that the same checks hold."""
    network = Mlp(4, 2, discrete=True)
    network.layers[-1].bias.data[0] = 100
    return network
