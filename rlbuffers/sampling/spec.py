"""The size of a rollout, and how its columns are shared out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from rlbuffers.core.checks import whole_number


@dataclass(frozen=True)
class BatchSpec:
    """A rollout has `T` steps of each of `B` environments."""

    T: int
    B: int

    def __post_init__(self) -> None:
        for name in ("T", "B"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))

    @property
    def size(self) -> int:
        return self.T * self.B

    def __iter__(self) -> Iterator[int]:
        return iter((self.T, self.B))


class EnvSlice(NamedTuple):
    """The columns that one worker steps for one group."""

    worker: int
    group: int
    columns: range


def split(columns: range, parts: int) -> list[range]:
    """Consecutive runs whose lengths differ by one at most, longer ones first and none empty."""
    size, longer = divmod(len(columns), parts)
    edges = [i * size + min(i, longer) for i in range(parts + 1)]
    return [columns[a:b] for a, b in pairwise(edges) if b > a]


def slices_for(B: int, workers: range, groups: int, width: int = 1) -> list[EnvSlice]:
    """Every worker gets a part of every group, so that all of them step whichever group is not being served.

    Columns are shared out `width` at a time, which is the size of a vector environment.
    """
    slices, turn = [], 0
    for group, columns in enumerate(split(range(B // width), groups)):
        for i, part in enumerate(split(columns, len(workers))):
            worker = workers[(turn + i) % len(workers)]
            slices.append(EnvSlice(worker, group, range(part.start * width, part.stop * width)))
        turn += len(columns)  # the next group's longer parts go to the workers that have fewer
    return slices
