"""`load_dataset`: any known file as a `Replay`."""

from __future__ import annotations

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import nbytes, repeat
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError, FormatError, MemoryLimitError, SchemaError
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import describe, format_bytes
from rlbuffers.core.tree import ArrayTree, leaves, tree_map
from rlbuffers.datasets.progress import Report, progress_bar
from rlbuffers.datasets.reader import Block, Counts, Ends, Infos, Reader, SurveyProgress, errors_about
from rlbuffers.datasets.recognise import open_reader
from rlbuffers.datasets.saved import is_saved, load_saved, saved_notes, saved_settings
from rlbuffers.replay.files.mapped import is_table_file, table_file
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.storage.header import LOADING
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import blank, gathered

_PARTS = ("observation", "action", "reward", "env_info")
_ENDS_UNUSED = 'ends="{}" changes nothing, since the dataset says how each of its episodes ended. Leave it out.'


def load_dataset(
    source: str | os.PathLike[str],
    *,
    capacity: int | None = None,
    schema: Mapping[str, Schema] | None = None,
    infos: Infos = False,
    ends: Ends = None,
    progress: bool = True,
    **options: Any,
) -> Replay:
    """A `Replay` of every step in a D4RL, d3rlpy, Minari or imitation dataset, or in a saved `Replay`.

    The format is recognised by content, the file is read a block at a time, and nothing is unpickled. No episode is
    left open. A step whose successor the file lacks is counted in `stats()["unreachable"]`, unless it is terminal.

    Args:
        source: the dataset's file or folder.
        capacity: by default, exactly what the dataset needs. Less than that is refused.
        schema: fields to use in place of the file's, such as `{"observation": rb.Array((17,), "float32")}`.
        infos: True, or a list of names, keeps the file's per-step infos as `env_info`.
        ends: "truncated" or "terminated", for the ends that the file does not tell from a time limit: imitation's,
            and D4RL's `terminals` where `timeouts` is absent or is set too. By default they are terminated.
        progress: whether to show a bar when standard error is a terminal.
        options: those of `Replay`, such as `view`, `selector`, `seed`, and `path` for data that exceeds memory.

    >>> import tempfile
    >>> arrays = {"observations": np.zeros((3, 4)), "actions": [0, 1, 0], "rewards": [1, 1, 1], "terminals": [0, 0, 1]}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/steps.npz", **arrays)
    ...     replay = load_dataset(f"{folder}/steps.npz")
    >>> len(replay), replay.sample(8).data.observation.shape
    (3, (8, 4))
    """
    path = dataset_path(source)
    capacity = None if capacity is None else whole_number("capacity", capacity)
    if ends is not None and (not isinstance(ends, str) or ends not in ("truncated", "terminated")):
        raise ConfigError(f'ends must be "truncated", "terminated" or None, got {describe(ends)}.')
    with progress_bar(progress) as report:
        load = _from_saved if is_saved(path) else partial(_from_file, report=report)
        replay, notes = load(path, capacity, schema, infos, ends, options)
    for note in notes:
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return replay


def _from_saved(
    path: Path,
    capacity: int | None,
    schema: Mapping[str, Schema] | None,
    infos: Infos,
    ends: Ends,
    options: dict[str, Any],
) -> tuple[Replay, list[str]]:
    """A saved folder or a `path=` file, and what to warn of."""
    settings, notes = saved_settings(path), saved_notes(path)
    if capacity is not None:
        options["capacity"] = capacity
    if schema is not None:
        options["schema"] = _merge_schemas(
            settings["schema"], _used_parts(schema) if isinstance(schema, Mapping) else schema
        )
    replay = load_saved(path, settings, options)
    try:
        notes += _check_infos_found(path, _checked_infos(infos or False, {}), settings["schema"])
    except ConfigError:  # only a warning, since every field was loaded anyway
        notes.append(f"infos={infos!r} does not name infos that it has. A saved Replay keeps all; leave infos= out.")
    return replay, notes + ([_ENDS_UNUSED.format(ends)] if ends else [])


