"""One actor as the caller sees it: creating it, sending it requests, and noticing that it is lost."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from rlbuffers.cluster.joining import Session
from rlbuffers.cluster.placement import PlacementGroup
from rlbuffers.cluster.workers.actor import SamplerActor
from rlbuffers.cluster.workers.messages import ActorSettings, PickledStartup, Report, Request, Work
from rlbuffers.cluster.workers.policy_updates import Fingerprint
from rlbuffers.core.errors import RLBuffersError, WorkerError

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

_QUIET = 1.0  # seconds without word from an actor, after which a sampler with a timeout pings it
_ANSWERING = 5.0  # the fewest seconds that an actor has to answer a ping
_START_RETRIES = 2  # for an actor that dies before it has started
_CLOSING = 8.0  # seconds for an actor to end its workers, before Ray ends the actor


class ActorLost(Exception):
    """The message says how. `error` is what the actor raised, if that was one of the library's errors."""

    def __init__(self, cause: str, error: RLBuffersError | None = None) -> None:
        super().__init__(cause)
        self.error = error


class StoredPolicy(NamedTuple):
    """The policy for some actors' next calls. A node fetches the `update` once, however many actors it has."""

    fingerprint: Fingerprint
    update: ObjectRef | None  # a `PolicyUpdate` in Ray's object store, unless all those actors are up to date


class _Sent(NamedTuple):
    request: Request
    policy: StoredPolicy | None
    report: ObjectRef


