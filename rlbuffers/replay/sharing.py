"""Sending a table to another process: by reference if its memory is shared, and otherwise as a copy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np

from rlbuffers.buffers.allocate import check_memory
from rlbuffers.buffers.arena import Arena
from rlbuffers.buffers.sharing import share_through_multiprocessing
from rlbuffers.core.errors import FormatError, RLBuffersError
from rlbuffers.core.files import PathLike
from rlbuffers.replay import settings
from rlbuffers.replay.files.mapped import FileMemory, is_table_file
from rlbuffers.replay.storage.header import CLOSED, Header
from rlbuffers.replay.storage.memory import Memory, SharedMemory
from rlbuffers.replay.storage.records import RecordStore
from rlbuffers.schema.slots import Slot

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]  # for pickle: a function that makes the table, and its arguments
CopiedMemory = np.ndarray | tuple[np.ndarray, np.ndarray]  # a table's block, and its ring of bytes if that lies apart


class Sendable(Protocol):
    """What this module needs of a table."""

    kind: ClassVar[str]
    _memory: Memory
    _header: Header
    _store: RecordStore
    _seeded: bool

    @classmethod
    def _attach(cls, arguments: dict[str, Any], memory: Memory | None) -> Self: ...

    def _arguments(self) -> dict[str, Any]: ...

    def _nbytes(self) -> int: ...

    def _copy_memory(self) -> CopiedMemory: ...

    def _after_fork(self) -> None: ...


AnyTable = TypeVar("AnyTable", bound=Sendable)


def reduce_by_reference(table: Sendable) -> Reduced:
    """How `multiprocessing` sends a table."""
    if isinstance(table._memory, SharedMemory):
        return attach_arena, (type(table), _arguments(table), table._memory.arena)
    return _receive_copy, reduce_by_copy(table)


def reduce_by_copy(table: Sendable) -> Reduced:
    """How `pickle` and `deepcopy` copy a table. A table in a file may be too large to copy, so only its path goes."""
    if isinstance(table._memory, FileMemory):
        return attach_file, (type(table), _arguments(table), table._memory.path)
    check_memory(Slot((table._nbytes(),), np.dtype(np.uint8)), "Use save, or share the table.")
    return _from_bytes, (type(table), _arguments(table), table._copy_memory())


def to_handle(table: Sendable) -> dict[str, Any]:
    """The data behind `rb.handle(table)`. `loading.py` opens it."""
    memory = table._memory
    if not isinstance(memory, SharedMemory | FileMemory):
        raise RLBuffersError("Only a shared table has a handle. Make it with shared=True, or with path=.")
    location = {"arena": memory.arena.locator} if isinstance(memory, SharedMemory) else {"path": str(memory.path)}
    return {"opener": "table", "settings": settings.to_data(table.kind, table._arguments()), **location}


def attach_arena(kind: type[AnyTable], arguments: dict[str, Any], arena: Arena) -> AnyTable:
    share_through_multiprocessing()
    return kind._attach(arguments, SharedMemory(arena))


def attach_file(kind: type[AnyTable], arguments: dict[str, Any], path: PathLike) -> AnyTable:
    if not is_table_file(path):
        raise FormatError(f"{path} no longer holds a table. Keep the file until others have opened it.")
    return kind._attach({**arguments, "path": path}, None)


def _from_bytes(kind: type[AnyTable], arguments: dict[str, Any], copied: CopiedMemory) -> AnyTable:
    block, ring = copied if isinstance(copied, tuple) else (copied, None)
    memory = Memory(len(block))
    memory.block[:] = block
    table = kind._attach(arguments, memory)
    if ring is not None:
        table._store.ring = np.array(ring)
    table._header[CLOSED] = 0
    return table


def _receive_copy(make: Callable[..., AnyTable], arguments: tuple[Any, ...]) -> AnyTable:
    """A copy that `multiprocessing` has sent is treated like a forked copy."""
    table = make(*arguments)
    table._after_fork()
    return table


def _arguments(table: Sendable) -> dict[str, Any]:
    arguments = table._arguments()
    return {**arguments, "seed": (settings.ChosenSeed if table._seeded else settings.Seed)(arguments["seed"])}


_over_copy, _over_file = _from_bytes, attach_file  # the names in pickles of version 0.1
