"""Checking the fields that `update` is given, and turning them into columns, before a table is changed."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, is_named, leaves, tree_map
from rlbuffers.replay.storage.packing import padded_columns
from rlbuffers.replay.storage.validate import Validator, as_numbers
from rlbuffers.schema.field import Field, Site
from rlbuffers.schema.heap import has_spans
from rlbuffers.schema.record import Record


class UpdateValidator:
    """Takes any part of a value of `field`, but for the members named in `read_only`."""

    def __init__(self, field: Field, site: Site, read_only: Container[str] = ()) -> None:
        self._field, self._site, self._read_only, layout = field, site, read_only, field.layout(site)
        self._width, self._varies = len(leaves(layout)), bool(has_spans(layout) or padded_columns(layout))
        self._validator = Validator(field, site)
        self._members: dict[str, tuple[int, UpdateValidator]] = {}  # with the number of each one's first column
        first = 0
        for name, member in zip(field.names, field.fields, strict=True) if isinstance(field, Record) else ():
            self._members[name] = first, (validator := UpdateValidator(member, site.child(name)))
            first += validator._width

    def columns(self, shape: tuple[int, ...], fields: Mapping[Any, ArrayTree]) -> dict[int, np.ndarray]:
        """The columns [n, ...] of `fields`, by their number. Each array begins with the keys' `shape`, of size n."""
        columns: dict[int, np.ndarray] = {}
        for key, value in fields.items():
            site = self._site.child(name := str(key))
            if name in self._read_only:
                fix = (
                    "Steps share observations, and episodes follow from rewards and flags. Declare a field of your own."
                )
                raise site.error("cannot be updated", fix)
            if name not in self._members:
                raise site.error(f"is not in the schema, which has {list(self._members)}", "Name stored fields.")
            first, member = self._members[name]
            columns.update((first + number, column) for number, column in member._numbered(shape, value))
        return columns

    def _numbered(self, shape: tuple[int, ...], value: ArrayTree) -> Iterator[tuple[int, np.ndarray]]:
        if isinstance(field := self._field, Record) and not (shape and field.is_rows(value)):
            if is_named(value):
                value = dict(zip(value._fields, value, strict=True))
            elif not isinstance(value, Mapping):
                value = dict(zip(field.names, field.split(value, self._site), strict=True))
            return iter(self.columns(shape, value).items())
        if self._varies:
            raise self._site.error("varies in size, so it cannot be updated", "Declare it as an Array.")
        if len(shape) != 1:
            value = tree_map(lambda array: self._flat(shape, array), value, stop=list) if shape else [value]
        return enumerate(self._validator.columns(value, math.prod(shape)))

    def _flat(self, shape: tuple[int, ...], value: Any) -> np.ndarray:
        if (array := as_numbers(value)) is None or array.shape[: len(shape)] != shape:
            raise self._site.error(f"got {describe(value)}", f"Give arrays that begin with the keys' shape, {shape}.")
        return array.reshape(math.prod(shape), *array.shape[len(shape) :])
