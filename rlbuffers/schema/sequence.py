"""`Sequence`: a list of any schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.checks import switched_on
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, as_numpy, leaves, merge_axes, tree_map
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema.arrays import Array, Ragged, as_jagged, as_padded, batch_array, declares_axes, naming_the_row
from rlbuffers.schema.binding import bind, checked_lengths, plain
from rlbuffers.schema.field import Field, Schema, Site, columns_of, fills, limit_of, maximum_argument, overflow_argument
from rlbuffers.schema.heap import Spans, blank, heap_of
from rlbuffers.schema.record import Record, as_field, extent_of
from rlbuffers.schema.slots import COUNT


class Sequence(Field):
    """A list of values of any schema. In a buffer it is a `Padded`, whose `values` are `item` [..., max_length].

    Args:
        item: the schema of one entry.
        max_length: the longest list. With None there is no maximum, and in a buffer the field is a `Jagged`.
        stack: values come and go as `item` with one more leading axis, instead of as a list: an array, or a dict or
            tuple of arrays.
        overflow: what happens to a longer list: "error", or "crop".

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate(rb.Sequence({"id": rb.Array((), "int64")}, 3), 1)
    >>> buffer[0] = [{"id": 7}, {"id": 8}]
    >>> buffer.values.id.tolist(), buffer.length.tolist()
    ([[7, 8, 0]], [2])
    """

    def __init__(
        self, item: Schema, max_length: int | None = None, *, stack: bool = False, overflow: str = "error"
    ) -> None:
        self.item, self.max_length = item, maximum_argument("max_length", max_length)
        self.stack, self.overflow = switched_on("stack", stack), overflow_argument(overflow)
        self.field = as_field(item, "item")
        self._extent = self._extent.with_part(extent_of(self.field))
        self._item_layout = self.field.layout(Site())
        if not leaves(self._item_layout):
            fix = "Give it at least one field; rb.Array((0,)) takes no memory."
            raise SchemaError("an item, a node or an edge holds no array", fix)
        self._columns = _as_columns(self.field, self.max_length, self.overflow)

    def layout(self, site: Site) -> Padded | Spans:
        if self.max_length is None:
            return bind(Spans.layout(self.field.layout(site), site.path), self, site)
        values = tree_map(lambda slot: slot.repeated(self.max_length), self.field.layout(site))
        return bind(Padded(values, COUNT), self, site)

    def writer(self, node: Padded | Spans, site: Site) -> native.Writer:
        length_site, item_site = _named_limit(site), site.limited_by("max_shape")
        if isinstance(self._columns, Ragged):
            return self._columns.writer(node, length_site)
        rows = (_HeapRows if isinstance(node, Spans) else _PaddedRows)(self.field, node, item_site)
        write_columns, width = self._column_writer(node, length_site), limit_of(self.max_length)

        def write(row: int, value: Any) -> None:
            stacked = type(value) is not list and self._is_stacked(value := plain(value, site))
            if stacked and write_columns:
                write_columns(row, value)
                return
            if not (stacked or type(value) is list or has_length(value)):
                raise site.error(f"got {describe(value)}, but the field holds a list", "Give a list or tuple.")
            count = batch_size(self.field, value, site) if stacked else len(value)
            if count > width:
                length_site.overflow(f"{count} items", width, self.overflow == "crop")
                value = take_rows(self.field, value, np.arange(width), site) if stacked else value[:width]
                count = width
            first = rows.begin(row, count)
            try:
                if stacked:
                    self.field.assign(rows.items[first : first + count], count, value, item_site)
                else:
                    for place, item in enumerate(value, first):
                        rows.write_item(place, item)
            except SchemaError as error:
                error.row = None  # it counts items, which would be taken for rows
                raise
            rows.finish(row, count)

        return write

    def _is_stacked(self, value: Any) -> bool:
        if not isinstance(self.field, Record):
            return False
        as_tuple = self.stack and self.field.positional and isinstance(value, tuple)
        return as_tuple or isinstance(value, Mapping | NamedArrayTuple)

    def _column_writer(self, node: Padded | Spans, site: Site) -> native.Writer | None:
        """A stack of records of arrays is a record of ragged arrays whose lengths agree."""
        if self._columns is None or self.overflow == "crop":  # a crop counts once, not once for each member
            return None
        if isinstance(node, Spans):
            return self._columns.writer(node.columns(), site)
        columns = leaves(node.values)
        lengths = np.zeros((len(columns), len(node.length)), np.int32)
        pairs = iter(zip(columns, lengths, strict=True))
        ragged = tree_map(lambda _: Padded(*next(pairs)), node.values)
        write_all = self._columns.writer(ragged, site)

        def write(row: int, value: Any) -> None:
            write_all(row, value)
            counts = lengths[:, row].tolist()
            if min(counts) != max(counts):
                raise site.error(f"got members with {counts} rows", "Give each member one row for each item.")
            node.length[row] = counts[0]

        return write

    def read(self, node: Padded | Spans | Jagged) -> Any:
        count = int(node.length)
        items = node.values[:count]
        return _stacked(self.field, items, count) if self.stack else _listed(self.field, items, count)

    def reader(self, node: Padded | Spans) -> Callable[[int], Any]:
        if not isinstance(self._columns, Ragged):
            return super().reader(node)
        read = self._columns.reader(node)
        return read if self.stack else lambda row: list(read(row))

    def assign_columns(self, node: Padded | Spans, count: int, batch: Any, site: Site) -> None:
        length_site = _named_limit(site)
        if isinstance(self._columns, Ragged):
            self._columns.assign_columns(node, count, batch, length_site)
            return
        has_other_axes = declares_axes(batch) and batch.axes != (0,)
        if isinstance(node, Spans) and not has_other_axes and (rows := as_jagged(batch, count, site)) is not None:
            entries = node.blank_entries(total := int(rows.offsets[-1]))
            with naming_the_row(rows):
                self.field.assign(entries, total, rows.values, site.limited_by("max_shape"))
            node.put(entries, rows.length)
            return
        batch, width = as_padded(batch, count, site), limit_of(self.max_length)
        columns = columns_of(batch, "values", "length")
        if columns is None or has_other_axes:
            fix = "Give a Padded or a Jagged of items, or a list of lists."
            raise site.error(f"got {describe(batch)} as a batch", fix)
        values, length = tree_map(as_numpy, columns[0]), batch_array(columns[1], count, site)
        if length.ndim != 1:
            raise site.error(f"got a length of shape {length.shape}", "Give one length for each row.")
        sizes = checked_lengths(Padded(values, length), site)[:, 0]
        for row in np.flatnonzero(sizes > width).tolist():
            length_site.overflow(f"{sizes[row]} items", width, self.overflow == "crop", row)
        node.length[...] = np.minimum(sizes, width)
        real = np.nonzero(node.mask)
        items = tree_map(lambda leaf: leaf[real], values)
        assign_at(self.field, node.values, real, items, site.limited_by("max_shape"))


class _PaddedRows:
    """Where the items of a row with a maximum go: straight to their places in the node."""

    def __init__(self, item: Field, node: Any, site: Site) -> None:
        self.items, self._length, (self._width,) = merge_axes(node.values), node.length, node.widths
        self.write_item, self._tails = item.writer(self.items, site), fills(node.values, item.layout(site))

    def begin(self, row: int, count: int) -> int:
        """The place among `items` of the row's first."""
        return row * self._width

    def finish(self, row: int, count: int) -> None:
        self._length[row] = count
        for array, fill in self._tails:
            array[row, count:] = fill


