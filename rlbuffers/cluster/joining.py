"""Joining the user's Ray cluster. Nothing here starts one."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType

import psutil

from rlbuffers.core.checks import require
from rlbuffers.core.errors import ClusterError, ConfigError
from rlbuffers.core.text import describe

_CONNECTING = 4.0  # seconds for the head to accept a connection and to answer on it
_RETRIES_VARIABLE = "RAY_gcs_server_port_wait_time_s"  # for Ray, the tries to reach the head; 20 by default
# A head speaks gRPC, so it answers HTTP/2's preface with a frame of settings, whose fourth byte is 4.
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_HOW_TO_START = "Start one with `ray start --head`, or name yours in address= or RAY_ADDRESS."
_NO_LOCAL_CLUSTER = f"No Ray cluster is running on this machine. {_HOW_TO_START}"
_join_lock = threading.Lock()


class Session:
    """This process's connection to a cluster. After `ray.shutdown()`, almost any call to Ray would start a new
    head, so every use goes through the property `ray`."""

    def __init__(self, address: str | None = None) -> None:
        if address is not None and not (isinstance(address, str) and address):
            raise ConfigError(f"address must be the head's 'host:port', or None, got {describe(address)}.")
        self._ray: ModuleType = require("ray", "ray")
        with _join_lock:
            if not self._ray.is_initialized():
                _join(self._ray, address)
                address = None
        context = self._ray.get_runtime_context()
        if address not in (None, "auto") and _resolved(address) != context.gcs_address:
            raise ConfigError(
                f"address is {address!r}, but this process has joined {context.gcs_address}. Leave it out."
            )
        self.node: str = context.get_node_id()  # the id of the node that this process is on
        self._context, self._job, self._pid = context, context.get_job_id(), os.getpid()

    @property
    def is_joined(self) -> bool:
        """Each `ray.init` begins another job, and another cluster has other nodes."""
        if self._pid != os.getpid() or not self._ray.is_initialized():
            return False
        return (self._context.get_job_id(), self._context.get_node_id()) == (self._job, self.node)

    def check_joined(self) -> None:
        if not self.is_joined:
            raise ClusterError("This process has left the Ray cluster, by ray.shutdown() or a fork. Join it again.")

    @property
    def ray(self) -> ModuleType:
        self.check_joined()
        return self._ray

    def nodes(self) -> list[dict[str, float]]:
        """The resources of each live node."""
        return [node["Resources"] for node in self.ray.nodes() if node["Alive"]]


def import_paths() -> list[str]:
    """In the caller, for `adopt_paths`."""
    return [os.path.abspath(path) for path in sys.path]


def adopt_paths(paths: Sequence[str]) -> None:
    """In an actor, find the caller's own modules wherever this node has them at the same paths. Those paths come
    last, so that Ray's runtime environment takes precedence."""
    sys.path += [path for path in paths if path not in sys.path and os.path.exists(path)]


def _join(ray: ModuleType, address: str | None) -> None:
    wanted = (os.environ.get("RAY_ADDRESS") or "auto") if address is None or address == "auto" else address
    if (head := _resolved(wanted)) != "auto":  # Ray itself would take a minute or more over either fault
        _check_head(head)
        _check_node(head)
    try:
        with _one_try_keeping_sigterm():
            ray.init(address=head, logging_level="WARNING")
    except Exception as error:
        ray.shutdown()
        place = "on this machine" if head == "auto" else f"at {head}"
        if isinstance(error, ray.exceptions.AuthenticationError):
            raise ClusterError(f"The Ray cluster {place} did not accept this process's token. {error}") from None
        if head == "auto" and isinstance(error, ConnectionError):
            raise ClusterError(_NO_LOCAL_CLUSTER) from error
        cause = str(error.__cause__ or error).strip()
        cause = cause.splitlines()[-1] if "Traceback" in cause else cause
        raise ClusterError(
            f"The Ray cluster {place} could not be joined: {cause} Check that this is the head's "
            "own port, that this machine is one of its nodes, and that all have the same Ray and Python."
        ) from error


def _resolved(address: str) -> str:
    """The "host:port" that Ray would use, for "auto" and "localhost" too.

    Ray has no public function for this. Where its private functions have changed, the address stays as it is:
    `ray.init` resolves it all the same, and only takes longer to refuse a head that is gone.
    """
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and "://" not in host and port.isdecimal() and int(port) < 1 << 16):
        raise ConfigError(f"The Ray address is {address!r}, but must be a running head's 'host:port'. {_HOW_TO_START}")
    try:
        from ray._private.services import canonicalize_bootstrap_address, find_gcs_addresses

        find_gcs_addresses.cache_clear()
        return str(canonicalize_bootstrap_address(address))
    except ConnectionError:
        raise ClusterError(_NO_LOCAL_CLUSTER) from None
    except (ImportError, AttributeError, TypeError):
        return address
    except (ValueError, OSError) as error:
        raise ConfigError(f"The Ray address {address!r} is not a head's 'host:port': {error}.") from None


def _check_head(head: str) -> None:
    """Refuse an address at which nothing listens, or a program that is no gRPC server."""
    host, _, port = head.rpartition(":")
    try:
        connection = socket.create_connection((host.strip("[]"), int(port)), _CONNECTING)
    except (OSError, ValueError) as error:
        raise ClusterError(f"No Ray cluster answers at {head}: {error}. {_HOW_TO_START}") from None
    with connection, connection.makefile("rb") as reply:
        if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):  # such a head answers nothing in the clear
            return
        with contextlib.suppress(OSError):
            connection.sendall(_HTTP2_PREFACE)
            if reply.read(4)[3:] == b"\4":
                return
    raise ClusterError(
        f"A program listens at {head}, but does not answer as a Ray head does. Give the port of `ray start --head`, "
        "and not the dashboard's. For a cluster with TLS, set RAY_USE_TLS=1."
    )


def _check_node(head: str) -> None:
    """Refuse a machine that is no node. Ray, too, looks for a node's raylet among the processes."""
    if not any("raylet" in (process.info["name"] or "") for process in psutil.process_iter(["name"])):
        raise ClusterError(
            f"This machine is not a node of the Ray cluster at {head}. Run the program on one that is, or first run "
            f"`ray start --address={head}` here, with --num-cpus=0 if it should take no work."
        )


@contextlib.contextmanager
def _one_try_keeping_sigterm() -> Iterator[None]:
    """Have `ray.init` try once, and leave SIGTERM to the handler that the program has set."""
    handler, was_unset = signal.getsignal(signal.SIGTERM), _RETRIES_VARIABLE not in os.environ
    os.environ.setdefault(_RETRIES_VARIABLE, "1")
    try:
        yield
    finally:
        if was_unset:
            del os.environ[_RETRIES_VARIABLE]
        if handler not in (None, signal.SIG_DFL) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
