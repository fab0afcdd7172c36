"""Formatting shared by printed buffers and error messages, and the decoding of text files."""

from __future__ import annotations

import codecs
import json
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


def dtype_name(dtype: Any) -> str:
    """One name for a NumPy dtype and for torch's of the same kind."""
    return str(dtype).removeprefix("torch.")


def decode(data: bytes) -> tuple[str, bool]:
    """A file's text, and whether its encoding is a guess: what is not UTF-8, -16 or -32 is taken for Windows-1252.

    A last character that is only half there is left out.
    """
    try:
        return codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data), False
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace"), True
