"""What a user's view may write to a field with no maximum.

While a view fills a batch, such a field holds only addresses in the table's heap. So it can take rows that the table
holds, and no others.
"""

from __future__ import annotations

from typing import Any

from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree
from rlbuffers.core.varying import Jagged
from rlbuffers.schema.heap import Heap, Spans, has_spans


class _StoredRowsOnly:
    """The binding of such a field, through which `data.field[index] = rows` goes."""

    def __init__(self, field: Any) -> None:
        self.field = field

    def write(self, node: Spans, index: Any, value: Any) -> None:
        rows: Any = value._scattered if isinstance(value, Jagged) else value
        is_stored = isinstance(rows, Spans) and rows.heap is node.heap and rows.is_current
        if not (is_stored and rows._binding.field == self.field):
            raise SchemaError(
                f"got {describe(value)} from the view, but has no maximum",
                "Assign it rows of a like field from steps.get, or give it a maximum.",
                node.entry.path,
            )
        node.length[index], node.start[index] = rows.length, rows.start

    def write_member(self, node: Spans, name: str, value: Any) -> None:
        self.write(node, ..., value)


def taking_stored_rows(data: ArrayTree, heap: Heap) -> ArrayTree:
    """The same arrays for a view to fill. A nest with such a field in it is assigned to member by member."""
    if isinstance(data, Spans):
        assert data._binding is not None
        return data._with(heap=heap, _binding=_StoredRowsOnly(data._binding.field))
    if not isinstance(data, NamedArrayTuple) or not has_spans(data):
        return data
    node = data._like(taking_stored_rows(member, heap) for member in data)
    node.__dict__.pop("_binding", None)
    return node