class _HeapRows:
    """The same without a maximum: the items are checked in room that grows as needed, and then go to the heap."""

    def __init__(self, item: Field, node: Any, site: Site) -> None:
        self._item, self._node, self._site, self._room = item, node, site, -1
        self._length, self._write_columns = node.length, node.column_writers()

    def begin(self, row: int, count: int) -> int:
        if count > self._room:
            self._room = max(count, 2 * self._room)
            self.items = self._node.blank_entries(self._room)
            self.write_item, self._columns = self._item.writer(self.items, self._site), leaves(self.items)
        return 0

    def finish(self, row: int, count: int) -> None:
        self._length[row] = count
        if count:
            for write, column in zip(self._write_columns, self._columns, strict=True):
                write(row, column[:count])


def assign_at(field: Field, node: ArrayTree, places: tuple[np.ndarray, ...], batch: Any, site: Site) -> None:
    """Write `batch` to `places` of the node, and empty the rest. Only what is kept is checked."""
    layout, count = field.layout(site), len(places[0])
    checked = blank(layout, count, heap_of(node))
    try:
        field.assign(checked, count, batch, site)
    except SchemaError as error:
        error.row = None if error.row is None else int(places[0][error.row])
        raise
    for (array, fill), rows in zip(fills(node, layout), leaves(checked), strict=True):
        array[...] = fill
        array[places] = rows


