"""Interleaved turns and paired ratios: absolute figures swing too much on shared machines to compare."""

from __future__ import annotations

import sys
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
    quick: bool = False  # a suite may then shorten what is not measured in turns

    def race(self, sides: Mapping[str, Side]) -> Rates:
        repeats = {}
        for name, side in sides.items():
            side(1)
            repeats[name] = self._turn(side, 1)
            if repeats[name] > 1:  # a job this short was still cold
                repeats[name] = self._turn(side, max(2, repeats[name] // 4))
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(self.rounds):
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                # A core that the side before left idle is slow for a while, on a virtual machine above all.
                if warming := repeats[name] // 2:
                    sides[name](warming)
                rates[name].append(_rate(sides[name], repeats[name]))
        return {name: np.array(turns) for name, turns in rates.items()}

    def _turn(self, side: Side, trial: int) -> int:
        return max(1, round(self.seconds * _rate(side, trial)))


def progress(row: str) -> None:
    print(f"Measuring {row}", file=sys.stderr, flush=True)


def repeated(job: Callable[[], object]) -> Side:
    def side(count: int) -> None:
        for _ in range(count):
            job()

    return side


def _rate(side: Side, count: int) -> float:
    start = time.perf_counter()
    side(count)
    return count / (time.perf_counter() - start)
