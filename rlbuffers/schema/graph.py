"""`Graph`: nodes, edges and the links that say which nodes each edge joins."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.core.arraytuple import NamedArrayTuple, namedarraytuple
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import named_as_dict
from rlbuffers.core.varying import Padded
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.binding import bind, plain
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Field, Schema, Site, columns_of, limit_of, maximum_argument, overflow_argument
from rlbuffers.schema.heap import Spans
from rlbuffers.schema.record import Nothing, Record, extent_of
from rlbuffers.schema.sequence import Sequence, batch_size, has_length, row_by_row, take_rows

PARTS = ("nodes", "edges", "links")
_LIMITS = ("max_nodes", "max_edges", "max_edges")
_GYMNASIUM = ("nodes", "edges", "edge_links")


class Graph(Field):
    """A graph, given as a Gymnasium `GraphInstance`, a PyG `Data`, or a dict of `nodes`, `edges` and `links` [E, 2].

    A buffer has a `Padded` for each part: `nodes` [..., max_nodes, ...], `edges` [..., max_edges, ...], and int32
    `links` [..., max_edges, 2].

    Args:
        nodes: the schema of one node's features.
        edges: the schema of one edge's features, or None if edges have none.
        max_nodes, max_edges: the largest graph. With None there is no maximum, and those parts are each a `Jagged`.
        overflow: what happens to a larger graph: "error", or "crop", which drops the last nodes, the edges that touch
            them, and then the last edges.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate(rb.Graph(rb.Array((2,)), max_nodes=4, max_edges=6), 1)
    >>> buffer[0] = {"nodes": np.ones((3, 2)), "links": [[0, 1], [1, 2]]}
    >>> buffer.nodes.values.shape, buffer.nodes.length.tolist(), buffer.links.length.tolist()
    ((1, 4, 2), [3], [2])
    """

    def __init__(
        self,
        nodes: Schema,
        edges: Schema = None,
        *,
        max_nodes: int | None = None,
        max_edges: int | None = None,
        overflow: str = "error",
    ) -> None:
        self.nodes, self.edges = nodes, edges
        self.max_nodes = maximum_argument("max_nodes", max_nodes)
        self.max_edges = maximum_argument("max_edges", max_edges)
        self.overflow = overflow_argument(overflow)
        self.node_list = Sequence(nodes, self.max_nodes, stack=True)
        self.edge_list = None if edges is None else Sequence(edges, self.max_edges, stack=True)
        self._parts = (
            self.node_list,
            self.edge_list or Nothing(),
            Sequence(Array((2,), "int32"), self.max_edges, stack=True),
        )
        for part in (self.node_list, self.edge_list):
            if part is not None:
                self._extent = self._extent.with_part(extent_of(part.field))

    def _parts_with_sites(self, site: Site) -> list[tuple[Field, Site]]:
        parts = zip(self._parts, PARTS, _LIMITS, strict=True)
        return [(part, site.child(name, limit)) for part, name, limit in parts]

    def layout(self, site: Site) -> NamedArrayTuple:
        return bind(
            namedarraytuple("Graph", PARTS)(*(f.layout(part_site) for f, part_site in self._parts_with_sites(site))),
            self,
            site,
        )

    def writer(self, node: NamedArrayTuple, site: Site) -> native.Writer:
        sited = zip(self._parts_with_sites(site), node, strict=True)
        children = [None if child is None else part.writer(child, part_site) for (part, part_site), child in sited]
        ordered_types: set[type] = set()

        def split(value: Any) -> tuple[Any, ...]:
            if getattr(value, "_fields", None) == _GYMNASIUM:
                ordered_types.add(type(value))
            return self._split(value, site)

        check = self._checker(node, site, batched=False)
        write = native.record_writer(PARTS, (*children, check), split, ordered_types, False)
        if self.overflow == "crop":
            return lambda row, value: write(row, self._crop(*self._split(value, site), site))
        return write

    def _checker(self, node: NamedArrayTuple, site: Site, batched: bool) -> native.Writer:
        links, nodes = node.links, node.nodes.length
        edges = (links if node.edges is None else node.edges).length

        def raise_error(row: int) -> None:
            place = row if batched else None
            if edges[row] != links.length[row]:
                raise _unequal_edges(edges[row], links.length[row], site, place)
            _check_links(links[row].values[: edges[row]], nodes[row], site, place)

        return link_checker(links, nodes, nodes, edges, raise_error)

    def _split(self, value: Any, site: Site) -> tuple[Any, Any, Any]:
        """The nodes, edges and links of any accepted form, with empty lists where there are no edges."""
        value = named_as_dict(plain(value, site))
        if hasattr(value, "to_dict") and hasattr(value, "edge_index"):
            value = self._from_pyg(value, site)
        if not isinstance(value, Mapping) or value.get("nodes") is None:
            raise site.error(
                f"got {describe(value)}, which has no nodes",
                "Give a GraphInstance, a PyG Data, or a dict of nodes, edges and links.",
            )
        alias = {} if "links" in value else {"edge_links": "links"}
        parts = {alias.get(key, key): part for key, part in value.items()}
        if extra := [key for key in parts if key not in PARTS]:
            raise site.child(extra[0]).error(
                f"is not part of a graph, which has {list(PARTS)}", "Store it in a field beside the graph."
            )
        if "links" not in parts:
            raise site.child("links").error("is missing", "Give links [E, 2], or None for a graph without edges.")
        edges, links = parts.get("edges"), parts["links"]
        if self.edge_list is None:
            if edges is not None and (not has_length(edges) or len(edges)):
                raise site.child("edges").error(
                    f"got {describe(edges)}, but the schema has no edge features",
                    "Declare them: Graph(nodes, edges).",
                )
            edges = None
        elif edges is None:
            edges = []
        return parts["nodes"], edges, [] if links is None else links

    def _from_pyg(self, data: Any, site: Site) -> dict[str, Any]:
        attributes = {name: value for name, value in data.to_dict().items() if value is not None}
        declared, index = attributes.pop("num_nodes", None), attributes.pop("edge_index", None)
        links: Any = [] if index is None else to_numbers(index, site.child("links")).T
        parts: dict[str, Any] = {"links": links, "edges": None}
        for part, items, default in (("nodes", self.node_list, "x"), ("edges", self.edge_list, "edge_attr")):
            if items is None:
                continue
            record = items.field if isinstance(items.field, Record) else None
            names = record.names if record else (default,)
            found = [attributes.pop(name, None) for name in names]
            missing = [name for name, value in zip(names, found, strict=True) if value is None]
            if missing and (part == "nodes" or len(links)):
                raise site.child(missing[0]).error("is missing from the Data", "Set it, or correct the schema.")
            parts[part] = None if missing else record.join(found) if record else found[0]
        if attributes:
            raise site.child(next(iter(attributes))).error(
                "is an attribute of the Data that the schema lacks",
                "Describe a node or an edge by a dict with that key, or delete the attribute.",
            )
        count = batch_size(self.node_list.field, parts["nodes"], site.child("nodes"))
        if declared not in (None, count):
            raise site.child("nodes").error(f"got {count} rows, but num_nodes is {declared}", "Make them agree.")
        return parts

    def _crop(self, nodes: Any, edges: Any, links: Any, site: Site) -> dict[str, Any]:
        (_, node_site), (_, edge_site), (_, link_site) = self._parts_with_sites(site)
        nodes, edges = plain(nodes, node_site), plain(edges, edge_site)
        count = batch_size(self.node_list.field, nodes, node_site)
        ends = to_numbers(plain(links, link_site), link_site)
        ends = ends if ends.size else ends.reshape(0, 2)
        max_nodes, max_edges = limit_of(self.max_nodes), limit_of(self.max_edges)
        if ends.shape[1:] == (2,) and (count > max_nodes or len(ends) > max_edges):
            _check_links(ends, count, site)
            kept = np.flatnonzero((ends < max_nodes).all(axis=-1))[:max_edges]
            if self.edge_list is not None:
                if (given := batch_size(self.edge_list.field, edges, edge_site)) != len(ends):
                    raise _unequal_edges(given, len(ends), site)
                edges = take_rows(self.edge_list.field, edges, kept, edge_site)
            nodes = take_rows(self.node_list.field, nodes, np.arange(min(count, max_nodes)), node_site)
            links = ends[kept]
            site.crops[site.path] += 1
        return {"nodes": nodes, "edges": edges, "links": links}

    def read(self, node: NamedArrayTuple) -> dict[str, Any]:
        return {name: part.read(child) for name, part, child in zip(PARTS, self._parts, node, strict=True)}

    def assign_columns(self, node: NamedArrayTuple, count: int, batch: Any, site: Site) -> None:
        if callable(getattr(batch, "to_data_list", None)):
            self.assign(node, count, batch.to_data_list(), site)
            return
        if isinstance(batch, dict):
            batch = {"edges": None, **batch}
        columns = columns_of(batch, *PARTS)
        if columns is None:
            raise site.error(
                f"got {describe(batch)} as a batch",
                "Give a list of graphs, or padded nodes, edges and links.",
            )
        if self.overflow == "crop":  # the parts are cropped together, so graph by graph
            parts = [row_by_row(column, count, site.child(n)) for n, column in zip(PARTS, columns, strict=True)]
            self.assign(node, count, [dict(zip(PARTS, row, strict=True)) for row in zip(*parts, strict=True)], site)
            return
        for (part, part_site), child, column in zip(self._parts_with_sites(site), node, columns, strict=True):
            part.assign(child, count, column, part_site)
        check = self._checker(node, site, batched=True)
        for row in range(count):
            check(row, None)


def link_checker(
    links: Padded | Spans,
    sources: np.ndarray,
    targets: np.ndarray,
    edges: np.ndarray,
    raise_error: Callable[[int], None],
) -> native.Writer:
    """A check of a row that was just written: its links number `edges`, and lie below the counts of their two ends."""
    if isinstance(links, Spans):
        return native.link_checker(links.start, links.length, sources, edges, raise_error, targets, links.heap.own)
    return native.link_checker(links.values, links.length, sources, edges, raise_error, targets)


def _unequal_edges(edges: int, links: int, site: Site, row: int | None = None) -> SchemaError:
    return site.child("edges").error(f"got {edges} edges for {links} links", "Give one edge for each link.", row)


def _check_links(links: np.ndarray, nodes: int, site: Site, row: int | None = None) -> None:
    outside = np.flatnonzero(((links < 0) | (links >= nodes)).any(axis=-1))
    if len(outside):
        raise site.child("links").error(
            f"link {outside[0]} is {links[outside[0]].tolist()}, but the graph has {nodes} nodes",
            "Links count nodes from 0, and carry no padding of their own.",
            row,
        )
