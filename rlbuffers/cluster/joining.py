"""Joining the user's Ray cluster. Nothing here starts one."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rlbuffers.core.errors import ConfigError, RLBuffersError, require
from rlbuffers.core.text import describe

_CONNECTING = 4.0  # seconds for the head to accept a connection
_ATTEMPTS = "RAY_gcs_server_port_wait_time_s"  # Ray reads it as the number of tries to reach the head; 20 by default
_START_ONE = "Start one with `ray start --head`, or name yours in address= or RAY_ADDRESS."
_joining = threading.Lock()


class ClusterError(RLBuffersError):
    """There is no Ray cluster to join, it refuses this process or lacks resources, or a served table is gone."""


class Session:
    """This process's connection to a cluster. After `ray.shutdown()`, almost any call to Ray would start a new
    head, so every use goes through `ray`."""

    def __init__(self, address: str | None = None) -> None:
        if address is not None and not (isinstance(address, str) and address):
            raise ConfigError(f"address must be the head's 'host:port', or None, got {describe(address)}.")
        self._ray: Any = require("ray", "ray")
        with _joining:
            if not self._ray.is_initialized():
                _join(self._ray, address)
                address = None
        context = self._ray.get_runtime_context()
        if address not in (None, "auto") and _resolved(address) != context.gcs_address:
            raise ConfigError(
                f"address is {address!r}, but this process has joined {context.gcs_address}. Leave it out."
            )
        self.node: str = context.get_node_id()  # that this process is on
        # Each `ray.init` gives the worker a new `node`. Asking the context instead is slow.
        self._worker, self._joined, self._pid = context.worker, context.worker.node, os.getpid()

    @property
    def ray(self) -> Any:
        if not self._worker.connected or self._worker.node is not self._joined or self._pid != os.getpid():
            raise ClusterError("This process has left the Ray cluster, by ray.shutdown() or a fork. Join it again.")
        return self._ray

    def nodes(self) -> list[dict[str, float]]:
        """The resources of each live node."""
        return [node["Resources"] for node in self.ray.nodes() if node["Alive"]]


def import_paths() -> list[str]:
    return [os.path.abspath(path) for path in sys.path]


def adopt_paths(paths: Sequence[str]) -> None:
    """In an actor, find the caller's own modules wherever this node has them at the same paths. They come last, since
    Ray's runtime environment has the first say."""
    sys.path += [path for path in paths if path not in sys.path and os.path.exists(path)]


def _join(ray: Any, address: str | None) -> None:
    wanted = os.environ.get("RAY_ADDRESS") or "auto" if address in (None, "auto") else address
    if wanted == "local" or "://" in str(wanted):
        raise ConfigError(f"The Ray address is {wanted!r}, but must be a running head's 'host:port'. {_START_ONE}")
    head = _resolved(str(wanted))
    host, _, port = head.rpartition(":")
    try:  # Ray itself would try for minutes
        socket.create_connection((host.strip("[]"), int(port)), _CONNECTING).close()
    except (OSError, ValueError, OverflowError) as error:
        raise ClusterError(f"No Ray cluster answers at {head}: {error}. {_START_ONE}") from None
    try:
        with _undisturbed():
            ray.init(address=head, logging_level="WARNING")
    except Exception as error:
        ray.shutdown()
        if isinstance(error, ray.exceptions.AuthenticationError):
            raise ClusterError(f"The Ray cluster at {head} did not accept this process's token. {error}") from None
        cause = str(error.__cause__ or error).strip()
        cause = cause.splitlines()[-1] if "Traceback" in cause else cause
        raise ClusterError(
            f"The Ray cluster at {head} could not be joined: {cause} Check that this is the head's "
            "own port, that this machine is one of its nodes, and that all have the same Ray and Python."
        ) from error


def _resolved(address: str) -> str:
    from ray._private.services import canonicalize_bootstrap_address, find_gcs_addresses

    find_gcs_addresses.cache_clear()
    try:
        return str(canonicalize_bootstrap_address(address))
    except ConnectionError:
        raise ClusterError(f"No Ray cluster is running on this machine. {_START_ONE}") from None
    except (ValueError, OSError) as error:
        raise ConfigError(f"The Ray address {address!r} is not a head's 'host:port': {error}.") from None


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Have `ray.init` try once, and leave SIGTERM to the handler that the program has set."""
    handler, ours = signal.getsignal(signal.SIGTERM), _ATTEMPTS not in os.environ
    os.environ.setdefault(_ATTEMPTS, "1")
    try:
        yield
    finally:
        if ours:
            del os.environ[_ATTEMPTS]
        if handler not in (None, signal.SIG_DFL) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
