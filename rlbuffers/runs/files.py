"""Reads a run's text files, with errors that name the file."""

from __future__ import annotations

from pathlib import Path

from rlbuffers.core.errors import FormatError, MemoryLimitError
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import DecodedText, decode, format_bytes

_MEMORY_PER_BYTE = 20  # of a file that is split into cells


def read_text(path: Path) -> DecodedText:
    try:
        if path.exists() and not path.is_file():
            raise FormatError(f"{path} is not a regular file.")
        if (size := path.stat().st_size) * _MEMORY_PER_BYTE > (free := available_memory()):
            raise MemoryLimitError(f"{path} has {format_bytes(size)}, too much to read in {format_bytes(free)}.")
        return decode(path.read_bytes())
    except OSError as error:
        raise FormatError(f"{path} cannot be read: {error.strerror}.") from None
