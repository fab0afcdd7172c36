"""The schema that holds the rows of several schemas, for a `Mixture`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlbuffers import schema as fields
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.tree import join, leaves
from rlbuffers.schema.field import Field, Schema, Site
from rlbuffers.schema.record import Nothing, Record, as_field
from rlbuffers.schema.slots import Layout


def _array_paths(node: Layout, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The names that lead to each array of a layout. They are not joined, since a name may have a dot."""
    if isinstance(node, NamedArrayTuple):
        for name, child in node._items():
            yield from _array_paths(child, (*path, name))
    elif node is not None:
        yield path


def _names(schema: Schema, path: str = "") -> Iterator[str]:
    """The dotted path of each member, as errors give them."""
    node = as_field(schema)
    if isinstance(node, fields.Maybe | fields.Sequence | fields.OneOf):
        yield from _names(node.items if isinstance(node, fields.OneOf) else node.item, path)
    elif isinstance(node, Record | fields.Graph):
        record = node if isinstance(node, Record) else Record({"nodes": node.nodes, "edges": node.edges})
        for name, member in zip(record.names, record.fields, strict=True):
            yield join(path, name)
            yield from _names(member, join(path, name))


def common_schema(drawn: list[Field], ignore: set[str]) -> Schema:
    known = {path for field in drawn for path in _names(field)}
    if unknown := [path for path in ignore if path not in known]:
        raise ConfigError(f"ignore has {unknown[0]!r}, but the buffers' fields are {sorted(known)}.")
    schema = _common(drawn, "", ignore)
    kept = {path[:1] for path in _array_paths(as_field(schema).layout(Site()))}
    if not kept:
        raise SchemaError("The buffers have no field in common", "Give the fields that you need the same names.")
    for name in {"observation", "action"} - ignore:
        if (name,) not in kept and all(name in getattr(field, "names", ()) for field in drawn):
            raise SchemaError("has no member that every buffer has", "Give its members the same names.", name)
    return schema


def _common(given: Sequence[Schema], path: str, ignore: set[str]) -> Schema:
    """The narrowest schema that holds, unchanged, the members that all the given schemas have."""
    nodes: list[Any] = [as_field(schema) for schema in given]
    first = nodes[0]
    if path in ignore or any(isinstance(node, Nothing) for node in nodes):
        return None
    for source, node in enumerate(nodes):
        if _fixed_properties(node) != _fixed_properties(first):
            problem = f"is {_describe_field(first)} in buffer 0, but {_describe_field(node)} in buffer {source}"
            raise SchemaError(problem, _fix(path), path)

    def each(name: str) -> list[Any]:
        return [getattr(node, name) for node in nodes]

    def inner(parts: Sequence[Schema], name: str | None = None) -> Schema:
        return _common(parts, path if name is None else join(path, name), ignore)

    kind = type(first)
    if kind is Record:
        members = [dict(zip(node.keys, node.fields, strict=True)) for node in nodes]
        common = {key: inner([own.get(key) for own in members], str(key)) for key in first.keys}
        return tuple(common.values()) if first.positional else {k: v for k, v in common.items() if v is not None}
    if kind is fields.Array:
        return fields.Array(first.shape, _common_dtype(each("dtype"), path))
    if kind is fields.Ragged:
        widest = [_widest(sizes) for sizes in zip(*each("max_shape"), strict=True)]
        return fields.Ragged(widest, _common_dtype(each("dtype"), path), first.axes, first.pad)
    if kind is fields.Text:
        return fields.Text(_widest(each("max_bytes")))
    if kind is fields.AnyShape:
        return fields.AnyShape(_widest(each("max_size")), max(each("max_rank")), _common_dtype(each("dtype"), path))
    if kind is fields.Maybe:
        return fields.Maybe(inner(each("item")))
    if kind is fields.PerAgent:
        return fields.PerAgent(inner(each("item")), first.count)
    if kind is fields.OneOf:
        return fields.OneOf(*inner(each("items")))
    if kind is fields.Sequence:
        item = _require_arrays(inner(each("item")), path)
        return fields.Sequence(item, _widest(each("max_length")), stack=first.stack)
    if kind is fields.Graph:
        node, edge = _require_arrays(inner(each("nodes"), "nodes"), join(path, "nodes")), inner(each("edges"), "edges")
        edge = edge if leaves(edge) else None
        return fields.Graph(node, edge, max_nodes=_widest(each("max_nodes")), max_edges=_widest(each("max_edges")))
    if kind is fields.HeteroGraph:
        max_nodes = {key: _widest([own[key].max_length for own in each("node_lists")]) for key in first.nodes}
        max_edges = {key: _widest([own[key].max_length for own in each("link_lists")]) for key in first.edges}
        return fields.HeteroGraph(first.nodes, first.edges, max_nodes, max_edges)
    return first


def _widest(maxima: Sequence[Any]) -> Any:
    """None stands for no maximum."""
    return None if None in maxima else max(maxima)


def _fixed_properties(node: Any) -> tuple[Any, ...]:
    """What must be equal in every buffer, since no widening can reconcile it."""
    kind = type(node)
    if kind is Record:
        return kind, len(node.keys) if node.positional else None
    if kind is fields.Array:
        return kind, node.shape
    if kind is fields.Ragged:
        fixed = [None if axis in node.axes else size for axis, size in enumerate(node.max_shape)]
        return kind, fixed, node.pad if node.pad == node.pad else "nan"
    if kind is fields.OneOf:
        return kind, len(node.items)
    if kind is fields.PerAgent:
        return kind, node.count
    if kind is fields.HeteroGraph:
        return kind, node.nodes, node.edges
    widens = kind in (fields.Text, fields.AnyShape, fields.Maybe, fields.Sequence, fields.Graph)
    return kind, None if widens else node


def _common_dtype(dtypes: list[np.dtype], path: str) -> np.dtype:
    common = np.result_type(*dtypes)
    if common.kind in "fc" and any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes):
        problem = f"has the dtypes {', '.join(map(str, dtypes))}, and no one dtype holds all their values"
        raise SchemaError(problem, _fix(path), path)
    return common


def _require_arrays(item: Schema, path: str) -> Schema:
    if not leaves(item):
        raise SchemaError("has no member that every buffer has", _fix(path), path)
    return item


def _describe_field(node: Field) -> str:
    return repr(node.members if isinstance(node, Record) else node)


def _fix(path: str) -> str:
    return "Declare it alike in each" + (f", or leave it out with ignore=[{path!r}]." if path else ".")
