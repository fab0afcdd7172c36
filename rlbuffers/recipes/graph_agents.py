"""Agents that act on a graph, each with the random policy that keeps to the same rules."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlbuffers.buffers.step import Step
from rlbuffers.buffers.tensors import to_numpy, to_torch
from rlbuffers.core.tree import is_on_host
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.learning.take import take
from rlbuffers.recipes.agent import Agent, Observations, output_layer
from rlbuffers.recipes.distributions import Distribution, JaggedMoves, LegalActionChoice, PaddedMoves
from rlbuffers.recipes.graph_links import Links
from rlbuffers.recipes.graph_network import GraphNetwork, as_jagged, features, is_padded, links_of
from rlbuffers.schema import Graph


class MovingAgent(Agent):
    """For observations of `graph` and `positions`: the action moves each position along one of its node's links."""

    def __init__(self, graph: Graph, hidden: int, layers: int) -> None:
        super().__init__()
        self.network = GraphNetwork(graph, hidden, layers)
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
        origins, targets = self.origin(take(nodes, positions).values), self.target(nodes.values)
        (count, slots, _), width, links = origins.shape, targets.shape[1], graph.links
        # [n, positions, links]: whether a link leaves a position, and where it leads.
        leaves = (links.values[:, None, :, 0] == positions.values[..., None]) & links.mask[:, None]
        leaves, ends = leaves.float(), links.values[:, None, :, 1].long().expand_as(leaves)
        logits = origins.new_zeros(count, slots, width)
        reachable = (logits.scatter_add(2, ends, leaves) > 0) & positions.mask[..., None]
        if self.toll is not None:
            logits = logits.scatter_add(2, ends, leaves * self.toll(features(graph.edges)).mT)
        if not is_on_host(reachable):  # a CUDA graph allows no shape that depends on the data
            scores = self.score((origins[:, :, None] + targets[:, None]).relu_())[..., 0]
            return PaddedMoves(logits + scores, reachable, positions)
        row, slot, node = reachable.nonzero().unbind(1)
        pairs = origins.flatten(0, 1).index_select(0, row * slots + slot)
        pairs = pairs + targets.flatten(0, 1).index_select(0, row * width + node)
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


class PickingAgent(Agent):
    """For observations of `graph` and `legal`, each of whose rows is a node followed by the action that picks it."""

    def __init__(self, graph: Graph, hidden: int, layers: int) -> None:
        super().__init__()
        self.network = GraphNetwork(graph, hidden, layers)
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
