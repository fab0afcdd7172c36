"""What the caller and a worker say to each other."""

from __future__ import annotations

import enum
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from rlbuffers.core.errors import ConfigError, RLBuffersError
from rlbuffers.workers.pickling import CallPickler, dumps


class Kind(enum.IntEnum):
    """What a message holds. A channel's flag is 0 while there is none."""

    CALL = 1
    REPEAT = 2  # the previous call again, which spares pickling it
    RESULT = 3
    RESULT_AND_WARNINGS = 4
    FAILURE = 5


class Call(NamedTuple):
    """`method(handler, *arguments)`, for a worker to run on its handler.

    A `plain` call has only built-in values and the library's own in its arguments and result, and is quicker to send.
    """

    method: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    plain: bool = False

    def pickled(self, previous: Call | None = None) -> bytes:
        """A plain call of the same method as the worker's `previous` is only its arguments, which is far quicker."""
        try:
            if previous is not None and previous.method is self.method and previous.plain and self.plain:
                return pickle.dumps(self.arguments)
            return pickle.dumps(self) if self.plain else dumps(self, CallPickler)
        except Exception as error:
            raise ConfigError(f"An argument must be sent to the workers, but cannot be pickled: {error}") from error

    @staticmethod
    def unpickled(data: bytes, previous: Call) -> Call:
        message = pickle.loads(data)
        return message if isinstance(message, Call) else Call(previous.method, message, plain=True)


class Failure(NamedTuple):
    """What stands for a result after an exception or a death."""

    error: RLBuffersError
    step: int  # of the rollout, or -1 for a death
    env: int


def in_order(handler: Any, *calls: Call) -> list[Any]:
    """The method of a call that is made of several."""
    return [call.method(handler, *call.arguments) for call in calls]


class Stopped(Exception):
    """The pool or its sampler is closing, so the work was abandoned."""
