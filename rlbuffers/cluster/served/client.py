"""The clients of a served table, which have a `Table`'s or a `Replay`'s methods."""

from __future__ import annotations

import contextlib
import os
import pickle
import time
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers.cluster.joining import Session
from rlbuffers.cluster.served.connection import Connection
from rlbuffers.cluster.served.messages import ClientOptions, PackedBatch, Retry, TableDescription, apply_options
from rlbuffers.cluster.served.writes import Write, writes_for
from rlbuffers.cluster.wire import Wire, array_bytes
from rlbuffers.core.checks import switched_on, whole_number
from rlbuffers.core.errors import ClusterError, ConfigError, RowsTimeout, TableClosed
from rlbuffers.core.tree import ArrayTree, Columns
from rlbuffers.replay.base import BaseTable
from rlbuffers.replay.drawn import Drawn
from rlbuffers.replay.episodes.frame_stacks import FrameStacks
from rlbuffers.replay.episodes.step_batch import StepBatch, StepValidator, stored_schema
from rlbuffers.replay.episodes.streams import SourceName, source_id
from rlbuffers.replay.prefetch import BatchSource
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.selectors import Selector
from rlbuffers.replay.storage.batch_arrays import BatchAllocator
from rlbuffers.replay.storage.packing import trimmed_layout
from rlbuffers.replay.storage.rate_limit import checked_timeout
from rlbuffers.replay.storage.updates import UpdateValidator
from rlbuffers.replay.storage.validate import Validator, as_keys, as_priorities, row_priority
from rlbuffers.replay.table import Table
from rlbuffers.replay.views import observation_rows
from rlbuffers.schema.field import Site
from rlbuffers.schema.record import as_field

_INLINE_BYTES = 1 << 16  # a smaller batch goes with its call, which saves fetching it


