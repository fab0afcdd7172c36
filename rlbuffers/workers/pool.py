"""The pool: the caller sends each of some workers a `Call`, and gathers their replies."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import pickle
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rlbuffers import native
from rlbuffers.buffers.storage import Storage
from rlbuffers.core.errors import ConfigError, SchemaError, WorkerError, warn
from rlbuffers.core.machine import usable_cores
from rlbuffers.workers import process
from rlbuffers.workers.channel import SLEEP_AT_ONCE, ChannelMemory, Patience
from rlbuffers.workers.interrupts import deferring_ctrl_c
from rlbuffers.workers.messages import Call, Failure, Kind, Stopped
from rlbuffers.workers.pickling import StartupPayload
from rlbuffers.workers.process import WorkerProcess
from rlbuffers.workers.watchdog import Watchdog
from rlbuffers.workers.worker import MakeHandler, WorkerOptions

LOOK_AROUND = 0.05  # seconds between checks that the awaited workers live, and whether one has failed
_STRAGGLERS = 0.5  # seconds to wait for an earlier SchemaError from another worker
_CLOSING = 3.0  # seconds for workers to close their environments before they are killed
_HURRIED = 0.3  # seconds for workers to leave their call, when an error is waiting to be raised


class WorkerConfig(NamedTuple):
    """Which workers a pool is for."""

    cpus: Sequence[int | None]  # each worker's core, or None if it is not pinned
    start_method: str
    spins: bool = True  # as for `Patience.given`


class Startup(NamedTuple):
    """What a new worker begins with."""

    make_handler: MakeHandler
    seed: int  # of its process-wide generators
    needs_torch: bool = False  # for later calls; whether `make_handler` does is found out


class Pool:
    """Workers by index, and the state of the calls that they were sent. A subclass reaches the workers.

    There are `size` workers that run at once. As many more, from the index `size` on, may take turns with them.
    """

    is_local = True  # whether the workers can open the caller's shared memory

    def __init__(self, size: int) -> None:
        self.size = size
        self.columns: dict[int, list[int]] = {}  # each worker's environments
        self.dead: dict[int, WorkerError] = {}
        self.awaited: set[int] = set()  # the workers that have not answered their call
        self._replies: dict[int, bytes] = {}
        self._failures: dict[int, Failure] = {}
        self._warnings: dict[str, bool] = {}  # each that a worker has given, and whether the user has it yet
        self._lock = threading.RLock()  # a stream's thread may be replacing a worker while the pool is closed
        self._closed = False

    def start(self, index: int, startup: Startup) -> None:
        """Start a worker, for the first time or in place of one that was retired."""
        raise NotImplementedError

    def retire(self, workers: Collection[int]) -> None:
        """End some workers. After this they write nothing more."""
        raise NotImplementedError

    def send(self, calls: Mapping[int, Call], fills: Storage | None = None) -> None:
        """Give each of some idle workers a call, in which it `fills` its columns of a storage or not."""
        raise NotImplementedError

    def receive(self, timeout: float) -> None:
        """Take in the replies, failures and deaths that have come, waiting that long at most for more."""
        raise NotImplementedError

    def note_descendants(self) -> None:
        """Remember the processes that the environments have started, while their workers live to show them."""

    def close(self) -> None:
        raise NotImplementedError

    def _expect(self, workers: Collection[int]) -> None:
        if self._closed:
            raise Stopped
        if not self.awaited.isdisjoint(workers):  # an old reply would be taken for this call's
            raise WorkerError("The workers are still in a command that was interrupted. Make a new sampler.")
        if not self.awaited:
            self._failures = {}
        self.awaited.update(workers)

    def result(self, worker: int) -> Any:
        """What the worker's call returned. It can be taken once."""
        if self._warnings and not all(self._warnings.values()):
            for message in [message for message, given in self._warnings.items() if not given]:
                self._warnings[message] = True
                warn(message)
        return pickle.loads(data) if (data := self._replies.pop(worker)) else None

    def gather(self, workers: Collection[int], patient: bool = True) -> list[Any]:
        """The result of each of `workers`. A death is raised at once, and unless `patient` so is an exception."""
        while self.awaited and not (self._failures and (not patient or self._has_new_death())):
            self.receive(LOOK_AROUND)
        if self._failures:
            self._raise_failure()
        return [self.result(worker) for worker in workers]

    def outcomes(self, workers: Collection[int], patient: bool = True) -> tuple[dict[int, Any], dict[int, WorkerError]]:
        """The results, and the failures that a new worker might not repeat. Any other is raised as by `gather`."""
        while self.awaited:
            self.receive(LOOK_AROUND)
            if not patient:
                self._curable_failures()
        failures = self._curable_failures()
        return {worker: self.result(worker) for worker in workers if worker not in failures}, failures

    def check(self) -> None:
        """Raise if a worker has failed or died, without waiting."""
        self.receive(0)
        if self._failures:
            self._raise_failure()

    def failed_so_far(self) -> dict[int, WorkerError]:
        """The failures of `outcomes`, without waiting."""
        self.receive(0)
        return self._curable_failures()

    def drain(self, seconds: float) -> None:
        """Take in the replies that are still to come, for that long at most."""
        deadline = time.monotonic() + seconds
        while self.awaited and (left := deadline - time.monotonic()) > 0:
            self.receive(min(left, LOOK_AROUND))

    def dismiss(self, workers: Collection[int]) -> None:
        """End some workers for good, so that nothing that happened to them counts any more."""
        self.retire(workers)
        for worker in workers:
            for record in (self.dead, self._failures, self._replies, self.columns):
                record.pop(worker, None)

    def _has_new_death(self) -> bool:
        return not self.dead.keys().isdisjoint(self._failures)

    def _curable_failures(self) -> dict[int, WorkerError]:
        errors = {index: each.error for index, each in self._failures.items() if isinstance(each.error, WorkerError)}
        if len(errors) < len(self._failures):
            self._raise_failure(but=WorkerError)
        return errors

    def _raise_failure(self, but: Any = ()) -> None:
        # Several workers may meet the same bad value: report the one that a single process would have met first.
        if any(isinstance(failure.error, SchemaError) for failure in self._failures.values()):
            self.drain(_STRAGGLERS)
        failures = [failure for _, failure in sorted(self._failures.items()) if not isinstance(failure.error, but)]
        # A copy, or the failure would hold the traceback, and with it the rollout's memory.
        raise copy.copy(min(failures, key=lambda failure: (failure.step, failure.env)).error)


