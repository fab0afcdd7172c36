"""`load_dataset` and `load_arrays`: any known file, or arrays, as a `Replay`."""

from __future__ import annotations

import contextlib
import difflib
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, leaves
from rlbuffers.datasets.arrays import ARRAYS, open_arrays
from rlbuffers.datasets.fill import PARTS, CapacityCheck, extra_frames, fill_replay, merge_schemas, survey
from rlbuffers.datasets.progress import Report, progress_bar
from rlbuffers.datasets.reader import (
    Counts,
    Ends,
    Fields,
    Infos,
    Reader,
    ReadOptions,
    errors_about,
)
from rlbuffers.datasets.recognise import open_reader
from rlbuffers.datasets.saved import is_saved, load_saved, saved_notes, saved_settings
from rlbuffers.replay.files.mapped import is_table_file, table_file
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.views import Transitions, View
from rlbuffers.schema import Array, Schema, as_field

_FILE_NAMES = (*PARTS, "next_observation", "terminated", "truncated", "first", "infos")
_ENDS_UNUSED = 'ends="{}" changes nothing, since the dataset says how each of its episodes ended. Leave it out.'


def load_dataset(
    source: str | os.PathLike[str],
    *,
    capacity: int | None = None,
    schema: Mapping[str, Schema] | None = None,
    infos: Infos = False,
    ends: Ends = None,
    fields: Fields = None,
    progress: bool = True,
    **options: Any,
) -> Replay:
    """A `Replay` of every step in a dataset, or in a saved `Replay`.

    It reads the formats of D4RL, d3rlpy, Minari, imitation, LeRobot, robomimic, Isaac Lab and Diffusion Policy. The
    format is recognised by content, the file is read a block at a time, and nothing is unpickled. No episode is left
    open. A step whose successor the file lacks is drawn only by views that need none, unless it is terminal.

    Args:
        source: the dataset's file or folder.
        capacity: by default, exactly what the dataset needs, or a saved `Replay`'s own. Too little is refused.
        schema: fields to use in place of the file's, such as `{"observation": rb.Array((17,), "float32")}`. Dicts
            merge by name. Otherwise each field has the file's widest dtype, and integer rewards become floats. An
            `Array` under a new name, or a dict of those, adds a field of zeros for `update`. A name that looks like a
            misspelt part, such as `obs` or `rewards`, is refused. A saved `Replay` takes a new field only as a `Maybe`.
        infos: True, or a list of names, keeps the file's per-step infos as `env_info`. A saved `Replay` keeps all.
        ends: "truncated" or "terminated", for the ends that the file does not tell from a time limit. By default
            they are terminated where one flag serves for both, and truncated where the file has no flags. In a file
            that has a terminal flag, an end where it is not set is always truncated.
        fields: the observations to keep, by the file's names. The others are not read, and need not exist.
        progress: whether to show a bar when standard error is a terminal.
        options: those of `Replay`, such as `view`, `selector`, `seed`, and `compress` or `path` for data that
            exceeds memory. A `path` that exists is refused, and a load that fails leaves no file there.

    The formats:

    - D4RL has `observations`, `actions`, `rewards` and `terminals`, and may have `timeouts`, `next_observations` and
      `infos/NAME`. The flags may be named `terminations` or `terminated`, and `truncations` or `truncated`. Rewards and
      flags may be [N] or [N, 1], and flags may be floats. A group becomes a dict. An episode also ends where
      `next_observations` is not the next row.
    - d3rlpy 1 ends episodes at `episode_terminals`, and `terminals` counts only there. Of d3rlpy 2, give the file that
      `dump` wrote.
    - Minari's `source` may also be its `data`, `metadata.json` or `main_data.hdf5`. Every space is read, and JPEG is
      decoded. A step's info is the one that its action returned. No environment is made, and minari is not needed.
    - imitation's infos are pickled, so they are skipped. The Hugging Face folders of imitation 1.0 are not read.
    - LeRobot's action is `action`, `actions` or a dict of `action.*`. Each row gets the frame at its `timestamp`. A
      depth video becomes uint16 millimetres, a depth image keeps its unit, and a feature of shape [1] is a scalar.
      `fields` may name any feature, such as `task`. Where no name starts with `observation.`, the observations are all
      features but actions, `next.*` and the counters. Language annotations and Lance storage are not read. Rows whose
      `index` or `frame_index` decreases within an episode are refused, as is a version 2 video that outlasts its rows.
    - robomimic's demos are loaded in the order of their numbers.
    - Diffusion Policy's store may be zarr 2 or 3, in a folder or a zip, with `done` or with `terminated` and
      `truncated`. Register another package's codec, such as imagecodecs' JPEG XL, before loading.
    - A `path=` file is opened in place, so nothing in it is cut and later writes go into it. With `path=` another file,
      that gets a copy, which may have another `capacity`, `schema` or `view`.

    In robot demonstrations, `done` counts only on an episode's last row. A dataset's episodes form one stream. A
    terminal step with no successor repeats its observation as `next_observation`. Under a view that needs successors,
    an episode of one truncated step with no successor is counted but not stored, so a save of that replay lacks it.

    A warning is given for: an `infos` or `ends` that has nothing to act on; without `ends`, two or more ambiguous
    episodes that are exactly the longest, and longer than one step; an imitation file without rewards; HDF5
    observations that were never written; an absent zarr chunk of observations or actions, which loads as the fill
    value; an end flag within an episode; observations that jump with no flag; a reward that is not finite; and over
    1,000 of D4RL's rows with no `timeouts`, `next_observations` or end.

    `FormatError` says what an unknown file holds, and names a video, Parquet file or zarr chunk that is cut. HDF5
    links, virtual datasets and external storage that lead to another file are refused. Damage to HDF5's store of
    strings can make the HDF5 library hang.

    A block is about 4 MiB or 8 steps. But Minari's Arrow and Parquet are read an episode at a time, zarr in whole
    chunks, and a Fortran-ordered `.npz` array whole. With `compress`, the memory needed is judged from the first 8 MiB
    that are stored.

    >>> import tempfile
    >>> import numpy as np
    >>> arrays = {"observations": np.zeros((3, 4)), "actions": [0, 1, 0], "rewards": [1, 1, 1], "terminals": [0, 0, 1]}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/steps.npz", **arrays)
    ...     replay = load_dataset(f"{folder}/steps.npz")
    >>> len(replay), replay.sample(8).data.observation.shape
    (3, (8, 4))
    """
    path = dataset_path(source)
    opener = None if is_saved(path) else partial(open_reader, path)
    return _load(path, opener, capacity, schema, infos, ends, fields, progress, **options)


