"""`save` and `load`. What is saved is the rows in order of age, without padding, whatever their layout in memory."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlbuffers.buffers.allocate import nbytes
from rlbuffers.core.errors import ConfigError, FormatError, RLBuffersError, StorageError, warn
from rlbuffers.core.tree import leaves, named_leaves, with_leaves
from rlbuffers.native.twins import chain as link
from rlbuffers.replay import header, opening, settings, sharing
from rlbuffers.replay.intake import Columns, Intake
from rlbuffers.replay.manifest import CHUNK, MANIFEST, ArrayReader, Saving, opened, read_manifest
from rlbuffers.replay.memory import FileSnapshot, SharedMemory, is_table_file, read_description, table_file
from rlbuffers.replay.parts import is_alike
from rlbuffers.replay.runs import varying_columns
from rlbuffers.replay.streams import COLUMN, DIGEST, FEW_STREAMS, MAX_STREAMS, TIP
from rlbuffers.schema.field import Field, Schema, Site
from rlbuffers.schema.serialize import schema_from_data

if TYPE_CHECKING:
    from rlbuffers.replay.base import BaseTable

_COUNTERS = {"draws": header.STREAMS_DRAWN, "inserted": header.INSERTED, "sampled": header.SAMPLED}
_SAVED_LINK = [link.BACK, link.POSITION, link.FLAGS]
_FIXED = ("frame_stack", "stack_axis", "stack_field")


def save(table: BaseTable, folder: str | os.PathLike[str]) -> None:
    # In the middle of a write too, since loading repairs a table as after a crash.
    Saving(_folder(folder)).run(lambda saving: table._inspect(_write, table, saving, mid_write=True))


def load(folder: str | os.PathLike[str], *, schema: Schema = None, **options: Any) -> Any:
    """The `Table` or `Replay` that was saved to a folder, or that lives in a `path=` file.

    A saved table is read into a new one. A `path=` file is opened in place, so that writes go to it, unless `path=`
    names another file for a copy.

    `schema` may have larger maxima than the saved one. `options` replace the constructor's saved arguments: `path=`,
    `shared=`, `view=`, a larger `capacity=` and so on. Another selector starts without the priorities.
    """
    folder, changes = _folder(folder), options if schema is None else {**options, "schema": schema}
    target = None if changes.get("path") is None else table_file(changes["path"])
    is_mapped, is_saved = is_table_file(folder), (folder / MANIFEST).exists()
    if is_mapped and not is_saved and (target is None or (target.exists() and target.samefile(table_file(folder)))):
        if changes.get("shared") is False:
            warn(f"{folder} is a table's file, which is always shared. For a copy, give path=another_file.")
        with _blamed_on(folder):
            kind, arguments = settings.from_data(read_description(table_file(folder))[0], changes)
        return kind(**{**arguments, "path": folder})
    if target is not None and target.exists() and target.stat().st_size:
        raise ConfigError(f"{target} exists, so it was left alone. Delete it, or open it with rb.load(path).")
    if is_mapped and is_saved:
        warn(
            f"{folder} holds two tables: a save, which is being loaded, and a path= file, which may be newer. For "
            f"that one, load {table_file(folder)}. Save to a folder of its own to keep them apart."
        )
    elif is_mapped and target is not None:
        return _copy_file(table_file(folder), target, changes)
    return _load_saved(folder, changes)


def _load_saved(folder: Path, changes: dict[str, Any]) -> Any:
    with _blamed_on(folder / MANIFEST), opened(folder) as (manifest, arrays):
        table = _empty_table(manifest, changes)
        try:
            table._header[header.LOADING] = 1
            for array in arrays.values():
                array.verify()
            table._hold(_fill, table, manifest, arrays, "seed" not in changes)
            table._header[header.LOADING] = 0
        except BaseException:
            if changes.get("path") is not None:
                table_file(changes["path"]).unlink(missing_ok=True)
            raise
    if "seed" not in changes and getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)():
        table._after_fork()  # every worker of a DataLoader loads the same generator, in every epoch
    table._after_load()
    return table


def _copy_file(source: Path, target: Path, changes: dict[str, Any]) -> Any:
    """By way of a save beside `target`, so that every option can change. No byte of `source` does."""

    def save_source() -> None:
        kind, arguments = settings.from_data(snapshot.description, {})
        table = sharing.joined(kind, arguments, snapshot)
        opening.check_header(table, source)
        save(table, scratch)

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rlbuffers-", dir=target.parent) as scratch:
            with _blamed_on(source):
                snapshot = FileSnapshot(source)
                snapshot.locked(save_source)
            return _load_saved(Path(scratch), changes)
    except OSError as error:
        if isinstance(error, RLBuffersError):
            raise
        raise StorageError(f"{source} cannot be copied to {target}: {error.strerror}.") from None


def describe(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """A saved folder's `version`, `kind`, `schema`, `stats` and other arguments, without reading its rows."""
    manifest = read_manifest(_folder(folder))
    with _blamed_on(_folder(folder) / MANIFEST):
        given = manifest["settings"]
        return {**given, "schema": schema_from_data(given["schema"]), **{k: manifest[k] for k in ("version", "stats")}}


