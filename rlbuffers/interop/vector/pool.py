"""`StepPool`: the caller's side of a vector environment, under both `VectorEnv` and `VecEnv`."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rlbuffers.core.checks import real_number
from rlbuffers.core.errors import RLBuffersError
from rlbuffers.envs.factories import CallersRegistry
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import EnvFunction
from rlbuffers.interop.vector.errors import AlreadyStepping, Closed, NotStepping, ResetNeeded, StepTimeout
from rlbuffers.interop.vector.infos import InfoBlock
from rlbuffers.interop.vector.observations import Batch, ObservationBatch, Unshared
from rlbuffers.interop.vector.options import VectorPlan
from rlbuffers.interop.vector.pickling import pickle_argument, unpickle
from rlbuffers.interop.vector.recorder import StepBuffers, StepReply
from rlbuffers.interop.vector.worker import EnvDescription, StepWorker
from rlbuffers.sampling.spec import split
from rlbuffers.workers.balance import Balancer
from rlbuffers.workers.messages import Call
from rlbuffers.workers.pool import ProcessPool, Startup

CLOSING_SECONDS = 30.0  # for idle environments to close: one may have a video to write
_AT_ONCE = 200e-6  # seconds after starting a step within which a caller that waits has had no work of its own

# A worker that is sent the very same call again repeats it, so that nothing is pickled.
_STEP = Call(StepWorker.step, plain=True)


class StepResults(NamedTuple):
    """A step or a reset of some environments. The arrays are copies, but for the observations with `copy=False`."""

    observations: Batch
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[InfoBlock]
    final_infos: list[InfoBlock]
    final_observations: dict[int, Any]  # by column, in same-step mode
    columns: np.ndarray | None  # None stands for all


class _Pending(NamedTuple):
    """A reset or a call that has been started, and whose results have not been received."""

    name: str  # "reset" or "call", as in Gymnasium's errors
    workers: Sequence[int]
    columns: Sequence[int]  # in the order in which they were asked for


class StepPool:
    """Worker `w` steps the environments `groups[w]`. `autoreset` is the name of Gymnasium's mode.

    The constructor makes the environments, and `attach` lays out the memory once their `descriptions` are known.
    A failure or an interruption while the environments are at work closes the pool.
    """

    def __init__(self, plan: VectorPlan, autoreset: str) -> None:
        self.count, self._autoreset = len(plan.factories), autoreset
        self.groups = split(range(self.count), len(plan.workers.cpus))
        self.all_workers = range(len(self.groups))
        self.crops: Counter[str] = Counter()
        self.closed_by = ""
        self._stepping: list[int] = []  # the workers whose steps have not been received, the oldest first
        self._early_replies: dict[int, StepReply | None] = {}  # of steps that had to make way for a call
        self._pending: _Pending | None = None
        self._was_reset, self._owner = False, os.getpid()

        self._pool = pool = ProcessPool(plan.workers, plan.timeout, at_every_step=True)
        self._balance, self._step_started = Balancer(lambda: pool.pids, pool.size), 0.0
        # This runs when the StepPool is dropped, and at exit before multiprocessing waits for its children.
        self._end_workers = Finalize(self, pool.close, exitpriority=10)
        seeds, registry = Seeds(int(np.random.default_rng().integers(2**63))), CallersRegistry()
        with self.closing_on_failure():
            for worker, group in enumerate(self.groups):
                make_worker = partial(
                    StepWorker, worker, plan.factories[group.start : group.stop], group, autoreset, registry
                )
                pool.columns[worker] = list(group)
                pool.start(worker, Startup(make_worker, seeds.process(worker)))
            by_worker = self._ask_all(Call(StepWorker.describe))
            self.descriptions: list[EnvDescription] = [each for own in by_worker for each in own]
            pool.note_descendants()

    def reward_shape(self) -> tuple[int, ...]:
        """Of the first environment's rewards."""
        self._pool.send({0: Call(StepWorker.reward_shape)})
        return tuple(self._pool.gather([0], patient=False)[0])

    def attach(self, observations: ObservationBatch, copy: bool, reward_shape: tuple[int, ...] = ()) -> None:
        action_space = self.descriptions[0].action_space
        self._buffers = StepBuffers.create(
            observations, action_space, self.count, self._autoreset == "SAME_STEP", reward_shape
        )
        self.set_copy(copy)
        self._ask_all(Call(StepWorker.attach, (self._buffers,)))

    def set_copy(self, copy: bool) -> None:
        """Whether results have observations of their own, or views of the shared memory."""
        self._check_open()
        self._read_observations = self._buffers.observations.reader(copy)

    def _ask_all(self, call: Call) -> list[Any]:
        self._pool.send(dict.fromkeys(self.all_workers, call))
        return self._pool.gather(self.all_workers, patient=False)

    # Steps.

    def start_step(self, actions: np.ndarray | list[Any], workers: Sequence[int]) -> None:
        """Start a step of some workers' environments, given an action for each in ascending order."""
        self._check_can_step(workers)
        shared, calls = self._buffers.actions, None
        # Environments get actions in the dtype that they came in, as from Gymnasium.
        if shared is None or not _has_rows_like(actions, shared):
            calls = self._steps_with(actions, workers)
        elif len(workers) == len(self.groups):
            shared[...] = actions
        else:
            shared[self._columns_of(workers)], calls = actions, dict.fromkeys(workers, _STEP)
        try:
            self._stepping += workers
            if calls is None:
                self._pool.send_to_all(_STEP)
            else:
                self._pool.send(calls)
            self._step_started = time.monotonic()
        except BaseException as error:
            self._fail(error)

    def _steps_with(self, actions: np.ndarray | list[Any], workers: Sequence[int]) -> dict[int, Call]:
        """Calls that carry the actions themselves."""
        calls, stop = {}, 0
        for worker in workers:
            start, stop = stop, stop + len(self.groups[worker])
            calls[worker] = Call(StepWorker.step, (pickle_argument(actions[start:stop], "The actions"),), plain=True)
        return calls

    def _check_can_step(self, workers: Sequence[int]) -> None:
        self._check_nothing_pending()
        if not self._was_reset:
            raise ResetNeeded("Call reset before the first step.")
        if self._stepping and (busy := [worker for worker in workers if worker in self._stepping]):
            columns = self._columns_of(busy).tolist()
            raise AlreadyStepping(f"Envs {columns} are still stepping. Receive their results first.", "step")
        if self._autoreset == "DISABLED":
            rows = self._columns_of(workers)
            if len(ended := rows[(self._buffers.terminated | self._buffers.truncated)[rows]]):
                raise ResetNeeded(
                    f"The episodes of envs {ended.tolist()} have ended, and autoreset is disabled. "
                    "Call reset(options={'reset_mask': terminated | truncated}) first."
                )

    def finish_step(self, groups: int, timeout: float | None = None) -> StepResults:
        """The results of the first `groups` workers to be ready. After a `StepTimeout` they are still pending."""
        self._check_open()
        stepping, early, pool = self._stepping, self._early_replies, self._pool
        if len(stepping) < groups:
            counts = f"{len(stepping)} of {len(self.groups)} groups are stepping"
            raise NotStepping(f"The results of {groups} were asked for, but {counts}. Send actions first.", "step")
        deadline = _deadline(timeout)
        try:
            if groups == len(self.groups) and time.monotonic() < self._step_started + _AT_ONCE:
                self._balance()
            if (workers := pool.wait_for(stepping, groups, deadline)) is not None:
                workers.sort()
                replies = []
                for worker in workers:
                    stepping.remove(worker)
                    replies.append(early.pop(worker) if worker in early else pool.result(worker))
                return self._results(workers, replies)
        except BaseException as error:
            self._fail(error)
        raise self._timed_out("stepping", timeout)

    def _results(self, workers: Sequence[int], replies: Sequence[StepReply | None]) -> StepResults:
        buffers: Any = self._buffers
        infos: list[InfoBlock] = []
        final_infos: list[InfoBlock] = []
        finals: dict[int, Any] = {}
        unshared: Unshared = []
        for own_infos, own_final_infos, own_finals, own_unshared, crops in filter(None, replies):
            infos += own_infos
            final_infos += own_final_infos
            for column, pickled in own_finals:
                finals[column] = unpickle(pickled) if pickled else buffers.final_observations[column, ...].copy()
            if own_unshared:
                parts = unpickle(own_unshared)
                unshared = [a + b for a, b in zip(unshared, parts, strict=True)] if unshared else parts
            if crops:
                self.crops.update(crops)
        if len(workers) == len(self.groups):
            columns, arrays = None, (buffers.rewards.copy(), buffers.terminated.copy(), buffers.truncated.copy())
        else:
            columns = self._columns_of(workers)
            arrays = buffers.rewards[columns], buffers.terminated[columns], buffers.truncated[columns]
        return StepResults(self._read_observations(unshared, columns), *arrays, infos, final_infos, finals, columns)

    # Resets and calls.

    def start_reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> None:
        """Start `reset(**arguments[column])` of some environments, or of all, which drops any pending steps."""
        self._check_nothing_pending()
        of_all = len(arguments) == self.count
        if not of_all and not self._was_reset:
            raise ResetNeeded("The first reset must be of every environment. Leave reset_mask out of it.")
        if not of_all and self._stepping:
            raise AlreadyStepping("Some environments are stepping. Receive their results, or reset all.", "step")
        calls = {}
        for worker, group in enumerate(self.groups):
            own = {b: pickle_argument(arguments[b], "The options") for b in group if b in arguments}
            seed = arguments[group.start]["seed"] if of_all else None
            calls[worker] = Call(StepWorker.reset, (own, seed), plain=True)
        self._start("reset", calls, list(arguments))
        self._stepping, self._early_replies = [], {}

    def finish_reset(self, timeout: float | None = None) -> StepResults:
        _, replies = self._finish("reset", timeout)
        with self.closing_on_failure():
            if not self._was_reset:
                self._pool.note_descendants()
            self._was_reset = True
            return self._results(self.all_workers, replies)

    def each(self, function: EnvFunction, columns: Sequence[int]) -> list[Any]:
        """`function(env, column)` for some environments, in their workers. An exception leaves the pool usable."""
        self.start_each(function, columns)
        return self.finish_each()

    def start_each(self, function: EnvFunction, columns: Sequence[int]) -> None:
        self._check_nothing_pending()
        pickled, calls = pickle_argument(function, "An argument"), {}
        for worker, group in enumerate(self.groups):
            if own := [column for column in columns if column in group]:
                calls[worker] = Call(StepWorker.each, (pickled, own), plain=True)
        self._start("call", calls, columns)

    def finish_each(self, timeout: float | None = None) -> list[Any]:
        pending, outcomes = self._finish("call", timeout)
        results: dict[int, Iterator[Any]] = {}  # by column, the results of its worker
        for worker, outcome in zip(pending.workers, outcomes, strict=True):
            results |= dict.fromkeys(self.groups[worker], iter(outcome.unwrap()))
        return [unpickle(next(results[column])) for column in pending.columns]

    def _start(self, name: str, calls: Mapping[int, Call], columns: Sequence[int]) -> None:
        """A worker that is in a step finishes that first, and its reply is kept."""
        with self.closing_on_failure():
            if busy := [worker for worker in calls if worker in self._stepping and worker not in self._early_replies]:
                self._pool.wait_for(busy, len(busy), math.inf)
                self._early_replies.update({worker: self._pool.result(worker) for worker in busy})
            self._pool.send(calls)
            self._pending = _Pending(name, list(calls), columns)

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
        raise self._timed_out(f"in the {name}", timeout)

    def _replies(self, workers: Sequence[int], deadline: float) -> list[Any] | None:
        """Each worker's reply, or None if any is late."""
        if self._pool.wait_for(workers, len(workers), deadline) is None:
            return None
        return [self._pool.result(worker) for worker in workers]

    def _timed_out(self, activity: str, timeout: float | None) -> StepTimeout:
        late = self._columns_of(sorted(self._pool.awaited)).tolist()
        return StepTimeout(f"Envs {late} were still {activity} after {timeout:g} s. Wait again, or close.")

    def _columns_of(self, workers: Sequence[int]) -> np.ndarray:
        return np.array([column for worker in workers for column in self.groups[worker]])

    # Misuse, failures and closing.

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

    @contextlib.contextmanager
    def closing_on_failure(self) -> Iterator[None]:
        """A step calls `_fail` itself, since this costs a microsecond."""
        try:
            yield
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, Exception):
            self._check_open()  # a signal handler or another thread may have closed the pool
        self.closed_by = self.closed_by or f"an earlier {type(error).__name__}"
        self._release()
        raise error

    def close(self, timeout: float | None = CLOSING_SECONDS) -> None:
        """End the workers. A pending reset or call, and then the idle environments' `close`, get that long in all."""
        if self.closed_by:
            return
        deadline, self.closed_by, outcomes = _deadline(timeout), "close()", None
        try:
            if self._end_workers.still_active() and self._owner == os.getpid():  # a forked child has only a copy
                with contextlib.suppress(RLBuffersError):  # a worker that has failed has nothing more to close
                    if self._pending is not None:
                        self._replies(self._pending.workers, deadline)
                    self._pool.receive(0)
                    idle = [worker for worker in self.all_workers if worker not in self._pool.awaited]
                    self._pool.send(dict.fromkeys(idle, Call(StepWorker.close_envs, plain=True)))
                    outcomes = self._replies(idle, deadline)
        finally:
            self._release()
        for outcome in outcomes or ():
            outcome.unwrap()

    def _release(self) -> None:
        """End the workers, and let go of the shared memory."""
        try:
            self._end_workers()
        finally:
            for name in ("_buffers", "_read_observations"):
                vars(self).pop(name, None)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a vector environment owns worker processes, and cannot be pickled")


def _has_rows_like(actions: np.ndarray | list[Any], array: np.ndarray) -> bool:
    return type(actions) is np.ndarray and actions.dtype == array.dtype and actions.shape[1:] == array.shape[1:]


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + real_number("timeout", timeout)
