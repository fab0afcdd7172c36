"""`RolloutWorker`: what runs beside some of a sampler's environments, in a worker process or in the caller."""

from __future__ import annotations

import contextlib
import marshal
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.rollout import End
from rlbuffers.buffers.shared_heap import SharedHeap
from rlbuffers.buffers.storage import Storage, reward_shape
from rlbuffers.core.tree import tree_map
from rlbuffers.envs.agents.schema import has_agents
from rlbuffers.envs.copies import layers_of_env
from rlbuffers.envs.factories import Factory
from rlbuffers.envs.opening import EnvMaker
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import Env, EnvFunction, EnvSource, Observe, ResetOptions, SavedCopy
from rlbuffers.envs.vector.source import VectorSource
from rlbuffers.envs.vector.vendors import VectorTraits
from rlbuffers.sampling import loop
from rlbuffers.sampling.episodes.player import EpisodePlayer, Order, Segment
from rlbuffers.sampling.policy.actor import Actor, info_schema
from rlbuffers.sampling.policy.module_globals import Changes, GlobalsFollower
from rlbuffers.sampling.policy.partial import PartialActor, only_for_players, with_full_batches
from rlbuffers.sampling.policy.random_actions import explaining_sizes, random_policy
from rlbuffers.sampling.policy.replica import Policy, PolicyCopy, WorkerReplica
from rlbuffers.sampling.policy.tracker import LocalPolicy
from rlbuffers.sampling.recorder import Episodes, StorageRecorder, compile_heap_start
from rlbuffers.sampling.spec import EnvSlice
from rlbuffers.sampling.state import SavedEnv
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.heap import gathered, store
from rlbuffers.workers.lifetime import check_caller
from rlbuffers.workers.status import Activity
from rlbuffers.workers.worker import WorkerContext

# The keys of the storages: one of no steps, where resets go; two for rollouts; one for the chunks of whole episodes.
ORIGIN, FIRST, SECOND, CHUNKS = range(4)


class CallerActs(NamedTuple):
    """In place of a policy: the caller acts. If the worker is in the caller too, it does so through `phase`."""

    phase: loop.Phase | None = None


Acting = LocalPolicy | PolicyCopy | CallerActs | None  # None acts at random


class EnvPlan(NamedTuple):
    """How the environments are to be run."""

    clip_actions: bool = False
    evaluating: bool = False
    width: int = 0  # the size of each vector environment, once they are known to be such


# One worker's part of a rollout, beyond what it wrote into the storage: its `End`s, marshalled, or no bytes for none;
# its crops; its seconds, by `loop`'s kinds of phase; its policy's lost writes; its segments of whole episodes.
# A named tuple would take several times as long to pickle and unpickle, while every worker stands idle.
Collected = tuple[bytes, dict[str, int], list[float], Sequence[str], Sequence[Segment]]


class _EnvHalf(NamedTuple):
    """The environments' half of a rollout from one storage into another."""

    starts: list[Callable[[], None]]
    steps: list[loop.Phase]  # one for each slice


class _Program(NamedTuple):
    """A whole rollout, compiled for one `policy`."""

    policy: Policy | CallerActs | None
    starts: list[Callable[[], None]]
    phases: loop.Phases


