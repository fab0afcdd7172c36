"""Where the environments live: in the caller, or in worker processes. Both take the same commands."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import pickle
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rlbuffers.buffers.allocate import allocate
from rlbuffers.core.errors import ConfigError, SchemaError, WorkerError
from rlbuffers.sampling.envs.factories import Factory
from rlbuffers.sampling.envs.group import Observe
from rlbuffers.sampling.host import Command
from rlbuffers.sampling.loop import Stopped
from rlbuffers.sampling.pickling import Parcel, dumps
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.station import Station
from rlbuffers.sampling.workers import process
from rlbuffers.sampling.workers.balance import Balancer
from rlbuffers.sampling.workers.interrupts import deferring_ctrl_c
from rlbuffers.sampling.workers.pipes import readable
from rlbuffers.sampling.workers.process import WorkerProcess
from rlbuffers.sampling.workers.pulse import PULSE_WIDTH, Pulse
from rlbuffers.sampling.workers.watchdog import Watchdog
from rlbuffers.sampling.workers.worker import FAILED, Failure, Setup
from rlbuffers.schema import Array

_LIVENESS = 0.1  # seconds between checks that workers live: another process may hold a dead one's pipe open
_STRAGGLERS = 0.5  # seconds to wait for an earlier SchemaError from another worker
_CLOSING = 3.0  # seconds for workers to close their environments before they are killed
_HURRIED = 0.3  # seconds for workers to leave their command, when an error is waiting to be raised


class Crew(NamedTuple):
    """The workers to start."""

    cpus: Sequence[int | None]  # each one's core, or None if it is not pinned
    start_method: str


class LocalPool:
    """The caller itself. A command runs when its result is gathered."""

    size, shared, busy = 1, False, False
    dead: Collection[int] = ()

    def __init__(self, factories: Sequence[Factory], observe: Observe | None) -> None:
        self._station = Station(factories, observe, Pulse(), None)
        self._commands: list[Command] = []

    def send(self, commands: Mapping[int, Command]) -> None:
        self._commands = list(commands.values())

    def gather(self, patient: bool = True) -> list[Any]:
        commands, self._commands = self._commands, []
        return [self._station.execute(*command) for command in commands]

    def note_strays(self) -> None:
        """The processes that these environments start are the caller's own."""

    def close(self) -> None:
        self._station.close()


