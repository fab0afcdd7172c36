"""Minari's HDF5 storage: a group for each episode."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import Column, Key
from rlbuffers.datasets.episodic import REWARDS, TERMINATIONS, TRUNCATIONS, Episode
from rlbuffers.datasets.hdf5 import Hdf5, Hdf5Column
from rlbuffers.datasets.minari.images import JPEG_START, JpegColumn
from rlbuffers.datasets.minari.metadata import SPACES, parse_metadata
from rlbuffers.datasets.minari.reader import MinariReader
from rlbuffers.datasets.reader import ReadOptions

EPISODE_GROUP = re.compile(r"episode_(\d+)")


class MinariHdf5Reader(MinariReader):
    def __init__(self, path: Path, file: Hdf5, content: dict[str, Any] | None, options: ReadOptions) -> None:
        """Without the `content` of a metadata.json, the root's attributes serve, as they did before Minari 0.5."""
        if content is None:
            attributes = file.file.attrs
            names = ("total_steps", "total_episodes", *SPACES.values())
            content = {name: attributes[name] for name in names if name in attributes}
        groups = sorted((int(m[1]), m[0]) for m in map(EPISODE_GROUP.fullmatch, file.top) if m)
        super().__init__(path, "Minari HDF5", file.close, parse_metadata(content), [number for number, _ in groups])
        self._file, self.labels = file, [name for _, name in groups]
        self._infos, self.fields = options.infos, options.fields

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
