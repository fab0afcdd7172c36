"""Where a vector environment's observations go: arrays into shared memory, and the rest into the step's mail."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import join, tree_map
from rlbuffers.schema import Array, Schema, as_field
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Field, Site, blank
from rlbuffers.schema.space_forms import space_form
from rlbuffers.schema.spaces import convert_space


@dataclass
class _Shared:
    """A part that workers write in place."""

    field: Field
    path: str
    node: Any = None


@dataclass
class _Mailed:
    """A part that Gymnasium batches as a tuple. Its values are pickled, since a trip through a field would change
    their types. `field` holds the limits, if any were declared."""

    space: Any
    field: Field | None
    path: str
    number: int


class Observations:
    """The batch of `count` observations. Each worker gets a copy of this object, over the same memory."""

    def __init__(self, space: Any, schema: Schema, maxima: Mapping[str, Any], padded: bool, count: int) -> None:
        self._count, self._maxima = count, maxima
        self._shared: list[_Shared] = []
        self._mailed: list[_Mailed] = []
        if padded and schema is None:
            schema = convert_space(space, "observation", maxima)
        self.schema = schema
        if padded and not _is_fixed(schema):
            self._form = self._share(as_field(schema, "observation"), "observation")
        else:
            self._form = self._plan(space, schema, "observation")
        nodes = allocate(tuple(part.field for part in self._shared), count, shared=True)
        for part, node in zip(self._shared, nodes, strict=True):
            part.node = node

    @property
    def array(self) -> Array | None:
        """The field of an observation that is one array of fixed size."""
        field = self._form.field if isinstance(self._form, _Shared) else None
        return field if type(field) is Array else None

    def _share(self, field: Field, path: str) -> _Shared:
        self._shared.append(_Shared(field, path))
        return self._shared[-1]

    def _plan(self, space: Any, schema: Schema, path: str) -> Any:
        """A nest of parts, in the form of Gymnasium's batch. What `schema` leaves out follows the space."""
        batches_as = concatenate.dispatch(type(space))
        if batches_as is concatenate.dispatch(spaces.Dict) and isinstance(schema, Mapping | None):
            if unknown := [key for key in schema or () if key not in space.spaces]:
                problem = f"is in the schema, but the space has {list(space.spaces)}"
                raise SchemaError(problem, "Correct the key.", join(path, unknown[0]))
            return {key: self._plan(part, (schema or {}).get(key), join(path, key)) for key, part in space.items()}
        if batches_as is concatenate.dispatch(spaces.Tuple) and isinstance(schema, tuple | None):
            if schema is not None and len(schema) != len(space):
                problem = f"the schema has {len(schema)} members, but the space has {len(space)}"
                raise SchemaError(problem, "Correct the schema.", path)
            parts = enumerate(zip(space, schema or [None] * len(space), strict=True))
            return tuple(self._plan(part, declared, join(path, f"item{i}")) for i, (part, declared) in parts)
        if schema is None and batches_as is concatenate.dispatch(spaces.Box):
            schema = Array(space.shape, space.dtype)
        if type(schema) is Array:
            return self._share(schema, path)
        if schema is None:
            part = _Mailed(space, self._limits(space, path), path, len(self._mailed))
        else:
            own = space if batches_as is concatenate.dispatch(spaces.Space) else None  # an overruled Box stacks nothing
            part = _Mailed(own, as_field(schema, path), path, len(self._mailed))
        self._mailed.append(part)
        return part

    def _limits(self, space: Any, path: str) -> Field | None:
        """The field that `maxima` give a space, or None if they say nothing about it."""
        outcomes: list[Any] = []
        for maxima in ({}, self._maxima):
            try:
                outcomes.append(as_field(convert_space(space, path, maxima)))
            except SchemaError as error:
                outcomes.append(str(error))
                failure = error
        if outcomes[0] == outcomes[1]:
            return None
        if isinstance(outcomes[1], str):
            raise failure
        return outcomes[1]

    def writer(self, crops: Counter[str]) -> tuple[native.Writer, list[list[Any]]]:
        """A worker's `write(column, observation)`, and the lists in which it puts each mailed part."""
        mailed: list[list[Any]] = [[None] * self._count for _ in self._mailed]

        def compile(form: Any, path: str) -> native.Writer:
            site = Site(path, crops)
            if isinstance(form, _Shared):
                if type(form.field) is Array:
                    return native.array_writer(form.node, partial(_fit, form.field, site))
                return form.field.writer(form.node, site)
            if isinstance(form, _Mailed):
                keep = mailed[form.number].__setitem__
                return keep if form.field is None else _checking(form.field, form.space, site, keep)
            named = isinstance(form, dict)
            keys = tuple(form if named else range(len(form)))
            children = tuple(compile(form[key], join(path, key if named else f"item{key}")) for key in keys)
            return native.record_writer(
                keys, children, partial(_members, keys, site), set() if named else {tuple}, True
            )

        return compile(self._form, "observation"), mailed

    def reader(self, copy: bool) -> Callable[[list[list[Any]], np.ndarray | None], Any]:
        """The caller's `read(mailed, rows)`, from the values of each mailed part. `rows` is None for all."""

        def compile(form: Any) -> Callable[..., Any]:
            if isinstance(form, _Shared):
                node = form.node
                own = node.copy if type(node) is np.ndarray else partial(tree_map, np.copy, node)
                return lambda mailed, rows: (own() if copy else node) if rows is None else node[rows]
            if isinstance(form, _Mailed):
                batch, number = _batcher(form.space), form.number
                return lambda mailed, rows: batch(mailed[number])
            if isinstance(form, dict):
                named = [(key, compile(part)) for key, part in form.items()]
                return lambda mailed, rows: {key: read(mailed, rows) for key, read in named}
            members = list(map(compile, form))
            return lambda mailed, rows: tuple([read(mailed, rows) for read in members])

        return compile(self._form)


def _is_fixed(schema: Schema) -> bool:
    if isinstance(schema, Mapping | tuple):
        return all(map(_is_fixed, schema.values() if isinstance(schema, Mapping) else schema))
    return type(schema) is Array


def _batcher(space: Any) -> Callable[[list[Any]], Any]:
    if space is None or concatenate.dispatch(type(space)) is concatenate.dispatch(spaces.Space):
        return tuple
    empty: Any = partial(create_empty_array, space)
    return lambda values: concatenate(space, values, empty(len(values)))  # as the user has registered it


def _fit(field: Array, site: Site, value: Any) -> np.ndarray:
    """A field's rules, but for what Gymnasium and Stable-Baselines3 allow: any number rounds to a float, and a single
    one may come in any shape."""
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


def _checking(field: Field, space: Any, site: Site, keep: native.Writer) -> native.Writer:
    """`keep` for values that fit `field`. One that it crops is kept as cropped."""
    node = blank(field.layout(site), 1)
    write, read, form = field.writer(node, site), field.reader(node), space_form(space)

    def check(column: int, value: Any) -> None:
        before = site.crops.total()
        write(0, value)
        keep(column, value if site.crops.total() == before else form(read(0)))

    return check
