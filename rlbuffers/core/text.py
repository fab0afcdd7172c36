"""Formatting shared by printed buffers and error messages."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(value: Any) -> str:
    """A value in a few words, however large it is."""
    if value is None:
        return "None"
    if hasattr(value, "_fields"):
        return f"a {type(value).__name__} of {list(value._fields)}"
    if getattr(value, "ndim", 0) and hasattr(value, "dtype"):
        return f"an array of shape {tuple(value.shape)} and dtype {value.dtype}"
    return f"the {type(value).__name__} {reprlib.repr(value)}"
