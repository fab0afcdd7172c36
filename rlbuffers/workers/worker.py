"""The life of a worker process."""

from __future__ import annotations

import contextlib
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

import numpy as np

from rlbuffers import native
from rlbuffers.core import errors
from rlbuffers.core.errors import RLBuffersError, SchemaError, WorkerError
from rlbuffers.workers import lifetime
from rlbuffers.workers.channel import Channel, ChannelMemory, Patience
from rlbuffers.workers.generators import ProcessGenerators
from rlbuffers.workers.imports import ImportHook
from rlbuffers.workers.messages import Call, Failure, Kind, in_order
from rlbuffers.workers.pickling import ReplyPickler, StartupPayload, dumps
from rlbuffers.workers.status import Activity, WorkerStatus

_LARGE_BLOCK = 16 << 20
_LOOK_AROUND = 0.25  # seconds between an idle worker's checks on the caller
_NAP = 0.02  # seconds between an idle worker's looks at its flag, without the C kernel that could wake it


class WorkerContext(NamedTuple):
    """What a handler gets from its process. The defaults are for a handler that runs in the caller."""

    status: WorkerStatus
    generators: ProcessGenerators | None = None
    imports: ImportHook | None = None


class Handler(Protocol):
    """The object on which a worker runs each `Call`."""

    def close(self) -> None: ...


MakeHandler = Callable[[WorkerContext], Handler]


class WorkerOptions(NamedTuple):
    number: int
    seed: int
    cpu: int | None
    watched: bool
    patience: Patience


def main(
    options: WorkerOptions,
    memory: ChannelMemory,
    pipe: Connection,
    stack_pipe: Connection,
    inherited: Sequence[Connection],
    payload: StartupPayload,
) -> None:
    """Carry out calls until told to exit, or until the caller is gone."""
    lifetime.disown_garbage()
    lifetime.lead_process_group()
    for other in inherited:
        other.close()
    lifetime.keep_private(pipe, stack_pipe)
    lifetime.report_stacks(stack_pipe)
    lifetime.end_with_caller()
    keep_freed_memory()
    if options.cpu is not None:
        os.sched_setaffinity(0, {options.cpu})
    if payload.follows:
        lifetime.clear_main_module()
    channel, status = (
        Channel(memory, options.number, pipe),
        WorkerStatus(memory.statuses[options.number], options.watched),
    )
    generators, handler = ProcessGenerators(options.seed), None
    context = WorkerContext(status, generators, ImportHook(generators, status))
    warnings, call = errors.collect_warnings(), Call(in_order)  # which does nothing
    try:
        with contextlib.suppress(EOFError, OSError):
            if payload.follows:
                payload.data = pipe.recv_bytes()
            for data in _requests(channel, options.patience):
                status.mark(Activity.OTHER)
                try:
                    handler = handler or payload.open()(context)
                    if data:
                        call = Call.unpickled(data, call)
                    result = call.method(handler, *call.arguments)
                    reply = (
                        b"" if result is None else pickle.dumps(result) if call.plain else dumps(result, ReplyPickler)
                    )
                    kind, reply = (
                        (Kind.RESULT_AND_WARNINGS, pickle.dumps((reply, warnings)))
                        if warnings
                        else (Kind.RESULT, reply)
                    )
                    warnings.clear()
                except BaseException as error:
                    kind, reply = Kind.FAILURE, dumps(_failure(options.number, error), ReplyPickler)
                status.mark(Activity.WAITING)
                channel.reply(kind, reply)
                result, reply = None, b""  # either may be large
    finally:
        status.mark(Activity.CLOSING)
        try:
            if handler is not None:
                handler.close()
        finally:
            if not channel.must_exit:
                lifetime.end_as_orphan()


def keep_freed_memory() -> None:
    """glibc returns free memory to the system once it has twice the largest block that was ever freed. In a new process
    that is so little that a network's temporaries are mapped again at every step, which took a third of its time."""
    np.empty(_LARGE_BLOCK, np.uint8)  # never touched, so it costs nothing


def _requests(channel: Channel, patience: Patience) -> Iterator[bytes]:
    """Each pickled call as it comes, or no bytes for a repeat, until the worker must exit or the caller is gone."""
    mailbox, wait, post, (spin, give_way) = channel.requests, native.wait, native.post, patience
    # A worker that sleeps is slow to wake, and may be woken on the core of another.
    while wait(mailbox.flag, 1, spin, give_way, spin + give_way) or _sleep_until_request(channel):
        repeats = mailbox.kind == Kind.REPEAT
        post(mailbox.flag, 0)
        if channel.must_exit:
            return
        yield b"" if repeats else mailbox.read()


def _sleep_until_request(channel: Channel) -> bool:
    """False if the caller is gone, which shows as a pipe that can be read while no message is announced."""
    while not native.wait(channel.requests.flag, 1, 0.0, 0.0, _LOOK_AROUND if native.ENABLED else 0.0):
        if channel.pipe.poll() and not channel.requests.kind:
            return False
        if not native.ENABLED:
            time.sleep(_NAP)
    return True


def _failure(index: int, error: BaseException) -> Failure:
    env, step = error.__dict__.get("env"), error.__dict__.get("rollout_step", 0)
    trace = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, SchemaError) and type(error) is not SchemaError:  # a subclass may not unpickle
        error = SchemaError(error.problem, error.fix, error.path, error.row)
        error.env = env
    if isinstance(error, RLBuffersError) and type(error).__module__ == RLBuffersError.__module__:
        error.add_note(f"\nIn worker {index}:\n{trace}")
    else:
        culprit = f"Worker {index}" if env is None else f"In worker {index}, env {env}"
        error = WorkerError(f"{culprit} raised {type(error).__name__}: {error}\n\n{trace}")
    return Failure(error, step, env if isinstance(env, int) else 0)
