"""`sampler.evaluate`: whole episodes from new environments, in processes of their own if the sampler has workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rlbuffers.buffers.rollout import End, Episode, episode_of
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import WorkerError
from rlbuffers.envs.copies import layers_of_env
from rlbuffers.envs.factories import MakeEnv, factories_for
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import Env
from rlbuffers.envs.vector.vendors import VectorAdapter
from rlbuffers.sampling.collector import Collector
from rlbuffers.sampling.episodes.dealer import Dealer
from rlbuffers.sampling.episodes.player import EpisodeStart
from rlbuffers.sampling.policy.module_globals import Changes
from rlbuffers.sampling.policy.server import ServerConfig
from rlbuffers.sampling.policy.tracker import PolicyTracker, warn_of_lost_writes
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.sampling.worker import EnvPlan
from rlbuffers.sampling.worker_groups import InCaller, InPool, given_up, log
from rlbuffers.schema import Schema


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
        self.factories = None if make_env is None else factories_for(make_env, available)
        self._plan = EnvPlan(clip_actions, evaluating=True)
        self._max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        self._spec = BatchSpec(spec.T, min(self._episodes, available))
        self._schema = {**schema, "env_info": {}, "policy_info": {}}
        self.halt: Callable[[], None] = lambda: None  # for a sampler that is closed meanwhile

    def run(
        self,
        workers: InCaller | InPool,
        serving: ServerConfig | None,
        max_restarts: int | None,
        tracker: PolicyTracker,
        changes: Changes,
    ) -> list[Episode]:
        """With restarts, an evaluation that fails begins again, so that its episodes are always the same."""
        for failures in range(1, (max_restarts or 0) + 2):
            collector = Collector(workers, self._spec, serving)
            collector.changes, self.halt = changes, collector.halt
            try:
                ends = self._attempt(collector, tracker)
                return [episode_of(end) for end in sorted(ends, key=lambda end: end[1])]
            except WorkerError as error:
                if max_restarts is None:
                    raise
                if failures > max_restarts:
                    raise given_up("The evaluation", max_restarts, error) from None
                log.warning("Beginning the evaluation again. %s", str(error))
            finally:
                collector.release()
        raise AssertionError

    def _attempt(self, collector: Collector, tracker: PolicyTracker) -> list[End]:
        try:
            collector.open(self._plan, self._schema, {}, self._seeds, self._listed)
            self._check_statistics(collector, tracker)
            ends = self._play(collector, tracker)
            collector.close_envs()
            return ends
        except BaseException:
            collector.halt()
            collector.workers.close()  # training is unharmed, and can go on without them
            raise

    def _check_statistics(self, collector: Collector, tracker: PolicyTracker) -> None:
        if "statistics" not in tracker.warned and (
            wrapper := next(filter(None, collector.each(_fresh_statistics)), None)
        ):
            tracker.warn_once(
                "statistics",
                f"evaluate makes new environments, whose {wrapper} starts without the statistics that training has "
                "gathered, so the policy sees other values than it was trained on. Give evaluate a make_env that sets "
                'them, as from sampler.get_attr("obs_rms"), with update_running_mean = False; or normalise in the '
                "policy.",
            )

    def _play(self, collector: Collector, tracker: PolicyTracker) -> list[End]:
        ends: dict[int, End] = {}
        for filled, _ in Dealer(collector, self._starts(collector)).play(tracker.snapshot(), self._max_steps):
            warn_of_lost_writes(filled.lost_writes, tracker.warned)
            ends |= {segment.number: segment.end for segment in filled.segments if segment.end}
        return [end for _, end in sorted(ends.items())]

    def _starts(self, collector: Collector) -> Iterator[tuple[int, EpisodeStart]]:
        """Each column has a fixed share of the episodes, and is seeded for its first."""
        for number in range(self._episodes):
            wave, column = divmod(number, collector.B)
            if wave and not collector.vectors:
                yield column, EpisodeStart(number, column)
                continue
            # Columns that played on while they waited have used up random numbers, as many as the policy made them.
            seeds = self._seeds.fresh(wave * collector.B, 0) if wave else self._seeds
            yield column, EpisodeStart(number, column, seeds.environment(column), None, seeds.random_key(column))


def _fresh_statistics(env: Env, columns: int | range) -> Any:
    """The name of a wrapper that normalises by running statistics, and has seen nothing yet. One for each column."""
    layers = layers_of_env(env)
    if isinstance(env, VectorAdapter):
        layers += [layer for single in getattr(env.base, "envs", ())[:1] for layer in layers_of_env(single)]
    fresh = (
        type(layer).__name__
        for layer in layers
        for name in ("obs_rms", "return_rms")
        if (statistics := getattr(layer, "__dict__", {}).get(name)) is not None and getattr(statistics, "count", 0) < 1
    )
    return [next(fresh, None)] * len(columns) if isinstance(columns, range) else next(fresh, None)
