"""`load_dataset`: any known file as a `Replay`."""

from __future__ import annotations

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import nbytes, repeat
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError, FormatError, MemoryLimitError, SchemaError
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import describe, format_bytes
from rlbuffers.core.tree import leaves, tree_map
from rlbuffers.datasets.progress import Report, progress_bar
from rlbuffers.datasets.reader import Block, Counts, Infos, Reader, Watcher, blaming
from rlbuffers.datasets.recognise import open_reader
from rlbuffers.datasets.saved import is_saved, load_saved, saved_settings
from rlbuffers.replay.header import LOADING
from rlbuffers.replay.memory import table_file
from rlbuffers.replay.replay import Replay
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site, blank

_PARTS = ("observation", "action", "reward", "env_info")


def load_dataset(
    source: str | os.PathLike[str],
    *,
    capacity: int | None = None,
    schema: Mapping[str, Schema] | None = None,
    infos: Infos = False,
    progress: bool = True,
    **options: Any,
) -> Replay:
    """A `Replay` of every step in a D4RL, d3rlpy, Minari or imitation dataset, or in a saved folder.

    The format is recognised by content, the file is read a block at a time, and nothing is unpickled. No episode is
    left open. A step whose successor the file lacks is counted in `stats()["unreachable"]`, unless it is terminal.

    Args:
        capacity: by default, exactly what the dataset needs. Less than that is refused.
        schema: fields to use in place of the file's, such as `{"observation": rb.Array((17,), "float32")}`.
        infos: True, or a list of names, keeps the file's per-step infos as `env_info`.
        progress: whether to show a bar when standard error is a terminal.
        options: those of `Replay`, such as `view`, `selector`, `seed`, and `path` for data that exceeds memory.
    """
    path = dataset_path(source)
    capacity = None if capacity is None else whole_number("capacity", capacity)
    if is_saved(path):
        settings = saved_settings(path)
        changes = {"capacity": capacity, "schema": None if schema is None else _merged(settings["schema"], schema)}
        return load_saved(path, settings, options | {name: v for name, v in changes.items() if v is not None})
    if options.get("path") is not None:
        options["path"] = file = table_file(options["path"])
        if file.exists() and file.stat().st_size:  # a Replay would reopen it, and add to what it holds
            raise ConfigError(f"{file} exists, so it was left alone. Delete it, or open it with rb.load(path).")
    if options.get("samples_per_insert") is not None:
        raise ConfigError("samples_per_insert would make the loading wait for draws. Leave it out.")
    overrides = _checked_overrides(schema)
    infos = _checked_infos(infos, overrides)
    with blaming(path):
        reader = open_reader(path, infos)
    with contextlib.closing(reader), progress_bar(progress) as report:
        counts = survey(path, reader, _Admission(path, overrides, options, report))
        found = reader.schema.get("env_info")
        for name in () if isinstance(infos, bool) else infos:
            if not isinstance(found, dict) or name not in found:
                raise ConfigError(f"{path} has no info named {name!r}. rlbuffers inspect lists those that it has.")
        needed = max(counts.slots, 2) + counts.episodes * _extra_frames(options)
        if capacity is not None and capacity < counts.slots:
            raise ConfigError(
                f"capacity is {capacity:,}, but {path} needs {needed:,}: a slot for each step, and one for each"
                " episode's last observation. Raise capacity or leave it out; path= keeps the data on disk."
            )
        replay = _filled(path, reader, counts, _merged(reader.schema, overrides), capacity or needed, options, report)
    for note in reader.notes:
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return replay


def dataset_path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ConfigError(f"Give the path of a dataset, not {describe(source)}.")
    return Path(source).expanduser()


def survey(path: Path, reader: Reader, watcher: Watcher) -> Counts:
    with blaming(path):
        counts = reader.survey(watcher)
        if not counts.steps:
            raise FormatError("it holds no steps.")
    return counts


def blocks(path: Path, reader: Reader) -> Iterator[Block]:
    with blaming(path):
        yield from reader.blocks()


class _Admission(Watcher):
    """Refuses what cannot fit before the file is read through."""

    def __init__(self, path: Path, overrides: Mapping[str, Schema], options: Mapping[str, Any], report: Report) -> None:
        super().__init__(report)
        self._path, self._overrides, self._options = path, overrides, options

    def admit(self, steps: int, schema: dict[str, Schema]) -> None:
        options = self._options
        schema = _merged(schema, self._overrides)
        needed = nbytes(repeat(as_field(schema).layout(Site()), steps)) // (_extra_frames(options) + 1)
        if options.get("packed_bytes") is not None:
            needed = steps
        declared = f"{self._path} declares {steps:,} steps or more, which take {format_bytes(needed)}"
        if options.get("path") is None:
            if needed > (free := available_memory()):
                raise MemoryLimitError(
                    f"{declared}, but {format_bytes(free)} of memory is available. Give path= to keep them in a file."
                )
            return
        folder = next(folder for folder in options["path"].parents if folder.exists())
        if needed > (free := shutil.disk_usage(folder).free):
            raise MemoryLimitError(f"{declared}, but {folder} has {format_bytes(free)} free. Give another path=.")


