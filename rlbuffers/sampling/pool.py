"""Where the environments live: in the caller, or in worker processes. Both take the same commands."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlbuffers.core.errors import ConfigError, SchemaError, WorkerError
from rlbuffers.sampling import worker
from rlbuffers.sampling.envs import Observe
from rlbuffers.sampling.factories import Factory
from rlbuffers.sampling.host import Station
from rlbuffers.sampling.pickling import Parcel, dumps
from rlbuffers.sampling.pipes import readable
from rlbuffers.sampling.seeds import Seeds

Command = tuple[str, str, tuple[Any, ...]]  # a host's name, one of its methods, and the arguments

_LIVENESS = 0.2  # seconds between checks that workers live: an environment's child may hold a dead one's pipe open
_STRAGGLERS = 0.5  # seconds to wait for an earlier SchemaError from another worker
_CLOSING = 3.0  # seconds for workers to close their environments before they are killed
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_starting = threading.Lock()


class Crew(NamedTuple):
    """The workers to start."""

    cpus: Sequence[int | None]  # each one's core, or None if it is not pinned
    start_method: str


class LocalPool:
    """The caller itself. A command runs when its result is gathered."""

    size, shared, busy = 1, False, False

    def __init__(self, factories: Sequence[Factory], observe: Observe | None) -> None:
        self._station = Station(factories, observe)
        self._commands: list[Command] = []

    def send(self, commands: Mapping[int, Command]) -> None:
        self._commands = list(commands.values())

    def gather(self, patient: bool = True) -> list[Any]:
        commands, self._commands = self._commands, []
        return [self._station.execute(*command) for command in commands]

    def close(self) -> None:
        self._station.close()


class WorkerPool:
    """Worker processes, which block on their pipes between commands."""

    shared = True

    def __init__(self, factories: Sequence[Factory], observe: Observe | None, seeds: Seeds, crew: Crew) -> None:
        cpus, start_method = crew
        if start_method not in (methods := multiprocessing.get_all_start_methods()):
            raise ConfigError(f"start_method must be one of {methods}, got {start_method!r}.")
        self.size = len(cpus)
        self.columns: dict[int, list[int]] = {}  # each worker's environments, for messages
        self._processes: list[Any] = []
        self._connections: list[Any] = []
        self._awaited: set[int] = set()
        self._replies: dict[int, Any] = {}
        context: Any = multiprocessing.get_context(start_method)
        try:
            for index, cpu in enumerate(cpus):
                ours, theirs = context.Pipe()
                self._connections.append(ours)
                inherited = self._connections[:] if start_method == "fork" else []
                arguments = (index, theirs, inherited, Parcel((factories, observe)), seeds.process(index), cpu)
                # Not a daemon, so that environments may start processes of their own.
                process = context.Process(target=worker.main, args=arguments, name=f"rlbuffers-{index}")
                with theirs, contextlib.nullcontext() if start_method == "fork" else _plain_start():
                    process.start()
                self._processes.append(process)
        except BaseException:
            self.close()
            raise

    @property
    def busy(self) -> bool:
        """Whether a command is unanswered. After an exception, that means that the pool is beyond use."""
        return bool(self._awaited)

    def send(self, commands: Mapping[int, Command]) -> None:
        if self.busy:  # an old reply would be taken for this command's
            raise WorkerError("The workers are still in a command that was interrupted. Make a new sampler.")
        messages: dict[int, bytes] = {}
        for command in commands.values():
            if id(command) not in messages:
                messages[id(command)] = _message(command)
        self._replies, self._awaited = {}, set(commands)
        for index, command in commands.items():
            with contextlib.suppress(OSError):  # gathering finds out how it died
                self._connections[index].send_bytes(messages[id(command)])

    def gather(self, patient: bool = True) -> list[Any]:
        """Every reply. Unless `patient`, a failure is raised without waiting for the other workers."""
        while self._awaited:
            self._receive(_LIVENESS)
            if not patient:
                self._raise_failure()
        self._raise_failure()
        return [pickle.loads(reply) for _, reply in sorted(self._replies.items())]

    def check(self) -> None:
        """Raise if a worker has failed or died, without waiting."""
        self._receive(0)
        self._raise_failure()

    def drain(self, seconds: float) -> None:
        """Take in the replies that are still to come, for that long at most. A dead worker leaves the pool busy."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(WorkerError):
            while self._awaited and (left := deadline - time.monotonic()) > 0:
                self._receive(min(left, _LIVENESS))

    def _receive(self, timeout: float) -> None:
        waiting = {self._connections[index]: index for index in self._awaited}
        ready = readable(waiting, timeout)
        for connection, index in waiting.items():
            if connection in ready:
                try:
                    reply = connection.recv_bytes()
                except (EOFError, OSError):
                    raise self._death(index) from None
                self._awaited.discard(index)
                self._replies[index] = pickle.loads(reply[1:]) if reply[:1] == worker.FAILED else reply
            elif not ready and not self._processes[index].is_alive() and not connection.poll():
                raise self._death(index)

    def _raise_failure(self) -> None:
        failures = [reply for reply in self._replies.values() if isinstance(reply, worker.Failure)]
        if not failures:
            return
        # Several workers may meet the same bad value: report the one that a single process would have met first.
        if isinstance(failures[0].error, SchemaError):
            self.drain(_STRAGGLERS)
        failures = [reply for _, reply in sorted(self._replies.items()) if isinstance(reply, worker.Failure)]
        # A copy, or the reply would hold the traceback, and with it the rollout's memory.
        raise copy.copy(min(failures, key=lambda failure: failure.order).error)

    def _death(self, index: int) -> WorkerError:
        process = self._processes[index]
        process.join(0.5)
        code = process.exitcode
        if code is not None and code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            cause = f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")
        else:
            cause = "closed its pipe" if code is None else f"exited with status {code}"
        return WorkerError(f"Worker {index} (pid {process.pid}, envs {self.columns.get(index, [])}) {cause}.")

    def close(self) -> None:
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.send_bytes(worker.EXIT)
            connection.close()
        deadline = time.monotonic() + _CLOSING
        while self._processes:
            process = self._processes.pop()
            process.join(max(deadline - time.monotonic(), 0))
            if process.is_alive():
                process.kill()
                process.join()
            process.close()


def _message(command: Command) -> bytes:
    try:
        return dumps(command)
    except Exception as error:
        raise ConfigError(f"An argument must be sent to the workers, but cannot be pickled: {error}") from error


@contextlib.contextmanager
def _plain_start() -> Iterator[None]:
    """Start a process with one thread for linear algebra, and without running the main script in it.

    What a worker needs from the script travels by value. So the script needs no `__main__` guard, and a worker
    does not import torch just because the script does.
    """
    with _starting:
        main, stand_in = sys.modules["__main__"], types.ModuleType("__main__")
        stand_in.__dict__.update({key: value for key, value in vars(main).items() if key != "__file__"})
        stand_in.__spec__ = None
        limits = dict.fromkeys((name for name in _THREAD_LIMITS if name not in os.environ), "1")
        sys.modules["__main__"] = stand_in
        os.environ.update(limits)
        try:
            yield
        finally:
            sys.modules["__main__"] = main
            for name in limits:
                del os.environ[name]
