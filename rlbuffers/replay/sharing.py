"""Tables going to other processes: by reference where they are shared, and otherwise as copies."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import reduction
from typing import TYPE_CHECKING, Any

import numpy as np

from rlbuffers.buffers.allocate import check_memory
from rlbuffers.buffers.arena import Arena, Locator
from rlbuffers.buffers.sharing import OPENERS, share_through_multiprocessing
from rlbuffers.core.errors import FormatError, RLBuffersError
from rlbuffers.replay import settings
from rlbuffers.replay.header import CLOSED
from rlbuffers.replay.memory import FileMemory, Memory, SharedMemory, is_table_file
from rlbuffers.schema.field import Slot

if TYPE_CHECKING:
    from rlbuffers.replay.base import BaseTable


def register(kind: type[BaseTable]) -> None:
    settings.KINDS.setdefault(kind.kind, kind)
    reduction.ForkingPickler.register(kind, reduce_by_reference)


def reduce_by_reference(table: BaseTable) -> tuple[Any, ...]:
    """For `multiprocessing`."""
    if isinstance(table._memory, SharedMemory):
        return _over_arena, (type(table), _arguments(table), table._memory.arena)
    return _received, reduce_by_copy(table)


def _received(make: Callable[..., BaseTable], arguments: tuple[Any, ...]) -> BaseTable:
    """A copy that `multiprocessing` has sent is treated as a forked one is."""
    table = make(*arguments)
    table._after_fork()
    return table


def reduce_by_copy(table: BaseTable) -> tuple[Any, ...]:
    """For `pickle` and `deepcopy`. A table in a file may be too large to copy, so it goes as its path."""
    if isinstance(table._memory, FileMemory):
        return _over_file, (type(table), _arguments(table), table._memory.path)
    check_memory(Slot(table._memory.block.shape, np.dtype(np.uint8)), "Use save, or share the table.")
    return _over_copy, (type(table), _arguments(table), table._inspect(table._memory.block.copy, mid_write=True))


def to_handle(table: BaseTable) -> dict[str, Any]:
    memory = table._memory
    if not isinstance(memory, SharedMemory | FileMemory):
        raise RLBuffersError("Only a shared table has a handle. Make it with shared=True, or with path=.")
    place = {"arena": memory.arena.locator} if isinstance(memory, SharedMemory) else {"path": str(memory.path)}
    return {"opener": "table", "settings": settings.to_data(table), **place}


def _from_handle(data: dict[str, Any]) -> BaseTable:
    kind, arguments = settings.from_data(data["settings"], {})
    if "path" in data:
        return _over_file(kind, arguments, data["path"])
    return _over_arena(kind, arguments, Arena.open(Locator(*data["arena"])))


OPENERS["table"] = _from_handle


def _arguments(table: BaseTable) -> dict[str, Any]:
    arguments = table._arguments()
    return {**arguments, "seed": (settings.ChosenSeed if table._seeded else settings.Seed)(arguments["seed"])}


def _over_arena(kind: type[BaseTable], arguments: dict[str, Any], arena: Arena) -> BaseTable:
    share_through_multiprocessing()
    return joined(kind, arguments, SharedMemory(arena))


def _over_file(kind: type[BaseTable], arguments: dict[str, Any], path: Any) -> BaseTable:
    if not is_table_file(path):
        raise FormatError(f"{path} no longer holds a table. Keep the file until others have opened it.")
    return joined(kind, {**arguments, "path": path}, None)


def _over_copy(kind: type[BaseTable], arguments: dict[str, Any], block: np.ndarray) -> BaseTable:
    memory = Memory(len(block))
    memory.block[:] = block
    table = joined(kind, arguments, memory)
    table._header[CLOSED] = 0
    return table


def joined(kind: type[BaseTable], arguments: dict[str, Any], memory: Memory | None) -> BaseTable:
    """One more handle on a table. A subclass's own constructor, which may take other arguments, is passed over."""
    table = kind.__new__(kind)
    table._joining = True
    if memory is not None:
        table._memory = memory
    settings.KINDS[kind.kind].__init__(table, **arguments)
    return table
