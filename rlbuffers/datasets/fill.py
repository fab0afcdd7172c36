"""Filling a `Replay` from a reader's blocks, once they are known to fit."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import nbytes, repeat
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError, FormatError, MemoryLimitError, SchemaError
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.core.tree import tree_map
from rlbuffers.datasets.progress import Report
from rlbuffers.datasets.reader import Block, Counts, Reader, SurveyProgress, errors_about
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.storage.header import LOADING
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import blank

PARTS = ("observation", "action", "reward", "env_info")  # what a file can have; other fields start as zeros
_LINK_BYTES = 16  # what every slot takes at least
_TELLING_BYTES = 8 << 20  # of compressed rows: enough to judge the rest by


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
        if options.get("packed_bytes") is not None or options.get("compress"):
            needed = steps * _LINK_BYTES  # the rest depends on the data
        _check_room(f"{self._path} declares {steps:,} steps or more, which take", needed, options)


def _check_room(claim: str, needed: int, options: Mapping[str, Any]) -> None:
    if options.get("path") is None:
        free, fix = available_memory(), "path= to keep them in a file"
        room = f"{format_bytes(free)} of memory is available"
    else:
        folder = next(folder for folder in options["path"].parents if folder.exists())
        free, fix = shutil.disk_usage(folder).free, "another path="
        room = f"{folder} has {format_bytes(free)} free"
    if needed > free:
        compress = "" if options.get("compress") else ', compress="zstd" to shrink images'
        raise MemoryLimitError(
            f"{claim} {format_bytes(needed)}, but {room}. Give {fix}{compress}, or fields= to keep fewer observations."
        )


def _check_growth(path: Path, grown: int, done: int, steps: int, options: Mapping[str, Any]) -> None:
    """Refuse the rest of a dataset whose first `done` steps have taken `grown` bytes, compressed."""
    if grown >= _TELLING_BYTES:
        claim = f"Judged by its first {done:,} steps, the other {steps - done:,} in {path} compress to about"
        _check_room(claim, grown * (steps - done) // done, options)


def fill_replay(
    path: Path, reader: Reader, counts: Counts, schema: Any, capacity: int, options: dict[str, Any], report: Report
) -> Replay:
    replay = None
    try:
        replay = Replay(schema, capacity, **options)
        replay._header[LOADING] = 1  # so that the file of a load that was killed is not taken for the dataset
        if counts.lost_episodes:  # first, so that these slots are the first that later additions take
            replay.note_lost(counts.lost_episodes, counts.lost_episodes)
        added = {name: as_field(schema[name]).layout(Site()) for name in schema if name not in PARTS}
        starts_episode = True  # whether the next block does
        done, bad_reward, empty_bytes, judged = 0, None, replay.stats()["nbytes"], 0
        replay._validator.checks_rewards = False  # its own warning would count steps from the start of a block
        for block in blocks(path, reader):
            bad_reward = bad_reward or _first_bad_reward(block, done, replay.view.needs_successors)
            rows = {**block.rows, "successor_unknown": block.unknown}
            if counts.lost_episodes:  # which were counted above, and are left out
                starts = np.append(starts_episode, rows["terminated"] | rows["truncated"])
                kept, starts_episode = ~(starts[:-1] & block.unknown) | rows["terminated"], starts[-1]
                rows = rows if kept.all() else tree_map(itemgetter(kept), rows)
            rows |= {name: blank(layout, len(rows["reward"])) for name, layout in added.items()}
            try:
                replay.extend(rows)
            except SchemaError as error:
                place = f"steps {done:,} to {done + len(block.unknown) - 1:,}"
                raise SchemaError(f"{error.problem} ({path}, {place})", error.fix, error.path) from None
            report("Loading", done := done + len(block.unknown), counts.steps)
            if options.get("compress") and done >= 2 * judged:
                _check_growth(path, replay.stats()["nbytes"] - empty_bytes, judged := done, counts.steps, options)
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


def _first_bad_reward(block: Block, start: int, needs_successors: bool) -> str | None:
    """A message about the first reward that is NaN or infinite. A step that the view never draws does not count."""
    rewards = block.rows["reward"]
    bad = np.flatnonzero(~np.isfinite(rewards) & (block.rows["terminated"] | ~(block.unknown & needs_successors)))
    return f"The reward of step {start + bad[0]:,} is {rewards[bad[0]]}" if len(bad) else None


def extra_frames(options: Mapping[str, Any]) -> int:
    return 0 if options.get("frame_stack") is None else whole_number("frame_stack", options["frame_stack"]) - 1


def merge_schemas(found: Schema, given: Schema) -> Schema:
    """Dicts merge by name; anything else that is given replaces what was found."""
    if isinstance(found, Mapping) and isinstance(given, Mapping):
        return {**found, **{name: merge_schemas(found.get(name), part) for name, part in given.items()}}
    return given
