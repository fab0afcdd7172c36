"""The library's own saved folders and `path=` files, as datasets."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.reader import blaming
from rlbuffers.replay import saving
from rlbuffers.replay.manifest import MANIFEST
from rlbuffers.replay.memory import is_table_file, read_description, table_file
from rlbuffers.schema.serialize import schema_from_data


def is_saved(path: Path) -> bool:
    with blaming(path):
        return (path / MANIFEST).is_file() or (table_file(path).is_file() and is_table_file(path))


def saved_settings(path: Path) -> dict[str, Any]:
    """`kind`, `schema` and the constructor's other arguments."""
    if (path / MANIFEST).is_file():
        return saving.describe(path)
    settings = read_description(table_file(path))[0]
    return {**settings, "schema": schema_from_data(settings["schema"])}


def load_saved(path: Path, settings: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    if settings["kind"] != "Replay":
        raise FormatError(f"{path} holds a {settings['kind']}, whose rows form no episodes. Open it with rb.load.")
    replay = saving.load(path, **options)
    if (path / MANIFEST).is_file():  # a `path=` file is the table itself, and others may be writing to it
        replay.cut()
    return replay
