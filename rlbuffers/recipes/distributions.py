"""Distributions of actions. They draw from `step.random`, so that every sampler takes the same actions."""

from __future__ import annotations

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from rlbuffers.buffers.step import Step
from rlbuffers.core.varying import Padded
from rlbuffers.learning.masked import masked_log_softmax, masked_sum


class Distribution(Protocol):
    """A batch of n distributions. `log_prob` and `entropy` are [n], and `mode` gives the likeliest actions."""

    def sample(self, step: Step) -> Any: ...
    def mode(self) -> Any: ...
    def log_prob(self, action: Any) -> Tensor: ...
    def entropy(self) -> Tensor: ...


class Gaussian:
    """Independent normals, with `mean` [n, ...] and one `log_std` [...] for all n."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.std, self.size = mean, log_std.exp(), log_std.numel()
        self.log_normalizer = log_std.sum() + self.size * math.log(2 * math.pi) / 2

    def sample(self, step: Step) -> Tensor:
        return self.mean.addcmul(self.std, torch.special.ndtri(step.random(self.size)).view_as(self.mean))

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        noise = ((action - self.mean) / self.std).reshape(-1, self.size)
        return (noise * noise).sum(1) * -0.5 - self.log_normalizer

    def entropy(self) -> Tensor:
        return (self.log_normalizer + self.size / 2).expand(self.mean.shape[0])


class Categorical:
    """An index along the last axis of `logits`, plus `start`. Only the indices where `mask` is true can be drawn."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None, start: int = 0) -> None:
        self.mask, self.start = mask, start
        self.log_p = logits.log_softmax(-1) if mask is None else masked_log_softmax(logits, mask)

    def sample(self, step: Step) -> Tensor:
        uniforms = step.random(math.prod(self.log_p.shape[1:])).view_as(self.log_p)
        return self._argmax(self.log_p - uniforms.log_().neg_().log_())  # the Gumbel-max trick

    def mode(self) -> Tensor:
        return self._argmax(self.log_p)

    def log_prob(self, action: Tensor) -> Tensor:
        indices = action.long() - self.start if self.start else action.long()
        return self.log_p.gather(-1, indices.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_p.exp() * self.log_p).sum(-1)

    def _argmax(self, scores: Tensor) -> Tensor:
        indices = (scores if self.mask is None else scores.where(self.mask, -math.inf)).argmax(-1)
        return indices + self.start if self.start else indices


class RaggedCategorical:
    """A variable-length action: one independent choice [n, width] for each real entry of `slots`."""

    def __init__(self, choices: Categorical, slots: Padded) -> None:
        self.choices, self.slots = choices, slots

    def sample(self, step: Step) -> Padded:
        return Padded(self.choices.sample(step), self.slots.length)

    def mode(self) -> Padded:
        return Padded(self.choices.mode(), self.slots.length)

    def log_prob(self, action: Padded) -> Tensor:
        return masked_sum(self.choices.log_prob(action.values), action.mask)

    def entropy(self) -> Tensor:
        return masked_sum(self.choices.entropy(), self.slots.mask)


class LegalActionChoice:
    """A choice among the legal actions in `rows` [n, width, k], which are distinct. `choice` picks the row."""

    def __init__(self, choice: Categorical, rows: Tensor) -> None:
        self.choice, self.rows = choice, rows

    def sample(self, step: Step) -> Tensor:
        return self._row(self.choice.sample(step))

    def mode(self) -> Tensor:
        return self._row(self.choice.mode())

    def log_prob(self, action: Tensor) -> Tensor:
        # A row of padding may match too, but it comes later, and argmax takes the first.
        return self.choice.log_prob((self.rows == action[:, None]).all(-1).byte().argmax(-1))

    def entropy(self) -> Tensor:
        return self.choice.entropy()

    def _row(self, index: Tensor) -> Tensor:
        return self.rows.take_along_dim(index[:, None, None], 1)[:, 0]
