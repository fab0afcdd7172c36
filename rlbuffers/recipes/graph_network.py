"""Message passing over a batch of graphs, in plain torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlbuffers.core.varying import Jagged, Padded, offsets_of
from rlbuffers.learning.masked import masked_mean, masked_sum
from rlbuffers.schema import Graph

_USUAL_NODES = 20  # scales the sum over a graph's nodes, where they have no maximum


class GraphNetwork(nn.Module):
    """Embeds each node of graphs whose nodes and edges are arrays, and gives each graph a value.

    Where nodes and links have maxima, messages go through a dense adjacency matrix, which for some tens of nodes is
    faster than scattering them and suits CUDA graphs. Otherwise they go along the links, and cost what those do. Both
    ways compute one function.
    """

    def __init__(self, field: Graph, hidden: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Linear(math.prod(field.nodes.shape), hidden)
        self.gate = None if field.edges is None else nn.Linear(math.prod(field.edges.shape), 1)
        # Each layer's weights for a node itself and for its neighbours. The names are keys of saved checkpoints.
        self.own = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(layers))
        self.heard = nn.ModuleList(nn.Linear(hidden, hidden, bias=False) for _ in range(layers))
        self.critic = nn.Sequential(nn.Linear(2 * hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.sum_scale = field.max_nodes or _USUAL_NODES

    def forward(self, graph: Any) -> tuple[Padded | Jagged, Tensor]:
        """The nodes' embeddings [hidden], and the values [n]. A node aggregates the targets of its outgoing links."""
        if is_padded(graph):
            aggregate, items = self._through_matrix(graph), graph.nodes
        else:
            aggregate, items = self._along_links(graph), as_jagged(graph.nodes)
        nodes = self.embed(features(items)).relu()
        for self_layer, neighbour_layer in zip(self.own, self.heard, strict=True):
            nodes = nodes + (self_layer(nodes) + neighbour_layer(aggregate(nodes))).relu()
        embeddings = type(items)(nodes, items.length)
        summary = torch.cat([masked_mean(embeddings), masked_sum(embeddings) / self.sum_scale], -1)
        return embeddings, self.critic(summary)[:, 0]

    def _through_matrix(self, graph: Any) -> Callable[[Tensor], Tensor]:
        weights = adjacency(graph)
        degree = weights.sum(-1, keepdim=True).clamp(min=1)
        if self.gate is not None:
            weights = adjacency(graph, 2 * self.gate(features(graph.edges))[..., 0].sigmoid())
        return (weights / degree.sqrt()).matmul

    def _along_links(self, graph: Any) -> Callable[[Tensor], Tensor]:
        sources, targets = link_ends(graph)
        weights = sources.bincount()[sources, None].rsqrt()
        if self.gate is not None:
            weights = weights * 2 * self.gate(features(as_jagged(graph.edges))).sigmoid()
        return lambda nodes: torch.zeros_like(nodes).index_add_(0, sources, nodes.index_select(0, targets) * weights)


def is_padded(graph: Any) -> bool:
    """Whether both the nodes and the links have a maximum."""
    return isinstance(graph.nodes, Padded) and isinstance(graph.links, Padded)


def as_jagged(rows: Padded | Jagged) -> Jagged:
    return rows.jagged() if isinstance(rows, Padded) else rows


def features(items: Padded | Jagged) -> Tensor:
    """The values of nodes or edges as floats: [n, width, features], or [total, features]."""
    values, axes = items.values, 2 if isinstance(items, Padded) else 1
    return values.reshape(*values.shape[:axes], math.prod(values.shape[axes:])).float()


def link_ends(graph: Any) -> tuple[Tensor, Tensor]:
    """The source and the target of every link, as indices among the nodes of the whole batch."""
    links = as_jagged(graph.links)
    return (links.values + offsets_of(graph.nodes.length)[links.row, None]).T.contiguous().unbind()


def adjacency(graph: Any, weights: Tensor | None = None) -> Tensor:
    """[n, nodes, nodes]: the `weights` [n, edges] of the links from each node to each other, by default 1."""
    (width,), links, is_link = graph.nodes.widths, graph.links.values, graph.links.mask.float()
    flat_indices = (links[..., 0] * width + links[..., 1]).long()
    matrix = is_link.new_zeros(len(links), width * width)
    return matrix.scatter_add_(1, flat_indices, is_link if weights is None else is_link * weights).view(
        -1, width, width
    )
