"""Policies for the benchmarks."""

from __future__ import annotations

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
