"""Splits a log into columns of cells, whatever separator, title, blank rows or broken lines it has."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlbuffers.core.errors import FormatError
from rlbuffers.runs.cells import GAP, GAP_WORDS, unprotect
from rlbuffers.runs.decoding import read_text
from rlbuffers.runs.notation import is_number

_SEPARATORS = ",;\t|"
_LEAD = 50  # rows that the separator and the header are judged by
_UNENDED = "\0"  # follows the last cell of a file that has no line end

Row = tuple[int, list[str]]  # the number of its last line, and its cells


@dataclass
class Cells:
    columns: dict[str, Sequence[str]]
    lines: list[int]
    separator: str


def read_cells(path: Path, notes: list[str]) -> Cells:
    """Whatever is left out or guessed is said in `notes`."""
    text, guessed = read_text(path)
    if guessed:
        notes.append("it is not UTF-8, and was read as Windows-1252")
    if "\0" in text:
        text = text.replace("\0", "\ufffd")  # which no number survives
    try:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(text, candidate))
        rows = list(_rows(text, separator))
    except csv.Error as error:
        raise FormatError(f"{path} cannot be read as CSV: {error}. Look for a quote that is not closed.") from None
    if rows and rows[-1][0] < 0:
        if rows[-2:-1] and len(rows[-1][1][-1].splitlines()) > _LEAD:
            raise FormatError(f"{path} has a quote after line {rows[-2][0]} that is not closed. Remove it.")
        notes.append(f"the end, after line {rows[-2][0] if rows[1:] else 0}, is inside an open quote and was left out")
        rows.pop()
    elif rows and not text.rstrip(" ").endswith(("\n", "\r")) and rows[-1][0] == _count_lines(text):
        rows[-1][1].append(_UNENDED)
    if not rows:
        return Cells({}, [], separator)
    if (start := _header(rows)) is None:
        raise FormatError(f"{path} begins with numbers, on line {rows[0][0]}. Put the columns' names above them.")
    if start:
        notes.append(f"the header is on line {rows[start][0]}, and the text above it was left out")

    columns: dict[str, list[str]] = {}
    lines: list[int] = []
    for header, body in _sections(rows[start:]):
        names = _names(header, notes)
        body = _whole_rows(path, body, len(names), notes)
        for name, cells in zip(names, zip(*(cells for _, cells in body), strict=False), strict=False):
            if name or any(cell.strip() for cell in cells):
                columns.setdefault(name or _unused("unnamed", columns), [""] * len(lines)).extend(cells)
        lines += [line for line, _ in body]
        for column in columns.values():
            column += [""] * (len(lines) - len(column))
    return Cells(dict(columns), lines, separator)


def _count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n") + 1


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Those that are neither blank nor comments. One whose quote is never closed has the line -1."""
    exhausted = False

    def lines() -> Iterator[str]:
        nonlocal exhausted
        yield from io.StringIO(text, newline="")
        exhausted = True

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if any(map(str.strip, cells)) and not _is_comment(cells):
            yield -1 if exhausted else reader.line_num, cells


def _is_comment(cells: list[str]) -> bool:
    """A full row that starts like one is a header: NumPy writes `# a,b`, and people `# of steps,b`."""
    return bool(re.match(r"# |sep=.?$", cells[0])) and not (len(cells) > 1 and all(map(str.strip, cells)))


def _words(cells: Sequence[str]) -> int:
    return sum(not is_number(cell) and cell.strip().lower() not in GAP_WORDS for cell in cells)


def _header(rows: Sequence[Row]) -> int | None:
    """The row with the most names among those above the first numbers."""
    above = list(itertools.takewhile(lambda row: _words(row[1]) >= max(sum(map(is_number, row[1])), 1), rows[:_LEAD]))
    if not above:
        return None
    # A title has fewer names than the header below it, but in a log of one column it has as many.
    words = [_words([cell for cell in cells if cell != _UNENDED]) for _, cells in above]
    return len(words) - 1 if max(words) == 1 and not any(map(is_number, above[-1][1])) else words.index(max(words))


