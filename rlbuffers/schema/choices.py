"""`Maybe` and `OneOf`: fields that hold one of several things."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.core.arraytuple import NamedArrayTuple, namedarraytuple
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.binding import bind, plain
from rlbuffers.schema.field import Field, Schema, Site, columns_of, fills
from rlbuffers.schema.record import Record, as_field, extent_of
from rlbuffers.schema.sequence import assign_at, check_batch_size, take_rows
from rlbuffers.schema.slots import COUNT, Slot


class Maybe(Field):
    """None, or a value of `item`; in a dict it may be left out. A buffer has `values`, and a bool `present` [...].

    Args:
        item: the schema of the value, where there is one.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate(rb.Maybe(rb.Array((), "int64")), 2)
    >>> buffer[:] = [None, 5]
    >>> buffer.values.tolist(), buffer.present.tolist()
    ([0, 5], [False, True])
    """

    optional = True

    def __init__(self, item: Schema) -> None:
        self.item, self.field = item, as_field(item, "item")
        self._extent = self._extent.with_part(extent_of(self.field))

    def layout(self, site: Site) -> NamedArrayTuple:
        node = namedarraytuple("Maybe", "values present")(self.field.layout(site), Slot((), np.dtype(bool)))
        return bind(node, self, site)

    def writer(self, node: NamedArrayTuple, site: Site) -> native.Writer:
        write_item, present = self.field.writer(node.values, site), node.present
        empty = fills(node.values, self.field.layout(site))

        def write(row: int, value: Any) -> None:
            value = plain(value, site)
            if value is None:
                for array, fill in empty:
                    array[row] = fill
            else:
                write_item(row, value)
            present[row] = value is not None

        return write

    def read(self, node: NamedArrayTuple) -> Any:
        return self.field.read(node.values) if node.present else None

    def is_rows(self, batch: Any) -> bool:
        return self.field.is_rows(batch)

    def assign_columns(self, node: NamedArrayTuple, count: int, batch: Any, site: Site) -> None:
        columns = columns_of(batch, "values", "present")
        if batch is None:
            self.assign(node, count, [None] * count, site)
        elif columns is None:
            self.field.assign(node.values, count, batch, site)
            node.present[...] = True
        else:
            values, present = columns
            Array((), bool).assign(node.present, count, present, site.child("present"))
            _assign_where(self.field, node.values, node.present, values, site)


class OneOf(Field):
    """A pair `(index, value)`, where the value fits `items[index]`. A buffer has `values`, and an int32 `which` [...].

    `values` has a member for each item, `item0` and so on. The members that were not chosen are empty.

    Args:
        items: the schema of each alternative.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate(rb.OneOf(rb.Array((), "int64"), rb.Text(8)), 2)
    >>> buffer[:] = [(0, 5), (1, "five")]
    >>> buffer.which.tolist(), rb.unpad(buffer[1])
    ([0, 1], (1, 'five'))
    """

    def __init__(self, *items: Schema) -> None:
        if not items:
            raise SchemaError("got no items", "Give at least one schema.", "OneOf")
        self.items, self.options = items, Record(items)
        self._extent = self.options._extent

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Field:
        others = {key: value for key, value in config.items() if key != "items"}
        return cls(*config.get("items", ()), **others)

    def layout(self, site: Site) -> NamedArrayTuple:
        return bind(namedarraytuple("OneOf", "values which")(self.options.layout(site), COUNT), self, site)

    def writer(self, node: NamedArrayTuple, site: Site) -> native.Writer:
        options = zip(self.options.names, self.options.fields, node.values, strict=True)
        writers = [field.writer(child, site.child(name)) for name, field, child in options]
        empty, which = fills(node.values, self.options.layout(site)), node.which

        def write(row: int, value: Any) -> None:
            value = plain(value, site)
            if not isinstance(value, tuple | list) or isinstance(value, NamedArrayTuple) or len(value) != 2:
                raise site.error(f"got {describe(value)}", "Give a pair: (index, value).")
            index = self._checked(Array((), "int32").fit(value[0], site.child("which")), site)
            for array, fill in empty:
                array[row] = fill
            writers[index](row, value[1])
            which[row] = index

        return write

    def read(self, node: NamedArrayTuple) -> tuple[int, Any]:
        index = int(node.which)
        return index, self.options.fields[index].read(tuple(node.values)[index])

    def assign_columns(self, node: NamedArrayTuple, count: int, batch: Any, site: Site) -> None:
        columns = columns_of(batch, "values", "which")
        if columns is None:
            raise site.error(
                f"got {describe(batch)} as a batch",
                "Give a list of pairs, or a dict of `values` and `which`.",
            )
        alternatives, which = columns
        Array((), "int32").assign(node.which, count, which, site.child("which"))
        for row in np.flatnonzero((node.which < 0) | (node.which >= len(self.items))).tolist():
            self._checked(node.which[row], site, row)
        options = zip(self.options.fields, node.values, self.options.split(alternatives, site), strict=True)
        for index, (field, child, values) in enumerate(options):
            _assign_where(field, child, node.which == index, values, site.child(f"item{index}"))

    def _checked(self, index: Any, site: Site, row: int | None = None) -> int:
        if not 0 <= index < len(self.items):
            raise site.error(f"got the index {index}", f"Give one from 0 to {len(self.items) - 1}.", row)
        return int(index)


def _assign_where(field: Field, node: ArrayTree, chosen: np.ndarray, batch: Any, site: Site) -> None:
    rows = np.flatnonzero(chosen)
    check_batch_size(field, batch, len(chosen), site)
    assign_at(field, node, (rows,), [None] * len(rows) if batch is None else take_rows(field, batch, rows, site), site)
