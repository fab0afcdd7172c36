"""A table's arguments, and their form as JSON data for its file, its manifest and its handle."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypedDict

from rlbuffers.core.checks import generator
from rlbuffers.core.errors import ConfigError
from rlbuffers.replay.parts import Part, is_alike, part_from_data, part_to_data
from rlbuffers.replay.selectors import Selector
from rlbuffers.schema import serialize

if TYPE_CHECKING:
    from rlbuffers.replay.base import BaseTable

KINDS: dict[str, type[BaseTable]] = {}
_PARTS = ("selector", "view")
_LAYOUT = ("kind", "schema", "capacity", "packed_bytes", "frame_stack", "stack_axis", "stack_field")


class Options(TypedDict, total=False):
    """The options of `Table` and `Replay`."""

    selector: Selector | None
    shared: bool
    path: str | os.PathLike[str] | None
    packed_bytes: int | None
    min_size: int | None
    samples_per_insert: float | None
    max_lead: int | None
    timeout: float | None
    seed: Any


class Seed(int):
    """The generator's own key, which is not mixed again."""


class ChosenSeed(Seed):
    """A key that came from a seed of the user's, who may rely on its draws."""


def generator_key(seed: Any) -> int:
    """63 bits for a table's generator."""
    return int(seed if isinstance(seed, Seed) else generator(seed).integers(1 << 63))


def to_data(table: BaseTable) -> dict[str, Any]:
    arguments = table._arguments()
    data = {name: part_to_data(value) if isinstance(value, Part) else value for name, value in arguments.items()}
    timeout = None if table.timeout == float("inf") else table.timeout
    return {"kind": table.kind, **data, "schema": serialize.to_data(table.schema), "timeout": timeout}


def from_data(data: dict[str, Any], changes: dict[str, Any]) -> tuple[type[BaseTable], dict[str, Any]]:
    """The class and the arguments that `to_data` saw, but for `changes`."""
    arguments = {name: value for name, value in data.items() if name != "kind" and name not in changes}
    readers: dict[str, Any] = {
        "schema": serialize.schema_from_data,
        "seed": Seed,
        **dict.fromkeys(_PARTS, part_from_data),
    }
    for name in arguments.keys() & readers.keys():
        arguments[name] = readers[name](arguments[name])
    return KINDS[data["kind"]], {**arguments, **changes}


def check_alike(table: BaseTable, found: dict[str, Any], path: Any) -> None:
    """Refuse to open a file whose memory `table` would read differently."""
    mine, arguments = to_data(table), table._arguments()
    # The order of a dict's members decides the layout, so they are compared as text.
    differing = [name for name in _LAYOUT if repr(mine.get(name)) != repr(found.get(name))]
    differing += [name for name in _PARTS if name in mine and not is_alike(arguments[name], found.get(name, {}))]
    if differing:
        name = differing[0]
        raise ConfigError(
            f"{path} holds a table whose {name} is {found.get(name)}, not {mine.get(name)}, so it was left alone. "
            "Open it as it is with rb.load(file), delete it, or give another path. For a copy with other options, "
            "call rb.load(file, path=new_file, ...)."
        )