class ActorClient:
    """The actor in one bundle of the placement group. It is created by the first request, and again after a loss."""

    def __init__(self, index: int, session: Session, group: PlacementGroup, settings: ActorSettings) -> None:
        self._index, self._session, self._group, self._settings = index, session, group, settings
        self._numbers = itertools.count()
        self._forget_actor()

    def _forget_actor(self) -> None:
        self.workers: set[int] = set()  # that have been started and not retired
        self.location = ""  # empty until the actor has started
        self.pending: _Sent | None = None  # the request whose report is awaited
        self.prefetched: _Sent | None = None  # a stream's next rollout, which the sampler has not asked for yet
        self._handle: ActorHandle | None = None
        self._to_retire: set[int] = set()
        self._to_start: dict[int, PickledStartup] = {}
        self._policies: dict[bool, Fingerprint] = {}  # that the actor holds, by `Work.evaluating`
        self._ping: ObjectRef | None = None
        self._silence, self._failed_starts = 0.0, 0

    def __str__(self) -> str:
        return f"actor {self._index} ({self.location or 'not yet started'})"

    def policy_for(self, work: Work) -> Fingerprint:
        """What the actor holds of the policy of these workers."""
        return self._policies.get(work.evaluating, Fingerprint())

    # Sending. Starting and retiring a worker go out with the next request.

    def start(self, worker: int, startup: PickledStartup) -> None:
        self.workers.add(worker)
        self._to_start[worker] = startup

    def retire(self, worker: int) -> None:
        self.workers.discard(worker)
        self._to_start.pop(worker, None)
        self._to_retire.add(worker)

    def send(self, work: Work, policy: StoredPolicy | None) -> None:
        """The request takes the place of any that is pending."""
        if self.pending is not None and self.pending.policy is not None:  # which the actor may never carry out
            self._policies.clear()
        request = Request(next(self._numbers), self._to_retire, self._to_start, work, None)
        self._to_retire, self._to_start, self._silence = set(), {}, 0.0
        self.pending = self._submit(request, policy)

    def prefetch(self, work: Work, policy: StoredPolicy | None, after: Request) -> None:
        self.prefetched = self._submit(Request(next(self._numbers), set(), {}, work, after.number), policy)

    def await_prefetched(self, work: Work, policy: StoredPolicy | None) -> None:
        """In place of `send`, for the rollout that the actor has been given already."""
        assert self.prefetched is not None
        is_other_policy = policy is not None and policy.fingerprint != self.policy_for(work)
        if is_other_policy or work.fills != self.prefetched.request.work.fills:
            raise WorkerError("An actor is in a stream's rollout that was interrupted. Make a new sampler.")
        self.pending, self.prefetched, self._silence = self.prefetched, None, 0.0

    def _submit(self, request: Request, policy: StoredPolicy | None) -> _Sent:
        if self._handle is None:
            options = {"max_concurrency": 8, "enable_task_events": False, **self._group.options(self._index)}
            actor_class = self._session.ray.remote(SamplerActor).options(**options)
            self._handle = actor_class.remote(self._settings, options["num_cpus"])
            self._ping = self._handle.locate.remote()
        update = None
        if policy is not None and policy.fingerprint != self.policy_for(request.work):
            update, self._policies[request.work.evaluating] = policy.update, policy.fingerprint
        return _Sent(request, policy, self._actor.run.remote(request, update))

    @property
    def _actor(self) -> ActorHandle:
        self._session.check_joined()
        assert self._handle is not None
        return self._handle

    def halt(self, signals: Collection[int]) -> None:
        self._actor.halt.remote(signals)

    def note_descendants(self) -> None:
        if self.location:
            self._actor.note_descendants.remote()

    # Receiving.

    def awaited_answers(self) -> list[ObjectRef]:
        return [answer for answer in (self._ping, self.pending.report) if answer is not None] if self.pending else []

    def take(self, answer: ObjectRef) -> Report | None:
        """Read one of `awaited_answers` that is ready. The result is None unless that is a report."""
        ray = self._session.ray
        try:
            result: Report | str = ray.get(answer)
        except ray.exceptions.RayError as error:
            # Until Ray has found a node dead, it sends the replacements there too. That is no new failure.
            if not self.location and isinstance(error, ray.exceptions.RayActorError) and self._retry_start():
                return None
            cause = getattr(error, "cause", None)
            own_error = cause if isinstance(cause, RLBuffersError) else None
            raise ActorLost(f"was lost. Ray says: {error}", own_error) from None
        self._silence = 0.0
        if isinstance(result, str):
            self.location, self._ping = result, None
            return None
        self.location = result.location
        if result.failures and self.prefetched:  # the actor declines that request, and so misses its policy
            self.prefetched = None
            self._policies.clear()
        return result

    def _retry_start(self) -> bool:
        assert self.pending is not None
        if self._failed_starts == _START_RETRIES:
            return False
        self._session.ray.kill(self._handle)
        self._handle, self._policies, self._failed_starts = None, {}, self._failed_starts + 1
        self.pending = self._submit(self.pending.request, self.pending.policy)
        return True

    def ask_for_next_report(self) -> None:
        assert self.pending is not None
        request = self.pending.request
        self.pending = self.pending._replace(report=self._actor.next_report.remote(request.number, request.work))

    def count_silence(self, seconds: float) -> None:
        """An actor times its own workers, so this is left to catch only an actor that is itself stopped or cut off."""
        if (timeout := self._settings.timeout) is None or not self.location:
            return
        self._silence += seconds
        if self._ping is None and self._silence > _QUIET:
            self._ping, self._silence = self._actor.locate.remote(), 0.0
        elif self._silence > max(timeout, _ANSWERING):
            raise ActorLost(f"timed out: it was silent for {self._silence:.1f} s, and timeout is {timeout:g} s.")

    # Ending.

    def kill(self) -> None:
        """Whatever the actor may yet send is never read."""
        if self._handle is not None:
            self._session.ray.kill(self._handle)
        self._forget_actor()


def close_actors(session: Session, actors: Collection[ActorClient]) -> None:
    """Let some actors close their environments, and then end them."""
    if closing := [actor._actor.close.remote() for actor in actors if actor.location]:
        session.ray.wait(closing, num_returns=len(closing), timeout=_CLOSING)
    for actor in actors:
        actor.kill()
