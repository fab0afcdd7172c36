"""`Graph`: nodes, edges and the links that say which nodes each edge joins."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlbuffers import native
from rlbuffers.core.arraytuple import NamedArrayTuple, namedarraytuple
from rlbuffers.core.text import describe
from rlbuffers.core.tree import named_as_dict
from rlbuffers.schema import graph_parts
from rlbuffers.schema.binding import bind, plain
from rlbuffers.schema.field import Field, Schema, Site, columns_of, maximum_argument, overflow_argument
from rlbuffers.schema.graph_parts import LIMITS, PARTS, EdgeSites
from rlbuffers.schema.record import Nothing, extent_of
from rlbuffers.schema.sequence import Sequence, row_by_row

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

    >>> import numpy as np, rlbuffers as rb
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
        self._parts = (self.node_list, self.edge_list or Nothing(), graph_parts.link_list(self.max_edges))
        for part in (self.node_list, self.edge_list):
            if part is not None:
                self._extent = self._extent.with_part(extent_of(part.field))

    def _parts_with_sites(self, site: Site) -> list[tuple[Field, Site]]:
        parts = zip(self._parts, PARTS, LIMITS, strict=True)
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
        edge_site = site.child("edges")

        def split(value: Any) -> tuple[Any, ...]:
            if getattr(value, "_fields", None) == _GYMNASIUM:
                ordered_types.add(type(value))
            return self._split(value, site, edge_site)

        check = self._checker(node, site, batched=False)
        write = native.record_writer(PARTS, (*children, check), split, ordered_types, False)
        if self.overflow == "crop":
            return lambda row, value: write(row, self._crop(*self._split(value, site, edge_site), site))
        return write

    def _checker(self, node: NamedArrayTuple, site: Site, batched: bool) -> native.Writer:
        nodes = node.nodes.length
        return graph_parts.link_checker(node.links, node.edges, nodes, nodes, _edge_sites(site), batched)

    def _split(self, value: Any, site: Site, edge_site: Site) -> tuple[Any, Any, Any]:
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
        graph_parts.refuse_other_parts(parts, site)
        if "links" not in parts:
            raise site.child("links").error("is missing", "Give links [E, 2], or None for a graph without edges.")
        fix = "Declare them: Graph(nodes, edges)."
        edges = graph_parts.member(self.edge_list, parts.get("edges"), edge_site, fix)
        return parts["nodes"], edges, [] if parts["links"] is None else parts["links"]

    def _from_pyg(self, data: Any, site: Site) -> dict[str, Any]:
        attributes = {name: value for name, value in data.to_dict().items() if value is not None}
        declared, links = attributes.pop("num_nodes", None), graph_parts.pop_links(attributes, site.child("links"))
        nodes = graph_parts.pop_features(attributes, self.node_list, "x", True, site)
        edges = graph_parts.pop_features(attributes, self.edge_list, "edge_attr", bool(len(links)), site)
        graph_parts.refuse_other_attributes(attributes, site)
        graph_parts.check_num_nodes(self.node_list, nodes, declared, site.child("nodes"))
        return {"nodes": nodes, "edges": edges, "links": links}

    def _crop(self, nodes: Any, edges: Any, links: Any, site: Site) -> dict[str, Any]:
        nodes, count = graph_parts.crop_nodes(self.node_list, nodes, site.child("nodes"))
        edges, links, dropped = graph_parts.crop_edges(
            self.edge_list, self.max_edges, edges, links, (count, count), _edge_sites(site)
        )
        if dropped or count.kept < count.given:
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


def _edge_sites(site: Site) -> EdgeSites:
    return EdgeSites(site.child("edges"), site.child("links"))