class WorkerPool:
    """Worker processes, which block on their pipes between commands."""

    shared = True

    def __init__(
        self, factories: Sequence[Factory], observe: Observe | None, seeds: Seeds, crew: Crew, timeout: float | None
    ) -> None:
        if crew.start_method not in (methods := multiprocessing.get_all_start_methods()):
            raise ConfigError(f"start_method must be one of {methods}, got {crew.start_method!r}.")
        self.size, self._crew, self._contents = len(crew.cpus), crew, (factories, observe)
        self.columns: dict[int, list[int]] = {}  # each worker's environments, for messages
        self.dead: dict[int, WorkerError] = {}
        self._workers: dict[int, WorkerProcess] = {}
        self._awaited: set[int] = set()
        self._last: tuple[Command | None, bytes] = None, b""
        self._replies: dict[int, bytes] = {}
        self._failures: dict[int, Failure] = {}
        self._pulses = allocate(Array(PULSE_WIDTH, "int64"), self.size, shared=True)
        self._watched = timeout is not None
        self._watchdog: Watchdog | None = None
        self._lock = threading.RLock()  # a stream's thread may be replacing a worker while the pool is closed
        self._closed = False
        try:
            for index in range(self.size):
                self.start(index, seeds)
            if timeout is not None:
                self._watchdog = Watchdog(timeout, lambda: [self._workers[i] for i in self._awaited.copy()])
        except BaseException:
            self.close()
            raise

    def start(self, index: int, seeds: Seeds) -> None:
        """Start a worker, for the first time or in place of one that was retired."""
        # The other start methods may pickle or wait for long, and Ctrl-C must be able to end that.
        with self._lock, deferring_ctrl_c() if self._crew.start_method == "fork" else contextlib.nullcontext():
            if self._closed:
                raise Stopped
            setup = Setup(index, seeds.process(index), self._crew.cpus[index], self._watched)
            parcel, others = Parcel(self._contents), [*self._workers.values()]
            try:
                self._workers[index] = WorkerProcess(
                    setup, parcel, self._pulses[index], self._crew.start_method, others
                )
            except OSError as error:
                raise WorkerError(
                    f"Worker {index} of {self.size} could not be started: {error}. Use fewer workers, or raise the "
                    "limits on open files (each worker takes four) and on processes."
                ) from error
            self.dead.pop(index, None)

    def retire(self, indices: Collection[int]) -> None:
        """End some workers that have failed. After this they write nothing more."""
        with self._lock:
            process.end([self._workers[index] for index in indices], _HURRIED, _CLOSING)

    def keep(self, count: int) -> None:
        """End all workers but the first `count`, for good."""
        with self._lock:
            self.retire(spare := range(count, self.size))
            for index in spare:
                self._workers.pop(index, None)
            self.size = min(count, self.size)

    def note_strays(self) -> None:
        """Remember the processes that the environments have started, while their workers live to show them."""
        process.note_strays(self._workers.values())

    def balancer(self) -> Balancer:
        """For a caller that waits for these workers at every step."""
        return Balancer(lambda: [each.pid for each in [*self._workers.values()]], self.size)

    @property
    def busy(self) -> bool:
        """Whether a command is unanswered. After an exception, that means that the pool is beyond use."""
        return bool(self._awaited)

    def send(self, commands: Mapping[int, Command]) -> None:
        if self._awaited:  # an old reply would be taken for this command's
            raise WorkerError("The workers are still in a command that was interrupted. Make a new sampler.")
        messages = {}
        for index, command in commands.items():
            if command is not self._last[0]:
                self._last = command, _message(command)
            messages[index] = self._last[1]
        if self._last[0] is not None and self._last[0][1] != "collect":  # another's arguments may be large
            self._last = None, b""
        self._replies, self._failures, self._awaited = {}, {}, set(commands)
        for index, message in messages.items():
            self._workers[index].send(message)

    def gather(self, patient: bool = True) -> list[Any]:
        """Every reply. A death is raised at once, and unless `patient` so is an exception."""
        while self._awaited and not (self._failures and (self.dead or not patient)):
            self._receive(_LIVENESS)
        if self._failures:
            self._raise_failure()
        return [pickle.loads(reply) for _, reply in sorted(self._replies.items())]

    def outcomes(self, patient: bool = True) -> tuple[dict[int, Any], dict[int, WorkerError]]:
        """The replies, and the failures that a new worker might not repeat. Any other is raised as by `gather`."""
        while self._awaited:
            self._receive(_LIVENESS)
            if not patient:
                self._curable_failures()
        failures = self._curable_failures()
        return {index: pickle.loads(reply) for index, reply in self._replies.items()}, failures

    def check(self) -> None:
        """Raise if a worker has failed or died, without waiting."""
        self._receive(0)
        if self._failures:
            self._raise_failure()

    def casualties(self) -> dict[int, WorkerError]:
        """The failures of `outcomes` so far, without waiting."""
        self._receive(0)
        return self._curable_failures()

    def drain(self, seconds: float) -> None:
        """Take in the replies that are still to come, for that long at most."""
        deadline = time.monotonic() + seconds
        while self._awaited and (left := deadline - time.monotonic()) > 0:
            self._receive(min(left, _LIVENESS))

    def _receive(self, timeout: float) -> None:
        if self._closed:
            raise Stopped
        waiting = {self._workers[index].connection: index for index in self._awaited}
        ready = readable(waiting, timeout)
        for connection, index in waiting.items():
            if connection in ready:
                try:
                    reply = connection.recv_bytes()
                except (EOFError, OSError):
                    self._note_death(index)
                    continue
                if self._workers[index].verdict:  # it got this out as the watchdog struck
                    self._note_death(index)
                elif reply[:1] == FAILED:
                    self._failures[index] = pickle.loads(reply[1:])
                else:
                    self._replies[index] = reply
                self._awaited.discard(index)
            elif not ready and not self._workers[index].is_alive() and not connection.poll():
                self._note_death(index)

    def _note_death(self, index: int) -> None:
        self.dead[index] = self._workers[index].death(self.columns.get(index, []))
        self._failures[index] = Failure(self.dead[index], (-1, index))
        self._awaited.discard(index)

    def _curable_failures(self) -> dict[int, WorkerError]:
        errors = {index: error for index, (error, _) in self._failures.items() if isinstance(error, WorkerError)}
        if len(errors) < len(self._failures):
            self._raise_failure(but=WorkerError)
        return errors

    def _raise_failure(self, but: Any = ()) -> None:
        # Several workers may meet the same bad value: report the one that a single process would have met first.
        if any(isinstance(failure.error, SchemaError) for failure in self._failures.values()):
            self.drain(_STRAGGLERS)
        failures = [failure for _, failure in sorted(self._failures.items()) if not isinstance(failure.error, but)]
        # A copy, or the reply would hold the traceback, and with it the rollout's memory.
        raise copy.copy(min(failures, key=lambda failure: failure.order).error)

    def close(self) -> None:
        self._closed = True
        with self._lock:
            try:
                process.end(self._workers.values(), _HURRIED if self._failures else _CLOSING, _CLOSING)
            finally:
                if self._watchdog is not None:
                    self._watchdog.close()
                self._workers, self._watchdog, self._pulses, self._last = {}, None, None, (None, b"")


def _message(command: Command) -> bytes:
    try:
        return dumps(command)
    except Exception as error:
        raise ConfigError(f"An argument must be sent to the workers, but cannot be pickled: {error}") from error
