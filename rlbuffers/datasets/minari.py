"""Minari datasets, and their HDF5 storage: a group for each episode."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import TEXT, Column, Key, name_of
from rlbuffers.datasets.episodic import REWARDS, TERMINATIONS, TRUNCATIONS, Episode, EpisodicReader
from rlbuffers.datasets.hdf5 import Hdf5, Hdf5Column
from rlbuffers.datasets.images import JPEG_START, JpegColumn
from rlbuffers.datasets.minari_metadata import METADATA, SPACES, Metadata, parse_metadata
from rlbuffers.datasets.reader import Counts, Infos, Watcher

EPISODE_GROUP = re.compile(r"episode_(\d+)")


class MinariReader(EpisodicReader):
    """What the storages share: the metadata must agree with the data."""

    def __init__(
        self, path: Path, format: str, close: Callable[[], Any], metadata: Metadata, numbers: Sequence[int]
    ) -> None:
        super().__init__(path, format, close)
        self.metadata, self.declared_steps = metadata, metadata.steps
        if metadata.episodes not in (None, len(numbers)):
            absent = min(set(range(len(numbers) + 1)) - set(numbers))
            raise FormatError(
                f"{METADATA} declares {metadata.episodes:,} episodes, but there are {len(numbers):,}"
                + (f": episode {absent} is missing." if absent < (metadata.episodes or 0) else ".")
                + " To load those that are there, remove total_episodes and total_steps from it."
            )

    def least_text_bytes(self, key: Key) -> int:
        return (self.metadata.leaves[key].text_bytes or 0) if key in self.metadata.leaves else 0

    def survey(self, watcher: Watcher) -> Counts:
        counts = super().survey(watcher)
        if self.declared_steps not in (None, counts.steps):
            raise FormatError(
                f"{METADATA} declares {self.declared_steps:,} steps, but the episodes hold {counts.steps:,}."
                " To load those that are there, remove total_steps from it."
            )
        if counts.episodes > len(self.labels):
            self.notes.append(
                f"Some steps inside its {len(self.labels):,} episodes are flagged as ends, which makes"
                f" {counts.episodes:,} episodes."
            )
        return counts

    def in_space(self, part: str, found: Episode) -> Episode:
        """The arrays of `observations` or `actions`, checked against their space and in its order."""
        leaves = {key: leaf for key, leaf in self.metadata.leaves.items() if key[0] == part}
        if leaves and leaves.keys() != found.keys():
            key = min(leaves.keys() - found.keys() or found.keys() - leaves.keys(), key=name_of)
            state = "is missing, but is" if key in leaves else "is not"
            raise FormatError(f"{name_of(key)} {state} in {METADATA}'s {SPACES[part]}.")
        for key, leaf in leaves.items():
            shape, text = found[key].shape, found[key].dtype == TEXT
            if shape[:1] != (0,) and (math.prod(shape[1:]), text) != (
                math.prod(leaf.shape),
                leaf.text_bytes is not None,
            ):
                raise FormatError(
                    f"{name_of(key)} has rows of {'text' if text else shape[1:]}, but {METADATA}'s {SPACES[part]} has"
                    f" {leaf.shape if leaf.text_bytes is None else 'text'}."
                )
        return {key: found[key] for key in leaves or found}


class MinariHdf5Reader(MinariReader):
    def __init__(self, path: Path, file: Hdf5, content: dict[str, Any] | None, infos: Infos) -> None:
        """Without the `content` of a metadata.json, the root's attributes serve, as they did before Minari 0.5."""
        if content is None:
            attributes = file.file.attrs
            names = ("total_steps", "total_episodes", *SPACES.values())
            content = {name: attributes[name] for name in names if name in attributes}
        groups = sorted((int(m[1]), m[0]) for m in map(EPISODE_GROUP.fullmatch, file.top) if m)
        super().__init__(path, "Minari HDF5", file.close, parse_metadata(content), [number for number, _ in groups])
        self._file, self._infos, self.labels = file, infos, [name for _, name in groups]

    def episode(self, index: int) -> Episode:
        file, episode = self._file, {}
        if not file.is_group(group := file.open(file.root, self.labels[index])):
            raise FormatError("it is an array, but must be a group.")
        for part in SPACES:
            found = {key: self._decoded(key, column) for key, column in file.columns(group, part, (part,))}
            episode.update(self.in_space(part, found))
        episode.update({key: file.column(group, key[0]) for key in (REWARDS, TERMINATIONS, TRUNCATIONS)})
        episode.update(file.infos(group, self._infos))
        return episode

    def _decoded(self, key: Key, column: Hdf5Column) -> Column:
        """The data says whether it is JPEG: older datasets have no `jpeg_encoding`, and are stored either way."""
        leaf = self.metadata.leaves.get(key)
        # Images whose encodings happen to be of one length are stored as a plain 2-D array.
        even = len(column.shape) == 2 and column.dtype == np.uint8 and column.shape[0] > 0
        if column.blobs or (even and (leaf is None or leaf.image) and column[:1][0, :3].tobytes() == JPEG_START):
            return JpegColumn(key, column, leaf.shape if leaf else None)
        return column
