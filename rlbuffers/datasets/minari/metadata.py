"""Minari's `metadata.json`, and the spaces in it. No environment is ever made from it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.core.text import decode, describe
from rlbuffers.datasets.columns import Key

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"
SPACES = {"observations": "observation_space", "actions": "action_space"}


@dataclass(frozen=True)
class Leaf:
    """A space with no spaces inside."""

    shape: tuple[int, ...] = ()
    image: bool = False  # so it may be stored as JPEG
    text_bytes: int | None = None


@dataclass
class Metadata:
    leaves: dict[Key, Leaf] = field(default_factory=dict)
    steps: int | None = None
    episodes: int | None = None

    def describes(self, part: str) -> bool:
        return any(key[0] == part for key in self.leaves)


def read_json(path: Path) -> dict[str, Any]:
    text, _ = decode(path.read_bytes())
    try:
        content = json.loads(text, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path.name} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise FormatError(f"{path.name} holds {describe(content)}, but must hold one JSON object.")
    return content


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if conflicts := [key for key, value in pairs if content[key] is not value and content[key] != value]:
        raise ValueError(f"it gives two values for {conflicts[0]!r}")
    return content


def count_in(content: Mapping[str, Any], name: str, file: str = METADATA) -> int | None:
    if (value := content.get(name)) is None:
        return None
    try:
        if float(value) >= 0 and float(value).is_integer() and not isinstance(value, bool):
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise FormatError(f"{name} in {file} is {describe(value)}, but must be a whole number.")


def parse_metadata(content: Mapping[str, Any]) -> Metadata:
    metadata = Metadata({}, count_in(content, "total_steps"), count_in(content, "total_episodes"))
    for part, name in SPACES.items():
        if (space := content.get(name)) is not None:
            try:
                metadata.leaves.update(_leaves(json.loads(space) if isinstance(space, str | bytes) else space, (part,)))
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise FormatError(f"{name} in {METADATA} is not a space as Minari writes them: {cause}.") from None
    return metadata


def _leaves(space: Mapping[str, Any], key: Key) -> Iterator[tuple[Key, Leaf]]:
    match space["type"]:
        case "Dict":
            for name, member in space["subspaces"].items():
                yield from _leaves(member, (*key, name))
        case "Tuple":
            for place, member in enumerate(space["subspaces"]):
                yield from _leaves(member, (*key, place))
        case "Box":
            shape = tuple(map(int, space["shape"]))
            yield key, Leaf(shape, image=space["dtype"] == "uint8" and len(shape) in (2, 3) and math.prod(shape) > 0)
        case "Discrete":
            yield key, Leaf()
        case "MultiDiscrete":
            yield key, Leaf(np.shape(space["nvec"]))
        case "MultiBinary":
            yield key, Leaf(tuple(map(int, np.atleast_1d(space["n"]))))
        case "Text":
            widest = max((len(character.encode()) for character in space.get("charset", "")), default=1)
            yield key, Leaf(text_bytes=int(space["max_length"]) * widest)
        case other:
            raise ValueError(f"the type {other!r} is unknown")
