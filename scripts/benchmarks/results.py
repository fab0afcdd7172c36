"""What a suite found, as numbers, and as the tables that are printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.timing import Rates


@dataclass(frozen=True)
class Spread:
    median: float
    low: float  # the quartiles
    high: float
    turns: list[float]

    @classmethod
    def of(cls, turns: Any) -> Spread:
        low, median, high = np.percentile(turns, [25, 50, 75]).tolist()
        return cls(median, low, high, np.ravel(turns).tolist())

    def __str__(self) -> str:
        return _short(self.median) + (f" ({_short(self.low)} to {_short(self.high)})" if len(self.turns) > 1 else "")


@dataclass(frozen=True)
class Verdict:
    label: str
    ratio: Spread
    least: float | None
    most: float | None
    met: bool | None

    def cells(self) -> tuple[str, ...]:
        ratio = self.ratio
        quartiles = f"{ratio.low:.2f}-{ratio.high:.2f}" if len(ratio.turns) > 1 else ""
        target = "" if self.met is None else f"{self.least:g}" if self.most is None else f"at most {self.most:g}"
        return self.label, f"{ratio.median:.2f}", quartiles, target, {None: "", True: "met", False: "MISSED"}[self.met]


@dataclass
class Results:
    figures: dict[str, dict[str, dict[str, Spread]]] = field(default_factory=dict)  # by unit, row and side
    verdicts: list[Verdict] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)  # what was not measured, and why
    settings: dict[str, dict[str, str]] = field(default_factory=dict)  # each peer's fastest, by row
    notes: list[str] = field(default_factory=list)

    def show(self, unit: str, row: str, turns: Mapping[str, Any]) -> None:
        figures = self.figures.setdefault(unit, {}).setdefault(row, {})
        figures.update({side: Spread.of(values) for side, values in turns.items()})

    def compare(self, label: str, over: Any, under: Any, least: float | None = None, most: float | None = None) -> None:
        """The paired ratio of two sides' turns, and its target."""
        ratio = Spread.of(np.divide(over, under))
        met = ratio.median >= least if least is not None else ratio.median <= most if most is not None else None
        self.verdicts.append(Verdict(label, ratio, least, most, met))

    def keep_fastest(self, row: str, rates: Rates) -> Rates:
        """`rates` with the sides that are named "peer: setting" merged into "peer", at its fastest setting."""
        kept: Rates = {}
        for side, turns in rates.items():
            peer, _, setting = side.partition(": ")
            if peer not in kept or np.median(turns) > np.median(kept[peer]):
                kept[peer] = turns
                if setting:
                    self.settings.setdefault(peer, {})[row] = setting
        return kept

    def __str__(self) -> str:
        parts = [_table(unit, rows) for unit, rows in self.figures.items()]
        if self.verdicts:
            header = ("ratio", "median", "quartiles", "target", "")
            parts.append(_aligned([header, *(verdict.cells() for verdict in self.verdicts)]))
        lines = [f"Not measured: {what}: {why}" for what, why in self.absent.items()]
        for peer, rows in self.settings.items():
            lines.append(f"{peer}'s fastest settings: {'; '.join(f'{row}: {best}' for row, best in rows.items())}.")
        parts.append("\n".join(lines + self.notes))
        return "\n\n".join(filter(None, parts))


def _table(unit: str, rows: Mapping[str, Mapping[str, Spread]]) -> str:
    """Whichever of rows and sides are fewer go across."""
    sides = list(dict.fromkeys(side for figures in rows.values() for side in figures))
    table = [(unit, *sides), *((row, *(str(rows[row].get(side, "")) for side in sides)) for row in rows)]
    return _aligned(list(zip(*table, strict=True)) if len(sides) > len(rows) else table)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _short(number: float) -> str:
    return f"{number:.{0 if abs(number) >= 100 else 1 if abs(number) >= 10 else 2}f}"
