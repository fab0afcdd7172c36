"""Which format a path holds, by its content."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from pathlib import Path
from typing import Any

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.array_file import ArrayFile
from rlbuffers.datasets.d3rlpy import D3rlpyReader
from rlbuffers.datasets.d4rl import D4rlReader, missing_d4rl_arrays
from rlbuffers.datasets.diffusion_policy import DiffusionPolicyReader, is_replay_buffer, zipped_replay_buffers
from rlbuffers.datasets.hdf5 import Hdf5, is_hdf5
from rlbuffers.datasets.imitation import IMITATION_ARRAYS, ImitationReader
from rlbuffers.datasets.lerobot.metadata import INFO, is_lerobot
from rlbuffers.datasets.lerobot.reader import open_lerobot
from rlbuffers.datasets.minari.arrow import MinariArrowReader
from rlbuffers.datasets.minari.hdf5 import EPISODE_GROUP, MinariHdf5Reader
from rlbuffers.datasets.minari.metadata import MAIN_FILE, METADATA, SPACES, read_json
from rlbuffers.datasets.minari.root import minari_root
from rlbuffers.datasets.npz import ZIP_STARTS, Npz
from rlbuffers.datasets.reader import Reader, ReadOptions
from rlbuffers.datasets.robomimic import demo_names, is_robomimic, open_robomimic
from rlbuffers.datasets.unknown import describe_members, describe_start, unknown_format

_MINARI_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations")


def open_reader(path: Path, options: ReadOptions) -> Reader:
    """A reader of another library's file or folder, which the caller closes. Errors do not yet name the path."""
    if path.is_dir():
        return _open_folder(path, options)
    if not path.exists():
        local = minari_root() / path
        hint = f" For Minari's dataset of that id, give its folder, {local}." if minari_folder(local) else ""
        raise FormatError(f"there is no such file or folder.{hint}")
    if not path.is_file():
        raise unknown_format("it is not a regular file, but a pipe or a device.")
    if is_hdf5(path):
        return _open_hdf5(path, options)
    if path.name == METADATA and minari_folder(path.parent):
        return _open_folder(path.parent, options)
    if path.match(INFO) and is_lerobot(path.parent.parent):
        return _open_folder(path.parent.parent, options)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(ZIP_STARTS):
        return _open_zip(path, options)
    raise unknown_format(describe_start(start))


def minari_folder(path: Path) -> Path | None:
    """The folder with a Minari dataset's files, given that folder or the one above it."""
    return next(filter(_is_minari, (path / "data", path)), None)


def _is_minari(folder: Path) -> bool:
    if (folder / MAIN_FILE).is_file():
        return True
    if not (folder / METADATA).is_file():
        return False
    try:  # many other programs write a metadata.json
        return not read_json(folder / METADATA).keys().isdisjoint(("minari_version", *SPACES.values()))
    except FormatError:  # beside a first episode's folder, it is taken for Minari's, and reported as damaged
        return (folder / "0").is_dir()


def _open_folder(path: Path, options: ReadOptions) -> Reader:
    if is_lerobot(path):
        return open_lerobot(path, options)
    if is_replay_buffer(path):
        return DiffusionPolicyReader(path, options)
    if (folder := minari_folder(path)) is None:
        inside = (found.parent for depth in range(1, 4) for found in path.glob(f"{'*/' * depth}data"))
        first = next(
            (one for one in inside if _is_minari(one / "data") or is_lerobot(one) or is_replay_buffer(one)), None
        )
        hint = f" Give one dataset, such as {first}." if first else ""
        raise unknown_format(f"{_describe_folder(path)}{hint}")
    if (main := folder / MAIN_FILE).is_file():
        if not is_hdf5(main):
            raise FormatError(f"{MAIN_FILE} is not an HDF5 file. It may be empty, damaged, or a Git LFS pointer.")
        return _open_hdf5(main, options)
    content = read_json(folder / METADATA)
    if content.get("data_format", "hdf5") == "hdf5" and not (folder / "0").is_dir():
        lack = f"Beside its {METADATA}, Minari has {MAIN_FILE} or a folder for each episode."
        raise unknown_format(f"{_describe_folder(path)} {lack}")
    return MinariArrowReader(folder, content, options)


def _describe_folder(path: Path) -> str:
    return describe_members("a folder", partial(_entries, path))


def _entries(folder: Path, below: tuple[str, ...]) -> list[str]:
    return sorted(os.listdir(folder.joinpath(*below)))


def _open_hdf5(path: Path, options: ReadOptions) -> Reader:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(contextlib.closing(Hdf5(path)))
        reader: Reader
        if not missing_d4rl_arrays(file.top):
            reader = D4rlReader(path, file, options)
        elif "num_episodes" in file.top and "columns" in file.top:
            reader = D3rlpyReader(path, file, options.fields)
        elif _has_minari_episodes(path, file):
            reader = MinariHdf5Reader(path, file, _metadata_beside(path), options)
        elif is_robomimic(file):
            reader = open_robomimic(path, file, options)
        else:
            raise _unknown_arrays("an HDF5 file", file)
        stack.pop_all()
    return reader


def _has_minari_episodes(path: Path, file: Hdf5) -> bool:
    """Other programs call their groups episode_0 too, so under another name than Minari's the arrays must match."""
    if (first := next(filter(EPISODE_GROUP.fullmatch, file.top), None)) is None:
        return path.name == MAIN_FILE and not file.top
    return path.name == MAIN_FILE or set(_MINARI_ARRAYS) <= set(file.names_below((first,)))


def _open_zip(path: Path, options: ReadOptions) -> Reader:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(contextlib.closing(Npz(path)))
        reader: Reader
        if set(IMITATION_ARRAYS) <= set(file.top):
            reader = ImitationReader(path, file, options)
        elif not missing_d4rl_arrays(file.top):
            reader = D4rlReader(path, file, options)
        elif inside := zipped_replay_buffers(file.entries):
            return DiffusionPolicyReader(path, options, inside)
        else:
            raise _unknown_arrays("an .npz file" if file.has_arrays else "a zip archive", file)
        stack.pop_all()
    return reader


def _unknown_arrays(container: str, file: ArrayFile) -> FormatError:
    """Where a known layout lacks just one array, the refusal names it."""
    seen = describe_members(container, file.names_below)
    if len(missing := missing_d4rl_arrays(file.top)) == 1:
        seen += f" For D4RL's layout, {missing[0]} is missing."
    elif isinstance(file, Npz) and len(missing := [name for name in IMITATION_ARRAYS if name not in file.top]) == 1:
        seen += f" An archive of imitation's also has {missing[0]}."
    elif isinstance(file, Hdf5) and demo_names(file):
        seen += " For robomimic's layout, demos need actions and obs, which its dataset_states_to_obs.py adds."
    return unknown_format(seen)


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
