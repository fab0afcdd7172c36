"""Which format a path holds, by its content."""

from __future__ import annotations

import contextlib
import zipfile
from pathlib import Path
from typing import Any

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.d3rlpy import D3rlpyReader
from rlbuffers.datasets.flat import FlatReader
from rlbuffers.datasets.hdf5 import Hdf5, is_hdf5
from rlbuffers.datasets.imitation import ImitationReader
from rlbuffers.datasets.minari.arrow import ARROW_START, PARQUET_START, MinariArrowReader
from rlbuffers.datasets.minari.hdf5 import EPISODE_GROUP, MinariHdf5Reader
from rlbuffers.datasets.minari.metadata import MAIN_FILE, METADATA, SPACES, read_json
from rlbuffers.datasets.reader import Infos, Reader

_KNOWN = "The known formats are D4RL and d3rlpy HDF5, Minari, imitation's .npz, and a Replay's saved folder."
_LOOKALIKES = {
    b"\x80": "it is a pickle, and nothing is ever unpickled.",
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Fetch that with git lfs pull.",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first.",
    ARROW_START: "it is a single Arrow file. If it belongs to a Minari dataset, give the dataset's folder.",
    PARQUET_START: "it is a single Parquet file. If it belongs to a Minari dataset, give the dataset's folder.",
}


def open_reader(path: Path, infos: Infos = False) -> Reader:
    """A reader of another library's file or folder, which the caller closes. Errors do not yet name the path."""
    if path.is_dir():
        return _open_folder(path, infos)
    if not path.is_file():
        raise FormatError("it is not a regular file." if path.exists() else "there is no such file or folder.")
    if is_hdf5(path):
        return _open_hdf5(path, infos)
    if path.name == METADATA:
        return _open_folder(path.parent, infos)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK"):
        with contextlib.ExitStack() as stack:
            reader = ImitationReader(path, stack.enter_context(zipfile.ZipFile(path)), infos)
            stack.pop_all()
        return reader
    reasons = (reason for prefix, reason in _LOOKALIKES.items() if start.startswith(prefix))
    raise FormatError(next(reasons, f"it is in no known format. {_KNOWN}") if start else "the file is empty.")


def _minari_folder(path: Path) -> Path | None:
    """The folder with a Minari dataset's files, given that folder or the one above it."""
    folders = (path / "data", path)
    return next((f for f in folders if (f / METADATA).is_file() or (f / MAIN_FILE).is_file()), None)


def _open_folder(path: Path, infos: Infos) -> Reader:
    if (folder := _minari_folder(path)) is None:
        inside = (found.parent.parent for depth in range(1, 4) for found in path.glob(f"{'*/' * depth}data/{METADATA}"))
        hint = f"Give one dataset, such as {first}." if (first := next(inside, None)) else _KNOWN
        raise FormatError(f"this folder has neither manifest.json nor data/{METADATA}. {hint}")
    if (main := folder / MAIN_FILE).is_file():
        if not is_hdf5(main):
            raise FormatError(f"{MAIN_FILE} is not an HDF5 file. It may be empty, damaged, or a Git LFS pointer.")
        return _open_hdf5(main, infos)
    content = read_json(folder / METADATA)
    if content.get("data_format", "hdf5") == "hdf5" and not (folder / "0").is_dir():
        raise FormatError(f"it has a {METADATA}, but neither {MAIN_FILE} nor a folder for each episode.")
    return MinariArrowReader(folder, content, infos)


def _open_hdf5(path: Path, infos: Infos) -> Reader:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(contextlib.closing(Hdf5(path)))
        names = file.top
        reader: Reader
        if "observations" in names:
            reader = FlatReader(path, file, infos)
        elif "num_episodes" in names and "columns" in names:
            reader = D3rlpyReader(path, file)
        elif path.name == MAIN_FILE or any(map(EPISODE_GROUP.fullmatch, names)):
            reader = MinariHdf5Reader(path, file, _metadata_beside(path), infos)
        else:
            raise FormatError(f"it holds {names[:12]}, but neither observations nor episode_0. {_KNOWN}")
        stack.pop_all()
    return reader


def _metadata_beside(path: Path) -> dict[str, Any] | None:
    """Beside a file that was renamed, a metadata.json may describe something else."""
    if not (beside := path.with_name(METADATA)).is_file():
        return None
    if path.name == MAIN_FILE:
        return read_json(beside)
    if path.with_name(MAIN_FILE).exists():
        return None
    content = read_json(beside)
    return content if SPACES["observations"] in content else None
