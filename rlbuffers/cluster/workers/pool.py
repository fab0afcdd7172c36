"""A sampler's workers, reached through Ray actors. To the rest of a sampler they are a pool like any other, so
restarts, evaluation and saved states are the local ones."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlbuffers.buffers.storage import Storage
from rlbuffers.cluster.joining import Session, import_paths
from rlbuffers.cluster.placement import Bundle, Placement
from rlbuffers.cluster.workers.actor import SamplerActor, Settings, version
from rlbuffers.cluster.workers.messages import Orders, Pickled, Report, SignalsLike, SnapshotLike, StorageLike, Transfer
from rlbuffers.cluster.workers.weights import Weights
from rlbuffers.core.errors import ClusterError, ConfigError, RLBuffersError, WorkerError
from rlbuffers.sampling.envs.factories import Factory
from rlbuffers.sampling.envs.group import Observe
from rlbuffers.sampling.host import ORIGIN, Command
from rlbuffers.sampling.loop import Signals, Stopped
from rlbuffers.sampling.pickling import dumps
from rlbuffers.sampling.policy.snapshots import Snapshot
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.workers.pool import Crew, WorkerPool
from rlbuffers.sampling.workers.worker import Failure

_FILLING = ("collect", "reset")  # the commands after which the caller reads a storage
_QUIET = 1.0  # seconds without word from an actor, after which a sampler with a timeout asks whether it lives
_ANSWERING = 5.0  # the fewest seconds that it has to say so
_RETRIES = 2  # of an actor that dies before it has started
_CLOSING = 8.0  # seconds for an actor to end its workers, before Ray ends it


class _Early(NamedTuple):
    """A rollout that an actor was given before the sampler asked for it."""

    orders: Orders
    weights: Any
    call: Any


@dataclass(eq=False)
class _Actor:
    """What the caller knows of one actor, and of those that take its place."""

    number: int
    workers: range
    bundle: Bundle
    handle: Any = None  # None until it is made, and after it is lost
    place: str = ""  # empty until it has started
    call: Any = None  # the `run` or `report` under way
    ping: Any = None  # the `locate` under way
    silence: float = 0.0  # the seconds for which it has been awaited
    first: Any = None  # its first orders, in case it never starts
    false_starts: int = 0
    leading: Orders | None = None  # the rollout that all its workers were last given, unless one has failed in it
    early: _Early | None = None
    weights: dict[str, Weights] = field(default_factory=dict)  # what it holds, for each set of environments
    retire: list[int] = field(default_factory=list)
    start: dict[int, Seeds] = field(default_factory=dict)


@dataclass
class _Set:
    """The training environments, or those of an evaluation."""

    signals: Signals | None = None
    columns: dict[int, range] = field(default_factory=dict)  # by worker
    transfers: dict[int, Transfer] = field(default_factory=dict)  # by key


class RayPool(WorkerPool):
    """Sends each actor its workers' share of a command, and writes the columns that come back into the storage."""

    def __init__(
        self,
        factories: Sequence[Factory],
        observe: Observe | None,
        seeds: Seeds,
        timeout: float | None,
        *,
        session: Session,
        teams: Sequence[range],
        bundles: Sequence[Bundle],
        start_method: str,
        wait: float,
    ) -> None:
        """`teams` has the workers of each actor."""
        crew = Crew([None] * teams[-1].stop, start_method)
        contents = _pickled((factories, observe), "make_env and observe", "Create that object inside make_env.")
        self._settings = Settings(version(), import_paths(), contents, crew, timeout)
        self._session, self._timeout, self._class = session, timeout, session.ray.remote(SamplerActor)
        self._actors = [_Actor(number, *pair) for number, pair in enumerate(zip(teams, bundles, strict=True))]
        self._actor_of = [actor for actor in self._actors for _ in actor.workers]
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._count = itertools.count()
        self._sets: defaultdict[str, _Set] = defaultdict(_Set)
        self._fetched: Transfer | None = None
        self._unhalted: Signals | None = None  # those of the command under way, until their stop has been passed on
        self._loss = ""
        self._coming: list[Snapshot | None] = []  # the policy of a stream's next rollout, while that is known
        self._spare = 0  # the key of the storage that the rollout under way leaves alone
        self._placement = Placement(session, bundles, wait)
        try:
            super().__init__(factories, observe, seeds, crew, None)
        except BaseException:
            self._placement.close()
            raise

    # These two go out with the next command.

    def start(self, index: int, seeds: Seeds) -> None:
        self._actor_of[index].start[index] = seeds
        self.dead.pop(index, None)

    def retire(self, indices: Collection[int]) -> None:
        for index in indices:
            self._actor_of[index].retire.append(index)

    def keep(self, count: int) -> None:
        self.retire(range(count, self.size))
        self.size = min(count, self.size)
        for actor in self._actors:
            actor.workers = range(actor.workers.start, min(actor.workers.stop, count))
        self._end([actor for actor in self._actors if not actor.workers])

    def _end(self, actors: Sequence[_Actor]) -> None:
        """Let some actors close their environments, and then end them."""
        ray, handles = self._session.ray, [actor.handle for actor in actors if actor.handle is not None and actor.place]
        if calls := [handle.close.remote() for handle in handles]:
            ray.wait(calls, num_returns=len(calls), timeout=_CLOSING)
        for actor in actors:
            if actor.handle is not None:
                ray.kill(actor.handle)
            actor.handle = None

    def note_strays(self) -> None:
        """Each actor does so for its own workers."""

    def send(self, commands: Mapping[int, Command]) -> None:
        if self._awaited:
            raise WorkerError("The workers are still in a command that was interrupted. Make a new sampler.")
        with self._lock:
            if self._closed:
                raise Stopped
            orders = self._orders(commands) if commands else {}
            arguments = next((command[2] for command in commands.values()), ())
            weights = next((part.open for part in arguments if isinstance(part, Snapshot)), None)
            self._replies, self._failures, self._awaited = {}, {}, set(commands)
            for actor in self._actors:
                actor.leading = None
            for actor, own in orders.items():
                actor.retire, actor.start, actor.false_starts, actor.silence = [], {}, 0, 0.0
                if early := actor.early:
                    if (early.orders.commands, early.weights) != (own.commands, weights):
                        raise WorkerError("An actor is in a stream's rollout that was interrupted. Make a new sampler.")
                    own, actor.call, actor.early = early.orders, early.call, None
                else:
                    self._dispatch(actor, own, weights)
                workers, verb, given = own.commands[0]
                if verb == "collect" and len(workers) == len(actor.workers) and actor.place:
                    actor.leading, self._spare = own, 3 - given[0]  # a stream's storages have the keys 1 and 2
            self._send_ahead()

    @contextlib.contextmanager
    def expecting(self, snapshot: Snapshot | None) -> Iterator[None]:
        """While a stream waits for one rollout, and is sure to ask for the next with this policy. Each actor then goes
        on as soon as its own workers are done, while their rows travel and while other actors finish."""
        try:
            with self._lock:
                self._coming = [snapshot]
                if self._awaited:
                    self._send_ahead()
            yield
        finally:
            self._coming = []

    def _send_ahead(self) -> None:
        for snapshot in self._coming:
            arguments, weights = (self._spare, self._stand_in("training", snapshot)), snapshot and snapshot.open
            for actor in self._actors:
                if (last := actor.leading) and not actor.early:
                    fetch = self._number(self._sets[last.name].transfers[self._spare].storage)
                    commands = [(list(actor.workers), "collect", arguments)]
                    orders = Orders(next(self._count), [], {}, last.name, last.columns, commands, fetch, last.number)
                    actor.early = _Early(orders, weights, self._run(actor, orders, weights))

    def _dispatch(self, actor: _Actor, orders: Orders, weights: Any) -> None:
        if actor.handle is None:
            self._make(actor)
        actor.call, actor.first = self._run(actor, orders, weights), None if actor.place else (orders, weights)

    def _run(self, actor: _Actor, orders: Orders, weights: Any) -> Any:
        ray, reference = self._session.ray, None
        if isinstance(weights, Weights) and actor.weights.get(orders.name) is not weights:
            actor.weights[orders.name], reference = weights, weights.reference(ray)
        return actor.handle.run.remote(orders, reference)

    def _make(self, actor: _Actor) -> None:
        options = {"max_concurrency": 8, "enable_task_events": False, **self._placement.options(actor.number)}
        actor.handle = self._class.options(**options).remote(self._settings, actor.bundle["CPU"])
        actor.place, actor.weights, actor.ping = "", {}, actor.handle.locate.remote()

    def _orders(self, commands: Mapping[int, Command]) -> dict[_Actor, Orders]:
        shares: dict[_Actor, dict[int, tuple[Any, ...]]] = {}
        known: dict[int, Any] = {}  # so that what many commands have in common is pickled once
        for worker, command in commands.items():
            share = shares.setdefault(self._actor_of[worker], {})
            if id(command) not in share:
                share[id(command)] = ([], command[1], self._portable(*command, known))
            share[id(command)][0].append(worker)
            if command[1] == "open":
                (lane,) = command[2][0]
                self._sets[command[0]].columns[worker] = lane.columns
        name, verb, arguments = next(iter(commands.values()))
        envs = self._sets.pop(name, _Set()) if verb == "close" else self._sets[name]
        self._fetched = envs.transfers[arguments[0] if verb == "collect" else ORIGIN] if verb in _FILLING else None
        self._unhalted = envs.signals
        fetch = None if self._fetched is None else self._number(self._fetched.storage)
        orders = {}
        for actor, share in shares.items():
            columns = {worker: envs.columns[worker] for worker in actor.workers if worker in envs.columns}
            orders[actor] = Orders(
                next(self._count), actor.retire, actor.start, name, columns, [*share.values()], fetch
            )
        return orders

    def _portable(self, name: str, verb: str, arguments: tuple[Any, ...], known: dict[int, Any]) -> tuple[Any, ...]:
        if verb == "several":
            return tuple((part, self._portable(name, part, own, known)) for part, own in arguments)
        if verb == "attach" and arguments[0] not in self._sets[name].transfers:
            self._sets[name].transfers[arguments[0]] = Transfer(arguments[1])
        for argument in arguments:
            if id(argument) not in known:
                known[id(argument)] = self._stand_in(name, argument)
        return tuple(known[id(argument)] for argument in arguments)

    def _stand_in(self, name: str, argument: Any) -> Any:
        if isinstance(argument, Snapshot):
            return SnapshotLike(argument.token)
        if isinstance(argument, Storage):
            return StorageLike(self._number(argument), _pickled(argument.schema, "The schema"), argument.T, argument.B)
        if isinstance(argument, Signals):
            if self._sets[name].signals is not argument:
                self._sets[name] = _Set(argument)
            return SignalsLike(self._number(argument))
        return argument if argument is None or type(argument) in (bool, int) else _pickled(argument, "An argument")

    def _number(self, shared: Storage | Signals) -> int:
        return self._numbers.setdefault(shared, next(self._count))

    def _receive(self, timeout: float) -> None:
        if self._closed:
            raise Stopped
        ray, busy = self._session.ray, [actor for actor in self._actors if actor.call is not None]
        if self._unhalted is not None and self._unhalted.stop[0, 0]:
            for actor in busy:
                actor.handle.halt.remote(self._number(self._unhalted))
            self._unhalted = None
        calls = {call: actor for actor in busy for call in (actor.ping, actor.call) if call is not None}
        began = time.monotonic()
        ready = ray.wait(list(calls), timeout=timeout)[0] if calls else []
        with self._lock:
            if self._closed:
                raise Stopped
            self._check_silence(busy, min(time.monotonic() - began, 2 * timeout))  # the caller may have been suspended
            for call in ready:
                if calls[call].handle is not None:
                    self._take(calls[call], call)
            if not ready and not all(actor.place for actor in busy):
                self._check_room()

    def _take(self, actor: _Actor, call: Any) -> None:
        ray = self._session.ray
        try:
            answer = ray.get(call)
        except ray.exceptions.RayError as error:
            # Until Ray has found a node dead, it sends the replacements there too. That is no new failure.
            if not actor.place and isinstance(error, ray.exceptions.RayActorError) and actor.false_starts < _RETRIES:
                ray.kill(actor.handle)
                actor.handle, actor.false_starts = None, actor.false_starts + 1
                self._dispatch(actor, *actor.first)
                return
            cause = getattr(error, "cause", None)
            self._lose(actor, f"was lost. Ray says: {error}", cause if isinstance(cause, RLBuffersError) else None)
            return
        actor.silence = 0.0
        if isinstance(answer, str):
            actor.place, actor.ping = answer, None
            return
        actor.place = answer.place
        self._note(actor, answer)
        actor.call = None if self._awaited.isdisjoint(actor.workers) else actor.handle.report.remote()

    def _note(self, actor: _Actor, report: Report) -> None:
        for part in report.parts:
            assert self._fetched is not None
            self._fetched.unpack(part)
        self._replies |= report.replies
        if report.failures:  # so it has declined what was sent ahead, and any weights that came with that
            actor.leading, actor.early, actor.weights = None, None, {}
        for worker, failure in report.failures.items():
            failure.error.add_note(f"Worker {worker} belongs to {_named(actor)}.")
            self._failures[worker] = failure
        self.dead |= {worker: report.failures[worker].error for worker in report.dead}  # type: ignore[misc]
        self._awaited -= report.replies.keys() | report.failures.keys()

    def _check_silence(self, busy: Sequence[_Actor], seconds: float) -> None:
        """An actor times its workers, so a timeout is left to catch only an actor that is itself stopped or cut off."""
        if self._timeout is None:
            return
        for actor in busy:
            actor.silence += seconds if actor.place else 0
            if actor.ping is None and actor.silence > _QUIET:
                actor.ping, actor.silence = actor.handle.locate.remote(), 0.0
            elif actor.silence > max(self._timeout, _ANSWERING):
                self._lose(
                    actor, f"timed out: it was silent for {actor.silence:.1f} s, and timeout is {self._timeout:g} s."
                )

    def _lose(self, actor: _Actor, cause: str, error: RLBuffersError | None = None) -> None:
        """Every worker of the actor is dead from now on. Whatever it may yet send is never read."""
        self._session.ray.kill(actor.handle)
        actor.handle, actor.call, actor.ping, actor.retire, actor.start = None, None, None, [], {}
        actor.leading = actor.early = None
        self._loss = f"{_named(actor).capitalize()} {cause}"
        for worker in actor.workers:
            self.dead[worker] = WorkerError(
                f"Worker {worker} (envs {self.columns.get(worker)}): {_named(actor)} {cause}"
            )
            if worker in self._awaited:
                self._failures[worker] = Failure(copy.copy(error or self.dead[worker]), (-1, worker))
                self._awaited.discard(worker)

    def _check_room(self) -> None:
        try:
            self._placement.check()
        except ClusterError as error:
            raise ClusterError(f"A lost actor cannot be replaced. {error}\n\n{self._loss}".rstrip()) from None

    def close(self) -> None:
        self._closed = True
        with self._lock:
            try:
                with contextlib.suppress(ClusterError):
                    self._end(self._actors)
            finally:
                self._placement.close()
                self._actors, self._actor_of, self._sets = [], [], defaultdict(_Set)
                self._fetched = self._unhalted = self._pulses = None


def _named(actor: _Actor) -> str:
    return f"actor {actor.number} ({actor.place or 'not yet started'})"


def _pickled(value: Any, subject: str, fix: str = "") -> Pickled:
    try:
        return Pickled(dumps(value))
    except Exception as error:
        raise ConfigError(
            f"{subject} must be sent to the workers, but cannot be pickled: {error} {fix}".rstrip()
        ) from error
