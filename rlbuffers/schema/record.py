"""Dicts and tuples of schemas, as fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rlbuffers import native
from rlbuffers.core.arraytuple import NamedArrayTuple, namedarraytuple
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import is_named, join, leaves, named_as_dict
from rlbuffers.core.varying import Padded
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.binding import bind, plain
from rlbuffers.schema.field import Field, Schema, Site, row_of
from rlbuffers.schema.heap import blank
from rlbuffers.schema.limits import MAX_DEPTH, MAX_FIELDS, Extent, too_deep, too_many


class Nothing(Field):
    """The schema `None`: it takes no memory, and is None in a buffer."""

    optional = True

    def layout(self, site: Site) -> None:
        return None

    def writer(self, node: None, site: Site) -> native.Writer:
        return lambda _, value: self.assign_columns(node, 1, value, site)

    def read(self, node: None) -> None:
        return None

    def assign_columns(self, node: None, count: int, batch: Any, site: Site) -> None:
        if batch is not None and not site.lenient:
            raise site.error(f"got {describe(batch)}, but the schema has none", "Declare it in the schema.")


class Record(Field):
    """Named members. A tuple's are called `item0`, `item1` and so on, and come back as a tuple."""

    def __init__(self, members: Mapping[Any, Schema] | tuple[Schema, ...], path: str = "", level: int = 1) -> None:
        if len(members) > MAX_FIELDS:
            raise too_many(path)
        members = named_as_dict(members)
        self.members, self.positional = members, isinstance(members, tuple)
        named = members if isinstance(members, Mapping) else {f"item{i}": m for i, m in enumerate(members)}
        self.keys, self.names = tuple(named), tuple(map(str, named))
        if not all(isinstance(key, str | int) for key in self.keys) or len(set(self.names)) < len(named):
            raise SchemaError(f"got the keys {list(self.keys)}", "Use distinct strings or integers.", path)
        fields = []
        for key, member in named.items():  # counting as it goes, since a small schema may repeat one part many times
            fields.append(as_field(member, join(path, key), level + 1))
            self._extent = self._extent.with_part(extent_of(fields[-1]), path)
        self.fields = tuple(fields)

    def config(self) -> dict[str, Any]:
        return {"members": self.members}

    def layout(self, site: Site) -> NamedArrayTuple:
        children = (field.layout(site.child(name)) for name, field in self._named())
        return bind(namedarraytuple("Buffer", self.names)(*children), self, site)

    def writer(self, node: NamedArrayTuple, site: Site) -> native.Writer:
        children = tuple(
            field.writer(child, site.child(name)) for (name, field), child in zip(self._named(), node, strict=True)
        )
        ordered_types: set[type] = {tuple} if self.positional else set()

        def split(value: Any) -> tuple[Any, ...]:
            if getattr(value, "_fields", None) == self.names and not isinstance(value, NamedArrayTuple):
                ordered_types.add(type(value))
            return self.split(plain(value, site), site)

        return native.record_writer(self.keys, children, split, ordered_types, site.lenient)

    def split(self, value: Any, site: Site) -> tuple[Any, ...]:
        """The members of a value or a batch, in the order of `keys`."""
        if getattr(value, "_fields", None) == self.names and is_named(value) and not isinstance(value, Padded):
            return tuple(value)
        if self.positional and isinstance(value, tuple | list) and not isinstance(value, NamedArrayTuple):
            if len(value) != len(self.keys):
                raise site.error(
                    f"got {len(value)} members, but the schema's tuple has {len(self.keys)}",
                    "Correct the value or the schema.",
                )
            return tuple(value)
        if is_named(value) and not isinstance(value, Padded):
            keys = dict(zip(self.names, self.keys, strict=True))
            value = {keys.get(name, name): part for name, part in zip(value._fields, value, strict=True)}
        elif value is None and (site.lenient or not self.keys):
            value = {}
        if not isinstance(value, Mapping):
            wanted = f"tuple of {len(self.keys)}" if self.positional else f"dict of {list(self.keys)}"
            raise site.error(f"got {describe(value)}, but the schema has a {wanted}", "Correct either one.")
        for key, field in zip(self.keys, self.fields, strict=True):
            if key not in value and not getattr(field, "optional", False):
                raise site.child(key).error(
                    f"is missing; the keys that came are {list(value)}",
                    "Supply it, or wrap its field in Maybe.",
                )
        if not site.lenient and (extra := [key for key in value if key not in self.keys]):
            raise site.child(extra[0]).error(
                f"is not in the schema, which has {list(self.keys)}",
                "Declare it, or leave it out of the value.",
            )
        return tuple(value.get(key) for key in self.keys)

    def join(self, members: list[Any]) -> Any:
        """The inverse of `split`."""
        return tuple(members) if self.positional else dict(zip(self.keys, members, strict=True))

    def read(self, node: NamedArrayTuple) -> Any:
        return self.join([field.read(child) for field, child in zip(self.fields, node, strict=True)])

    def reader(self, node: NamedArrayTuple) -> Callable[[int], Any]:
        readers = [field.reader(child) for field, child in zip(self.fields, node, strict=True)]
        return lambda row: self.join([read(row) for read in readers])

    def is_rows(self, batch: Any) -> bool:
        return super().is_rows(batch) and not (self.positional and isinstance(batch, tuple))

    def assign_columns(self, node: NamedArrayTuple, count: int, batch: Any, site: Site) -> None:
        for (name, field), child, column in zip(self._named(), node, self.split(batch, site), strict=True):
            field.assign(child, count, column, site.child(name))

    def value_filled_with(self, number: Any, site: Site) -> Any:
        """The value that `buffer[index] = number` stands for: the number in every array; 0 empties the rest."""
        members = []
        for name, field in self._named():
            layout = field.layout(site)
            if isinstance(field, Record):
                members.append(field.value_filled_with(number, site.child(name)))
            elif isinstance(field, Array):
                members.append(blank(layout, 1)[0] + Array((), field.dtype).fit(number, site.child(name)))
            elif number == 0 or not leaves(layout):
                members.append(field.read(row_of(blank(layout, 1), 0)))
            else:
                raise site.child(name).error(f"got {describe(number)}", "Only 0 empties a field of varying size.")
        return self.join(members)

    def member_record(self, name: str) -> Record:
        """The record of one member."""
        place = self.names.index(name)
        return Record({self.keys[place]: self.fields[place]})

    def _named(self) -> zip[tuple[str, Field]]:
        return zip(self.names, self.fields, strict=True)


def extent_of(field: Field) -> Extent:
    """A custom field is as large as its storage, which it may set at any time."""
    try:
        return extent_of(stored) if (stored := getattr(field, "_stored", None)) else field._extent
    except RecursionError:
        raise too_deep(type(field).__name__) from None


def as_field(schema: Schema, path: str = "", level: int = 1) -> Field:
    """Any schema as one field. `level` says how deep it lies."""
    if level > MAX_DEPTH:
        raise too_deep(path)
    if isinstance(schema, Field):
        return schema
    if schema is None:
        return Nothing()
    if isinstance(schema, tuple) or (isinstance(schema, Mapping) and not hasattr(schema, "sample")):
        return Record(schema, path, level)
    fix = "Convert it with rb.schema_from_space." if hasattr(schema, "sample") else "Use rb.Array, for one."
    raise SchemaError(f"got {describe(schema)}, but a schema is a field, or a dict or tuple of schemas", fix, path)
