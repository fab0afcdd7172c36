"""The built-in environment: a fleet collects parcels on a road map that is new in every episode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlbuffers.core.checks import whole_number
from rlbuffers.recipes.settings import int_range

PARCEL_SHARE = 0.4  # of the towns
DRIVING_COST = 0.25  # for a road as long as the map is wide


# Checkpoints hold pickled copies of both classes, so their names and their attributes' names must stay.
class _NextTowns(spaces.Sequence):
    """A town for each vehicle. A sample has as many as the current episode has `vehicles`."""

    vehicles: int | None = None

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return super().sample((self.vehicles, None) if mask is None and probability is None else mask, probability)


class Routing(gymnasium.Env[dict[str, Any], np.ndarray]):
    """Each step, every vehicle takes one road. A parcel earns 1, and distance costs `DRIVING_COST`.

    The observation has `graph`, whose nodes are (parcels waiting, vehicles present) and whose edges are (length,),
    and `positions`, the town of each vehicle. Roads run both ways, and each town has a loop of length 0.
    The action names the next town of each vehicle, and a vehicle with no road to that town stays. An episode
    terminates with the last parcel.

    Args:
        towns: The least and the most towns of a map. A map of n towns has 5n - 6 edges.
        vehicles: The least and the most vehicles of a fleet.
        horizon: The steps after which an episode is truncated.

    A map is connected and lies on the unit square, and a parcel waits in 40% of its towns. `DRIVING_COST` is 0.25.

    >>> env = Routing(towns=(8, 8), vehicles=(2, 2))
    >>> observation, _ = env.reset(seed=0)
    >>> observation["graph"].nodes.shape, observation["graph"].edges.shape, observation["positions"].shape
    ((8, 2), (34, 1), (2,))
    >>> _, reward, *_ = env.step(observation["positions"])  # every vehicle stays
    >>> reward
    0.0
    """

    def __init__(self, towns: Sequence[int] = (8, 20), vehicles: Sequence[int] = (1, 4), horizon: int = 10) -> None:
        self._towns, self._vehicles = int_range("towns", towns, 2), int_range("vehicles", vehicles, 1)
        self._horizon = whole_number("horizon", horizon)
        node, edge = spaces.Box(0, self._vehicles[1], (2,)), spaces.Box(0, 2, (1,))
        self._next_towns = _NextTowns(spaces.Discrete(self._towns[1]), stack=True)
        self.action_space = self._next_towns  # type: ignore[assignment]
        self.observation_space = spaces.Dict(
            graph=spaces.Graph(node, edge), positions=spaces.Sequence(spaces.Discrete(self._towns[1]), stack=True)
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        count = int(rng.integers(*self._towns, endpoint=True))
        places = rng.random((count, 2))
        self._distance = np.linalg.norm(places[:, None] - places, axis=-1).astype(np.float32)

        # Joining each town to the two nearest before it keeps the map connected.
        self._roads = np.eye(count, dtype=bool)
        for town in range(1, count):
            nearest = self._distance[town, :town].argsort()[:2]
            self._roads[town, nearest] = self._roads[nearest, town] = True
        self._links = np.argwhere(self._roads).astype(np.int32)

        stocked, empty = np.split(rng.permutation(count), [round(PARCEL_SHARE * count)])
        self._parcels = np.zeros(count, np.float32)
        self._parcels[stocked] = 1
        self._positions = rng.choice(empty, rng.integers(*self._vehicles, endpoint=True))
        self._steps, self._next_towns.vehicles = 0, len(self._positions)
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        here, wanted = self._positions, np.asarray(action, np.int64)
        if wanted.shape != here.shape:
            raise ValueError(f"The action has the shape {wanted.shape}. Name a town for each of {len(here)} vehicles.")
        wanted = np.where((wanted >= 0) & (wanted < len(self._roads)), wanted, here)
        self._positions = np.where(self._roads[here, wanted], wanted, here)

        waiting = self._parcels.sum()
        self._parcels[self._positions] = 0
        left = self._parcels.sum()
        reward = waiting - left - DRIVING_COST * self._distance[here, self._positions].sum()
        self._steps += 1
        return self._observation(), float(reward), not left, bool(left) and self._steps >= self._horizon, {}

    def _observation(self) -> dict[str, Any]:
        nodes = np.empty((len(self._parcels), 2), np.float32)
        nodes[:, 0], nodes[:, 1] = self._parcels, np.bincount(self._positions, minlength=len(nodes))
        graph = spaces.GraphInstance(nodes, self._distance[self._roads][:, None], self._links.copy())
        return {"graph": graph, "positions": self._positions.copy()}