class RolloutWorker:
    """Steps some slices of the columns. `in_use` has environments that the factories must not give again."""

    def __init__(
        self,
        factories: Sequence[Factory],
        observe: Observe | None,
        registry: object,
        offered_globals: Changes,
        context: WorkerContext,
        in_use: Sequence[Env] = (),
    ) -> None:
        """`registry` is a `CallersRegistry`: unpickling it has registered the caller's Gymnasium environments."""
        self._factories, self._observe, self._in_use = factories, observe, in_use
        self._status, self._generators = context.status, context.generators
        self._globals = GlobalsFollower(context.imports, offered_globals)
        if context.imports is not None:
            context.imports.listeners.append(lambda module: self._replica.bind_in_modules(module))
        self._maker: EnvMaker | None = None
        self._slices: Sequence[EnvSlice] = ()
        self._sources_by_slice: list[list[EnvSource]] = []
        self._sources: list[EnvSource] = []
        self._episodes: dict[EnvSource, Episodes] = {}  # once the schema is known
        self._storages: dict[int, Storage] = {}
        self._latest = ORIGIN  # the storage that holds where the next rollout starts
        self._crops: Counter[str] = Counter()
        self._env_halves: dict[tuple[int, int], _EnvHalf] = {}  # by the keys of the previous storage and this one
        self._programs: dict[tuple[int, int], _Program] = {}
        self._actors: dict[int, list[Actor]] = {}
        self._partial_actor: PartialActor | None = None
        self._player: EpisodePlayer | None = None
        self._replica = WorkerReplica(self._users_objects, self._globals)
        self._has_acted = False

    @property
    def envs(self) -> list[Env]:
        return [env for source in self._sources for env in source.envs]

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
        self._maker = maker = self._maker or EnvMaker(self._factories, self._status, self._in_use)
        with self._globals.making_envs():
            self._globals.apply(changes)
            if not plan.width and (first := maker.look_at_first(slices[0].columns.start)):
                return [first.traits]
            self._sources_by_slice = maker.sources([each.columns for each in slices], plan.width, self._observe)
        self._slices, self._signals, self._plan, self._maker = slices, signals, plan, None
        self._sources = [source for own in self._sources_by_slice for source in own]
        return [source.adapter.traits for source in self._sources if isinstance(source, VectorSource)]

    def complete_schema(
        self, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Seeds
    ) -> dict[str, Schema]:
        source = self._sources[0]
        first_columns = source.columns if self._plan.width else source.columns[:1]
        schema = source.complete_schema(given, maxima, [seeds.environment(column) for column in first_columns])
        return {**schema, "env_info": {}} if self._plan.evaluating and has_agents(schema) else schema

    def attach(self, key: int, storage: Storage) -> None:
        self._storages[key] = storage
        if isinstance(storage.heap, SharedHeap):
            storage.heap.claim(self._slices[0].worker)
        if key == ORIGIN:
            for source in self._sources:
                self._episodes[source] = Episodes(len(source.columns), reward_shape(storage.schema))
                source.use_schema(storage.schema, self._plan.clip_actions)
        elif key == CHUNKS:
            self._player = EpisodePlayer(storage, {source: self._recorder(source, key) for source in self._sources})

    def _recorder(self, source: EnvSource, key: int) -> StorageRecorder:
        return StorageRecorder(
            self._storages[key], source, self._episodes[source], self._plan.clip_actions, self._crops, key == CHUNKS
        )

    def set_options(self, options: Sequence[ResetOptions]) -> None:
        """What each of the B columns is reset with from now on."""
        for source in self._sources:
            source.options = list(options[source.columns.start : source.columns.stop])

    def reset(
        self, seeds: Seeds, reseed: bool, stagger: int, changes: Changes, only: Collection[int] | None = None
    ) -> None:
        """Start new episodes in the storage of no steps, from which the next rollout takes over."""
        self._globals.apply(changes)
        origin, latest, self._latest = self._storages[ORIGIN], self._storages[self._latest], ORIGIN
        if origin.heap and only is None:
            origin.heap.rewind()
        for source in self._sources:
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

    def collect(self, key: int, acting: Acting, changes: Changes, order: Order | None = None) -> Collected:
        """Fill this worker's columns of a storage: with T steps, or with a chunk of the episodes of an `order`."""
        T, keys, self._latest = self._storages[key].T, (self._latest, key), key
        self._globals.apply(changes)
        policy = acting if acting is None or isinstance(acting, CallerActs) else self._open(acting)
        program = self._programs.get(keys)
        # The random policy is compiled anew, since it has the spaces' bounds built in.
        if program is None or program.policy is not policy or policy is None:
            self._programs = {other: kept for other, kept in self._programs.items() if kept.policy is policy}
            program = self._programs[keys] = self._compile(*keys, policy)
        player = order and self._player
        if player and order:
            player.take(order)
        for start in program.starts:
            start()
        # A worker that is served must go on for as long as the others do.
        stop_rule = player.steps() if player and not _is_served(policy) else range(T)
        if policy is None:
            with explaining_sizes(as_field(self._storages[key].schema["action"])):
                seconds = loop.run(stop_rule, program.phases, self._signals)
        else:
            seconds = loop.run(stop_rule, program.phases, self._signals)
        ends: list[End] = []
        crops = dict(self._crops) if self._crops else {}
        for episodes in self._episodes.values():
            ends += episodes.ends
            episodes.ends.clear()
        self._crops.clear()
        lost_writes = self._replica.lost_writes() if type(acting) is PolicyCopy else ()
        segments = player.finish_chunk() if player else ()
        return marshal.dumps(ends, 2) if ends else b"", crops, seconds, lost_writes, segments

    def _compile(self, previous: int, key: int, policy: Policy | CallerActs | None) -> _Program:
        if (previous, key) not in self._env_halves:
            self._env_halves[previous, key] = self._compile_env_half(previous, key)
        starts, steps = self._env_halves[previous, key]
        phases, signals = loop.Phases(), self._signals
        if _is_served(policy):  # wait for the caller's actions, step, and tell the caller
            for own, step in zip(self._slices, steps, strict=True):
                wait = signals.waiter(signals.served(own.group, own.worker), check_caller)
                starts = [*starts, partial(signals.ready_poster(own), -1)]
                phases += [(loop.WAITING, self._status.marking(wait, Activity.WAITING)), (loop.ENVIRONMENTS, step)]
                phases.append((loop.WAITING, signals.ready_poster(own)))
        else:
            for act, step in zip(self._compile_acts(key, policy), steps, strict=True):
                phases += [(loop.POLICY, act), (loop.ENVIRONMENTS, step)]
        return _Program(policy, starts, phases)

    def _compile_env_half(self, previous: int, key: int) -> _EnvHalf:
        recorders = {source: self._recorder(source, key) for source in self._sources}
        starts = [recorder.compile_start(self._storages[previous]) for recorder in recorders.values()]
        player = self._player if key == CHUNKS else None
        compile_step = player.compile_step if player else lambda source: source.compile_step(recorders[source])
        steps = [_in_turn(list(map(compile_step, own))) for own in self._sources_by_slice]
        if self._storages[key].heap:
            starts.append(
                compile_heap_start(
                    self._storages[previous], self._storages[key], [each.columns for each in self._slices]
                )
            )
        return _EnvHalf([*starts, player.start_chunk] if player else starts, steps)

    def _compile_acts(self, key: int, policy: Policy | CallerActs | None) -> list[loop.Phase]:
        """The policy's phase for each slice."""
        if isinstance(policy, CallerActs):
            return [policy.phase] if policy.phase else []
        storage, acts, evaluating = self._storages[key], [], self._plan.evaluating
        if key not in self._actors:
            # In an evaluation another policy, one without state, may be playing.
            self._actors[key] = [Actor(storage, each.columns, self._crops, evaluating) for each in self._slices]
        for actor, sources in zip(self._actors[key], self._sources_by_slice, strict=True):
            if policy is None:
                envs = [env for source in sources for env in source.envs]
                act = actor.phase(actor.caller(random_policy(as_field(storage.schema["action"]), envs)), only_acts=True)
            else:
                act = actor.phase(actor.caller(policy))
            if key == CHUNKS and (policy is None or evaluating):
                act = with_full_batches(actor, act, own_env_ids=True)
            elif key == CHUNKS:
                width = max(len(each.columns) for each in self._slices)
                self._partial_actor = self._partial_actor or PartialActor(storage, width, self._crops, False)
                act = only_for_players(actor, act, self._partial_actor.compile(lambda some: some.caller(policy)))
            acts.append(self._timed(act))
        return acts

    def _forget_compiled(self) -> None:
        self._env_halves.clear()
        self._programs.clear()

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

    def each(self, function: EnvFunction) -> dict[int, Any]:
        """`function` of every environment, by column."""
        self._forget_compiled()  # it may replace an action space
        return {column: result for source in self._sources for column, result in source.each(function).items()}

    def save(self, with_copies: bool) -> tuple[dict[int, SavedEnv], bytes | None]:
        """Each column, and the process-wide generators."""
        saved, generators, inputs = {}, dict[range, list[Any]](), self._storages[self._latest].following
        for source, episodes in self._episodes.items():
            copies = source.save(generators) if with_copies else [SavedCopy(None)] * len(source.columns)
            for i, (column, copy) in enumerate(zip(source.columns, copies, strict=True)):
                own, length = list(gathered(tree_map(np.array, inputs[column : column + 1]))), int(episodes.lengths[i])
                saved[column] = SavedEnv(*copy, own, length, episodes.totals[i].tolist(), source.staggers[i])
        for column in _sharing_generators(generators):
            saved[column] = saved[column]._replace(data=None, problem="it shares a random generator with another")
        return saved, self._generators.save() if self._generators and with_copies else None

    def load(self, saved: Mapping[int, SavedEnv], generators: bytes | None, seed: int) -> dict[int, str]:
        """Take the saved columns up. The result says why some could not be; those need a `reset`."""
        self._forget_compiled()
        self._latest, origin, problems = ORIGIN, self._storages[ORIGIN], dict[int, str]()
        if origin.heap:
            origin.heap.rewind()
        for source, episodes in self._episodes.items():
            problems |= source.load([SavedCopy(saved[b].data, saved[b].problem) for b in source.columns])
            loaded = {column: saved[column] for column in source.columns if column not in problems}
            for column, env in loaded.items():
                store(origin.following[column : column + 1], env.inputs)
                episodes.resume(column - source.columns.start, env.length, env.total_reward)
            if loaded:
                source.set_staggers({column: env.stagger for column, env in loaded.items()})
        if self._generators:
            self._generators.load(generators) if generators else self._generators.seed(seed)
        return problems

    def close(self) -> None:
        """Close the environments, and let go of the memory. It can be opened again."""
        with contextlib.ExitStack() as stack:  # which goes on to the others if one fails
            for source in self._sources:
                stack.callback(source.close)
            if self._maker is not None:
                stack.callback(self._maker.close)
            for held in (self._env_halves, self._programs, self._actors, self._storages, self._episodes):
                held.clear()
            self._sources_by_slice, self._sources, self._maker, self._latest = [], [], None, ORIGIN
            self._partial_actor = self._player = None
            self._replica = WorkerReplica(self._users_objects, self._globals)


def _is_served(policy: Policy | CallerActs | None) -> bool:
    """Whether the policy runs in another process."""
    return isinstance(policy, CallerActs) and policy.phase is None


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
