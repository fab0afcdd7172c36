"""Schemas from Gymnasium spaces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import join
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.choices import OneOf
from rlbuffers.schema.encoded import Text
from rlbuffers.schema.field import Schema, overflow_argument
from rlbuffers.schema.graph import Graph
from rlbuffers.schema.limits import MAX_DEPTH, MAX_FIELDS, check_nesting
from rlbuffers.schema.sequence import Sequence

MAXIMA = ("max_length", "max_nodes", "max_edges", "max_bytes")

Maximum = int | Mapping[str, int] | None


def schema_from_space(
    space: Any,
    *,
    max_length: Maximum = None,
    max_nodes: Maximum = None,
    max_edges: Maximum = None,
    max_bytes: Maximum = None,
    fields: Mapping[str, Schema] | None = None,
    overflow: str = "error",
) -> Schema:
    """The schema of a Gymnasium space.

    Each maximum is one number, or a dict by path, such as `{"map.roads": 40}`. A path that the space lacks is refused.

    Args:
        space: any nest of Gymnasium's spaces.
        max_length: for a `Sequence` space. By default it has no maximum, and the same holds for the next two.
        max_nodes, max_edges: for a `Graph` space.
        max_bytes: for a custom space of strings. A `Text` space has its own.
        fields: schemas to use at some paths, in place of the converted ones.
        overflow: for every field that has a maximum: "error", or "crop".

    A path joins names with dots: a `Dict`'s keys, `item0` and so on for a `Tuple` or a `OneOf`, `item` for the inside
    of a `Sequence`, and `nodes` or `edges` for that of a `Graph`. A plain number is allowed where no space needs it. A
    custom space of anything but strings needs a schema in `fields`.

    >>> from gymnasium import spaces
    >>> schema_from_space(spaces.Dict({"goals": spaces.Sequence(spaces.Discrete(9))}), max_length=4)
    {'goals': Sequence(item=Array(dtype='int64'), max_length=4)}
    """
    maxima = {"max_length": max_length, "max_nodes": max_nodes, "max_edges": max_edges, "max_bytes": max_bytes}
    check_paths(maxima, lambda _: [space], roots=[""])
    return convert_space(space, "", {**maxima, "overflow": overflow}, fields)


def check_paths(
    maxima: Mapping[str, Any],
    spaces_at: Callable[[str], Iterable[Any]],
    roots: Iterable[str] = ("observation", "action"),
) -> None:
    """Refuse a maximum for a path at which no space takes it. One `maxima` serves the spaces at all the `roots`."""
    by_path = {name: maxima[name] for name in MAXIMA if isinstance(maxima.get(name), Mapping)}
    if not by_path:  # `spaces_at` may have to reset an environment
        return
    places: list[tuple[str, str]] = []
    for root in roots:
        for space in spaces_at(root):
            check_nesting(space, MAX_DEPTH, MAX_FIELDS, root)
            places += _places(space, root)
    for name, sizes in by_path.items():
        known = list(dict.fromkeys(path for taken, path in places if taken == name))
        if unknown := [path for path in sizes if path not in known]:
            takers = f"only the spaces at {known} take it" if known else "no space takes it"
            raise SchemaError(f"got the path {unknown[0]!r}, but {takers}", "Correct the path, or leave it out.", name)


def _places(space: Any, path: str) -> Iterator[tuple[str, str]]:
    """The name of each maximum that a part of `space` takes, with that part's path."""
    from gymnasium import spaces

    parts: Mapping[str, Any] = {}
    if isinstance(space, spaces.Dict):
        parts = space.spaces
    elif isinstance(space, spaces.Tuple | spaces.OneOf):
        parts = {f"item{i}": part for i, part in enumerate(space.spaces)}
    elif isinstance(space, spaces.Sequence):
        yield "max_length", path
        parts = {"item": space.feature_space}
    elif isinstance(space, spaces.Graph):
        yield from (("max_nodes", path), ("max_edges", path))
        parts = {"nodes": space.node_space, "edges": space.edge_space}
    elif isinstance(space, spaces.Space) and space.dtype is not None and space.dtype.kind == "U":
        yield "max_bytes", path
    for name, part in parts.items():
        yield from _places(part, join(path, name))


def convert_space(
    space: Any, path: str, maxima: Mapping[str, Any], fields: Mapping[str, Schema] | None = None
) -> Schema:
    """`schema_from_space` for the space at `path`. `maxima` has its `overflow` too, and may name other spaces."""
    from gymnasium import spaces

    unused, overflow = set(fields or ()), overflow_argument(maxima.get("overflow", "error"))

    def given(name: str, path: str) -> int | None:
        value = maxima.get(name)
        return value.get(path) if isinstance(value, Mapping) else value

    def members(parts: Any, path: str) -> tuple[Schema, ...]:
        return tuple(convert(part, join(path, f"item{i}")) for i, part in enumerate(parts))

    def convert(space: Any, path: str) -> Schema:
        if fields and path in fields:
            unused.discard(path)
            return fields[path]
        if isinstance(space, spaces.Dict):
            return {key: convert(part, join(path, key)) for key, part in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return members(space.spaces, path)
        if isinstance(space, spaces.OneOf):
            return OneOf(*members(space.spaces, path))
        if isinstance(space, spaces.Sequence):
            length, item = given("max_length", path), convert(space.feature_space, join(path, "item"))
            return Sequence(item, length, stack=space.stack, overflow=overflow)
        if isinstance(space, spaces.Graph):
            return Graph(
                convert(space.node_space, join(path, "nodes")),
                None if space.edge_space is None else convert(space.edge_space, join(path, "edges")),
                max_nodes=given("max_nodes", path),
                max_edges=given("max_edges", path),
                overflow=overflow,
            )
        if isinstance(space, spaces.Text):
            widest = max((len(character.encode()) for character in space.character_set), default=1)
            return Text(given("max_bytes", path) or space.max_length * widest, overflow=overflow)
        if isinstance(space, spaces.Space) and space.dtype is not None:
            if space.dtype.kind == "U":
                return Text(given("max_bytes", path), overflow=overflow)
            if space.shape is not None and space.dtype.kind in "biufc":
                return Array(space.shape, space.dtype)
        raise SchemaError(
            f"no field is known for {describe(space)}", f"Give its schema: fields={{{path!r}: ...}}.", path
        )

    check_nesting(space, MAX_DEPTH, MAX_FIELDS, path)
    schema = convert(space, path)
    if unused:
        raise SchemaError(f"the space has no part at {sorted(unused)}", "Correct the path.", "fields")
    return schema