def has_length(value: Any) -> bool:
    """Whether `value` is a list, a tuple or an array with an axis, and not a record."""
    if isinstance(value, list | tuple):
        return not isinstance(value, NamedArrayTuple)
    return (hasattr(value, "dtype") or isinstance(value, Jagged)) and bool(getattr(value, "ndim", 0))


def row_by_row(batch: Any, count: int, site: Site) -> list[Any]:
    """A padded batch, an array or a list, as a list of `count` values without their padding."""
    if batch is None:
        return [None] * count
    if not isinstance(batch, Padded) and (columns := columns_of(batch, "values", "length")):
        batch = Padded(columns[0], batch_array(columns[1], count, site))
    rows = plain(batch, site)
    if not has_length(rows) or len(rows) != count:
        raise site.error(f"got {describe(batch)} as a batch of {count}", "Give one value for each row.")
    return list(rows)


def batch_size(field: Field, batch: Any, site: Site) -> int:
    """How many rows a batch of `field` has, refused unless all its members agree."""
    sizes: list[int] = []
    _map_columns(
        lambda column: sizes.append(column.shape[0] if isinstance(column, Jagged) else len(column)), field, batch, site
    )
    if len(set(sizes)) > 1:
        raise site.error(f"got members with {sizes} rows", "Give each member one row for each item.")
    return sizes[0] if sizes else 0


def check_batch_size(field: Field, batch: Any, count: int, site: Site) -> None:
    if leaves(field.layout(site)) and batch is not None and (size := batch_size(field, batch, site)) != count:
        raise site.error(f"got {size} rows as a batch of {count}", "Give one value for each row.")


def take_rows(field: Field, batch: Any, rows: np.ndarray, site: Site) -> Any:
    """Some rows of a batch of `field`, in the form that it came in."""

    def take(column: Any) -> Any:
        return [column[row] for row in rows.tolist()] if isinstance(column, list | tuple) else as_numpy(column)[rows]

    return _map_columns(take, field, batch, site)


def _map_columns(function: Callable[[Any], Any], field: Field, batch: Any, site: Site) -> Any:
    """`function` of each list or array whose entries are the rows of a batch."""

    def checked(column: Any) -> Any:
        if not has_length(column):
            raise site.error(f"got {describe(column)}", "Give a list or an array, with one row for each item.")
        return function(column)

    if field.is_rows(batch):
        return checked(batch)
    if isinstance(field, Record) and batch is not None:
        members = zip(field.names, field.fields, field.split(batch, site), strict=True)
        return field.join([_map_columns(function, f, member, site.child(name)) for name, f, member in members])
    return tree_map(checked, batch, stop=list)


def _named_limit(site: Site) -> Site:
    return site.limited_by("max_length") if site.limit == "max_shape" else site


def _as_columns(item: Field, width: int | None, overflow: str) -> Field | None:
    """The field that a stack of `item` fits, if `item` has only fixed-size arrays."""
    if type(item) is Array:
        return Ragged((width, *item.shape), item.dtype, overflow=overflow)
    if isinstance(item, Record):
        members = [_as_columns(member, width, overflow) for member in item.fields]
        return None if any(member is None for member in members) else Record(item.join(members))
    return None


def _listed(field: Field, items: Any, count: int) -> list[Any]:
    if type(field) is Array:
        return list(items.copy())
    return [field.read(None if items is None else items[i]) for i in range(count)]


def _stacked(field: Field, items: Any, count: int) -> Any:
    if type(field) is Array:
        return items.copy()
    if isinstance(field, Record):
        return field.join([_stacked(f, child, count) for f, child in zip(field.fields, items, strict=True)])
    return _listed(field, items, count)
