"""Opening a table from a saved folder, a mapped file or a handle."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlbuffers.buffers.arena import Arena, Locator
from rlbuffers.buffers.sharing import OPENERS
from rlbuffers.core.errors import ConfigError, FormatError, RLBuffersError, StorageError, warn
from rlbuffers.core.files import PathLike
from rlbuffers.replay import settings, sharing
from rlbuffers.replay.configurable import check_functions
from rlbuffers.replay.files.manifest import MANIFEST, ArrayReader, as_folder, open_saved, read_manifest
from rlbuffers.replay.files.mapped import FileSnapshot, check_header, is_table_file, read_description, table_file
from rlbuffers.replay.files.saved_rows import read_rows
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.storage import header
from rlbuffers.replay.table import Table
from rlbuffers.schema.field import Schema
from rlbuffers.schema.serialize import schema_from_data

_KINDS: dict[str, type[Table | Replay]] = {"Table": Table, "Replay": Replay}
_FIXED_OPTIONS = ("frame_stack", "stack_axis", "stack_field")


def load(folder: PathLike, *, schema: Schema = None, **options: Any) -> Any:
    """The `Table` or `Replay` that was saved to a folder, or that lives in a `path=` file.

    A saved table is read into a new table. A `path=` file is opened in place, so that writes go to the file, unless
    `path=` names another file for a copy.

    Args:
        folder: what `save` was given, or the table's `path`.
        schema: replaces the saved schema, and may have larger maxima.
        options: replace the constructor's saved arguments: `path=`, `shared=`, `view=`, a larger `capacity=` and so
            on. Another selector starts without the priorities.

    `schema` may have other maxima or none, if the rows still fit. `compress` changes the codec, adds one, or with None
    removes it. A file that is opened in place refuses options that would change its layout, and the disk of a copy
    briefly holds a save too. Of a folder with both a save and a `table.rlbuffers`, the save is loaded, with a warning.
    A file that is truncated, corrupt or of a newer version raises `FormatError`.

    A save from any view can be loaded `across_episodes`, unless it is of format version 1. With more than 256 streams,
    other views may forget the link of a stream that is between two episodes.

    >>> import tempfile
    >>> import rlbuffers as rb
    >>> table = rb.Table(rb.Array((), "int64"), 10)
    >>> keys = table.extend([4, 5])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     table.save(folder)
    ...     loaded = rb.load(folder, capacity=20)
    >>> loaded.get(keys).tolist(), loaded.capacity
    ([4, 5], 20)
    """
    folder, changes = as_folder(folder), options if schema is None else {**options, "schema": schema}
    target = None if changes.get("path") is None else table_file(changes["path"])
    is_mapped, is_saved = is_table_file(folder), (folder / MANIFEST).exists()
    if is_mapped and not is_saved and (target is None or (target.exists() and target.samefile(table_file(folder)))):
        if changes.get("shared") is False:
            warn(f"{folder} is a table's file, which is always shared. For a copy, give path=another_file.")
        return open_file(folder, changes, draws=True)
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


def open_file(path: Path, changes: dict[str, Any], draws: bool) -> Table | Replay:
    """The table in a `path=` file. Unless the caller `draws`, its view or selector may lack a function."""
    with _errors_about(path):
        kind, arguments = _constructor_call(read_description(table_file(path))[0], changes, draws)
    return kind(**{**arguments, "path": path})


def _load_saved(folder: Path, changes: dict[str, Any]) -> Table | Replay:
    with _errors_about(folder / MANIFEST), open_saved(folder) as (manifest, arrays):
        table = _empty_table(manifest, changes)
        try:
            table._header[header.LOADING] = 1
            for array in arrays.values():
                array.verify()
            table._locked(_fill, table, manifest, arrays)
            if "seed" in changes:
                table._header[header.RANDOM_COUNTER] = 0
            table._header[header.LOADING] = 0
        except BaseException:
            if changes.get("path") is not None:
                table_file(changes["path"]).unlink(missing_ok=True)
            raise
    if "seed" not in changes and getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)():
        table._after_fork()  # every worker of a DataLoader loads the same generator, in every epoch
    table._after_load()
    return table


def _copy_file(source: Path, target: Path, changes: dict[str, Any]) -> Table | Replay:
    """Copy a mapped file by way of a temporary save, so that any option can change. `source` is only read."""

    def save_source() -> None:
        kind, arguments = _constructor_call(snapshot.description, {})
        table = kind._attach(arguments, snapshot)
        check_header(table._header, table.capacity, source)
        table.save(scratch)

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rlbuffers-", dir=target.parent) as scratch:
            with _errors_about(source):
                snapshot = FileSnapshot(source)
                snapshot.locked(save_source)
            return _load_saved(Path(scratch), changes)
    except OSError as error:
        if isinstance(error, RLBuffersError):
            raise
        raise StorageError(f"{source} cannot be copied to {target}: {error.strerror}.") from None


def describe_saved(folder: PathLike) -> dict[str, Any]:
    """A saved folder's `version`, `kind`, `schema`, `stats` and other arguments, without reading its rows."""
    manifest = read_manifest(as_folder(folder))
    with _errors_about(as_folder(folder) / MANIFEST):
        given = manifest["settings"]
        return {**given, "schema": schema_from_data(given["schema"]), **{k: manifest[k] for k in ("version", "stats")}}


