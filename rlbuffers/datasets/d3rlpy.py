"""d3rlpy 2's HDF5 dump: `observations_0`, `actions_0`, `rewards_0` and `terminated_0`, and so on, at the root."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import flags, rows_of
from rlbuffers.datasets.episodic import REWARDS, TERMINATIONS, TRUNCATIONS, Episode, EpisodicReader
from rlbuffers.datasets.hdf5 import Hdf5
from rlbuffers.datasets.reader import Fields

_VERSION = "2.1"


class D3rlpyReader(EpisodicReader):
    has_finals = False

    def __init__(self, path: Path, file: Hdf5, fields: Fields) -> None:
        super().__init__(path, "d3rlpy 2 HDF5", file.close)
        self._file, self.fields = file, fields
        if (version := str(file.column(file.root, "version").scalar())) != _VERSION:
            raise FormatError(f"it has version {version} of d3rlpy's format, and only {_VERSION} is known.")
        declared = file.column(file.root, "num_episodes").scalar()
        found = sum(name.startswith("rewards_") for name in file.top)
        if declared != found:
            raise FormatError(f"num_episodes is {declared}, but it holds the rewards of {found} episodes.")
        self.labels = [f"episode {index}" for index in range(found)]

    def episode(self, index: int) -> Episode:
        file, root = self._file, self._file.root
        episode: Episode = {}
        for part in ("observations", "actions"):
            members = 0  # a tuple is stored as observations_7_0, observations_7_1 and so on
            while root.links.exists(f"{part}_{index}_{members}".encode()):
                episode[part, members] = file.column(root, f"{part}_{index}_{members}")
                members += 1
            if not members:
                episode[part,] = file.column(root, f"{part}_{index}")
        episode[REWARDS] = file.column(root, f"rewards_{index}")
        steps = rows_of(REWARDS, episode[REWARDS])
        (terminated,) = flags("terminated", np.array(file.column(root, f"terminated_{index}").scalar()))
        return episode | {TERMINATIONS: _LastFlag((steps,), terminated), TRUNCATIONS: _LastFlag((steps,), False)}


@dataclass
class _LastFlag:
    """A column that is False but for its last row."""

    shape: tuple[int]
    last: bool
    dtype = np.dtype(bool)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.zeros(stop - start, bool)
        values[-1:] = self.last and stop == self.shape[0]
        return values
