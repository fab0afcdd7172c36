"""How messages travel between the caller and a worker: through shared memory, with no system call.

Each direction has a flag, which the sender raises to the message's `Kind` and the receiver waits on. A message that is
too large for the shared memory follows its flag through the worker's pipe.
"""

from __future__ import annotations

from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate
from rlbuffers.schema import Array
from rlbuffers.workers.messages import Kind

_BODY_BYTES, _LARGE_BODY_BYTES = 1 << 18, 1 << 21
_SIZE, _EXIT = range(2)  # the words of a mailbox's header


class Patience(NamedTuple):
    """How a process waits for a flag: seconds of spinning, then of yielding its core, and then it sleeps."""

    spin: float
    give_way: float

    @staticmethod
    def given(spare_core: bool, spins: bool = True) -> Patience:
        """Unless it `spins`, a wait takes no CPU time and ends later. Only the C kernels can wake a sleeper."""
        if not spins and native.ENABLED:
            return SLEEP_AT_ONCE
        return Patience(100e-6 if spare_core else 0.0, 2e-3)


SLEEP_AT_ONCE = Patience(0.0, 0.0)


class Mailbox:
    """One message at a time, in one direction."""

    def __init__(self, flag: np.ndarray, header: np.ndarray, body: np.ndarray, pipe: Connection) -> None:
        self.flag, self._pipe = flag, pipe
        self._kind, self._header, self._body = flag[0].data, header.data, body.data

    @property
    def kind(self) -> int:
        """Of the message that waits, or 0."""
        return self._kind[0]

    def put(self, kind: Kind, data: bytes = b"", also_raise: np.ndarray | None = None) -> None:
        """The flags come before the pipe, which takes a large message only as fast as the receiver reads."""
        self._header[_SIZE] = size = len(data)
        if 0 < size <= len(self._body):
            self._body[:size] = data
        native.post(self.flag, kind)
        if also_raise is not None:
            native.post(also_raise, 1)
        if size > len(self._body):
            self._pipe.send_bytes(data)

    def read(self) -> bytes:
        if not (size := self._header[_SIZE]):
            return b""
        return self._pipe.recv_bytes() if size > len(self._body) else self._body[:size].tobytes()


class ChannelMemory(NamedTuple):
    """The arrays of some workers' channels, each with a row for each worker, but for `any_reply`."""

    request_flags: np.ndarray
    reply_flags: np.ndarray  # raised also while a worker is idle, so that one wait covers all that are busy
    headers: np.ndarray
    bodies: np.ndarray
    statuses: np.ndarray
    any_reply: np.ndarray  # raised with every reply, for a caller that waits for whichever worker comes first

    @staticmethod
    def create(workers: int, large: bool = False) -> ChannelMemory:
        """With `large`, a step's frames or graphs fit too."""
        flag, body_bytes = Array(native.FLAG_WIDTH, "int32"), _LARGE_BODY_BYTES if large else _BODY_BYTES
        row = flag, flag, Array((2, 8), "int64"), Array((2, body_bytes), "uint8"), Array(8, "int64"), flag
        requests, replies, headers, bodies, statuses, any_reply = allocate(row, workers, shared=True)
        replies[:, 0] = Kind.RESULT
        return ChannelMemory(requests, replies, headers, bodies, statuses, any_reply[:1])


class Channel:
    """One end of one worker's channel."""

    def __init__(self, memory: ChannelMemory, index: int, pipe: Connection) -> None:
        own, (headers, bodies) = slice(index, index + 1), (memory.headers[index], memory.bodies[index])
        self.requests = Mailbox(memory.request_flags[own], headers[0], bodies[0], pipe)
        self.replies = Mailbox(memory.reply_flags[own], headers[1], bodies[1], pipe)
        self.pipe, self.any_reply, self._exit = pipe, memory.any_reply, headers[0].data

    def clear(self) -> None:
        """Before a worker starts. One that was killed leaves its count of sleepers raised."""
        self.requests.flag[:] = self._exit[_EXIT] = 0

    def request(self, kind: Kind, data: bytes = b"") -> None:
        native.post(self.replies.flag, 0)
        self.requests.put(kind, data)

    def reply(self, kind: Kind, data: bytes) -> None:
        self.replies.put(kind, data, also_raise=self.any_reply)

    def ask_to_exit(self) -> None:
        """The word comes first: the worker may be lowering its flag just now, and looks at the word after that."""
        self._exit[_EXIT] = 1
        native.post(self.requests.flag, Kind.CALL)

    @property
    def must_exit(self) -> bool:
        return bool(self._exit[_EXIT])
