"""Text from outside, made safe to print."""

from __future__ import annotations


def printable(text: str, keep: str = "\n\t") -> str:
    r"""Control characters spelled out, so that a name in a file cannot move the cursor or recolour the terminal.

    >>> print(printable("\x1b[31mred"))
    \x1b[31mred
    """
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)
