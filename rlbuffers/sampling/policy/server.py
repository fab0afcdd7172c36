"""The caller's half of a `GpuSampler`'s loop: one batched policy call for each group, at each step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rlbuffers.buffers.storage import Storage
from rlbuffers.core.tree import is_module, leaves
from rlbuffers.sampling import loop
from rlbuffers.sampling.policy.actor import Actor, PolicyCall, info_schema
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


class Server:
    """Everything but the calls on a CUDA device is the same on every device."""

    def __init__(
        self, groups: Sequence[range], signals: loop.Signals, serving: ServerConfig, state_optional: bool
    ) -> None:
        self._groups, self._signals, self._serving, self._state_optional = groups, signals, serving, state_optional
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
        previous: Storage,
        storage: Storage,
    ) -> CallersPart:
        """Compile the caller's part in a rollout: first for every worker, and then for any that replace some."""
        pool, restarting, absent = workers.pool, workers.max_restarts is not None, set[int]()

        def stand_in() -> None:
            if failed := pool.failed_so_far().keys() - absent:
                pool.retire(failed)
                absent.update(failed)
                for each in slices:
                    if each.worker in failed:
                        self._stand_in(each, origin, storage)

        look_around = stand_in if restarting else pool.check
        for_all = [self._compile(snapshot, previous, storage, look_around, None)]

        def begin(called: Collection[int]) -> Callable[[], None]:
            absent.clear()
            self._signals.rewind()
            if for_all:  # without restarts every call is for all workers, and a backlog makes several
                return for_all.pop() if restarting else for_all[0]
            return self._compile(
                snapshot, None, storage, look_around, [each for each in slices if each.worker in called]
            )

        return begin

    def _compile(
        self,
        snapshot: LocalPolicy,
        example: Storage | None,
        storage: Storage,
        look_around: Callable[[], None],
        only: Sequence[EnvSlice] | None,
    ) -> Callable[[], None]:
        """A rollout for all columns, or for `only` some. The result serves it, from any thread."""
        signals, phases = self._signals, loop.Phases()
        for group, whole in enumerate(self._groups):
            parts = (
                [(None, whole)]
                if only is None
                else [(each.worker, each.columns) for each in only if each.group == group]
            )
            for worker, columns in parts:
                phases.append((loop.WAITING, signals.waiter(signals.ready(group, worker), look_around)))
                phases.append((loop.POLICY, self._phase(snapshot, example, storage, columns)))
            phases.append((loop.WAITING, signals.poster(signals.served(group))))

        def serve() -> None:
            if storage.heap and only is None:  # the workers take their last actions out of it as they start
                for group in range(len(self._groups)):
                    signals.waiter(signals.ready(group), look_around)(0)
                storage.heap.rewind()
            self._seconds += loop.run(range(storage.T), phases, signals)[loop.POLICY]

        return serve

    def in_same_process(self, previous: Storage, storage: Storage, snapshot: LocalPolicy) -> loop.Phase:
        """The policy's phase for environments that are in the caller too, and so need no signals."""
        return self._phase(snapshot, previous, storage, self._groups[0])

    def take_totals(self) -> tuple[dict[str, int], float]:
        """The counts of crops, and the seconds in the policy, since this was last called."""
        totals, self._seconds = (dict(self._crops), self._seconds), 0.0
        self._crops.clear()
        return totals

    def _phase(self, snapshot: LocalPolicy, example: Storage | None, storage: Storage, columns: range) -> loop.Phase:
        if (storage, columns) not in self._actors:
            self._actors[storage, columns] = Actor(storage, columns, self._crops, self._state_optional)
        policy, actor, cuda = snapshot.policy, self._actors[storage, columns], self._cuda_for(snapshot.policy)
        call: PolicyCall = cuda.caller(policy, snapshot.identity(), actor, example) if cuda else actor.caller(policy)
        return actor.phase(call)

    def _stand_in(self, failed: EnvSlice, origin: Storage, storage: Storage) -> None:
        """Let the rollout go on without a slice's worker, which has ended.

        The others must be served in batches of the same shape as ever, or their last bits could differ. So the
        slice's rows, which may be torn, are filled with a real step until they are collected again.
        """
        columns = slice(failed.columns.start, failed.columns.stop)
        step = moved_to(storage.heap, origin.inputs(columns)) if storage.heap else origin.inputs(columns)
        for stale, real in zip(leaves(storage.inputs(columns)), leaves(step), strict=True):
            stale[...] = real
        self._signals.poster(self._signals.ready(failed.group, failed.worker))(storage.T)

    def _cuda_for(self, policy: Policy) -> CudaCalls | None:
        if self._serving.device == "cpu" or not is_module(policy):
            return None
        if self._cuda is None:
            from rlbuffers.sampling.policy.cuda import CudaCalls

            self._cuda = CudaCalls(self._serving.device, self._serving.cuda_graph)
        return self._cuda

    def close(self) -> None:
        self._actors.clear()
        if self._cuda is not None:
            self._cuda.close()
