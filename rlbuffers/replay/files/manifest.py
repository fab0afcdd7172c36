"""A saved folder: a JSON manifest with checksums, beside plain `.npy` arrays that are written and read in pieces.

A save syncs its new `data-` folder before it replaces the manifest. It then removes the other `data-` folders, but for
any on which a reader holds a shared lock, and leaves other files alone. A manifest may have up to 16 MiB. Its
indentation, line endings and encoding do not count towards its checksum.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import secrets
import shutil
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from rlbuffers.core.errors import ConfigError, FormatError, StorageError
from rlbuffers.core.files import PathLike, sync, sync_folder, try_lock
from rlbuffers.replay.storage.lock import Lock

FORMAT = "rlbuffers"
FIRST_VERSION, VERSION = 1, 2  # of both formats: the oldest and the newest
MANIFEST = "manifest.json"
MAX_MANIFEST = 16 << 20  # bytes
CHUNK = 1 << 24  # bytes moved at a time
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_FILE = re.compile(r"\w[\w.-]*\.npy", re.ASCII)

_folder_locks: weakref.WeakValueDictionary[Path, Lock] = weakref.WeakValueDictionary()


class ArrayWriter:
    """An array that grows along its first axis. The `.npy` header leaves room for any length."""

    def __init__(self, path: Path, dtype: np.dtype, row_shape: tuple[int, ...]) -> None:
        self._path, self._dtype, self._row_shape = path, dtype.newbyteorder("<"), row_shape
        self._rows = self._checksum = 0
        self._write_header("xb")

    def append(self, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data
        with open(self._path, "ab") as file:
            file.write(data)
        self._rows, self._checksum = self._rows + len(rows), zlib.crc32(data, self._checksum)

    def finish(self) -> dict[str, Any]:
        self._write_header("r+b", durable=True)
        shape = [self._rows, *self._row_shape]
        return {"file": self._path.name, "dtype": self._dtype.name, "shape": shape, "crc32": self._checksum}

    def _write_header(self, mode: str, durable: bool = False) -> None:
        described = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._rows, *self._row_shape)}
        with open(self._path, mode) as file:
            npy.write_array_header_1_0(file, described)
            if durable:
                sync(file)


class FolderWriter:
    """One save. Its arrays go in a new subfolder, and replacing the manifest commits the save."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._data = folder, folder / f"data-{secrets.token_hex(8)}"
        self._arrays: dict[str, ArrayWriter] = {}

    def array(self, name: str, dtype: np.dtype, row_shape: tuple[int, ...]) -> ArrayWriter:
        readable = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:100]
        self._arrays[name] = ArrayWriter(self._data / f"{len(self._arrays)}-{readable}.npy", dtype, row_shape)
        return self._arrays[name]

    def run(self, write: Callable[[FolderWriter], dict[str, Any]]) -> None:
        """`write(self)` adds the arrays, and returns the rest of the manifest, with its `version`."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            _check_replaceable(self._folder)
            # Two savers would each clear away the other's arrays. A process has one lock for the folder, since a
            # signal handler's save may interrupt another.
            new_lock = Lock(partial(_open_for_locking, self._folder), name="folder")
            self._lock = _folder_locks.setdefault(self._folder.resolve(), new_lock)
            self._lock.hold(math.inf, self._save, write)
        except OSError as error:
            if isinstance(error, TimeoutError | StorageError):
                raise
            problem = f"{self._folder} could not be saved: {error.strerror or error}."
            raise StorageError(f"{problem} Any earlier save there is unchanged.") from None

    def _save(self, write: Callable[[FolderWriter], dict[str, Any]]) -> None:
        try:
            self._clear()
            self._data.mkdir()
            manifest = {"format": FORMAT, **write(self), "data": self._data.name}
            manifest["arrays"] = {name: array.finish() for name, array in self._arrays.items()}
            with open(self._data / MANIFEST, "x", encoding="utf-8") as file:
                json.dump({**manifest, "crc32": _checksum(manifest)}, file, indent=1, allow_nan=False)
                sync(file)
            sync_folder(self._data)
            sync_folder(self._folder)
            os.replace(self._data / MANIFEST, self._folder / MANIFEST)
            sync_folder(self._folder)
        finally:
            self._clear()

    def _clear(self) -> None:
        """Remove the arrays that the manifest does not name: an earlier save's, or those of one that failed."""
        if self._lock.depth > 1:  # the interrupted save still needs its arrays
            return
        found = [child for child in self._folder.iterdir() if _DATA_FOLDER.fullmatch(child.name)]
        try:
            current = read_manifest(self._folder)["data"] if (self._folder / MANIFEST).exists() else None
        except FormatError:
            current = None
        for child in found:
            if child.name != current:
                _remove_unless_in_use(child)


