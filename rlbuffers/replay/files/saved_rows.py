"""A table's rows to and from a saved folder: oldest first and without padding, whatever their layout in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import nbytes
from rlbuffers.core.errors import ConfigError, FormatError
from rlbuffers.core.tree import Columns, leaves, named_leaves, with_leaves
from rlbuffers.native.twins import chain as link
from rlbuffers.replay.configurable import is_compatible
from rlbuffers.replay.episodes.streams import COLUMN, MAX_STREAMS, Streams
from rlbuffers.replay.files.manifest import CHUNK, ArrayReader, FolderWriter
from rlbuffers.replay.selectors import Selector
from rlbuffers.replay.storage import header
from rlbuffers.replay.storage.header import Header
from rlbuffers.replay.storage.packing import padded_columns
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
    links: np.ndarray | None = None
    streams: Streams | None = None


def write_rows(table: TableContents, folder: FolderWriter) -> dict[str, Any]:
    """Add a table's arrays to a save, and return the manifest's `state`. The table's lock must be held."""
    counters = table.header
    start, end = counters[header.START], max(counters[header.START], counters[header.END])
    parts = [_SavedPart(name, field) for name, field in table.fields.items()]
    part_files = [[folder.array(*array) for array in part.arrays] for part in parts]
    readers = [table.store.reader(number) for number in range(len(parts))]
    link_file = None if table.links is None else folder.array("links", np.dtype(np.int32), (len(SAVED_LINK),))
    mass_file = folder.array("masses", np.dtype(np.float64), ()) if table.selector.has_masses else None
    for keys in _chunks(start, end, parts):
        links = None
        if table.links is not None and link_file is not None:
            links = table.links[keys % table.capacity][:, SAVED_LINK]
            links[:, SAVED_FLAGS] &= link.GIVEN_FLAGS
            link_file.append(links)
        filled = _filled_slots(links, len(keys))
        if mass_file is not None:
            mass_file.append(table.pool.masses(keys) * filled[-1])
        for part, read, files, has_part in zip(parts, readers, part_files, filled, strict=True):
            columns = part.empty(int(has_part.sum()))
            read(keys[has_part], columns)
            for file, column in zip(files, part.packed(columns), strict=True):
                file.append(column)
        counters[header.HEARTBEAT] += 1
    if table.streams is not None:
        folder.array("streams", np.dtype(np.int64), table.streams.entries.shape[1:]).append(table.streams.used)
    state = {"start": start, "end": end, **{name: counters[index] for name, index in _COUNTERS.items()}}
    return {**state, "highest_mass": repr(table.pool.max_mass), "mark": table.pool.selector_state}


def read_rows(
    table: TableContents, manifest: dict[str, Any], arrays: dict[str, ArrayReader], saved_fields: dict[str, Field]
) -> None:
    """Fill an empty table from a save. This leaves DIRTY set, so that the table rebuilds its links and trees."""
    counters, state = table.header, manifest["state"]
    start, end = state["start"], state["end"]
    parts = [_SavedPart(name, field) for name, field in saved_fields.items()]
    same_selector = is_compatible(table.selector, manifest["settings"]["selector"])
    counters[header.DIRTY], counters[header.START], counters[header.END] = 1, start, start
    if table.streams is not None:
        entries = arrays["streams"].read(min(arrays["streams"].shape[0], MAX_STREAMS))
        table.store.expect_streams(int(entries[:, COLUMN].max(initial=0)) + 1)
        table.streams.restore(entries)
    for keys in _chunks(start, end, parts):
        links = None if table.links is None else arrays["links"].read(len(keys))
        writes = []
        for number, (part, has_part) in enumerate(zip(parts, _filled_slots(links, len(keys)), strict=True)):
            columns = part.read(arrays, count := int(has_part.sum()))
            writes.append((number, keys[has_part], part.converted(columns, count, table.fields[part.name])))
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


class _SavedPart:
    """The arrays of one part of a row. An array with padding is saved as its real elements, end to end."""

    def __init__(self, name: str, field: Field) -> None:
        self.name, self._field, self.layout = name, field, field.layout(Site())
        self._slots, self._padded = leaves(self.layout), padded_columns(self.layout)
        self._flat = {padded.column for padded in self._padded}
        paths = [f"{name}.{path}".rstrip(".") for path, _ in named_leaves(self.layout)]
        # Keys with dots in them can give two arrays one path.
        uses = Counter(paths)
        self._names = [path if uses[path] == 1 else f"{path}#{i}" for i, path in enumerate(paths)]
        self.arrays = [
            (name, slot.dtype, () if i in self._flat else slot.shape)
            for i, (name, slot) in enumerate(zip(self._names, self._slots, strict=True))
        ]

    def empty(self, count: int) -> Columns:
        return [np.empty((count, *slot.shape), slot.dtype) for slot in self._slots]

    def packed(self, columns: Columns) -> Columns:
        result = list(columns)
        for padded in self._padded:
            column = columns[padded.column]
            counts = padded.counts(columns, len(column))
            heap = np.empty(counts.sum() + 1, np.uint8)
            padded.pack(heap, _row_offsets(counts), columns, counts)
            result[padded.column] = heap[:-1].view(column.dtype)
        return result

    def read(self, arrays: dict[str, ArrayReader], count: int) -> Columns:
        for name, dtype, shape in self.arrays:
            if (arrays[name].dtype.name, arrays[name].shape[1:]) != (dtype.name, shape):
                raise FormatError(f"{arrays[name].path} does not have the dtype and the shape of its field.")
        columns = self.empty(count)
        for i, name in enumerate(self._names):
            if i not in self._flat:
                columns[i] = arrays[name].read(count)
        for padded in self._padded:
            column, counts = columns[padded.column], padded.counts(columns, count)
            if not 0 <= (size := int(counts.sum())) <= column.nbytes:
                raise ValueError("a length passes its maximum")
            heap = arrays[self._names[padded.column]].read(size // column.itemsize).view(np.uint8)
            padded.unpack(heap if size else np.zeros(1, np.uint8), _row_offsets(counts), columns, counts)
        return columns

    def converted(self, columns: Columns, count: int, field: Field) -> Columns:
        """The same rows under a field that may have other maxima, or its members in another order."""
        if field == self._field and _SavedPart(self.name, field)._names == self._names:
            return columns
        site = Site("observation" if self.name == "observation" else "")
        return Validator(field, site).columns(with_leaves(self.layout, columns), count)


def _row_offsets(counts: np.ndarray) -> np.ndarray:
    sizes = counts.sum(axis=1)
    return sizes.cumsum() - sizes


def _filled_slots(links: np.ndarray | None, count: int) -> list[np.ndarray]:
    """For each part, bool [count]: which slots have that part."""
    if links is None:
        return [np.ones(count, bool)]
    has_observation = links[:, SAVED_FLAGS] & link.LOST == 0
    return [has_observation, has_observation & (links[:, SAVED_POSITION] >= 0)]


def _chunks(start: int, end: int, parts: list[_SavedPart]) -> Iterator[np.ndarray]:
    size = max(CHUNK // max(nbytes([part.layout for part in parts]), 64), 1)
    return (np.arange(low, min(low + size, end), dtype=np.int64) for low in range(start, end, size))
