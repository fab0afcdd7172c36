"""The chart: a panel of bars for each sampling workload, and for the main replay operations."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

OURS = {"CpuSampler", "GpuSampler", "VectorEnv", "SerialSampler", "Table", "Replay"}
_NAMES = {
    "Sync": "Gymnasium Sync",
    "Async": "Gymnasium Async",
    "EnvPool": "EnvPool (C++ envs)",
    "NumPy": "plain NumPy",
    "limit": "bare-loop limit",
}
_LEFT_OUT = ("limit in step", "limit by rollouts", "VectorEnv, copy=False")  # none is a library at its defaults
_REPLAY_ROWS = {
    "draw 256, uniform": "replay, uniform",
    "draw 256 by priority, then update": "replay, prioritised",
    "32 windows of 64 steps": "replay, windows",
}
_BLUE, _GREY, _INK, _ACROSS = "#2166c0", "#aab0b8", "#30343a", 4


def draw(found: dict[str, Any], folder: Path) -> list[str]:
    """Write the chart of a run's JSON, and give the files' names. A run without such rows has none."""

    def rows(suite: str, unit: str) -> dict[str, Any]:
        return found["suites"].get(suite, {}).get("figures", {}).get(unit, {})

    panels = [
        (row, "thousand steps a second", sides) for row, sides in rows("sampling", "thousand steps a second").items()
    ]
    for row, sides in rows("replay", "microseconds").items():
        if row in _REPLAY_ROWS:
            rates = {
                side: {key: 1000 / spread[key] for key in ("median", "low", "high")} for side, spread in sides.items()
            }
            panels.append((_REPLAY_ROWS[row], "thousand batches a second", rates))
    if not panels:
        for stale in ("chart.png", "chart.svg"):
            (folder / stale).unlink(missing_ok=True)
        return []

    from matplotlib.figure import Figure

    across, down = min(len(panels), _ACROSS), math.ceil(len(panels) / _ACROSS)
    figure = Figure(figsize=(max(3.5 * across, 8), 3.3 * down + 0.4), layout="constrained")
    for place, panel in enumerate(panels, 1):
        _panel(figure.add_subplot(down, across, place), *panel)
    caption = (
        f"rlbuffers (blue) and peers on {found['machine']['cores']} cores. Longer is faster; lines span quartiles."
    )
    figure.suptitle(caption, color=_INK, fontsize=13)
    figure.savefig(folder / "chart.png", dpi=110)
    figure.savefig(folder / "chart.svg", metadata={"Date": None})
    return ["chart.png", "chart.svg"]


def _panel(axes: Any, title: str, unit: str, sides: dict[str, dict[str, float]]) -> None:
    sides = {side: spread for side, spread in sides.items() if side not in _LEFT_OUT}
    if title.startswith("graphs"):  # its limit neither steps anything nor copies, and would flatten the other bars
        sides = {side: spread for side, spread in sides.items() if side != "limit"}
    ranked = sorted(sides, key=lambda side: -sides[side]["median"])
    for place, side in enumerate(ranked):
        middle, ends = sides[side]["median"], sorted((sides[side]["low"], sides[side]["high"]))
        colour = _BLUE if side in OURS else _GREY
        axes.barh(place, middle, 0.72, color=colour, edgecolor=colour, fill=side != "limit")
        axes.plot(ends, [place, place], color=_INK, linewidth=1)
        label = f"{middle:.0f}" if middle >= 9.95 else f"{middle:.1f}"
        axes.annotate(label, (ends[1], place), (3, 0), textcoords="offset points", va="center", color=_INK)
    axes.set_yticks(range(len(ranked)), [_NAMES.get(side, side) for side in ranked])
    axes.set_ylim(max(len(ranked), 6) - 0.4, -0.6)
    axes.set_xlim(0, 1.2 * max(max(spread["low"], spread["high"]) for spread in sides.values()))
    axes.set_title(title, fontsize=11, fontweight="bold", color=_INK, loc="left")
    axes.set_xlabel(unit, color=_INK)
    axes.set_xticks([])
    axes.tick_params(length=0, labelcolor=_INK)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
