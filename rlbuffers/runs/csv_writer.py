"""Writes `progress.csv` in whole rows, adds columns as they appear, and resumes from an earlier row."""

from __future__ import annotations

import contextlib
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
from rlbuffers.runs.cells import GAP, escape, unescape

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


class LogPosition(NamedTuple):
    """The size and checksum of a log at some moment. Columns that are added later do not change the checksum."""

    rows: int = 0
    columns: int = 0
    crc: int = 0


class _FileStamp(NamedTuple):
    size: int
    modified_ns: int


class _Record(NamedTuple):
    cells: list[str]
    end: int  # the byte offset after the record's line end


class CsvWriter:
    """Starts with an empty log. Only `flush` changes the file, and rows that cannot be written stay in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: dict[str, None] = {}  # an ordered set
        self._pending: list[list[str]] = []
        # After a resume, the file may have later rows and columns than `_position`. The next flush drops them.
        self._position = LogPosition()
        self._valid_bytes = 0
        self._file_columns = 0
        self._flushed_stamp: _FileStamp | None = None

    def resume(self, position: LogPosition | None = None) -> dict[str, str]:
        """Continue after `position`, or else after the file's last whole row. Returns each column's latest cell."""
        try:
            return self._scan(position)
        except (ValueError, csv.Error):
            problem = (
                "no longer begins with the rows that the checkpoint saw" if position else "is not as RunLog left it"
            )
            raise FormatError(f"{self.path} {problem}. Restore it, or move it away to go on with a new log.") from None
        except OSError as error:
            raise FormatError(f"{self.path} cannot be read: {error.strerror}.") from None

    def _scan(self, position: LogPosition | None) -> dict[str, str]:
        records = self._records()
        header, end = next(records, _Record([], 0))
        names = header[: position.columns] if position else header
        rows, crc = 0, zlib.crc32(_line(names)) if end else 0
        latest: dict[str, str] = {}
        for record in itertools.islice(records, position.rows if position else None):
            if len(record.cells) != len(header):
                raise ValueError("a row does not match the header")
            latest.update((name, cell) for name, cell in zip(names, record.cells, strict=False) if cell != GAP)
            rows, crc, end = rows + 1, zlib.crc32(_line(record.cells[: len(names)]), crc), record.end
        found = LogPosition(rows, len(names), crc)
        if position not in (None, found) or len(set(names)) < len(names):
            raise ValueError("the log was edited")
        self._columns = dict.fromkeys(map(unescape, names))
        self._position, self._valid_bytes, self._file_columns = found, end, len(header)
        return {unescape(name): cell for name, cell in latest.items()}

    def add(self, row: Mapping[str, float | str]) -> None:
        self._columns.update(dict.fromkeys(row))
        self._pending.append([_cell(row.get(name)) for name in self._columns])

    def flush(self, to_disk: bool = False) -> LogPosition:
        """Write the pending rows. After an `OSError` they are still pending, and the file has no partial row."""
        self._restart_if_edited()
        if self._file_columns == self._position.columns == len(self._columns):
            self._append(to_disk)
        else:
            self._rewrite()
        self._pending.clear()
        self._flushed_stamp = _stamp(self.path)
        return self._position

    def _append(self, to_disk: bool) -> None:
        data = b"".join(map(_line, self._pending))
        with open(self.path, "ab", buffering=0) as file:
            try:
                if file.tell() != self._valid_bytes:
                    file.truncate(self._valid_bytes)
                written = 0
                while written < len(data):
                    written += file.write(data[written:])
                if to_disk:
                    sync(file)
            except BaseException:
                self._flushed_stamp = None
                file.truncate(self._valid_bytes)
                raise
        rows, columns, crc = self._position
        self._position = LogPosition(rows + len(self._pending), columns, zlib.crc32(data, crc))
        self._valid_bytes += len(data)

    def _rewrite(self) -> None:
        """Replace the whole file, because its header changes."""
        width, old, crc = len(self._columns), self._position, 0
        old_records = itertools.islice(self._records(), 1, old.rows + 1) if old.rows else ()
        old_rows = (record.cells[: old.columns] for record in old_records)
        with replacing(self.path) as file:
            for cells in itertools.chain([[*map(escape, self._columns)]], old_rows, self._pending):
                file.write(line := _line(cells + [GAP] * (width - len(cells))))
                crc = zlib.crc32(line, crc)
            size = file.tell()
        self._position = LogPosition(old.rows + len(self._pending), width, crc)
        self._valid_bytes, self._file_columns = size, width

    def _restart_if_edited(self) -> None:
        """Rows appended to a file that a spreadsheet has saved meanwhile could land in the wrong columns."""
        stamp = _stamp(self.path)
        untouched = stamp and stamp.size >= self._valid_bytes and self._flushed_stamp in (None, stamp)
        if untouched or not self._valid_bytes:
            return
        outcome = "was removed"
        if stamp:
            with contextlib.suppress(FormatError):
                reread = CsvWriter(self.path)
                reread.resume(self._position)
                if reread._valid_bytes == stamp.size and reread._file_columns == self._file_columns:
                    self._valid_bytes = stamp.size  # the file was saved again with the same cells
                    return
            paths = (self.path.with_stem(f"{self.path.stem}-{number}") for number in itertools.count(1))
            backup = self.path.rename(next(path for path in paths if not path.exists()))
            outcome = f"was changed by another program, and is now {backup.name}"
        self._position, self._valid_bytes, self._file_columns, self._flushed_stamp = LogPosition(), 0, 0, None
        warnings.warn(f"{self.path} {outcome}. The log starts again from here.", RuntimeWarning, stacklevel=2)

    def _records(self) -> Iterator[_Record]:
        """The file's header and rows, without a last row that is half written."""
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
                    yield _Record(cells, offset)


def _cell(value: float | str | None) -> str:
    if value is None:
        return GAP
    return escape(value) if isinstance(value, str) else repr(value)


def _line(cells: Iterable[str]) -> bytes:
    """Unlike `csv.writer`, this also quotes semicolons and tabs, which some spreadsheets take for separators."""
    quoted = ('"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells)
    return (",".join(quoted) + "\n").encode(errors="backslashreplace")


def _stamp(path: Path) -> _FileStamp | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return _FileStamp(status.st_size, status.st_mtime_ns)
