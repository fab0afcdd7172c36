"""The fields with no maximum among a table's columns.

In a record such a field is two columns, `length` and `start`, and its entries lie in the table's ring of bytes. So a
view moves only addresses, and a draw gathers the entries once, at its end. An address means nothing outside its own
heap. So in rows that are on their way in, or are compared or saved, a `Jagged` takes the place of each `start` column.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.core.tree import ArrayTree, Columns, leaves, named_leaves, tree_map, with_leaves
from rlbuffers.core.varying import Jagged, offsets_of
from rlbuffers.schema.heap import Heap, Spans
from rlbuffers.schema.slots import Layout


class JaggedField(NamedTuple):
    column: int  # of `start`; the column before it is `length`
    spans: Spans  # the field's layout
    inner: JaggedColumns  # of one entry


class JaggedColumns:
    """The fields with no maximum of one layout. It is false if there are none."""

    def __init__(self, layout: Layout) -> None:
        self._layout, count = layout, 0
        self.fields: list[JaggedField] = []
        for _, node in named_leaves(layout, stop=Spans):
            count += len(leaves(node))
            if isinstance(node, Spans):
                self.fields.append(JaggedField(count - 1, node, JaggedColumns(node.entry.layout)))

    def __bool__(self) -> bool:
        return bool(self.fields)

    def with_entries(self, columns: Columns, heap: Heap) -> Columns:
        """The columns with a `Jagged` for each `start`. Each reads `heap` when its values are first used."""
        result: list[Any] = list(columns)
        for column, spans, _ in self.fields:
            rows = spans._like(columns[column - 1 : column + 1])._with(heap=heap)
            result[column] = Jagged._over(rows, spans._binding)
        return result

    def as_batch(self, columns: Columns) -> ArrayTree:
        """The inverse of `columns_with_entries`."""
        nest = with_leaves(self._layout, columns)
        return tree_map(lambda node: node.start if isinstance(node, Spans) else node, nest, stop=Spans)

    def sizes(self, columns: Columns, count: int) -> np.ndarray:
        """Int64 [count]: the bytes that each row's entries take."""
        total = np.zeros(count, np.int64)
        for field in self.fields:
            total += _by_row(_field_sizes(field, columns[field.column])[0], count).sum(axis=1)
        return total

    def largest(self, columns: Columns) -> tuple[int, str]:
        """The bytes and the path of the field that takes the most."""
        sizes = ((int(_field_sizes(f, columns[f.column])[0].sum()), f.spans.entry.path) for f in self.fields)
        return max(sizes, default=(0, ""))

    def write(self, ring: np.ndarray, addresses: np.ndarray, columns: Columns) -> Columns:
        """Copy each row's entries to the ring, from its place in `addresses` [n] on. Returns the records' columns."""
        result = list(columns)
        for field in self.fields:
            rows: Any = columns[field.column]
            sizes, inner_offsets = _field_sizes(field, rows)
            sizes = _by_row(sizes, len(addresses))
            begins = (addresses[:, None] + sizes.cumsum(axis=1) - sizes).reshape(-1)
            addresses = addresses + sizes.sum(axis=1)

            # A row has a run for each column of its entries, and then the entries of any fields within those.
            length = np.ascontiguousarray(rows.length, np.int32).reshape(-1)
            bounds = begins[:, None] + length[:, None] * offsets_of(np.array(field.spans.entry.bytes))
            start, entries = bounds[:, :-1].copy(), columns_with_entries(rows.values)
            if inner_offsets is not None:
                shifts = bounds[:, -1] - inner_offsets[rows.offsets[:-1]]
                entries = field.inner.write(ring, shifts.repeat(length) + inner_offsets[:-1], entries)
            for place, column in enumerate(entries):
                native.move_spans(np.ascontiguousarray(column), [ring], length, start, place, True)
            result[field.column] = start.reshape(*rows.shape, len(entries))
        return result


def columns_with_entries(batch: ArrayTree) -> list[Any]:
    """The columns of a batch in the form that users get: for each `Jagged`, its length and then itself."""
    return [part for leaf in leaves(batch) for part in ((leaf.length, leaf) if isinstance(leaf, Jagged) else (leaf,))]


def mark_unequal(marks: np.ndarray, ours: Any, theirs: Any) -> None:
    """Set the bool `marks` [n] where a row of two columns differs in any bit. A column may be a `Jagged`."""
    if not isinstance(ours, Jagged):
        native.mark_unequal(marks, ours, theirs)
        return
    differs = ours.length != theirs.length
    ours, theirs = ours[alike := ~differs], theirs[alike]
    entries = np.zeros(ours.offsets[-1], bool)
    for one, other in zip(leaves(ours.values), leaves(theirs.values), strict=True):
        mark_unequal(entries, one, other)
    differs[alike] = np.diff(offsets_of(entries)[ours.offsets]) > 0
    marks |= _by_row(differs, len(marks)).any(axis=1)


def row_bytes(column: Any, row: int) -> bytes:
    """The contents of one row of a column, which may be a `Jagged`."""
    if not isinstance(column, Jagged):
        return bytes(column[row].tobytes())
    return b"".join(array.tobytes() for _, array in column[row : row + 1]._arrays())


def _field_sizes(field: JaggedField, rows: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The bytes of each of a field's flattened rows. If entries have entries of their own, also their offsets."""
    entries = rows.values  # gathered now, so that a lack of memory shows before the table has changed
    sizes = rows.length.reshape(-1).astype(np.int64) * sum(field.spans.entry.bytes)
    if not field.inner:
        return sizes, None
    inner_offsets = offsets_of(field.inner.sizes(columns_with_entries(entries), int(rows.offsets[-1])))
    return sizes + np.diff(inner_offsets[rows.offsets]), inner_offsets


def _by_row(values: np.ndarray, count: int) -> np.ndarray:
    """[count, k]. Within a `PerAgent` or a `Padded`, a field has several rows for each of the table's."""
    return values.reshape(count, values.size // max(count, 1))
