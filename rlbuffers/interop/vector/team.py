"""A vector environment's workers, as the caller sees them. The Gymnasium and Stable-Baselines3 bridges share this."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, TypedDict

import numpy as np
from gymnasium import spaces

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate
from rlbuffers.core.checks import real_number, whole_number
from rlbuffers.core.errors import ConfigError, RLBuffersError, WorkerError
from rlbuffers.core.machine import usable_cores
from rlbuffers.core.text import describe
from rlbuffers.interop.vector.errors import AlreadyStepping, Closed, NotStepping, ResetNeeded, StepTimeout
from rlbuffers.interop.vector.host import Description, VectorHost
from rlbuffers.interop.vector.infos import Block
from rlbuffers.interop.vector.mail import READ_MAIL, STEP, Switchboard, freeze_order, thaw
from rlbuffers.interop.vector.observations import Observations
from rlbuffers.interop.vector.stepper import Desk, Report
from rlbuffers.sampling import limits
from rlbuffers.sampling.envs.factories import export_registry, factories_for
from rlbuffers.sampling.samplers import served_cpus
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.spec import BatchSpec, split
from rlbuffers.sampling.workers.pool import Crew, WorkerPool
from rlbuffers.schema import Array

_HOST = "vector"
_SPIN, _GIVE_WAY = 100e-6, 2e-3  # seconds of spinning where a core is spare, then of yielding, before a waiter sleeps
_LOOK_AROUND = 0.05  # seconds between the caller's checks that its workers are well
_AT_ONCE = 200e-6  # seconds after sending within which a caller that waits has had no work of its own
CLOSING = 30.0  # seconds for idle environments to close: one may have a video to write


class TeamOptions(TypedDict, total=False):
    """The keyword arguments that both bridges take; `VectorEnv` describes them."""

    num_envs: int | None
    workers: int | None
    pin: bool | Sequence[int]
    timeout: float | None


def check_options(kind: type, options: Mapping[str, Any]) -> None:
    """Refuse keywords that neither the bridge `kind` nor its team takes."""
    if unknown := " or ".join(repr(name) for name in options if name not in TeamOptions.__annotations__):
        known = [*list(inspect.signature(kind).parameters)[:-1], *TeamOptions.__annotations__]
        raise ConfigError(f"{kind.__name__} has no argument {unknown}. It takes {', '.join(known)}.")


class Results(NamedTuple):
    """Of some environments. The arrays are the caller's own, but for the observations with `copy=False`."""

    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[Block]
    final_infos: list[Block]
    finals: list[tuple[int, Any]]  # each ended episode's environment and last observation, in same-step mode
    rows: np.ndarray | None  # which environments, unless all


class _Pending(NamedTuple):
    """A reset or a call that has been started, and whose replies have not been received."""

    name: str  # "reset" or "call", as in Gymnasium's errors
    workers: Sequence[int]
    columns: Sequence[int]  # the environments, in the order in which they were asked for


