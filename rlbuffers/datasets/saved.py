"""The library's own saved folders and `path=` files, as datasets."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.minari.metadata import METADATA, read_json
from rlbuffers.datasets.reader import errors_about
from rlbuffers.datasets.recognise import minari_folder
from rlbuffers.replay import loading
from rlbuffers.replay.files.manifest import FORMAT, MANIFEST
from rlbuffers.replay.files.mapped import FileMemory, is_table_file, read_description, table_file
from rlbuffers.schema.serialize import schema_from_data


def is_saved(path: Path) -> bool:
    with errors_about(path):
        return has_manifest(path) or (table_file(path).is_file() and is_table_file(path))


def has_manifest(path: Path) -> bool:
    """Whether `save` wrote to this folder. Other programs write a manifest.json too."""
    if not (path / MANIFEST).is_file():
        return False
    if any(path.glob(f"data-{'[0-9a-f]' * 16}")):  # a save's arrays; if its manifest is damaged, loading says so
        return True
    try:
        return read_json(path / MANIFEST).get("format") == FORMAT
    except FormatError:
        return False


def saved_notes(path: Path) -> list[str]:
    """A table can be kept in the folder of the Minari dataset that it came from, and then hides it."""
    if not path.is_dir() or (minari := minari_folder(path)) is None:
        return []
    files = minari / METADATA if minari == path else minari
    return [f"It holds both a Replay and a Minari dataset, and the Replay was read. For the other, give {files}."]


def saved_settings(path: Path) -> dict[str, Any]:
    """`kind`, `schema` and the constructor's other arguments."""
    if has_manifest(path):
        return loading.describe_saved(path)
    settings = read_description(table_file(path))[0]
    return {**settings, "schema": schema_from_data(settings["schema"])}


def load_saved(path: Path, settings: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    if settings["kind"] != "Replay":
        raise FormatError(f"{path} holds a {settings['kind']}, whose rows form no episodes. Open it with rb.load.")
    source = table_file(path) if is_table_file(path) else None
    replay = loading.load(path, **options)
    memory = replay._memory
    # Opened in place, a `path=` file is the table itself, and others may be adding to its open episodes.
    if not (source and isinstance(memory, FileMemory) and memory.path.samefile(source)):
        replay.cut()
    return replay