class ProcessPool(Pool):
    """Worker processes on this machine.

    A caller that meets its workers `at_every_step` waits for them without sleeping at first, as they do for it.
    """

    def __init__(self, config: WorkerConfig, timeout: float | None, at_every_step: bool = False) -> None:
        if config.start_method not in (methods := multiprocessing.get_all_start_methods()):
            raise ConfigError(f"start_method must be one of {methods}, got {config.start_method!r}.")
        super().__init__(len(config.cpus))
        self._config, self._memory = config, ChannelMemory.create(2 * self.size, large=at_every_step)
        self._common_call: Call | None = None  # the last call of every worker, after `send_to_all`
        self._workers: dict[int, WorkerProcess] = {}
        spare_core = usable_cores() > self.size
        self._workers_patience = Patience.given(spare_core, config.spins)
        self._own_patience = self._workers_patience if at_every_step or spare_core else SLEEP_AT_ONCE
        self._patience = self._own_patience  # for the next wait: only the first after a call starts by spinning
        self._checked = time.monotonic()
        self._watchdog = None if timeout is None else Watchdog(timeout, self._busy_workers)

    def _busy_workers(self) -> list[WorkerProcess]:
        workers = filter(None, map(self._workers.get, self.awaited.copy()))
        return [worker for worker in workers if not worker.has_replied()]

    @property
    def pids(self) -> list[int]:
        return [worker.pid for index, worker in list(self._workers.items()) if index < self.size]

    def start(self, index: int, startup: Startup) -> None:
        config, forks = self._config, self._config.start_method == "fork"
        # The other start methods may pickle or wait for long, and Ctrl-C must be able to end that.
        with self._lock, deferring_ctrl_c() if forks else contextlib.nullcontext():
            if self._closed:
                raise Stopped
            cpu, watched = config.cpus[index % self.size], self._watchdog is not None
            options = WorkerOptions(index, startup.seed, cpu, watched, self._workers_patience)
            payload, others = StartupPayload(startup.make_handler, startup.needs_torch), list(self._workers.values())
            try:
                self._workers[index] = WorkerProcess(options, self._memory, payload, config.start_method, others)
            except OSError as error:
                raise WorkerError(
                    f"Worker {index} of {self.size} could not be started: {error}. Use fewer workers, or raise the "
                    "limits on open files (each worker takes four) and on processes."
                ) from error
            self.dead.pop(index, None)

    def retire(self, workers: Collection[int]) -> None:
        with self._lock:
            process.end([self._workers[index] for index in workers if index in self._workers], _HURRIED, _CLOSING)

    def dismiss(self, workers: Collection[int]) -> None:
        super().dismiss(workers)
        for index in workers:
            self.awaited.discard(index)
            if worker := self._workers.pop(index, None):
                native.post(worker.channel.replies.flag, Kind.RESULT)

    def note_descendants(self) -> None:
        process.note_descendants(self._workers.values())

    def send(self, calls: Mapping[int, Call], fills: Storage | None = None) -> None:
        workers, messages = self._workers, {}
        for index, call in calls.items():  # first, so that an argument that cannot be pickled does no harm
            if index in workers and call is not workers[index].last_call:
                messages[index] = call.pickled(workers[index].last_call)
        self._expect(calls)
        self._patience, self._common_call = self._own_patience, None
        for index, call in calls.items():
            workers[index].send(call, messages.get(index))

    def send_to_all(self, call: Call) -> None:
        """`send` to each of the first `size` workers. A repeat raises all their flags at once."""
        if call is not self._common_call or self._failures:
            self.send(dict.fromkeys(range(self.size), call))
            self._common_call = call
            return
        self._expect(range(self.size))
        self._patience = self._own_patience
        native.post(self._memory.reply_flags[: self.size], 0)
        native.post(self._memory.request_flags[: self.size], Kind.REPEAT)

    def receive(self, timeout: float) -> None:
        self._receive(self._memory.reply_flags, timeout)

    def wait_for(self, workers: Sequence[int], count: int, deadline: float) -> list[int] | None:
        """The first `count` of `workers` that have a result, or None at the deadline. A failure is raised.

        Other workers may be in calls of their own meanwhile.
        """
        everyone = count == len(workers) and self.awaited.issubset(workers)
        timeout = 0.0 if not everyone else min(max(deadline - time.monotonic(), 0.0), LOOK_AROUND)
        while True:
            if everyone:
                self._receive(self._memory.reply_flags, timeout)
            else:
                self._receive(self._memory.any_reply, timeout, lower=True)
            if self._failures:
                self._raise_failure()
            if len(ready := [worker for worker in workers if worker not in self.awaited]) >= count:
                return ready[:count]
            if (timeout := min(deadline - time.monotonic(), LOOK_AROUND)) <= 0:
                return None

    def _receive(self, flags: Any, timeout: float, lower: bool = False) -> None:
        """Wait for `flags`, and then look at every awaited worker."""
        if self._closed:
            raise Stopped
        all_replied = native.wait(flags, 1, *self._patience, timeout) and not lower
        if lower:
            native.post(flags, 0)
        if timeout:
            self._patience = self._own_patience if lower else SLEEP_AT_ONCE
        if self._closed:
            raise Stopped
        for index in list(self.awaited):
            worker = self._workers[index]
            if all_replied or worker.has_replied():
                self._take_reply(index, worker)
        if self.awaited and (now := time.monotonic()) > self._checked + LOOK_AROUND / 2:
            self._checked = now
            for index in list(self.awaited):
                if not (worker := self._workers[index]).is_alive() and not worker.has_replied():
                    self._note_death(index)

    def _take_reply(self, index: int, worker: WorkerProcess) -> None:
        mailbox = worker.channel.replies
        try:
            kind, data = mailbox.kind, mailbox.read()
        except (EOFError, OSError):
            return self._note_death(index)
        if worker.verdict:  # it got this out as the watchdog struck
            return self._note_death(index)
        if kind == Kind.RESULT:
            self._replies[index] = data
        elif kind == Kind.RESULT_AND_WARNINGS:
            self._replies[index], messages = pickle.loads(data)
            self._warnings = dict.fromkeys(messages, False) | self._warnings
        else:
            self._failures[index], worker.last_call = pickle.loads(data), None
        return self.awaited.discard(index)

    def _note_death(self, index: int) -> None:
        worker = self._workers[index]
        self.dead[index] = worker.death(self.columns.get(index, []))
        self._failures[index] = Failure(self.dead[index], -1, index)
        self.awaited.discard(index)
        native.post(worker.channel.replies.flag, Kind.FAILURE)

    def close(self) -> None:
        self._closed = True
        with self._lock:
            try:
                process.end(self._workers.values(), _HURRIED if self._failures else _CLOSING, _CLOSING)
            finally:
                if self._watchdog is not None:
                    self._watchdog.close()
                self._workers, self._watchdog, self._replies = {}, None, {}
                self._memory = ChannelMemory(*(array[:0].copy() for array in self._memory))  # lets the memory go
