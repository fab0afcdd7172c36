"""A sampler's workers, reached through Ray actors. To the rest of a sampler they are a pool like any other, so
restarts, evaluation and saved states are the local code."""

from __future__ import annotations

import contextlib
import copy
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from rlbuffers.buffers.storage import Storage
from rlbuffers.cluster.joining import Session, import_paths
from rlbuffers.cluster.placement import PlacementGroup
from rlbuffers.cluster.workers.actor import library_version
from rlbuffers.cluster.workers.client import ActorClient, ActorLost, StoredPolicy, close_actors
from rlbuffers.cluster.workers.messages import ActorSettings, PickledStartup, Report, Request, Work
from rlbuffers.cluster.workers.policy_updates import PolicyParts
from rlbuffers.cluster.workers.stand_ins import PickledCall, StandIns
from rlbuffers.cluster.workers.transfer import Transfer
from rlbuffers.core.errors import ClusterError, WorkerError
from rlbuffers.sampling.policy.replica import PolicyCopy
from rlbuffers.workers.messages import Call, Failure, Stopped
from rlbuffers.workers.pickling import pickled_startup
from rlbuffers.workers.pool import LOOK_AROUND, Pool, Startup, WorkerConfig
from rlbuffers.workers.worker import MakeHandler


class _Rollout(NamedTuple):
    """The arguments of a rollout's `send`."""

    call: Call
    fills: Storage