def _empty_table(manifest: dict[str, Any], changes: dict[str, Any]) -> Table | Replay:
    saved, state = manifest["settings"], manifest["state"]
    if unknown := [name for name in changes if name not in (*saved, "path", "compress") or name == "kind"]:
        raise ConfigError(f"A {saved['kind']} has no option {unknown[0]!r}.")
    if fixed := [name for name in _FIXED_OPTIONS if changes.get(name, saved.get(name)) != saved.get(name)]:
        raise ConfigError(f"The table was saved with {fixed[0]}={saved[fixed[0]]!r}, which cannot be changed.")
    kind, arguments = _constructor_call(saved, changes, draws=True)
    if not 0 <= state["start"] <= state["end"] < 1 << 61:
        raise ValueError("its keys are out of range")
    if isinstance(arguments["capacity"], int) and (slots := state["end"] - state["start"]) > arguments["capacity"]:
        raise ConfigError(f"capacity is {arguments['capacity']}, but the saved table fills {slots}. Raise it.")
    return kind(**arguments)


def _fill(table: Table | Replay, manifest: dict[str, Any], arrays: dict[str, ArrayReader]) -> None:
    saved = manifest["settings"]
    saved_fields = table._part_fields({**saved, "schema": schema_from_data(saved["schema"])})
    read_rows(table._contents(), manifest, arrays, saved_fields)
    table._repair()


def _constructor_call(
    data: dict[str, Any], changes: dict[str, Any], draws: bool = False
) -> tuple[type[Table | Replay], dict[str, Any]]:
    """The class and the arguments of the table that `data` describes, with `changes` applied."""
    arguments = settings.from_data(data, changes)
    for name in ("selector", "view") if draws else ():
        check_functions(arguments.get(name))
    return _KINDS[data["kind"]], arguments


def _from_handle(data: dict[str, Any]) -> Table | Replay:
    kind, arguments = _constructor_call(data["settings"], {})
    if "path" in data:
        return sharing.attach_file(kind, arguments, data["path"])
    return sharing.attach_arena(kind, arguments, Arena.open(Locator(*data["arena"])))


OPENERS["table"] = _from_handle


@contextlib.contextmanager
def _errors_about(path: Path) -> Iterator[None]:
    """A file that matches its checksum can still be malformed, if another program wrote it."""
    try:
        yield
    except RLBuffersError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{path} is malformed: {type(error).__name__}: {error}.") from error
