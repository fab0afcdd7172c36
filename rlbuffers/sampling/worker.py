"""`RolloutWorker`: what runs beside some of a sampler's environments, in a worker process or in the caller."""

from __future__ import annotations

import contextlib
import marshal
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.storage import Storage
from rlbuffers.core.tree import leaves
from rlbuffers.envs.agents.schema import has_agents
from rlbuffers.envs.copies import layers_of_env
from rlbuffers.envs.factories import Factory
from rlbuffers.envs.opening import EnvMaker
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import Env, EnvFunction, EnvSource, Observe, SavedCopy
from rlbuffers.envs.vector.source import VectorSource
from rlbuffers.envs.vector.vendors import VectorTraits
from rlbuffers.sampling import loop
from rlbuffers.sampling.policy.actor import Actor, info_schema
from rlbuffers.sampling.policy.module_globals import Changes, GlobalsFollower
from rlbuffers.sampling.policy.random_actions import explaining_sizes, random_policy
from rlbuffers.sampling.policy.replica import Policy, PolicyCopy, WorkerReplica
from rlbuffers.sampling.policy.tracker import LocalPolicy
from rlbuffers.sampling.recorder import Episodes, StorageRecorder
from rlbuffers.sampling.spec import EnvSlice
from rlbuffers.sampling.state import SavedEnv
from rlbuffers.schema import Schema, as_field
from rlbuffers.workers.lifetime import check_caller
from rlbuffers.workers.status import Activity
from rlbuffers.workers.worker import WorkerContext

ORIGIN = 0  # the key of the storage of no steps, where resets go


class Served(NamedTuple):
    """In place of a policy: the caller acts. If the worker is in the caller too, it does so through `phase`."""

    phase: loop.Phase | None = None


Acting = LocalPolicy | PolicyCopy | Served | None  # None acts at random


class EnvPlan(NamedTuple):
    """How the environments are to be run."""

    clip_actions: bool = False
    quotas: Sequence[int] | None = None  # for an evaluation, the episodes that each column is to play
    max_steps: int | None = None  # of each of those
    width: int = 0  # the size of each vector environment, once they are known to be such


class Collected(NamedTuple):
    """One worker's part of a rollout, beyond what it wrote into the storage."""

    ends: bytes  # in the form that `PackedEnds` reads
    crops: dict[str, int]
    env_seconds: float
    policy_seconds: float
    lost_writes: Sequence[str]


class _Compiled(NamedTuple):
    """A rollout from one storage into another."""

    starts: list[Callable[[], None]]
    steps: list[loop.Phase]  # one for each slice


