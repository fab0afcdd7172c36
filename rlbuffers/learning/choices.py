"""The two layouts of a `Categorical`'s logits, as tensors: along a last axis, or in the rows of a `Jagged`.

Both have `shape`, that of the batch of distributions, and `log_p`, which is 0 for a choice that is not legal.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from rlbuffers.core.tree import is_on_host, namespace
from rlbuffers.core.varying import Jagged
from rlbuffers.learning.indices import check_within
from rlbuffers.learning.masked import masked_log_softmax
from rlbuffers.learning.reductions import OverRows
from rlbuffers.native.twins import GAMMA

if TYPE_CHECKING:
    from torch import Tensor

# For int64 keys [...] and a count k, uniforms [..., k]. A key's j-th is the first of the key plus j * NEXT_UNIFORM.
Uniforms: TypeAlias = Callable[["Tensor", int], "Tensor"]
NEXT_UNIFORM = (GAMMA + 2**63) % 2**64 - 2**63


class DenseChoices:
    """Choices along the last axis of `logits`. Only those in `legal` can be drawn, and actions are below `length`."""

    def __init__(self, logits: Tensor, legal: Tensor | None, length: Tensor | None = None) -> None:
        self.shape, self.width = tuple(logits.shape[:-1]), logits.shape[-1]
        self.length = self.width if length is None else length
        if not self.width:  # one choice that is not legal stands in, so that there is something to reduce
            logits = logits.sum(-1, keepdim=True)
            legal = logits != 0
        self._is_moderate = _is_moderate(logits)
        if not self._is_moderate:
            legal = logits != -math.inf if legal is None else legal & (logits != -math.inf)
        elif legal is not None:
            legal = legal.clone()  # a caller that picks one choice after another goes on to change its mask
        self.legal, self.has_choice = legal, None if legal is None else legal.any(-1)
        if legal is None:
            self.log_p = logits.log_softmax(-1)
        elif self._is_moderate:  # so a penalty leaves an illegal choice no probability, and nothing overflows
            penalty, is_legal = namespace(logits).finfo(logits.dtype).max / 4, legal.to(logits.dtype)
            self.log_p = logits.add(is_legal - 1, alpha=penalty).log_softmax(-1) * is_legal
        else:
            self.log_p = masked_log_softmax(logits, legal)

    def uniforms(self, draw: Uniforms, keys: Tensor) -> Tensor:
        """A uniform for each choice, given a key for each distribution."""
        return draw(keys, self.log_p.shape[-1])

    def argmax(self, scores: Tensor) -> Tensor:
        """The first legal choice with the highest score, or -1."""
        if self.legal is None or self.has_choice is None:
            return scores.argmax(-1)
        return scores.where(self.legal, -math.inf).argmax(-1).where(self.has_choice, -1)

    def log_prob(self, action: Tensor) -> Tensor:
        if self.legal is None or self.has_choice is None:
            try:
                return self.log_p.gather(-1, action.unsqueeze(-1)).squeeze(-1)
            except (RuntimeError, IndexError):  # on the CPU, gather makes the check itself
                check_within(action, self.length, None, "action")
                raise
        check_within(action, self.length, self.has_choice, "action")
        index = (action * self.has_choice).unsqueeze(-1)
        log_p = self.log_p.gather(-1, index).where(self.legal.gather(-1, index), -math.inf)
        return log_p.squeeze(-1).where(self.has_choice, 0)

    def entropy(self) -> Tensor:
        return -(self.log_p.exp() * self.log_p if self._is_moderate else _weighted(self.log_p)).sum(-1)


class JaggedChoices:
    """`DenseChoices`' methods where the choices are the entries of each row of `logits`. Nothing is padded."""

    def __init__(self, logits: Jagged, legal: Tensor | None) -> None:
        values, self.rows, self.shape = logits.values, OverRows(logits), logits.shape
        self.length, self.index = logits.length, places_in_rows(logits)
        self.legal = values != -math.inf if legal is None else legal & (values != -math.inf)
        self.has_choice = self.rows.sum(self.legal) > 0
        self.log_p = masked_log_softmax(values.where(self.legal, -math.inf), logits).where(self.legal, 0)

    def uniforms(self, draw: Uniforms, keys: Tensor) -> Tensor:
        return draw(keys.reshape(-1)[self.rows.row] + self.index * NEXT_UNIFORM, 1)[:, 0]

    def argmax(self, scores: Tensor) -> Tensor:
        scores = scores.where(self.legal, -math.inf)
        best = self.legal & ~(scores < self.rows.max_at_entries(scores))  # a row of NaN still has a best
        first = self.index.new_full((math.prod(self.shape),), len(scores))
        first = first.scatter_reduce(0, self.rows.row, self.index.where(best, len(scores)), "amin")
        return first.reshape(self.shape).where(self.has_choice, -1)

    def log_prob(self, action: Tensor) -> Tensor:
        check_within(action, self.length, self.has_choice, "action")
        chosen = (self.index == action.reshape(-1)[self.rows.row]) & self.has_choice.reshape(-1)[self.rows.row]
        return self.rows.sum(self.log_p.where(self.legal, -math.inf).where(chosen, 0))

    def entropy(self) -> Tensor:
        return -self.rows.sum(_weighted(self.log_p))


def places_in_rows(rows: Jagged) -> Tensor:
    """Int64 [total]: the index of each entry within its row."""
    row = rows.row
    return namespace(row).arange(len(row), device=row.device) - rows.offsets[row]


def _is_moderate(logits: Tensor) -> bool:
    """Whether the logits are known to be far from overflowing. They then need none of the guards against -inf, which
    would be a third of a small policy's operations."""
    torch = namespace(logits)
    return is_on_host(logits) and torch.linalg.vector_norm(logits, 1).item() < torch.finfo(logits.dtype).max ** 0.5


def _weighted(log_p: Tensor) -> Tensor:
    """p log p. It is 0 where p is, so that a logit such as the lowest float gives no NaN in a gradient."""
    log_p = log_p.where(log_p.exp() != 0, 0)
    return log_p.exp() * log_p
