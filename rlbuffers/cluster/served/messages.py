"""The messages between a served table and its clients. `writes.py` has the batches that clients write."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rlbuffers.cluster.wire import Packed
from rlbuffers.replay.storage.packing import Widths
from rlbuffers.schema.slots import Layout

ClientOptions = Mapping[
    str, Mapping[str, Any]
]  # one client's adjustable arguments, such as {"selector": {"beta": 0.5}}


class ActorSettings(NamedTuple):
    """What the actor starts from, after a restart too."""

    identity: str
    paths: list[str]
    arguments: bytes  # the table's, pickled, which brings the classes of the user's own fields, selector and view
    checkpoint: str | None
    checkpoint_seconds: float
    max_pending_bytes: int


class TableDescription(NamedTuple):
    """What a client starts from."""

    identity: str
    kind: str
    arguments: dict[str, Any]  # the table's
    layout: Layout  # of a drawn row
    time_axes: tuple[int | None, ...]  # the axes of a draw before its axis of n


class RequestId(NamedTuple):
    """Lets the actor recognise a request that is sent again."""

    caller: str  # a thread, which makes one call at a time
    number: int


class PackedBatch(NamedTuple):
    """Drawn rows without their padding."""

    arrays: Packed
    leading: list[tuple[int, ...]]  # each array's leading shape. The last is the batch's, as observations may be fewer
    widths: Widths | None = None  # if the rows are trimmed
    cleared: int = 0  # the keys below this went in a `clear`


class Response(NamedTuple):
    restarts: int  # how often the table has gone back to its checkpoint
    value: Any
    error: BaseException | None = None


class Retry(NamedTuple):
    """A response's value when nothing was done, so that the client should ask again."""

    reason: str = ""


def apply_options(table: Any, options: ClientOptions) -> ClientOptions:
    """Set these arguments of a table's or a client's selector and view, and return the values that they had."""
    before = {part: {name: getattr(getattr(table, part), name) for name in values} for part, values in options.items()}
    for part, values in options.items():
        for name, value in values.items():
            setattr(getattr(table, part), name, value)
    return before