def _write(table: Any, saving: Saving) -> dict[str, Any]:
    words, is_replay = table._header, table.kind == "Replay"
    start, end = words[header.START], max(words[header.START], words[header.END])
    parts = [_SavedPart(name, field) for name, field in table._part_fields(table._arguments()).items()]
    writers = [[saving.array(*described) for described in part.arrays] for part in parts]
    readers = [table._store.reader(number) for number in range(len(parts))]
    links = saving.array("links", np.dtype(np.int32), (3,)) if is_replay else None
    masses = saving.array("masses", np.dtype(np.float64), ()) if table.selector.has_masses else None
    for keys in _chunks(start, end, parts):
        rows = None
        if links is not None:
            rows = table._links[keys % table.capacity][:, _SAVED_LINK]
            rows[:, -1] &= link.ENDED | link.TERMINATED | link.LOST
            links.append(rows)
        filled = _filled(rows, len(keys))
        if masses is not None:
            masses.append(table._pool.masses(keys) * filled[-1])
        for part, read, files, has in zip(parts, readers, writers, filled, strict=True):
            columns = part.empty(int(has.sum()))
            read(keys[has], columns)
            for file, column in zip(files, part.packed(columns), strict=True):
                file.append(column)
        words[header.BEAT] += 1
    if is_replay:
        saving.array("streams", np.dtype(np.int64), (DIGEST + 1,)).append(table._appender.streams.used)
    state = {"start": start, "end": end, **{name: words[place] for name, place in _COUNTERS.items()}}
    state.update(highest_mass=repr(table._pool._floats[header.HIGHEST]), mark=words[header.MARK])
    saved = {**settings.to_data(table), "shared": isinstance(table._memory, SharedMemory)}
    return {"settings": saved, "state": state, "stats": _stats(table)}


def _stats(table: Any) -> dict[str, Any]:
    """In the middle of a write, the counts that follow from the links are not known."""
    if not table._header[header.DIRTY]:
        return dict(table._stats())
    return {"rows": table._rows(), "episodes": 0, "unreachable": 0, "nbytes": table._memory.block.nbytes, "crops": {}}


def _empty_table(manifest: dict[str, Any], changes: dict[str, Any]) -> Any:
    saved, state = manifest["settings"], manifest["state"]
    if unknown := [name for name in changes if name not in (*saved, "path") or name == "kind"]:
        raise ConfigError(f"A {saved['kind']} has no option {unknown[0]!r}.")
    if fixed := [name for name in _FIXED if changes.get(name, saved.get(name)) != saved.get(name)]:
        raise ConfigError(f"The table was saved with {fixed[0]}={saved[fixed[0]]!r}, which cannot be changed.")
    kind, arguments = settings.from_data(saved, changes)
    if not 0 <= state["start"] <= state["end"] < 1 << 61:
        raise ValueError("its keys are out of range")
    if isinstance(arguments["capacity"], int) and (slots := state["end"] - state["start"]) > arguments["capacity"]:
        raise ConfigError(f"capacity is {arguments['capacity']}, but the saved table fills {slots}. Raise it.")
    return kind(**arguments)