def _fit(text: str, separator: str) -> tuple[int, int]:
    """How many numbers stand under a name if the text is split so, and how many names there are."""
    rows: list[Row] = []
    with contextlib.suppress(csv.Error):  # the rows before it still tell
        rows.extend(itertools.islice(_rows(text[: 1 << 22], separator), _LEAD))
    if (start := _header(rows)) is None:
        return sum(is_number(cell) for _, cells in rows for cell in cells) // 2, 0  # a decimal comma doubles them
    width = len(rows[start][1])
    fitting = (cells for _, cells in rows[start + 1 :] if not any(map(str.strip, cells[width:])))
    return sum(is_number(cell) for cells in fitting for cell in cells), width


def _sections(rows: list[Row]) -> Iterator[tuple[list[str], list[Row]]]:
    """A header with its rows. A log that was restarted, or pasted under another, has several."""
    header, body = rows[0][1], list[Row]()
    known = {name.strip() for name in header} - {""}
    for line, cells in rows[1:]:
        if not is_number(cells[0]) and 2 * len(known.intersection(c.strip("\ufeff ") for c in cells)) > len(known):
            yield header, body
            header, body = cells, []
        else:
            body.append((line, cells))
    yield header, body


def _names(header: list[str], notes: list[str]) -> list[str]:
    names: list[str] = []
    for cell in header:
        name = cell.lstrip("\ufeff")
        name = unprotect(name) if name.startswith("'") else unprotect(name.strip())
        if name and name in names:
            notes.append(f"two columns are named {name!r:.80}, and the later is shown as {_unused(name, names)!r:.80}")
            name = _unused(name, names)
        names.append(name)
    while names and names[-1] in ("", _UNENDED):
        names.pop()
    return names


def _unused(name: str, taken: Sequence[str] | dict[str, list[str]]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(other for other in itertools.chain([name], numbered) if other not in taken)


def _whole_rows(path: Path, body: list[Row], width: int, notes: list[str]) -> list[Row]:
    """Rows of at least `width` cells, without those whose cells may be cut or under the wrong name."""
    if body and body[-1][1][-1] == _UNENDED:
        line, cells = body[-1]
        cells.pop()
        if len(cells) < width:
            notes.append(f"the last line, {line}, is half written and was left out")
            body = body[:-1]
        elif len(cells) == width and cells[-1].strip().lower() not in GAP_WORDS:
            notes.append(
                f"line {line} has no line end, so its last cell {cells[-1]!r:.40} may be half written: left out"
            )
            cells[-1] = ""

    long = [line for line, cells in body if any(map(str.strip, cells[width:]))]
    if 2 * len(long) > len(body):
        raise FormatError(
            f"{path} has more cells than names, first on line {long[0]}. Name every column; and if its numbers have "
            "decimal commas, save it with semicolons between the cells."
        )
    short = [line for line, cells in body if len(cells) < width]
    # Spreadsheets drop the empty cells at a row's end. A writer that spells its gaps out does not.
    if short and short != [body[-1][0]] and not any(GAP in cells for _, cells in body):
        notes.append(
            f"{_lines_have(short)} fewer cells than the header, and the missing ones were taken as gaps at the end"
        )
        body, short = [(line, cells + [""] * (width - len(cells))) for line, cells in body], []
    for lines, problem in ((long, "more cells than the header"), (short, "fewer cells than the header")):
        if lines:
            notes.append(f"{_lines_have(lines)} {problem}: left out")
    broken = {*long, *short}
    return [row for row in body if row[0] not in broken]


def _lines_have(lines: Sequence[int]) -> str:
    """The subject and verb of a sentence about some lines."""
    return f"line {lines[0]} has" if len(lines) == 1 else f"line {lines[0]} and {len(lines) - 1:,} more have"
