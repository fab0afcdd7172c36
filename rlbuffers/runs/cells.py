"""The special values of a CSV cell, and the escaping that keeps text from being read as a formula or a number."""

from __future__ import annotations

import re

GAP = "nan"  # viskit reads an empty cell as 0
GAP_WORDS = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "\N{EN DASH}", "\N{EM DASH}"})
BOOLEANS = {"true": 1.0, "false": 0.0}

_NOT_TEXT = {*GAP_WORDS, *BOOLEANS, "inf", "infinity"}
# A spreadsheet that expects another separator starts a new cell after each of these, quoted or not.
_INNER_FORMULA = re.compile(r"""(?<=[;\t\r\n])(?=[\s"]*['=+\-@])""")


def escape(text: str) -> str:
    """`text` with an apostrophe, the spreadsheets' mark of text, wherever a formula or a number could start.

    >>> escape("ppo"), escape("=1+1"), escape("007")
    ('ppo', "'=1+1", "'007")
    """
    plain = (text[:1].isalpha() or text[:1] == "_") and text.strip().lower() not in _NOT_TEXT
    return ("" if plain else "'") + _INNER_FORMULA.sub("'", text)


def unescape(cell: str) -> str:
    """The inverse of `escape`. A cell that `escape` could not have made is returned unchanged."""
    text = re.sub(r"(?:^|(?<=[;\t\r\n]))'", "", cell)
    return text if escape(text) == cell else cell
