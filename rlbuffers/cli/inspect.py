"""`rlbuffers inspect`: what a dataset holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rlbuffers.cli.display import echo
from rlbuffers.cli.terminal import printable
from rlbuffers.core.text import format_bytes, format_table
from rlbuffers.core.tree import join
from rlbuffers.datasets.inspection.files import summarise
from rlbuffers.datasets.inspection.summary import Spread, Summary
from rlbuffers.schema import Array, Schema


def run(path: str) -> None:
    summary = summarise(path)
    echo(printable(f"{path}: {summary.format}", keep=""))
    for rows in (_summary_rows(summary), [("field", "holds"), *_field_rows(summary.schema, "")]):
        echo()
        echo(format_table([[printable(cell, keep="") for cell in row] for row in rows]))
    for note in summary.notes:
        echo(f"\n{printable(note, keep='')}")


def _summary_rows(summary: Summary) -> Iterator[tuple[str, str]]:
    episodes = summary.lengths.count
    yield "steps" if episodes else "rows", f"{summary.steps:,}"
    if episodes:
        still_open = episodes - summary.terminated - summary.truncated
        ends = f"{summary.terminated:,} terminated, {summary.truncated:,} truncated"
        yield "episodes", f"{episodes:,}"
        yield "ends", ends + (f", {still_open:,} open" if still_open else "")
        yield "length", _spread(summary.lengths, ",.0f", ",.1f")
        yield "return", f"{_spread(summary.returns, ',.2f', ',.2f')}, total {summary.returns.total:,.2f}"
        if summary.lost:
            yield "no successor", f"{summary.lost:,} of the steps (their next observation is unknown)"
    yield from summary.details.items()
    yield "size", f"{format_bytes(summary.disk_bytes)} on disk, about {format_bytes(summary.memory_bytes)} loaded"


def _spread(values: Spread, extreme_format: str, mean_format: str) -> str:
    mean = values.total / values.count
    return f"min {values.least:{extreme_format}}, mean {mean:{mean_format}}, max {values.most:{extreme_format}}"


def _field_rows(schema: Schema, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(schema, Mapping | tuple):
        members = schema.items() if isinstance(schema, Mapping) else ((f"item{i}", m) for i, m in enumerate(schema))
        for name, member in members:
            yield from _field_rows(member, join(path, name))
    elif schema is not None:
        yield path or "row", f"{schema.dtype} {list(schema.shape)}" if type(schema) is Array else repr(schema)
