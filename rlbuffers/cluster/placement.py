"""Room on the cluster for some actors, or a prompt error that says what is lacking."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence

from rlbuffers.cluster.joining import Session
from rlbuffers.core.checks import real_number
from rlbuffers.core.errors import ClusterError, ConfigError
from rlbuffers.core.text import describe

Resources = Mapping[str, float]  # that a node has, or that an actor reserves; Ray calls the latter a bundle

_SETTLING = 5.0  # seconds for Ray to reserve what is free, or is just being given back


class PlacementGroup:
    """A bundle for each actor, spread over the nodes. When a node is lost, Ray moves its bundles to other nodes.

    `wait` is the seconds for which nodes may yet come, or other jobs leave.
    """

    def __init__(self, session: Session, bundles: Sequence[Resources], wait: float) -> None:
        self._session, self._bundles, self._wait = session, list(bundles), wait
        self._unplaced_since: float | None = None
        self._group = session.ray.util.placement_group(self._bundles, strategy="SPREAD")
        try:
            while not self.is_placed():
                time.sleep(0.01)
        except BaseException:
            self.close()
            raise

    def options(self, index: int) -> dict[str, object]:
        """Ray's options for the actor that takes a bundle."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        custom = dict(self._bundles[index])
        built_in = {
            "num_cpus": custom.pop("CPU", 0),
            "num_gpus": custom.pop("GPU", 0),
            "memory": custom.pop("memory", None),
        }
        strategy = PlacementGroupSchedulingStrategy(self._group, index)
        return {**built_in, "resources": custom, "scheduling_strategy": strategy}

    def is_placed(self) -> bool:
        """Whether every bundle has a node. It raises once waiting for that is no use."""
        ray = self._session.ray
        if ray.util.placement_group_table(self._group).get("state") == "CREATED":
            self._unplaced_since = None
            return True
        self._unplaced_since = self._unplaced_since or time.monotonic()
        waited, nodes = time.monotonic() - self._unplaced_since, self._session.nodes()
        smallest = min(self._bundles, key=lambda bundle: bundle.get("CPU", 0))
        if waited >= self._wait and (room := _room_for(smallest, nodes)) < len(self._bundles):
            total = _as_text({name: sum(node.get(name, 0) for node in nodes) for name in smallest})
            raise self._refusal(f"the cluster's {len(nodes)} live node(s), with {total} in all, have room for {room}")
        if waited >= self._wait + _SETTLING:
            free = _as_text({name: ray.available_resources().get(name, 0) for name in smallest})
            raise self._refusal(f"after {waited:.0f} s the nodes have no such room free, and {free} in all")
        return False

    def _refusal(self, problem: str) -> ClusterError:
        return ClusterError(
            f"{len(self._bundles)} actor(s) need {_as_text(self._bundles[0])} each, but {problem}. Lower actors, "
            "workers or resources, add a node, or give wait= the seconds in which nodes or resources will come."
        )

    def close(self) -> None:
        """Give the resources back, which ends the actors that use them."""
        with contextlib.suppress(ClusterError):
            self._session.ray.util.remove_placement_group(self._group)


def default_sizes(
    actors: int | None, workers: int | None, resources: Resources, nodes: Sequence[Resources], max_actors: int
) -> tuple[int, int]:
    """The number of actors and the workers of each, where the user has left either out.

    `resources` is what an actor needs besides a CPU for each worker. If nothing fits, `PlacementGroup` says so.
    """

    def bundle(workers: int) -> Resources:
        return {"CPU": workers, **resources}

    if actors is None:
        actors = min(max(sum(_room_for(bundle(workers or 1), [node]) > 0 for node in nodes), 1), max_actors)
    if workers is None and "CPU" in resources:
        workers = max(int(resources["CPU"]), 1)
    elif workers is None:
        cores = int(max((node.get("CPU", 0) for node in nodes), default=0))
        workers = next((n for n in range(cores, 0, -1) if _room_for(bundle(n), nodes) >= actors), 1)
    return actors, workers


def _room_for(bundle: Resources, nodes: Sequence[Resources]) -> int:
    """How many such bundles the nodes would hold if nothing else ran."""
    return sum(int(min(node.get(name, 0) / amount for name, amount in bundle.items()) + 1e-9) for node in nodes)


def checked_resources(resources: Resources | None) -> Resources:
    if resources is not None and not (isinstance(resources, Mapping) and all(type(name) is str for name in resources)):
        raise ConfigError(f"resources must be a dict such as {{'GPU': 1}}, got {describe(resources)}.")
    bundle = {name: real_number(f"resources[{name!r}]", amount, 1e-4) for name, amount in (resources or {}).items()}
    for name, amount in bundle.items():
        if amount > 1 and amount % 1:
            raise ConfigError(f"resources[{name!r}] is {amount}, but Ray takes only whole numbers above 1.")
    return bundle


def _as_text(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
