"""Splits a log into columns of cells with the `csv` module, and leaves out titles and broken rows."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rlbuffers.core.errors import FormatError
from rlbuffers.runs.cells import GAP, GAP_WORDS, unescape
from rlbuffers.runs.files import read_text
from rlbuffers.runs.number_parser import CsvTable, is_number

_SEPARATORS = "\t;,|"  # by preference: names and numbers hold commas more often than semicolons or tabs
_SAMPLE_LINES = 50  # the header is looked for in so many lines
_BINARY_START = re.compile(r".{0,15}[\x00-\x08]", re.DOTALL)


class _Row(NamedTuple):
    first_line: int
    line: int  # the last line, which is a later one if a quoted cell holds line ends
    cells: list[str]
    ended: bool  # whether a line end follows, without which the last cell may be cut


def read_csv(path: Path, notes: list[str]) -> CsvTable:
    """The cells under a log's header. `notes` gains a sentence for whatever is left out."""
    decoded = read_text(path)
    text = decoded.text.rstrip("\0\x1a")  # a power cut can leave zeros at the end
    if _BINARY_START.match(text):
        raise FormatError(f"{path} is not text, but a workbook, an archive or damaged UTF-16. Save its table as CSV.")
    if not decoded.is_unicode:
        notes.append(f"it is not UTF-8, and was read as {decoded.encoding.capitalize()}")
    lines = list(io.StringIO(text, newline=""))
    table = CsvTable(path, _find_separator(path, lines), {}, [])
    rows = _split_rows(path, lines, table.separator, notes)
    if not rows:
        return table
    start = _find_header(path, rows)
    if start:
        notes.append(f"the header is on line {rows[start].line}, and the text above it was left out")
    for header, *body in _sections(rows[start:]):
        names = _column_names(header, notes)
        _append_rows(table, names, _whole_rows(path, body, len(names), notes))
    return table


def _find_separator(path: Path, lines: list[str]) -> str:
    """The separator of the last row above the numbers. In the rows below, decimal commas would mislead the sniffer."""
    as_commas = str.maketrans(dict.fromkeys(_SEPARATORS, ","))
    rows = _split_rows(path, [line.translate(as_commas) for line in lines[:_SAMPLE_LINES]], ",", [])
    if not rows:
        return ","
    header = _rows_above_numbers(path, rows)[-1]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff("".join(lines[header.first_line - 1 : header.line]), _SEPARATORS).delimiter
    except csv.Error:  # a log of one column, whose numbers hold unquoted commas only if commas do not separate
        return ";" if any(len(row.cells) > 1 for row in rows if row.line > header.line) else ","


def _split_rows(path: Path, lines: list[str], separator: str, notes: list[str]) -> list[_Row]:
    """The rows that are neither blank nor comments."""
    # The added empty line becomes an empty row, unless a quote is still open.
    reader = csv.reader([*lines, ""], delimiter=separator, skipinitialspace=True)
    rows: list[_Row] = []
    last_line = 0
    try:
        for cells in reader:
            if reader.line_num > len(lines):
                break
            first_line, last_line = last_line + 1, reader.line_num
            if any(map(str.strip, cells)) and not _is_comment(cells):
                rows.append(_Row(first_line, last_line, cells, ended=lines[last_line - 1].endswith(("\n", "\r"))))
    except csv.Error as error:
        raise FormatError(f"{path} cannot be read as CSV: {error}. Look for an unclosed quote.") from None
    if len(lines) - last_line > _SAMPLE_LINES:
        raise FormatError(f"{path} has a quote after line {last_line} that is not closed. Remove it.")
    if len(lines) > last_line:
        notes.append(f"the end, after line {last_line}, is inside an open quote and was left out")
    return rows


def _is_comment(cells: list[str]) -> bool:
    """A full row that starts like a comment is a header: NumPy writes `# a,b`, and people `# of steps,b`."""
    return bool(re.match(r"# |sep=.?$", cells[0])) and not (len(cells) > 1 and all(map(str.strip, cells)))


def _count_names(row: _Row) -> int:
    return sum(not is_number(cell) and cell.strip().lower() not in GAP_WORDS for cell in row.cells)


def _rows_above_numbers(path: Path, rows: list[_Row]) -> list[_Row]:
    """The header, with any title above it and any row of units below it."""

    def is_text(row: _Row) -> bool:
        return _count_names(row) >= max(sum(map(is_number, row.cells)), 1)

    if not is_text(rows[0]):
        raise FormatError(f"{path} begins with numbers, on line {rows[0].line}. Put the columns' names above them.")
    return list(itertools.takewhile(is_text, rows[:_SAMPLE_LINES]))


