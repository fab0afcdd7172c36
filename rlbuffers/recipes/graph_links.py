"""The links of a batch of graphs, and the sums along them. Nothing is made for each link's message."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Grouping(NamedTuple):
    """The links in the order of one of their ends."""

    order: Tensor  # [links]
    other_ends: Tensor  # [links], in that order
    degree: Tensor  # [nodes]
    starts: Tensor  # [nodes]: where each node's links begin

    def sums(self, nodes: Tensor, weights: Tensor) -> Tensor:
        """For each node, the sum over its links of the link's weight times the vector of the node at the other end."""
        weights = weights.index_select(0, self.order)
        return torch.nn.functional.embedding_bag(
            self.other_ends, nodes.detach(), self.starts, mode="sum", per_sample_weights=weights.detach()
        )


class Links:
    """Links from `sources` to `targets`, which are int64 indices among all the nodes of a batch.

    `first_nodes` [graphs + 1] has the index at which each graph starts, and then the number of nodes.
    """

    def __init__(self, sources: Tensor, targets: Tensor, first_nodes: Tensor) -> None:
        self.sources, self.targets = sources, targets
        self.first_nodes, self.node_count = first_nodes, int(first_nodes[-1])
        self.by_source = self._grouped(self.sources, self.targets)

    @functools.cached_property
    def by_target(self) -> Grouping:
        return self._grouped(self.targets, self.sources)

    def aggregate(self, nodes: Tensor, weights: Tensor) -> Tensor:
        """For each of `nodes` [total, k], the sum of its links' targets, times those links' `weights` [links]."""
        return _Aggregate.apply(nodes, weights, self)

    def _grouped(self, ends: Tensor, other_ends: Tensor) -> Grouping:
        # NumPy sorts plain integers several times as fast as any argsort, so each link's number rides in the low bits.
        keys = np.sort(ends.cpu().numpy() << 32 | np.arange(len(ends)))
        order, degree = torch.from_numpy(keys & 0xFFFFFFFF).to(ends.device), ends.bincount(minlength=self.node_count)
        return Grouping(order, other_ends.index_select(0, order), degree, degree.cumsum(0) - degree)


class _Aggregate(torch.autograd.Function):
    """The nodes' gradient is the same sum along the reversed links. `embedding_bag`'s own is many times slower."""

    @staticmethod
    def forward(context: Any, nodes: Tensor, weights: Tensor, links: Links) -> Tensor:
        context.save_for_backward(nodes, weights)
        context.links = links
        return links.by_source.sums(nodes, weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (nodes, weights), links, of_weights = context.saved_tensors, context.links, None
        if context.needs_input_grad[1]:
            of_weights = gradient.index_select(0, links.sources).mul_(nodes.index_select(0, links.targets)).sum(1)
        return links.by_target.sums(gradient.contiguous(), weights), of_weights, None
