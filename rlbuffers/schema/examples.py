"""Schemas from example values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, as_numpy, is_named, is_tensor, join, named_as_dict, tree_map
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema.arrays import Array, Ragged
from rlbuffers.schema.binding import binding_of, unpad
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.choices import Maybe
from rlbuffers.schema.encoded import AnyShape, Text
from rlbuffers.schema.field import Schema, Site, overflow_argument
from rlbuffers.schema.graph import Graph
from rlbuffers.schema.graph_parts import PARTS
from rlbuffers.schema.graph_types import edge_type
from rlbuffers.schema.hetero_graph import HeteroGraph, is_hetero_data, stores_of
from rlbuffers.schema.limits import MAX_DEPTH, MAX_RANK, check_nesting
from rlbuffers.schema.record import Record, as_field
from rlbuffers.schema.sequence import Sequence


def schema_from_examples(values: Iterable[Any], *, headroom: float = 1.0, overflow: str = "error") -> Schema:
    """The narrowest schema that holds every one of some example values.

    Arrays of one shape give an `Array`, of one rank a `Ragged`, and otherwise an `AnyShape`. Lists give a
    `Sequence`, strings a `Text`, and what is sometimes None or absent a `Maybe`. Graphs give a `Graph`, or if they have
    types a `HeteroGraph` with every type that some example has.

    Args:
        values: a list of single values, without leading axes.
        headroom: each maximum is the largest size seen times this.
        overflow: for every field that has a maximum: "error", or "crop".

    Examples always give maxima. If only final observations are None, leave those out, since any schema holds them.

    >>> schema_from_examples([{"x": np.zeros((2, 4))}, {"x": np.zeros((5, 4))}])
    {'x': Ragged(max_shape=(5, 4), dtype='float64')}
    """
    one_value = isinstance(values, Mapping | str) or is_named(values) or not np.iterable(values)
    if one_value or not (values := list(values)):
        raise SchemaError("got no list of examples", "Give one or more: schema_from_examples([value]).")
    if not (isinstance(headroom, numbers.Real) and 1 <= float(headroom) < math.inf):
        raise SchemaError(f"got {headroom!r}", "Give a factor of at least 1.", "headroom")
    check_nesting(values, MAX_DEPTH + MAX_RANK, path="an example")  # an array may be written as lists
    schema = _Inference(headroom, overflow_argument(overflow)).schema(values, "")
    as_field(schema)
    return schema


def schema_from_batch(batch: Any, path: str) -> Schema:
    """The schema of one row of a batch, such as a policy returns. A `Padded` gives its width as the maximum, and
    a `Jagged` gives none."""
    check_nesting(batch, MAX_DEPTH + MAX_RANK, path=path)
    if binding := binding_of(batch):
        return binding.field.members if isinstance(binding.field, Record) else binding.field
    if isinstance(batch, Jagged):
        if hasattr(batch.values, "dtype"):
            return Ragged((None, *batch.values.shape[1:]), as_numpy(batch.values[:0]).dtype)
        return Sequence(schema_from_batch(batch.values, path))
    if isinstance(batch, Padded):
        if hasattr(batch.values, "dtype"):
            values = as_numpy(batch.values)
            return Ragged(values.shape[1:], values.dtype, batch.axes)
        items = tree_map(lambda leaf: leaf[0], batch.values)
        return Sequence(schema_from_batch(items, path), batch.widths[0])
    if isinstance(batch, Mapping) or is_named(batch):
        return {key: schema_from_batch(part, join(path, key)) for key, part in named_as_dict(batch).items()}
    if isinstance(batch, tuple):
        return tuple(schema_from_batch(part, join(path, f"item{i}")) for i, part in enumerate(batch))
    if batch is None:
        return None
    if not isinstance(batch, list) and not getattr(batch, "ndim", 0):
        raise SchemaError(f"got {describe(batch)}", "Give one value for each row, along the first axis.", path)
    if not isinstance(batch, list) and not len(batch):  # the entries of a `Jagged` whose rows are all empty
        return Array(batch.shape[1:], as_numpy(batch).dtype)
    return _Inference(1.0, "error").schema(list(batch), path)


class _Inference:
    """`schema` finds the kind of the values, and hands them to the method `of_<kind>`."""

    def __init__(self, headroom: float, overflow: str) -> None:
        self.headroom, self.overflow = headroom, overflow

    def maximum(self, sizes: Iterable[int]) -> int:
        return math.ceil(max(sizes) * self.headroom)

    def schema(self, values: list[Any], path: str) -> Schema:
        values = [unpad(v) if isinstance(v, Padded | Jagged) and not binding_of(v) else v for v in values]
        present = [value for value in values if value is not None]
        if not present:
            return None
        if len(present) < len(values):
            return Maybe(self.schema(present, path))
        kinds = {_kind(value) for value in values}
        if kinds == {"tuple", "list"} or (kinds == {"tuple"} and len(set(map(len, values))) > 1):
            kinds = {"list"}
        if "array" in kinds and kinds <= {"array", "list", "tuple"} and all(map(_is_numbers, values)):
            kinds = {"array"}
        if "hetero_graph" in kinds and all(map(_has_typed_nodes, values)):  # an example may lack links altogether
            kinds = {"hetero_graph"}
        if len(kinds) > 1 or kinds == {"unknown"}:
            found = sorted({type(value).__name__ for value in values})
            raise SchemaError(f"no one field holds values of the types {found}", "Declare it by hand.", path)
        return getattr(self, f"of_{kinds.pop()}")(values, path)

    def of_dict(self, values: list[Any], path: str) -> Schema:
        dicts = [named_as_dict(value) for value in values]
        keys = dict.fromkeys(key for value in dicts for key in value)
        return {key: self.schema([value.get(key) for value in dicts], join(path, key)) for key in keys}

    def of_tuple(self, values: list[Any], path: str) -> Schema:
        members = enumerate(zip(*values, strict=True))
        return tuple(self.schema(list(member), join(path, f"item{i}")) for i, member in members)

    def of_list(self, values: list[Any], path: str) -> Schema:
        item = self.schema([item for value in values for item in value], path)
        if item is None:
            raise SchemaError("every example is an empty list", "Add one that has an item.", path)
        return Sequence(item, self.maximum(map(len, values)), overflow=self.overflow)

    def of_text(self, values: list[str], path: str) -> Schema:
        return Text(self.maximum(len(value.encode(errors="replace")) for value in values), overflow=self.overflow)

    def of_buffer(self, values: list[Any], path: str) -> Schema:
        return schema_from_batch(values[0], path)

    def of_array(self, values: list[Any], path: str) -> Schema:
        arrays = [to_numbers(value, Site(path)) for value in values]
        # An empty list says nothing of dtype or rank.
        informative = [array for array in arrays if array.shape != (0,)] or arrays
        dtype = np.result_type(*{array.dtype for array in [a for a in arrays if a.size] or informative})
        if len({array.ndim for array in informative}) > 1 or (
            len(informative) < len(arrays) and not informative[0].ndim
        ):
            size, rank = self.maximum(array.size for array in arrays), max(array.ndim for array in arrays)
            return AnyShape(max(size, 1), rank, dtype, overflow=self.overflow)
        sizes = list(zip(*(array.shape for array in informative), strict=True))
        axes = [axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1]
        if not axes and len(informative) == len(arrays):
            return Array(arrays[0].shape, dtype)
        axes = axes or [0]
        shape = [self.maximum(seen) if axis in axes else seen[0] for axis, seen in enumerate(sizes)]
        return Ragged(shape, dtype, axes, overflow=self.overflow)

    def of_graph(self, values: list[Any], path: str) -> Schema:
        graphs = [_graph_parts(value, path) for value in values]
        nodes = [row for graph in graphs for row in _unstack(graph.nodes)]
        edges = _entries([graph.edges for graph in graphs])
        if not nodes:
            raise SchemaError("no example has a node", "Add one that has.", path)
        return Graph(
            self.schema(nodes, join(path, "nodes")),
            self.schema(edges, join(path, "edges")),
            max_nodes=self.maximum(len(_unstack(graph.nodes)) for graph in graphs),
            max_edges=self.maximum(len(_unstack(graph.links)) for graph in graphs),
            overflow=self.overflow,
        )

    def of_hetero_graph(self, values: list[Any], path: str) -> Schema:
        graphs = [_typed_parts(value, path) for value in values]
        node_stacks = _stacks_by_type(item for graph in graphs for item in graph.nodes.items())
        edge_stacks, link_stacks = (
            _stacks_by_type(
                (edge_type(key, node_stacks) if isinstance(key, str) else key, stack)
                for graph in graphs
                for key, stack in getattr(graph, part).items()
                if stack is not None
            )
            for part in ("edges", "links")
        )
        nodes = {key: self.schema(_entries(own), join(path, f"nodes.{key}")) for key, own in node_stacks.items()}
        if unseen := [key for key, item in nodes.items() if item is None]:
            raise SchemaError("no example has such a node", "Add one that has.", join(path, f"nodes.{unseen[0]}"))
        edges = {
            key: self.schema(_entries(edge_stacks.get(key, [])), join(path, f"edges.{'__'.join(map(str, key))}"))
            for key in {**link_stacks, **edge_stacks}
        }
        max_nodes = {key: self.maximum(len(_unstack(stack)) for stack in own) for key, own in node_stacks.items()}
        max_edges = {key: self.maximum([0, *map(len, link_stacks.get(key, []))]) for key in edges}
        return HeteroGraph(nodes, edges, max_nodes, max_edges, overflow=self.overflow)


def _kind(value: Any) -> str:
    if binding_of(value):
        return "buffer"
    if _has_typed_nodes(value) and (is_hetero_data(value) or _has_typed_links(value)):
        return "hetero_graph"
    if isinstance(value, Mapping) or is_named(value):
        keys = {"links" if key == "edge_links" else key for key in named_as_dict(value)}
        return "graph" if keys | {"edges"} == set(PARTS) else "dict"
    if hasattr(value, "edge_index") and hasattr(value, "to_dict"):
        return "graph"
    if is_tensor(value) or isinstance(value, int | float | complex | np.number | np.bool_):
        return "array"
    if isinstance(value, np.ndarray):
        return "array" if value.dtype.kind in "biufc" else "unknown"
    kinds = {"text": str, "tuple": tuple, "list": list}
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), "unknown")


def _is_numbers(value: Any) -> bool:
    try:
        to_numbers(value, Site())
    except SchemaError:
        return False
    return True


class _GraphParts(NamedTuple):
    nodes: ArrayTree
    edges: ArrayTree
    links: ArrayTree


def _graph_parts(value: Any, path: str) -> _GraphParts:
    if isinstance(value, Mapping | tuple):
        named = named_as_dict(value)
        return _GraphParts(named["nodes"], named.get("edges"), named.get("links", named.get("edge_links")))
    attributes = {k: v for k, v in value.to_dict().items() if k not in ("edge_index", "num_nodes")}
    edges = {key: v for key, v in attributes.items() if key == "edge_attr" or value.is_edge_attr(key)}
    nodes = {key: v for key, v in attributes.items() if key not in edges}
    if other := [key for key in nodes if not value.is_node_attr(key)]:
        fix = "Store it in a field beside the graph."
        raise SchemaError("belongs to neither the nodes nor the edges", fix, join(path, other[0]))
    links = None if value.edge_index is None else value.edge_index.T
    return _GraphParts(
        nodes["x"] if set(nodes) == {"x"} else nodes,
        _features(edges, "edge_attr"),
        links,
    )


def _has_typed_nodes(value: Any) -> bool:
    parts = named_as_dict(value)
    is_graph = isinstance(parts, Mapping) and parts.keys() <= set(PARTS)
    return is_hetero_data(value) or (is_graph and isinstance(parts.get("nodes"), Mapping))


def _has_typed_links(value: Any) -> bool:
    return isinstance(named_as_dict(value).get("links"), Mapping)


def _typed_parts(value: Any, path: str) -> _GraphParts:
    """A heterogeneous graph's parts, each a dict by type."""
    if not is_hetero_data(value):
        parts: list[Any] = [{} if (part := named_as_dict(value).get(name)) is None else part for name in PARTS]
        if wrong := [name for name, part in zip(PARTS, parts, strict=True) if not isinstance(part, Mapping)]:
            raise SchemaError("has types in some examples or parts only", "Give a dict by type.", join(path, wrong[0]))
        return _GraphParts(*parts)
    shared, nodes, edges = stores_of(value)
    if shared:
        fix = "Store it in a field beside the graph."
        raise SchemaError("belongs to neither the nodes nor the edges", fix, join(path, next(iter(shared))))
    for key, store in nodes.items():
        if (count := store.pop("num_nodes", None)) and not store:  # nodes without features
            store["x"] = np.zeros((count, 0), np.float32)
        if other := [name for name in store if name != "x" and not value[key].is_node_attr(name)]:
            fix = "Store it in a field beside the graph."
            raise SchemaError("does not have a row for each node", fix, join(path, f"nodes.{key}.{other[0]}"))
    links = {key: store.pop("edge_index").T for key, store in edges.items() if "edge_index" in store}
    return _GraphParts(
        {key: _features(store, "x") for key, store in nodes.items()},
        {key: _features(store, "edge_attr") for key, store in edges.items()},
        links,
    )


def _features(attributes: dict[str, Any], default: str) -> Any:
    return attributes.get(default) if set(attributes) <= {default} else attributes


def _stacks_by_type(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    stacks: dict[Any, list[Any]] = {}
    for key, stack in pairs:
        stacks.setdefault(key, []).append(stack)
    return stacks


def _entries(stacks: list[Any]) -> list[Any]:
    """Every node or edge of some stacks. If there is none, empty arrays still show what one is."""
    if rows := [row for stack in stacks for row in _unstack(stack)]:
        return rows
    shaped = [stack for stack in stacks if isinstance(stack, Mapping) or getattr(stack, "ndim", 0) > 1]
    return tree_map(lambda x: np.zeros(x.shape[1:], as_numpy(x).dtype), shaped)


def _unstack(stack: Any) -> list[Any]:
    if isinstance(stack, Mapping):
        return [dict(zip(stack, row, strict=False)) for row in zip(*map(_unstack, stack.values()), strict=False)]
    if isinstance(stack, tuple) and stack and not isinstance(stack[0], str):
        return list(zip(*map(_unstack, stack), strict=False))
    return [] if stack is None else list(stack)
