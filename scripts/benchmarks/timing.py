"""Interleaved turns and paired ratios: absolute figures swing too much on shared machines to compare."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

Side = Callable[[int], object]  # does its job that many times
Rates = dict[str, np.ndarray]  # jobs a second, for each turn


@dataclass(frozen=True)
class Timing:
    rounds: int
    seconds: float

    def race(self, sides: Mapping[str, Side]) -> Rates:
        repeats = {}
        for name, side in sides.items():
            side(2)
            repeats[name] = max(1, round(self.seconds * _rate(side, 2)))
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(self.rounds):
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                rates[name].append(_rate(sides[name], repeats[name]))
        return {name: np.array(turns) for name, turns in rates.items()}


def repeated(job: Callable[[], object]) -> Side:
    def side(count: int) -> None:
        for _ in range(count):
            job()

    return side


def verdict(label: str, ours: np.ndarray, theirs: np.ndarray, target: float | None = None) -> tuple[str, ...]:
    """A table row for the paired ratio of two sides."""
    low, median, high = np.percentile(ours / theirs, [25, 50, 75])
    outcome = ("", "") if target is None else (f"{target:g}", "met" if median >= target else "MISSED")
    return label, f"{median:.2f}", f"{low:.2f}-{high:.2f}", *outcome


VERDICT_HEADER = ("ratio", "median", "quartiles", "target", "")


def _rate(side: Side, count: int) -> float:
    start = time.perf_counter()
    side(count)
    return count / (time.perf_counter() - start)
