"""A buffer's graphs as a PyTorch Geometric batch."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np

from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.checks import require
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayOrTensor, ArrayTree, named_leaves, namespace
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema.graph_types import edge_type

_RESERVED = ("edge_index", "batch", "ptr", "num_nodes")


def to_pyg(graphs: ArrayTree) -> Any:
    """The graphs of a `Graph` or `HeteroGraph` field as a `torch_geometric.data.Batch`, with no padding in it.

    The batch has `x`, `edge_attr` and `edge_index`. Where a node or an edge is a dict, its keys are the attributes'
    names. A `HeteroGraph` gives a heterogeneous batch, which has those for every type, even an empty one. Give PyG's
    pooling `size=batch.num_graphs`, since it drops trailing graphs that have no nodes.

    Args:
        graphs: a buffer's field, as arrays or tensors, with maxima or without. Its leading axes are flattened.

    >>> import rlbuffers as rb
    >>> graphs = rb.collate(rb.Graph(rb.Array((1,))), [{"nodes": [[1], [2]], "links": [[0, 1]]}] * 2)
    >>> rb.to_pyg(graphs).edge_index.tolist()
    [[0, 2], [1, 3]]
    """
    parts = [getattr(graphs, name, None) for name in ("nodes", "links")]
    if all(map(_is_list, parts)):
        return _plain_batch(copy.copy(_empty_batch("Data")), graphs)
    if all(isinstance(part, NamedArrayTuple) and all(map(_is_list, part)) for part in parts):
        return _typed_batch(copy.copy(_empty_batch("HeteroData")), graphs)
    raise SchemaError(f"got {describe(graphs)}", "Give a buffer's Graph field, or its HeteroGraph field.", "to_pyg")


@functools.cache
def _empty_batch(base: str) -> Any:
    """To be copied: PyG's constructor defines a class each time, and takes as long as filling a small batch."""
    data = require("torch_geometric.data", "pyg")
    return data.Batch(_base_cls=getattr(data, base))


def _is_list(part: Any) -> bool:
    return isinstance(part, Padded | Jagged)


def _plain_batch(batch: Any, graphs: NamedArrayTuple) -> Any:
    store, nodes = _Store(batch), _as_jagged(graphs.nodes)
    store.set_edges(_as_jagged(graphs.links), _as_jagged(graphs.edges), nodes, nodes)
    store.set_nodes(nodes)
    batch._num_graphs, batch._slice_dict, batch._inc_dict = nodes.length.numel(), store.slices, store.increments
    return batch


def _typed_batch(batch: Any, graphs: NamedArrayTuple) -> Any:
    nodes = {name: _as_jagged(part) for name, part in graphs.nodes._items()}
    stores: dict[Any, _Store] = {}
    for name, rows in nodes.items():
        stores[name] = _Store(batch.get_node_store(name))
        stores[name].set_nodes(rows)
    for name, links in graphs.links._items():
        source, _, target = key = edge_type(name, nodes)
        stores[key] = _Store(batch.get_edge_store(*key))
        stores[key].set_edges(_as_jagged(links), _as_jagged(graphs.edges[name]), nodes[source], nodes[target])
    batch._num_graphs = next(iter(nodes.values())).length.numel()
    batch._slice_dict = {key: store.slices for key, store in stores.items()}
    batch._inc_dict = {key: store.increments for key, store in stores.items()}
    return batch


class _Store:
    """Fills one of a batch's stores, and notes what `Batch.from_data_list` would: `to_data_list` and indexing need it.

    `slices` has where each graph's part of an attribute starts, and `increments` what was added to that part.
    """

    def __init__(self, store: Any) -> None:
        self._store = store
        self.slices: dict[str, ArrayOrTensor] = {}
        self.increments: dict[str, ArrayOrTensor] = {}

    def set_nodes(self, nodes: Jagged) -> None:
        self._set_features(nodes, "x")
        self._store.batch, self._store.ptr = nodes.row, nodes.offsets
        if "x" not in self.slices:
            self._store.num_nodes, self._store._num_nodes = len(self._store.batch), nodes.length.reshape(-1).tolist()

    def set_edges(self, links: Jagged, edges: Jagged | None, sources: Jagged, targets: Jagged) -> None:
        shifts = namespace(links.length).stack([sources.offsets[:-1], targets.offsets[:-1]])
        self._store.edge_index, self.slices["edge_index"] = _edge_index(links, shifts), links.offsets
        self.increments["edge_index"] = shifts[0] if sources is targets else shifts.T[..., None]
        if edges is not None:
            self._set_features(edges, "edge_attr")

    def _set_features(self, rows: Jagged, default: str) -> None:
        for path, values in named_leaves(rows.values):
            if (name := path or default) in (*self.slices, *_RESERVED):
                raise SchemaError(f"the attribute name {name!r} is taken", "Rename it in the schema.", "to_pyg")
            if isinstance(values, Jagged):
                fix = "A PyG attribute is one tensor: give that field a maximum."
                raise SchemaError(f"the attribute {name!r} varies in size within one node or edge", fix, "to_pyg")
            self._store[name], self.slices[name] = values, rows.offsets
            self.increments[name] = rows.offsets.new_zeros(len(rows.offsets) - 1)


def _as_jagged(part: Padded | Jagged | None) -> Any:
    """A part of a graph as a `Jagged` of tensors. None stays None."""
    part = to_torch(part)
    return part.jagged() if isinstance(part, Padded) else part


def _edge_index(links: Jagged, shifts: ArrayOrTensor) -> ArrayOrTensor:
    """Int64 [2, E]: the links [E, 2], each moved by its graph's `shifts` [2, graphs]."""
    length = links.length.reshape(-1)
    if not length.is_cpu:
        return shifts.repeat_interleave(length.long(), 1, output_size=len(links.values)) + links.values.T
    index = np.repeat(shifts.numpy(), length.numpy(), 1)  # several times as quick as torch's
    index += links.values.numpy().T
    return namespace(length).from_numpy(index)
