"""The life of a worker process."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from rlbuffers.core.errors import RLBuffersError, WorkerError
from rlbuffers.sampling.host import Station
from rlbuffers.sampling.pickling import Parcel, ReplyPickler, dumps
from rlbuffers.sampling.pipes import linger
from rlbuffers.sampling.seeds import ProcessSeeder

EXIT = b""
FAILED = b"!"  # starts a reply that is a Failure; no pickle starts with it
_ORPHAN_GRACE = 1.0  # seconds for the environments to close, once the parent is gone


class Failure(NamedTuple):
    """A reply that stands for an exception."""

    error: RLBuffersError
    order: tuple[int, int]  # the step and the environment


def main(
    index: int,
    connection: Connection,
    inherited: Sequence[Connection],
    parcel: Parcel,
    seed: int,
    cpu: int | None,
) -> None:
    """Carry out commands until told to exit, or until the parent is gone."""
    # Ctrl-C reaches the whole process group, and it is the parent's to handle. A handler, unlike SIG_IGN, is not
    # inherited by programs that an environment starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for other in inherited:
        other.close()
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    if cpu is not None:
        os.sched_setaffinity(0, {cpu})
    seeder, station = ProcessSeeder(seed), None
    try:
        with contextlib.suppress(EOFError, OSError):
            while (message := connection.recv_bytes()) != EXIT:
                try:
                    if station is None:
                        station = Station(*parcel.open())
                        station.after_imports = seeder.catch_up
                    reply = dumps(station.execute(*pickle.loads(message)), ReplyPickler)
                except BaseException as error:
                    reply = FAILED + dumps(_failure(index, error), ReplyPickler)
                connection.send_bytes(reply)
                linger(connection)
    finally:
        if station is not None:
            station.close()


def _failure(index: int, error: BaseException) -> Failure:
    details: dict[str, Any] = error.__dict__
    env = details.get("env")
    order = (details.get("rollout_step", 0), env if isinstance(env, int) else 0)
    trace = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, RLBuffersError) and type(error).__module__ == RLBuffersError.__module__:
        error.add_note(f"\nIn worker {index}:\n{trace}")
        return Failure(error, order)
    culprit = f"Worker {index}" if env is None else f"In worker {index}, env {env}"
    return Failure(WorkerError(f"{culprit} raised {type(error).__name__}: {error}\n\n{trace}"), order)


def _follow_parent(starter: int) -> None:
    """An idle worker sees its pipe close. This ends one that is in a rollout, or stuck in an environment."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        # Whatever the parent has forked since holds its sentinel open, so being adopted counts too.
        while parent.is_alive() and os.getppid() == starter:
            parent.join(_ORPHAN_GRACE)
        time.sleep(_ORPHAN_GRACE)
        os._exit(1)
