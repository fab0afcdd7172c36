"""Tensors for a schema, and writes to them that are checked without reading a value on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlbuffers.buffers.tensor_rollout import Tensor
from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe, dtype_name
from rlbuffers.core.tree import ArrayTree, as_numpy, is_tensor, leaves, named_leaves, tree_map
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema import Array, Field, Ragged, Schema, Sequence, as_field
from rlbuffers.schema.examples import schema_from_batch
from rlbuffers.schema.field import Site, row_of
from rlbuffers.schema.heap import has_spans
from rlbuffers.schema.record import Nothing, Record
from rlbuffers.schema.slots import Layout, Slot

Writer = Callable[[int, Any], None]  # takes the step's number, and a batch

_NO_MAXIMUM = (
    "has no maximum, and finding room for it would wait for the host at every step",
    "Give it one, as in rb.Ragged((longest, ...)), and return an rb.Padded; or use a CpuSampler or a GpuSampler.",
)


def check_field(field: Field, site: Site) -> None:
    """Refuse a field that cannot be written as whole tensors."""
    if isinstance(field, Record):
        for name, member in zip(field.names, field.fields, strict=True):
            check_field(member, site.child(name))
        return
    layout = field.layout(site)
    if has_spans(layout):
        raise site.error(*_NO_MAXIMUM)
    is_padded = isinstance(field, Ragged | Sequence) and isinstance(layout.values, Slot)
    if not (is_padded or isinstance(field, Array | Nothing)):
        fix = "Declare rb.Array and rb.Ragged fields, in dicts or tuples."
        raise site.error(f"is a {type(field).__name__}, which a TensorSampler cannot store", fix)


def schema_of(batch: ArrayTree, path: str) -> Schema:
    """The schema of one row of a batch, from its shapes and dtypes alone."""
    for name, leaf in named_leaves(batch, path):
        if isinstance(leaf, Jagged):
            raise SchemaError(*_NO_MAXIMUM, name)

    def example(leaf: Any) -> Any:
        if not getattr(leaf, "ndim", 0):
            return leaf  # which is refused below
        tensor = as_tensor(leaf, Site(path))
        return as_numpy(tensor.new_zeros((1, *tensor.shape[1:]), device="cpu"))

    return schema_from_batch(tree_map(example, batch), path)


def empty_rows(slots: Layout, device: Any) -> ArrayTree:
    """A tensor for each slot of a layout, which holds the slot's padding."""
    import torch

    def full(slot: Slot) -> Tensor:
        return torch.full(slot.shape, slot.fill, dtype=getattr(torch, slot.dtype.name), device=device)

    return tree_map(full, slots)


def as_tensor(value: Any, site: Site) -> Tensor:
    """A tensor over the memory of any library's array."""
    import torch

    if is_tensor(value):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return to_torch(value)
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        raise site.error(f"got {describe(value)}", "Give one tensor, with a row for each environment.")
    return torch.from_dlpack(value)


def copy_into(targets: ArrayTree, sources: ArrayTree) -> None:
    for target, source in zip(leaves(targets), leaves(sources), strict=True):
        target.copy_(source)


