"""`sampler.evaluate`: whole episodes from new environments, which are made beside the training ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from rlbuffers.buffers.rollout import End, Episode
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import WorkerError
from rlbuffers.sampling.collector import Collector, Serving
from rlbuffers.sampling.envs.factories import MakeEnv, factories_for
from rlbuffers.sampling.host import EnvPlan
from rlbuffers.sampling.policy.snapshots import Snapshot
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.spec import BatchSpec, split
from rlbuffers.sampling.workers.pool import LocalPool, WorkerPool
from rlbuffers.sampling.workers.restarts import Restarter, is_broken, log
from rlbuffers.schema import Schema

_STEPS = 32  # between looks at whether every quota is met


class Evaluation:
    """The episodes to play, shared out among at most as many environments as the training `spec` or a list has."""

    def __init__(
        self,
        episodes: int,
        make_env: MakeEnv | None,
        max_steps: int | None,
        spec: BatchSpec,
        schema: Mapping[str, Schema],
        seeds: Seeds,
        clip_actions: bool,
    ) -> None:
        self._episodes, self._seeds = whole_number("episodes", episodes), seeds
        self._listed = len(make_env) if isinstance(make_env, list | tuple) else 0
        available = self._listed or spec.B
        quotas = [len(share) for share in split(range(self._episodes), available)]
        factories = None if make_env is None else factories_for(make_env, available)
        limit = None if max_steps is None else whole_number("max_steps", max_steps)
        self._plan = EnvPlan(clip_actions, factories, quotas, limit)
        self._spec = BatchSpec(min(spec.T, _STEPS), len(quotas))
        self._schema = {**schema, "env_info": {}, "policy_info": {}}

    def run(
        self,
        pool: LocalPool | WorkerPool,
        serving: Serving | None,
        restarter: Restarter | None,
        training: Collector,
        snapshot: Callable[[], Snapshot | None],
    ) -> list[Episode]:
        """With restarts, an evaluation that fails begins again, so that its episodes are always the same."""
        failures = 0
        while True:
            training.mend()
            try:
                ends = self._attempt(pool, serving, restarter, snapshot)
            except WorkerError as error:
                if restarter is None:
                    raise
                if (failures := failures + 1) > restarter.limit:
                    raise restarter.given_up("The evaluation", error) from None
                log.warning("Beginning the evaluation again. %s", str(error))
            else:
                return [Episode(b, n, total) for _, b, _, n, total, _ in sorted(ends, key=lambda end: end[1])]

    def _attempt(
        self,
        pool: LocalPool | WorkerPool,
        serving: Serving | None,
        restarter: Restarter | None,
        snapshot: Callable[[], Snapshot | None],
    ) -> list[End]:
        collector = Collector(pool, "evaluation", self._spec, serving)
        try:
            collector.open(self._plan, self._schema, {}, self._seeds, self._listed)
            collector.reset(self._seeds, True)
            return self._play(collector, snapshot())
        except Exception as error:
            # Training is unharmed, and can go on if the workers come to rest.
            if restarter and isinstance(error, WorkerError):
                collector.wind_down(math.inf)
            elif not pool.dead:
                collector.wind_down()
            raise
        finally:
            collector.stop()
            if not is_broken(pool, restarter):
                collector.dismiss()

    def _play(self, collector: Collector, snapshot: Snapshot | None) -> list[End]:
        ends: list[End] = []
        while len(ends) < self._episodes:
            if collector.vectors:
                ends += _one_each(collector, snapshot, min(self._episodes - len(ends), collector.B))
                # Columns that played on while they waited have used up random numbers, as many as the policy made them.
                collector.reset(self._seeds.fresh(len(ends), 0), True)
            else:
                ends += collector.prepare(snapshot)().ends
        return ends


def _one_each(collector: Collector, snapshot: Snapshot | None, count: int) -> list[End]:
    """The first episode of each of `count` columns. Those of a vector environment cannot stand still after it."""
    ends: dict[int, End] = {}
    while len(ends) < count:
        for end in sorted(collector.prepare(snapshot)().ends):
            if end[1] < count:
                ends.setdefault(end[1], end)
    return list(ends.values())
