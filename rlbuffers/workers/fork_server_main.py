"""The helper process of `fork_server`, and the first moments of each worker that it forks."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import io
import os
import pickle
import select
import signal
import socket
import struct
import sys
import tempfile
import time
import traceback
from typing import NamedTuple, NoReturn

REPORT = struct.Struct("q")  # a worker's process id, and later its exit status

_LIBRARIES = ("numpy.random", "gymnasium", "rlbuffers.sampling.worker", "rlbuffers.workers.fork_server")
_MAX_DESCRIPTORS = 253  # that Linux passes in one message

_inherited: list[int] = []  # in a worker, the descriptors that came with its arguments


class Surroundings(NamedTuple):
    """The caller's, at the time that it starts a worker."""

    variables: dict[str, str]
    directory: str
    import_paths: list[str]
    argv: list[str]


class InheritedDescriptor(NamedTuple):
    """How `multiprocessing` pickles a pipe or a shared value for a worker."""

    place: int

    def detach(self) -> int:
        return _inherited[self.place]


def serve(descriptor: int, with_torch: bool) -> NoReturn:
    """Fork a worker for each request, until the caller has hung up and the last worker has ended."""
    gc.disable()  # imports make many objects and little garbage
    for name in (*_LIBRARIES, *["torch"] * with_torch):
        with contextlib.suppress(Exception):  # the worker that needs it reports the failure
            importlib.import_module(name)
    os.chdir("/")
    for output in (1, 2):  # whoever reads the caller's output waits for every process that holds it
        os.dup2(nothing := os.open(os.devnull, os.O_WRONLY), output)
        os.close(nothing)
    gc.freeze()  # a collection in a worker would copy every page that holds an object
    gc.enable()

    requests, (wakeup, wakeup_writer) = socket.socket(fileno=descriptor), os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    reports: dict[int, int] = {}  # the descriptor for each worker's exit status, by its process id
    watched = [descriptor, wakeup]
    while descriptor in watched or reports:
        if descriptor in select.select(watched, [], [])[0]:
            request, descriptors, _, _ = socket.recv_fds(requests, 1, _MAX_DESCRIPTORS)
            if not request:
                watched.remove(descriptor)
            elif pid := os.fork():
                reports[pid] = descriptors[0]
                _report(reports[pid], pid)
                for passed in descriptors[1:]:
                    os.close(passed)
            else:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for own in (requests.detach(), wakeup, wakeup_writer, descriptors[0], *reports.values()):
                    os.close(own)
                _run_worker(*descriptors[1:])
        with contextlib.suppress(BlockingIOError):
            os.read(wakeup, 4096)
        while reports and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            _report(report := reports.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]))
            os.close(report)
    os._exit(0)


def _report(descriptor: int, number: int) -> None:
    with contextlib.suppress(OSError):  # the caller may be gone
        os.write(descriptor, REPORT.pack(number))


def _run_worker(lifeline: int, stdout: int, stderr: int, *inherited: int) -> NoReturn:
    status = 1
    try:
        for passed, output in ((stdout, 1), (stderr, 2)):
            os.dup2(passed, output)
            os.close(passed)
        _inherited[:] = inherited
        with open(lifeline, "rb", closefd=False) as file, contextlib.suppress(EOFError):
            surroundings, process = pickle.load(file)
            _adopt(surroundings)
            status = pickle.loads(process)._bootstrap(parent_sentinel=lifeline)
        # What an interpreter does as it ends, less the slow teardown of the libraries.
        atexit._run_exitfuncs()
        for stream in (sys.stdout, *(each for each in gc.get_objects() if issubclass(type(each), io.IOBase))):
            with contextlib.suppress(Exception):
                stream.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _adopt(surroundings: Surroundings) -> None:
    os.environ.clear()
    os.environ.update(surroundings.variables)
    os.chdir(surroundings.directory)
    sys.path[:], sys.argv[:], tempfile.tempdir = surroundings.import_paths, surroundings.argv, None
    sys.path_importer_cache.clear()
    time.tzset()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=os.isatty(1))
