"""The batch of a vector environment's observations: arrays are in shared memory, and other parts are pickled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate, carve, check_memory, fill, nbytes, new_memory, repeat
from rlbuffers.buffers.shared_heap import SharedHeap, counters_slot
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import join, tree_map
from rlbuffers.schema import Array, Schema, as_field
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Field, Site
from rlbuffers.schema.heap import blank, gathered, has_spans, heap_of, in_heap
from rlbuffers.schema.space_forms import space_form
from rlbuffers.schema.spaces import convert_space

Batch: TypeAlias = Any  # a value for each environment, nested as Gymnasium batches their space
Unshared: TypeAlias = list[list[Any]]  # for each part that is pickled, the value of each environment
Reader: TypeAlias = Callable[[Unshared, np.ndarray | None], Batch]  # takes the rows to read too, or None for all


class ObservationBatch:
    """The observations of `count` environments. Each worker gets a copy of this object, over the same memory.

    What `schema` leaves out follows the space. With `padded`, an observation that varies in size is one shared buffer.
    Its fields with no maximum are in `heap`, where each of that many `workers` keeps the latest of its own.
    """

    def __init__(
        self, space: Space, schema: Schema, maxima: Mapping[str, Any], padded: bool, count: int, workers: int
    ) -> None:
        self._count, self._maxima = count, maxima
        self._shared: list[_SharedPart] = []
        self._unshared_count = 0
        self.schema = convert_space(space, "observation", maxima) if padded and schema is None else schema
        self._root: _Part
        self.heap: SharedHeap | None = None
        if not padded or _is_fixed(self.schema):
            self._root = self._part(space, self.schema, "observation")
        elif has_spans((field := as_field(self.schema, "observation")).layout(Site())):
            self._root = _JaggedPart(field, count, workers)
            self.heap = self._root.heap
        else:
            self._root = self._shared_part(field)
        buffers = allocate(tuple(part.field for part in self._shared), count, shared=True)
        for part, buffer in zip(self._shared, buffers, strict=True):
            part.buffer = buffer

    @property
    def array_field(self) -> Array | None:
        """The field of an observation that is one array of fixed size."""
        field = self._root.field if isinstance(self._root, _SharedPart) else None
        return field if type(field) is Array else None

    def writer(self, crops: Counter[str]) -> tuple[native.Writer, Unshared]:
        """A worker's `write(column, observation)`, and the lists into which that puts the parts to be pickled."""
        unshared: Unshared = [[None] * self._count for _ in range(self._unshared_count)]
        return self._root.writer(Site("observation", crops), unshared), unshared

    def reader(self, copy: bool) -> Reader:
        """For the caller. Without `copy`, a batch of all environments has views of the shared memory."""
        return self._root.reader(copy)

    def _part(self, space: Any, schema: Schema, path: str) -> _Part:
        if _batches_like(space, spaces.Dict) and isinstance(schema, Mapping | None):
            if unknown := [key for key in schema or () if key not in space.spaces]:
                problem = f"is in the schema, but the space has {list(space.spaces)}"
                raise SchemaError(problem, "Correct the key.", join(path, unknown[0]))
            parts = {key: self._part(own, (schema or {}).get(key), join(path, key)) for key, own in space.items()}
            return _NestedPart(parts, is_tuple=False)
        if _batches_like(space, spaces.Tuple) and isinstance(schema, tuple | None):
            if schema is not None and len(schema) != len(space):
                problem = f"the schema has {len(schema)} members, but the space has {len(space)}"
                raise SchemaError(problem, "Correct the schema.", path)
            declared = schema or [None] * len(space)
            parts = {i: self._part(own, declared[i], join(path, f"item{i}")) for i, own in enumerate(space)}
            return _NestedPart(parts, is_tuple=True)
        if schema is None and _batches_like(space, spaces.Box):
            schema = Array(space.shape, space.dtype)
        if type(schema) is Array:
            return self._shared_part(schema)
        if schema is None:
            return self._unshared_part(space, _field_from_maxima(space, path, self._maxima))
        # A Box that the schema overrules cannot stack its values.
        return self._unshared_part(space if _batches_like(space, Space) else None, as_field(schema, path))

    def _shared_part(self, field: Field) -> _SharedPart:
        self._shared.append(part := _SharedPart(field))
        return part

    def _unshared_part(self, space: Space | None, field: Field | None) -> _UnsharedPart:
        self._unshared_count += 1
        return _UnsharedPart(space, field, self._unshared_count - 1)


