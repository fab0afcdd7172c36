"""A table's arguments, and their form as JSON data for its file, its manifest and its handle."""

from __future__ import annotations

import os
from typing import Any, TypedDict

from rlbuffers.core.checks import SeedLike, generator
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.files import PathLike
from rlbuffers.replay.configurable import config_from_data, config_to_data, is_compatible
from rlbuffers.replay.selectors import Selector
from rlbuffers.replay.storage.compression import Compress
from rlbuffers.schema import serialize

_CONFIGURABLE = ("selector", "view")
_DECIDE_LAYOUT = ("kind", "schema", "capacity", "packed_bytes", "compress", "frame_stack", "stack_axis", "stack_field")


class Options(TypedDict, total=False):
    """The options of `Table` and `Replay`."""

    selector: Selector | None
    shared: bool
    path: str | os.PathLike[str] | None
    packed_bytes: int | None
    compress: Compress
    min_size: int | None
    samples_per_insert: float | None
    max_lead: int | None
    timeout: float | None
    seed: SeedLike


class Seed(int):
    """A table's 63-bit generator key. Given as `seed`, it is used as it is and not hashed again."""


class ChosenSeed(Seed):
    """A key that came from a seed of the user's, who may rely on its draws."""


def generator_key(seed: SeedLike) -> int:
    """63 bits for a table's generator."""
    return int(seed if isinstance(seed, Seed) else generator(seed).integers(1 << 63))


def to_data(kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A table's class name and constructor arguments as JSON data."""
    data = {name: config_to_data(value) if name in _CONFIGURABLE else value for name, value in arguments.items()}
    timeout = None if arguments["timeout"] == float("inf") else arguments["timeout"]
    return {"kind": kind, **data, "schema": serialize.to_data(arguments["schema"]), "timeout": timeout}


def from_data(data: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The arguments that `to_data` was given, with `changes` applied."""
    arguments = {name: value for name, value in data.items() if name != "kind" and name not in changes}
    readers: dict[str, Any] = {
        "schema": serialize.schema_from_data,
        "seed": Seed,
        **dict.fromkeys(_CONFIGURABLE, config_from_data),
    }
    for name in arguments.keys() & readers.keys():
        arguments[name] = readers[name](arguments[name])
    return {**arguments, **changes}


def check_compatible(kind: str, arguments: dict[str, Any], found: dict[str, Any], path: PathLike) -> None:
    """Refuse to open a file described by `found`, if a table with these arguments would read its memory differently."""
    wanted = to_data(kind, arguments)
    # The order of a dict's members decides the layout, so they are compared as text.
    differing = [name for name in _DECIDE_LAYOUT if repr(wanted.get(name)) != repr(found.get(name))]
    differing += [
        name for name in _CONFIGURABLE if name in wanted and not is_compatible(arguments[name], found.get(name, {}))
    ]
    if differing:
        name = differing[0]
        raise ConfigError(
            f"{path} holds a table whose {name} is {found.get(name)}, not {wanted.get(name)}, so it was left alone. "
            "Open it as it is with rb.load(file), delete it, or give another path. For a copy with other options, "
            "call rb.load(file, path=new_file, ...)."
        )