def _find_header(path: Path, rows: list[_Row]) -> int:
    """The index of the row with the most names, among the rows above the numbers."""
    above = _rows_above_numbers(path, rows)
    counts = list(map(_count_names, above))
    numbers_follow = len(above) < min(len(rows), _SAMPLE_LINES)
    if max(counts) == 1 and numbers_follow and not any(map(is_number, above[-1].cells)):
        return len(above) - 1  # in a log of one column, a title has as many names as the header below it
    return counts.index(max(counts))


def _sections(rows: list[_Row]) -> Iterator[list[_Row]]:
    """Each header followed by its rows. A log that was restarted, or pasted under another, has several headers."""
    names = {cell.strip() for cell in rows[0].cells} - {""}
    section = rows[:1]
    for row in rows[1:]:
        starts_with_digit = row.cells[0][:1].isdigit()
        if not starts_with_digit and 2 * len(names & {cell.strip("\ufeff ") for cell in row.cells}) > len(names):
            yield section
            section = []
        section.append(row)
    yield section


def _column_names(header: _Row, notes: list[str]) -> list[str]:
    names: list[str] = []
    for cell in header.cells:
        name = cell.lstrip("\ufeff")  # a pasted log brings its byte-order mark along
        name = unescape(name if name.startswith("'") else name.strip())
        if name and name in names:
            renamed = _unused_name(name, names)
            notes.append(f"two columns are named {name!r:.80}, and the later is shown as {renamed!r:.80}")
            name = renamed
        names.append(name)
    while names and not names[-1]:
        names.pop()
    return names


def _unused_name(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(other for other in itertools.chain([name], numbered) if other not in taken)


def _whole_rows(path: Path, body: list[_Row], width: int, notes: list[str]) -> list[_Row]:
    """Rows of at least `width` cells, without the rows whose cells may be cut or under the wrong name."""
    if body and not body[-1].ended:
        line, cells = body[-1].line, body[-1].cells
        if len(cells) < width:
            notes.append(f"the last line, {line}, is half written and was left out")
            body = body[:-1]
        elif len(cells) == width and cells[-1].strip().lower() not in GAP_WORDS:
            notes.append(
                f"line {line} has no line end, so its last cell {cells[-1]!r:.40} may be half written: left out"
            )
            cells[-1] = ""

    if width > 1 and body and all(len(row.cells) == 1 for row in body):
        raise FormatError(
            f"{path} has {width} names in its header, but one cell on line {body[0].line}. Use the same separator in "
            "every line, and quote a name that holds a semicolon or a tab."
        )
    long = [row.line for row in body if any(map(str.strip, row.cells[width:]))]
    if 2 * len(long) > len(body):
        raise FormatError(
            f"{path} has more cells than names, first on line {long[0]}. Name every column; and if its numbers have "
            "decimal commas, save it with semicolons between the cells."
        )
    short = [row.line for row in body if len(row.cells) < width]
    # Spreadsheets drop the empty cells at a row's end. A writer that spells its gaps out does not.
    if short and short != [body[-1].line] and not any(GAP in row.cells for row in body):
        notes.append(
            f"{_lines_have(short)} fewer cells than the header, and the missing ones were taken as gaps at the end"
        )
        for row in body:
            row.cells.extend([""] * (width - len(row.cells)))
        short = []
    for lines, problem in ((long, "more cells than the header"), (short, "fewer cells than the header")):
        if lines:
            notes.append(f"{_lines_have(lines)} {problem}: left out")
    broken = {*long, *short}
    return [row for row in body if row.line not in broken]


def _append_rows(table: CsvTable, names: list[str], rows: list[_Row]) -> None:
    """Add rows to the columns `names`. Every other column gets gaps."""
    for name, cells in zip(names, zip(*(row.cells for row in rows), strict=False), strict=False):
        if name or any(map(str.strip, cells)):
            name = name or _unused_name("unnamed", table.columns)
            table.columns.setdefault(name, [""] * len(table.lines)).extend(cells)
    table.lines += [row.line for row in rows]
    for column in table.columns.values():
        column += [""] * (len(table.lines) - len(column))


def _lines_have(lines: Sequence[int]) -> str:
    """The subject and verb of a sentence about some lines."""
    return f"line {lines[0]} has" if len(lines) == 1 else f"line {lines[0]} and {len(lines) - 1:,} more have"
