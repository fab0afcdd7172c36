"""A served table's checkpoint: an ordinary save, and a file with the state that keeps retries and keys right."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.cluster.served.keys import KeyMap
from rlbuffers.core.errors import ConfigError, FormatError, StorageError
from rlbuffers.core.files import replacing, sync_folder, try_lock
from rlbuffers.replay import loading, settings
from rlbuffers.replay.base import BaseTable
from rlbuffers.replay.files.manifest import MANIFEST, read_manifest
from rlbuffers.replay.storage.header import END

_STATE_FILE, _LOCK_FILE = "served.json", "served.lock"


class LastWrite(NamedTuple):
    """A writer's last batch, remembered so that a repeated request is not stored twice."""

    number: int
    keys: np.ndarray


class ServerState(NamedTuple):
    identity: str
    key_map: KeyMap
    last_writes: Mapping[str, LastWrite]
    closed: bool


class Checkpoint:
    """The folder of one served table."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self._lock_descriptor: int | None = None

    def begin(self, table: BaseTable) -> tuple[BaseTable, KeyMap]:
        """The table to serve: an empty one goes on from what the folder holds."""
        if not self._lock_folder():
            raise ConfigError(f"Another served table keeps its checkpoint in {self.folder}. Give each its own folder.")
        if not (self.folder / MANIFEST).exists():
            return table, KeyMap()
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
        return table, self._read().key_map.after_restart(table._header[END]) if (
            self.folder / _STATE_FILE
        ).exists() else KeyMap()

    def _has_rows_of(self, table: BaseTable, manifest: dict[str, Any]) -> bool:
        """Whether the table has the keys and the rows of a save, by the checksums of a trial save of it."""
        if table._header[END] != manifest["state"]["end"]:
            return False
        try:
            with tempfile.TemporaryDirectory(prefix=".", dir=self.folder) as trial:
                table.save(trial)
                return _row_checksums(read_manifest(Path(trial))) == _row_checksums(manifest)
        except OSError as error:
            raise self._unwritable(error) from None

    def restore(self, identity: str, arguments: dict[str, Any]) -> tuple[BaseTable, ServerState]:
        """The table's `arguments` supply its view and selector, whose functions a save lacks."""
        given = {name: arguments[name] for name in ("selector", "view") if name in arguments}
        table, state = loading.load(self.folder, shared=False, **given), self._read()
        if state.identity != identity:
            raise FormatError("another table has been saved there since.")
        self._lock_folder()  # on a file server, a lost node's lock can linger
        key_map = state.key_map.after_restart(table._header[END])
        # The state is saved first, so it may list batches that the table's save never got to.
        kept = {writer: last for writer, last in state.last_writes.items() if (key_map.to_table(last.keys) >= 0).all()}
        self._write(state := state._replace(key_map=key_map, last_writes=kept))
        return table, state

    def save(self, table: BaseTable, state: ServerState) -> None:
        self._write(state)
        table.save(self.folder)

    def _write(self, state: ServerState) -> None:
        written = {writer: [number, keys.tolist()] for writer, (number, keys) in state.last_writes.items()}
        data = {"identity": state.identity, "lives": state.key_map.spans, "written": written, "closed": state.closed}
        try:
            with replacing(self.folder / _STATE_FILE) as file:
                file.write(json.dumps(data).encode())
            sync_folder(self.folder)
        except OSError as error:
            raise self._unwritable(error) from None

    def _read(self) -> ServerState:
        try:
            data = json.loads((self.folder / _STATE_FILE).read_bytes())
            written = {
                writer: LastWrite(number, np.array(keys, np.int64))
                for writer, (number, keys) in data["written"].items()
            }
            return ServerState(data["identity"], KeyMap(data["lives"]), written, data["closed"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise FormatError(f"{self.folder / _STATE_FILE} cannot be read: {error}.") from None

    def _lock_folder(self) -> bool:
        """Lock the folder for as long as this process lives."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock_descriptor = os.open(self.folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            return try_lock(self._lock_descriptor)
        except OSError as error:
            raise self._unwritable(error) from None

    def release(self) -> None:
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def _unwritable(self, error: OSError) -> StorageError:
        return StorageError(f"The checkpoint in {self.folder} could not be written: {error.strerror or error}.")


def _row_checksums(manifest: dict[str, Any]) -> dict[str, Any]:
    """The shapes and checksums of a save's arrays, less the arrays that a new priority or a cut changes."""
    arrays = manifest["arrays"]
    return {
        name: (arrays[name]["shape"], arrays[name]["crc32"]) for name in arrays.keys() - {"masses", "links", "streams"}
    }