class ArrayReader:
    """An array whose file has the form and the size that the manifest states. The file is open only during a read,
    since a table may have more arrays than a process may have open files."""

    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        if not _FILE.fullmatch(entry["file"]):
            raise FormatError(f"{folder.parent / MANIFEST} names the file {entry['file']!r}, which is not its own.")
        self.path, self.shape, self._checksum = folder / entry["file"], tuple(entry["shape"]), entry["crc32"]
        self.dtype = np.dtype(entry["dtype"]).newbyteorder("<")
        with open(self.path, "rb") as file:
            try:
                valid = npy.read_magic(file) == (1, 0)
                valid = valid and npy.read_array_header_1_0(file) == (self.shape, False, self.dtype)
            except Exception:  # NumPy's parser raises many kinds
                valid = False
            self._start = self._position = file.tell()
            found = os.fstat(file.fileno()).st_size
        if not valid or self.dtype.kind not in "biufc":
            raise FormatError(f"{self.path} is corrupt or truncated: its header is not the one in the manifest.")
        if found != (wanted := self._start + math.prod(self.shape) * self.dtype.itemsize):
            cause = "truncated" if found < wanted else "corrupt"
            raise FormatError(f"{self.path} is {cause}: it has {found:,} bytes, not {wanted:,}.")

    def verify(self) -> None:
        checksum = 0
        with self._open_at(self._start) as file:
            while data := file.read(CHUNK):
                checksum = zlib.crc32(data, checksum)
        if checksum != self._checksum:
            raise FormatError(f"{self.path} is corrupt: its checksum is not the one in the manifest.")

    def read(self, count: int) -> np.ndarray:
        """The next rows."""
        rows = np.empty((count, *self.shape[1:]), self.dtype)
        with self._open_at(self._position) as file:
            if file.readinto(rows.reshape(-1).view(np.uint8).data) != rows.nbytes:
                raise FormatError(f"{self.path} has fewer rows than the rest of the folder calls for.")
        self._position += rows.nbytes
        return rows.astype(self.dtype.newbyteorder("="), copy=False)

    @contextlib.contextmanager
    def _open_at(self, position: int) -> Iterator[BufferedReader]:
        try:
            with open(self.path, "rb") as file:
                file.seek(position)
                yield file
        except OSError as error:
            raise FormatError(f"{self.path} cannot be read: {error.strerror}.") from None


@contextlib.contextmanager
def open_saved(folder: Path) -> Iterator[tuple[dict[str, Any], dict[str, ArrayReader]]]:
    """A folder's manifest and arrays, whose checksums have yet to be verified. No save deletes them meanwhile."""
    while True:
        manifest = read_manifest(folder)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(_in_use(data := folder / manifest["data"]))
                arrays = {name: ArrayReader(data, entry) for name, entry in manifest["arrays"].items()}
            except OSError as error:
                if read_manifest(folder) != manifest:  # a save has just replaced it
                    continue
                raise FormatError(f"{error.filename} cannot be read: {error.strerror}.") from None
            yield manifest, arrays
            return


@contextlib.contextmanager
def _in_use(data: Path) -> Iterator[None]:
    """Hold a shared lock on a folder of arrays, where the system can."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(data, os.O_RDONLY))
            with contextlib.suppress(OSError):  # some network file systems lock no folder
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


def _remove_unless_in_use(data: Path) -> None:
    """Arrays that are being loaded are left for the next save to remove."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        if sys.platform != "win32":
            stack.callback(os.close, descriptor := os.open(data, os.O_RDONLY))
            if not try_lock(descriptor):
                return
        shutil.rmtree(data, ignore_errors=True)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = _parse(path)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise FormatError(f"{path} is not the manifest of a saved table. For other datasets, use rb.load_dataset.")
    if type(version := manifest.get("version")) is int and version > VERSION:
        raise FormatError(f"{path} has format version {version}, newer than {VERSION}. Upgrade rlbuffers.")
    stated = manifest.pop("crc32", None)
    is_known = version in range(FIRST_VERSION, VERSION + 1)
    if not is_known or stated != _checksum(manifest) or not _DATA_FOLDER.fullmatch(str(manifest.get("data"))):
        raise FormatError(f"{path} is corrupt or was edited: it does not match its checksum.")
    return manifest


def as_folder(folder: PathLike) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ConfigError(f"Give the path of a folder, not {folder!r}.")
    return Path(folder).expanduser()


def _parse(path: Path) -> Any:
    try:
        with open(path, "rb") as file:
            text = file.read(MAX_MANIFEST + 1)
        if len(text) > MAX_MANIFEST:
            raise FormatError(f"{path} is larger than the limit of {MAX_MANIFEST >> 20} MiB for a manifest.")
        return json.loads(text)  # which finds the encoding, and passes over a BOM
    except OSError as error:
        fix = "Give a folder that `save` wrote; other datasets open with rb.load_dataset."
        raise FormatError(f"{path} cannot be read: {error.strerror}. {fix}") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is corrupt or truncated: it is not JSON ({error}).") from None


def _checksum(manifest: dict[str, Any]) -> int:
    """The CRC-32 of the parsed content, so that another indentation, encoding or line ending changes nothing."""
    try:
        return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    except RecursionError:
        return -1


def _check_replaceable(folder: Path) -> None:
    if not (folder / MANIFEST).exists():
        return
    try:
        found = _parse(folder / MANIFEST)
    except FormatError:  # a damaged save may be replaced
        ours = any(_DATA_FOLDER.fullmatch(child.name) for child in folder.iterdir())
    else:
        ours = isinstance(found, dict) and found.get("format") == FORMAT
    if not ours:
        raise ConfigError(f"{folder} has a {MANIFEST} that is not a saved table's. Save to another folder.")


def _open_for_locking(folder: Path) -> int:
    return os.open(folder / ".lock", os.O_RDWR | os.O_CREAT) if os.name == "nt" else os.open(folder, os.O_RDONLY)
