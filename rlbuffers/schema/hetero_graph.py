"""`HeteroGraph`: a graph whose nodes and edges have types."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.core.arraytuple import NamedArrayTuple, namedarraytuple
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import join, named_as_dict
from rlbuffers.schema import graph_parts
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.binding import bind, plain
from rlbuffers.schema.field import Field, Schema, Site, maximum_argument, overflow_argument
from rlbuffers.schema.graph_parts import LIMITS, PARTS, EdgeSites
from rlbuffers.schema.graph_types import EdgeType, by_type, edge_type, is_name, spellings_of, type_name
from rlbuffers.schema.record import Nothing, extent_of
from rlbuffers.schema.sequence import Sequence, row_by_row

_DECLARE_EDGES = "Declare them in the HeteroGraph's edges, in place of None."


class HeteroGraph(Field):
    """A graph with typed nodes and edges, given as a PyG `HeteroData` or a dict of `nodes`, `edges` and `links`.

    Each of those three is a dict by type, and a type that is absent is empty. Links are [E, 2]: a source and a target,
    each counted from 0 within its own type. A buffer has `nodes["job"]`, `edges["job__on__machine"]` and int32
    `links["job__on__machine"]`, each a `Jagged`, or a `Padded` if it has a maximum.

    Args:
        nodes: the schema of one node's features, by type. A type's name has no `__` or dot.
        edges: the schema of one edge's features, or None, by `(source, relation, target)`. Wherever an edge type is
            named, `"source__relation__target"` does too.
        max_nodes, max_edges: the most of each type: one number for all, or a dict by type. None is no maximum, and so
            is a type that the dict lacks.
        overflow: what happens to a larger graph: "error", or "crop", which drops a type's last nodes, the edges that
            touch them, and then a type's last edges.

    A type that the schema lacks is refused. Nodes that have only `num_nodes` are `rb.Array((0,))`, and an attribute of
    the whole graph goes in a field beside it. A batch may be a list of graphs or a PyG `Batch`. `unpad` gives edge
    types as tuples.

    >>> import rlbuffers as rb
    >>> on = ("job", "on", "machine")
    >>> shop = rb.HeteroGraph({"job": rb.Array((2,)), "machine": rb.Array(())}, {on: None})
    >>> graph = {"nodes": {"job": np.ones((3, 2)), "machine": [0.5]}, "links": {on: [[0, 0], [2, 0]]}}
    >>> graphs = rb.collate(shop, [graph, {"nodes": {"machine": [0.1, 0.2]}}])
    >>> graphs.nodes["job"].length.tolist(), graphs.links["job__on__machine"].values.tolist()
    ([3, 0], [[0, 0], [2, 0]])
    """

    def __init__(
        self,
        nodes: Mapping[str, Schema],
        edges: Mapping[Any, Schema] | None = None,
        max_nodes: int | Mapping[str, int | None] | None = None,
        max_edges: int | Mapping[Any, int | None] | None = None,
        *,
        overflow: str = "error",
    ) -> None:
        self.nodes = _nodes_argument(nodes)
        self.edges = _edges_argument({} if edges is None else edges, self.nodes)
        self.max_nodes = _maxima_argument("max_nodes", max_nodes, self.nodes)
        self.max_edges = _maxima_argument("max_edges", max_edges, self.edges)
        self.overflow = overflow_argument(overflow)
        self.node_lists = {key: _list_of(item, "nodes", key, self.max_nodes) for key, item in self.nodes.items()}
        self.edge_lists = {
            key: None if item is None else _list_of(item, "edges", key, self.max_edges)
            for key, item in self.edges.items()
        }
        self.link_lists = {key: graph_parts.link_list(_maximum_of(key, self.max_edges)) for key in self.edges}
        for items in filter(None, (*self.node_lists.values(), *self.edge_lists.values(), *self.link_lists.values())):
            self._extent = self._extent.with_part(extent_of(items.field))

    def config(self) -> dict[str, Any]:
        """The constructor's arguments, with each edge type as one string, which JSON and TOML can use as a key."""
        return {
            name: {type_name(key): part for key, part in value.items()} if isinstance(value, dict) else value
            for name, value in super().config().items()
        }

    def _parts(self, site: Site) -> list[_Part]:
        """The nodes, the edges and the links."""
        lists: tuple[Mapping[Any, Sequence | None], ...] = self.node_lists, self.edge_lists, self.link_lists
        return [_Part(own, site.child(name, limit)) for own, name, limit in zip(lists, PARTS, LIMITS, strict=True)]

    def layout(self, site: Site) -> NamedArrayTuple:
        return bind(namedarraytuple("HeteroGraph", PARTS)(*(part.layout() for part in self._parts(site))), self, site)

    def read(self, node: NamedArrayTuple) -> dict[str, Any]:
        return {name: part.read(child) for name, part, child in zip(PARTS, self._parts(Site()), node, strict=True)}

    def writer(self, node: NamedArrayTuple, site: Site) -> native.Writer:
        parts = self._parts(site)
        split = partial(self._split, parts, site=site)
        children = [part.writer(child) for part, child in zip(parts, node, strict=True)]
        write = native.record_writer(PARTS, (*children, *self._checkers(node, site, False)), split, set(), False)
        if self.overflow == "crop":
            return lambda row, value: write(row, self._crop(parts, split(value), site))
        return write

    def _checkers(self, node: NamedArrayTuple, site: Site, batched: bool) -> list[native.Writer]:
        counts = {key: nodes.length for key, nodes in zip(self.nodes, node.nodes, strict=True)}
        return [
            graph_parts.link_checker(links, edges, counts[key[0]], counts[key[2]], _edge_sites(key, site), batched)
            for key, edges, links in zip(self.edges, node.edges, node.links, strict=True)
        ]

    def _split(self, parts: list[_Part], value: Any, site: Site) -> tuple[Any, ...]:
        """The nodes, edges and links of one graph in any accepted form."""
        value = self._from_pyg(parts, value, site) if is_hetero_data(value) else plain(value, site)
        return _three_parts(value, site, "Give a PyG HeteroData, or a dict of nodes, edges and links, each by type.")

    def _from_pyg(self, parts: list[_Part], data: Any, site: Site) -> dict[str, Any]:
        shared, node_stores, edge_stores = stores_of(data)
        if shared:
            fix = "Store it in a field beside the graph, and delete the attribute."
            raise site.child(next(iter(shared))).error("is an attribute of the HeteroData, but of no type", fix)
        graph: dict[str, Any] = {name: {} for name in PARTS}
        nodes, edges, _ = parts
        for key, attributes in nodes.by_type(node_stores).items():
            graph["nodes"][key] = _nodes_from_pyg(self.node_lists[key], attributes, nodes.site.child(key))
        for key, attributes in edges.by_type(edge_stores).items():
            sites = _edge_sites(key, site)
            links = graph["links"][key] = graph_parts.pop_links(attributes, sites.links)
            graph["edges"][key] = graph_parts.pop_features(
                attributes, self.edge_lists[key], "edge_attr", bool(len(links)), sites.edges
            )
            graph_parts.refuse_other_attributes(attributes, sites.edges)
        return graph

    def _crop(self, parts: list[_Part], values: tuple[Any, ...], site: Site) -> dict[str, Any]:
        nodes, edges, links = (
            dict(zip(part.lists, part.split(value), strict=True)) for part, value in zip(parts, values, strict=True)
        )
        counts = {}
        for name, items in self.node_lists.items():
            nodes[name], counts[name] = graph_parts.crop_nodes(items, nodes[name], parts[0].site.child(name))
        cropped = any(count.kept < count.given for count in counts.values())
        for key, link_list in self.link_lists.items():
            ends, sites = (counts[key[0]], counts[key[2]]), _edge_sites(key, site)
            edges[key], links[key], dropped = graph_parts.crop_edges(
                self.edge_lists[key], link_list.max_length, edges[key], links[key], ends, sites
            )
            cropped |= dropped
        if cropped:
            site.crops[site.path] += 1
        return {"nodes": nodes, "edges": edges, "links": links}

    def assign_columns(self, node: NamedArrayTuple, count: int, batch: Any, site: Site) -> None:
        if callable(getattr(batch, "to_data_list", None)):
            self.assign(node, count, batch.to_data_list(), site)
            return
        parts = self._parts(site)
        columns = _three_parts(batch, site, "Give a list of graphs, a PyG Batch, or a buffer's nodes, edges and links.")
        if self.overflow == "crop":  # the parts are cropped together, so graph by graph
            rows = [part.row_by_row(column, count) for part, column in zip(parts, columns, strict=True)]
            self.assign(node, count, [dict(zip(PARTS, row, strict=True)) for row in zip(*rows, strict=True)], site)
            return
        for part, child, column in zip(parts, node, columns, strict=True):
            part.assign(child, count, column)
        for row, check in itertools.product(range(count), self._checkers(node, site, True)):
            check(row, None)