def load_arrays(
    observations: ArrayTree,
    actions: ArrayTree,
    rewards: ArrayLike | None = None,
    *,
    episode_ends: ArrayLike | None = None,
    terminated: ArrayLike | None = None,
    truncated: ArrayLike | None = None,
    next_observations: ArrayTree | None = None,
    **options: Any,
) -> Replay:
    """A `Replay` of N steps that are held in arrays, with every episode end to end, under `load_dataset`'s rules.

    Tensors are taken too. Mapped, h5py and zarr arrays are read a block at a time.

    Args:
        observations, actions, next_observations: [N, ...] each, or dicts and tuples of those.
        rewards: [N]. By default, 0.
        episode_ends: the number of rows up to each episode's end, as `np.cumsum(lengths)` gives.
        terminated, truncated: [N] flags. Each ends an episode, but `terminated` counts only at `episode_ends` if
            those are given. An end with no flag is truncated, or, without `terminated`, what `ends=` says.
        options: those of `load_dataset`, such as `view`, `ends` and `compress`.

    With nothing to mark an end, the rows are one episode. Arrays that do not agree raise `FormatError`.

    >>> replay = load_arrays([0, 1, 2, 10, 11], [0, 0, 0, 1, 1], episode_ends=[3, 5], ends="terminated")
    >>> replay.get(replay.keys()).terminated.tolist()
    [False, False, True, False, True]
    """
    parts = {"observations": observations, "actions": actions, "rewards": rewards}
    parts |= {"terminated": terminated, "truncated": truncated, "next_observations": next_observations}
    return _load(ARRAYS, partial(open_arrays, parts, episode_ends), **options)


