"""A worker's arrangements for its own end: by a crash, by the watchdog, or because the caller is gone."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
from typing import Any

from rlbuffers.workers import descendants
from rlbuffers.workers.messages import Stopped

# Makes a worker write its stack and die. Simulators have uses for SIGUSR2, so it is the second choice.
STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", None)
_ORPHAN_GRACE = 1.0  # seconds for the environments to close, once the caller is gone


def lead_process_group() -> None:
    """Lead a process group, by which the environments' own processes can be found after this one has died."""
    # Ctrl-C is the caller's to handle. A handler, unlike SIG_IGN, is not inherited by an environment's programs.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)  # a forked worker's signals would wake the caller's event loop
    if sys.platform == "win32":
        return
    os.setpgid(0, 0)
    # The terminal stops a background group that touches it.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    if os.isatty(0):
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)


def disown_garbage() -> None:
    """Never finalise what a fork has inherited. The caller's garbage may own files, or threads that the fork lacks:
    a C++ environment that joins its threads here aborts the process."""
    gc.freeze()
    gc.enable()


def clear_main_module() -> None:
    """In a worker that was not forked from the caller: make room for the script's names."""
    sys.modules["__rlbuffers_launcher__"] = sys.modules["__main__"]  # whose code is still running
    sys.modules["__main__"] = types.ModuleType("__main__")


def keep_private(*connections: Any) -> None:
    """An environment's child that held one of these open would hide this process's death."""
    if sys.platform != "win32":
        for connection in connections:
            os.set_inheritable(connection.fileno(), False)
            os.register_at_fork(after_in_child=connection.close)


def report_stacks(report: Any) -> None:
    """Write the stack to `report` on a crash or on `STACK_SIGNAL`. This works in C code that holds the GIL too."""
    if STACK_SIGNAL is not None:
        faulthandler.enable(report.fileno(), all_threads=False)
        signal.signal(STACK_SIGNAL, signal.SIG_DFL)
        faulthandler.register(STACK_SIGNAL, report.fileno(), chain=True)
        os.register_at_fork(after_in_child=faulthandler.disable)


def end_with_caller() -> None:
    """An idle worker sees its pipe close. This ends one that is in a rollout, stuck or stopped."""
    parent, starter = multiprocessing.parent_process(), os.getppid()
    if parent is None:
        return
    _start_without_stack_signal(threading.Thread(target=_await_parent, args=(parent, starter), daemon=True))
    if sys.platform == "linux":
        import fcntl

        # The kernel sends SIGCONT when the caller's end of this pipe closes.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)
    # No Python thread runs while an environment holds the GIL.
    if backstop := getattr(sys.modules.get("rlbuffers.native._kernels"), "end_with_parent", None):
        backstop(parent.sentinel, parent.pid)


def _start_without_stack_signal(thread: threading.Thread) -> None:
    """A stopped worker would run on for a moment, if another thread than its main one took that signal.

    The thread inherits the mask, since it may get no turn to set its own before the worker stops.
    """
    if STACK_SIGNAL is None:
        thread.start()
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {STACK_SIGNAL})
    thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _await_parent(parent: Any, starter: int) -> None:
    # Whatever the caller has forked since may hold its sentinel open, so being adopted counts too.
    while parent.is_alive() and (starter != parent.pid or os.getppid() == starter):
        parent.join(_ORPHAN_GRACE)
    time.sleep(_ORPHAN_GRACE)
    end_as_orphan()


def check_caller() -> None:
    """For a worker that waits for its caller in mid-call: leave the call if the caller is gone."""
    if (parent := multiprocessing.parent_process()) is not None and not parent.is_alive():
        raise Stopped


def end_as_orphan() -> None:
    """Nobody else is left to end the environments' processes."""
    try:
        descendants.end((), descendants.find([os.getpid()])[os.getpid()])
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
    finally:
        if sys.platform != "win32":
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
