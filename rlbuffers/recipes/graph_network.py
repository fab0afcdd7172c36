"""Message passing over a batch of padded graphs, in plain torch."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlbuffers.core.varying import Padded
from rlbuffers.learning.masked import masked_mean, masked_sum
from rlbuffers.schema import Graph


class GraphNetwork(nn.Module):
    """Embeds each node of graphs whose nodes and edges are arrays, and gives each graph a value.

    Messages go through a dense adjacency matrix, which for some tens of nodes is faster than scattering them.
    """

    def __init__(self, field: Graph, hidden: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Linear(math.prod(field.nodes.shape), hidden)
        self.gate = None if field.edges is None else nn.Linear(math.prod(field.edges.shape), 1)
        # Each layer's weights for a node itself and for its neighbours. The names are keys of saved checkpoints.
        self.own = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(layers))
        self.heard = nn.ModuleList(nn.Linear(hidden, hidden, bias=False) for _ in range(layers))
        self.critic = nn.Sequential(nn.Linear(2 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.max_nodes = field.max_nodes

    def forward(self, graph: Any) -> tuple[Tensor, Tensor]:
        """The embeddings [n, nodes, hidden] and the values [n]. A node aggregates the targets of its outgoing links."""
        weights = adjacency(graph)
        degree = weights.sum(-1, keepdim=True).clamp(min=1)
        if self.gate is not None:
            weights = adjacency(graph, 2 * self.gate(features(graph.edges))[..., 0].sigmoid())
        weights = weights / degree.sqrt()

        nodes = self.embed(features(graph.nodes)).relu()
        for self_layer, neighbour_layer in zip(self.own, self.heard, strict=True):
            nodes = nodes + (self_layer(nodes) + neighbour_layer(weights @ nodes)).relu()
        mask = graph.nodes.mask
        summary = torch.cat([masked_mean(nodes, mask), masked_sum(nodes, mask) / self.max_nodes], -1)
        return nodes, self.critic(summary)[:, 0]


def features(items: Padded) -> Tensor:
    """Padded nodes or edges as floats [n, width, features]."""
    values = items.values
    return values.reshape(*values.shape[:2], math.prod(values.shape[2:])).float()


def adjacency(graph: Any, weights: Tensor | None = None) -> Tensor:
    """[n, nodes, nodes]: the `weights` [n, edges] of the links from each node to each other, by default 1."""
    (width,), links, is_link = graph.nodes.widths, graph.links.values, graph.links.mask.float()
    flat_indices = (links[..., 0] * width + links[..., 1]).long()
    matrix = is_link.new_zeros(len(links), width * width)
    return matrix.scatter_add_(1, flat_indices, is_link if weights is None else is_link * weights).view(
        -1, width, width
    )
