"""Distributions of actions. They draw from `step.random`, so that every sampler takes the same actions."""

from __future__ import annotations

import math
from typing import Any, Protocol

from torch import Tensor

from rlbuffers.buffers.packing import pack
from rlbuffers.buffers.step import Step
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.learning.categorical import Categorical
from rlbuffers.learning.masked import masked_sum
from rlbuffers.learning.take import take
from rlbuffers.recipes.numpy_mlp import standard_normals


class Distribution(Protocol):
    """n distributions, as in `rb.Categorical`. `log_prob` and `entropy` are [n], and `mode` is the likeliest actions.

    On graphs, an action that is not legal has a `log_prob` of 0, so that cloning passes over it.
    """

    def sample(self, step: Step) -> Any: ...
    @property
    def mode(self) -> Any: ...
    def log_prob(self, action: Any) -> Tensor: ...
    def entropy(self) -> Tensor: ...


class Gaussian:
    """Independent normals, with `mean` [n, ...] and one `log_std` [...] for all n."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.std, self.size = mean, log_std.exp(), log_std.numel()
        self.log_normalizer = log_std.sum() + self.size * math.log(2 * math.pi) / 2

    def sample(self, step: Step) -> Tensor:
        return self.mean.addcmul(self.std, standard_normals(step, self.size).view_as(self.mean))

    @property
    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        noise = ((action - self.mean) / self.std).reshape(-1, self.size)
        return (noise * noise).sum(1) * -0.5 - self.log_normalizer

    def entropy(self) -> Tensor:
        return (self.log_normalizer + self.size / 2).expand(self.mean.shape[0])


class Shifted:
    """The index that `choice` picks, plus `start`."""

    def __init__(self, choice: Categorical, start: int) -> None:
        self.choice, self.start = choice, start

    def sample(self, step: Step) -> Tensor:
        return self.choice.sample(step) + self.start

    @property
    def mode(self) -> Tensor:
        return self.choice.mode + self.start

    def log_prob(self, action: Tensor) -> Tensor:
        return self.choice.log_prob(action.long() - self.start)

    def entropy(self) -> Tensor:
        return self.choice.entropy()


class LegalActionChoice:
    """A choice among each row's distinct `actions`, whose entries are [k]. `logits` has one for each entry."""

    def __init__(self, logits: Padded | Jagged, actions: Padded | Jagged) -> None:
        self.choice, self.actions = Categorical(logits), actions

    def sample(self, step: Step) -> Tensor:
        return _entry_at(self.actions, self.choice.sample(step))

    @property
    def mode(self) -> Tensor:
        return _entry_at(self.actions, self.choice.mode)

    def log_prob(self, action: Tensor) -> Tensor:
        index = _index_of(self.actions, action)
        return self.choice.log_prob(index.clamp(min=0)).where(index >= 0, 0)

    def entropy(self) -> Tensor:
        return self.choice.entropy()


class PaddedMoves:
    """A node for each of `positions`, from `logits` [n, positions, nodes], where `reachable` is true."""

    def __init__(self, logits: Tensor, reachable: Tensor, positions: Padded) -> None:
        self.choices, self.positions = Categorical(logits, reachable), positions

    def sample(self, step: Step) -> Padded:
        return Padded(self.choices.sample(step).clamp(min=0), self.positions.length)

    @property
    def mode(self) -> Padded:
        return Padded(self.choices.mode.clamp(min=0), self.positions.length)

    def log_prob(self, action: Padded) -> Tensor:
        log_prob = self.choices.log_prob(action.values)
        return masked_sum(log_prob.where(log_prob != -math.inf, 0), action)

    def entropy(self) -> Tensor:
        return masked_sum(self.choices.entropy(), self.positions)


class JaggedMoves:
    """A node for each of `positions`, from its own row of `targets` [total, 1]. `logits` has one for each target."""

    def __init__(self, logits: Tensor, targets: Jagged, positions: Jagged) -> None:
        self.targets, self.positions = targets, positions
        self.choices = Categorical(Jagged(Jagged(logits, targets.length), positions.length))

    def sample(self, step: Step) -> Jagged:
        return self._nodes(self.choices.sample(step))

    @property
    def mode(self) -> Jagged:
        return self._nodes(self.choices.mode)

    def log_prob(self, action: Padded | Jagged) -> Tensor:
        index = _index_of(self.targets, pack(action).values[:, None])
        return masked_sum(self.choices.log_prob(index.clamp(min=0)).values.where(index >= 0, 0), self.positions)

    def entropy(self) -> Tensor:
        return masked_sum(self.choices.entropy())

    def _nodes(self, indices: Jagged) -> Jagged:
        return Jagged(_entry_at(self.targets, indices.values)[:, 0], indices.length)


def _entry_at(rows: Padded | Jagged, index: Tensor) -> Tensor:
    """Each row's entry [k] at its `index`, or zeros for the -1 of a row with no choice."""
    return take(rows, Padded(index[:, None], (index >= 0).long())).values[:, 0]


def _index_of(rows: Padded | Jagged, entry: Tensor) -> Tensor:
    """Where each row has its `entry` [k], or -1."""
    matches = (rows.values == (entry[:, None] if isinstance(rows, Padded) else entry[rows.row])).all(-1)
    return Categorical(type(rows)(matches.float(), rows.length), matches).mode