class _Part:
    """A graph's nodes, edges or links: a list for each type, or None for an edge type without features."""

    def __init__(self, lists: Mapping[Any, Sequence | None], site: Site) -> None:
        self.lists, self.site = lists, site
        self._spellings = spellings_of(lists)
        self._fields: list[tuple[Field, Site]] = [
            (items or Nothing(), site.child(type_name(key))) for key, items in lists.items()
        ]

    def layout(self) -> NamedArrayTuple:
        return namedarraytuple("Types", map(type_name, self.lists))(*(f.layout(site) for f, site in self._fields))

    def read(self, node: NamedArrayTuple) -> dict[Any, Any]:
        return {key: field.read(child) for key, (field, _), child in zip(self.lists, self._fields, node, strict=True)}

    def writer(self, node: NamedArrayTuple) -> native.Writer:
        sited = zip(self._fields, node, strict=True)
        children = tuple(None if child is None else field.writer(child, site) for (field, site), child in sited)
        return native.record_writer(tuple(self.lists), children, self.split, set(), False)

    def by_type(self, value: Any) -> dict[Any, Any]:
        """A value's or a batch's members under the schema's keys. A type that is absent stays absent."""
        return by_type(value, self._spellings, self.site.error)

    def split(self, value: Any) -> tuple[Any, ...]:
        """One graph's member for each type, in order, with an empty list for a type that is absent."""
        given, members = self.by_type(value), []
        for (key, items), (_, site) in zip(self.lists.items(), self._fields, strict=True):
            members.append(graph_parts.member(items, given.get(key), site, _DECLARE_EDGES))
        return tuple(members)

    def assign(self, node: NamedArrayTuple, count: int, batch: Any) -> None:
        given = self.by_type(batch)
        for key, (field, site), child in zip(self.lists, self._fields, node, strict=True):
            absent = given.get(key) is None and child is not None
            field.assign(child, count, [[]] * count if absent else given.get(key), site)

    def row_by_row(self, batch: Any, count: int) -> list[dict[Any, Any]]:
        given = self.by_type(batch)
        columns = {key: row_by_row(column, count, self.site.child(type_name(key))) for key, column in given.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(count)]


