"""One worker, as the caller sees it: starting it, telling how it died, and ending it."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Collection, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from rlbuffers import native
from rlbuffers.core.errors import WorkerError
from rlbuffers.workers import descendants, worker
from rlbuffers.workers.channel import Channel, ChannelMemory
from rlbuffers.workers.lifetime import STACK_SIGNAL
from rlbuffers.workers.messages import Call, Kind
from rlbuffers.workers.pickling import StartupPayload
from rlbuffers.workers.status import Activity, Status

# The cores are shared out by process, so each gets one thread for linear algebra unless the user has said otherwise.
_THREAD_LIMITS = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_DYING = 5.0  # seconds for SIGKILL to take: a process in a driver or on a lost file server may never go
_starting = threading.Lock()


class WorkerProcess:
    def __init__(
        self,
        options: worker.WorkerOptions,
        memory: ChannelMemory,
        payload: StartupPayload,
        start_method: str,
        others: Sequence[WorkerProcess],
    ) -> None:
        self.index, self._payload = options.number, payload
        self.descendants: set[Any] = set()  # as last seen
        self.last_call: Call | None = None  # which the worker can repeat
        self.verdict = self._stack = ""  # why the watchdog killed it, and where it was then
        self._lock = threading.RLock()  # against the watchdog
        self._ended = False
        self._status = memory.statuses[self.index]
        self._status[0] = Activity.STARTING
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as theirs:
            pipe, their_pipe = multiprocessing.Pipe()
            on_failure.enter_context(pipe)
            theirs.enter_context(their_pipe)
            self._stack_pipe, their_stack_pipe = multiprocessing.Pipe(duplex=False)
            on_failure.enter_context(self._stack_pipe)
            theirs.enter_context(their_stack_pipe)
            self.channel = Channel(memory, self.index, pipe)
            self.channel.clear()
            forked_with = (*others, self) if start_method == "fork" else ()
            inherited = [end for other in forked_with for end in (other.channel.pipe, other._stack_pipe)]
            arguments = options, memory, their_pipe, their_stack_pipe, inherited, payload
            self._process = _started(start_method, f"rlbuffers-{self.index}", arguments, payload)
            on_failure.pop_all()
        self.pid: int = self._process.pid

    def send(self, call: Call, data: bytes | None) -> None:
        """`data` is the pickled call, or None if the worker has it already."""
        self.last_call = call
        try:
            if self._payload.data is not None:
                contents, self._payload.data = self._payload.data, None
                native.post(self.channel.replies.flag, 0)
                self.channel.pipe.send_bytes(contents)
            self.channel.request(Kind.REPEAT if data is None else Kind.CALL, data or b"")
        except OSError:
            pass  # waiting for the reply finds out how it died

    def has_replied(self) -> bool:
        return bool(self.channel.replies.kind) and native.wait(self.channel.replies.flag, 1, 0.0, 0.0, 0.0)

    @property
    def status_number(self) -> int:
        return int(self._status[0])

    def is_alive(self) -> bool:
        return not (self._ended or self.verdict) and self._process.is_alive()

    def is_stopped(self) -> bool:
        import psutil

        with contextlib.suppress(psutil.Error, OSError):
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def kill_as_stuck(self, verdict: str) -> None:
        """Kill the worker, after it has written its stack if it can."""
        with self._lock:
            if self._ended or self.verdict:
                return
            self.verdict = verdict
            with contextlib.suppress(OSError):
                note_descendants([self])
                if STACK_SIGNAL is not None:
                    os.kill(self.pid, STACK_SIGNAL)
                    os.kill(self.pid, signal.SIGCONT)
                    self._read_stack(0.5)
            self._process.kill()

    def death(self, columns: list[int]) -> WorkerError:
        with self._lock:
            self._join(0.5)
            self._read_stack(0)
            code, status = self._process.exitcode, Status.of(self.status_number)
        if code is not None and code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            cause = f"was killed by {name}"
        else:
            cause = "closed its pipe" if code is None else f"exited with status {code}"
        if status.activity >= Activity.CONSTRUCTOR or status.activity == Activity.STARTING:
            cause += f" {status}"
        if code == -9:
            cause += ", perhaps for lack of memory"
        text = f"Worker {self.index} (pid {self.pid}, envs {columns}) {self.verdict or cause}."
        threads = [part for part in self._stack.strip().split("\n\n") if part and "in _await_parent" not in part]
        return WorkerError("\n\n".join([text, *threads]))

    def _read_stack(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while STACK_SIGNAL is not None and wait([self._stack_pipe], max(deadline - time.monotonic(), 0)):
            if not (data := os.read(self._stack_pipe.fileno(), 1 << 16)):
                return
            self._stack += data.decode(errors="replace")

    def _join(self, seconds: float) -> bool:
        """In short waits, since an environment's child may hold open the pipe that `join` waits on."""
        deadline = time.monotonic() + seconds
        while self._process.is_alive():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if wait([self._process.sentinel], min(left, 0.01)):
                time.sleep(0.0005)  # it is on its way out, or has closed every descriptor and lives on
        return True

    def _ask_to_exit(self) -> None:
        self.channel.ask_to_exit()
        self.channel.pipe.close()

    def _finish(self) -> None:
        with self._lock:
            self._ended = True
            self._process.kill()
            if self._join(_DYING):
                self._process.close()
            self.channel.pipe.close()
            self._stack_pipe.close()
            self.last_call = None


