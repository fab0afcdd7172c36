"""The `Summary` of any known file."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import numpy as np

from rlbuffers.buffers.allocate import nbytes, repeat
from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.fill import blocks, survey
from rlbuffers.datasets.inspection.saved import summarise_saved
from rlbuffers.datasets.inspection.summary import Summary, disk_bytes
from rlbuffers.datasets.load import dataset_path, notes_on_ends
from rlbuffers.datasets.progress import Report, progress_bar
from rlbuffers.datasets.reader import ReadOptions, SurveyProgress, errors_about
from rlbuffers.datasets.recognise import open_reader
from rlbuffers.datasets.saved import is_saved
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site

_SLOT_OVERHEAD = 40  # bytes, roughly, of a Replay's links, flags and alignment


def summarise(source: str | os.PathLike[str]) -> Summary:
    """Read a dataset through, so that damage anywhere in it is found, and keep only the counts."""
    path = dataset_path(source)
    with progress_bar() as report:
        if is_saved(path):
            return summarise_saved(path, report)
        try:
            return _read_through(path, True, report)
        except FormatError:  # infos are often pickled or irregular, and by default they are not loaded
            summary = _read_through(path, False, report)
            summary.notes.append("infos=True cannot load its infos: they are pickled, irregular or damaged.")
            return summary


def _read_through(path: Path, infos: bool, report: Report) -> Summary:
    with errors_about(path):
        reader = open_reader(path, ReadOptions(infos))
    with contextlib.closing(reader), np.errstate(all="ignore"):
        counts = survey(path, reader, SurveyProgress(report))
        loaded = {name: part for name, part in reader.schema.items() if name != "env_info"}
        size = nbytes(repeat(as_field(loaded).layout(Site()), counts.slots)) + counts.slots * _SLOT_OVERHEAD
        summary = Summary(reader.format, reader.schema, counts.steps, disk_bytes(reader.path), size, counts.lost)
        done, length, total = 0, 0, 0.0  # the last two are of the episode that is open
        for rows, _ in blocks(path, reader):
            ends = rows["terminated"] | rows["truncated"]
            episode, count = np.cumsum(ends) - ends, int(ends.sum())
            lengths, returns = np.bincount(episode, None, count + 1), np.bincount(episode, rows["reward"], count + 1)
            lengths[0], returns[0] = lengths[0] + length, returns[0] + total
            summary.add_episodes(lengths[:-1], returns[:-1], rows["terminated"][ends], ends[ends])
            length, total = lengths[-1], returns[-1]
            report("Reading", done := done + len(ends), counts.steps)
    summary.notes += reader.notes + notes_on_ends(counts)
    return summary