def _three_parts(value: Any, site: Site, fix: str) -> tuple[Any, ...]:
    parts = named_as_dict(value)
    if not isinstance(parts, Mapping) or parts.get("nodes") is None:
        raise site.error(f"got {describe(value)}, which has no nodes by type", fix)
    graph_parts.refuse_other_parts(parts, site)
    return tuple(map(parts.get, PARTS))


def _edge_sites(key: EdgeType, site: Site) -> EdgeSites:
    edges, links = (site.child(part, "max_edges").child(type_name(key)) for part in ("edges", "links"))
    return EdgeSites(edges, links, (key[0], key[2]))


# PyG's form.


def is_hetero_data(value: Any) -> bool:
    """Whether `value` is a PyG `HeteroData`, found without importing PyG."""
    return hasattr(type(value), "node_items") and hasattr(type(value), "to_dict")


def stores_of(data: Any) -> tuple[dict[str, Any], dict[str, Any], dict[EdgeType, Any]]:
    """A `HeteroData`'s own attributes, then those of each node type and each edge type, all in new dicts.

    A type with no attributes is left out, since PyG makes one whenever it is looked up.
    """
    stores = {key: {k: v for k, v in store.items() if v is not None} for key, store in data.to_dict().items()}
    shared = stores.pop("_global_store", {})
    nodes = {key: store for key, store in stores.items() if store and isinstance(key, str)}
    return shared, nodes, {key: store for key, store in stores.items() if store and key not in nodes}


