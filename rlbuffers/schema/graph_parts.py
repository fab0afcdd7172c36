"""What `Graph` and `HeteroGraph` both do to one type of node or edge: read it from PyG, check it, and crop it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.varying import Padded
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.binding import plain
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Site, limit_of
from rlbuffers.schema.heap import Spans
from rlbuffers.schema.record import Record
from rlbuffers.schema.sequence import Sequence, batch_size, has_length, take_rows

PARTS = ("nodes", "edges", "links")
LIMITS = ("max_nodes", "max_edges", "max_edges")


class EdgeSites(NamedTuple):
    """Where one type of edge has its features and its links, and the types of its two ends, if nodes have types."""

    edges: Site
    links: Site
    ends: tuple[str, str] | None = None


class NodeCount(NamedTuple):
    """How many nodes of one type a graph came with, and how many of them a crop keeps."""

    given: int
    kept: int


def link_list(max_edges: int | None) -> Sequence:
    return Sequence(Array((2,), "int32"), max_edges, stack=True)


def refuse_other_parts(parts: Mapping[Any, Any], site: Site) -> None:
    if extra := [key for key in parts if key not in PARTS]:
        raise site.child(extra[0]).error(
            f"is not part of a graph, which has {list(PARTS)}", "Store it in a field beside the graph."
        )


def member(items: Sequence | None, value: Any, site: Site, fix: str) -> Any:
    """What to write to a list: an empty one if nothing came. Edges that have no features have no list, and get None."""
    if items is not None:
        return [] if value is None else value
    if value is not None and (not has_length(value) or len(value)):
        raise site.error(f"got {describe(value)}, but the schema has no edge features", fix)
    return None


# Reading PyG's attributes.


def pop_features(attributes: dict[str, Any], items: Sequence | None, default: str, needed: bool, site: Site) -> Any:
    """Take the features of the nodes or the edges out of `attributes`. They are None if absent and not `needed`."""
    if items is None:
        return None
    record = items.field if isinstance(items.field, Record) else None
    names = record.names if record else (default,)
    found = [attributes.pop(name, None) for name in names]
    missing = [name for name, value in zip(names, found, strict=True) if value is None]
    if missing and needed:
        raise site.child(missing[0]).error("is missing from the Data", "Set it, or correct the schema.")
    return None if missing else record.join(found) if record else found[0]


def pop_links(attributes: dict[str, Any], site: Site) -> Any:
    index = attributes.pop("edge_index", None)
    return [] if index is None else to_numbers(index, site).T


def refuse_other_attributes(attributes: Mapping[str, Any], site: Site) -> None:
    if attributes:
        raise site.child(next(iter(attributes))).error(
            "is an attribute of the Data that the schema lacks",
            "Describe a node or an edge by a dict with that key, or delete the attribute.",
        )


def check_num_nodes(node_list: Sequence, nodes: Any, declared: int | None, site: Site) -> None:
    if declared not in (None, count := batch_size(node_list.field, nodes, site)):
        raise site.error(f"got {count} rows, but num_nodes is {declared}", "Make them agree.")


# Checking links.


def link_checker(
    links: Padded | Spans,
    edges: Padded | Spans | None,
    sources: np.ndarray,
    targets: np.ndarray,
    sites: EdgeSites,
    batched: bool,
) -> native.Writer:
    """A check of a row that was just written: it has an edge for each link, and links lie below their ends' counts."""
    edge_counts = (links if edges is None else edges).length

    def raise_error(row: int) -> None:
        place = row if batched else None
        if edge_counts[row] != links.length[row]:
            raise _unequal_edges(edge_counts[row], links.length[row], sites, place)
        _check_links(links[row].values[: edge_counts[row]], sources[row], targets[row], sites, place)

    if isinstance(links, Spans):
        return native.link_checker(
            links.start, links.length, sources, edge_counts, raise_error, targets, links.heap.own
        )
    return native.link_checker(links.values, links.length, sources, edge_counts, raise_error, targets)


def _unequal_edges(edges: int, links: int, sites: EdgeSites, row: int | None = None) -> SchemaError:
    return sites.edges.error(f"got {edges} edges for {links} links", "Give one edge for each link.", row)


def _check_links(links: np.ndarray, sources: int, targets: int, sites: EdgeSites, row: int | None = None) -> None:
    outside = np.flatnonzero(((links < 0) | (links >= (sources, targets))).any(axis=-1))
    if len(outside):
        nodes = f"{sources} {sites.ends[0]} and {targets} {sites.ends[1]}" if sites.ends else sources
        counted = "each type's nodes" if sites.ends else "nodes"
        raise sites.links.error(
            f"link {outside[0]} is {links[outside[0]].tolist()}, but the graph has {nodes} nodes",
            f"Links count {counted} from 0, and carry no padding of their own.",
            row,
        )


# Cropping.


def crop_nodes(node_list: Sequence, nodes: Any, site: Site) -> tuple[Any, NodeCount]:
    """The first nodes, up to the list's maximum."""
    nodes = plain(nodes, site)
    given = batch_size(node_list.field, nodes, site)
    count = NodeCount(given, min(given, limit_of(node_list.max_length)))
    return (take_rows(node_list.field, nodes, np.arange(count.kept), site) if count.kept < given else nodes), count


def crop_edges(
    edge_list: Sequence | None,
    max_edges: int | None,
    edges: Any,
    links: Any,
    ends: tuple[NodeCount, NodeCount],
    sites: EdgeSites,
) -> tuple[Any, Any, bool]:
    """The features and the links of the first edges that join kept nodes, and whether any edge was dropped."""
    (sources, targets), edges = ends, plain(edges, sites.edges)
    pairs = to_numbers(plain(links, sites.links), sites.links)
    pairs = pairs if pairs.size else pairs.reshape(0, 2)
    fits = all(end.kept == end.given for end in ends) and pairs.shape[:1] <= (limit_of(max_edges),)
    if fits or pairs.shape[1:] != (2,):  # the write then names a wrong shape
        return edges, links, False
    _check_links(pairs, sources.given, targets.given, sites)
    kept = np.flatnonzero((pairs < (sources.kept, targets.kept)).all(axis=-1))[:max_edges]
    if edge_list is not None:
        if (given := batch_size(edge_list.field, edges, sites.edges)) != len(pairs):
            raise _unequal_edges(given, len(pairs), sites)
        edges = take_rows(edge_list.field, edges, kept, sites.edges)
    return edges, pairs[kept], len(kept) < len(pairs)
