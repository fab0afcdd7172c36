"""A text file's contents, in whichever encoding an editor or a spreadsheet saved it."""

from __future__ import annotations

from pathlib import Path

from rlbuffers.core.errors import FormatError, MemoryLimitError
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import decode, format_bytes

_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"version https://git-lfs": "a Git LFS pointer",
}
_GROWTH = 20  # bytes of memory for each byte of a file that is split into cells


def read_text(path: Path) -> tuple[str, bool]:
    """The text, and whether its encoding is a guess."""
    try:
        if path.exists() and not path.is_file():
            raise FormatError(f"{path} is not a regular file.")
        if (size := path.stat().st_size) * _GROWTH > (free := available_memory()):
            raise MemoryLimitError(f"{path} has {format_bytes(size)}, too much to read in {format_bytes(free)}.")
        data = path.read_bytes()
    except OSError as error:
        raise FormatError(f"{path} cannot be read: {error.strerror}.") from None
    for start, kind in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise FormatError(f"{path} is {kind}, not text. Save its contents as {path.suffix[1:].upper()}.")
    text, guessed = decode(data)
    return text.lstrip("\ufeff").rstrip("\0\x1a"), guessed  # a power cut can leave zeros at the end
