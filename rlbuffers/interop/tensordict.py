"""Buffers as TensorDicts over the same memory, and back.

Tensors alone do not say that they are text, or which axes vary. So a group that is more than a dict has a non-tensor
entry of JSON, which TensorDict carries through indexing, stacking and saving.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.buffers.allocate import check_memory
from rlbuffers.buffers.packing import Packed
from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.arraytuple import namedarraytuple
from rlbuffers.core.checks import require, whole_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe, dtype_name
from rlbuffers.core.tree import is_tensor, join, leaves, named_leaves, with_leaves
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.interop.arguments import flag
from rlbuffers.schema import Array, Field, Ragged, Schema, Sequence, as_field
from rlbuffers.schema.binding import bind, binding_of, checked_lengths
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import Spans
from rlbuffers.schema.record import Nothing, Record
from rlbuffers.schema.serialize import schema_from_data, to_data
from rlbuffers.schema.slots import Slot

TAG = "_rlbuffers"

Shape: TypeAlias = tuple[int, ...]
Node: TypeAlias = Any  # of a buffer or a nest: a tensor, None, or a tuple or dict of nodes
Entry: TypeAlias = Any  # of a TensorDict: a tensor, a nested TensorDict (a group), or non-tensor data


def to_tensordict(tree: Node, *, batch_dims: int | None = None, tensors_only: bool = False) -> Any:
    """A buffer, or any nest of arrays or tensors, as a `TensorDict` over the same memory.

    Args:
        tree: its leading axes become the batch size. For a nest with no schema, these are the axes that all its
            arrays share. An array that torch cannot view is copied, as by `to_torch`. So is a `Jagged`, which is
            padded to its longest row.
        batch_dims: take only this many of the leading axes.
        tensors_only: leave out the tags and the fields that are None. `from_tensordict` then needs the schema.

    A dict's keys become strings, a tuple's members `item0`, `item1` and so on, and `None` a non-tensor `None`.
    Read-only, reversed and big-endian arrays are copied, and so are the scalars of a single row. Strings and a `Packed`
    are refused. The tag survives indexing, stacking, reshaping and saving. Entries may be added or removed beside a
    field, but not inside one.

    Where one row of a `Jagged` is far longer than the rest, convert a minibatch at a time.

    Example:
        tensordict = rb.to_tensordict(rollout.samples)
        assert tensordict.batch_size == (T, B)
    """
    require("tensordict", "tensordict")
    if not isinstance(tree, tuple | list | Mapping | Jagged):
        fix = "Give its samples." if hasattr(tree, "samples") else "Give a buffer, or a dict of arrays."
        raise SchemaError(f"got {describe(tree)}", fix, "to_tensordict")
    tree = to_torch(tree)
    batch = _shared_axes(tree)
    if batch_dims is not None:
        if (batch_dims := whole_number("batch_dims", batch_dims, 0)) > len(batch):
            raise ConfigError(f"batch_dims is {batch_dims}, but the leading axes that all fields share are {batch}.")
        batch = batch[:batch_dims]
    return _to_group(tree, batch, "", flag("tensors_only", tensors_only or False))


def from_tensordict(tensordict: Any, schema: Schema = None) -> Node:
    """A `TensorDict` as a buffer of its own tensors, whose leading axes are its batch size.

    The groups that `to_tensordict` made are again `Padded`, `Jagged`, graphs and so on. `rb.to_numpy` of the result
    shares memory too. Only the entries of a `Jagged` are copied.

    Args:
        schema: what the groups of a TensorDict from elsewhere are. Without a schema, each is a dict of arrays.

    A lazy stack is copied too. Strings and nested tensors are refused.

    Example:
        samples = rb.from_tensordict(rb.to_tensordict(rollout.samples)[0])  # of the first step: [B, ...]
    """
    if not isinstance(tensordict, require("tensordict", "tensordict").TensorDictBase):
        fix = "Give a TensorDict; for a tensorclass, its to_tensordict()."
        raise SchemaError(f"got {describe(tensordict)}", fix, "from_tensordict")
    return _from_group(tensordict, Site()) if schema is None else _from_field(tensordict, as_field(schema), Site())


def _leading_axes(node: Node) -> Shape | None:
    """The leading axes of a node that knows them."""
    if isinstance(node, Padded | Jagged):
        return node.leading_shape
    binding = binding_of(node)
    return binding.leading_shape(node) if binding and binding.slots else None


def _shared_axes(tree: Node) -> Shape:
    axes = zip(*_shapes(tree), strict=False)
    return tuple(sizes[0] for sizes in takewhile(lambda sizes: len(set(sizes)) == 1, axes))


def _shapes(node: Node) -> Iterator[Shape]:
    if is_tensor(node):
        yield tuple(node.shape)
    elif (own := _leading_axes(node)) is not None:
        yield own
    elif node is not None:
        for _, child in _members(node):
            yield from _shapes(child)


def _members(node: Node) -> list[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return list(node.items())
    return list(zip(getattr(node, "_fields", None) or _positions(len(node)), node, strict=True))


def _positions(count: int) -> list[str]:
    return [f"item{i}" for i in range(count)]


def _to_group(node: Node, batch: Shape, path: str, tensors_only: bool) -> Entry:
    from tensordict import NonTensorData, TensorDict

    if isinstance(node, Packed):
        raise SchemaError("a Packed has no leading axes", "Convert the Padded instead.", path or "to_tensordict")
    entries: dict[str, Any] = {}
    for key, child in _members(_padded(node, path) if isinstance(node, Jagged) else node):
        name, place = str(key), join(path, key)
        if name == TAG or name in entries:
            raise SchemaError("this name is taken", "Rename the field.", place)
        if child is None:
            if not tensors_only:
                entries[name] = NonTensorData(None, batch_size=batch)
        elif is_tensor(child):
            if tuple(child.shape[: len(batch)]) != batch:
                problem = f"got the shape {tuple(child.shape)} in a batch of {batch}"
                raise SchemaError(problem, "Give it those leading axes.", place)
            entries[name] = child
        else:
            own = _leading_axes(child)
            entries[name] = _to_group(child, batch if own is None else own, place, tensors_only)
    if not tensors_only and (tag := _tag(node)):
        entries[TAG] = NonTensorData(json.dumps(tag), batch_size=batch)
    return TensorDict(entries, batch_size=batch)


def _padded(rows: Jagged, path: str) -> Padded:
    """One long row among many short ones can take far more memory than the data."""
    if rows.length.is_cpu and rows.length.numel():
        shape = (*rows.shape, int(rows.length.max()))
        entries = named_leaves(rows.values, join(path, "values"))
        tensors = {name: leaf.length if isinstance(leaf, Jagged) else leaf for name, leaf in entries}
        slots = {name: Slot((*shape, *tensor.shape[1:]), _dtype(tensor)) for name, tensor in tensors.items()}
        check_memory(slots, "A TensorDict pads each Jagged to its longest row. Convert fewer rows at once.")
    return rows.padded()


def _tag(node: Node) -> dict[str, Any] | None:
    """What `_from_group` could not tell from a node's entries."""
    binding = binding_of(node)
    if binding is None and isinstance(node, Jagged):
        return {"jagged": True}
    if binding is None:
        return {"axes": node.axes} if isinstance(node, Padded) else None
    field = binding.field
    if isinstance(field, Record):
        # A custom field may be stored as a bare array, which cannot carry a tag.
        arrays = all(type(own) is Array for own, child in zip(field.fields, node, strict=True) if is_tensor(child))
        if arrays and field.keys == field.names and field.positional == _is_positional(field.names):
            return None
    return {"schema": to_data(field)}


