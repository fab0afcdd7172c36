"""The caller's half of a `GpuSampler`'s loop: one batched policy call for each group, at each step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from rlbuffers.buffers.step import Step
from rlbuffers.buffers.storage import Storage, step_at
from rlbuffers.core.tree import is_module, leaves
from rlbuffers.sampling import loop
from rlbuffers.sampling.policy.actor import Actor, info_schema
from rlbuffers.sampling.policy.partial import PartialAct, PartialActor, only_for_players, with_full_batches
from rlbuffers.sampling.policy.ready import ReadySlices
from rlbuffers.sampling.policy.replica import Policy
from rlbuffers.sampling.policy.tracker import LocalPolicy
from rlbuffers.sampling.spec import EnvSlice
from rlbuffers.sampling.worker_groups import CallersPart, InPool
from rlbuffers.schema import Schema
from rlbuffers.schema.heap import moved_to

if TYPE_CHECKING:
    from rlbuffers.sampling.policy.cuda import CudaCalls


class ServerConfig(NamedTuple):
    """How the caller runs the policy for its workers."""

    device: str
    groups: int
    cuda_graph: bool
    min_batch: int | None = None


class Target(NamedTuple):
    """What one call of the workers fills."""

    storage: Storage
    previous: Storage | None  # where it starts from; None for restarted workers, for which no CUDA graph is captured
    whole_episodes: bool


class Server:
    """Everything but the calls on a CUDA device is the same on every device."""

    def __init__(self, groups: Sequence[range], signals: loop.Signals, serving: ServerConfig, evaluating: bool) -> None:
        self._groups, self._signals, self._serving, self._evaluating = groups, signals, serving, evaluating
        self._partial_actors: dict[Storage, PartialActor] = {}
        self._cuda: CudaCalls | None = None
        self._actors: dict[tuple[Storage, range], Actor] = {}
        self._crops: Counter[str] = Counter()
        self._seconds = 0.0

    def try_policy(self, origin: Storage, policy: Policy) -> Schema:
        actor, cuda = Actor(origin, self._groups[0], Counter()), self._cuda_for(policy)
        return info_schema(cuda.call_once(policy, origin, actor.columns) if cuda else actor.caller(policy)(0))

    def serving(
        self,
        workers: InPool,
        slices: Sequence[EnvSlice],
        snapshot: LocalPolicy,
        origin: Storage,
        target: Target,
    ) -> CallersPart:
        """Compile the caller's part in a rollout: first for every worker, and then for any that replace some."""
        pool, restarting, absent = workers.pool, workers.max_restarts is not None, set[int]()

        def stand_in() -> None:
            if failed := pool.failed_so_far().keys() - absent:
                pool.retire(failed)
                absent.update(failed)
                for each in slices:
                    if each.worker in failed:
                        self._stand_in(each, origin, target)

        def compile_for(target: Target, some: Sequence[EnvSlice]) -> Callable[[], None]:
            look_around, is_whole = stand_in if restarting else pool.check, len(some) == len(slices)
            steps: Callable[[], Iterable[int]]
            if self._serving.min_batch:
                act, columns = self._partial_act(snapshot, target.storage), target.storage.playing
                ready = ReadySlices(self._signals, some, target.storage.T, self._serving.min_batch, look_around)
                steps, phases = ready.batches, ready.phases(act, columns if target.whole_episodes else None)
            else:
                steps = partial(range, target.storage.T)
                phases = self._in_lockstep(snapshot, target, look_around, None if is_whole else some)

            def serve() -> None:
                if target.storage.heap and is_whole:  # the workers take their last actions out of it as they start
                    for group in range(len(self._groups)):
                        self._signals.waiter(self._signals.ready(group), look_around)(0)
                    target.storage.heap.rewind()
                self._seconds += loop.run(steps(), phases, self._signals)[loop.POLICY]

            return serve

        for_all = [compile_for(target, slices)]

        def begin(called: Collection[int]) -> Callable[[], None]:
            absent.clear()
            self._signals.rewind()
            if for_all:  # without restarts every call is for all workers, and a backlog makes several
                return for_all.pop() if restarting else for_all[0]
            return compile_for(target._replace(previous=None), [each for each in slices if each.worker in called])

        return begin

    def _in_lockstep(
        self, snapshot: LocalPolicy, target: Target, look_around: Callable[[], None], only: Sequence[EnvSlice] | None
    ) -> loop.Phases:
        """One step of all columns, or of `only` some."""
        signals, phases = self._signals, loop.Phases()
        for group, whole in enumerate(self._groups):
            parts = (
                [(None, whole)]
                if only is None
                else [(each.worker, each.columns) for each in only if each.group == group]
            )
            for worker, columns in parts:
                phases.append((loop.WAITING, signals.waiter(signals.ready(group, worker), look_around)))
                phases.append((loop.POLICY, self._phase(snapshot, target, columns)))
            phases.append((loop.WAITING, signals.served_poster(group)))
        return phases

    def in_same_process(self, snapshot: LocalPolicy, target: Target) -> loop.Phase:
        """The policy's phase for environments that are in the caller too, and so need no signals."""
        return self._phase(snapshot, target, self._groups[0])

    def take_totals(self) -> tuple[dict[str, int], float]:
        """The counts of crops, and the seconds in the policy, since this was last called."""
        totals, self._seconds = (dict(self._crops), self._seconds), 0.0
        self._crops.clear()
        return totals

    def _phase(self, snapshot: LocalPolicy, target: Target, columns: range) -> loop.Phase:
        storage, own = target.storage, slice(columns.start, columns.stop)
        if (storage, columns) not in self._actors:
            self._actors[storage, columns] = Actor(storage, columns, self._crops, self._evaluating)
        policy, actor, cuda = snapshot.policy, self._actors[storage, columns], self._cuda_for(snapshot.policy)

        def compiled(example: Step | None) -> loop.Phase:
            return actor.phase(
                cuda.caller(policy, snapshot.identity(), actor, example) if cuda else actor.caller(policy)
            )

        if not target.whole_episodes:
            return compiled(target.previous.following[own] if cuda and target.previous else None)
        acts: list[loop.Phase] = []

        def act(t: int) -> None:
            if not acts:  # only now are there real inputs, with which a CUDA graph can be captured
                acts.append(compiled(step_at(storage.inputs(own), t) if cuda and target.previous else None))
            acts[0](t)

        if self._evaluating or (cuda and self._serving.cuda_graph):
            return with_full_batches(actor, act, own_env_ids=self._evaluating)
        return only_for_players(actor, act, self._partial_act(snapshot, storage))

    def _partial_act(self, snapshot: LocalPolicy, storage: Storage) -> PartialAct:
        if storage not in self._partial_actors:
            self._partial_actors[storage] = PartialActor(storage, storage.B, self._crops, self._evaluating)
        policy, cuda = snapshot.policy, self._cuda_for(snapshot.policy)
        return self._partial_actors[storage].compile(
            lambda actor: cuda.caller_of_any_size(policy, actor) if cuda else actor.caller(policy)
        )

    def _stand_in(self, failed: EnvSlice, origin: Storage, target: Target) -> None:
        """Let the rollout go on without a slice's worker, which has ended.

        The others must be served in batches of the same shape as ever, or their last bits could differ. So the
        slice's rows, which may be torn, are filled with a real step until they are collected again.
        """
        storage, columns = target.storage, slice(failed.columns.start, failed.columns.stop)
        step = moved_to(storage.heap, origin.inputs(columns)) if storage.heap else origin.inputs(columns)
        for stale, real in zip(leaves(storage.inputs(columns)), leaves(step), strict=True):
            stale[...] = real
        storage.playing[columns] = False
        self._signals.ready_poster(failed)(storage.T)

    def _cuda_for(self, policy: Policy) -> CudaCalls | None:
        if self._serving.device == "cpu" or not is_module(policy):
            return None
        if self._cuda is None:
            from rlbuffers.sampling.policy.cuda import CudaCalls

            self._cuda = CudaCalls(self._serving.device, self._serving.cuda_graph)
        return self._cuda

    def close(self) -> None:
        self._actors.clear()
        self._partial_actors.clear()
        if self._cuda is not None:
            self._cuda.close()