class Team:
    """Each worker steps one group of consecutive environments. It stays in one command of the pool for its whole life,
    and takes orders through shared memory; the pool is left to tell of failures.

    A failure or an interruption while the environments are at work closes the team.
    """

    def __init__(
        self,
        env_fns: Any,
        *,
        num_envs: int | None = None,
        workers: int | None = None,
        start_method: str | None = None,
        pin: bool | Sequence[int] = False,
        timeout: float | None = None,
        max_concurrency: int | None = None,
    ) -> None:
        self.factories = factories = _factories(env_fns, num_envs)
        self.count, cores = len(factories), usable_cores()
        spec = BatchSpec(1, self.count)
        cpus = served_cpus(workers, spec, pin)
        # A worker steps one environment at a time, so the number of workers is the concurrency.
        if max_concurrency is not None and len(cpus) > (most := whole_number("max_concurrency", max_concurrency)):
            if workers is not None:
                raise ConfigError(
                    f"max_concurrency is {most}, but {len(cpus)} workers step that many environments at once. "
                    "Lower workers, or leave one of the two out."
                )
            cpus = cpus[:most]
        limits.check_start(spec, {}, len(cpus))
        if timeout is not None and not real_number("timeout", timeout):
            raise ConfigError("timeout must be a number of seconds above 0, or None, got 0.")
        self.groups = split(range(self.count), len(cpus))
        self.everyone = range(len(cpus))
        self.crops: Counter[str] = Counter()
        self.closed_by = ""
        self._patience = (_SPIN if cores > len(cpus) else 0.0, _GIVE_WAY)
        self._stepping: dict[int, None] = {}  # the workers whose results are owed, the longest owed first
        self._held: dict[int, Report | None] = {}  # results that were taken in to make way for another order
        self._pending: _Pending | None = None
        self._was_reset, self._checked, self._owner = False, time.monotonic(), os.getpid()

        crew, seeds = Crew(cpus, start_method or "spawn"), Seeds(int(np.random.default_rng().integers(2**63)))
        self._pool = pool = WorkerPool(factories, None, seeds, crew, None if timeout is None else float(timeout))
        self._balance, self._sent = pool.balancer(), 0.0
        self._parts = contextlib.ExitStack()
        self._parts.callback(pool.close)
        # This runs when the team is dropped, and at exit before multiprocessing waits for its children.
        self._shut_down = Finalize(self, self._parts.close, exitpriority=10)
        with self.closing_on_failure():
            pool.columns = {w: list(group) for w, group in enumerate(self.groups)}
            registry = export_registry()
            hosts = [("install", (partial(VectorHost, w, group), registry)) for w, group in enumerate(self.groups)]
            pool.send({w: (_HOST, "several", (host, ("make", ()))) for w, host in enumerate(hosts)})
            self.descriptions: list[Description] = [each for _, own in pool.gather(patient=False) for each in own]
            pool.note_strays()

    def begin(self, observations: Observations, autoreset: str, copy: bool) -> None:
        """Lay the shared memory out, and set the workers waiting for orders."""
        space, board = self.descriptions[0].action_space, Switchboard(len(self.groups))
        arrayed = isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
        action = Array(space.shape, space.dtype) if arrayed else None
        flag, final = Array((), "bool"), observations.array if autoreset == "SAME_STEP" else None
        arrays = allocate((action, Array((), "float64"), flag, flag, final), self.count, shared=True)
        self._desk = Desk(board, self._patience, observations, *arrays, autoreset)  # type: ignore[call-arg]
        self._go, self._done = np.split(board.go, len(self.groups)), np.split(board.done, len(self.groups))
        self.set_copy(copy)
        self._parts.callback(board.halt)
        self._pool.send(dict.fromkeys(self.everyone, (_HOST, "serve", (self._desk,))))
        self._await(board.done)

    def set_copy(self, copy: bool) -> None:
        """Whether results have observations of their own, or views of the shared memory."""
        self._check_open()
        self._read = self._desk.observations.reader(copy)

    @contextlib.contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abandon(error)
            raise

    def _abandon(self, error: BaseException | None) -> None:
        self.closed_by = self.closed_by or f"an earlier {type(error).__name__}"
        try:
            self._shut_down()
        finally:
            for name in ("_desk", "_go", "_done", "_read"):  # whatever holds shared memory
                vars(self).pop(name, None)

    def _check_open(self) -> None:
        if self.closed_by:
            raise Closed(f"This vector environment was closed by {self.closed_by}. Make a new one.")

    def _check_nothing_pending(self) -> None:
        self._check_open()
        if self._pending is not None:
            name = self._pending.name
            raise AlreadyStepping(f"A {name} is still pending. Call {name}_wait first.", name)

    def check_idle(self) -> None:
        """Refuse to go on while any step, reset or call is pending."""
        self._check_nothing_pending()
        if self._stepping:
            raise AlreadyStepping("A step is still pending. Call step_wait or recv first.", "step")

    def reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> Results:
        self.start_reset(arguments)
        return self.finish_reset()

    def start_reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> None:
        """Start `reset(**arguments[b])` of some environments, or of all, which drops any results that are owed."""
        self._check_nothing_pending()
        whole = len(arguments) == self.count
        if not whole and not self._was_reset:
            raise ResetNeeded("The first reset must be of every environment. Leave reset_mask out of it.")
        if not whole and self._stepping:
            raise AlreadyStepping("Some environments are stepping. Receive their results, or reset all.", "step")
        frozen = {b: _frozen(own, "The options") for b, own in arguments.items()}
        orders = {
            w: ("reset", {b: frozen[b] for b in group if b in frozen}, arguments[group[0]]["seed"] if whole else None)
            for w, group in enumerate(self.groups)
        }
        with self.closing_on_failure():
            self._post(orders)
            self._stepping, self._held = {}, {}
            self._pending = _Pending("reset", self.everyone, list(arguments))

    def finish_reset(self, timeout: float | None = None) -> Results:
        _, reports = self._finish("reset", timeout)
        with self.closing_on_failure():
            results = self._results(self.everyone, reports)
            if not self._was_reset:
                self._pool.note_strays()
            self._was_reset = True
            return results

    def send(self, actions: np.ndarray | list[Any], workers: Sequence[int]) -> None:
        """Start a step of some workers' environments, given an action for each in ascending order."""
        self._check_sendable(workers)
        shared, board, whole = self._desk.actions, self._desk.board, len(workers) == len(self.groups)
        # Environments get actions in the dtype that they came in, as from Gymnasium, so only that one goes directly.
        direct = type(actions) is np.ndarray and shared is not None and actions.dtype == shared.dtype
        if direct and actions.shape[1:] == shared.shape[1:]:  # type: ignore[union-attr]
            signal = STEP
            shared[... if whole else self._rows(workers)] = actions  # type: ignore[index]
        else:
            signal, start = READ_MAIL, 0
            for w in workers:
                own = actions[start : (start := start + len(self.groups[w]))]
                board.orders[w].put(("step", _frozen(own, "The actions")))
        try:
            self._stepping.update(dict.fromkeys(workers))
            for done, go in [(board.done, board.go)] if whole else [(self._done[w], self._go[w]) for w in workers]:
                native.post(done, 0)
                native.post(go, signal)
            self._sent = time.monotonic()
        except BaseException as error:
            self._abandon(error)
            raise

    def _check_sendable(self, workers: Sequence[int]) -> None:
        self._check_nothing_pending()
        if not self._was_reset:
            raise ResetNeeded("Call reset before the first step.")
        if self._stepping and (busy := [b for w in workers if w in self._stepping for b in self.groups[w]]):
            raise AlreadyStepping(f"Envs {busy} are still stepping. Receive their results first.", "step")
        if self._desk.autoreset == "DISABLED":
            rows = self._rows(workers)
            if len(ended := rows[(self._desk.terminated | self._desk.truncated)[rows]]):
                raise ResetNeeded(
                    f"The episodes of envs {ended.tolist()} have ended, and autoreset is disabled. "
                    "Call reset(options={'reset_mask': terminated | truncated}) first."
                )

    def receive(self, groups: int, timeout: float | None = None) -> Results:
        """The results of the first `groups` workers to be ready."""
        self._check_open()
        if len(self._stepping) < groups:
            counts = f"{len(self._stepping)} of {len(self.groups)} groups are stepping"
            raise NotStepping(f"The results of {groups} were asked for, but {counts}. Send actions first.", "step")
        deadline = _deadline(timeout)
        try:
            workers: Sequence[int] | None = self.everyone
            if groups == len(self.groups) and time.monotonic() < self._sent + _AT_ONCE:
                self._balance()
            if groups < len(self.groups):
                workers = self._await_any(groups, deadline)
            elif not self._await(self._desk.board.done, deadline):
                workers = None
            if workers is not None:
                held, replies = self._held, self._desk.board.replies
                reports = [held.pop(w) if w in held else self._take(replies[w]) for w in workers]
                for w in workers:
                    del self._stepping[w]
                return self._results(workers, reports)
        except BaseException as error:
            self._abandon(error)
            raise
        late = sorted(b for w in self._stepping if not self._done[w][0, 0] for b in self.groups[w])
        raise StepTimeout(f"Envs {late} were still stepping after {timeout:g} s. Wait again, or close.")

    def each(self, function: Callable[[Any, int], Any], columns: Sequence[int]) -> list[Any]:
        """`function(env, column)` for some environments, where they live. Its exceptions do no harm."""
        self.start_each(function, columns)
        return self.finish_each()

    def start_each(self, function: Callable[[Any, int], Any], columns: Sequence[int]) -> None:
        self._check_nothing_pending()
        frozen = _frozen(function, "An argument")
        shares = {w: own for w, group in enumerate(self.groups) if (own := [b for b in columns if b in group])}
        with self.closing_on_failure():
            self._post({w: ("each", frozen, own) for w, own in shares.items()})
            self._pending = _Pending("call", list(shares), columns)

    def finish_each(self, timeout: float | None = None) -> list[Any]:
        pending, replies = self._finish("call", timeout)
        results = {w: iter(_outcome(reply)) for w, reply in zip(pending.workers, replies, strict=True)}
        owners = {b: w for w in pending.workers for b in self.groups[w]}
        return [thaw(next(results[owners[b]])) for b in pending.columns]

    def _finish(self, name: str, timeout: float | None) -> tuple[_Pending, list[Any]]:
        """The pending reset or call, and its workers' replies. After a `StepTimeout` it is still pending."""
        self._check_open()
        if (pending := self._pending) is None or pending.name != name:
            raise NotStepping(f"No {name} is pending. Call {name}_async before {name}_wait.", name)
        deadline = _deadline(timeout)
        with self.closing_on_failure():
            if (replies := self._replies(pending.workers, deadline)) is not None:
                self._pending = None
                return pending, replies
        late = [b for w in pending.workers if not self._done[w][0, 0] for b in self.groups[w]]
        raise StepTimeout(f"Envs {late} were still in the {name} after {timeout:g} s. Wait again, or close.")

    def close(self, timeout: float | None = CLOSING) -> None:
        """End the workers. A pending reset or call, and then the idle environments' `close`, get that long in all."""
        if self.closed_by:
            return
        deadline = _deadline(timeout)
        self.closed_by, replies = "close()", []
        try:
            if self._shut_down.still_active() and self._owner == os.getpid():  # a forked child has only a copy
                with contextlib.suppress(RLBuffersError):  # a worker that has failed has nothing more to close
                    if self._pending is not None:
                        self._replies(self._pending.workers, deadline)
                    idle = {w: ("close",) for w in self.everyone if self._done[w][0, 0]}
                    self._post(idle)
                    replies = self._replies(idle, deadline) or []
        finally:
            self._abandon(None)
        for reply in replies:
            _outcome(reply)

    def _post(self, orders: Mapping[int, Any]) -> None:
        """Give some workers an order each. If a worker is in a step, this waits for the step and keeps its result."""
        board = self._desk.board
        for w, order in orders.items():
            if w in self._stepping and w not in self._held:
                self._await(self._done[w])
                self._held[w] = self._take(board.replies[w])
            board.orders[w].put(order)
            native.post(self._done[w], 0)
            native.post(self._go[w], READ_MAIL)

    def _replies(self, workers: Collection[int], deadline: float) -> list[Any] | None:
        """Each worker's reply to its order, or None if any is late."""
        if not all(self._await(self._done[w], deadline) for w in workers):
            return None
        return [self._take(self._desk.board.replies[w]) for w in workers]

    def _take(self, mailbox: Any) -> Any:
        try:
            return mailbox.take()
        except RLBuffersError as error:  # a larger body goes with the worker that made it
            self._pool.drain(1.0)
            self._pool.check()
            raise WorkerError(f"A worker's reply cannot be read: {error}") from error

    def _await(self, flags: np.ndarray, deadline: float = math.inf) -> bool:
        """Whether the flags were raised in time. A worker's failure is raised."""
        spin, give_way = self._patience
        while True:
            left = deadline - time.monotonic()
            if native.wait(flags, 1, spin, give_way, min(left, _LOOK_AROUND)):
                return True
            self._pool.check()
            if left <= _LOOK_AROUND:
                return False
            spin = give_way = 0.0

    def _await_any(self, groups: int, deadline: float) -> list[int] | None:
        bell = self._desk.board.bell
        if (now := time.monotonic()) > self._checked + _LOOK_AROUND:  # the others may never keep the caller waiting
            self._pool.check()
            self._checked = now
        while True:
            native.post(bell, 0)
            ready = [w for w in self._stepping if native.wait(self._done[w], 1, 0.0, 0.0, 0.0)]
            if len(ready) >= groups:
                return sorted(ready[:groups])
            if not self._await(bell, deadline):
                return None

    def _rows(self, workers: Collection[int]) -> np.ndarray:
        return np.array([b for w in workers for b in self.groups[w]])

    def _results(self, workers: Sequence[int], reports: list[Report | None]) -> Results:
        infos: list[Block] = []
        final_infos: list[Block] = []
        finals: list[Any] = []
        mailed: list[list[Any]] = []
        desk: Any = self._desk
        for own_infos, own_final_infos, own_finals, own_mail, crops in filter(None, reports):
            infos += own_infos
            final_infos += own_final_infos
            for b, frozen in own_finals:
                finals.append((b, desk.finals[b, ...].copy() if frozen is None else thaw(frozen)))
            if own_mail is not None:
                own = thaw(own_mail)
                mailed = [a + b for a, b in zip(mailed, own, strict=True)] if mailed else own
            if crops is not None:
                self.crops.update(crops)
        if len(workers) == len(self.groups):
            rows, arrays = None, (desk.rewards.copy(), desk.terminated.copy(), desk.truncated.copy())
        else:
            rows = self._rows(workers)
            arrays = desk.rewards[rows], desk.terminated[rows], desk.truncated[rows]
        return Results(self._read(mailed, rows), *arrays, infos, final_infos, finals, rows)

    def __reduce__(self) -> Any:
        raise TypeError("a vector environment owns worker processes, and cannot be pickled")