def _nodes_from_pyg(items: Sequence, attributes: dict[str, Any], site: Site) -> Any:
    declared = attributes.pop("num_nodes", None)
    if not attributes and not declared:
        return []
    if not attributes and type(items.field) is Array and 0 in items.field.shape:  # nodes without features
        return np.zeros((declared, *items.field.shape), items.field.dtype)
    nodes = graph_parts.pop_features(attributes, items, "x", True, site)
    graph_parts.refuse_other_attributes(attributes, site)
    graph_parts.check_num_nodes(items, nodes, declared, site)
    return nodes


# The constructor's arguments.


def _nodes_argument(nodes: Any) -> dict[str, Schema]:
    if not isinstance(nodes, Mapping) or not nodes:
        raise SchemaError(f"got {describe(nodes)}", "Give a dict with a schema for each node type.", "nodes")
    if wrong := [key for key in nodes if not is_name(key)]:
        raise SchemaError(f"got the type {wrong[0]!r}", "Name a type by a string with no `__` or dot.", "nodes")
    return dict(nodes)


def _edges_argument(edges: Any, nodes: Mapping[str, Schema]) -> dict[EdgeType, Schema]:
    if not isinstance(edges, Mapping):
        fix = "Give a dict with a schema, or None, for each (source, relation, target)."
        raise SchemaError(f"got {describe(edges)}", fix, "edges")
    for key in edges:
        if not (isinstance(key, str) or (isinstance(key, tuple) and len(key) == 3 and all(map(is_name, key)))):
            fix = "Give (source, relation, target): three strings with no `__` or dot."
            raise SchemaError(f"got the type {key!r}", fix, "edges")
        if isinstance(key, tuple) and (unknown := [end for end in key[::2] if end not in nodes]):
            problem = f"the edge type {key!r} joins {unknown[0]!r}, but the node types are {list(nodes)}"
            raise SchemaError(problem, "Declare it in nodes.", "edges")
    types = [edge_type(type_name(key), nodes) for key in edges]
    items = by_type(edges, spellings_of(types), partial(SchemaError, path="edges"))
    return {key: None if isinstance(item, dict) and not item else item for key, item in items.items()}  # TOML's None


def _maxima_argument(name: str, maxima: Any, types: Iterable[Any]) -> int | dict[Any, int | None] | None:
    if not isinstance(maxima, Mapping):
        return maximum_argument(name, maxima)
    given = by_type(maxima, spellings_of(types), partial(SchemaError, path=name))
    return {key: maximum_argument(join(name, type_name(key)), maximum) for key, maximum in given.items()}


def _maximum_of(key: Any, maxima: int | dict[Any, int | None] | None) -> int | None:
    return maxima.get(key) if isinstance(maxima, dict) else maxima


def _list_of(item: Schema, part: str, key: Any, maxima: int | dict[Any, int | None] | None) -> Sequence:
    try:
        return Sequence(item, _maximum_of(key, maxima), stack=True)
    except SchemaError as error:
        raise SchemaError(
            error.problem, error.fix, join(part, type_name(key)) + error.path.removeprefix("item")
        ) from None
