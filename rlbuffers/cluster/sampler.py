"""`RaySampler`: a `CpuSampler` whose workers are spread over a cluster."""

from __future__ import annotations

import atexit
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Unpack

from rlbuffers.cluster.joining import Session
from rlbuffers.cluster.placement import PlacementGroup, checked_resources, default_sizes
from rlbuffers.cluster.workers.pool import RayPool
from rlbuffers.core.checks import real_number, whole_number
from rlbuffers.core.errors import ConfigError
from rlbuffers.envs.factories import MakeEnv
from rlbuffers.sampling.arguments import Options, checked_spec
from rlbuffers.sampling.limits import MAX_SIDE
from rlbuffers.sampling.policy.replica import Policy
from rlbuffers.sampling.policy.tracker import Placement
from rlbuffers.sampling.sampler import Sampler, Started
from rlbuffers.sampling.spec import BatchSpec, split
from rlbuffers.workers.pool import WorkerConfig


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

    See `Sampler` for the other arguments. `pin` and `sync="live"` are refused.

    Give a vector environment as a function that makes it. What the script defines travels by value, but a shared buffer
    cannot reach another node. Changed tensors and arrays travel once to each node. Rows travel without their padding,
    and only the final observations that occurred are sent. `evaluate` has workers of its own in the same actors, which
    reserve no further CPUs but do take memory. In a `stream()`, once the next rollout has been asked for, an actor that
    is done begins the one after it at once.

    After a restart, the new workers have fresh seeds and collect their columns again, and nothing that a lost actor
    sends later is read. An actor that is stopped or cut off raises `WorkerError` after `timeout` (6 s at least), or
    with no `timeout` when Ray finds its node dead. `ClusterError` comes at once for a wrong token or a machine that is
    not a node, within about 4 s if no cluster listens, after `wait` for resources that the nodes lack, and 5 s later
    for resources that other jobs hold.

    Example:
        with rb.RaySampler("CartPole-v1", None, rb.BatchSpec(T=16, B=4), actors=2, workers=1) as sampler:
            assert sampler.collect().samples.reward.shape == (16, 4)
    """

    _pool: RayPool

    def __init__(
        self,
        make_env: MakeEnv,
        policy: Policy | None,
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
        max_workers, resources = min(checked_spec(spec).B, MAX_SIDE), checked_resources(resources)
        self._wait, self._session = real_number("wait", wait), Session(address)

        actors = actors and min(actors, max_workers)
        actors, workers = default_sizes(actors, workers, resources, self._session.nodes(), max_workers)
        all_workers = range(min(actors * workers, max_workers))
        self._shares = split(all_workers, actors)  # the workers of each actor
        self._bundles = [{"CPU": len(share), **resources} for share in self._shares]
        self._config = WorkerConfig([None] * len(all_workers), start_method)
        super().__init__(make_env, policy, spec, **options)
        self.actors = sum(share.start < self.workers for share in self._shares)  # vector environments may need fewer
        self.workers = min(len(self._shares[0]), self.workers)
        _open_samplers().add(self)

    def _make_pool(self, config: WorkerConfig, timeout: float | None) -> RayPool:
        group = PlacementGroup(self._session, self._bundles, self._wait)
        return RayPool(config, timeout, self._session, group, self._shares)

    def _place(self) -> Placement:
        if self._sync == "live":
            raise ConfigError(
                "sync=\"live\" shares the policy's memory with the workers, but a RaySampler's are on other machines. "
                "Use sync=True, which sends only what has changed."
            )
        return Placement("cluster")

    def _start_ahead(self) -> Started:
        """While the caller waits for a rollout's columns, the actors collect the next rollout."""
        collector = self._collector
        if any(traits.lags for traits in collector.vectors):  # one rollout takes several calls
            return super()._start_ahead()
        collector.reserve(2)  # before the first rollout, so that the second can be prefetched
        if self._ahead is None:
            self._tracker.refresh()
            self._ahead = self._start(background=True)
        self._tracker.refresh()
        upcoming = collector.upcoming(self._tracker.snapshot(), self._changed_globals(self._tracker))
        with self._closing_on_failure():
            with self._pool.prefetching(*upcoming):
                self._settle()
            started, self._ahead = self._ahead, self._start(background=True)
        return started


@functools.cache
def _open_samplers() -> weakref.WeakSet[RaySampler]:
    """Samplers close at exit while Ray is still there: Ray's own hook was registered earlier, so it runs later."""
    samplers: weakref.WeakSet[RaySampler] = weakref.WeakSet()

    @atexit.register
    def close_all() -> None:
        for sampler in list(samplers):
            sampler.close()

    return samplers
