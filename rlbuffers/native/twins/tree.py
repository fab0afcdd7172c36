"""A tree of sums and minima over the masses of a ring's rows."""

from __future__ import annotations

import numpy as np

from rlbuffers.native.twins.random import units

WAYS = 8


def tree_size(capacity: int) -> int:
    """How many doubles a tree has: the leaves, each level of sums up to the root, then each level of minima."""
    sizes = _level_sizes(capacity)
    return sizes[0] + 2 * sum(sizes[1:])


class MassTree:
    """An 8-way tree in the float64 `nodes`, whose first `capacity` are the rows' masses. All zeros is empty.

    A negative leaf is inactive: it remembers its mass, and counts as none. A minimum is the least positive mass
    below it, or 0. A parent is always recomputed from its children, so no error builds up.
    """

    def __init__(self, nodes: np.ndarray, capacity: int, /) -> None:
        sizes, self._capacity = _level_sizes(capacity), capacity
        levels = np.split(nodes, np.cumsum(sizes + sizes[1:])[:-1])
        self._sums, self._least = levels[: len(sizes)], [levels[0], *levels[len(sizes) :]]

    def set(self, keys: np.ndarray, masses: np.ndarray | None, start: int, end: int, sign: int, /) -> tuple[int, float]:
        """Give the keys that lie in [start, end) their float64 `masses`: one each, one for all, or as they are.

        A `sign` of 1 makes them active, -1 inactive, and 0 leaves that alone. For a repeated key the last wins.
        Returns how many lay there, and the highest of their masses.
        """
        keys, leaves = keys.reshape(-1), self._sums[0]
        kept = (keys >= max(start, 0)) & (keys < end)
        slots = keys[kept] % self._capacity
        given = np.abs(leaves[slots] if masses is None else np.broadcast_to(masses.reshape(-1), keys.shape)[kept])
        nodes, last = np.unique(slots[::-1], return_index=True)
        leaves[nodes] = np.copysign(given[::-1][last], sign or leaves[nodes])
        for level in range(1, len(self._sums)):
            nodes = nodes // WAYS
            self._recompute(level, nodes)
        return len(slots), float(given.max(initial=0))

    def rebuild(self) -> None:
        """Recompute everything above the leaves."""
        for level in range(1, len(self._sums)):
            self._recompute(level, np.arange(len(self._sums[level - 1]) // WAYS))

    def total(self) -> float:
        return float(self._sums[-1][0])

    def find(self, out: np.ndarray, ranks: np.ndarray, start: int, /) -> None:
        """Where each mass is 0 or 1: the keys of the rows with mass at int64 `ranks`, counted from the key `start`."""
        newer, node = 0.0, start % self._capacity
        for sums in self._sums[:-1]:
            newer += np.maximum(sums[node - node % WAYS : node], 0).sum()
            node //= WAYS
        targets = ranks.reshape(-1) + 0.5 + newer
        slots = self._descend(targets - (targets >= self.total()) * self.total())
        out.reshape(-1)[:] = start + (slots - start) % self._capacity

    def draw(
        self, keys: np.ndarray, weights: np.ndarray, probabilities: np.ndarray, stream: int, start: int, beta: float, /
    ) -> None:
        """Draw `keys` [n], from `start` on, in proportion to mass, with float64 `probabilities` and with float32
        `weights` of (least mass / mass) ** beta."""
        slots = self._descend(units(np.uint64(stream), np.arange(len(keys), dtype=np.uint64)) * self.total())
        masses = self._sums[0][slots]
        keys[:] = start + (slots - start) % self._capacity
        probabilities[:], weights[:] = masses / self.total(), (self._least[-1][0] / masses) ** beta

    def _recompute(self, level: int, nodes: np.ndarray) -> None:
        self._sums[level][nodes] = np.maximum(self._sums[level - 1].reshape(-1, WAYS)[nodes], 0).cumsum(axis=1)[:, -1]
        children = self._least[level - 1].reshape(-1, WAYS)[nodes]
        least = children.min(axis=1, where=children > 0, initial=np.inf)
        self._least[level][nodes] = np.where(least < np.inf, least, 0)

    def _descend(self, targets: np.ndarray) -> np.ndarray:
        nodes, rows = np.zeros(len(targets), np.int64), np.arange(len(targets))
        for sums in self._sums[-2::-1]:
            children = np.maximum(sums.reshape(-1, WAYS)[nodes], 0)
            running = children.cumsum(axis=1)
            # Rounding can carry a target past the last child with mass.
            last = WAYS - 1 - (children[:, ::-1] > 0).argmax(axis=1)
            ways = np.minimum((running[:, :-1] <= targets[:, None]).sum(axis=1), last)
            targets = targets - np.where(ways > 0, running[rows, ways - 1], 0)
            nodes = nodes * WAYS + ways
        return nodes


def to_masses(out: np.ndarray, priorities: np.ndarray, alpha: float, eps: float, limit: float, /) -> int:
    """Fill float64 `out` with (priority + eps) ** alpha. Returns the place of the first priority that is negative
    or not finite, or whose mass passes `limit`, or -1."""
    priorities = priorities.reshape(out.shape).astype(np.float64)
    with np.errstate(all="ignore"):
        out[:] = (priorities + eps) ** alpha
    good = (priorities >= 0) & (priorities < np.inf) & (out <= limit)
    return -1 if good.all() else int(good.argmin())


def _level_sizes(capacity: int) -> list[int]:
    sizes: list[int] = []
    while not sizes or capacity > 1:
        capacity = -(-capacity // WAYS)
        sizes.append(capacity * WAYS)
    return [*sizes, WAYS]
