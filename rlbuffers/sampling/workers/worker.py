"""The life of a worker process."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.errors import RLBuffersError, SchemaError, WorkerError
from rlbuffers.sampling.pickling import Parcel, ReplyPickler, dumps
from rlbuffers.sampling.seeds import ProcessSeeder
from rlbuffers.sampling.station import Station
from rlbuffers.sampling.workers import lifetime
from rlbuffers.sampling.workers.pipes import linger
from rlbuffers.sampling.workers.pulse import Activity, Pulse

EXIT = b""
FAILED = b"!"  # starts a reply that is a Failure; no pickle starts with it


class Setup(NamedTuple):
    number: int
    seed: int
    cpu: int | None
    watched: bool


class Failure(NamedTuple):
    """What stands for a reply after an exception or a death."""

    error: RLBuffersError
    order: tuple[int, int]  # the step and the environment


def main(
    setup: Setup,
    connection: Connection,
    report: Connection,
    inherited: Sequence[Connection],
    parcel: Parcel,
    cell: np.ndarray,
) -> None:
    """Carry out commands until told to exit, or until the caller is gone."""
    lifetime.disown_garbage()
    lifetime.stand_apart()
    for other in inherited:
        other.close()
    lifetime.keep_private(connection, report)
    lifetime.report_stacks(report)
    lifetime.follow_parent()
    if setup.cpu is not None:
        os.sched_setaffinity(0, {setup.cpu})
    pulse, seeder, station, dismissed = Pulse(cell, setup.watched), ProcessSeeder(setup.seed), None, False
    if setup.watched:
        pulse.count_imports()
    try:
        with contextlib.suppress(EOFError, OSError):
            if parcel.follows:
                parcel.data = connection.recv_bytes()
                dismissed = parcel.data == EXIT
            while not (dismissed := dismissed or (message := connection.recv_bytes()) == EXIT):
                pulse.mark(Activity.CHORE)
                try:
                    if station is None:
                        factories, observe = parcel.open()
                        station = Station(factories, observe, pulse, seeder)
                    reply = _carry_out(station, message)
                except BaseException as error:
                    reply = FAILED + dumps(_failure(setup.number, error), ReplyPickler)
                pulse.mark(Activity.WAITING)
                with contextlib.suppress(OSError):  # the caller may have said EXIT and hung up meanwhile
                    connection.send_bytes(reply)
                linger(connection)
    finally:
        pulse.mark(Activity.CLOSING)
        try:
            if station is not None:
                station.close()
        finally:
            if not dismissed:
                lifetime.end_as_orphan()


def _carry_out(station: Station, message: bytes) -> bytes:
    name, command, arguments = pickle.loads(message)
    result = station.execute(name, command, arguments)
    return pickle.dumps(result) if command == "collect" else dumps(result, ReplyPickler)  # which is slow to set up


def _failure(index: int, error: BaseException) -> Failure:
    details: dict[str, Any] = error.__dict__
    env = details.get("env")
    order = (details.get("rollout_step", 0), env if isinstance(env, int) else 0)
    trace = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, SchemaError) and type(error) is not SchemaError:  # a subclass may not unpickle
        error = SchemaError(error.problem, error.fix, error.path, error.row)
        error.env = env
    if isinstance(error, RLBuffersError) and type(error).__module__ == RLBuffersError.__module__:
        error.add_note(f"\nIn worker {index}:\n{trace}")
        return Failure(error, order)
    culprit = f"Worker {index}" if env is None else f"In worker {index}, env {env}"
    return Failure(WorkerError(f"{culprit} raised {type(error).__name__}: {error}\n\n{trace}"), order)