def _fill(table: Any, manifest: dict[str, Any], arrays: dict[str, ArrayReader], same_seed: bool) -> None:
    words, state, saved = table._header, manifest["state"], manifest["settings"]
    start, end = state["start"], state["end"]
    fields, saved_fields = (
        table._part_fields(table._arguments()),
        table._part_fields({**saved, "schema": schema_from_data(saved["schema"])}),
    )
    parts = [_SavedPart(name, field) for name, field in saved_fields.items()]
    keeps_masses = "masses" in arrays and is_alike(table.selector, saved["selector"])
    words[header.DIRTY], words[header.START], words[header.END] = 1, start, start
    if table.kind == "Replay":
        _fill_streams(table, arrays["streams"])
    for keys in _chunks(start, end, parts):
        rows = arrays["links"].read(len(keys)) if table.kind == "Replay" else None
        writes = []
        for number, (part, has) in enumerate(zip(parts, _filled(rows, len(keys)), strict=True)):
            columns = part.read(arrays, count := int(has.sum()))
            writes.append((number, keys[has], part.converted(columns, count, fields[part.name])))
        floor, placement = table._store.plan(writes, len(keys))
        if floor > start:
            raise ConfigError("The saved rows do not fit in packed_bytes. Raise it.")
        table._store.write(writes, floor, placement)
        if rows is not None:
            table._links[(keys % table.capacity)[:, None], _SAVED_LINK] = rows
        if table.selector.has_masses:
            masses = arrays["masses"].read(len(keys)) if keeps_masses else None
            table._pool.enter(keys, masses, table._first_mass, (start, end))
        words[header.END] = int(keys[-1]) + 1
    for name, place in _COUNTERS.items():
        words[place] = state[name] if same_seed or name != "draws" else 0
    if is_alike(table.selector, saved["selector"]):
        table._pool._floats[header.HIGHEST], words[header.MARK] = float(state["highest_mass"]), state["mark"]
    table._rebuild()
    words[header.DIRTY] = 0


def _fill_streams(table: Any, saved: ArrayReader) -> None:
    entries, streams = table._appender.streams.entries, saved.read(min(saved.shape[0], MAX_STREAMS))
    table._store.expect_streams(int(streams[:, COLUMN].max(initial=0)) + 1)
    if len(streams) > FEW_STREAMS:
        streams = streams[streams[:, TIP] > 0]
    if len(streams) > len(entries):  # after a change of capacity; the episodes of the rest are cut
        streams = streams[streams[:, TIP].argsort()[-len(entries) :]]
    entries[: len(streams)], table._header[header.STREAM_COUNT] = streams, len(streams)


class _SavedPart:
    """The arrays of one part of a row. One that has padding is saved as its real elements, end to end."""

    def __init__(self, name: str, field: Field) -> None:
        self.name, self._field, self.layout = name, field, field.layout(Site())
        self._slots, self._runs = leaves(self.layout), varying_columns(self.layout)
        self._flat = {runs.column for runs in self._runs}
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
        for runs in self._runs:
            column = columns[runs.column]
            counts = runs.counts(columns, len(column))
            heap = np.empty(counts.sum() + 1, np.uint8)
            runs.pack(heap, _starts(counts), columns, counts)
            result[runs.column] = heap[:-1].view(column.dtype)
        return result

    def read(self, arrays: dict[str, ArrayReader], count: int) -> Columns:
        for name, dtype, shape in self.arrays:
            if (arrays[name].dtype.name, arrays[name].shape[1:]) != (dtype.name, shape):
                raise FormatError(f"{arrays[name].path} does not have the dtype and the shape of its field.")
        columns = self.empty(count)
        for i, name in enumerate(self._names):
            if i not in self._flat:
                columns[i] = arrays[name].read(count)
        for runs in self._runs:
            column, counts = columns[runs.column], runs.counts(columns, count)
            if not 0 <= (size := int(counts.sum())) <= column.nbytes:
                raise ValueError("a length passes its maximum")
            heap = arrays[self._names[runs.column]].read(size // column.itemsize).view(np.uint8)
            runs.unpack(heap if size else np.zeros(1, np.uint8), _starts(counts), columns, counts)
        return columns

    def converted(self, columns: Columns, count: int, field: Field) -> Columns:
        """The same rows under a field that may have other maxima, or its members in another order."""
        if field == self._field and _SavedPart(self.name, field)._names == self._names:
            return columns
        site = Site("observation" if self.name == "observation" else "")
        return Intake(field, site).columns(with_leaves(self.layout, columns), count)


def _starts(counts: np.ndarray) -> np.ndarray:
    sizes = counts.sum(axis=1)
    return sizes.cumsum() - sizes


def _filled(links: np.ndarray | None, count: int) -> list[np.ndarray]:
    """For each part, which slots have it."""
    if links is None:
        return [np.ones(count, bool)]
    stored = links[:, -1] & link.LOST == 0
    return [stored, stored & (links[:, 1] >= 0)]


def _chunks(start: int, end: int, parts: list[_SavedPart]) -> Iterator[np.ndarray]:
    size = max(CHUNK // max(nbytes([part.layout for part in parts]), 64), 1)
    return (np.arange(low, min(low + size, end), dtype=np.int64) for low in range(start, end, size))


def _folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ConfigError(f"Give the path of a folder, not {folder!r}.")
    return Path(folder).expanduser()


@contextlib.contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    """A file that matches its checksum can still be malformed, if another program wrote it."""
    try:
        yield
    except RLBuffersError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{path} is malformed: {type(error).__name__}: {error}.") from error
