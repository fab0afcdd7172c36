"""Agents that act on a graph, each with the random policy that keeps to the same rules."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor, nn

from rlbuffers.buffers.step import Step
from rlbuffers.core.varying import Padded
from rlbuffers.recipes.agent import Agent, Observations, output_layer
from rlbuffers.recipes.distributions import Categorical, Distribution, LegalActionChoice, RaggedCategorical
from rlbuffers.recipes.graph_network import GraphNetwork, adjacency, features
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
        nodes, value = self.network(graph)
        position_nodes = positions.values.long()[..., None]
        pairs = self.origin(nodes.take_along_dim(position_nodes, 1))[:, :, None] + self.target(nodes)[:, None]
        logits = self.score(pairs.relu())[..., 0]  # [n, positions, nodes]
        if self.toll is not None:
            logits = logits + adjacency(graph, self.toll(features(graph.edges))[..., 0]).take_along_dim(
                position_nodes, 1
            )
        reachable = adjacency(graph).take_along_dim(position_nodes, 1) > 0
        return RaggedCategorical(Categorical(logits, reachable), positions), value

    @staticmethod
    def random_policy(step: Step) -> Padded:
        links, positions = step.observation.graph.links, step.observation.positions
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
        logits = self.score(nodes.take_along_dim(legal.values[..., :1].long(), 1))[..., 0]
        return LegalActionChoice(Categorical(logits, legal.mask), legal.values[..., 1:]), value

    @staticmethod
    def random_policy(step: Step) -> np.ndarray:
        legal = step.observation.legal
        chosen = (step.random()[:, 0] * legal.length).astype(np.int64)
        return legal.values[np.arange(len(chosen)), chosen, 1:]