def _factories(env_fns: Any, count: int | None) -> list[Any]:
    single = isinstance(env_fns, str) or callable(env_fns)
    if single and count is None:
        raise ConfigError("env_fns is a single id or callable. Give num_envs too, or a list of them.")
    if not single:
        env_fns = list(env_fns) if np.iterable(env_fns) else [env_fns]
        if not env_fns:
            raise ConfigError("env_fns is empty. Give a callable for each environment.")
        if wrong := [entry for entry in env_fns if not (isinstance(entry, str) or callable(entry))]:
            raise ConfigError(f"env_fns must hold Gymnasium ids, or callables that make one, got {describe(wrong[0])}.")
        if count not in (None, len(env_fns)):
            raise ConfigError(f"env_fns has {len(env_fns)} entries, but num_envs is {count}. Leave num_envs out.")
    count = whole_number("num_envs", len(env_fns) if count is None else count)
    limits.check_start(BatchSpec(1, count), {}, 0)
    return factories_for(env_fns, count)


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + real_number("timeout", timeout)


def _frozen(value: Any, subject: str) -> Any:
    try:
        return freeze_order(value)
    except Exception as error:
        raise ConfigError(f"{subject} must be sent to the workers, but cannot be pickled: {error}") from error


def _outcome(reply: tuple[bool, Any]) -> Any:
    succeeded, value = reply
    if not succeeded:
        raise thaw(value)
    return value
