"""Formatting shared by printed buffers and error messages, and the decoding of text files."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple


def format_bytes(count: float) -> str:
    """A size in the largest binary unit that fits, such as `1.5 KiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as lines, with the columns aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(value: Any) -> str:
    """A value in a few words for an error message, however large the value is."""
    if value is None:
        return "None"
    if hasattr(value, "_fields"):
        return f"a {type(value).__name__} of {list(value._fields)}"
    if hasattr(value, "offsets") and hasattr(value, "shape"):
        return f"a {type(value).__name__} with rows of shape {tuple(value.shape)}"
    if getattr(value, "ndim", 0) and hasattr(value, "dtype"):
        return f"an array of shape {tuple(value.shape)} and dtype {value.dtype}"
    return f"the {type(value).__name__} {reprlib.repr(value)}"


def dtype_name(dtype: object) -> str:
    """One name for a NumPy dtype and for torch's of the same kind."""
    return str(dtype).removeprefix("torch.")


class DecodedText(NamedTuple):
    text: str
    encoding: str

    @property
    def is_unicode(self) -> bool:
        return self.encoding.startswith("utf")


def decode(data: bytes) -> DecodedText:
    r"""A text file's contents: UTF-8, -16 or -32, with or without a byte-order mark, or else Windows-1252.

    >>> decode("größer".encode("utf-16")).text, decode(b"caf\xe9")
    ('größer', DecodedText(text='café', encoding='windows-1252'))
    """
    if data.isascii() and b"\0" not in data:  # the usual case, which spares a command a slow import
        return DecodedText(data.decode(), "utf-8")
    from bs4 import UnicodeDammit

    # Latin-1 takes the five bytes that Windows-1252 lacks, so the result never rests on a statistical guess.
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "windows-1252", "latin-1"])
    return DecodedText(decoded.unicode_markup or "", decoded.original_encoding or "utf-8")