def _is_positional(names: Collection[str]) -> bool:
    return bool(names) and set(names) == set(_positions(len(names)))


def _entries(group: Entry, site: Site) -> tuple[dict[str, Any], Any]:
    """A group's tensors, groups and Nones by name, and its tag."""
    from tensordict import TensorDictBase, is_non_tensor

    if not isinstance(group, TensorDictBase):
        raise site.error(f"got {describe(group)}, but the schema has a group", "Correct the value or the schema.")
    entries, tag = {}, None
    for name in group.keys():  # noqa: SIM118 (iteration goes over rows)
        entry, at = group.get(name), site.child(name)
        if is_non_tensor(entry):
            values = _non_tensor_values(entry)
            if name == TAG:
                tag = _parse_tag(values, site)
                continue
            if any(value is not None for value in values):
                raise at.error(f"got {describe(values[0])}, which is no tensor", "Leave it out with exclude().")
            entry = None
        elif not isinstance(entry, TensorDictBase) and (not is_tensor(entry) or entry.is_nested):
            raise at.error(f"got a {type(entry).__name__} that no array can hold", "Pad it, or leave it out.")
        entries[name] = entry
    return entries, tag


def _non_tensor_values(entry: Entry) -> list[Any]:
    """The values of a non-tensor entry: one for all its rows, or after a stack or a write, one for each part."""
    parts = getattr(entry, "tensordicts", None)
    return [entry.data] if parts is None else [value for part in parts for value in _non_tensor_values(part)]


