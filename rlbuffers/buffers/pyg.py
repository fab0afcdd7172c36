"""Padded graphs as a PyTorch Geometric batch."""

from __future__ import annotations

from typing import Any

from rlbuffers.buffers.packing import pack
from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.checks import require
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, named_leaves
from rlbuffers.core.varying import Padded


def to_pyg(graphs: ArrayTree) -> Any:
    """The graphs of a `Graph` field as a `torch_geometric.data.Batch`, with no padding in it.

    The batch has `x`, `edge_attr` and `edge_index`. Where a node or an edge is a dict, its keys are the attributes'
    names. Give PyG's pooling `size=batch.num_graphs`, since it drops trailing graphs that have no nodes.

    Args:
        graphs: a buffer's `Graph` field, as arrays or tensors. Its leading axes are flattened.

    >>> import rlbuffers as rb
    >>> graphs = rb.allocate(rb.Graph(rb.Array((1,)), max_nodes=4, max_edges=4), 2)
    >>> graphs[:] = [{"nodes": [[1], [2]], "links": [[0, 1]]}] * 2
    >>> rb.to_pyg(graphs).edge_index.tolist()
    [[0, 2], [1, 3]]
    """
    data = require("torch_geometric.data", "pyg")
    import torch

    if not all(isinstance(getattr(graphs, part, None), Padded) for part in ("nodes", "links")):
        raise SchemaError(f"got {describe(graphs)}", "Give a buffer's Graph field.", "to_pyg")
    graphs = to_torch(graphs)
    nodes, links = pack(graphs.nodes), pack(graphs.links)
    shifts = nodes.offsets[:-1]
    edge_shifts = shifts.repeat_interleave(links.offsets.diff(), output_size=len(links.values))
    attributes = {"edge_index": (links.values + edge_shifts[:, None]).T.contiguous()}
    slices = {"edge_index": links.offsets}
    for packed, default in ((nodes, "x"), (graphs.edges and pack(graphs.edges), "edge_attr")):
        for path, values in named_leaves(packed and packed.values):
            if (name := path or default) in (*attributes, "batch", "ptr", "num_nodes"):
                raise SchemaError(f"the attribute name {name!r} is taken", "Rename it in the schema.", "to_pyg")
            attributes[name], slices[name] = values, packed.offsets

    owner = torch.repeat_interleave(nodes.offsets.diff(), output_size=int(nodes.offsets[-1]))
    batch = data.Batch(**attributes, batch=owner, ptr=nodes.offsets)
    # What Batch.from_data_list would have recorded; to_data_list and indexing read these.
    batch._num_graphs = len(shifts)
    batch._slice_dict = slices
    batch._inc_dict = {name: shifts if name == "edge_index" else torch.zeros_like(shifts) for name in slices}
    if "x" not in attributes:
        batch.num_nodes, batch._num_nodes = len(owner), nodes.offsets.diff().tolist()
    return batch
