"""A table's rows to and from a saved folder: oldest first and without padding, whatever their layout in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import nbytes
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.tree import Columns
from rlbuffers.native.twins import chain as link
from rlbuffers.replay.configurable import is_compatible
from rlbuffers.replay.episodes.streams import COLUMN, MAX_STREAMS, Streams
from rlbuffers.replay.files.manifest import CHUNK, ArrayReader, FolderWriter
from rlbuffers.replay.files.saved_part import SavedPart
from rlbuffers.replay.selectors import Selector
from rlbuffers.replay.storage import header
from rlbuffers.replay.storage.header import Header
from rlbuffers.replay.storage.pool import Pool
from rlbuffers.replay.storage.records import RecordStore
from rlbuffers.replay.storage.validate import Validator
from rlbuffers.schema.field import Field, Site

_COUNTERS = {"draws": header.RANDOM_COUNTER, "inserted": header.INSERTED, "sampled": header.SAMPLED}
SAVED_LINK = [link.BACK, link.POSITION, link.FLAGS]  # the columns of a link that a save keeps
SAVED_BACK, SAVED_POSITION, SAVED_FLAGS = range(3)  # their indexes in the saved array


class TableContents(NamedTuple):
    """What a save reads, and a load fills. Only a `Replay` has `links` and `streams`."""

    capacity: int
    fields: dict[str, Field]  # of each part of a slot, by the name that the part's arrays are saved under
    header: Header
    store: RecordStore
    pool: Pool
    selector: Selector
    codecs: dict[str, str] | None
    links: np.ndarray | None = None
    streams: Streams | None = None


def write_rows(table: TableContents, folder: FolderWriter) -> dict[str, Any]:
    """Add a table's arrays to a save, and return the manifest's `state`. The table's lock must be held."""
    counters = table.header
    start, end = counters[header.START], max(counters[header.START], counters[header.END])
    parts = [SavedPart(name, field.layout(Site()), table.codecs) for name, field in table.fields.items()]
    part_files = [[folder.array(*array) for array in part.arrays] for part in parts]
    link_file = None if table.links is None else folder.array("links", np.dtype(np.int32), (len(SAVED_LINK),))
    mass_file = folder.array("masses", np.dtype(np.float64), ()) if table.selector.has_masses else None
    entry_bytes = len(table.store.held_addresses()) if table.store.has_jagged else 0
    for keys in _chunks(start, end, nbytes(table.store.layouts), entry_bytes):
        links = None
        if table.links is not None and link_file is not None:
            links = table.links[keys % table.capacity][:, SAVED_LINK]
            links[:, SAVED_FLAGS] &= link.GIVEN_FLAGS
            link_file.append(links)
        filled = _filled_slots(links, len(keys))
        if mass_file is not None:
            mass_file.append(table.pool.masses(keys) * filled[-1])
        for number, (part, files, has_part) in enumerate(zip(parts, part_files, filled, strict=True)):
            for file, column in zip(files, part.packed(table.store.read_stored(number, keys[has_part])), strict=True):
                file.append(column)
        counters[header.HEARTBEAT] += 1
    if table.streams is not None:
        folder.array("streams", np.dtype(np.int64), table.streams.entries.shape[1:]).append(table.streams.used)
    state = {"start": start, "end": end, **{name: counters[index] for name, index in _COUNTERS.items()}}
    return {**state, "highest_mass": repr(table.pool.max_mass), "mark": table.pool.selector_state}


def check_rows(table: TableContents) -> None:
    """Decode every compressed array, so that damage raises `FormatError`. The table's lock must be held."""
    if not table.codecs:
        return
    store, counters = table.store, table.header
    entry_bytes = len(store.held_addresses()) if store.has_jagged else 0
    for keys in _chunks(counters[header.START], counters[header.END], nbytes(store.layouts), entry_bytes):
        links = None if table.links is None else table.links[keys % table.capacity][:, SAVED_LINK]
        for number, has_part in enumerate(_filled_slots(links, len(keys))):
            columns: list[Any] = store.read_stored(number, keys[has_part])
            for i, column in store.compressed[number].items():
                column.decode(columns[i])
        counters[header.HEARTBEAT] += 1


