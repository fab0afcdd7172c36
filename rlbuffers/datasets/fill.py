"""Filling a `Replay` from a reader's blocks, once they are known to fit."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import nbytes, repeat
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError, FormatError, MemoryLimitError, SchemaError
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.core.tree import ArrayTree, leaves, tree_map
from rlbuffers.datasets.progress import Report
from rlbuffers.datasets.reader import Block, Counts, Reader, SurveyProgress, errors_about
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.storage.header import LOADING
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import blank, gathered


def survey(path: Path, reader: Reader, progress: SurveyProgress) -> Counts:
    with errors_about(path):
        counts = reader.survey(progress)
        if not counts.steps:
            raise FormatError("it holds no steps.")
    return counts


def blocks(path: Path, reader: Reader) -> Iterator[Block]:
    with errors_about(path):
        yield from reader.blocks()


class CapacityCheck(SurveyProgress):
    """Refuses a dataset that cannot fit, before the whole file has been read."""

    def __init__(self, path: Path, overrides: Mapping[str, Schema], options: Mapping[str, Any], report: Report) -> None:
        super().__init__(report)
        self._path, self._overrides, self._options = path, overrides, options

    def check_size(self, steps: int, schema: dict[str, Schema]) -> None:
        options = self._options
        schema = merge_schemas(schema, self._overrides)
        needed = nbytes(repeat(as_field(schema).layout(Site()), steps)) // (extra_frames(options) + 1)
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


def fill_replay(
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
    if extra_frames(options) and unknown.any():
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


def extra_frames(options: Mapping[str, Any]) -> int:
    return 0 if options.get("frame_stack") is None else whole_number("frame_stack", options["frame_stack"]) - 1


def merge_schemas(found: Schema, given: Schema) -> Schema:
    """Dicts merge by name; anything else that is given replaces what was found."""
    if isinstance(found, Mapping) and isinstance(given, Mapping):
        return {**found, **{name: merge_schemas(found.get(name), part) for name, part in given.items()}}
    return given
