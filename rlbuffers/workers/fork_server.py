"""Starting workers on Linux by forking a helper process that has imported the libraries already.

Such a worker is as isolated as a spawned one, since the helper is a new interpreter that never sees the user's code or
a sampler's memory. But it starts in milliseconds, and shares the libraries' memory with the other workers.

`multiprocessing` has a fork server too, but only one for each program, whose imports cannot depend on the worker, and
whose children keep the environment variables and the output files of its start.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from multiprocessing import connection, context, reduction, spawn, util
from typing import ClassVar

from rlbuffers.core.errors import WorkerError
from rlbuffers.core.forks import watch_forks
from rlbuffers.workers.fork_server_main import REPORT, InheritedDescriptor, Surroundings, serve
from rlbuffers.workers.pickling import StartupPayload

# The variables that Python, the loader or those libraries read only as they start.
_READ_AT_START = (
    *("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "GLIBC_", "RLBUFFERS_"),
    *("OMP_", "KMP_", "GOMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_", "TORCH", "PYTORCH_", "ATEN_", "CUDA_"),
)
_READ_AT_EACH_USE = "TORCHINDUCTOR_CACHE_DIR"  # which torch sets by itself, as the first optimizer is made


class ForkServer:
    """The caller's handle on one helper. The helper ends once this is dropped and its workers have ended."""

    _running: ClassVar[weakref.WeakValueDictionary[Hashable, ForkServer]] = weakref.WeakValueDictionary()
    _kept: ForkServer | None = None  # the one that stays while no worker runs
    _choosing = threading.Lock()

    @classmethod
    def suited_to(cls, with_torch: bool, variables: dict[str, str]) -> ForkServer:
        """A helper that started as a process would start now."""
        limits = [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
        names = sorted(name for name in variables if name.startswith(_READ_AT_START) and name != _READ_AT_EACH_USE)
        settings = [(name, variables[name]) for name in names]
        key = with_torch, *settings, *limits, frozenset(os.sched_getaffinity(0)), os.nice(0), os.geteuid()
        with cls._choosing:
            server = cls._running.get(key)
            if server is None or server._process.poll() is not None:
                server = cls._running[key] = ForkServer(with_torch, variables)
            if with_torch or not (cls._kept and cls._kept._with_torch):  # torch is what takes long to import
                cls._kept = server
        return server

    def __init__(self, with_torch: bool, variables: dict[str, str]) -> None:
        self._with_torch, (self._socket, theirs) = with_torch, socket.socketpair()
        paths = [str(path) for path in sys.path]
        code = f"import sys; sys.path[:] = {paths!r}; from {serve.__module__} import serve"
        code += f"; serve({theirs.fileno()}, {with_torch})"
        command = [spawn.get_executable(), *util._args_from_interpreter_flags(), "-c", code]  # type: ignore[attr-defined]
        with theirs:  # in a group of its own, so that Ctrl-C reaches only the caller
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=variables, process_group=0
            )
        util.Finalize(self, _end_helper, (self._socket, self._process), exitpriority=-1)
        watch_forks(self)

    def fork(self, descriptors: Sequence[int]) -> None:
        with contextlib.suppress(ConnectionError):  # the missing report tells of that
            socket.send_fds(self._socket, [b"!"], descriptors)

    def death(self) -> WorkerError:
        ForkServer._kept = None
        self._socket.close()
        return WorkerError(
            f"The process that workers are forked from exited with status {self._process.wait()} while starting."
        )

    def _after_fork(self) -> None:
        self._socket.close()
        self._process.returncode = 0  # it is not this process's child
        ForkServer._running, ForkServer._kept, ForkServer._choosing = (
            weakref.WeakValueDictionary(),
            None,
            threading.Lock(),
        )


def _end_helper(requests: socket.socket, process: subprocess.Popen[bytes]) -> None:
    requests.close()
    try:
        process.wait(0.5)
    except subprocess.TimeoutExpired:  # it is still importing
        process.kill()
        process.wait()


class _Popen:
    """What `multiprocessing` needs of a started process. The helper reports its id and then its exit status."""

    DupFd = InheritedDescriptor

    def __init__(self, process: ForkServerProcess) -> None:
        self.returncode: int | None = None
        self._descriptors: list[int] = []
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            data = bytes(reduction.ForkingPickler.dumps(process))
        finally:
            context.set_spawning_popen(None)
        surroundings = Surroundings(process.variables, os.getcwd(), list(sys.path), sys.argv)
        self._server = ForkServer.suited_to(process.payload.needs_torch, process.variables)
        # The worker reads its arguments from `_lifeline`, and learns from its closing that the caller is gone.
        (self._lifeline, their_lifeline), (self._reports, their_reports) = socket.socketpair(), socket.socketpair()
        self.sentinel = self._reports.fileno()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            with their_lifeline, their_reports, open(os.devnull, "r+b") as nothing:
                outputs = [number if _is_open(number) else nothing.fileno() for number in (1, 2)]
                self._server.fork([their_reports.fileno(), their_lifeline.fileno(), *outputs, *self._descriptors])
            if (pid := self._read_report()) is None:
                raise self._server.death()
            self.pid = pid
            with contextlib.suppress(OSError):  # waiting for the worker finds out how it died
                self._lifeline.sendall(pickle.dumps((surroundings, data)))
            on_failure.pop_all()
        watch_forks(self)

    def duplicate_for_child(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return len(self._descriptors) - 1

    def _read_report(self) -> int | None:
        data = self._reports.recv(REPORT.size, socket.MSG_WAITALL)
        return REPORT.unpack(data)[0] if data else None

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None and connection.wait([self.sentinel], 0):
            code = self._read_report()
            # If the helper was killed, its workers go on, but nobody learns their exit status.
            self.returncode = code if code is not None else self.returncode if _is_running(self.pid) else 255
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.poll() is None and (deadline is None or time.monotonic() < deadline):
            time.sleep(0.005)
        return self.returncode

    def terminate(self, number: int = signal.SIGTERM) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.terminate(signal.SIGKILL)

    def close(self) -> None:
        self._lifeline.close()
        self._reports.close()

    _after_fork = close


class ForkServerProcess(context.SpawnProcess):
    """A `multiprocessing` process that the helper forks. Set these two before `start`."""

    payload: StartupPayload  # one of its arguments, which knows once it is pickled whether torch is needed
    variables: dict[str, str]

    _Popen = _Popen  # type: ignore[assignment]


def _is_open(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.fstat(descriptor))
    return False


def _is_running(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
