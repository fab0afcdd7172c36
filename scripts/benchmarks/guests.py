"""A side in a process of its own, driven over a pipe, so that it can run in another environment and still take turns.

Between its turns the process and its workers are stopped: some peers poll, which would slow the other sides.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import cloudpickle

_SCRIPTS = Path(__file__).parents[1]
_PATIENCE = 180  # seconds for one order


class Unavailable(Exception):
    """A peer did not install, or does not run. The message says why."""


def environment_of(package: str) -> Path:
    """Where scripts/bench has installed a peer."""
    for line in (_SCRIPTS / "benchmarks/peers.txt").read_text().splitlines():
        name, _, arguments = line.partition(" ")
        if arguments.startswith(f"{package}=="):
            place = Path(sys.prefix, name)
            if (place / "installed" / package).exists():
                return place
            if (log := place / "failed" / package).exists():
                raise Unavailable(f"{arguments.split()[0]} did not install: {last_words(log.read_text())}")
    raise Unavailable(f"{package} is not installed. Run scripts/bench, which installs it")


def borrow(package: str) -> None:
    """Let this process import a peer from its environment."""
    place = sysconfig.get_path("purelib", vars={"base": str(environment_of(package))})
    if place not in sys.path:
        sys.path.insert(sys.path.index(sysconfig.get_path("purelib")), place)  # behind our own `benchmarks`


class Guest:
    """An interpreter, in the environment of `package` or of `python` or else this one, that holds a side at a time."""

    def __init__(self, package: str | None = None, python: str = sys.executable) -> None:
        python = str(environment_of(package) / "bin/python") if package else python
        self._pipe, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        variables = {"PYTHONPATH": os.pathsep.join(map(str, (_SCRIPTS, _SCRIPTS.parent)))}
        if package:  # one torch thread is a peer's best setting for work this small, and makes it safe to fork
            variables["OMP_NUM_THREADS"] = "1"
        with theirs:
            self._process = subprocess.Popen(
                [python, "-P", "-c", f"import benchmarks.guests as guests; guests.serve({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
                process_group=0,
            )
        self.pid = self._process.pid

    def open(self, function: str, *args: Any) -> None:
        """Enter the context manager "module:name" of this package, in place of the one before."""
        self._ask("open", function, args)

    def __call__(self, count: int) -> None:
        self._ask("side", count)

    def apply(self, function: str, *args: Any) -> Any:
        """The result of `function(side, *args)`."""
        return self._ask("apply", function, args)

    def leave(self) -> None:
        with contextlib.suppress(Unavailable):  # its figures stand, however it ends
            self._ask("leave")

    def _ask(self, *order: Any) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self._pipe.send_bytes(cloudpickle.dumps(order))  # which may hold what the running script defines
            if not self._pipe.poll(_PATIENCE):
                self._signal(signal.SIGKILL)
                raise Unavailable(f"it gave no answer in {_PATIENCE} s")
            problem, answer = self._pipe.recv()
        except (EOFError, OSError):
            self._output.seek(0)
            raise Unavailable(f"its process ended: {last_words(self._output.read())}") from None
        finally:
            self._signal(signal.SIGSTOP)
        if problem:
            raise Unavailable(problem)
        return answer

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self.leave()
        finally:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._pipe.close()
            self._output.close()


def serve(descriptor: int) -> None:
    warnings.simplefilter("ignore")
    pipe, stack, side = Connection(descriptor), contextlib.ExitStack(), None
    os.register_at_fork(after_in_child=pipe.close)  # or a worker would keep the pipe open after a crash
    with stack, contextlib.suppress(EOFError):
        while True:
            verb, *rest = pipe.recv()
            try:
                answer = None
                if verb == "side":
                    side(*rest)
                elif verb == "apply":
                    answer = _find(rest[0])(side, *rest[1])
                else:
                    stack.close()
                    side = stack.enter_context(_find(rest[0])(*rest[1])) if verb == "open" else None
                pipe.send((None, answer))
            except Exception as error:
                pipe.send((textwrap.shorten(f"{type(error).__name__}: {error}", 120), None))


def _find(function: str) -> Any:
    module, name = function.split(":")
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)


def last_words(output: str) -> str:
    lines = output.strip().splitlines() or ["it printed nothing"]
    return ([line for line in lines if line.lower().startswith("error")] or lines[-1:])[0][:200]
