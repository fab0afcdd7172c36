"""Room on the cluster for some actors, or a prompt error that says what is lacking."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rlbuffers.cluster.joining import Session
from rlbuffers.core.checks import real_number
from rlbuffers.core.errors import ClusterError, ConfigError
from rlbuffers.core.text import describe

Bundle = dict[str, float]  # what one actor reserves

_SETTLING = 5.0  # seconds for Ray to reserve what is free, or is just being given back


class Placement:
    """A bundle for each actor, spread over the nodes. When a node is lost, Ray moves its bundles to others.

    `wait` is the seconds for which nodes may yet come, or other jobs leave.
    """

    def __init__(self, session: Session, bundles: Sequence[Bundle], wait: float) -> None:
        self._session, self._bundles, self._wait = session, list(bundles), wait
        self._since: float | None = None  # when it was first seen to lack room
        self._group = session.ray.util.placement_group(self._bundles, strategy="SPREAD")
        try:
            while not self.check():
                time.sleep(0.01)
        except BaseException:
            self.close()
            raise

    def options(self, index: int) -> dict[str, Any]:
        """The options of an actor that takes a bundle."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        others = dict(self._bundles[index])
        named = {
            "num_cpus": others.pop("CPU", 0),
            "num_gpus": others.pop("GPU", 0),
            "memory": others.pop("memory", None),
        }
        strategy = PlacementGroupSchedulingStrategy(self._group, index)
        return {**named, "resources": others, "scheduling_strategy": strategy}

    def check(self) -> bool:
        """Whether every bundle has its place. It raises once waiting for that is no use."""
        ray = self._session.ray
        if ray.util.placement_group_table(self._group).get("state") == "CREATED":
            self._since = None
            return True
        self._since = self._since or time.monotonic()
        waited, nodes = time.monotonic() - self._since, self._session.nodes()
        least = min(self._bundles, key=lambda bundle: bundle.get("CPU", 0))
        if waited >= self._wait and (room := room_for(least, nodes)) < len(self._bundles):
            has = _shown({name: sum(node.get(name, 0) for node in nodes) for name in least})
            raise self._refusal(f"the cluster's {len(nodes)} live node(s), with {has} in all, have room for {room}")
        if waited >= self._wait + _SETTLING:
            free = _shown({name: ray.available_resources().get(name, 0) for name in least})
            raise self._refusal(f"after {waited:.0f} s the nodes have no such room free, and {free} in all")
        return False

    def _refusal(self, problem: str) -> ClusterError:
        return ClusterError(
            f"{len(self._bundles)} actor(s) need {_shown(self._bundles[0])} each, but {problem}. Lower actors, workers "
            "or resources, add a node, or give wait= the seconds in which nodes or resources will come."
        )

    def close(self) -> None:
        """Give the room back, which ends the actors in it."""
        with contextlib.suppress(ClusterError):
            self._session.ray.util.remove_placement_group(self._group)


def room_for(bundle: Bundle, nodes: Sequence[Mapping[str, float]]) -> int:
    """How many such bundles the nodes would hold if nothing else ran."""
    return sum(int(min(node.get(name, 0) / amount for name, amount in bundle.items()) + 1e-9) for node in nodes)


def checked_resources(resources: Any) -> Bundle:
    if resources is not None and not (isinstance(resources, Mapping) and all(type(name) is str for name in resources)):
        raise ConfigError(f"resources must be a dict such as {{'GPU': 1}}, got {describe(resources)}.")
    bundle = {name: real_number(f"resources[{name!r}]", amount, 1e-4) for name, amount in (resources or {}).items()}
    if odd := [name for name, amount in bundle.items() if amount > 1 and amount % 1]:
        raise ConfigError(f"resources[{odd[0]!r}] is {bundle[odd[0]]}, but Ray takes only whole numbers above 1.")
    return bundle


def _shown(bundle: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())
