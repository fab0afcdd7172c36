"""`PerAgent`: any schema, with one more leading axis."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlbuffers import native
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, as_numpy, merge_axes, tree_map
from rlbuffers.schema.binding import plain
from rlbuffers.schema.field import Field, Schema, Site, fills, row_of, size_argument
from rlbuffers.schema.record import as_field, extent_of
from rlbuffers.schema.sequence import has_length
from rlbuffers.schema.slots import Layout


class PerAgent(Field):
    """A list with a value for each agent, where None leaves a slot empty. In a buffer it is `item` [..., count].

    Args:
        item: the schema of one agent's value.
        count: how many agent slots there are.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate({"position": rb.PerAgent(rb.Array((2,), "int64"), 3)}, 1)
    >>> buffer[0] = {"position": [[1, 2], None, [5, 6]]}
    >>> buffer.position.tolist()
    [[[1, 2], [0, 0], [5, 6]]]
    """

    def __init__(self, item: Schema, count: int) -> None:
        self.item, self.count, self.field = item, size_argument("count", count, 1), as_field(item, "item")
        self._extent = self._extent.with_part(extent_of(self.field))

    def layout(self, site: Site) -> Layout:
        return tree_map(lambda slot: slot.repeated(self.count), self.field.layout(site))

    def writer(self, node: ArrayTree, site: Site) -> native.Writer:
        slots, count = merge_axes(node), self.count
        write_item, empty = self.field.writer(slots, site), fills(slots, self.field.layout(site))

        def write(row: int, value: Any) -> None:
            value = plain(value, site)
            if not has_length(value) or len(value) != count:
                raise site.error(f"got {describe(value)}", f"Give a value for each of the {count} agents.")
            for slot, item in enumerate(value):
                if item is None:
                    for array, fill in empty:
                        array[row * count + slot] = fill
                    continue
                try:
                    write_item(row * count + slot, item)
                except SchemaError as error:
                    error.problem += f" in agent slot {slot}"
                    raise

        return write

    def read(self, node: ArrayTree) -> list[Any]:
        return [self.field.read(row_of(node, slot)) for slot in range(self.count)]

    def is_rows(self, batch: Any) -> bool:
        return self.field.is_rows(batch)

    def assign_columns(self, node: ArrayTree, count: int, batch: Any, site: Site) -> None:
        def merged(leaf: Any) -> Any:
            if not hasattr(leaf, "shape") or tuple(leaf.shape[:2]) != (count, self.count):
                fix = "Give a value for each environment and each agent slot, along the first two axes."
                raise site.error(f"got {describe(leaf)} for {count} rows of {self.count} agents", fix)
            return merge_axes(as_numpy(leaf))

        rows = tree_map(merged, batch, stop=list)
        with self._errors_by_agent_slot():
            self.field.assign(merge_axes(node), count * self.count, rows, site)

    @contextmanager
    def _errors_by_agent_slot(self) -> Iterator[None]:
        try:
            yield
        except SchemaError as error:
            if error.row is not None:
                error.row, slot = divmod(error.row, self.count)
                error.problem += f" in agent slot {slot}"
            raise
