"""A graph network for PPO. `define("graph_critic")` runs this file in `__main__`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

import rlbuffers as rb
from rlbuffers.recipes.agent import Agent, output_layer
from rlbuffers.recipes.graph_links import Links
from rlbuffers.recipes.graph_network import GraphNetwork


class GraphActorCritic(Agent):
    """The recipes' graph network at the routing task's size, and a choice of six actions from the nodes' mean."""

    def __init__(self) -> None:
        super().__init__()
        self.network, self.actor = GraphNetwork(rb.Graph(rb.Array(19)), 32, 3), output_layer(32, 6)

    def distribution_and_value(self, graphs: Any) -> tuple[rb.Categorical, torch.Tensor]:
        """`graphs` are a sampler's, or a PyG `Batch`, whose arrays the network takes as they are."""
        if hasattr(graphs, "edge_index"):
            rows = SimpleNamespace(nodes=rb.Jagged(graphs.x, graphs.ptr.diff()))
            nodes, value = self.network(rows, Links(*graphs.edge_index, graphs.ptr))
        else:
            nodes, value = self.network(graphs)
        return rb.Categorical(self.actor(rb.masked_mean(nodes))), value