class _SharedPart:
    """A part that workers write in place."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self.buffer: Batch = None

    def writer(self, site: Site, unshared: Unshared) -> native.Writer:
        if type(self.field) is Array:
            return native.array_writer(self.buffer, partial(_fit, self.field, site))
        return self.field.writer(self.buffer, site)

    def reader(self, copy: bool) -> Reader:
        buffer = self.buffer
        copied = buffer.copy if type(buffer) is np.ndarray else partial(tree_map, np.copy, buffer)
        return lambda unshared, rows: (copied() if copy else buffer) if rows is None else buffer[rows]


class _JaggedPart:
    """A whole observation that workers write in place, and in which some field has no maximum."""

    def __init__(self, field: Field, count: int, workers: int) -> None:
        slots = {"observation": repeat(field.layout(Site("observation")), count), "counters": counters_slot(workers)}
        check_memory(slots)
        arrays = carve(slots, new_memory(nbytes(slots), shared=True))
        fill(arrays, slots)
        self.heap = SharedHeap.create(arrays["counters"])
        self._field, self._buffer = field, in_heap(arrays["observation"], self.heap)

    def writer(self, site: Site, unshared: Unshared) -> native.Writer:
        return self._field.writer(self._buffer, site)

    def reader(self, copy: bool) -> Reader:
        """The entries are always copied, since each worker's lie apart from the others'."""
        buffer = self._buffer

        def read(unshared: Unshared, rows: np.ndarray | None) -> Batch:
            if rows is not None:
                return gathered(buffer[rows])
            return gathered(tree_map(np.copy, buffer) if copy else buffer)

        return read


class _UnsharedPart:
    """A part that Gymnasium batches as a tuple. It is pickled, since a field would change the types of its values.

    `field` holds its limits, if any were declared. `index` is its place in an `Unshared`.
    """

    def __init__(self, space: Space | None, field: Field | None, index: int) -> None:
        self._space, self._field, self._index = space, field, index

    def writer(self, site: Site, unshared: Unshared) -> native.Writer:
        values = unshared[self._index]
        if self._field is None:
            return values.__setitem__
        scratch = blank(self._field.layout(site), 1)
        write, read, form = self._field.writer(scratch, site), self._field.reader(scratch), space_form(self._space)
        heap = heap_of(scratch)

        def check_and_keep(column: int, value: Any) -> None:
            if heap:
                heap.rewind()
            crops_before = site.crops.total()
            write(0, value)
            values[column] = value if site.crops.total() == crops_before else form(read(0))

        return check_and_keep

    def reader(self, copy: bool) -> Reader:
        space, index = self._space, self._index
        if space is None or _batches_like(space, Space):
            return lambda unshared, rows: tuple(unshared[index])

        def batch_as_registered(unshared: Unshared, rows: np.ndarray | None) -> Batch:
            out: Batch = create_empty_array(space, len(unshared[index]))
            return concatenate(space, unshared[index], out)

        return batch_as_registered


class _NestedPart:
    """A dict or a tuple of parts."""

    def __init__(self, parts: Mapping[Any, _Part], is_tuple: bool) -> None:
        self._parts, self._is_tuple = parts, is_tuple

    def writer(self, site: Site, unshared: Unshared) -> native.Writer:
        keys = tuple(self._parts)
        sites = [site.child(f"item{key}" if self._is_tuple else key) for key in keys]
        writers = tuple(self._parts[key].writer(own, unshared) for key, own in zip(keys, sites, strict=True))
        tuple_types: set[type] = {tuple} if self._is_tuple else set()
        return native.record_writer(keys, writers, partial(_members, keys, site), tuple_types, True)

    def reader(self, copy: bool) -> Reader:
        readers = [(key, part.reader(copy)) for key, part in self._parts.items()]
        if self._is_tuple:
            return lambda unshared, rows: tuple([read(unshared, rows) for _, read in readers])
        return lambda unshared, rows: {key: read(unshared, rows) for key, read in readers}


_Part: TypeAlias = _SharedPart | _JaggedPart | _UnsharedPart | _NestedPart


def _batches_like(space: Space, kind: type[Space]) -> bool:
    return concatenate.dispatch(type(space)) is concatenate.dispatch(kind)


def _is_fixed(schema: Schema) -> bool:
    if isinstance(schema, Mapping | tuple):
        return all(map(_is_fixed, schema.values() if isinstance(schema, Mapping) else schema))
    return type(schema) is Array


def _field_from_maxima(space: Space, path: str, maxima: Mapping[str, Any]) -> Field | None:
    """The field that `maxima` give a space, or None if they say nothing about that space."""

    def field_or_problem(given: Mapping[str, Any]) -> Field | str:
        try:
            return as_field(convert_space(space, path, given))
        except SchemaError as error:
            return str(error)

    field = field_or_problem(maxima)
    if field == field_or_problem({}):
        return None
    only_overflow = field == field_or_problem({"overflow": maxima.get("overflow", "error")})
    if only_overflow and isinstance(field, Field) and has_spans(field.layout(Site())):
        return None  # there is no maximum to overflow
    return as_field(convert_space(space, path, maxima))


def _fit(field: Array, site: Site, value: Any) -> np.ndarray:
    """A field's rules, but for what Gymnasium and Stable-Baselines3 allow: any number rounds to a float, and a single
    number may come in any shape."""
    array = to_numbers(value, site)
    if array.size == 1 and all(size == 1 for size in field.shape):
        array = array.reshape(field.shape)
    if field.dtype.kind == "f" and array.dtype.kind != "c":
        array = array.astype(field.dtype, copy=False)
    return field.fit(array, site)


def _members(keys: tuple[Any, ...], site: Site, value: Any) -> tuple[Any, ...]:
    try:
        return tuple([value[key] for key in keys])
    except (LookupError, TypeError):
        raise site.error(f"got {describe(value)}, but its space has {list(keys)}", "Return every member.") from None
