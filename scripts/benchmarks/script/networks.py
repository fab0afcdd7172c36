"""The torch policies. `define("networks")` runs this file in `__main__`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import rlbuffers as rb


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
    """Two hidden layers. It gives the likeliest of `outputs` choices, or else that many numbers within 1."""

    def __init__(self, inputs: int, outputs: int, discrete: bool, hidden: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, outputs)
        )
        self.discrete = discrete

    def act(self, observation: torch.Tensor) -> torch.Tensor:
        outputs = self.layers(observation.float())
        return outputs.argmax(-1) if self.discrete else outputs.tanh()

    def forward(self, step: rb.Step) -> torch.Tensor:
        return self.act(step.observation)


class MessagePassing(nn.Module):
    """Two rounds of messages of 64 numbers along gated edges, and a greedy choice from the nodes' mean."""

    def __init__(self, actions: int = 6) -> None:
        super().__init__()
        self.embed, self.gate, self.head = nn.Linear(8, 64), nn.Linear(2, 1), nn.Linear(64, actions)
        self.own = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
        self.neighbours = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(2))

    def act(self, graph: Any) -> torch.Tensor:
        nodes, links = self.embed(graph.nodes.values).relu(), graph.links.values.long()
        count, width = nodes.shape[:2]
        gates = self.gate(graph.edges.values)[..., 0].sigmoid() * graph.links.mask
        adjacency = gates.new_zeros(count, width * width).scatter_add_(1, links[..., 0] * width + links[..., 1], gates)
        for own, neighbours in zip(self.own, self.neighbours, strict=True):
            nodes = nodes + (own(nodes) + neighbours(adjacency.view(count, width, width) @ nodes)).relu()
        return self.head(rb.masked_mean(nodes, graph.nodes.mask)).argmax(-1)

    def forward(self, step: rb.Step) -> torch.Tensor:
        return self.act(step.observation)


class League(nn.Module):
    """A small CartPole network that acts, and twenty frozen opponents of 4 MB each that are only held."""

    def __init__(self) -> None:
        super().__init__()
        self.learner = pushing_left()
        self.opponents = nn.ModuleList(nn.Linear(1000, 1000) for _ in range(20)).requires_grad_(False)

    def forward(self, step: rb.Step) -> torch.Tensor:
        return self.learner(step)


class RepeatAction(nn.Module):
    """Computes nothing, so that a sampler's time in the policy is that of moving its input and its answer."""

    def __init__(self) -> None:
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))  # which gives the module a device

    def forward(self, step: rb.Step) -> torch.Tensor:
        return step.prev_action


def pushing_left() -> Mlp:
    """A CartPole network that takes the workload's fixed action, so that the same checks hold."""
    network = Mlp(4, 2, discrete=True)
    network.layers[-1].bias.data[0] = 100
    return network
