"""Agents that act on a graph, each with the random policy that keeps to the same rules."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlbuffers.buffers.step import Step
from rlbuffers.buffers.tensors import to_numpy, to_torch
from rlbuffers.core.tree import ArrayOrTensor, is_on_host
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.learning.take import take
from rlbuffers.recipes.agent import Agent, Observations, output_layer
from rlbuffers.recipes.distributions import Distribution, JaggedMoves, LegalActionChoice, PaddedMoves
from rlbuffers.recipes.graph_links import Links
from rlbuffers.recipes.graph_network import GraphNetwork, as_jagged, features, is_padded, link_matrices, links_of
from rlbuffers.schema import Graph


class GraphAgent(Agent):
    """For observations that have a `graph`."""

    def __init__(self, graph: Graph, hidden: int, layers: int) -> None:
        super().__init__()
        self.network = GraphNetwork(graph, hidden, layers)

    def padded_sizes(self, observations: Observations) -> ArrayOrTensor | None:
        return observations.graph.nodes.length if is_padded(observations.graph) else None

    def value(self, step: Step) -> Tensor:
        return self.network(step.observation.graph)[1]


class MovingAgent(GraphAgent):
    """For observations of `graph` and `positions`: the action moves each position along one of its node's links."""

    def __init__(self, graph: Graph, hidden: int, layers: int) -> None:
        super().__init__(graph, hidden, layers)
        self.origin, self.target = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)
        self.score = output_layer(hidden, 1)
        # The score of a link's own features. The layers' names are keys of saved checkpoints.
        self.toll = None if graph.edges is None else output_layer(math.prod(graph.edges.shape), 1)

    def distribution_and_value(self, observation: Observations) -> tuple[Distribution, Tensor]:
        graph, positions = observation.graph, observation.positions
        if is_padded(graph) and isinstance(positions, Padded):
            nodes, value = self.network(graph)
            return self._padded_moves(graph, nodes, positions), value
        nodes, value = self.network(graph, links := links_of(graph))
        return self._jagged_moves(graph, links, nodes, as_jagged(positions)), value

    def _padded_moves(self, graph: Any, nodes: Padded, positions: Padded) -> PaddedMoves:
        """Gives each position a logit for every node, and masks the nodes that no link leads to."""
        origins, real = self.origin(take(nodes, positions).values), graph.links.mask.float()
        (slots,), (width,) = positions.widths, nodes.widths
        tolls = torch.zeros_like(real) if self.toll is None else real * self.toll(features(graph.edges))[..., 0]
        own_rows = (positions.values.long() * positions.mask)[..., None].expand(-1, -1, width)
        link_counts, logits = (matrix.gather(1, own_rows) for matrix in link_matrices(graph, real, tolls))
        reachable = link_counts.bool() & positions.mask[..., None]
        if not is_on_host(reachable):  # a CUDA graph allows no shape that depends on the data
            scores = self.score((origins[:, :, None] + self.target(nodes.values)[:, None]).relu_())[..., 0]
            return PaddedMoves(logits + scores, reachable, positions)
        row, slot, node = reachable.nonzero().unbind(1)
        pairs = self.target(nodes.values.flatten(0, 1).index_select(0, node.add(row, alpha=width)))
        pairs += origins.flatten(0, 1).index_select(0, slot.add(row, alpha=slots))
        logits = logits.index_put((row, slot, node), self.score(pairs.relu_())[:, 0], accumulate=True)
        return PaddedMoves(logits, reachable, positions)

    def _jagged_moves(self, graph: Any, links: Links, nodes: Jagged, positions: Jagged) -> JaggedMoves:
        """Scores only the nodes that each position has a link to."""
        tolls = None if self.toll is None else self.toll(features(as_jagged(graph.edges)))[:, 0]
        targets, logits = _neighbours(links, positions, tolls)
        first_nodes = nodes.offsets[positions.row[targets.row]]
        origins = self.origin(take(nodes, positions).values).index_select(0, targets.row)
        pairs = origins + self.target(nodes.values.index_select(0, first_nodes + targets.values[:, 0]))
        return JaggedMoves(logits + self.score(pairs.relu())[:, 0], targets, positions)

    @staticmethod
    def random_policy(step: Step) -> Padded | Jagged:
        graph, positions = step.observation.graph, step.observation.positions
        if not (is_padded(graph) and isinstance(positions, Padded)):
            graph, positions = to_torch((graph, as_jagged(positions)))
            targets, zeros = _neighbours(links_of(graph), positions, None)
            return to_numpy(JaggedMoves(zeros, targets, positions).sample(step))
        links = graph.links
        outgoing = (links.values[:, None, :, 0] == positions.values[..., None]) & links.mask[:, None]
        chosen = (step.random(outgoing[0].size).reshape(outgoing.shape) * outgoing).argmax(-1)
        return Padded(np.take_along_axis(links.values[..., 1], chosen, 1), positions.length)


class PickingAgent(GraphAgent):
    """For observations of `graph` and `legal`, each of whose rows is a node followed by the action that picks it."""

    def __init__(self, graph: Graph, hidden: int, layers: int) -> None:
        super().__init__(graph, hidden, layers)
        self.score = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), output_layer(hidden, 1))

    def distribution_and_value(self, observation: Observations) -> tuple[Distribution, Tensor]:
        nodes, value = self.network(observation.graph)
        legal = observation.legal
        form, values = type(legal), legal.values
        logits = self.score(take(nodes, form(values[..., 0], legal.length)).values)[..., 0]
        return LegalActionChoice(form(logits, legal.length), form(values[..., 1:], legal.length)), value

    @staticmethod
    def random_policy(step: Step) -> np.ndarray:
        legal = step.observation.legal
        chosen = (step.random()[:, 0] * legal.length).astype(np.int64)
        return take(legal, Padded(chosen[:, None], legal.length.clip(max=1))).values[:, 0, 1:]


def _neighbours(links: Links, positions: Jagged, weights: Tensor | None) -> tuple[Jagged, Tensor]:
    """For each position, a row of the distinct nodes [1] that its own node links to, as indices within its graph.

    Each of these comes with the sum of the `weights` [links] of the links that lead to it, which by default are 0.
    """
    first_nodes, count = links.first_nodes[positions.row], links.node_count
    leaving = Jagged(links.by_source.order, links.by_source.degree)[first_nodes + positions.values]
    keys = leaving.row * count + links.targets[leaving.values]
    pairs, pair_of_link = keys.unique(return_inverse=True)  # in order of their positions
    sums = torch.zeros(len(pairs), device=pairs.device)
    sums = sums if weights is None else sums.index_add(0, pair_of_link, weights.index_select(0, leaving.values))
    position = pairs // count
    return Jagged((pairs % count - first_nodes[position])[:, None], position.bincount(minlength=len(first_nodes))), sums