class RolloutWorker:
    """Steps some slices of the columns. `in_use` has environments that the factories must not give again."""

    def __init__(
        self,
        factories: Sequence[Factory],
        observe: Observe | None,
        registry: object,
        context: WorkerContext,
        in_use: Sequence[Env] = (),
    ) -> None:
        """`registry` is a `CallersRegistry`, which has done its work by arriving."""
        self._factories, self._observe, self._in_use = factories, observe, in_use
        self._status, self._generators, self._globals = (
            context.status,
            context.generators,
            GlobalsFollower(context.imports),
        )
        self._maker: EnvMaker | None = None
        self._slices: Sequence[EnvSlice] = ()
        self._sources_by_slice: list[list[EnvSource]] = []
        self._episodes: dict[EnvSource, Episodes] = {}
        self._storages: dict[int, Storage] = {}
        self._latest = ORIGIN  # the storage that holds where the next rollout starts
        self._crops: Counter[str] = Counter()
        self._compiled: dict[tuple[int, int], _Compiled] = {}
        self._actors: dict[int, list[Actor]] = {}
        self._act_phases: dict[int, tuple[Policy, list[loop.Phase]]] = {}
        self._replica = WorkerReplica(self._users_objects, self._globals.applied)
        self._has_acted = False

    @property
    def envs(self) -> list[Env]:
        return [env for source in self._episodes for env in source.envs]

    def _users_objects(self) -> list[Any]:
        return [self._observe, *(layer for env in self.envs for layer in layers_of_env(env))]

    def open(
        self, slices: Sequence[EnvSlice], signals: loop.Signals, plan: EnvPlan, changes: Changes, seed: int | None
    ) -> list[VectorTraits]:
        """Make the environments. The result has the traits of each vector environment.

        If the plan does not have their width yet, only the first is made, and `open` must be called again.
        """
        if seed is not None and self._generators:
            self._generators.seed(seed)
        self._globals.apply(changes)
        self._maker = maker = self._maker or EnvMaker(self._factories, self._status, self._in_use)
        if not plan.width and (first := maker.look_at_first(slices[0].columns.start)):
            return [first.traits]
        self._sources_by_slice = maker.sources([each.columns for each in slices], plan.width, self._observe)
        self._slices, self._signals, self._plan, self._maker = slices, signals, plan, None
        self._episodes = {source: Episodes(len(source.columns)) for own in self._sources_by_slice for source in own}
        if plan.quotas is not None:
            for source in self._episodes:
                source.limit_episodes(plan.quotas[source.columns.start : source.columns.stop], plan.max_steps)
        return [source.adapter.traits for source in self._episodes if isinstance(source, VectorSource)]

    def complete_schema(
        self, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Seeds
    ) -> dict[str, Schema]:
        source = self._sources_by_slice[0][0]
        first_columns = source.columns if self._plan.width else source.columns[:1]
        schema = source.complete_schema(given, maxima, [seeds.environment(column) for column in first_columns])
        return {**schema, "env_info": {}} if self._plan.quotas and has_agents(schema) else schema

    def attach(self, key: int, storage: Storage) -> None:
        self._storages[key] = storage
        if key == ORIGIN:
            for source in self._episodes:
                source.use_schema(storage.schema, self._plan.clip_actions)

    def _recorder(self, source: EnvSource, key: int) -> StorageRecorder:
        return StorageRecorder(
            self._storages[key], source, self._episodes[source], self._plan.clip_actions, self._crops
        )

    def reset(self, seeds: Seeds, reseed: bool, stagger: int, only: Collection[int] | None = None) -> None:
        """Start new episodes in the storage of no steps, from which the next rollout takes over."""
        origin, latest, self._latest = self._storages[ORIGIN], self._storages[self._latest], ORIGIN
        for source in self._episodes:
            origin.carry.key[source.columns] = latest.carry.key[source.columns]
            if not (columns := [column for column in source.columns if only is None or column in only]):
                continue
            recorder = self._recorder(source, ORIGIN)
            source.reset(recorder, {b: {"seed": seeds.environment(b)} if reseed else {} for b in columns})
            source.set_staggers({b: seeds.stagger(b, stagger) if stagger else 0 for b in columns})
            for column in columns:
                recorder.start_episode(column)
                if reseed:
                    origin.carry.key[column] = seeds.random_key(column)

    def collect(self, key: int, acting: Acting, changes: Changes) -> Collected:
        """Fill this worker's columns of a storage."""
        storage, previous, self._latest = self._storages[key], self._latest, key
        self._globals.apply(changes)
        starts, steps = self._compiled.get((previous, key)) or self._compile(previous, key)
        for start_rollout in starts:
            start_rollout()
        waits_for_caller = isinstance(acting, Served) and acting.phase is None
        if waits_for_caller:
            phases = [phase for each in zip(self._slices, steps, strict=True) for phase in self._served_phases(*each)]
        else:
            phases = [phase for pair in zip(self._acts(key, acting), steps, strict=True) for phase in pair]
        # A worker that is served must go on for as long as the others do.
        stops_early = self._plan.quotas is not None and not waits_for_caller
        stop_rule = loop.until_episodes_end(storage.T, list(self._episodes)) if stops_early else range(storage.T)
        if acting is None:
            with explaining_sizes(as_field(storage.schema["action"])):
                spent = loop.run(stop_rule, phases, self._signals)
        else:
            spent = loop.run(stop_rule, phases, self._signals)
        seconds = (sum(spent[1::3]), 0.0) if waits_for_caller else (sum(spent[1::2]), sum(spent[::2]))
        ends = marshal.dumps([episodes.finish_rollout(storage.T) for episodes in self._episodes.values()], 2)
        crops = dict(self._crops)
        self._crops.clear()
        return Collected(ends, crops, *seconds, self._replica.lost_writes() if type(acting) is PolicyCopy else ())

    def _compile(self, previous: int, key: int) -> _Compiled:
        recorders = {source: self._recorder(source, key) for source in self._episodes}
        starts = [recorder.compile_start(self._storages[previous]) for recorder in recorders.values()]
        steps = [_in_turn([source.compile_step(recorders[source]) for source in own]) for own in self._sources_by_slice]
        self._compiled[previous, key] = compiled = _Compiled(starts, steps)
        return compiled

    def _served_phases(self, own: EnvSlice, step: loop.Phase) -> list[loop.Phase]:
        """Wait for the caller's actions, step, and tell the caller. It is told of the first observations here."""
        signals = self._signals
        ready = signals.ready(own.group, own.worker)
        signals.poster(ready)(0)
        wait = self._status.marking(signals.waiter(signals.served(own.group), check_caller), Activity.WAITING)
        return [wait, step, signals.poster(ready, ahead=1)]

    def _acts(self, key: int, acting: Acting) -> list[loop.Phase]:
        """The policy's phase for each slice."""
        if isinstance(acting, Served):
            return [acting.phase] if acting.phase else []
        if key not in self._actors:
            evaluating = self._plan.quotas is not None  # where another policy, one without state, may be playing
            self._actors[key] = [
                Actor(self._storages[key], each.columns, self._crops, evaluating) for each in self._slices
            ]
        if acting is None:
            field = as_field(self._storages[key].schema["action"])
            policies = [
                random_policy(field, [env for source in own for env in source.envs]) for own in self._sources_by_slice
            ]
            pairs = zip(self._actors[key], policies, strict=True)
            return [self._timed(actor.phase(actor.caller(policy), only_acts=True)) for actor, policy in pairs]
        policy = self._open(acting)
        if key not in self._act_phases or self._act_phases[key][0] is not policy:
            self._act_phases[key] = (
                policy,
                [self._timed(actor.phase(actor.caller(policy))) for actor in self._actors[key]],
            )
        return self._act_phases[key][1]

    def _open(self, snapshot: LocalPolicy | PolicyCopy) -> Policy:
        return snapshot.policy if isinstance(snapshot, LocalPolicy) else self._replica.open(snapshot)

    def _timed(self, act: loop.Phase) -> loop.Phase:
        """`timeout` holds for the policy too, but for its first call, which may compile it."""
        if not self._status.watched:
            return act

        def timed(t: int) -> None:
            self._status.mark(Activity.POLICY if self._has_acted else Activity.OTHER)
            self._has_acted = True
            act(t)

        return timed

    def try_policy(self, snapshot: LocalPolicy | PolicyCopy) -> Schema:
        """Call the policy once, to learn what its info holds."""
        actor = Actor(self._storages[ORIGIN], self._slices[0].columns, Counter())
        try:
            return info_schema(actor.caller(self._open(snapshot))(0))
        finally:
            self._replica.forget_writes()

    def each(self, function: EnvFunction, recompile: bool = True) -> dict[int, Any]:
        """`function` of every environment, by column."""
        if recompile:  # unless it is known not to, it may replace an action space
            self._compiled.clear()
        return {column: result for source in self._episodes for column, result in source.each(function).items()}

    def save(self, with_copies: bool) -> tuple[dict[int, SavedEnv], bytes | None]:
        """Each column, and the process-wide generators."""
        saved, generators, inputs = {}, dict[range, list[Any]](), leaves(self._storages[self._latest].following)
        for source, episodes in self._episodes.items():
            copies = source.save(generators) if with_copies else [SavedCopy(None)] * len(source.columns)
            for i, (column, copy) in enumerate(zip(source.columns, copies, strict=True)):
                own, length = [np.array(leaf[column]) for leaf in inputs], -int(episodes.starts[i])
                saved[column] = SavedEnv(*copy, own, length, float(episodes.totals[i]), source.staggers[i])
        for column in _sharing_generators(generators):
            saved[column] = saved[column]._replace(data=None, problem="it shares a random generator with another")
        return saved, self._generators.save() if self._generators and with_copies else None

    def load(self, saved: Mapping[int, SavedEnv], generators: bytes | None, seed: int) -> dict[int, str]:
        """Take the saved columns up. The result says why some could not be; those need a `reset`."""
        self._compiled.clear()
        self._latest, inputs, problems = ORIGIN, leaves(self._storages[ORIGIN].following), dict[int, str]()
        for source, episodes in self._episodes.items():
            problems |= source.load([SavedCopy(saved[b].data, saved[b].problem) for b in source.columns])
            loaded = {column: saved[column] for column in source.columns if column not in problems}
            for column, env in loaded.items():
                for leaf, value in zip(inputs, env.inputs, strict=True):
                    leaf[column] = value
                episodes.resume(column - source.columns.start, env.length, env.total_reward)
            if loaded:
                source.set_staggers({column: env.stagger for column, env in loaded.items()})
        if self._generators:
            self._generators.load(generators) if generators else self._generators.seed(seed)
        return problems

    def close(self) -> None:
        """Close the environments, and let go of the memory. It can be opened again."""
        with contextlib.ExitStack() as stack:  # which goes on to the others if one fails
            for source in self._episodes:
                stack.callback(source.close)
            if self._maker is not None:
                stack.callback(self._maker.close)
            for held in (self._compiled, self._actors, self._act_phases, self._storages, self._episodes):
                held.clear()
            self._sources_by_slice, self._maker, self._latest = [], None, ORIGIN
            self._replica = WorkerReplica(self._users_objects, self._globals.applied)


def _in_turn(steps: list[loop.Phase]) -> loop.Phase:
    def step_all(t: int) -> None:
        for step in steps:
            step(t)

    return steps[0] if len(steps) == 1 else step_all


def _sharing_generators(generators: Mapping[range, list[Any]]) -> Iterator[int]:
    """The columns whose environments share a generator: each copy would get its own, and draw the same numbers."""
    users = Counter(id(generator) for held in generators.values() for generator in held)
    for columns, held in generators.items():
        if any(users[id(generator)] > 1 for generator in held):
            yield from columns
