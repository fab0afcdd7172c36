"""The counts that describe a dataset."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlbuffers.schema import Schema


@dataclass
class Spread:
    count: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    def add(self, values: np.ndarray) -> None:
        if len(values):
            self.count, self.total = self.count + len(values), self.total + float(values.sum())
            self.least, self.most = float(values.min(initial=self.least)), float(values.max(initial=self.most))


@dataclass
class Summary:
    """`lengths` and `returns` include an episode's lost step where the file has it."""

    format: str
    schema: dict[str, Schema]
    steps: int
    disk_bytes: int
    memory_bytes: int  # once loaded
    lost: int = 0
    terminated: int = 0
    truncated: int = 0
    lengths: Spread = field(default_factory=Spread)
    returns: Spread = field(default_factory=Spread)
    details: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_episodes(self, lengths: np.ndarray, returns: np.ndarray, terminated: np.ndarray, ended: np.ndarray) -> None:
        self.lengths.add(lengths.astype(np.float64))
        self.returns.add(returns)
        self.terminated += int(terminated.sum())
        self.truncated += int((ended & ~terminated).sum())


def disk_bytes(path: Path) -> int:
    if not path.is_dir():
        return path.stat().st_size
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):  # a link that leads nowhere
                total += os.stat(os.path.join(folder, name)).st_size
    return total
