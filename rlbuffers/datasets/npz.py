"""The arrays of a NumPy `.npz` file, read a range of rows at a time. Nothing is unpickled."""

from __future__ import annotations

import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import FormatError, MemoryLimitError
from rlbuffers.core.machine import available_memory
from rlbuffers.datasets import columns
from rlbuffers.datasets.array_file import ArrayFile
from rlbuffers.datasets.columns import TEXT, Key, info_advice, name_of
from rlbuffers.datasets.reader import errors_about

ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")  # the second is that of an archive with no entries
_SUFFIX = ".npy"


class Npz(ArrayFile["NpzColumn"]):
    """Any zip archive. A group is a dict, an array is its entry, and a slash in a name, as in `infos/qpos`, nests."""

    kind = ".npz"

    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path)
        entries = [entry for entry in self._archive.infolist() if not entry.is_dir()]
        self.entries = [entry.filename for entry in entries]
        self.has_arrays = any(name.endswith(_SUFFIX) for name in self.entries)
        self.root = {}
        for entry in entries:
            *groups, name = entry.filename.split("/")
            group = self.root
            for outer in groups:
                group = group.setdefault(f"{outer}/", {})
            group[name] = entry
        self.top = self.names(self.root)

    def close(self) -> None:
        self._archive.close()

    def names(self, group: dict[str, Any]) -> list[str]:
        return list(dict.fromkeys(name[:-1] if name.endswith("/") else name.removesuffix(_SUFFIX) for name in group))

    def has(self, group: dict[str, Any], name: str) -> bool:
        return name in self.names(group)

    def open(self, group: dict[str, Any], name: str) -> Any:
        found = [group[stored] for stored in (f"{name}{_SUFFIX}", f"{name}/") if stored in group]
        if len(found) > 1:
            raise FormatError(f"{name} is both an array and a group. Save the file again with one of them renamed.")
        if not found:
            raise FormatError(f"{name} is not a NumPy array." if name in group else f"{name} is missing.")
        return found[0]

    def is_group(self, node: Any) -> bool:
        return isinstance(node, dict)

    def as_column(self, array: zipfile.ZipInfo, key: Key) -> NpzColumn:
        return NpzColumn(self._archive, array, key)


class NpzColumn:
    """A `Column` over a stream that is read forwards. A range that starts before the last one starts it again."""

    blobs = False

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, key: Key) -> None:
        self._archive, self._entry, self._name = archive, entry, name_of(key)
        with errors_about(self._name):
            self._rewind()
        if self._stored.hasobject:
            advice = info_advice(key) if len(key) > 1 else " Leave infos= out." if key == ("infos",) else ""
            raise FormatError(f"{self._name} is pickled, and nothing is ever unpickled. Save plain arrays.{advice}")
        self.dtype = TEXT if self._stored.kind in "US" else self._stored.newbyteorder("=")
        columns.field_of(key, (), self.dtype)
        columns.rows_of(key, self)
        self._size, held = math.prod(self.shape) * self._stored.itemsize, entry.file_size - self._stream.tell()
        if self._size != held or min(self.shape) < 0:
            raise FormatError(
                f"{self._name} declares {self.shape} of {self._stored}, which is {self._size:,} bytes, but holds"
                f" {held:,}."
            )

    def is_written(self) -> bool:
        return True

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        with errors_about(self._name):  # zipfile compares the checksum when it reaches the end
            values = self._whole()[start:stop] if self._fortran_order else self._range(start, stop)
            if self._stored.kind == "S":
                values = np.char.decode(values, "utf-8")
            return values.astype(self.dtype, copy=False)

    def _rewind(self) -> None:
        npy, self._stream = np.lib.format, self._archive.open(self._entry)
        read_header = npy.read_array_header_1_0 if npy.read_magic(self._stream)[0] == 1 else npy.read_array_header_2_0
        self.shape, self._fortran_order, self._stored = read_header(self._stream)
        self._held: np.ndarray | None = None  # the last rows that were read
        self._next = 0  # the row that the stream has come to

    def _range(self, start: int, stop: int) -> np.ndarray:
        if start < self._next - (0 if self._held is None else len(self._held)):
            self._rewind()
        count, row_shape = max(stop - self._next, 0), self.shape[1:]
        data = self._stream.read(count * math.prod(row_shape) * self._stored.itemsize)
        values = np.ndarray((count, *row_shape), self._stored, data)
        earlier = values[:0] if self._held is None else self._held[len(self._held) - (self._next - start) :]
        self._held = np.concatenate([earlier, values[max(start - self._next, 0) :]])
        self._next += count
        return self._held[: stop - start]

    def _whole(self) -> np.ndarray:
        if self._held is None:
            if 2 * self._size > available_memory():
                raise MemoryLimitError(
                    f"{self._name} is stored in Fortran order, so it cannot be streamed, and it exceeds memory."
                    " Save it again after np.ascontiguousarray."
                )
            self._held = np.ndarray(self.shape, self._stored, self._stream.read(), order="F")
        return self._held
