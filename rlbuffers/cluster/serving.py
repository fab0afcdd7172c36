"""`serve` and `connect`: a table in a named actor."""

from __future__ import annotations

import os
import uuid
from functools import partial
from typing import Any

from rlbuffers.cluster.joining import Session, import_paths
from rlbuffers.cluster.served.client import absolute, client_for
from rlbuffers.cluster.served.connection import NAMESPACE, Connection
from rlbuffers.cluster.served.messages import ActorSettings
from rlbuffers.core.checks import real_number, switched_on, whole_number
from rlbuffers.core.errors import ClusterError, ConfigError
from rlbuffers.core.text import describe
from rlbuffers.replay.files.mapped import FileMemory
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.settings import Seed
from rlbuffers.replay.storage.header import END
from rlbuffers.replay.table import Table
from rlbuffers.workers.pickling import dumps

_MAX_CONCURRENT_CALLS = 100_000  # with fewer, blocked writers would keep the readers out


def serve(
    table: Table | Replay,
    name: str | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60.0,
    max_pending_bytes: int = 256 << 20,
    node: str | None = None,
    detached: bool = False,
    address: str | None = None,
) -> Any:
    """Put a copy of a table in an actor on the running Ray cluster, and return a client with the table's methods.

    Args:
        table: a `Table` or a `Replay`, which may hold rows already.
        name: what `connect` finds the table by. By default a new name is made, and found in `client.name`.
        checkpoint: a folder to which the table saves itself every `checkpoint_seconds`, and from which it comes back
            when its process or node is lost. An empty table goes on from what the folder holds.
        max_pending_bytes: the most that the actor holds of batches that wait for room. Others stay with their writers.
        node: the IP address or the id of the node to run on; by default, the caller's.
        detached: outlive the caller's process, until a client calls `shutdown`.
        address: the head's "host:port", if this process has not joined a cluster yet and Ray cannot find it.

    The actor reserves no CPU, and uses up to one. The folders of `save`, `checkpoint` and `path` are on its node, and a
    table with `path` takes no `checkpoint`. It compresses in the actor, so rows cross the network at full size.

    The writer checks and packs its batch. Batches beyond `max_pending_bytes` are let in by order of arrival, and a
    single larger batch is let in alone. A call that waits holds up no other, and a write that times out or is
    interrupted while it waits is not stored. A call that meets a broken connection is repeated, but an insert or a draw
    from a queue takes effect once. With a `timeout`, an actor that is silent for 30 s beyond it raises `WaitTimeout`,
    and the call may have taken effect.

    `beta`, `selector.replace` and `view.gamma` are each client's own. `connect` and a checkpoint have the values that
    the table was served with, while `save` and a pickled client keep that client's. Leaving a `with` block closes the
    table for the client that `serve` returned, and for any other only ends that client. A client learns of another's
    `clear` with its next draw, so `batches` may first yield up to `prefetch` old ones.

    A checkpoint is written at the start, periodically if the table has changed, and on `close` and `shutdown`. Calls
    wait while the table saves or restarts. After a restart, a queue gives again what it had given since the save, and
    an insert that the crash cut off is stored once. Keys are not reused: they jump by a multiple of 2^48. The folder
    refuses a table with other rows, and a second table. To change the capacity or other options, serve `rb.load(folder,
    capacity=...)` on it.

    With a Ray cluster running:

        client = rb.serve(rb.Table({"x": rb.Array((3,))}, 1000), "rows")
        client.add({"x": [1, 2, 3]})
    """
    from rlbuffers.cluster.served.actor import TableActor  # with asyncio, which no sampler's worker should pay for

    detached = switched_on("detached", detached)
    if type(table) not in (Table, Replay):
        raise ConfigError(f"serve takes an rb.Table or an rb.Replay, and no subclass of them, got {describe(table)}.")
    identity, in_file = uuid.uuid4().hex, isinstance(table._memory, FileMemory)
    name = f"table-{identity[:12]}" if name is None else _checked_name(name)
    if in_file and checkpoint is not None:
        raise ConfigError("A table with path= is in its file already, and takes no checkpoint. Leave one of them out.")
    settings = ActorSettings(
        identity,
        import_paths(),
        _pickled(table._arguments()),
        None if checkpoint is None else absolute("checkpoint", checkpoint),
        real_number("checkpoint_seconds", checkpoint_seconds, 0.01),
        whole_number("max_pending_bytes", max_pending_bytes),
    )
    session = Session(address)
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    options = {
        "name": name,
        "namespace": NAMESPACE,
        "num_cpus": 0,
        "memory": 1,  # Ray puts an actor that asks for nothing on a node at random, whichever it prefers
        "max_concurrency": _MAX_CONCURRENT_CALLS,
        "max_restarts": 0 if checkpoint is None else -1,
        "lifetime": "detached" if detached else None,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(_node_id(session, node), soft=checkpoint is not None),
        "enable_task_events": False,
    }
    try:
        connection = Connection(session, name, session.ray.remote(TableActor).options(**options).remote(settings))
    except session.ray.exceptions.ActorAlreadyExistsError:
        raise ConfigError(
            f"A table is served as {name!r} already. Use it with rb.connect({name!r}), end it with that client's "
            "shutdown(), or give another name."
        ) from None
    try:
        connection.call("open", *_table_factory(table, in_file))
        connection.keep()
        return client_for(connection, is_owner=True)
    except BaseException:
        connection.kill()
        raise


def connect(name: str, *, timeout: float = 0.0, address: str | None = None) -> Any:
    """A client of the table that some job serves under this name.

    Args:
        name: what `serve` was given.
        timeout: seconds to wait for the table to appear.
        address: as for `serve`.

    With a Ray cluster running:

        batch = rb.connect("rows", timeout=60).sample(256)
    """
    name, timeout = _checked_name(name), real_number("timeout", timeout)
    return client_for(Connection.find(Session(address), name, timeout))


def _table_factory(table: Table | Replay, in_file: bool) -> tuple[Any, ...]:
    """A pickled function that makes the table in the actor, and its arguments. An empty table's memory stays here."""
    if not in_file and not table._header[END]:
        arguments = table._arguments()
        return (_pickled(partial(type(table), **{**arguments, "seed": Seed(arguments["seed"])})),)
    make, (*arguments, contents) = table.__reduce__()
    return _pickled(partial(make, *arguments)), os.path.abspath(contents) if in_file else contents


def _pickled(value: Any) -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        raise ConfigError(f"The table's schema, selector and view must be pickled, but cannot: {error}") from error


def _node_id(session: Session, node: Any) -> str:
    if node is None:
        return session.node
    nodes = {each["NodeID"]: each["NodeManagerAddress"] for each in session.ray.nodes() if each["Alive"]}
    if not (found := [identity for identity, address in nodes.items() if node in (identity, address)]):
        raise ClusterError(f"The cluster has no live node {node!r}. Its nodes are at {sorted(nodes.values())}.")
    return found[0]


def _checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"name must be a string that is not empty, got {describe(name)}.")
    return name