def read_rows(
    table: TableContents, manifest: dict[str, Any], arrays: dict[str, ArrayReader], saved_fields: dict[str, Field]
) -> None:
    """Fill an empty table from a save. This leaves DIRTY set, so that the table rebuilds its links and trees."""
    counters, state = table.header, manifest["state"]
    start, end = state["start"], state["end"]
    codecs = manifest["settings"].get("compress")
    parts = [SavedPart(name, field.layout(Site()), codecs) for name, field in saved_fields.items()]
    same_selector = is_compatible(table.selector, manifest["settings"]["selector"])
    counters[header.DIRTY], counters[header.START], counters[header.END] = 1, start, start
    if table.streams is not None:
        entries = arrays["streams"].read(min(arrays["streams"].shape[0], MAX_STREAMS))
        table.store.expect_streams(int(entries[:, COLUMN].max(initial=0)) + 1)
        table.streams.restore(entries)
    row_bytes = max(nbytes([part.layout for part in parts]), nbytes(table.store.layouts))
    saved_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values())
    for keys in _chunks(start, end, row_bytes, saved_bytes):
        links = None if table.links is None else arrays["links"].read(len(keys))
        writes = []
        for number, (part, has_part) in enumerate(zip(parts, _filled_slots(links, len(keys)), strict=True)):
            columns = part.read(arrays, count := int(has_part.sum()))
            columns = _converted(part, columns, count, saved_fields[part.name], table)
            writes.append((number, keys[has_part], columns))
        new_start, placement = table.store.plan(writes, len(keys))
        if new_start > start:
            raise ConfigError("The saved rows do not fit in packed_bytes. Raise it.")
        table.store.write(writes, new_start, placement)
        if table.links is not None:
            table.links[(keys % table.capacity)[:, None], SAVED_LINK] = links
        if table.selector.has_masses:
            masses = arrays["masses"].read(len(keys)) if same_selector and "masses" in arrays else None
            table.pool.add_masses(keys, masses, table.selector.first_mass(), start, end)
        counters[header.END] = int(keys[-1]) + 1
    for name, index in _COUNTERS.items():
        counters[index] = state[name]
    if same_selector:
        table.pool.max_mass, table.pool.selector_state = float(state["highest_mass"]), state["mark"]


def _converted(part: SavedPart, columns: list[Any], count: int, saved: Field, table: TableContents) -> Columns:
    """Rows of the field `saved` for a table that may have other maxima or codecs, or its members in another order."""
    field = table.fields[part.name]
    if field == saved and SavedPart(part.name, field.layout(Site()), table.codecs).arrays == part.arrays:
        return columns
    columns = [part.compressed[i].decode(rows) if i in part.compressed else rows for i, rows in enumerate(columns)]
    site = Site("observation" if part.name == "observation" else "")
    return Validator(field, site).columns(part.jagged.as_batch(columns), count)


def _filled_slots(links: np.ndarray | None, count: int) -> list[np.ndarray]:
    """For each part, bool [count]: which slots have that part."""
    if links is None:
        return [np.ones(count, bool)]
    has_observation = links[:, SAVED_FLAGS] & link.LOST == 0
    return [has_observation, has_observation & (links[:, SAVED_POSITION] >= 0)]


def _chunks(start: int, end: int, row_bytes: int, other_bytes: int) -> Iterator[np.ndarray]:
    """Keys of about `CHUNK` bytes at a time, where each row takes `row_bytes`, and all together `other_bytes` more."""
    size = max(CHUNK // max(row_bytes + other_bytes // max(end - start, 1), 64), 1)
    return (np.arange(low, min(low + size, end), dtype=np.int64) for low in range(start, end, size))
