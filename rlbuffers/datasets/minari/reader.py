"""What Minari's storages share: the metadata must agree with the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import TEXT, Key, name_of
from rlbuffers.datasets.episodic import Episode, EpisodicReader
from rlbuffers.datasets.minari.metadata import METADATA, SPACES, Metadata
from rlbuffers.datasets.reader import Counts, SurveyProgress


class MinariReader(EpisodicReader):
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

    def survey(self, progress: SurveyProgress) -> Counts:
        counts = super().survey(progress)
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
