"""Turns a log's cells into numbers. A log has one decimal mark, and Babel parses the cells that Python cannot."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.runs.cells import BOOLEANS, GAP, GAP_WORDS

DecimalMark: TypeAlias = Literal[".", ","]

_OTHER_MARK: dict[DecimalMark, DecimalMark] = {".": ",", ",": "."}
_LOCALES = {".": ("en", "en_IN"), ",": ("de",)}  # India groups digits in pairs
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d)")
# rlpyt logs `str(value)`, also of a tensor or an array that holds one number.
_SCALAR_REPR = re.compile(r"(?:tensor|array|np\.\w+)\(\[*([^\[\],]*)\]*(?:, \w+=.*)?\)|\[+([^\[\],]*)\]+")
_TO_ASCII = {ord("\N{MINUS SIGN}"): ord("-"), **{code + 0xFEE0: code for code in range(0x21, 0x7F)}}  # and full width


@dataclass
class CsvTable:
    """A log's cells as text, by column. `lines` has the line number of each row."""

    path: Path
    separator: str
    columns: dict[str, list[str]]
    lines: list[int]

    def locate(self, column: str, cell: str) -> str:
        """Where a cell first occurs in a column, for a message."""
        return f"{cell!r:.40} in {column!r:.80} on line {self.lines[self.columns[column].index(cell)]}"


class _Notation(NamedTuple):
    mark: DecimalMark
    evidence: str = ""  # the place of a cell that is a number with this mark only


def parse_number(cell: str, mark: DecimalMark) -> float | None:
    """A cell's value if its decimal mark is `mark`: NaN for a gap, and None if the cell is no number.

    >>> [parse_number(cell, ".") for cell in ("1,5", "1,500", "25%")], parse_number("1,500", ",")
    ([None, 1500.0, 0.25], 1.5)
    """
    from babel.numbers import parse_decimal

    text = cell.translate(_TO_ASCII).strip().lower()
    if scalar := _SCALAR_REPR.fullmatch(text):
        text = (scalar[1] or scalar[2] or "").strip()
    if text in GAP_WORDS:
        return math.nan
    if text in BOOLEANS:
        return BOOLEANS[text]
    if "_" in text:  # Python would take a label such as 2024_01 for a number
        return None
    digits = _THOUSANDS_SPACE.sub(_OTHER_MARK[mark], text.removeprefix("+").removesuffix("%").rstrip())
    for locale in _LOCALES[mark]:
        with contextlib.suppress(ValueError, ArithmeticError):
            number = parse_decimal(digits, locale, strict=True)  # strict refuses a misplaced thousands mark
            return float(number / 100 if text.endswith("%") else number)
    return None


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark. Of the gaps, only the `nan` that loggers write counts."""
    if cell.strip().lower() in GAP_WORDS:
        return cell == GAP
    return any(parse_number(cell, mark) is not None for mark in _OTHER_MARK)


def parse_columns(table: CsvTable, notes: list[str]) -> dict[str, np.ndarray]:
    """The columns that hold numbers, as float64 [rows] with NaN for a gap. `notes` gains what was left out."""
    notation = _find_notation(table, notes)
    numbers: dict[str, np.ndarray] = {}
    has_text, is_remark = np.zeros(len(table.lines), bool), np.zeros(len(table.lines), bool)
    for index, (name, cells) in enumerate(table.columns.items()):
        values, texts = _parse_column(table, name, notation)
        unescaped = [text for text in texts if not text.startswith("'")]
        if texts and np.isnan(values).all():
            if suspects := [text for text in unescaped if not re.match(r"\s*[^\W\d]", text)]:  # words need no note
                if len(table.columns) == 1:
                    raise FormatError(
                        f"{table.path} has one column, and {table.locate(name, suspects[0])} is no number. "
                        "Put commas, semicolons or tabs between the cells."
                    )
                notes.append(f"{table.locate(name, suspects[0])} is no number, so that column was left out")
            continue
        numbers[name] = values
        if unescaped:
            rows = np.fromiter(map(set(unescaped).__contains__, cells), bool)
            has_text |= rows
            if index == 0:  # such as a row of totals
                is_remark |= rows
            outcome = "each such row was left out" if index == 0 else "each such cell is a gap"
            notes.append(f"{table.locate(name, unescaped[0])} is no number, so {outcome}")
    if has_text.any():
        is_remark |= has_text & np.isnan(list(numbers.values())).all(0)  # such as a row of units
    return {name: values[~is_remark] for name, values in numbers.items()}


def _parse_column(table: CsvTable, name: str, notation: _Notation) -> tuple[np.ndarray, list[str]]:
    """A column's values, and its distinct cells that are no numbers, whose values are NaN."""
    cells = table.columns[name]
    if notation.mark == ".":
        with contextlib.suppress(ValueError):  # a logger's own numbers, at NumPy's speed
            return np.array([cell or GAP for cell in cells], float), []
    values = {cell: parse_number(cell, notation.mark) for cell in dict.fromkeys(cells)}
    texts = [cell for cell, value in values.items() if value is None]
    for text in texts:
        if parse_number(text, _OTHER_MARK[notation.mark]) is not None:
            # A spreadsheet that expects decimal commas turns 123.456789 into 123.456.789, and leaves 0.5 alone.
            places = {notation.mark: notation.evidence, _OTHER_MARK[notation.mark]: table.locate(name, text)}
            raise FormatError(
                f"{table.path} mixes notations: {places['.']} needs the point as its decimal mark, but "
                f"{places[',']} needs the comma. A spreadsheet may have changed the numbers. "
                "Use the original, or write them all in one way."
            )
    return np.array([values[cell] for cell in cells], float), texts


def _find_notation(table: CsvTable, notes: list[str]) -> _Notation:
    """The first cell that is a number with only one decimal mark decides. Without such a cell, the separator does."""
    ambiguous: tuple[str, str] | None = None
    for name, cell in _cells_with_marks(table):
        with_point, with_comma = parse_number(cell, "."), parse_number(cell, ",")
        if (with_point is None) != (with_comma is None):
            return _Notation("." if with_comma is None else ",", table.locate(name, cell))
        if with_point is None or math.isnan(with_point) or with_point == with_comma:
            continue
        if ambiguous is None or "," in cell:
            ambiguous = name, cell
    if ambiguous is None:
        return _Notation(".")
    name, cell = ambiguous
    mark: DecimalMark = "," if "," in cell and table.separator != "," else "."
    if "," in cell or table.separator != ",":
        notes.append(
            f"{table.locate(name, cell)} can be read in two ways, and was read as {parse_number(cell, mark):g}"
        )
    return _Notation(mark)


def _cells_with_marks(table: CsvTable) -> Iterator[tuple[str, str]]:
    """Each column's name with each of its distinct cells that has a point or a comma."""
    for name, cells in table.columns.items():
        yield from ((name, cell) for cell in dict.fromkeys(cells) if "." in cell or "," in cell)
