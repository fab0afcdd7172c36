"""Learning to branch, from top to bottom: a graph network imitates strong branching, as in Gasse et al. (2019).

The graphs are those of `auctions.py`. No field has a maximum, so every part of an observation is a `Jagged`, and the
network works on the real nodes and edges of a whole batch at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.buffers.step import Decision, Step
from rlbuffers.core.varying import Jagged
from rlbuffers.learning.categorical import Categorical
from rlbuffers.learning.masked import masked_mean
from rlbuffers.learning.minibatches import minibatches
from rlbuffers.learning.take import take
from rlbuffers.recipes.agent import Agent, Observations, output_layer
from rlbuffers.recipes.auctions import CONSTRAINT_FEATURES, EXPERT, VARIABLE_FEATURES
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.settings import BranchingSettings
from rlbuffers.sampling.sampler import Sampler

_EDGES = "constraint__contains__variable"
_CHEAP_EDGES = 700  # strong branching takes about 10 ms on such a graph, and its time grows as the square


class Messages(nn.Module):
    """Updates the nodes of one type from their neighbours of the other."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.send = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU())
        self.update = nn.Sequential(nn.Linear(2 * hidden, hidden), nn.LayerNorm(hidden), nn.ReLU())

    def forward(self, receivers: Tensor, senders: Tensor, to: Tensor, origin: Tensor, weights: Tensor) -> Tensor:
        """`to`, `origin` and `weights` are [edges]: each edge's receiver, its sender and its coefficient."""
        messages = self.send(senders).index_select(0, origin) * weights[:, None]
        received = torch.zeros_like(receivers).index_add(0, to, messages)
        return receivers + self.update(torch.cat([receivers, received], 1))


class BranchingAgent(Agent):
    """Scores each candidate variable. In training mode it leaves `expert_share` of its steps to strong branching.

    On large graphs that share falls, or one huge auction would take most of a run's time.

    Args:
        hidden: The width of a node's embedding.
        layers: The rounds of messages, from the variables to the constraints and back.

    >>> import rlbuffers as rb
    >>> from rlbuffers.recipes.auctions import SCHEMA, Auctions
    >>> with rb.SerialSampler(Auctions, BranchingAgent(16, 1), rb.BatchSpec(T=2, B=1), schema=SCHEMA) as sampler:
    ...     sampler.collect().samples.observation.graph.nodes["variable"].length.shape
    (2, 1)
    """

    expert_share = 0.0

    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.variable = nn.Sequential(nn.Linear(VARIABLE_FEATURES, hidden), nn.ReLU(), nn.Linear(hidden, hidden))
        self.constraint = nn.Linear(CONSTRAINT_FEATURES, hidden)
        self.to_constraints = nn.ModuleList(Messages(hidden) for _ in range(layers))
        self.to_variables = nn.ModuleList(Messages(hidden) for _ in range(layers))
        self.score = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), output_layer(hidden, 1))
        self.critic = nn.Linear(hidden, 1)  # which imitation does not train, but PPO would

    def distribution_and_value(self, observation: Observations) -> tuple[Any, Tensor]:
        nodes, links = observation.graph.nodes, observation.graph.links[_EDGES]
        weights = observation.graph.edges[_EDGES].values
        # Links count within their own graph. These count within the batch.
        edge_constraint = links.values[:, 0] + nodes.constraint.offsets[links.row]
        edge_variable = links.values[:, 1] + nodes.variable.offsets[links.row]

        variables, constraints = self.variable(nodes.variable.values), self.constraint(nodes.constraint.values)
        for to_constraints, to_variables in zip(self.to_constraints, self.to_variables, strict=True):
            constraints = to_constraints(constraints, variables, edge_constraint, edge_variable, weights)
            variables = to_variables(variables, constraints, edge_variable, edge_constraint, weights)

        embeddings = Jagged(variables, nodes.variable.length)
        candidates = take(embeddings, observation.candidates)
        logits = Jagged(self.score(candidates.values)[:, 0], candidates.length)
        return Categorical(logits), self.critic(masked_mean(embeddings))[:, 0]

    def forward(self, step: Step) -> Decision:
        decision = super().forward(step)
        if not self.training:
            return decision
        edges = step.observation.graph.links[_EDGES].length
        share = self.expert_share * (_CHEAP_EDGES / edges).clamp(max=1) ** 2
        return Decision(decision.action.masked_fill(step.random()[:, 0] < share, EXPERT), decision.info)

    @staticmethod
    def random_policy(step: Step) -> np.ndarray:
        return (step.random()[:, 0] * step.observation.candidates.length).astype(np.int64)


class Branching(Learner):
    """Makes the expert's choices likely. The agent takes the other steps, so it is taught in the trees that it makes.

    The arguments are those of `Learner`, which has an example.
    """

    settings: BranchingSettings

    def __init__(self, sampler: Sampler, agent: Agent, settings: BranchingSettings) -> None:
        super().__init__(sampler, agent, settings)
        self.agent.expert_share = settings.expert_share

    def update(self, rollout: Rollout, progress: float) -> Iterator[float]:
        settings, samples = self.settings, rollout.samples
        for observation, choice in minibatches(
            (samples.observation, samples.env_info.choice),
            settings.minibatch,
            settings.epochs,
            mask=samples.action == EXPERT,
            # A step's time and memory follow its edges, so a batch of large graphs has fewer of them.
            cost=samples.observation.graph.links[_EDGES].length,
            budget=settings.edge_budget,
            seed=self.generator,
            device=self.device,
        ):
            distribution, _ = self.agent.distribution_and_value(observation)
            # Not the mean, under which a graph would count for more in a smaller batch.
            yield self.gradient_step(-distribution.log_prob(choice).sum() / settings.minibatch)
