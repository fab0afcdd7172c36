"""A served table's checkpoint: an ordinary save, and beside it what keeps retries and keys right."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.cluster.served.keys import Lives
from rlbuffers.core.errors import ConfigError, FormatError, StorageError
from rlbuffers.core.files import sync, sync_folder, try_lock
from rlbuffers.replay import loading, settings
from rlbuffers.replay.files.manifest import MANIFEST, read_manifest
from rlbuffers.replay.storage.header import END

_NOTES, _CLAIM = "served.json", "served.lock"


class Notes(NamedTuple):
    identity: str
    lives: Lives
    written: Mapping[str, tuple[int, np.ndarray]]  # the number and the keys of each writer's last batch
    closed: bool


class Checkpoint:
    """The folder of one served table."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self._claim: int | None = None

    def begin(self, table: Any) -> tuple[Any, Lives]:
        """The table to serve: an empty one goes on from what the folder holds."""
        if not self._take():
            raise ConfigError(f"Another served table keeps its checkpoint in {self.folder}. Give each its own folder.")
        if not (self.folder / MANIFEST).exists():
            return table, Lives()
        saved = read_manifest(self.folder)
        if not table._header[END]:
            settings.check_compatible(table.kind, table._arguments(), saved["settings"], self.folder)
            options = {name: value for name, value in table._arguments().items() if name != "seed"}
            table = loading.load(self.folder, **options, shared=False)
        elif not self._has_rows_of(table, saved):
            raise ConfigError(
                f"{self.folder} holds a checkpoint of other rows, so it was left alone. Serve an empty table to go "
                "on from it, or give another folder."
            )
        return table, self._read().lives.following(table._header[END]) if (self.folder / _NOTES).exists() else Lives()

    def _has_rows_of(self, table: Any, manifest: dict[str, Any]) -> bool:
        """Whether the table has the keys and the rows of a save, by the checksums of a trial save of it."""
        if table._header[END] != manifest["state"]["end"]:
            return False
        try:
            with tempfile.TemporaryDirectory(prefix=".", dir=self.folder) as trial:
                table.save(trial)
                return _row_checksums(read_manifest(Path(trial))) == _row_checksums(manifest)
        except OSError as error:
            raise self._unwritable(error) from None

    def restore(self, identity: str) -> tuple[Any, Notes]:
        table, notes = loading.load(self.folder, shared=False), self._read()
        if notes.identity != identity:
            raise FormatError("another table has been saved there since.")
        self._take()  # on a file server, a lost node's claim can linger
        lives = notes.lives.following(table._header[END])
        # The notes go first, so they may know of batches that the table's save never got to.
        kept = {writer: last for writer, last in notes.written.items() if (lives.inward(last[1]) >= 0).all()}
        self._write(notes := notes._replace(lives=lives, written=kept))
        return table, notes

    def save(self, table: Any, notes: Notes) -> None:
        self._write(notes)
        table.save(self.folder)

    def _write(self, notes: Notes) -> None:
        written = {writer: [number, keys.tolist()] for writer, (number, keys) in notes.written.items()}
        data = {"identity": notes.identity, "lives": notes.lives.spans, "written": written, "closed": notes.closed}
        draft = self.folder / f".{_NOTES}"
        try:
            with open(draft, "w", encoding="utf-8") as file:
                file.write(json.dumps(data))
                sync(file)
            draft.replace(self.folder / _NOTES)
            sync_folder(self.folder)
        except OSError as error:
            raise self._unwritable(error) from None

    def _read(self) -> Notes:
        try:
            data = json.loads((self.folder / _NOTES).read_bytes())
            written = {writer: (number, np.array(keys, np.int64)) for writer, (number, keys) in data["written"].items()}
            return Notes(data["identity"], Lives(data["lives"]), written, data["closed"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise FormatError(f"{self.folder / _NOTES} cannot be read: {error}.") from None

    def _take(self) -> bool:
        """Claim the folder for as long as this process lives."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._claim = os.open(self.folder / _CLAIM, os.O_RDWR | os.O_CREAT, 0o666)
            return try_lock(self._claim)
        except OSError as error:
            raise self._unwritable(error) from None

    def release(self) -> None:
        if self._claim is not None:
            os.close(self._claim)
            self._claim = None

    def _unwritable(self, error: OSError) -> StorageError:
        return StorageError(f"The checkpoint in {self.folder} could not be written: {error.strerror or error}.")


def _row_checksums(manifest: dict[str, Any]) -> dict[str, Any]:
    """Of a save's arrays, less those that a new priority or a cut changes."""
    arrays = manifest["arrays"]
    return {
        name: (arrays[name]["shape"], arrays[name]["crc32"]) for name in arrays.keys() - {"masses", "links", "streams"}
    }