def _load(
    path: Path,
    opener: Callable[[ReadOptions], Reader] | None,
    /,
    capacity: int | None = None,
    schema: Mapping[str, Schema] | None = None,
    infos: Infos = False,
    ends: Ends = None,
    fields: Fields = None,
    progress: bool = True,
    **options: Any,
) -> Replay:
    """Without an `opener`, `path` is a saved `Replay`."""
    capacity = None if capacity is None else whole_number("capacity", capacity)
    if ends is not None and (not isinstance(ends, str) or ends not in ("truncated", "terminated")):
        raise ConfigError(f'ends must be "truncated", "terminated" or None, got {describe(ends)}.')
    wanted = ReadOptions(infos, ends, _checked_fields(fields))
    with progress_bar(progress) as report:
        load = _from_saved if opener is None else partial(_from_reader, opener=opener, report=report)
        replay, notes = load(path, capacity, schema, wanted, options)
    for note in notes:
        warnings.warn(f"{path}: {note}", stacklevel=3)
    return replay


def _from_saved(
    path: Path,
    capacity: int | None,
    schema: Mapping[str, Schema] | None,
    wanted: ReadOptions,
    options: dict[str, Any],
) -> tuple[Replay, list[str]]:
    """A saved folder or a `path=` file, and what to warn of."""
    infos, ends, fields = wanted
    if fields is not None:
        raise ConfigError(f"{path} is a saved Replay, which keeps all its fields. Leave fields= out.")
    settings, notes = saved_settings(path), saved_notes(path)
    if capacity is not None:
        options["capacity"] = capacity
    if schema is not None:
        options["schema"] = merge_schemas(
            settings["schema"], _used_parts(schema) if isinstance(schema, Mapping) else schema
        )
    replay = load_saved(path, settings, options)
    try:
        notes += _check_infos_found(path, _checked_infos(infos or False, {}), settings["schema"])
    except ConfigError:  # only a warning, since every field was loaded anyway
        notes.append(f"infos={infos!r} does not name infos that it has. A saved Replay keeps all; leave infos= out.")
    return replay, notes + ([_ENDS_UNUSED.format(ends)] if ends else [])


def _from_reader(
    path: Path,
    capacity: int | None,
    schema: Mapping[str, Schema] | None,
    wanted: ReadOptions,
    options: dict[str, Any],
    opener: Callable[[ReadOptions], Reader],
    report: Report,
) -> tuple[Replay, list[str]]:
    """Another library's data, and what to warn of."""
    if options.get("path") is not None:
        options["path"] = _new_table_file(path, options["path"])
    if options.get("samples_per_insert") is not None:
        raise ConfigError("samples_per_insert would make the loading wait for draws. Leave it out.")
    overrides = _checked_overrides(schema)
    infos = _checked_infos(wanted.infos, overrides)
    with errors_about(path):
        reader = opener(wanted._replace(infos=infos))
    with contextlib.closing(reader):
        counts = survey(path, reader, CapacityCheck(path, overrides, options, report))
        notes = notes_on_ends(counts, wanted.ends) + _check_infos_found(path, infos, reader.schema)
        view = options["view"] if isinstance(options.get("view"), View) else Transitions()
        if not view.needs_successors:  # it draws those steps, so they are stored
            counts.lost_episodes = 0
        needed = max(counts.slots, 2) + counts.episodes * (extra := extra_frames(options))
        if capacity is None and view.reach.tails == "none" and (view.reach.ahead or 0) + extra >= needed:
            raise ConfigError(
                f"{path} has only {counts.steps:,} steps, but {view!r} needs {view.reach.ahead:,} in a row. Shorten"
                " the view, give Windows pad=True, or give capacity= if you will add steps."
            )
        if capacity is not None and capacity < counts.slots:
            raise ConfigError(
                f"capacity is {capacity:,}, but {path} needs {needed:,}: a slot for each step, and one for each"
                " episode's last observation. Raise capacity or leave it out; path= keeps the data on disk."
            )
        replay = fill_replay(
            path, reader, counts, merge_schemas(reader.schema, overrides), capacity or needed, options, report
        )
    return replay, reader.notes + notes


