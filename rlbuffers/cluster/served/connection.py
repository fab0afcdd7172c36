"""Calls to a served table's actor, which go on through a broken connection or a restart."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import uuid
import warnings
from typing import Any, NamedTuple

from rlbuffers.cluster.joining import ClusterError, Session
from rlbuffers.core.errors import WaitTimeout
from rlbuffers.replay.lock import PATIENCE

_COMING_BACK = 600.0  # seconds for Ray to find that a node is lost, and for the table to load elsewhere

Ticket = tuple[str, int]  # a caller, which makes one call at a time, and that call's number


class Answer(NamedTuple):
    life: int  # how often the table has gone back to its checkpoint
    value: Any
    error: BaseException | None = None


class Again(NamedTuple):
    """In place of a value: nothing was done, because of `unmet`."""

    unmet: str = ""


class Connection:
    def __init__(self, session: Session, name: str, actor: Any) -> None:
        self.session, self.name, self.actor = session, name, actor
        self._life: int | None = None
        self._thread = threading.local()

    def ticket(self) -> Ticket:
        """Each thread is a caller of its own."""
        if not hasattr(self._thread, "caller"):
            self._thread.caller, self._thread.numbers = uuid.uuid4().hex, itertools.count()
        return self._thread.caller, next(self._thread.numbers)

    def ask(self, method: str, *arguments: Any, ticket: Ticket | None = None, timeout: float | None = None) -> Any:
        """A call that must not be repeated needs a `ticket`. With a `timeout`, a silent actor ends the wait too."""
        began, lost_since = time.monotonic(), None
        deadline = None if timeout is None or timeout > 1e9 else began + timeout + PATIENCE
        while True:
            ray = self.session.ray
            try:
                pending = self.actor.call.remote(method, ticket, *arguments)
                answer = ray.get(pending, timeout=deadline and max(deadline - time.monotonic(), 0.5))
                break
            except ray.exceptions.ActorUnavailableError as error:
                lost_since = lost_since or time.monotonic()
                if time.monotonic() > min(lost_since + _COMING_BACK, deadline or float("inf")):
                    raise self._silent(began) from error
                time.sleep(0.1)
            except ray.exceptions.GetTimeoutError:
                raise self._silent(began) from None
            except ray.exceptions.RayError as error:
                raise ClusterError(
                    f"The served table {self.name!r} is gone: it was shut down, the job that served it has ended, or "
                    f"its process was lost and it has no checkpoint=. Ray says: {error}"
                ) from None
        before, self._life = self._life, max(answer.life, self._life or 0)
        if before is not None and answer.life > before:
            warnings.warn(
                f"The served table {self.name!r} lost its process, and has gone back to its last checkpoint. What was "
                "written, drawn or updated since then is undone.",
                RuntimeWarning,
                stacklevel=3,
            )
        if answer.error is not None:
            raise answer.error
        return answer.value

    def withdraw(self, ticket: Ticket) -> None:
        """Keep a write that its caller has given up on from being stored later."""
        with contextlib.suppress(ClusterError):
            self.session.ray  # noqa: B018
            self.actor.call.remote("withdraw", None, ticket)

    def _silent(self, began: float) -> WaitTimeout:
        return WaitTimeout(
            f"The served table {self.name!r} has not answered for {time.monotonic() - began:.0f} s: it is saving, "
            "stopped or out of reach. The call may have taken effect."
        )