def _from_file(
    path: Path,
    capacity: int | None,
    schema: Mapping[str, Schema] | None,
    infos: Infos,
    ends: Ends,
    options: dict[str, Any],
    report: Report,
) -> tuple[Replay, list[str]]:
    """Another library's file or folder, and what to warn of."""
    if options.get("path") is not None:
        options["path"] = _new_table_file(path, options["path"])
    if options.get("samples_per_insert") is not None:
        raise ConfigError("samples_per_insert would make the loading wait for draws. Leave it out.")
    overrides = _checked_overrides(schema)
    infos = _checked_infos(infos, overrides)
    with errors_about(path):
        reader = open_reader(path, infos, ends)
    with contextlib.closing(reader):
        counts = survey(path, reader, _CapacityCheck(path, overrides, options, report))
        notes = notes_on_ends(counts, ends) + _check_infos_found(path, infos, reader.schema)
        needed = max(counts.slots, 2) + counts.episodes * _extra_frames(options)
        if capacity is not None and capacity < counts.slots:
            raise ConfigError(
                f"capacity is {capacity:,}, but {path} needs {needed:,}: a slot for each step, and one for each"
                " episode's last observation. Raise capacity or leave it out; path= keeps the data on disk."
            )
        replay = _fill_replay(
            path, reader, counts, _merge_schemas(reader.schema, overrides), capacity or needed, options, report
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


def survey(path: Path, reader: Reader, progress: SurveyProgress) -> Counts:
    with errors_about(path):
        counts = reader.survey(progress)
        if not counts.steps:
            raise FormatError("it holds no steps.")
    return counts


def blocks(path: Path, reader: Reader) -> Iterator[Block]:
    with errors_about(path):
        yield from reader.blocks()


class _CapacityCheck(SurveyProgress):
    """Refuses a dataset that cannot fit, before the whole file has been read."""

    def __init__(self, path: Path, overrides: Mapping[str, Schema], options: Mapping[str, Any], report: Report) -> None:
        super().__init__(report)
        self._path, self._overrides, self._options = path, overrides, options

    def check_size(self, steps: int, schema: dict[str, Schema]) -> None:
        options = self._options
        schema = _merge_schemas(schema, self._overrides)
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


def _fill_replay(
    path: Path, reader: Reader, counts: Counts, schema: Schema, capacity: int, options: dict[str, Any], report: Report
) -> Replay:
    replay = None
    try:
        replay = Replay(schema, capacity, **options)
        replay._header[LOADING] = 1  # so that the file of a load that was killed is not taken for the dataset
        if counts.lost:  # first, so that these slots are the first that later additions take
            replay.note_lost(counts.lost, episodes=counts.lost_episodes)
        done, bad_reward = 0, None
        replay._validator.checks_rewards = False  # its own warning would count steps from the start of a block
        for block in blocks(path, reader):
            bad_reward = bad_reward or _first_bad_reward(block, done)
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
        replay._header[LOADING], replay._validator.checks_rewards = 0, bad_reward is None
        if bad_reward:
            reader.notes.append(
                f"{bad_reward}. It was loaded, as any later such reward was, and spoils every return that includes it."
                " Correct the file's rewards, as np.nan_to_num does."
            )
    except BaseException:
        if replay is not None:
            replay.close()
        if options.get("path") is not None:
            with contextlib.suppress(OSError):
                options["path"].unlink()
        raise
    return replay


def _first_bad_reward(block: Block, start: int) -> str | None:
    """A message about the first reward that is NaN or infinite. A lost step is never drawn, and does not count."""
    rewards = block.rows["reward"]
    bad = np.flatnonzero(~np.isfinite(rewards) & (block.rows["terminated"] | ~block.unknown))
    return f"The reward of step {start + bad[0]:,} is {rewards[bad[0]]}" if len(bad) else None


def _add(replay: Replay, block: Block, options: Mapping[str, Any]) -> None:
    rows, unknown = block
    if _extra_frames(options) and unknown.any():
        rows["next_observation"] = _with_shifted_stacks(replay, rows["next_observation"], unknown)
    if (lost := unknown & ~rows["terminated"]).any():
        if lost[0]:  # the step before it went in with the last block
            replay.cut()
        rows["truncated"][:-1] |= lost[1:] & ~rows["terminated"][:-1]
        kept = np.flatnonzero(~lost)
        rows = tree_map(lambda column: column.take(kept, 0), rows)
    if len(rows["terminated"]):
        replay.extend(rows)


def _with_shifted_stacks(replay: Replay, successors: ArrayTree, unknown: np.ndarray) -> ArrayTree:
    """A stack's successor must be the stack shifted by one frame, so an unknown successor repeats the newest frame."""
    field, site = as_field(replay.schema["observation"]), Site("observation")
    field.assign(node := blank(field.layout(site), len(unknown)), len(unknown), successors, site)
    for place, axis in replay._stacks.axes.items():
        stacks = leaves(node)[place]
        frames = stacks.shape[axis + 1]
        stacks[unknown] = stacks[unknown].take(np.minimum(np.arange(frames) + 1, frames - 1), axis + 1)
    return gathered(node)


def _extra_frames(options: Mapping[str, Any]) -> int:
    return 0 if options.get("frame_stack") is None else whole_number("frame_stack", options["frame_stack"]) - 1


def _checked_overrides(schema: Any) -> Mapping[str, Schema]:
    if schema is not None and not isinstance(schema, Mapping):
        raise ConfigError(f"schema must be a dict with some of the keys {list(_PARTS)}, got {describe(schema)}.")
    overrides = _used_parts(schema or {})
    if unknown := [name for name in overrides if name not in _PARTS]:
        raise ConfigError(f"schema has {unknown[0]!r}, but a dataset only has {', '.join(_PARTS)}. Leave it out.")
    as_field(overrides)
    return overrides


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


def _check_infos_found(path: Path, infos: Infos, schema: Mapping[str, Schema]) -> list[str]:
    """Refuse the name of an info that the dataset lacks. Asking for all, where there are none, gives only a note."""
    found = schema.get("env_info")
    if isinstance(infos, bool):
        return ["It has no infos, so infos=True gives no env_info. Leave it out."] if infos and not found else []
    for name in infos:
        if not isinstance(found, Mapping) or name not in found:
            raise ConfigError(f"{path} has no info named {name!r}. rlbuffers inspect lists those that it has.")
    return []


def _merge_schemas(found: Schema, given: Schema) -> Schema:
    """Dicts merge by name; anything else that is given replaces what was found."""
    if isinstance(found, Mapping) and isinstance(given, Mapping):
        return {**found, **{name: _merge_schemas(found.get(name), part) for name, part in given.items()}}
    return given
