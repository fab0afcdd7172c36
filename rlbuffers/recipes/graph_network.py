"""Message passing over a batch of graphs, in plain torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from rlbuffers.core.varying import Jagged, Padded, offsets_of
from rlbuffers.learning.masked import masked_sum
from rlbuffers.recipes.graph_links import Links
from rlbuffers.schema import Graph

_USUAL_NODES = 20  # scales the sum over a graph's nodes, where they have no maximum


class GraphNetwork(nn.Module):
    """Embeds each node of graphs whose nodes and edges are arrays, and gives each graph a value.

    Where nodes and links have maxima, messages go through a dense adjacency matrix, which takes few operations and
    suits CUDA graphs. Otherwise they go along the links, and cost what those do. Both ways compute one function.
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
        # By default a gate may start half shut, and a message fades at each hop. Both slow the first updates.
        for parameter in self.gate.parameters() if self.gate else ():
            nn.init.zeros_(parameter)
        for layer in self.heard:
            nn.init.orthogonal_(cast(nn.Linear, layer).weight)

    def forward(self, graph: Any, links: Links | None = None) -> tuple[Padded | Jagged, Tensor]:
        """The nodes' embeddings [hidden], and the values [n]. A node aggregates the targets of its outgoing links.

        A caller that has `links_of(graph)` may give that.
        """
        if links is None and is_padded(graph):
            aggregate, items = self._through_matrix(graph), graph.nodes
        else:
            aggregate, items = self._along_links(graph, links or links_of(graph)), as_jagged(graph.nodes)
        inputs = features(items)
        nodes = self.embed(inputs.flatten(0, -2)).relu_()
        for self_layer, neighbour_layer in zip(self.own, self.heard, strict=True):
            nodes = nodes + self_layer(nodes).addmm_(aggregate(nodes), neighbour_layer.weight.T).relu_()
        embeddings = type(items)(nodes.unflatten(0, inputs.shape[:-1]), items.length)
        if isinstance(embeddings, Padded):  # its padding is finite, and a product is many times as quick as `where`
            total = (embeddings.values * embeddings.mask[..., None]).sum(1)
        else:
            total = masked_sum(embeddings)
        summary = torch.cat([total / items.length.clamp(min=1)[:, None], total / self.sum_scale], -1)
        return embeddings, self.critic(summary)[:, 0]

    def _through_matrix(self, graph: Any) -> Callable[[Tensor], Tensor]:
        (width,), sources = graph.nodes.widths, graph.links.values[..., 0].long()
        weights, count = graph.links.mask.float(), len(sources)
        degree = weights.new_zeros(count, width).scatter_add_(1, sources, weights)
        weights = weights * degree.clamp_(min=1).rsqrt_().gather(1, sources)
        if self.gate is not None:
            weights = weights * 2 * self.gate(features(graph.edges))[..., 0].sigmoid()
        (matrix,) = link_matrices(graph, weights)
        return lambda nodes: matrix.bmm(nodes.unflatten(0, (count, width))).flatten(0, 1)

    def _along_links(self, graph: Any, links: Links) -> Callable[[Tensor], Tensor]:
        weights = links.by_source.degree.rsqrt().index_select(0, links.sources)
        if self.gate is not None:
            weights = weights * 2 * self.gate(features(as_jagged(graph.edges))).view(-1).sigmoid()
        return lambda nodes: links.aggregate(nodes, weights)


def link_matrices(graph: Any, *weights: Tensor) -> list[Tensor]:
    """For each of `weights` [n, links] of a padded graph, their sums [n, nodes, nodes], by source and target."""
    (width,), (sources, targets) = graph.nodes.widths, graph.links.values.unbind(-1)
    cells = targets.add(sources, alpha=width).long()
    sums = (each.new_zeros(len(each), width * width).scatter_add_(1, cells, each) for each in weights)
    return [each.view(len(each), width, width) for each in sums]


def is_padded(graph: Any) -> bool:
    """Whether both the nodes and the links have a maximum."""
    return isinstance(graph.nodes, Padded) and isinstance(graph.links, Padded)


def as_jagged(rows: Padded | Jagged) -> Jagged:
    return rows.jagged() if isinstance(rows, Padded) else rows


def features(items: Padded | Jagged) -> Tensor:
    """The values of nodes or edges as floats: [n, width, features], or [total, features]."""
    values, axes = items.values, 2 if isinstance(items, Padded) else 1
    return values.reshape(*values.shape[:axes], math.prod(values.shape[axes:])).float()


def links_of(graph: Any) -> Links:
    links, first_nodes = as_jagged(graph.links), offsets_of(graph.nodes.length)
    shift = first_nodes.index_select(0, links.row)
    return Links(links.values[:, 0] + shift, links.values[:, 1] + shift, first_nodes)
