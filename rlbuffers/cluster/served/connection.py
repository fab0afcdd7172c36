"""Calls to a served table's actor, which go on through a broken connection or a restart."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import uuid
import warnings
from typing import Any, Self

from rlbuffers.cluster.joining import Session
from rlbuffers.cluster.served.messages import RequestId
from rlbuffers.core.errors import ClusterError, WaitTimeout
from rlbuffers.replay.storage.lock import STALL_SECONDS

NAMESPACE = "rlbuffers"  # Ray's names are otherwise each job's own
_RESTART_SECONDS = 600.0  # for Ray to find that a node is lost, and for the table to load elsewhere
_NAME_RELEASE_SECONDS = 10.0  # for Ray to free the name of an actor that has ended

# Ray ends an actor once the handle that made it is dropped, but a table lasts as long as the job that serves it.
_kept_actors: set[Any] = set()


class Connection:
    def __init__(self, session: Session, name: str, actor: Any) -> None:
        self.session, self.name, self.actor = session, name, actor
        self._restarts: int | None = None
        self._thread = threading.local()

    @classmethod
    def find(cls, session: Session, name: str, timeout: float) -> Self:
        """A connection to the table that has this name, or that gets it within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while (actor := _find_actor(session, name)) is None:
            if time.monotonic() >= deadline:
                everyone = session.ray.util.list_named_actors(all_namespaces=True)
                names = sorted(each["name"] for each in everyone if each["namespace"] == NAMESPACE)
                raise ClusterError(
                    f"No table is served as {name!r}; the cluster has {names or 'none'}. "
                    "Call rb.serve first, or give connect a timeout= to wait for it."
                )
            time.sleep(0.1)
        return cls(session, name, actor)

    def keep(self) -> None:
        """Have the actor outlive this connection, until `kill`."""
        _kept_actors.add(self.actor)

    def kill(self) -> None:
        """End the actor, and return once its name is free."""
        with contextlib.suppress(ClusterError):
            self.session.ray.kill(self.actor)
            deadline = time.monotonic() + _NAME_RELEASE_SECONDS
            while _find_actor(self.session, self.name) == self.actor and time.monotonic() < deadline:
                time.sleep(0.01)
        _kept_actors.discard(self.actor)

    def new_request_id(self) -> RequestId:
        """A new id for a request. Each thread is a caller of its own."""
        if not hasattr(self._thread, "caller"):
            self._thread.caller, self._thread.numbers = uuid.uuid4().hex, itertools.count()
        return RequestId(self._thread.caller, next(self._thread.numbers))

    def call(
        self, method: str, *arguments: Any, request_id: RequestId | None = None, timeout: float | None = None
    ) -> Any:
        """A call that must not be repeated needs a `request_id`. With a `timeout`, a silent actor ends the wait too."""
        began, lost_since = time.monotonic(), None
        deadline = None if timeout is None or timeout > 1e9 else began + timeout + STALL_SECONDS
        while True:
            ray = self.session.ray
            try:
                pending = self.actor.call.remote(method, request_id, *arguments)
                response = ray.get(pending, timeout=deadline and max(deadline - time.monotonic(), 0.5))
                break
            except ray.exceptions.ActorUnavailableError as error:
                lost_since = lost_since or time.monotonic()
                if time.monotonic() > min(lost_since + _RESTART_SECONDS, deadline or float("inf")):
                    raise self._no_response(began) from error
                time.sleep(0.1)
            except ray.exceptions.GetTimeoutError:
                raise self._no_response(began) from None
            except ray.exceptions.RayError as error:
                raise ClusterError(
                    f"The served table {self.name!r} is gone: it was shut down, the job that served it has ended, or "
                    f"its process was lost and it has no checkpoint=. Ray says: {error}"
                ) from None
        before, self._restarts = self._restarts, max(response.restarts, self._restarts or 0)
        if before is not None and response.restarts > before:
            warnings.warn(
                f"The served table {self.name!r} lost its process, and has gone back to its last checkpoint. What was "
                "written, drawn or updated since then is undone.",
                RuntimeWarning,
                stacklevel=3,
            )
        if response.error is not None:
            raise response.error
        return response.value

    def cancel(self, request_id: RequestId) -> None:
        """Keep a write that its caller has given up on from being stored later."""
        if self.session.is_joined:
            self.actor.call.remote("cancel", None, request_id)

    def _no_response(self, began: float) -> WaitTimeout:
        return WaitTimeout(
            f"The served table {self.name!r} has not answered for {time.monotonic() - began:.0f} s: it is saving, "
            "stopped or out of reach. The call may have taken effect."
        )


def _find_actor(session: Session, name: str) -> Any:
    ray = session.ray
    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None
