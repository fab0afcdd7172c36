"""The arrays of an HDF5 file, and never those of another file that it points to.

This uses h5py's low-level interface, which opens an array several times faster. A file can have millions.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.checks import require
from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.array_file import MAX_GROUP_DEPTH, ArrayFile
from rlbuffers.datasets.columns import TEXT, Key, info_advice, name_of
from rlbuffers.datasets.reader import BLOCK_BYTES

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LARGEST_CACHE = 256 << 20
_OUTSIDE = "Only data inside the file is read: copy it in, with h5repack --merge for one."


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        for start in (0, *(512 << doubling for doubling in range(16))):  # a user block may come first
            file.seek(start)
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return True
    return False


class Hdf5(ArrayFile["Hdf5Column"]):
    kind = "HDF5"

    def __init__(self, path: Path) -> None:
        self.h5py = require("h5py", "datasets")
        self.file = self.h5py.File(path, "r")
        self.root = self.h5py.h5g.open(self.file.id, b"/")
        self._types: dict[bytes, tuple[np.dtype, Any]] = {}
        self.top = self.names(self.root)
        # HDF5's cache of descriptions takes ten times its nominal size, and only the root's names are read twice.
        cache = self.file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = min((1 << 19) + 64 * len(self.top), 1 << 26)
        self.file.id.set_mdc_config(cache)

    def close(self) -> None:
        self.file.close()

    def names(self, group: Any) -> list[str]:
        found: list[bytes] = []
        group.links.iterate(found.append)
        return [name.decode() for name in found]

    def has(self, group: Any, name: str) -> bool:
        return group.links.exists(name.encode())

    def is_group(self, node: Any) -> bool:
        return isinstance(node, self.h5py.h5g.GroupID)

    def open(self, group: Any, name: str, depth: int = 0) -> Any:
        """A member of a group: a group, or an array."""
        h5py, encoded = self.h5py, name.encode()
        try:
            kind = group.links.get_info(encoded).type
        except (KeyError, RuntimeError, ValueError):
            if group.links.exists(encoded):
                raise
            raise FormatError(f"{name} is missing.") from None
        if kind == h5py.h5l.TYPE_SOFT:
            return self._follow(group, group.links.get_val(encoded).decode(), depth + 1)
        if kind != h5py.h5l.TYPE_HARD:
            raise FormatError(f"{name} is a link to another file. {_OUTSIDE}")
        node = h5py.h5o.open(group, encoded)
        if isinstance(node, h5py.h5d.DatasetID):
            self._check_storage(node, name, depth)
        elif not self.is_group(node):
            raise FormatError(f"{name} is neither an array nor a group.")
        return node

    def _follow(self, group: Any, path: str, depth: int) -> Any:
        if depth > MAX_GROUP_DEPTH:
            raise FormatError(f"the link to {path} leads in a circle.")
        node = self.root if path.startswith("/") else group
        for name in path.split("/"):
            node = node if name in ("", ".") else self.open(node, name, depth)
        return node

    def _check_storage(self, array: Any, name: str, depth: int) -> None:
        layout = array.get_create_plist()
        if layout.get_external_count():
            raise FormatError(f"{name} keeps its values in another file. {_OUTSIDE}")
        if layout.get_layout() == self.h5py.h5d.VIRTUAL:
            for source in range(layout.get_virtual_count()):
                if layout.get_virtual_filename(source) != ".":
                    raise FormatError(f"{name} is a virtual dataset over another file. {_OUTSIDE}")
                self._follow(self.root, layout.get_virtual_dsetname(source), depth + 1)

    def as_column(self, array: Any, key: Key) -> Hdf5Column:
        return Hdf5Column(self, array, key)

    def types_of(self, array: Any) -> tuple[np.dtype, Any]:
        """The dtype to read an array as, and HDF5's name for it. Working those out takes longer than a short read."""
        stored = array.get_type()
        code = stored.encode()
        if code not in self._types:
            dtype = stored.dtype if stored.dtype.isnative else stored.dtype.newbyteorder("=")
            self._types[code] = dtype, self.h5py.h5t.py_create(dtype)
        return self._types[code]


class Hdf5Column:
    """A `Column`. Where `blobs`, each row is an array of bytes of its own length."""

    def __init__(self, file: Hdf5, array: Any, key: Key) -> None:
        self._file, self._array, self._key = file, array, key
        self.shape: tuple[int, ...] = array.shape or ()
        self._stored, self._memory_type = file.types_of(array)
        self._text = self._stored.kind in "OS" and file.h5py.check_string_dtype(self._stored) is not None
        self.blobs = self._stored.kind == "O" and file.h5py.check_vlen_dtype(self._stored) == np.uint8
        self.dtype = TEXT if self._text else self._stored
        if self._stored.kind == "O" and not (self._text or (self.blobs and key[0] != "infos")):
            raise FormatError(f"{name_of(key)} holds references or rows of varying length.{info_advice(key)}")
        self._dataset: Any = None

    def __getitem__(self, rows: slice) -> np.ndarray:
        try:
            if self._stored.kind in "biuf" and not rows.start and (rows.stop is None or rows.stop >= self.shape[0]):
                values, everything = np.empty(self.shape, self._stored), self._file.h5py.h5s.ALL
                self._array.read(everything, everything, values, self._memory_type)
                return values
            self._dataset = self._open_for_ranges() if self._dataset is None else self._dataset
            if self._text:
                return self._dataset.asstr("utf-8")[rows]
            return self._dataset[rows].astype(self._stored, copy=False)
        except (OSError, UnicodeError) as error:
            raise FormatError(
                f"{name_of(self._key)} is damaged, or needs a compression filter that is not installed ({error})."
            ) from error

    def scalar(self) -> Any:
        if math.prod(self.shape) != 1 or self._array.shape is None:
            raise FormatError(f"{name_of(self._key)} has the shape {self.shape}, but must be a single value.")
        if self._stored.kind in "biuf":
            return self[:].item()
        return np.asarray(self._file.h5py.Dataset(self._array).asstr("utf-8")[()]).item()

    def is_written(self) -> bool:
        """HDF5 gives a fill value for the parts of an array that nobody wrote."""
        layout, h5d = self._array.get_create_plist(), self._file.h5py.h5d
        if layout.get_layout() == h5d.CHUNKED:
            chunks = math.prod(-(-size // chunk) for size, chunk in zip(self.shape, layout.get_chunk(), strict=True))
            return self._array.get_num_chunks() >= chunks
        return layout.get_layout() == h5d.VIRTUAL or not math.prod(self.shape) or self._array.get_storage_size() > 0

    def _open_for_ranges(self) -> Any:
        """A compressed chunk can span many blocks, and would be inflated again for each without a cache."""
        h5py, layout = self._file.h5py, self._array.get_create_plist()
        if layout.get_nfilters():
            chunk = layout.get_chunk()
            across = math.prod(-(-size // width) for size, width in zip(self.shape[1:], chunk[1:], strict=True))
            stripe = across * math.prod(chunk) * self._stored.itemsize
            if stripe > BLOCK_BYTES // 4:
                access, name = h5py.h5p.create(h5py.h5p.DATASET_ACCESS), h5py.h5i.get_name(self._array)
                access.set_chunk_cache(min(32 * across, 1 << 20) + 1, min(2 * stripe, _LARGEST_CACHE), 0.0)
                self._array.close()  # the first handle to an array decides its cache
                self._array = h5py.h5d.open(self._file.root, name, dapl=access)
        return h5py.Dataset(self._array, readonly=True)
