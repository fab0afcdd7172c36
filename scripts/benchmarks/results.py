"""What a suite found, as numbers, and as the tables that are printed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlbuffers.core.text import format_table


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

    def __str__(self) -> str:
        parts = [_table(unit, rows) for unit, rows in self.figures.items()]
        if self.verdicts:
            header = ("ratio", "median", "quartiles", "target", "")
            parts.append(format_table([header, *(verdict.cells() for verdict in self.verdicts)]))
        lines = [f"Not measured: {what}: {why}" for what, why in self.absent.items()]
        for peer, rows in self.settings.items():
            lines.append(f"{peer}'s fastest settings: {'; '.join(f'{row}: {best}' for row, best in rows.items())}.")
        parts.append("\n".join(lines + self.notes))
        return "\n\n".join(filter(None, parts))


def _table(unit: str, rows: Mapping[str, Mapping[str, Spread]]) -> str:
    """Whichever of rows and sides are fewer go across."""
    sides = list(dict.fromkeys(side for figures in rows.values() for side in figures))
    table = [(unit, *sides), *((row, *(str(rows[row].get(side, "")) for side in sides)) for row in rows)]
    return format_table(list(zip(*table, strict=True)) if len(sides) > len(rows) else table)


def _short(number: float) -> str:
    return f"{number:.{0 if abs(number) >= 100 else 1 if abs(number) >= 10 else 2}f}"
