"""Cells as numbers, in the notations of Python, of rlpyt's logger and of the world's spreadsheets."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.runs.cells import GAP_WORDS, TRUTHS


def _notation(decimal: str, thousands: str) -> re.Pattern[str]:
    mark = f"[{thousands} '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}]"
    grouped = rf"[1-9]\d{{0,2}}(?:{mark}\d{{2,3}})*{mark}\d{{3}}"  # pairs are India's
    return re.compile(rf"([+-]?)(?=[{decimal}]?\d)({grouped}|\d*)(?:[{decimal}](\d*))?(?:e([+-]?\d{{1,4}}))?(\s?%)?")


_NOTATIONS = _notation(".", ","), _notation(",", ".")
_POINT, _COMMA = 0, 1
# rlpyt logs `str(value)`, also of a tensor or an array that holds one number.
_WRAPPED = re.compile(r"(?:tensor|array|np\.\w+)\(\[*([^\[\],]*)\]*(?:, \w+=.*)?\)|\[+([^\[\],]*)\]+")
_TO_ASCII = {ord("\N{MINUS SIGN}"): ord("-"), **{code + 0xFEE0: code for code in range(0x21, 0x7F)}}  # and full width
_PLAIN = re.compile(r"-?\d+(\.\d+)?|nan")
_COULD_BE_COMMA = re.compile(r",|\..*\.")

Readings = tuple[float | None, float | None]  # with a decimal point, and with a decimal comma


def readings(cell: str) -> Readings:
    """What a cell means in each notation: NaN for a gap, and None where it is no number.

    >>> readings("1,5"), readings("1,500"), readings("25%")
    ((None, 1.5), (1500.0, 1.5), (0.25, 0.25))
    """
    text = cell.translate(_TO_ASCII).strip().lower()
    if wrapped := _WRAPPED.fullmatch(text):
        text = (wrapped[1] or wrapped[2] or "").strip()
    if text in GAP_WORDS:
        return math.nan, math.nan
    if text in TRUTHS:
        return TRUTHS[text], TRUTHS[text]
    if re.fullmatch(r"[+-]?(inf|infinity|nan)", text):
        return float(text), float(text)
    return _read(text, _NOTATIONS[_POINT]), _read(text, _NOTATIONS[_COMMA])


def _read(text: str, notation: re.Pattern[str]) -> float | None:
    if not (found := notation.fullmatch(text)):
        return None
    sign, whole, fraction, exponent, percent = found.groups("")
    digits = whole if whole.isdigit() else "".join(filter(str.isdigit, whole))
    return float(f"{sign}0{digits}.{fraction}e{int(exponent or 0) - 2 * bool(percent)}")


def is_number(cell: str) -> bool:
    if _PLAIN.fullmatch(cell):
        return True
    return readings(cell) != (None, None) and cell.strip().lower() not in GAP_WORDS


def read_numbers(
    path: Path, columns: Mapping[str, Sequence[str]], lines: Sequence[int], separator: str, notes: list[str]
) -> dict[str, np.ndarray]:
    """The columns that hold numbers, as float64 with NaN for a gap."""
    numbers = {}
    if separator == ",":
        for name, cells in columns.items():
            with contextlib.suppress(ValueError):
                numbers[name] = np.array([cell or "nan" for cell in cells], float)
        rest = (cell for name, cells in columns.items() if name not in numbers for cell in set(cells))
        if any(_COULD_BE_COMMA.search(cell) and readings(cell)[_COMMA] is not None for cell in rest):
            numbers = {}  # then 1.234 is in doubt too
    meanings = {
        name: {cell: readings(cell) for cell in dict.fromkeys(cells)}
        for name, cells in columns.items()
        if name not in numbers
    }

    def place(name: str, cell: str) -> str:
        return f"{cell!r:.40} in {name!r:.80} on line {lines[columns[name].index(cell)]}"

    notation = _choose_notations(path, meanings, separator, place, notes)
    worded, remarks = np.zeros(len(lines), bool), np.zeros(len(lines), bool)
    for name, distinct in meanings.items():
        values = {cell: both[notation[name]] for cell, both in distinct.items()}
        unread = dict.fromkeys(cell for cell, value in values.items() if value is None and not cell.startswith("'"))
        if None in values.values() and all(value is None or math.isnan(value) for value in values.values()):
            if doubtful := [cell for cell in unread if not re.match(r"\s*[^\W\d]", cell)]:  # words are plain text
                notes.append(f"{place(name, doubtful[0])} is no number, so that column was left out")
            continue
        numbers[name] = np.array([values[cell] for cell in columns[name]], float)
        if unread:
            first, rows = name == next(iter(columns)), np.array([cell in unread for cell in columns[name]])
            worded |= rows
            remarks |= rows & first  # such as a row of totals
            outcome = "each such row was left out" if first else "each such cell is a gap"
            notes.append(f"{place(name, next(iter(unread)))} is no number, so {outcome}")
    if worded.any():
        remarks |= worded & np.isnan(list(numbers.values())).all(0)  # such as a row of units
    return {name: numbers[name][~remarks] for name in columns if name in numbers}


def _choose_notations(
    path: Path,
    meanings: Mapping[str, Mapping[str, Readings]],
    separator: str,
    place: Callable[[str, str], str],
    notes: list[str],
) -> dict[str, int]:
    """For each column, by its own cells that have only one reading, or else by the other columns'."""
    proofs: tuple[dict[str, str], dict[str, str]] = {}, {}  # by notation and column, a cell that has no other reading
    doubts: dict[str, str] = {}
    for name, cells in meanings.items():
        for cell, (point, comma) in cells.items():
            if point is not None and comma is not None:
                if point != comma and not math.isnan(point):
                    doubts.setdefault(name, cell)
            elif (point, comma) != (None, None):
                proofs[_POINT if comma is None else _COMMA].setdefault(name, cell)
    doubts = {name: cell for name, cell in doubts.items() if name not in proofs[_POINT] and name not in proofs[_COMMA]}

    points, commas = proofs
    # A spreadsheet that expects decimal commas turns 123.456789 into 123.456.789, and leaves 0.5 alone.
    mangled = [name for name, cell in commas.items() if name in points or "," not in cell]
    if points and commas and (mangled or doubts):
        first, second = next(iter(mangled or commas)), next(iter(points))
        second = first if first in points else second
        raise FormatError(
            f"{path} mixes notations: {place(second, points[second])} has a decimal point, but "
            f"{place(first, commas[first])} cannot have one. A spreadsheet may have changed its numbers. "
            "Use the original, or write them all in one way."
        )
    usual = _COMMA if commas else _POINT
    if doubts and not points and not commas:
        name, cell = max(doubts.items(), key=lambda doubt: "," in doubt[1])
        usual = _COMMA if "," in cell and separator != "," else _POINT
        if separator != "," or "," in cell:
            notes.append(f"{place(name, cell)} can be read in two ways, and was read as {readings(cell)[usual]:g}")
    return {name: _POINT if name in points else _COMMA if name in commas else usual for name in meanings}
