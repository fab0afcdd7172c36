"""The refusal of a file or folder in no known format: what was seen there, and which formats are read."""

from __future__ import annotations

import codecs
import contextlib
from collections.abc import Callable

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.minari.arrow import ARROW_START, PARQUET_START

ListNames = Callable[[tuple[str, ...]], list[str]]  # the names at a path inside a folder, an archive or an HDF5 file

_KNOWN_FORMATS = (
    "load_dataset reads D4RL's arrays (observations, actions, rewards and terminals) in an HDF5 or .npz file, d3rlpy's"
    " and robomimic's HDF5, a Minari or LeRobot dataset's folder, Diffusion Policy's zarr, imitation's .npz, and a"
    " saved Replay's folder. Read other data yourself, and give it to rb.load_arrays or Replay.add_episode."
)
_STARTS = {
    b"\x80": "it starts as a pickle does, and nothing is ever unpickled.",
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Fetch that with git lfs pull.",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first.",
    b"\x93NUMPY": "it is a single NumPy array, a .npy file.",
    ARROW_START: "it is a single Arrow file. If it belongs to a Minari dataset, give the dataset's folder.",
    PARQUET_START: "it is a single Parquet file. If it belongs to a Minari or LeRobot dataset, give the whole folder.",
}
_ZARR_FILES = (".zgroup", ".zarray", "zarr.json")
_SHOWN = (20, 6, 6)  # how many names an outline gives at each depth


def unknown_format(seen: str) -> FormatError:
    return FormatError(f"{seen} {_KNOWN_FORMATS}")


def describe_start(start: bytes) -> str:
    """What a file's first bytes say about it."""
    if not start:
        return "the file is empty."
    for prefix, description in _STARTS.items():
        if start.startswith(prefix):
            return description
    with contextlib.suppress(UnicodeDecodeError):
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start)  # which allows a cut last character
        if "".join(text.split()).isprintable():
            return f"it is text, as CSV and JSON are, in no known format: it starts with {text!r}."
    return f"it is binary data in no known format: it starts with {start[:16]!r}."


def describe_members(container: str, names_at: ListNames) -> str:
    """What a container, such as "a folder", holds."""
    if not (names := names_at(())):
        return f"it is {container} with nothing in it."
    is_zarr = any(name in _ZARR_FILES for name in names)
    what = (
        f"a zarr store in {container}, with no meta/episode_ends array"
        if is_zarr
        else f"{container} in no known format"
    )
    return f"it is {what}. It holds {_outline(names_at, (), names)}."


def _outline(names_at: ListNames, path: tuple[str, ...], names: list[str]) -> str:
    """The first names, with the members of the first two groups among them, as in `data/{demo_0, demo_1}, mask`."""
    parts, groups_left = [], 2 if not path else int(len(path) + 1 < len(_SHOWN))
    for name in names[: _SHOWN[len(path)]]:
        members = []
        if groups_left:
            with contextlib.suppress(OSError, FormatError):  # not a group, or one that cannot be read
                members = names_at((*path, name))
        groups_left -= bool(members)
        parts.append(f"{name}/{{{_outline(names_at, (*path, name), members)}}}" if members else name)
    return ", ".join(parts) + (f" and {len(names) - len(parts):,} more" if len(names) > len(parts) else "")
