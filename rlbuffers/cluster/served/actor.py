"""The actor that holds a served table. One event loop does all its work, so a waiting request holds up no other."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import math
import pickle
import time
import traceback
import warnings
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.cluster.joining import adopt_paths
from rlbuffers.cluster.served.checkpoints import Checkpoint, LastWrite, ServerState
from rlbuffers.cluster.served.keys import KeyMap
from rlbuffers.cluster.served.messages import (
    ActorSettings,
    ClientOptions,
    PackedBatch,
    RequestId,
    Response,
    Retry,
    TableDescription,
    apply_options,
)
from rlbuffers.cluster.served.writes import Write, writes_for
from rlbuffers.cluster.wire import Wire
from rlbuffers.core.errors import ClusterError, MissingKey, RLBuffersError, RowsTimeout, WaitTimeout
from rlbuffers.core.text import format_bytes
from rlbuffers.core.tree import ArrayTree, leaves
from rlbuffers.replay.drawn import Drawn
from rlbuffers.replay.storage.header import CLEARED, CLOSED
from rlbuffers.replay.storage.packing import trimmed_layout, trimmed_widths
from rlbuffers.replay.views import Windows
from rlbuffers.sampling.worker_groups import log
from rlbuffers.workers.pickling import dumps

_POLL_SECONDS = 0.25  # other processes can change a table in a file, and wake nobody here
_MAX_CALLERS = 16_384  # callers whose last response is kept


@dataclass(eq=False)
class _Request:
    number: int
    response: asyncio.Future[Response] | None = None
    cancelled: bool = False


class TableActor:
    """A client's request "name" is carried out by `_do_name`."""

    def __init__(self, settings: ActorSettings) -> None:
        self._settings = settings
        self._checkpoint = Checkpoint(settings.checkpoint) if settings.checkpoint else None
        self._opened, self._changed = asyncio.Event(), asyncio.Event()
        self._table: Any = None
        self._failure = ""
        self._key_map = KeyMap()
        self._requests: OrderedDict[str, _Request] = OrderedDict()
        self._last_writes: OrderedDict[str, LastWrite] = OrderedDict()
        self._waiting: deque[_Request] = deque()  # the writes that wait to be admitted, in order of arrival
        self._pending = self._peak_pending = 0  # bytes of the writes that have been admitted and not yet stored
        self._blocked: dict[int, str] = {}  # why each admitted write is blocked, by the id of its request
        self._unsaved, self._save_error = False, ""
        self._saver: asyncio.Task[None] | None = None
        adopt_paths(settings.paths)
        if self._checkpoint and _is_a_restart():
            self._restore(self._checkpoint)

    def _restore(self, checkpoint: Checkpoint) -> None:
        try:
            table, state = checkpoint.restore(self._settings.identity, pickle.loads(self._settings.arguments))
            self._key_map, self._last_writes = state.key_map, OrderedDict(state.last_writes)
            table._header[CLOSED] = int(state.closed)
            self._set_table(table)
        except Exception as error:
            self._failure = (
                f"The table's process was lost, and it cannot come back from {checkpoint.folder}: {error} "
                "Keep the checkpoint in a folder that every node can reach."
            )
        self._opened.set()

    def _set_table(self, table: Any) -> None:
        self._table, self._writes = table, writes_for(table.kind, table.schema)
        self._layout = table._allocator.layout
        self._wire, self._row_rank = Wire(self._layout), len(leaves(self._layout)[0].shape)

    async def call(self, method: str, request_id: RequestId | None, *arguments: Any) -> Response:
        """Handle any request. A request with a `request_id` is carried out once, however often it comes."""
        if method != "open":
            await self._opened.wait()
            if self._checkpoint and self._saver is None:
                self._saver = asyncio.create_task(self._save_periodically())
        if request_id is None:
            return await self._respond(method, arguments)
        request = self._register(request_id)
        if request.cancelled and request.response is None:
            return Response(self._key_map.restarts, Retry())
        if request.response is None:
            arguments = (request_id.caller, request, *arguments) if method == "write" else arguments
            request.response = asyncio.ensure_future(self._respond(method, arguments))
        return await request.response

    def _register(self, request_id: RequestId) -> _Request:
        caller, number = request_id
        known = self._requests.get(caller)
        if known is not None and known.number >= number:
            return known if known.number == number else _Request(number, cancelled=True)
        if known is not None:
            known.cancelled = True
        _record_latest(self._requests, caller, request := _Request(number))
        return request

    async def _respond(self, method: str, arguments: tuple[Any, ...]) -> Response:
        try:
            if self._failure and method != "shutdown":
                raise ClusterError(self._failure)
            value = await getattr(self, f"_do_{method}")(*arguments)
        except RLBuffersError as error:
            return Response(self._key_map.restarts, None, copy.copy(error))  # without the frames, which hold the batch
        except Exception as error:
            trace = "".join(traceback.format_exception(error)).rstrip()
            problem = ClusterError(f"The table's process raised {type(error).__name__}: {error}\n\n{trace}")
            return Response(self._key_map.restarts, None, problem)
        return Response(self._key_map.restarts, value)

    # Writing.

    async def _do_write(
        self, writer: str, request: _Request, write: Write | list[Any], size: int, timeout: Any
    ) -> np.ndarray | Retry:
        """A list holds a reference to the batch, which then stays on its writer's node until there is room here."""
        if (last := self._last_writes.get(writer)) and last.number == request.number:  # only the response was lost
            return last.keys
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if not await self._admit(request, size, isinstance(write, list), deadline, timeout):
            return Retry()
        self._pending += size
        self._peak_pending = max(self._peak_pending, self._pending)
        try:
            insert = self._writes.unpacked(await write[0] if isinstance(write, list) else write)
            while not request.cancelled:
                try:
                    keys = self._key_map.to_client(insert(self._table))
                except WaitTimeout as error:
                    self._blocked[id(request)] = _reason(error)
                else:
                    if self._checkpoint:
                        _record_latest(self._last_writes, writer, LastWrite(request.number, keys))
                    self._unsaved = True
                    return keys
                if time.monotonic() >= deadline:
                    raise WaitTimeout(f"Timed out after {timeout:g} s. {self._blocked[id(request)]}")
                await self._wait_for_change(deadline)
            return Retry()
        finally:
            self._pending -= size
            self._blocked.pop(id(request), None)
            self._wake()

    async def _admit(self, request: _Request, size: int, may_wait: bool, deadline: float, timeout: Any) -> bool:
        limit, waiting = self._settings.max_pending_bytes, self._waiting
        waiting.append(request)
        waited = False
        try:
            while waiting[0] is not request or (self._pending and self._pending + size > limit):
                if request.cancelled or not may_wait:
                    return False
                if self._blocked and time.monotonic() >= deadline:  # otherwise the others are only in transit
                    raise WaitTimeout(
                        f"Timed out after {timeout:g} s, behind {format_bytes(self._pending)} of other writers' "
                        f"batches; max_pending_bytes is {format_bytes(limit)}. {next(iter(self._blocked.values()))}"
                    )
                waited = True
                await self._wait_for_change(deadline if self._blocked else math.inf)
            return True
        finally:
            waiting.remove(request)
            if waited:
                self._wake()

    async def _do_cancel(self, request_id: RequestId) -> None:
        self._register(request_id).cancelled = True
        self._wake()

    async def _do_update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> int:
        self._unsaved = True
        return self._table.update_priorities(self._key_map.to_table(keys), priorities)

    async def _do_update(self, keys: np.ndarray, columns: dict[int, np.ndarray]) -> int:
        self._unsaved = True
        return self._table._locked(self._table._update, self._key_map.to_table(keys), columns)

    async def _do_clear(self) -> int:
        await self._do_change("clear")
        return self._cleared()

    def _cleared(self) -> int:
        return int(self._key_map.to_client(np.array(self._table._header[CLEARED])))

    async def _do_change(self, method: str, *arguments: Any) -> None:
        getattr(self._table, method)(*arguments)
        self._unsaved = True
        self._wake()

    # Reading.

    async def _do_sample(self, n: int, options: ClientOptions, wait_seconds: float | None, trim: bool) -> Drawn | Retry:
        """No draw follows a wait, since the reader may have gone by then. `wait_seconds` is None for no wait."""
        try:
            with self._client_options(options):
                drawn = self._table.sample(n, trim=trim, timeout=None if wait_seconds is None else 0)
        except RowsTimeout as error:
            await self._wait_for_change(time.monotonic() + (wait_seconds or 0))
            return Retry(_reason(error))
        self._unsaved = True
        self._wake()
        return drawn._replace(data=self._packed(drawn.data, trim), keys=self._key_map.to_client(drawn.keys))

    async def _do_get(self, keys: np.ndarray, options: ClientOptions, trim: bool) -> PackedBatch:
        own = self._key_map.to_table(keys)
        try:
            with self._client_options(options):
                return self._packed(self._table.get(own, trim=trim), trim)
        except MissingKey:
            raise MissingKey(
                f"The key {keys[~np.isin(own, self._table.keys())][0]} is not among the table's keys(): its row was "
                "evicted, lost in a restart or never stored, or the view cannot draw it."
            ) from None

    @contextlib.contextmanager
    def _client_options(self, options: ClientOptions) -> Iterator[None]:
        """One client's `beta` or `gamma`, which no later client and no checkpoint may inherit. Do not await in it."""
        before = apply_options(self._table, options)
        try:
            yield
        finally:
            apply_options(self._table, before)

    def _packed(self, data: ArrayTree, trimmed: bool) -> PackedBatch:
        if isinstance(view := getattr(self._table, "view", None), Windows) and view.keys:
            data.step_key[...] = self._key_map.to_client(data.step_key)
        arrays, widths = leaves(data), trimmed_widths(self._layout, [data]) if trimmed else None
        wire = Wire(trimmed_layout(self._layout, widths)) if widths else self._wire
        rank = arrays[0].ndim - self._row_rank  # `get` takes keys of any shape
        return PackedBatch(wire.pack(arrays), [array.shape[:rank] for array in arrays], widths, self._cleared())

    async def _do_may_draw_ahead(self) -> bool:
        return self._table._may_draw_ahead()

    async def _do_put_back(self, keys: np.ndarray) -> None:
        own = self._key_map.to_table(keys)
        await self._do_change("_put_back", own[own >= 0])

    async def _do_keys(self) -> np.ndarray:
        return self._key_map.to_client(self._table.keys())

    async def _do_len(self) -> int:
        return len(self._table)

    async def _do_stats(self) -> dict[str, Any]:
        return {
            **self._table.stats(),
            "pending_bytes": self._pending,
            "peak_pending_bytes": self._peak_pending,
            "waiting_writers": len(self._waiting) + len(self._blocked),
            "restarts": self._key_map.restarts,
            "checkpoint_error": self._save_error,
        }

    # Opening, saving and closing.

    async def _do_open(self, factory: bytes, *contents: Any) -> None:
        if self._opened.is_set():
            return
        try:
            table = pickle.loads(factory)(*contents)
            if self._checkpoint:
                table, self._key_map = self._checkpoint.begin(table)
            self._set_table(table)
            self._save()
        except Exception as error:
            self._failure = f"The table could not be served: {error}"
            raise
        finally:
            self._opened.set()

    async def _do_describe(self) -> bytes:
        table, time_axes = self._table, self._table._batch_shape(1, None)[:-1]
        return dumps(TableDescription(self._settings.identity, table.kind, table._arguments(), self._layout, time_axes))

    async def _do_save(self, folder: str, options: ClientOptions) -> None:
        if self._checkpoint and self._checkpoint.folder.resolve() == Path(folder).resolve():
            self._save()
            return
        with self._client_options(options):
            self._table.save(folder)

    async def _do_checkpoint(self) -> None:
        if not self._checkpoint:
            raise ClusterError("This table has no checkpoint folder. Give rb.serve a checkpoint=, or call save.")
        self._save()

    async def _do_close(self) -> None:
        self._table._header[CLOSED] = 1
        self._table._memory.flush()
        self._wake()
        self._save()

    async def _do_shutdown(self) -> None:
        if not self._failure:
            await self._do_close()
            await asyncio.sleep(0.01)  # for the waits to end
            self._failure = "The table has been shut down."
        if self._checkpoint:
            self._checkpoint.release()

    def _save(self) -> None:
        if self._checkpoint:
            state = ServerState(
                self._settings.identity, self._key_map, self._last_writes, bool(self._table._header[CLOSED])
            )
            self._checkpoint.save(self._table, state)
            self._unsaved, self._save_error = False, ""

    async def _save_periodically(self) -> None:
        while True:
            await asyncio.sleep(self._settings.checkpoint_seconds)
            try:
                if self._unsaved and not self._failure:
                    self._save()
            except Exception as error:  # the earlier checkpoint is whole, and the table still works
                self._save_error = str(error)
                log.warning("A served table could not write its checkpoint. %s", error)

    # Waiting.

    def _wake(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _wait_for_change(self, deadline: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(deadline - time.monotonic(), _POLL_SECONDS)):
                await self._changed.wait()


def _is_a_restart() -> bool:
    import ray

    with warnings.catch_warnings(record=True):  # Ray warns about its own use of something deprecated
        return ray.get_runtime_context().was_current_actor_reconstructed


def _record_latest(latest: OrderedDict[str, Any], caller: str, value: Any) -> None:
    latest[caller] = value
    latest.move_to_end(caller)
    if len(latest) > _MAX_CALLERS:
        latest.popitem(last=False)


def _reason(error: Exception) -> str:
    return str(error).removeprefix("Timed out after 0 s. ")
