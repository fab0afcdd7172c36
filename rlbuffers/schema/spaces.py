"""Schemas from Gymnasium spaces, and values in the form that a space expects."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import join
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.choices import OneOf
from rlbuffers.schema.encoded import Text
from rlbuffers.schema.field import Schema
from rlbuffers.schema.graph import Graph
from rlbuffers.schema.limits import MAX_DEPTH, MAX_FIELDS, check_nesting
from rlbuffers.schema.sequence import Sequence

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
    path: str = "",
) -> Schema:
    """The schema of a Gymnasium space.

    `Sequence` needs `max_length`, and `Graph` needs `max_nodes` and `max_edges`; a custom space of strings
    needs `max_bytes`. Each is one number, or a dict by path, such as `{"map.roads": 40}`. `fields` gives the
    schema at some paths outright. All paths start with `path`.
    """
    from gymnasium import spaces

    maxima = {
        "max_length": max_length,
        "max_nodes": max_nodes,
        "max_edges": max_edges,
        "max_bytes": max_bytes,
    }
    unused = set(fields or ())

    def given(name: str, path: str) -> int | None:
        value = maxima[name]
        return value.get(path) if isinstance(value, Mapping) else value

    def needed(name: str, space: Any, path: str) -> int:
        value = given(name, path)
        if value is None:
            raise SchemaError(
                f"a {type(space).__name__} space declares no maximum size, so it needs {name}",
                f"Give it to schema_from_space({name}=...) or to a sampler as maxima={{'{name}': ...}}.",
                path,
            )
        return value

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
            length, item = needed("max_length", space, path), convert(space.feature_space, join(path, "item"))
            return Sequence(item, length, stack=space.stack, overflow=overflow)
        if isinstance(space, spaces.Graph):
            return Graph(
                convert(space.node_space, join(path, "nodes")),
                None if space.edge_space is None else convert(space.edge_space, join(path, "edges")),
                max_nodes=needed("max_nodes", space, path),
                max_edges=needed("max_edges", space, path),
                overflow=overflow,
            )
        if isinstance(space, spaces.Text):
            widest = max((len(character.encode()) for character in space.character_set), default=1)
            return Text(given("max_bytes", path) or space.max_length * widest, overflow=overflow)
        if isinstance(space, spaces.Space) and space.dtype is not None:
            if space.dtype.kind == "U":
                return Text(needed("max_bytes", space, path), overflow=overflow)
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


def space_form(space: Any, clip: bool = False) -> Callable[[Any], Any]:
    """Compile a function from an unpadded value to the form of `space`'s own samples.

    With `clip`, every `Box` part is held to its bounds. What the space does not describe passes unchanged.
    """
    if not hasattr(space, "np_random"):
        return _unchanged
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        named = {key: space_form(part, clip) for key, part in space.spaces.items()}
        return _for(dict, lambda value: {key: named.get(key, _unchanged)(v) for key, v in value.items()})
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        forms = [space_form(part, clip) for part in space.spaces]
        if isinstance(space, spaces.OneOf):
            return _for(tuple, lambda value: (np.int64(value[0]), forms[value[0]](value[1])))
        return _for(tuple, lambda value: tuple(form(v) for form, v in zip(forms, value, strict=True)))
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return _stack_form(space.feature_space, clip)
        item = space_form(space.feature_space, clip)
        return _for(list | np.ndarray, lambda value: tuple(map(item, value)))
    if isinstance(space, spaces.Graph):
        nodes, edges = _stack_form(space.node_space, clip), _stack_form(space.edge_space, clip)

        def graph(value: dict[str, Any]) -> Any:
            if not len(value["links"]):
                return spaces.GraphInstance(nodes(value["nodes"]), None, None)
            return spaces.GraphInstance(nodes(value["nodes"]), edges(value["edges"]), value["links"])

        return _for(dict, graph)
    return array_form(space, clip)


def array_form(space: Any, clip: bool) -> Callable[[Any], Any]:
    """`space_form` for a space of numbers. It takes a stack of values too."""
    dtype = getattr(space, "dtype", None)
    if dtype is None or dtype.kind not in "biuf":
        return _unchanged
    bounded = clip and hasattr(space, "low")

    def form(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return value
        if bounded:
            # A ragged value in a Box of its largest shape meets the bounds of the places that it fills.
            filled = tuple(map(slice, value.shape[value.ndim - space.low.ndim :]))
            value = np.clip(value, space.low[filled], space.high[filled])
        if value.dtype == dtype:
            return value
        converted = value.astype(dtype)
        return converted if dtype.kind == "f" or np.array_equal(converted, value) else value

    if hasattr(space, "low") and space.shape == ():
        return lambda value: np.asarray(form(value))
    return form


def _stack_form(item: Any, clip: bool) -> Callable[[Any], Any]:
    """`space_form` for values of `item` that Gymnasium stacks: dicts and tuples of arrays, else a tuple."""
    from gymnasium import spaces
    from gymnasium.vector.utils import concatenate, create_empty_array

    one = space_form(item, clip)
    parts: Any = getattr(item, "spaces", ())
    if isinstance(item, spaces.Dict):
        parts = {key: _stack_form(part, clip) for key, part in parts.items()}
    elif isinstance(item, spaces.Tuple):
        parts = [_stack_form(part, clip) for part in parts]

    def form(value: Any) -> Any:
        if isinstance(value, list):
            empty: Any = create_empty_array(item, len(value))
            return concatenate(item, [one(v) for v in value], empty) if value else empty
        if isinstance(item, spaces.Dict):
            return {key: parts.get(key, _unchanged)(v) for key, v in value.items()}
        if isinstance(item, spaces.Tuple):
            return tuple(part(v) for part, v in zip(parts, value, strict=True))
        return one(value)

    return _unchanged if item is None else form


def _for(kind: Any, form: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`form` for values of `kind`; a schema that departs from the space gives others."""
    return lambda value: form(value) if isinstance(value, kind) else value


def _unchanged(value: Any) -> Any:
    return value