def _new_table_file(source: Path, path: Any) -> Path:
    file = table_file(path)
    if file.exists() and file.stat().st_size:  # a Replay would reopen it, and add to what it holds
        if source.exists() and file.samefile(source):
            raise ConfigError(f"{file} exists: it is the dataset itself, and was left alone. Give path= a new file.")
        other = ", or open the table there with rb.load(path)" if is_table_file(file) else ""
        raise ConfigError(f"{file} exists, so it was left alone. Give path= a new file{other}.")
    return file


def notes_on_ends(counts: Counts, ends: Ends = None) -> list[str]:
    if ends is not None:
        return [] if counts.ambiguous_ends else [_ENDS_UNUSED.format(ends)]
    if not counts.suggests_time_limit:
        return []
    count = counts.ambiguous_ends
    which = f"All its {count:,} episodes" if count == counts.episodes else f"Its {count:,} longest episodes all"
    return [
        f'{which} "terminate" at one length, {counts.longest:,} steps. That suggests a time limit, which this file'
        " does not tell from a true end. They load as terminated, so their last steps have a discount of 0. If the"
        ' time was up, give load_dataset ends="truncated"; if they truly ended, ends="terminated".'
    ]


def dataset_path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ConfigError(f"Give the path of a dataset, not {describe(source)}.")
    return Path(source).expanduser()


def _checked_overrides(schema: Any) -> Mapping[str, Schema]:
    if schema is not None and not isinstance(schema, Mapping):
        raise ConfigError(f"schema must be a dict with some of the keys {list(PARTS)}, got {describe(schema)}.")
    overrides = _used_parts(schema or {})
    for name in overrides:
        if name not in PARTS:
            _check_new_field(name, overrides[name])
    as_field(overrides)
    return overrides


def _check_new_field(name: str, field: Schema) -> None:
    """A misspelt part must not become a field of zeros."""
    problem, word = f"schema has {name!r}, but a dataset only has {', '.join(PARTS)}", str(name).lower()
    shortened = [part for part in _FILE_NAMES if len(word) > 2 and part.startswith(word)]
    if alike := shortened or difflib.get_close_matches(word, _FILE_NAMES, cutoff=0.8):
        raise ConfigError(f"{problem}. Correct it, or for a new field choose a name that is less like {alike[0]!r}.")
    if not all(isinstance(leaf, Array) for leaf in leaves(field)):
        raise ConfigError(f"{problem}. A new field starts as zeros, so it must be an rb.Array or a dict of those.")


def _used_parts(schema: Mapping[str, Schema]) -> dict[str, Schema]:
    """A sampler's schema names its unused parts too."""
    return {name: part for name, part in schema.items() if part is not None and part != {}}


def _checked_infos(infos: Any, overrides: Mapping[str, Schema]) -> Infos:
    if infos is False and isinstance(overrides.get("env_info"), Mapping):
        return list(overrides["env_info"])
    names = [infos] if isinstance(infos, str) else infos
    if not isinstance(names, bool) and not (
        isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names)
    ):
        raise ConfigError(f"infos must be True, False or a list of names, got {describe(infos)}.")
    return names


def _checked_fields(fields: Any) -> Fields:
    names = [fields] if isinstance(fields, str) else fields
    if names is not None and not (
        isinstance(names, Collection) and len(names) and all(isinstance(n, str) for n in names)
    ):
        raise ConfigError(f"fields must list the names of one or more observations, got {describe(fields)}.")
    return None if names is None else list(names)


def _check_infos_found(path: Path, infos: Infos, schema: Mapping[str, Schema]) -> list[str]:
    """Refuse the name of an info that the dataset lacks. Asking for all, where there are none, gives only a note."""
    found = schema.get("env_info")
    if isinstance(infos, bool):
        return ["It has no infos, so infos=True gives no env_info. Leave it out."] if infos and not found else []
    for name in infos:
        if not isinstance(found, Mapping) or name not in found:
            raise ConfigError(f"{path} has no info named {name!r}. rlbuffers inspect lists those that it has.")
    return []