class Client(BatchSource[Drawn]):
    """What `rb.serve` and `rb.connect` return. Any thread may use it, and it pickles as a reference to the table."""

    kind: ClassVar[str]

    def __init__(self, connection: Connection, description: TableDescription, is_owner: bool) -> None:
        """`is_owner` says that this is the client that `serve` returned."""
        self._connection, self._is_owner, self._closed = connection, is_owner, False
        self._identity, self._arguments = description.identity, description.arguments
        layout, self._time_axes = description.layout, description.time_axes
        self.name, self.schema, self.capacity = connection.name, self._arguments["schema"], self._arguments["capacity"]
        self.timeout = self._arguments["timeout"]
        self._allocator, self._wire, self._writes = (
            BatchAllocator(layout, observation_rows(self._arguments.get("view"))),
            Wire(layout),
            writes_for(self.kind, self.schema),
        )
        self._site, self._cleared = Site(), 0  # the keys below that were gone at this client's last draw or clear

    @property
    def selector(self) -> Any:
        """This client's copy. What may be changed in it, such as `beta`, holds for this client's draws."""
        return self._arguments["selector"]

    beta = BaseTable.beta
    min_size, samples_per_insert, max_lead, packed_bytes, compress = (
        property(lambda self, name=name: self._arguments.get(name))  # type: ignore[misc]
        for name in ("min_size", "samples_per_insert", "max_lead", "packed_bytes", "compress")
    )

    def _call(self, method: str, *arguments: Any, once: bool = False, timeout: float | None = None) -> Any:
        if self._closed:
            raise TableClosed("The table is closed.")
        request_id = self._connection.new_request_id() if once else None
        timeout = self.timeout if timeout is None else timeout
        try:
            return self._connection.call(method, *arguments, request_id=request_id, timeout=timeout)
        except BaseException:
            if request_id and method == "write":
                self._connection.cancel(request_id)
            raise

    def _timeout(self, timeout: float | None) -> float | None:
        return self.timeout if timeout is None else checked_timeout(timeout)

    # Reading.

    def __len__(self) -> int:
        return self._call("len")

    def sample(
        self, n: int, *, out: Drawn | ArrayTree = None, trim: bool = False, timeout: float | None = None
    ) -> Drawn:
        """Draw `n` rows, as `Table.sample` does."""
        trim = switched_on("trim", trim)
        n, timeout, out_arrays = whole_number("n", n), self._timeout(timeout), None
        if out is not None:
            if trim:
                raise ConfigError("A trimmed batch has shapes of its own, so give either out or trim.")
            out_arrays = self._allocator.accept(out, (*self._time_axes, None if self.selector.may_fall_short else n))
        packed, *beside_data = self._draw(n, trim, timeout)
        if out_arrays is None or out_arrays.batch_shape != packed.leading[-1]:
            return Drawn(self._unpacked(packed), *map(np.array, beside_data))
        self._wire.unpack_into(out_arrays.columns, packed.arrays)
        if type(out) is not Drawn:
            return Drawn(out, *map(np.array, beside_data))
        out.keys[:], out.weights[:], out.probabilities[:] = beside_data
        return out

    def _unpacked(self, packed: PackedBatch) -> ArrayTree:
        wire = Wire(trimmed_layout(self._allocator.layout, packed.widths)) if packed.widths else self._wire
        return wire.assemble(wire.unpack_each(packed.arrays, packed.leading))

    def _draw(self, n: int, trim: bool, timeout: float | None) -> Drawn:
        """A draw whose `data` is still a `PackedBatch`."""
        waits, began = timeout is not None or self.min_size or self.samples_per_insert, time.monotonic()
        once = self.selector.consumes or self.selector.may_fall_short  # a second draw would skip rows
        while True:
            left = float("inf") if timeout is None else max(began + timeout - time.monotonic(), 0)
            arguments = n, self._client_options(), left if waits else None, trim
            drawn = self._call("sample", *arguments, once=once, timeout=timeout)
            if not isinstance(drawn, Retry):
                self._cleared = max(self._cleared, drawn.data.cleared)
                return drawn
            if not left:
                raise RowsTimeout(f"Timed out after {timeout:g} s. {drawn.reason}")

    def _client_options(self) -> ClientOptions:
        parts = {name: self._arguments[name] for name in ("selector", "view") if name in self._arguments}
        return {name: {key: getattr(part, key) for key in part.adjustable} for name, part in parts.items()}

    def _may_draw_ahead(self) -> bool:
        always = type(self.selector).may_draw_ahead is Selector.may_draw_ahead
        return not self.selector.consumes and (always or self._call("may_draw_ahead"))

    def _was_cleared(self, keys: np.ndarray) -> bool:
        return bool(keys[0] < self._cleared)

    def _put_back(self, keys: np.ndarray) -> None:
        try:
            self._call("put_back", keys, once=True)
        except ClusterError as error:  # the table is gone
            raise TableClosed(str(error)) from None

    def keys(self) -> np.ndarray:
        """The keys that can be drawn, oldest first."""
        return np.array(self._call("keys"))

    def get(self, keys: ArrayLike, *, trim: bool = False) -> ArrayTree:
        """The rows with these keys, as `drawn.data` would have them, without drawing."""
        return self._unpacked(self._call("get", as_keys(keys), self._client_options(), switched_on("trim", trim)))

    def stats(self) -> dict[str, Any]:
        """`Table.stats`, with this client's `crops`, and `pending_bytes`, `peak_pending_bytes`, `waiting_writers`,
        `restarts` and `checkpoint_error`."""
        return {**self._call("stats"), "crops": dict(self._site.crops)}

    # Writing.

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> int:
        """Set the priorities of the rows that are still in the table, and return how many keys were theirs."""
        keys = as_keys(keys)
        values = as_priorities(priorities, keys.shape).reshape(-1)
        return self._call("update_priorities", keys.reshape(-1), values if len(values) != 1 else values[0])

    def update(self, keys: ArrayLike, /, **fields: ArrayTree) -> int:
        """Rewrite fields of the rows that are still in the table, as `Table.update` does."""
        keys = as_keys(keys)
        return self._call("update", keys.reshape(-1), self._update_validator.columns(keys.shape, fields), once=True)

    @cached_property
    def _update_validator(self) -> UpdateValidator:
        return (Replay if self.kind == "Replay" else Table)._new_update_validator(self._arguments, self._site)

    def clear(self) -> None:
        """Remove every row, as `Table.clear` does."""
        self._cleared = self._call("clear", once=True)

    def _write(self, write: Write, timeout: float | None) -> np.ndarray:
        size, timeout = array_bytes(write), self._timeout(timeout)

        def send(batch: Any) -> Any:
            return self._call("write", batch, size, timeout, once=True, timeout=timeout)

        keys = send(write) if size < _INLINE_BYTES else Retry()
        while isinstance(keys, Retry):  # in a list, Ray leaves a reference for the actor to fetch once it has room
            keys = send([self._connection.session.ray.put(write)])
        return np.array(keys)

    # Saving and closing.

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Have the table write itself to a folder on its own node, for `rb.load`."""
        self._call("save", absolute("folder", folder), self._client_options(), timeout=float("inf"))

    def checkpoint(self) -> None:
        """Write the checkpoint now. When this returns, a restart keeps all that was stored before it."""
        self._call("checkpoint", timeout=float("inf"))

    def close(self) -> None:
        """End this client, and every wait on the table. Other clients can still read what is left."""
        if not self._closed:
            self._closed = True
            try:
                self._connection.call("close")
            except ClusterError:
                return  # a table that is gone has no waits left to end

    def shutdown(self) -> None:
        """End the table for everyone, after a last checkpoint, and free its memory and its name."""
        self._closed = True
        with contextlib.suppress(ClusterError):
            self._connection.call("shutdown")
        self._connection.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_owner:  # only the owner ends other clients' waits
            self.close()
        self._closed = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _reconnect, (self.name, self._identity, self._client_options())

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"capacity {self.capacity:,}, {self.selector!r}"
        return f"{self.kind} served as {self.name!r}, {state}"


class ServedTable(Client):
    kind = "Table"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._validator = Validator(as_field(self.schema), self._site)

    def add(
        self,
        row: ArrayTree,
        priority: ArrayLike | None = None,
        *,
        priorities: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> int:
        """Store one row, and return its key. Each call crosses the network, so prefer `extend`."""
        return int(self._insert(self._validator.row(row), 1, row_priority(priority, priorities), timeout)[0])

    def extend(
        self, rows: ArrayTree, priorities: ArrayLike | None = None, *, timeout: float | None = None
    ) -> np.ndarray:
        """Store a list of rows, or a batch with one leading axis, and return their keys."""
        count = self._validator.count(rows)
        return self._insert(self._validator.columns(rows, count), count, priorities, timeout)

    def _insert(self, columns: Columns, count: int, priorities: Any, timeout: float | None) -> np.ndarray:
        masses = None if priorities is None else self.selector.masses(as_priorities(priorities, (count,)))
        return self._write(self._writes.packed(columns, count, masses), timeout)


class ServedReplay(Client):
    kind = "Replay"

    # These check what they are given, and end in `_append`.
    extend, add, add_episode = Replay.extend, Replay.add, Replay.add_episode

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        stored = stored_schema(self.schema)
        stacking = (self._arguments[name] for name in ("frame_stack", "stack_axis", "stack_field"))
        self._validator = StepValidator(
            stored, FrameStacks(as_field(stored["observation"], "observation"), *stacking), self._site
        )

    @property
    def view(self) -> Any:
        return self._arguments["view"]

    def _append(
        self,
        batch: StepBatch,
        priorities: Any,
        shape: tuple[int, ...],
        source: int | None,
        index: int | None,
        timeout: float | None,
    ) -> np.ndarray:
        if priorities is not None:
            priorities = as_priorities(priorities, shape).reshape(-1)
            self.selector.masses(priorities)
            priorities = priorities[0] if len(priorities) == 1 else priorities
        if not batch.T * batch.B:
            return np.zeros(shape, np.int64)
        return self._write(self._writes.packed(batch, priorities, shape, source, index), timeout)

    def cut(self, source: SourceName = None) -> None:
        """End the open episodes of a source, or of all, as truncated, so that their last steps can be drawn."""
        source_id(source)  # which checks it
        self._call("change", "cut", source, once=True)

    def note_lost(self, steps: int, episodes: int = 0) -> None:
        """Count recorded steps whose outcome is unknown, as `Replay.note_lost` does."""
        self._call("change", "note_lost", steps, episodes, once=True)


def client_for(connection: Connection, is_owner: bool = False) -> Client:
    description: TableDescription = pickle.loads(connection.call("describe"))
    return (ServedReplay if description.kind == "Replay" else ServedTable)(connection, description, is_owner)


def _reconnect(name: str, identity: str, options: ClientOptions) -> Client:
    """Unpickle a client."""
    client = client_for(Connection.find(Session(), name, 0))
    if client._identity != identity:
        raise ClusterError(f"The table that was served as {name!r} is gone, and another has its name.")
    apply_options(client, options)
    return client


def absolute(name: str, folder: Any) -> str:
    """A folder's absolute path, since the table's process has another working directory."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ConfigError(f"{name} must be the path of a folder, got {folder!r}.")
    return os.path.abspath(os.path.expanduser(folder))