class RayPool(Pool):
    """Sends each actor its workers' share of the calls, and writes the columns that come back into the storage.

    `shares` has the training workers of each bundle of the `group`. The evaluation worker `size + i` runs in the same
    actor as the worker `i`, with which it takes turns, so an evaluation needs no further resources.
    """

    is_local = False

    def __init__(
        self,
        config: WorkerConfig,
        timeout: float | None,
        session: Session,
        group: PlacementGroup,
        shares: Sequence[range],
    ) -> None:
        super().__init__(len(config.cpus))
        self._session, self._group = session, group
        settings = ActorSettings(library_version(), import_paths(), config, timeout, max(map(len, shares)))
        self._actors = [ActorClient(index, session, group, settings) for index in range(len(shares))]
        self._actor_of = [actor for actor, share in zip(self._actors, shares, strict=True) for _ in share] * 2
        self._stand_ins, self._halted = StandIns(), set[int]()
        self._startups: dict[MakeHandler, tuple[bytes, bool]] = {}  # pickled once for the workers that start together
        self._policy: PolicyParts | None = None  # of the latest policy that was sent
        self._transfers: WeakKeyDictionary[Storage, Transfer] = WeakKeyDictionary()
        self._transfer: Transfer | None = None  # for the storage that the latest calls fill
        self._upcoming: _Rollout | None = None
        self._prefetch_after: dict[ActorClient, Request] = {}  # each actor's part of the rollout under way
        self._latest_loss = ""

    def start(self, index: int, startup: Startup) -> None:
        with self._lock:
            if self._closed:
                raise Stopped
            if startup.make_handler not in self._startups:
                self._startups[startup.make_handler] = pickled_startup(startup.make_handler)
            data, needs_torch = self._startups[startup.make_handler]
            self._actor_of[index].start(index, PickledStartup(data, startup.seed, startup.needs_torch or needs_torch))
            self.dead.pop(index, None)

    def retire(self, workers: Collection[int]) -> None:
        for worker in workers:
            self._actor_of[worker].retire(worker)

    def dismiss(self, workers: Collection[int]) -> None:
        """An actor that is left without workers ends too."""
        actors = {self._actor_of[worker] for worker in workers}
        with self._lock:
            super().dismiss(workers)
            self.awaited.difference_update(workers)
            close_actors(self._session, [actor for actor in actors if not actor.workers])
            for actor in actors:
                if actor.workers:
                    actor.send(Work({}, {}, False, None, self._stand_ins.in_use()), None)
        while any(actor.pending for actor in actors):
            self.receive(LOOK_AROUND)

    def note_descendants(self) -> None:
        for actor in self._actors:
            actor.note_descendants()

    # Sending.

    def send(self, calls: Mapping[int, Call], fills: Storage | None = None) -> None:
        with self._lock:
            shares, policy = self._share_out(calls, fills)  # first, so that what cannot be pickled does no harm
            self._expect(calls)
            self._startups, self._prefetch_after = {}, {}
            self._transfer = None if fills is None else self._transfer_for(fills)
            if fills is not None and fills.heap and sum(len(self.columns[worker]) for worker in calls) == fills.B:
                fills.heap.rewind()  # but not for a restarted worker, whose columns join those that have come
            for actor, work in shares.items():
                if actor.prefetched is None:
                    actor.send(work, policy)
                else:
                    actor.await_prefetched(work, policy)
                if fills is not None and actor.pending is not None:
                    self._prefetch_after[actor] = actor.pending.request
            self._prefetch()

    def _share_out(
        self, calls: Mapping[int, Call], fills: Storage | None
    ) -> tuple[dict[ActorClient, Work], StoredPolicy | None]:
        pickled: dict[int, PickledCall] = {}  # by the call's id, since most calls go to every worker
        by_actor: defaultdict[ActorClient, dict[int, PickledCall]] = defaultdict(dict)
        policy = None  # the calls of one `send` have the same, or none has any
        for worker, call in calls.items():
            if id(call) not in pickled:
                pickled[id(call)], policy = self._stand_ins.pickled(call)
            by_actor[self._actor_of[worker]][worker] = pickled[id(call)]
        number, in_use = None if fills is None else self._stand_ins.of(fills).number, self._stand_ins.in_use()
        shares = {
            actor: Work(own, {worker: self.columns[worker] for worker in own}, min(own) >= self.size, number, in_use)
            for actor, own in by_actor.items()
        }
        return shares, policy and self._stored(policy, shares)

    def _stored(self, policy: PolicyCopy, shares: Mapping[ActorClient, Work]) -> StoredPolicy:
        if self._policy is None or self._policy.memory is not policy.memory:
            self._policy = PolicyParts(policy)
        update = self._policy.update_for([actor.policy_for(work) for actor, work in shares.items()])
        return StoredPolicy(self._policy.fingerprint, update and self._session.ray.put(update))

    def _transfer_for(self, storage: Storage) -> Transfer:
        if storage not in self._transfers:
            self._transfers[storage] = Transfer(storage)
        return self._transfers[storage]

    @contextlib.contextmanager
    def prefetching(self, call: Call, fills: Storage) -> Iterator[None]:
        """While a stream waits for one rollout, and is sure to send this call for the next. Each actor then goes on as
        soon as its own workers are done, while their columns travel and while other actors finish."""
        try:
            with self._lock:
                self._upcoming = _Rollout(call, fills)
                if self.awaited:
                    self._prefetch()
            yield
        finally:
            self._upcoming = None

    def _prefetch(self) -> None:
        actors = [actor for actor in self._prefetch_after if actor.prefetched is None]
        if (upcoming := self._upcoming) is None or not actors:
            return
        workers = [worker for actor in actors for worker in sorted(actor.workers) if worker < self.size]
        shares, policy = self._share_out(dict.fromkeys(workers, upcoming.call), upcoming.fills)
        for actor, work in shares.items():
            actor.prefetch(work, policy, self._prefetch_after[actor])

    # Receiving.

    def receive(self, timeout: float) -> None:
        with self._lock:
            if self._closed:
                raise Stopped
            busy = [actor for actor in self._actors if actor.pending]
            self._pass_on_halts(busy)
            answers = {answer: actor for actor in busy for answer in actor.awaited_answers()}
        began = time.monotonic()
        ready = self._session.ray.wait(list(answers), timeout=timeout)[0] if answers else []
        waited = min(time.monotonic() - began, 2 * timeout)  # the caller may have been suspended
        with self._lock:
            if self._closed:
                raise Stopped
            for actor in busy:
                try:
                    actor.count_silence(waited)
                    for answer in ready:
                        if answers[answer] is actor and (report := actor.take(answer)):
                            self._take_report(actor, report)
                except ActorLost as loss:
                    self._note_loss(actor, loss)
            if not ready and any(actor.pending and not actor.location for actor in busy):
                self._check_room()

    def _pass_on_halts(self, busy: Sequence[ActorClient]) -> None:
        if halted := self._stand_ins.halted() - self._halted:
            self._halted |= halted
            for actor in busy:
                actor.halt(halted)

    def _take_report(self, actor: ActorClient, report: Report) -> None:
        for packed in report.columns:
            assert self._transfer is not None
            self._transfer.unpack(packed)
        self._replies |= report.replies
        self._warnings = dict.fromkeys(report.warnings, False) | self._warnings
        for worker, failure in report.failures.items():
            failure.error.add_note(f"Worker {worker} belongs to {actor}.")
            self._failures[worker] = failure
            self._prefetch_after.pop(actor, None)
            if worker in report.dead and isinstance(failure.error, WorkerError):
                self.dead[worker] = failure.error
        self.awaited -= report.replies.keys() | report.failures.keys()
        if self.awaited.isdisjoint(actor.workers):
            actor.pending = None
        else:
            actor.ask_for_next_report()

    def _note_loss(self, actor: ActorClient, loss: ActorLost) -> None:
        """Every worker of the actor is dead from now on."""
        self._latest_loss = f"{str(actor).capitalize()} {loss}"
        self._prefetch_after.pop(actor, None)
        for worker in actor.workers:
            self.dead[worker] = WorkerError(f"Worker {worker} (envs {self.columns.get(worker)}): {actor} {loss}")
            if worker in self.awaited:
                self._failures[worker] = Failure(copy.copy(loss.error or self.dead[worker]), -1, worker)
                self.awaited.discard(worker)
        actor.kill()

    def _check_room(self) -> None:
        try:
            self._group.is_placed()
        except ClusterError as error:
            raise ClusterError(f"A lost actor cannot be replaced. {error}\n\n{self._latest_loss}".rstrip()) from None

    def close(self) -> None:
        self._closed = True
        with self._lock:
            try:
                with contextlib.suppress(ClusterError):
                    close_actors(self._session, self._actors)
            finally:
                self._group.close()
                self._startups, self._prefetch_after, self._policy, self._transfer = {}, {}, None, None
                self._transfers.clear()