def _parse_tag(texts: list[Any], site: Site) -> Any:
    if any(text != texts[0] for text in texts):
        raise site.error("its rows came from different schemas", "Join only batches of one schema.")
    try:
        tag = json.loads(texts[0])
        if "schema" in tag:
            return schema_from_data(tag["schema"], site.path)
        return Jagged if "jagged" in tag else list(tag["axes"])
    except SchemaError:
        raise
    except (ValueError, TypeError, LookupError):
        raise site.error(f"its {TAG} entry cannot be read", "Pass schema=, or leave that entry out.") from None


def _from_group(group: Entry, site: Site) -> Node:
    entries, tag = _entries(group, site)
    lead = tuple(group.batch_size)
    if tag is Jagged:
        _check_names(entries, Padded._fields, site)
        return _jagged(_from_entry(entries["values"], site.child("values")), entries["length"], site)
    if isinstance(tag, list):
        return _from_padded(entries, tuple(tag), site)
    if isinstance(tag, Field):
        return _from_field(group, tag, site)
    declared = as_field({} if tag is None else tag)
    assert isinstance(declared, Record)
    names = _positions(len(entries)) if _is_positional(entries) else list(entries)
    children = [_from_entry(entries[name], site.child(name)) for name in names]
    node = namedarraytuple("Buffer", names)(*children)
    # A dict may have gained or lost entries since it was tagged, so the tag speaks only for the entries that it lists.
    known = dict(zip(declared.names, zip(declared.keys, declared.fields, strict=True), strict=True))
    members: dict[Any, Any] = {}
    for name, child in zip(names, children, strict=True):
        key, field = known.get(name, (name, None))
        if is_tensor(child) and field is not None and type(field) is not Array:
            _from_field(child, field, site.child(name))
        else:
            field = _field_of(child, lead)
        if field is None:
            return node  # its members disagree on the leading axes, so no schema describes a row of it
        members[key] = field
    positional = _is_positional(names) and (tag is None or declared.positional)
    return bind(node, Record(tuple(members.values()) if positional else members), site)


def _from_entry(entry: Entry, site: Site) -> Node:
    return entry if entry is None or is_tensor(entry) else _from_group(entry, site)


def _field_of(node: Node, lead: Shape) -> Field | None:
    """The field of a node that `_from_group` made, if it has one and these are its leading axes."""
    if node is None:
        return Nothing()
    if is_tensor(node):
        return Array(tuple(node.shape[len(lead) :]), _dtype(node))
    binding = binding_of(node)
    return binding.field if binding and _leading_axes(node) in (lead, None) else None


def _from_padded(entries: Mapping[str, Any], axes: Shape, site: Site) -> Padded:
    """A `Padded` that has no schema. It gets the schema that its shapes imply, if any."""
    _check_names(entries, Padded._fields, site)
    node = Padded(_from_entry(entries["values"], site.child("values")), entries["length"], axes)
    values, lead = node.values, node.leading_shape
    if is_tensor(values):
        return bind(node, Ragged(tuple(values.shape[len(lead) :]), _dtype(values), axes), site)
    item = _item_of(values, (*lead, *node.widths)) if axes == (0,) else None
    if item is None or any(isinstance(leaf, Jagged) for leaf in leaves(values)):
        return node
    return with_leaves(Sequence(item, node.widths[0]).layout(site), leaves(node))


