"""What passes between a served table and its clients, but for the batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

Ticket = tuple[str, int]  # a caller, which makes one call at a time, and that call's number
Adjusted = Mapping[str, Mapping[str, Any]]  # one client's adjustable arguments, such as {"selector": {"beta": 0.5}}


class Settings(NamedTuple):
    """What the actor starts from, after a restart too."""

    identity: str
    paths: list[str]
    arguments: bytes  # the table's, pickled, which brings the classes of the user's own fields, selector and view
    checkpoint: str | None
    checkpoint_seconds: float
    max_pending_bytes: int


class Description(NamedTuple):
    """What a client starts from."""

    identity: str
    kind: str
    arguments: dict[str, Any]  # the table's
    layout: Any  # of a drawn row
    time_axes: tuple[int | None, ...]  # those of a draw that come before its keys' own


class Answer(NamedTuple):
    life: int  # how often the table has gone back to its checkpoint
    value: Any
    error: BaseException | None = None


class Again(NamedTuple):
    """In place of a value: nothing was done, because of `unmet`."""

    unmet: str = ""


def adjust(table: Any, adjusted: Adjusted) -> Adjusted:
    """Set these arguments of a table's or a client's selector and view, and return the values that they had."""
    before = {part: {name: getattr(getattr(table, part), name) for name in values} for part, values in adjusted.items()}
    for part, values in adjusted.items():
        for name, value in values.items():
            setattr(getattr(table, part), name, value)
    return before
