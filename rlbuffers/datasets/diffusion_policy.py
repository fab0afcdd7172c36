"""Diffusion Policy's replay buffer: a zarr store, in a folder or a zip, with `data/*` and `meta/episode_ends`."""

from __future__ import annotations

import contextlib
import math
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.checks import require
from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import Column, Key, chosen
from rlbuffers.datasets.flat import FlatReader
from rlbuffers.datasets.reader import Fields, ReadOptions, SurveyProgress, errors_about
from rlbuffers.datasets.streamed import Pieces, StreamedColumn, in_pieces

_MARKERS = ("meta/episode_ends/.zarray", "meta/episode_ends/zarr.json")  # in zarr's formats 2 and 3
_BLOSC_SIZE = slice(12, 16)  # where a chunk states its own length
_PARTS = {"action": "actions", "actions": "actions", "reward": "rewards", "rewards": "rewards"}
_PARTS |= {name: name for name in ("done", "dones", "terminated", "truncated")}


def is_replay_buffer(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in _MARKERS)


def zipped_replay_buffers(entries: Iterable[str]) -> list[str]:
    """The folders, within a zip archive of these entries, that hold a replay buffer. The root is ""."""
    return sorted({name.removesuffix(marker) for name in entries for marker in _MARKERS if name.endswith(marker)})


class DiffusionPolicyReader(FlatReader):
    def __init__(self, path: Path, options: ReadOptions, zipped: list[str] | None = None) -> None:
        """`zipped` is what `zipped_replay_buffers` found, if `path` is an archive."""
        zarr = require("zarr", "robots")
        if zipped and len(zipped) > 1:
            raise FormatError(f"it holds {len(zipped)} zarr stores, such as {zipped[0]}. Unpack it, and give one.")
        with contextlib.ExitStack() as stack:
            self._folder = zipfile.Path(stack.enter_context(zipfile.ZipFile(path)), zipped[0]) if zipped else path
            store = zarr.storage.ZipStore(path, mode="r") if zipped else zarr.storage.LocalStore(path, read_only=True)
            self._root = zarr.open_group(store, path=zipped[0] if zipped else "", mode="r", use_consolidated=False)
            stack.callback(store.close)
            self._arrays: dict[str, tuple[Key, Any]] = {}  # by their places in the store
            for place, key in _keys(_members(self._folder / "data"), options.fields).items():
                self._open(place, key)
            arrays: dict[Key, Column] = {
                key: StreamedColumn(place, array.shape, array.dtype, partial(_pieces, place, array))
                for place, (key, array) in self._arrays.items()
            }
            format = f"Diffusion Policy zarr {self._root.metadata.zarr_format}"
            super().__init__(path, format, arrays, options.ends, arrays["episode_ends",])
            self.close = stack.pop_all().close

    def _open(self, place: str, key: Key) -> None:
        try:
            node = self._root[place]
        except Exception as error:  # zarr has no one class for these
            raise FormatError(
                f"{place} is damaged, or needs a codec that is not registered ({type(error).__name__}: {error})."
            ) from error
        if not hasattr(node, "shape"):
            for name in _members(self._folder / place):
                self._open(f"{place}/{name}", (*key, name))
        elif "pickle" in repr([node.filters, node.compressors, node.serializer]).lower():
            raise FormatError(f"{place} is pickled, and nothing is ever unpickled. Save plain arrays.")
        else:
            self._arrays[place] = key, node

    def _check_written(self, progress: SurveyProgress) -> None:
        """zarr fills in a chunk that is missing, and Blosc, the usual codec, decodes a cut chunk to wrong numbers."""
        for done, (place, (key, array)) in enumerate(self._arrays.items()):
            progress.advance(done, len(self._arrays))
            grid = [-(-size // chunk) for size, chunk in zip(array.shape, array.shards or array.chunks, strict=True)]
            is_blosc, absent = not array.shards and "Blosc" in repr(array.compressors[-1:]), 0
            for chunk in (f"{place}/{array.metadata.encode_chunk_key(index)}" for index in np.ndindex(*grid)):
                if not (file := self._folder / chunk).exists():
                    absent += 1
                elif is_blosc and int.from_bytes((data := file.read_bytes())[_BLOSC_SIZE], "little") > len(data):
                    raise FormatError(f"{chunk} is cut short.")
            if absent and key[0] in ("observations", "actions"):
                self.notes.append(
                    f"{place} lacks {absent:,} of its {math.prod(grid):,} chunks, which load as {array.fill_value}."
                    " zarr leaves out a chunk of only that value; otherwise the copy is incomplete."
                )


def _keys(names: list[str], fields: Fields) -> dict[str, Key]:
    """The places to read, and the path of each within a step."""
    observations = chosen([name for name in names if name not in _PARTS], fields)
    keys: dict[str, Key] = {f"data/{name}": ("observations", name) for name in observations}
    keys |= {f"data/{name}": (_PARTS[name],) for name in names if name in _PARTS}
    if ("actions",) not in keys.values() or not observations:
        raise FormatError(
            f"data holds {', '.join(names) or 'nothing'}, but needs action and at least one observation. For other"
            " layouts, open it with zarr, and give its arrays to rb.load_arrays."
        )
    return keys | {"meta/episode_ends": ("episode_ends",)}


def _members(folder: Path | zipfile.Path) -> list[str]:
    """zarr's own list passes over a member that has lost its description, and fails on any unknown codec."""
    found: Iterable[Path | zipfile.Path] = folder.iterdir() if folder.is_dir() else []
    return sorted(member.name for member in found if member.is_dir() and not member.name.startswith("."))


def _pieces(place: str, array: Any) -> Pieces:
    with errors_about(place):
        yield from in_pieces(array)