def _jagged(values: Node, length: Entry, site: Site) -> Jagged:
    """The rows of a group that holds a `Jagged` in padded form."""
    checked_lengths(padded := Padded(values, length), site)
    return padded.jagged()


def _item_of(values: Node, lead: Shape) -> Schema:
    """The schema of one item among a `Padded`'s values, if they are arrays or dicts of arrays."""
    binding = binding_of(values)
    if binding is None or not isinstance(binding.field, Record):
        return _field_of(values, lead)
    members = [_item_of(child, lead) for child in values]
    return None if None in members else binding.field.join(members)


def _from_field(entry: Entry, field: Field, site: Site) -> Node:
    """The field's layout around the entry's tensors, which are matched by name and checked."""
    layout = field.layout(site)
    node = _matched(entry, layout, site, trimmed=False)
    slots = [part.length if isinstance(part, Spans) else part for _, part in named_leaves(layout, stop=Spans)]
    pairs = zip(named_leaves(node, site.path), slots, strict=True)
    leads = {tuple(tensor.shape[: tensor.ndim - len(slot.shape)]): path for (path, tensor), slot in pairs}
    if len(leads) > 1:
        found = ", ".join(f"{lead} at {path}" for lead, path in leads.items())
        raise site.error(f"its leading axes differ: {found}", "Correct the value or the schema.")
    return node


def _matched(entry: Entry, layout: Any, site: Site, trimmed: bool) -> Node:
    """Inside a `Padded`, a tensor may have been `trimmed` to less than its slot."""
    if layout is None:
        if entry is not None:
            raise site.error(f"got {describe(entry)}, but the schema has none", "Declare it, or leave it out.")
        return None
    if isinstance(layout, Slot):
        _check_tensor(entry, layout, site, trimmed)
        return entry
    if isinstance(layout, Spans):
        _check_names(entries := _entries(entry, site)[0], Padded._fields, site)
        values = _matched(entries["values"], layout.entry.layout, site.child("values"), trimmed)
        rows = _jagged(values, _matched(entries["length"], layout.length, site.child("length"), trimmed), site)
        return Jagged._unchecked(rows.values, rows.length, layout._binding)
    entries = {name: None for name, part in layout._items() if part is None} | _entries(entry, site)[0]
    _check_names(entries, layout._fields, site)
    padded = isinstance(layout, Padded)
    return layout._like(
        _matched(entries[name], part, site.child(name), trimmed or (padded and name == "values"))
        for name, part in layout._items()
    )


def _check_names(entries: Mapping[str, Any], names: tuple[str, ...], site: Site) -> None:
    if set(entries) != set(names):
        fix = "Keep a field's entries together, and put new ones beside it."
        raise site.error(f"has the entries {list(entries)}, but its schema has {list(names)}", fix)


def _check_tensor(entry: Entry, slot: Slot, site: Site, trimmed: bool) -> None:
    if not is_tensor(entry):
        raise site.error(f"got a {type(entry).__name__}, but the schema has an array", "Correct either one.")
    row = tuple(entry.shape[max(entry.ndim - len(slot.shape), 0) :])
    narrower = len(row) == len(slot.shape) and all(size <= most for size, most in zip(row, slot.shape, strict=True))
    if not (narrower if trimmed else row == slot.shape):
        problem = f"got the shape {tuple(entry.shape)}, but a row's is {slot.shape}"
        raise site.error(problem, "Correct the value or the schema.")
    dtype = _dtype(entry)
    if dtype != slot.dtype and not dtype.kind == slot.dtype.kind == "f":
        fix = "Convert only floats: TensorDict's float() and its kin convert lengths and links too."
        raise site.error(f"got {dtype}, but the schema has {slot.dtype}", fix)


def _dtype(tensor: Any) -> np.dtype:
    """float32 stands in for the narrow floats that NumPy lacks."""
    name = dtype_name(tensor.dtype)
    return np.dtype("float32" if tensor.is_floating_point() and name not in ("float16", "float64") else name)
