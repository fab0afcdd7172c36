"""`RaySampler`: a `CpuSampler` whose workers are spread over a cluster."""

from __future__ import annotations

import atexit
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack, cast

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.cluster.joining import Session
from rlbuffers.cluster.placement import Bundle, checked_resources, room_for
from rlbuffers.cluster.workers.pool import RayPool
from rlbuffers.cluster.workers.weights import ClusterPolicy
from rlbuffers.core.checks import real_number, whole_number
from rlbuffers.core.errors import ConfigError
from rlbuffers.sampling.arguments import Options, checked_spec
from rlbuffers.sampling.envs.factories import Factory, MakeEnv
from rlbuffers.sampling.envs.group import Observe
from rlbuffers.sampling.limits import MAX_SIDE
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.spec import BatchSpec, split
from rlbuffers.sampling.workers.pool import Crew


class RaySampler(Sampler):
    """Actors on a running Ray cluster each step some columns in workers of their own, with a copy of the policy.

    Args:
        actors: by default, one for each node that has room.
        workers: for each actor, which reserves a CPU for each. By default, the most for which the nodes have room.
            There are never more than B in all.
        resources: what else each actor reserves, such as `{"GPU": 1}`. A "CPU" replaces the count of its workers.
        address: the head's "host:port", if this process has not joined a cluster yet and Ray cannot find it.
        wait: seconds to wait for nodes to come, or for resources to be freed, at the start and after a lost node.
        start_method: "spawn" or "forkserver".

    See `Sampler` for the other arguments.
    """

    def __init__(
        self,
        make_env: MakeEnv,
        policy: Any,
        spec: BatchSpec,
        *,
        actors: int | None = None,
        workers: int | None = None,
        resources: Mapping[str, float] | None = None,
        address: str | None = None,
        wait: float = 0.0,
        start_method: str = "spawn",
        pin: bool | Sequence[int] = False,
        **options: Unpack[Options],
    ) -> None:
        if start_method not in ("spawn", "forkserver"):
            raise ConfigError(
                f"start_method must be 'spawn' or 'forkserver', got {start_method!r}. A Ray actor has threads, so it "
                "cannot be forked."
            )
        if pin is not False:
            raise ConfigError("Ray counts a node's cores and does not say which are whose. Set pin=False.")
        actors = None if actors is None else whole_number("actors", actors)
        workers = None if workers is None else whole_number("workers", workers)
        most, extra = min(checked_spec(spec).B, MAX_SIDE), checked_resources(resources)
        self._wait, self._session = real_number("wait", wait), Session(address)

        actors, workers = _sizes(actors and min(actors, most), workers, extra, self._session.nodes(), most)
        self._teams = split(range(min(actors * workers, most)), actors)
        self._bundles = [{"CPU": len(team), **extra} for team in self._teams]
        self._crew = Crew([None] * len(self._teams[0]), start_method)
        super().__init__(make_env, policy, spec, **options)
        self.actors = sum(team.start < self._pool.size for team in self._teams)  # vector environments may need fewer
        self.workers = min(len(self._teams[0]), self._pool.size)
        _open_samplers().add(self)

    def stream(self) -> Iterator[Rollout]:
        """As `Sampler.stream`. While the caller waits for a rollout's rows, the actors collect the next."""
        if any(traits.lags for traits in self._collector.vectors):  # one rollout takes several commands
            yield from super().stream()
        while True:
            with self._guard():
                self._tracker.refresh()
                self._collector.reserve(2)  # before the first rollout, so that the second can be sent ahead
                self._ahead = self._ahead or self._start(background=True)
                snapshot = None if self._tracker.policy is None else self._tracker.snapshot()
                with self._guard(fatal=True):
                    with cast(RayPool, self._pool).expecting(snapshot):
                        self._settle()
                    started, self._ahead = self._ahead, self._start(background=True)
                rollout = self._finish(started)
            yield rollout

    def _start_workers(
        self, factories: Sequence[Factory], observe: Observe | None, crew: Crew, timeout: float | None
    ) -> RayPool:
        return RayPool(
            *(factories, observe, Seeds(self.seed), timeout),
            session=self._session,
            teams=self._teams,
            bundles=self._bundles,
            start_method=crew.start_method,
            wait=self._wait,
        )

    def _track(self, policy: Any, sync: bool, version: int) -> ClusterPolicy:
        return ClusterPolicy(policy, sync, version)


def _sizes(
    actors: int | None, workers: int | None, extra: Bundle, nodes: Sequence[Mapping[str, float]], most: int
) -> tuple[int, int]:
    """The actors, and the workers of each. Where nothing fits, placing them says so."""

    def bundle(workers: int) -> Bundle:
        return {"CPU": workers, **extra}

    if actors is None:
        actors = min(max(sum(room_for(bundle(workers or 1), [node]) > 0 for node in nodes), 1), most)
    if workers is None and "CPU" in extra:
        workers = max(int(extra["CPU"]), 1)
    elif workers is None:
        cores = int(max((node.get("CPU", 0) for node in nodes), default=0))
        workers = next((n for n in range(cores, 0, -1) if room_for(bundle(n), nodes) >= actors), 1)
    return actors, workers


@functools.cache
def _open_samplers() -> weakref.WeakSet[RaySampler]:
    """They close at exit while Ray is still there: its own hook was registered earlier, so it runs later."""
    samplers: weakref.WeakSet[RaySampler] = weakref.WeakSet()

    @atexit.register
    def close_all() -> None:
        for sampler in list(samplers):
            sampler.close()

    return samplers
