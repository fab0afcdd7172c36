"""Text in a CSV cell, kept from being taken for a formula or a number."""

from __future__ import annotations

import re

GAP = "nan"  # viskit reads an empty cell as 0
GAP_WORDS = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "\N{EN DASH}", "\N{EM DASH}"})
TRUTHS = {"true": 1.0, "false": 0.0}

_NOT_TEXT = {*GAP_WORDS, *TRUTHS, "inf", "infinity"}
# A spreadsheet that expects another separator starts a new cell after each of these, quoted or not.
_INNER_FORMULA = re.compile(r"""(?<=[;\t\r\n])(?=[\s"]*['=+\-@])""")


def protect(text: str) -> str:
    """With an apostrophe, the spreadsheets' mark of text, wherever there could be doubt.

    >>> protect("ppo"), protect("=1+1"), protect("007")
    ('ppo', "'=1+1", "'007")
    """
    plain = (text[:1].isalpha() or text[:1] == "_") and text.strip().lower() not in _NOT_TEXT
    return ("" if plain else "'") + _INNER_FORMULA.sub("'", text)


def unprotect(cell: str) -> str:
    """The inverse. A cell that `protect` could not have made stays as it is."""
    text = re.sub(r"(?:^|(?<=[;\t\r\n]))'", "", cell)
    return text if protect(text) == cell else cell
