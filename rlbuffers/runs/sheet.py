"""Writes `progress.csv`: whole rows only, under a header that grows, and from any earlier row on again."""

from __future__ import annotations

import csv
import itertools
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rlbuffers.core.errors import FormatError
from rlbuffers.core.files import replacing, sync
from rlbuffers.runs.cells import GAP, protect, unprotect

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


class Mark(NamedTuple):
    """What a sheet once held. Columns that came after it do not change the checksum."""

    rows: int = 0
    columns: int = 0
    crc: int = 0


class Sheet:
    """Starts empty. The file changes only in `flush`, and rows that cannot be written wait in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: dict[str, None] = {}
        self._waiting: list[list[str]] = []
        self._written, self._size = Mark(), 0  # the part of the file that counts, and its bytes
        self._width = 0  # of the file, which has more columns than count if some came after the mark resumed from
        self._as_left: tuple[int, int] | None = None  # the file's size and time after the last flush

    def resume(self, mark: Mark | None = None) -> dict[str, str]:
        """Go on after `mark`, or else after the file's last whole row. Returns each column's latest cell."""
        latest: dict[str, str] = {}
        rows, crc, size, header, width = -1, 0, 0, [], 0
        try:
            for cells, size in itertools.islice(self._records(), mark and mark.rows + 1):  # noqa: B007
                if rows < 0:
                    width, header = len(cells), cells[: mark and mark.columns]
                elif len(cells) != width:
                    raise ValueError
                else:
                    latest.update((name, cell) for name, cell in zip(header, cells, strict=False) if cell != GAP)
                rows, crc = rows + 1, zlib.crc32(_line(cells[: len(header)]), crc)
            found = Mark(max(rows, 0), len(header), crc)
            if mark not in (None, found) or len(set(header)) < len(header):
                raise ValueError
        except (ValueError, csv.Error):
            problem = "no longer begins with the rows that the checkpoint saw" if mark else "is not as RunLog left it"
            raise FormatError(f"{self.path} {problem}. Restore it, or move it away to go on with a new log.") from None
        except OSError as error:
            raise FormatError(f"{self.path} cannot be read: {error.strerror}.") from None
        self._columns = dict.fromkeys(map(unprotect, header))
        self._written, self._size, self._width = found, size, width
        return {unprotect(name): cell for name, cell in latest.items()}

    def add(self, row: Mapping[str, float | str]) -> None:
        self._columns.update(dict.fromkeys(row))
        cells = (row.get(name) for name in self._columns)
        self._waiting.append([GAP if c is None else protect(c) if isinstance(c, str) else repr(c) for c in cells])

    def flush(self, to_disk: bool = False) -> Mark:
        """Write the rows that wait. After an `OSError` they wait on, and the file has no half row."""
        self._notice_changes()
        if self._width == self._written.columns == len(self._columns):
            self._append(to_disk)
        else:
            self._rewrite()
        self._waiting.clear()
        self._as_left = _stamp(self.path)
        return self._written

    def _append(self, to_disk: bool) -> None:
        data = b"".join(map(_line, self._waiting))
        with open(self.path, "ab", buffering=0) as file:
            try:
                if file.tell() != self._size:
                    file.truncate(self._size)
                done = 0
                while done < len(data):
                    done += file.write(data[done:])
                if to_disk:
                    sync(file)
            except BaseException:
                self._as_left = None
                file.truncate(self._size)
                raise
        rows, columns, crc = self._written
        self._written = Mark(rows + len(self._waiting), columns, zlib.crc32(data, crc))
        self._size += len(data)

    def _rewrite(self) -> None:
        """The whole file anew, since its first line changes."""
        width, (rows, kept, _), crc = len(self._columns), self._written, 0
        earlier = (cells[:kept] for cells, _ in itertools.islice(self._records(), 1, rows + 1)) if rows else ()
        with replacing(self.path) as file:
            for cells in itertools.chain([[*map(protect, self._columns)]], earlier, self._waiting):
                file.write(line := _line(cells + [GAP] * (width - len(cells))))
                crc = zlib.crc32(line, crc)
            size = file.tell()
        self._written, self._size, self._width = Mark(rows + len(self._waiting), width, crc), size, width

    def _notice_changes(self) -> None:
        """Rows added to a file that a spreadsheet has saved meanwhile could land in the wrong columns."""
        now = _stamp(self.path)
        if not self._size or (now and now[0] >= self._size and self._as_left in (None, now)):
            return
        outcome = "was removed"
        if now:
            try:
                same = Sheet(self.path)
                same.resume(self._written)
                if (same._size, same._width) == (now[0], self._width):  # only its time has changed
                    self._size = same._size
                    return
            except FormatError:
                pass
            names = (self.path.with_stem(f"{self.path.stem}-{number}") for number in itertools.count(1))
            aside = self.path.rename(next(name for name in names if not name.exists()))
            outcome = f"was changed by another program, and is now {aside.name}"
        self._written, self._size, self._width, self._as_left = Mark(), 0, 0, None
        warnings.warn(f"{self.path} {outcome}. The log starts again from here.", RuntimeWarning, stacklevel=2)

    def _records(self) -> Iterator[tuple[list[str], int]]:
        """Each whole record of the file, and the offset of its end."""
        offset, exhausted = 0, False

        def whole_lines(file: Iterable[bytes]) -> Iterator[str]:
            nonlocal offset, exhausted
            for line in file:
                if line.endswith(b"\n"):
                    offset += len(line)
                    yield line.decode()
            exhausted = True

        with open(self.path, "rb") as file:
            for cells in csv.reader(whole_lines(file)):
                if not exhausted:  # or else the file ends inside a quoted cell
                    yield cells, offset


def _line(cells: Iterable[str]) -> bytes:
    quoted = ('"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells)
    return (",".join(quoted) + "\n").encode(errors="backslashreplace")


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns
