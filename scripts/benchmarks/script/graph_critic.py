"""A graph network for PPO. `define("graph_critic")` runs this file in `__main__`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import rlbuffers as rb


class GraphActorCritic(nn.Module):
    """Two rounds of messages of 32 numbers, and from the nodes' mean a choice of six actions and a value."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(19, 32), nn.Linear(32, 7)
        self.own = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
        self.neighbours = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(2))

    def choice_and_value(self, batch: Any) -> tuple[rb.Categorical, torch.Tensor]:
        """For a PyG `Batch`."""
        nodes, (sources, targets) = self.embed(batch.x).relu_(), batch.edge_index
        for own, neighbours in zip(self.own, self.neighbours, strict=True):
            nodes = own(nodes).index_add(0, targets, neighbours(nodes).index_select(0, sources)).relu_()
        sums = nodes.new_zeros(len(batch.ptr) - 1, 32).index_add(0, batch.batch, nodes)
        outputs = self.head(sums / batch.ptr.diff()[:, None])
        return rb.Categorical(outputs[:, :6]), outputs[:, 6]

    def value(self, step: rb.Step) -> torch.Tensor:
        return self.choice_and_value(rb.to_pyg(step.observation))[1]

    def forward(self, step: rb.Step) -> rb.Decision:
        choice, value = self.choice_and_value(rb.to_pyg(step.observation))
        action = choice.sample(step)
        return rb.Decision(action, {"log_prob": choice.log_prob(action), "value": value})
