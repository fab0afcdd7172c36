"""The rows that can be drawn, as a selector sees them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers import native
from rlbuffers.core.tree import ArrayTree
from rlbuffers.native.twins.chain import StepChain
from rlbuffers.native.twins.tree import MassTree, tree_size
from rlbuffers.replay.storage.header import DIRTY, END, MAX_MASS, RANDOM_COUNTER, SELECTOR_STATE, START, Header
from rlbuffers.replay.storage.validate import as_keys
from rlbuffers.schema.slots import Slot

ACTIVE, UNCHANGED, INACTIVE = 1, 0, -1
ONE, ZERO = np.ones(1), np.zeros(1)


class Pool:
    """The drawable rows in order of age, and the table's random generator.

    A row's *rank* is its place among the drawable rows, from the oldest. In a `Table` every row is drawable, so a rank
    is an offset. In a `Replay` a sum tree of ones and zeros turns ranks into keys. A row's *mass* is its unnormalised
    probability, under a selector that has masses. The mass of a row that cannot be drawn is kept, but inactive.
    """

    def __init__(self, arrays: dict[str, np.ndarray], header: Header, capacity: int, seed: int) -> None:
        self._header, self._floats, self._capacity, self.seed = header, header.cast("B").cast("d"), capacity, seed
        self._nodes = {name: arrays[name] for name in ("ranks", "masses") if name in arrays}
        trees = {name: native.mass_tree(nodes, capacity) for name, nodes in self._nodes.items()}
        self._ranks: Any = trees.get("ranks")
        self._masses: Any = trees.get("masses")
        self._chain: Any = None

    @staticmethod
    def slots(capacity: int, ranks: bool, masses: bool) -> dict[str, Slot]:
        wanted = {"ranks": ranks, "masses": masses}
        return {name: Slot((tree_size(capacity),), np.dtype(np.float64)) for name in wanted if wanted[name]}

    def make_chain(
        self, links: np.ndarray, rule: tuple[int, int, int, int, int], successors: bool, across: bool
    ) -> StepChain:
        """A `Replay`'s chain kernel, which keeps the trees up to date with the steps that can be drawn."""
        self._chain = native.step_chain(links, *rule, self._ranks, self._masses, successors, across)
        return self._chain

    def read_with(self, method: Callable[[np.ndarray], ArrayTree]) -> None:
        """Give `get` a method of the table. It is held weakly, so that a dropped table's memory is freed at once."""
        self._read: Any = weakref.WeakMethod(method)

    # For selectors.

    def __len__(self) -> int:
        return self._header[END] - self._header[START] if self._ranks is None else int(self._ranks.total())

    def keys(self, ranks: Any) -> np.ndarray:
        """The keys at `ranks` [n], where 0 is the oldest row and `len(pool) - 1` the newest."""
        ranks = np.asarray(ranks)
        if ranks.ndim != 1 or ranks.dtype.kind not in "iu" or ((ranks < 0) | (ranks >= len(self))).any():
            raise IndexError(f"Ranks must be a list of integers from 0 to {len(self) - 1}, got {ranks!r}.")
        keys = ranks.astype(np.int64)
        if self._ranks is None:
            return keys + self._header[START]
        self._ranks.find(keys, keys, self._header[START])
        return keys

    def get(self, keys: ArrayLike) -> ArrayTree:
        """The stored fields of the rows with these `keys` [n]: in a `Replay` those of single steps, under any view."""
        return self._read()(as_keys(keys))

    def random(self, n: int) -> np.ndarray:
        """[n] uniforms in (0, 1), from the generator that the table shares and saves."""
        out = np.empty((1, n))
        native.uniform(out, np.array([self._next_random_stream()], np.int64), 0)
        return out[0]

    def uniform_keys(self, n: int, distinct: bool = False) -> np.ndarray:
        """`n` keys, each drawable row as likely as any other."""
        header = self._header
        if self._ranks is None:
            return self._integers(n, header[START], header[END] - header[START], distinct)
        # Where many slots are drawable, trying them at random touches less memory than ranking does.
        start, end = header[START], header[END]
        if not distinct and 4 * self._ranks.total() >= end - start:
            keys = np.empty(n, np.int64)
            if self._chain.draw(start, end, keys, self._next_random_stream()):
                return keys
        return self._draw_ranks(self._ranks, n, distinct)

    def masses(self, keys: np.ndarray) -> np.ndarray:
        """Float64 [n]: the mass of each key's row."""
        return np.abs(self._nodes["masses"][keys % self._capacity])

    def total_mass(self) -> float:
        return float(self._masses.total())

    def set_masses(self, keys: np.ndarray, masses: np.ndarray) -> tuple[int, float]:
        """Set float64 `masses`, [n] or [1]. Returns how many of the keys were in the table, and their highest mass."""
        header = self._header
        header[DIRTY] = 1
        result: tuple[int, float] = self._masses.set(keys, masses, header[START], header[END], UNCHANGED)
        header[DIRTY] = 0
        return result

    def weighted_keys(self, n: int, beta: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Keys in proportion to mass, their weights of (least mass / mass) ** beta, and their probabilities."""
        keys, weights, probabilities = np.empty(n, np.int64), np.empty(n, np.float32), np.empty(n)
        self._masses.draw(keys, weights, probabilities, self._next_random_stream(), self._header[START], beta)
        return keys, weights, probabilities

    def distinct_keys_with_mass(self, n: int) -> np.ndarray:
        """`n` different keys among the rows with a mass of 1. Every mass must be 0 or 1."""
        return self._draw_ranks(self._masses, n, True)

    @property
    def selector_state(self) -> int:
        """One integer that the selector may keep with the table."""
        return int(self._header[SELECTOR_STATE])

    @selector_state.setter
    def selector_state(self, value: int) -> None:
        self._header[SELECTOR_STATE] = value

    def _next_random_stream(self) -> int:
        number = self._header[RANDOM_COUNTER] = self._header[RANDOM_COUNTER] + 1
        return native.random_stream(self.seed, number)

    def _integers(self, n: int, low: int, count: int, distinct: bool) -> np.ndarray:
        if distinct and 2 * n > count:
            return self.random(count).argsort(kind="stable")[:n].astype(np.int64) + low
        out = np.empty(n, np.int64)
        native.integers(out, self._next_random_stream(), low, count, distinct)
        return out

    def _draw_ranks(self, tree: MassTree, n: int, distinct: bool) -> np.ndarray:
        keys = self._integers(n, 0, int(tree.total()), distinct)
        tree.find(keys, keys, self._header[START])
        return keys

    # For tables, which have set DIRTY.

    def add_masses(self, keys: np.ndarray, masses: np.ndarray | None, default: float, start: int, end: int) -> None:
        """Give new rows `masses`, or else the highest mass seen, or else `default`. [start, end) are the keys held.

        A `Replay`'s masses start inactive, until its chain finds their steps drawable.
        """
        if masses is None:
            masses = np.array([self.max_mass or default])
        _, highest = self._masses.set(keys, masses, start, end, ACTIVE if self._ranks is None else INACTIVE)
        self.raise_max_mass(highest)

    @property
    def max_mass(self) -> float:
        """The highest mass that any row has had."""
        return self._floats[MAX_MASS]

    @max_mass.setter
    def max_mass(self, mass: float) -> None:
        self._floats[MAX_MASS] = mass

    def raise_max_mass(self, mass: float) -> None:
        if mass > self._floats[MAX_MASS]:
            self._floats[MAX_MASS] = mass

    def deactivate(self, start: int, end: int) -> None:
        """Make the masses of a `Table`'s rows with these keys inactive."""
        self._masses.set(np.arange(start, end, dtype=np.int64), None, start, end, INACTIVE)

    def rebuild(self, drawable: np.ndarray) -> None:
        """Make the trees agree with `drawable`, which has a flag for each slot up to the last in use."""
        for name, nodes in self._nodes.items():
            leaves = nodes[: len(drawable)]
            leaves[:] = drawable if name == "ranks" else np.copysign(leaves, drawable - 0.5)
            beyond = nodes[len(drawable) : self._capacity]
            beyond[beyond != 0] = 0
            (self._ranks if name == "ranks" else self._masses).rebuild()
