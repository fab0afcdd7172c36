"""`progress.csv`: a row for each iteration, under rlpyt's column names, that a resumed run continues exactly."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rlbuffers.buffers.rollout import Episode
from rlbuffers.core.errors import FormatError

_DIAGNOSTICS = (
    *("Iteration", "CumTime (s)", "CumSteps", "CumCompletedTrajs", "CumUpdates", "CumRestarts"),
    *("NewCompletedTrajs", "StepsPerSecond"),
)
_SUMMARIES = {"Average": np.mean, "Std": np.std, "Median": np.median, "Min": np.min, "Max": np.max}
COLUMNS = (
    *(f"Diagnostics/{name}" for name in _DIAGNOSTICS),
    *(name + summary for name in ("Return", "Length", "loss") for summary in _SUMMARIES),
)


@dataclass
class Totals:
    """How far a run has come. `size` and `crc` are those of its log."""

    iterations: int = 0
    seconds: float = 0.0
    steps: int = 0
    episodes: int = 0
    updates: int = 0
    restarts: int = 0
    size: int = 0
    crc: int = 0


class ProgressLog:
    """Continues from a checkpoint's `totals`: later rows are dropped, since their iterations will be run again.

    Rows that meet a full disk wait in memory.
    """

    def __init__(self, path: Path, totals: Totals) -> None:
        self.path, self.totals, self._waiting = path, replace(totals), bytearray()
        self.was_missing = bool(totals.size) and not path.exists()
        if self.was_missing or not totals.size:
            self.totals.size = self.totals.crc = 0
            self._waiting += f"{','.join(COLUMNS)}\n".encode()
        elif _crc(path, totals.size) != totals.crc:
            raise FormatError(
                f"{path} no longer begins with the rows that the checkpoint saw. "
                "Restore it, or move it away to go on with a new log."
            )

    def add(
        self, steps: int, seconds: float, episodes: Sequence[Episode], losses: Sequence[float], restarts: int
    ) -> None:
        """Log an iteration that took `seconds`, and brought the run to `steps`."""
        totals = self.totals
        rate = (steps - totals.steps) / seconds if seconds else math.nan
        totals.steps = steps
        totals.seconds += seconds
        totals.episodes += len(episodes)
        totals.updates += len(losses)
        totals.restarts += restarts
        cells = [totals.iterations, f"{totals.seconds:.3f}", steps, totals.episodes, totals.updates, totals.restarts]
        cells += [len(episodes), f"{rate:.1f}"]
        for values in ([e.total_reward for e in episodes], [e.length for e in episodes], losses):
            cells += [f"{summary(values):.9g}" if values else "nan" for summary in _SUMMARIES.values()]  # type: ignore[operator]
        totals.iterations += 1
        self._waiting += f"{','.join(map(str, cells))}\n".encode()

    def flush(self, sync: bool = False) -> None:
        """Write the rows that wait. After an `OSError`, they wait on, and the file has no half row."""
        with open(self.path, "ab", buffering=0) as file:
            if file.tell() < self.totals.size:  # truncating would fill the gap with zeros
                self.totals.size = self.totals.crc = 0
                self._waiting[:0] = f"{','.join(COLUMNS)}\n".encode()
            file.truncate(self.totals.size)
            try:
                written = 0
                while written < len(self._waiting):
                    written += file.write(self._waiting[written:])
                if sync:
                    os.fsync(file.fileno())
            except OSError:
                file.truncate(self.totals.size)
                raise
        self.totals.size += len(self._waiting)
        self.totals.crc = zlib.crc32(self._waiting, self.totals.crc)
        self._waiting.clear()


def _crc(path: Path, size: int) -> int | None:
    """Of a file's first `size` bytes; None if it has fewer."""
    crc = 0
    try:
        with open(path, "rb") as file:
            while size and (block := file.read(min(size, 1 << 20))):
                crc, size = zlib.crc32(block, crc), size - len(block)
    except OSError as error:
        raise FormatError(f"{path} cannot be read: {error.strerror}.") from None
    return None if size else crc