def _filled(
    path: Path, reader: Reader, counts: Counts, schema: Schema, capacity: int, options: dict[str, Any], report: Report
) -> Replay:
    replay = None
    try:
        replay = Replay(schema, capacity, **options)
        replay._header[LOADING] = 1  # so that the file of a load that was killed is not taken for the dataset
        if counts.lost:  # first, so that these slots are the first that later additions take
            replay.note_lost(counts.lost, episodes=counts.lost_episodes)
        done = 0
        for block in blocks(path, reader):
            try:
                _add(replay, block, options)
            except SchemaError as error:
                place = f"steps {done:,} to {done + len(block.unknown) - 1:,}"
                raise SchemaError(f"{error.problem} ({path}, {place})", error.fix, error.path) from None
            report("Loading", done := done + len(block.unknown), counts.steps)
        if done != counts.steps:
            raise FormatError(f"{path}: it changed while it was being read.")
        if (held := replay.stats()["rows"]) != counts.steps:
            limit = "capacity" if options.get("packed_bytes") is None else "packed_bytes"
            raise ConfigError(f"Only {held:,} of the {counts.steps:,} steps in {path} fit. Raise {limit}.")
        replay._header[LOADING] = 0
    except BaseException:
        if replay is not None:
            replay.close()
        if options.get("path") is not None:
            with contextlib.suppress(OSError):
                options["path"].unlink()
        raise
    return replay


def _add(replay: Replay, block: Block, options: Mapping[str, Any]) -> None:
    rows, unknown = block
    if _extra_frames(options) and unknown.any():
        rows["next_observation"] = _shifted(replay, rows["next_observation"], unknown)
    if (lost := unknown & ~rows["terminated"]).any():
        if lost[0]:  # the step before it went in with the last block
            replay.cut()
        rows["truncated"][:-1] |= lost[1:] & ~rows["terminated"][:-1]
        kept = np.flatnonzero(~lost)
        rows = tree_map(lambda column: column.take(kept, 0), rows)
    if len(rows["terminated"]):
        replay.extend(rows)


def _shifted(replay: Replay, successors: Any, unknown: np.ndarray) -> Any:
    """A stack's successor must be that stack moved on, so where it is unknown it is the newest frame that repeats."""
    field, site = as_field(replay.schema["observation"]), Site("observation")
    field.assign(node := blank(field.layout(site), len(unknown)), len(unknown), successors, site)
    for place, axis in replay._stacks.axes.items():
        stacks = leaves(node)[place]
        frames = stacks.shape[axis + 1]
        stacks[unknown] = stacks[unknown].take(np.minimum(np.arange(frames) + 1, frames - 1), axis + 1)
    return node


def _extra_frames(options: Mapping[str, Any]) -> int:
    return 0 if options.get("frame_stack") is None else whole_number("frame_stack", options["frame_stack"]) - 1


def _checked_overrides(schema: Any) -> Mapping[str, Schema]:
    if schema is not None and not isinstance(schema, Mapping):
        raise ConfigError(f"schema must be a dict with some of the keys {list(_PARTS)}, got {describe(schema)}.")
    # A sampler's schema names its unused parts too.
    overrides = {name: part for name, part in (schema or {}).items() if part is not None and part != {}}
    if unknown := [name for name in overrides if name not in _PARTS]:
        raise ConfigError(f"schema has {unknown[0]!r}, but a dataset only has {', '.join(_PARTS)}. Leave it out.")
    as_field(overrides)
    return overrides


def _checked_infos(infos: Any, overrides: Mapping[str, Schema]) -> Infos:
    if infos is False and isinstance(overrides.get("env_info"), Mapping):
        return list(overrides["env_info"])
    names = [infos] if isinstance(infos, str) else infos
    if not isinstance(names, bool) and not (
        isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names)
    ):
        raise ConfigError(f"infos must be True, False or a list of names, got {describe(infos)}.")
    return names


def _merged(found: Schema, given: Schema) -> Schema:
    """Dicts merge by name; anything else that is given replaces what was found."""
    if isinstance(found, Mapping) and isinstance(given, Mapping):
        return {**found, **{name: _merged(found.get(name), part) for name, part in given.items()}}
    return given
