"""Branch and bound on combinatorial auctions, with gyozas and SCIP. An episode's return is minus its tree's nodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from rlbuffers.core.checks import as_int, require, whole_number
from rlbuffers.core.errors import ConfigError
from rlbuffers.schema import Array, HeteroGraph, Schema, Sequence

EXPERT = -1  # the action that leaves the choice to strong branching
CONTAINS = ("constraint", "contains", "variable")
VARIABLE_FEATURES, CONSTRAINT_FEATURES = 19, 5
SCHEMA: dict[str, Schema] = {
    "observation": {
        "graph": HeteroGraph(
            nodes={"variable": Array((VARIABLE_FEATURES,)), "constraint": Array((CONSTRAINT_FEATURES,))},
            edges={CONTAINS: Array(())},
        ),
        "candidates": Sequence(Array((), "int64"), stack=True),
    },
    "action": Array((), "int64"),
    "env_info": {"choice": Array((), "int64")},
}

_LARGEST_FACTOR = 6  # of `bids`. Far out in the tail, one auction takes hours to generate, let alone to solve
_SOLVER_SETTINGS = {"conflict/enable": False, "misc/catchctrlc": False}


class Auctions(gymnasium.Env):
    """Each episode solves a new auction, and each step picks a variable to branch on. It needs the `branching` extra.

    `SCHEMA` describes it. An observation has the linear program's `graph`, and `candidates`: the fractional variables.
    An action is an index into `candidates`, or `EXPERT`; either way `info["choice"]` is the index that was branched on.
    The last observation is None.

    Args:
        bids: The fewest bids of an auction. Each bid is a variable, and there are a third as many items.
        tail: The index of the Pareto distribution of the bids: one auction in `2**tail` has over twice the fewest,
            and one in `4**tail` over four times. None has over six times.

    In `graph`, a `variable` has 19 features, a `constraint` 5, and an edge its coefficient. Each feature is divided by
    its largest size in that graph, and NaN becomes 0. Presolving, cuts, heuristics and conflict analysis are off, so
    that auctions this small need a tree, and an auction that is solved at its root is skipped. SCIP's state cannot be
    saved, so a resumed run cuts the episodes in progress.

    >>> env = Auctions(bids=40)
    >>> observation, _ = env.reset(seed=0)
    >>> observation["graph"]["nodes"]["variable"].shape[1], len(observation["candidates"]) > 0
    (19, True)
    >>> env.close()
    """

    def __init__(self, bids: int = 70, tail: float = 4.0) -> None:
        self.bids, self.tail = whole_number("bids", bids, 40), tail  # fewer hardly ever need branching
        if not isinstance(tail, int | float) or not tail > 1:
            raise ConfigError(f"tail must be a number above 1, got {tail!r}.")
        gyozas = require("gyozas", "branching")
        self._solver = gyozas.Environment(self._instances(), gyozas.NodeBipartite(cache=True), gyozas.NNodes())
        self._strong_branching = gyozas.observations.StrongBranchingScores()
        self._candidates = np.zeros(0, np.int64)
        self._unpaid_nodes = 0  # those before the first step

    def _instances(self) -> Iterator[Any]:
        generator = require("gyozas", "branching").CombinatorialAuctionGenerator
        off = require("pyscipopt", "branching").SCIP_PARAMSETTING.OFF
        while True:
            bids = int(self.bids * min(1 + self.np_random.pareto(self.tail), _LARGEST_FACTOR))
            model = next(generator(n_items=bids // 3, n_bids=bids, rng=self.np_random))
            model.hideOutput()
            # With these on, SCIP solves most auctions of this size without branching.
            for switch in (model.setPresolve, model.setSeparating, model.setHeuristics):
                switch(off)
            model.setParams(_SOLVER_SETTINGS)
            yield model

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        solved = True
        while solved:  # an auction that needs no branching is no episode
            self._solver.seed(int(self.np_random.integers(2**31)))  # gyozas takes no larger seed
            graph, self._candidates, self._unpaid_nodes, solved, _ = self._solver.reset()
        return self._observation(graph), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        choice = as_int(action)
        if choice is None or not EXPERT <= choice < len(self._candidates):
            raise ValueError(f"The action is {action}. Give an index below {len(self._candidates)}, or {EXPERT}.")
        if choice == EXPERT:
            scores = self._strong_branching.extract(self._solver.model, False)[self._candidates]
            choice = int(np.nan_to_num(scores, nan=-1).argmax())  # NaN is a linear program that failed
        graph, candidates, nodes, solved, _ = self._solver.step(self._candidates[choice])
        self._candidates = self._candidates[:0] if solved else candidates
        nodes, self._unpaid_nodes = nodes + self._unpaid_nodes, 0
        return None if solved else self._observation(graph), -float(nodes), solved, False, {"choice": choice}

    def _observation(self, graph: Any) -> dict[str, Any]:
        nodes = {"variable": _scaled(graph.variable_features), "constraint": _scaled(graph.row_features)}
        edges, links = _scaled(graph.edge_features.values), graph.edge_features.indices.T.astype(np.int32)
        return {
            "graph": {"nodes": nodes, "edges": {CONTAINS: edges}, "links": {CONTAINS: links}},
            "candidates": self._candidates,
        }

    def close(self) -> None:
        self._solver.close()


def _scaled(features: np.ndarray) -> np.ndarray:
    """Each feature within -1 and 1, whatever the auction's size, and 0 where gyozas has NaN for "not known yet"."""
    features = np.nan_to_num(features)
    return (features / np.abs(features).max(0, initial=1e-6)).astype(np.float32)
