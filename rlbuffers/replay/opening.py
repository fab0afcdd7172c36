"""Giving a table its memory, and checking what a file held before."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlbuffers.buffers.allocate import check_memory, nbytes, new_memory
from rlbuffers.core.errors import FormatError, MemoryLimitError, warn
from rlbuffers.core.text import format_bytes
from rlbuffers.replay import settings
from rlbuffers.replay.header import CLOSED, DIRTY, END, LOADING, START
from rlbuffers.replay.manifest import MANIFEST
from rlbuffers.replay.memory import FileMemory, Memory, SharedMemory
from rlbuffers.schema.field import Slot

if TYPE_CHECKING:
    from rlbuffers.replay.base import BaseTable

_ADDRESS_SPACE = 1 << 47


def memory_for(table: BaseTable, slots: dict[str, Slot], shared: bool, path: Any, has_seed: bool) -> Memory:
    if path is not None:
        if nbytes(slots) > _ADDRESS_SPACE:
            raise MemoryLimitError(
                f"capacity is {table.capacity:,}, which needs more than the {format_bytes(_ADDRESS_SPACE)} that a "
                "process can map. Lower capacity or packed_bytes."
            )
        memory = FileMemory(
            path, nbytes(slots), settings.to_data(table), lambda found: settings.check_alike(table, found, path)
        )
        if memory.is_new and (memory.path.parent / MANIFEST).is_file() and Path(path).expanduser().is_dir():
            warn(f"{path} holds a save, beside which this table starts empty. To go on from the save, use rb.load.")
        if not has_seed:
            table._options["seed"] = memory.description["seed"]
        return memory
    fix = "Lower capacity, store fields that vary with packed_bytes=, or keep the table in a file with path=."
    check_memory(slots, fix)
    return SharedMemory(new_memory(nbytes(slots), True)) if shared else Memory(nbytes(slots))


def reopen(table: BaseTable, memory: FileMemory) -> None:
    """Call it with the lock held."""
    check_header(table, memory.path)
    table._header[CLOSED] = 0


def check_header(table: BaseTable, path: Path) -> None:
    start, end = table._header[START], table._header[END]
    if table._header[LOADING]:
        raise FormatError(f"{path} is incomplete: loading into it never finished. Delete it.")
    if not (0 <= start < 1 << 61 and end - start <= table.capacity and (start <= end or table._header[DIRTY])):
        raise FormatError(f"{path} is corrupt: it claims the keys {start} to {end}.")