class Faults:
    """Wrong values that only the device has seen so far. `check` waits for it, and raises the first."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str, str], Tensor] = {}

    def note(self, wrong: Tensor, site: Site, problem: str, fix: str) -> None:
        """`wrong` [B, ...] is true where there is such a value."""
        key, columns = (problem, fix, site.path), wrong.reshape(len(wrong), -1).any(1)
        self._seen[key] = columns | self._seen[key] if key in self._seen else columns

    def check(self) -> None:
        seen, self._seen = self._seen, {}
        for words, columns in seen.items():
            if not columns.is_meta and columns.any():
                error = SchemaError(*words)
                error.env = int(columns.nonzero()[0])
                raise error


def writer(schema: Schema, node: ArrayTree, site: Site, faults: Faults) -> Writer:
    """Compile `write(t, batch)` for a node [T, B, ...]. It copies, so the batch may be overwritten afterwards."""
    field = as_field(schema)
    if isinstance(field, Record):
        members = zip(field.names, field.fields, node, strict=True)
        writers = [writer(member, child, site.child(name), faults) for name, member, child in members]

        def write_record(t: int, batch: Any) -> None:
            for write, part in zip(writers, field.split(batch, site), strict=True):
                write(t, part)

        return write_record
    if isinstance(field, Nothing):
        return lambda _, batch: field.assign_columns(None, 0, batch, site)
    if isinstance(node, Padded):
        pad = field.layout(site).values.fill
        return lambda t, batch: _write_padded(row_of(node, t), batch, pad, site, faults)
    rows, kind, shape, dtype = node.unbind(), type(node), node.shape[1:], node.dtype

    def write(t: int, batch: Any) -> None:
        if type(batch) is kind and batch.dtype is dtype and batch.shape == shape:
            rows[t].copy_(batch)
        else:
            _convert(rows[t], as_tensor(batch, site), site, faults)

    return write


def _convert(target: Tensor, source: Tensor, site: Site, faults: Faults) -> None:
    """Copy, under the rule of every buffer: floats may round, and nothing else may change."""
    if source.shape != target.shape:
        problem = f"got the shape {tuple(source.shape)}, but {len(target)} environments need {tuple(target.shape)}"
        fix = "Correct the value, or else the space or the schema, which describe one environment."
        if site.path == "reward":
            fix = 'Return one number for each, or declare a vector of k: schema={"reward": rb.Array((k,))}.'
        elif site.path in ("terminated", "truncated"):
            fix = "Return one bool for each."
        raise site.error(problem, fix)
    target.copy_(source)
    if _always_fits(source.dtype, target.dtype):
        return
    source = source.to(target.device)
    if source.is_floating_point() and target.is_floating_point():
        changed = target.isinf() != source.isinf()
    else:
        changed = (target.to(source.dtype) != source) | ((target.float() < 0) != (source.float() < 0))
    problem = f"got a value in {dtype_name(source.dtype)} that {dtype_name(target.dtype)} cannot hold"
    faults.note(changed, site, problem, "Declare a dtype that holds it, or convert the value yourself.")


def _always_fits(source: Any, target: Any) -> bool:
    if source is target or dtype_name(source) == "bool":
        return True
    wider = target.itemsize > source.itemsize and (target.is_signed or not source.is_signed)
    return wider and (target.is_floating_point or not source.is_floating_point)


def _write_padded(target: Padded, batch: Any, pad: Any, site: Site, faults: Faults) -> None:
    """The batch may be narrower than the field, and its padding may hold anything."""
    if not isinstance(batch, Padded) or batch.axes != target.axes:
        raise site.error(f"got {describe(batch)}", f"Give an rb.Padded(values, length, axes={target.axes}).")
    values = as_tensor(batch.values, site).to(target.values.device)
    _convert(target.length, as_tensor(batch.length, site), site.child("length"), faults)
    sizes = {1 + axis: slice(size) for axis, size in enumerate(values.shape[1:]) if axis in target.axes}
    filled = target.values[tuple(sizes.get(axis, slice(None)) for axis in range(target.values.ndim))]
    if filled.shape == values.shape:
        real = Padded(values, target.length, target.axes).mask
        real = real.reshape([size if axis in (0, *sizes) else 1 for axis, size in enumerate(values.shape)])
        values = values.masked_fill(~real, 0)  # so that the padding cannot fail the conversion
    target.values.fill_(pad)
    _convert(filled, values, site, faults)
    filled.masked_fill_(~real, pad)
    for length, axis in zip(target.length.reshape(len(values), -1).T, sizes, strict=True):
        wrong = (length < 0) | (length > values.shape[axis])
        faults.note(wrong, site, "got a length outside its values", "Give one from 0 to the padded width.")
