"""The actor that holds a served table. One event loop does all its work, so a call that waits holds up no other."""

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
from rlbuffers.cluster.served.checkpoints import Checkpoint, Notes
from rlbuffers.cluster.served.keys import Lives
from rlbuffers.cluster.served.messages import Adjusted, Again, Answer, Description, Settings, Ticket, adjust
from rlbuffers.cluster.served.writes import Write, writes_for
from rlbuffers.cluster.wire import Wire
from rlbuffers.core.errors import ClusterError, MissingKey, RLBuffersError, RowsTimeout, WaitTimeout
from rlbuffers.core.text import format_bytes
from rlbuffers.core.tree import leaves
from rlbuffers.replay.storage.header import CLOSED
from rlbuffers.sampling.pickling import dumps
from rlbuffers.sampling.workers.restarts import log

_LOOK_AGAIN = 0.25  # seconds: other processes can change a table in a file, and wake nobody here
_REMEMBERED = 16_384  # callers whose last answer is kept


@dataclass(eq=False)
class _Call:
    number: int
    answer: asyncio.Future[Answer] | None = None
    withdrawn: bool = False


class TableActor:
    """A client's request "name" is carried out by `_do_name`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._checkpoint = Checkpoint(settings.checkpoint) if settings.checkpoint else None
        self._opened, self._changed = asyncio.Event(), asyncio.Event()
        self._table: Any = None
        self._fault = ""
        self._lives = Lives()
        self._calls: OrderedDict[str, _Call] = OrderedDict()
        self._written: OrderedDict[str, tuple[int, np.ndarray]] = OrderedDict()
        self._waiting: deque[_Call] = deque()  # the writes that wait to be let in, in order of batch
        self._pending = self._peak = 0  # bytes of the writes that have been let in and not yet stored
        self._blocked: dict[int, str] = {}  # what each of those waits for, if it does
        self._unsaved, self._save_error = False, ""
        self._saver: asyncio.Task[None] | None = None
        adopt_paths(settings.paths)
        if self._checkpoint and _is_a_restart():
            self._come_back(self._checkpoint)

    def _come_back(self, checkpoint: Checkpoint) -> None:
        try:
            self._classes = pickle.loads(self._settings.arguments)
            table, notes = checkpoint.restore(self._settings.identity)
            self._lives, self._written = notes.lives, OrderedDict(notes.written)
            table._header[CLOSED] = int(notes.closed)
            self._take(table)
        except Exception as error:
            self._fault = (
                f"The table's process was lost, and it cannot come back from {checkpoint.folder}: {error} "
                "Keep the checkpoint in a folder that every node can reach."
            )
        self._opened.set()

    def _take(self, table: Any) -> None:
        self._table, self._writes = table, writes_for(table.kind, table.schema)
        self._layout = table._allocator.layout
        self._wire, self._row_rank = Wire(self._layout), len(leaves(self._layout)[0].shape)

    async def call(self, method: str, ticket: Ticket | None, *arguments: Any) -> Answer:
        """Every request. One with a `ticket` is carried out once, however often it comes."""
        if method != "open":
            await self._opened.wait()
            if self._checkpoint and self._saver is None:
                self._saver = asyncio.create_task(self._keep_saving())
        if ticket is None:
            return await self._answer(method, arguments)
        call = self._entry(ticket)
        if call.withdrawn and call.answer is None:
            return Answer(self._lives.count, Again())
        if call.answer is None:
            arguments = (ticket[0], call, *arguments) if method == "write" else arguments
            call.answer = asyncio.ensure_future(self._answer(method, arguments))
        return await call.answer

    def _entry(self, ticket: Ticket) -> _Call:
        caller, number = ticket
        known = self._calls.get(caller)
        if known is not None and known.number >= number:
            return known if known.number == number else _Call(number, withdrawn=True)
        if known is not None:
            known.withdrawn = True
        _remember(self._calls, caller, call := _Call(number))
        return call

    async def _answer(self, method: str, arguments: tuple[Any, ...]) -> Answer:
        try:
            if self._fault and method != "end":
                raise ClusterError(self._fault)
            value = await getattr(self, f"_do_{method}")(*arguments)
        except RLBuffersError as error:
            return Answer(self._lives.count, None, copy.copy(error))  # without the frames, which hold the batch
        except Exception as error:
            trace = "".join(traceback.format_exception(error)).rstrip()
            problem = ClusterError(f"The table's process raised {type(error).__name__}: {error}\n\n{trace}")
            return Answer(self._lives.count, None, problem)
        return Answer(self._lives.count, value)

    # Writing.

    async def _do_write(self, writer: str, call: _Call, write: Write | list[Any], size: int, timeout: Any) -> Any:
        """A list holds a reference to the batch, which then stays on its writer's node until there is room here."""
        if (last := self._written.get(writer)) and last[0] == call.number:  # a crash cut only the answer off
            return last[1]
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if not await self._let_in(call, size, isinstance(write, list), deadline, timeout):
            return Again()
        self._pending += size
        self._peak = max(self._peak, self._pending)
        try:
            insert = self._writes.opened(await write[0] if isinstance(write, list) else write)
            while not call.withdrawn:
                try:
                    keys = self._lives.outward(insert(self._table))
                except WaitTimeout as error:
                    self._blocked[id(call)] = _unmet(error)
                else:
                    if self._checkpoint:
                        _remember(self._written, writer, (call.number, keys))
                    self._unsaved = True
                    return keys
                if time.monotonic() >= deadline:
                    raise WaitTimeout(f"Timed out after {timeout:g} s. {self._blocked[id(call)]}")
                await self._wait_for_change(deadline)
            return Again()
        finally:
            self._pending -= size
            self._blocked.pop(id(call), None)
            self._wake()

    async def _let_in(self, call: _Call, size: int, may_wait: bool, deadline: float, timeout: Any) -> bool:
        limit, waiting = self._settings.max_pending_bytes, self._waiting
        waiting.append(call)
        waited = False
        try:
            while waiting[0] is not call or (self._pending and self._pending + size > limit):
                if call.withdrawn or not may_wait:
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
            waiting.remove(call)
            if waited:
                self._wake()

    async def _do_withdraw(self, ticket: Ticket) -> None:
        self._entry(ticket).withdrawn = True
        self._wake()

    async def _do_update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> int:
        self._unsaved = True
        return self._table.update_priorities(self._lives.inward(keys), priorities)

    async def _do_change(self, method: str, *arguments: Any) -> None:
        getattr(self._table, method)(*arguments)
        self._unsaved = True
        self._wake()

    # Reading.

    async def _do_sample(self, n: int, adjusted: Adjusted, patience: float | None) -> Any:
        """It never draws after a wait, since the reader may have gone by then. `patience` is None for no wait."""
        try:
            with self._adjusted(adjusted):
                drawn = self._table.sample(n, timeout=None if patience is None else 0)
        except RowsTimeout as error:
            await self._wait_for_change(time.monotonic() + (patience or 0))
            return Again(_unmet(error))
        self._unsaved = True
        self._wake()
        return *self._packed(drawn.data), self._lives.outward(drawn.keys), drawn.weights, drawn.probabilities

    async def _do_get(self, keys: np.ndarray, adjusted: Adjusted) -> Any:
        own = self._lives.inward(keys)
        try:
            with self._adjusted(adjusted):
                return self._packed(self._table.get(own))
        except MissingKey:
            raise MissingKey(
                f"The key {keys[~np.isin(own, self._table.keys())][0]} is not among the table's keys(): its row was "
                "evicted, lost in a restart or never stored, or the view cannot draw it."
            ) from None

    @contextlib.contextmanager
    def _adjusted(self, adjusted: Adjusted) -> Iterator[None]:
        """One client's `beta` or `gamma`, which no later client and no checkpoint may inherit. Do not await in it."""
        before = adjust(self._table, adjusted)
        try:
            yield
        finally:
            adjust(self._table, before)

    def _packed(self, data: Any) -> tuple[Any, ...]:
        arrays = leaves(data)
        return self._wire.pack(arrays), arrays[0].shape[: arrays[0].ndim - self._row_rank]

    async def _do_may_draw_ahead(self) -> bool:
        return self._table._may_draw_ahead()

    async def _do_put_back(self, keys: np.ndarray) -> None:
        own = self._lives.inward(keys)
        await self._do_change("_put_back", own[own >= 0])

    async def _do_keys(self) -> np.ndarray:
        return self._lives.outward(self._table.keys())

    async def _do_len(self) -> int:
        return len(self._table)

    async def _do_stats(self) -> dict[str, Any]:
        return {
            **self._table.stats(),
            "pending_bytes": self._pending,
            "peak_pending_bytes": self._peak,
            "waiting_writers": len(self._waiting) + len(self._blocked),
            "restarts": self._lives.count,
            "checkpoint_error": self._save_error,
        }

    # Life.

    async def _do_open(self, maker: bytes, *contents: Any) -> None:
        if self._opened.is_set():
            return
        try:
            table = pickle.loads(maker)(*contents)
            if self._checkpoint:
                table, self._lives = self._checkpoint.begin(table)
            self._take(table)
            self._save()
        except Exception as error:
            self._fault = f"The table could not be served: {error}"
            raise
        finally:
            self._opened.set()

    async def _do_describe(self) -> bytes:
        table, time_axes = self._table, self._table._batch_shape(1, None)[:-1]
        return dumps(Description(self._settings.identity, table.kind, table._arguments(), self._layout, time_axes))

    async def _do_save(self, folder: str, adjusted: Adjusted) -> None:
        if self._checkpoint and self._checkpoint.folder.resolve() == Path(folder).resolve():
            self._save()
            return
        with self._adjusted(adjusted):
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

    async def _do_end(self) -> None:
        if not self._fault:
            await self._do_close()
            await asyncio.sleep(0.01)  # for the waits to end
            self._fault = "The table has been shut down."
        if self._checkpoint:
            self._checkpoint.release()

    def _save(self) -> None:
        if self._checkpoint:
            notes = Notes(self._settings.identity, self._lives, self._written, bool(self._table._header[CLOSED]))
            self._checkpoint.save(self._table, notes)
            self._unsaved, self._save_error = False, ""

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(self._settings.checkpoint_seconds)
            try:
                if self._unsaved and not self._fault:
                    self._save()
            except Exception as error:  # the earlier checkpoint is whole, and the table is of use without a new one
                self._save_error = str(error)
                log.warning("A served table could not write its checkpoint. %s", error)

    # Waiting.

    def _wake(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _wait_for_change(self, deadline: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(deadline - time.monotonic(), _LOOK_AGAIN)):
                await self._changed.wait()


def _is_a_restart() -> bool:
    import ray

    with warnings.catch_warnings(record=True):  # Ray warns about its own use of something deprecated
        return ray.get_runtime_context().was_current_actor_reconstructed


def _remember(latest: OrderedDict[str, Any], caller: str, value: Any) -> None:
    latest[caller] = value
    latest.move_to_end(caller)
    if len(latest) > _REMEMBERED:
        latest.popitem(last=False)


def _unmet(error: Exception) -> str:
    return str(error).removeprefix("Timed out after 0 s. ")
