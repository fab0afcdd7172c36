"""Which rows go into which minibatch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlbuffers.core.checks import real_number, switched_on, whole_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayOrTensor, as_numpy
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.learning.reductions import as_booleans


class Batching:
    """Cuts the rows [T, B] into batches. The arguments are those of `minibatches`.

    What is shuffled is a *piece*: `length` successive rows of one column, or a single row if `length` is None.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        size: int,
        length: int | None,
        mask: ArrayOrTensor,
        cost: ArrayOrTensor,
        budget: float | None,
        bucket: bool,
    ) -> None:
        T, B = shape
        self._size, self._bucket = whole_number("size", size), switched_on("bucket", bucket)
        if (cost is None) != (budget is None):
            raise ConfigError("cost and budget come together: give each row's cost, and the most for one batch.")
        if self._bucket and cost is None:
            raise ConfigError("bucket=True needs cost and budget, such as cost=nodes.length, budget=math.inf.")
        self._budget = math.inf if budget is None or budget == math.inf else real_number("budget", budget)

        # The flattened rows of each piece: [pieces], or [length, pieces].
        self._rows: np.ndarray = np.arange(T * B, dtype=np.int64)
        if length is not None:
            runs = T // length if length else 1
            self._rows = self._rows.reshape(runs, length, B).swapaxes(0, 1).reshape(length, runs * B)
        within = tuple(range(self._rows.ndim - 1))
        if mask is not None:
            wanted = as_booleans(_one_for_each_row("mask", mask, shape))
            self._rows = self._rows[..., wanted[self._rows].any(within)]
        self._cost = None if cost is None else _checked_cost(cost, shape)[self._rows].sum(within)

    def epoch(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """The flattened rows of each batch: int64 [n], or [length, n]."""
        order = rng.permutation(self._rows.shape[-1])
        if self._cost is None:
            rows, size = self._rows.take(order, -1), self._size
            return (np.ascontiguousarray(rows[..., start : start + size]) for start in range(0, len(order), size))
        if self._bucket:
            order = order[self._cost[order].argsort(kind="stable")]
        batches = np.split(order, self._starts(self._cost[order]))[1:]
        if self._bucket:  # or each epoch would run from the cheapest rows to the dearest
            batches = [batches[number] for number in rng.permutation(len(batches))]
        return (self._rows.take(pieces, -1) for pieces in batches)

    def _starts(self, costs: np.ndarray) -> list[int]:
        """Where each batch starts, among pieces of these costs."""
        starts: list[int] = []
        total = 0.0
        for place, cost in enumerate(costs.tolist()):
            total += cost
            if not starts or place - starts[-1] == self._size or total > self._budget:
                starts.append(place)
                total = cost
        return starts


def _checked_cost(cost: ArrayOrTensor, shape: tuple[int, int]) -> np.ndarray:
    costs = _one_for_each_row("cost", cost, shape).astype(np.float64)
    if len(wrong := costs[~(np.isfinite(costs) & (costs >= 0))]):
        raise SchemaError(f"got {wrong[0]:g}", "Give finite numbers of at least 0.", "cost")
    return costs


def _one_for_each_row(name: str, value: Any, shape: tuple[int, int]) -> np.ndarray:
    """[T * B] of an argument that is [T, B]."""
    if isinstance(value, Padded | Jagged):
        raise SchemaError(f"got a {type(value).__name__}", "Give one number for each row, such as its .length.", name)
    array = as_numpy(value)
    if array.shape != shape or array.dtype.kind not in "biuf":
        raise SchemaError(f"got {describe(value)}", f"Give one number for each row: the shape {shape}.", name)
    return array.reshape(-1)