def note_descendants(workers: Collection[WorkerProcess]) -> None:
    found = descendants.find(each.pid for each in workers)
    for each in workers:
        each.descendants = {*found[each.pid], *(stray for stray in each.descendants if stray.is_running())}


def end(workers: Collection[WorkerProcess], to_stop: float, to_close: float) -> None:
    """End workers and all that they started. Each has `to_stop` seconds to leave its call, and `to_close` seconds
    from now to close its environments."""
    import psutil

    workers = [each for each in workers if not each._ended]
    try:
        with contextlib.suppress(OSError):  # for lack of descriptors, say
            note_descendants(workers)
        start = time.monotonic()
        for each in workers:
            each._ask_to_exit()
        for each in workers:
            each._join(start + to_stop - time.monotonic())
        for each in workers:
            if Status.of(each.status_number).activity in (Activity.WAITING, Activity.CLOSING) and not each.is_stopped():
                each._join(start + to_close - time.monotonic())
    finally:  # on a second Ctrl-C too
        for each in workers:
            each._process.kill()
        for each in workers:
            each._finish()
        # An id is not reused while its group has members, so a process that has it now is a stranger.
        groups = [each.pid for each in workers if not psutil.pid_exists(each.pid)]
        descendants.end(groups, [stray for each in workers for stray in each.descendants])


def prepare_start(start_method: str, with_torch: bool) -> None:
    """Have the libraries that workers will need imported now, in parallel with whatever the caller does next."""
    if _uses_fork_server(start_method):
        from rlbuffers.workers.fork_server import ForkServer

        with contextlib.suppress(OSError):  # starting a worker reports it
            ForkServer.suited_to(with_torch, _worker_variables())


def _uses_fork_server(start_method: str) -> bool:
    return start_method == "spawn" and sys.platform == "linux"


def _worker_variables() -> dict[str, str]:
    return _THREAD_LIMITS | dict(os.environ)


def _started(start_method: str, name: str, arguments: tuple[Any, ...], payload: StartupPayload) -> Any:
    """A running process. It is no daemon, so that environments may start processes of their own."""
    surroundings: contextlib.AbstractContextManager[None]
    if _uses_fork_server(start_method):
        from rlbuffers.workers.fork_server import ForkServerProcess

        process: Any = ForkServerProcess(target=worker.main, args=arguments, name=name)
        process.payload, process.variables = payload, _worker_variables()
        surroundings = contextlib.nullcontext()
    else:
        context: Any = multiprocessing.get_context(start_method)
        process = context.Process(target=worker.main, args=arguments, name=name)
        surroundings = _without_collections() if start_method == "fork" else _without_the_script()
    try:
        with surroundings:
            process.start()
    except AssertionError as error:  # from multiprocessing, in a daemon
        error.add_note(
            "The workers of a multiprocessing.Pool or a DataLoader may not start processes. Use a SerialSampler there, "
            "or run the jobs in a concurrent.futures.ProcessPoolExecutor."
        )
        raise
    return process


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """So that a forked worker collects nothing before `lifetime.disown_garbage`."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


@contextlib.contextmanager
def _without_the_script() -> Iterator[None]:
    """Keep `multiprocessing` from running the main script in a new process, and give that process its thread limits.

    What a worker needs from the script travels by value. So the script needs no `__main__` guard, and a worker
    does not import torch just because the script does.
    """
    with _starting, contextlib.ExitStack() as undo:
        main, stand_in = sys.modules["__main__"], types.ModuleType("__main__")
        stand_in.__dict__.update({key: value for key, value in vars(main).items() if key != "__file__"})
        stand_in.__spec__ = None
        sys.modules["__main__"] = stand_in
        undo.callback(sys.modules.__setitem__, "__main__", main)
        for name in _THREAD_LIMITS.keys() - os.environ.keys():
            os.environ[name] = _THREAD_LIMITS[name]
            undo.callback(os.environ.pop, name)
        # The new process would be told to use this one's start method, and does not know joblib's.
        if (default := multiprocessing.get_start_method(True)) not in (None, *multiprocessing.get_all_start_methods()):
            multiprocessing.set_start_method("spawn", force=True)
            undo.callback(multiprocessing.set_start_method, default, force=True)
        yield
