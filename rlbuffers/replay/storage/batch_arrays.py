"""The arrays that a draw fills: new ones, or those of an earlier draw that the caller passes as `out=`."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import check_memory
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, Columns, assembler, leaves, named_leaves
from rlbuffers.replay.drawn import Drawn
from rlbuffers.replay.storage.packing import PaddedColumn, Widths, padded_columns
from rlbuffers.schema.heap import has_spans, spans_in
from rlbuffers.schema.slots import Layout, Slot

BatchShape = tuple[int | None, ...]  # a batch's leading axes, with None for a size that is not known yet

_DTYPES: dict[str, np.dtype] = {
    "keys": np.dtype(np.int64),
    "weights": np.dtype(np.float32),
    "probabilities": np.dtype(np.float64),
}
_FIX = "Give what an earlier, untrimmed draw of the same size returned."


class OutArrays(NamedTuple):
    """The arrays of a batch that a draw may overwrite."""

    batch_shape: tuple[int, ...]
    columns: Columns


class BatchAllocator:
    """Allocates the arrays of batches with one layout, or checks the arrays that a caller gives back.

    `assemble(columns)` nests a batch's arrays in the form of the layout. With `observation_rows`, that is the size of
    the first axis of `observation` and `next_observation`, whatever the batch's is.
    """

    def __init__(self, layout: Layout, observation_rows: int | None = None) -> None:
        self.observation_rows = observation_rows
        self.layout, self._slots, self.assemble = layout, leaves(layout), assembler(layout)
        self.has_jagged = has_spans(layout)
        # Each remembers its last answer, since a learner asks for the same again and again.
        self._last_allocated: tuple[BatchShape | None, list[tuple[BatchShape, np.dtype]]] = None, []
        self._last_accepted: tuple[ArrayTree, OutArrays] = None, OutArrays((), [])

    def allocate(self, batch_shape: BatchShape) -> Columns:
        known_shape, arrays = self._last_allocated
        if batch_shape != known_shape:
            check_memory(slots := self.batch_slots(batch_shape), "Draw fewer rows at once.")
            arrays = [(slot.shape, slot.dtype) for slot in slots]
            self._last_allocated = batch_shape, arrays
        return list(itertools.starmap(np.empty, arrays))

    def allocate_trimmed(self, batch_shape: tuple[int, ...], widths: Widths) -> Columns:
        shapes = {padded.column: padded.trimmed_shape(widths) for padded in self._padded}
        check_memory(slots := self.batch_slots(batch_shape, shapes), "Draw fewer rows at once.")
        return [np.empty(slot.shape, slot.dtype) for slot in slots]

    def batch_slots(self, batch_shape: Any, row_shapes: dict[int, tuple[int, ...]] | None = None) -> list[Slot]:
        """The shape and dtype of each array of a batch. `row_shapes` replace the layout's, by column."""
        slots = []
        for column, (path, slot) in enumerate(named_leaves(self.layout)):
            leading = batch_shape
            if self.observation_rows is not None and path.partition(".")[0] in ("observation", "next_observation"):
                leading = (self.observation_rows, *batch_shape[1:])
            slots.append(Slot((*leading, *(row_shapes or {}).get(column, slot.shape)), slot.dtype))
        return slots

    @cached_property
    def _padded(self) -> list[PaddedColumn]:
        return padded_columns(self.layout)

    def accept(self, out: Drawn | ArrayTree, batch_shape: BatchShape) -> OutArrays:
        """The arrays of `out`, which is refused unless it has this layout and `batch_shape`."""
        if self.has_jagged:
            raise ConfigError(
                f"{spans_in(self.layout)[0].entry.path or 'The schema'} has no maximum, so each draw has sizes of its "
                "own, and cannot overwrite another. Leave out= out, or give every field a maximum."
            )
        data = out.data if isinstance(out, Drawn) else out
        known_data, accepted = self._last_accepted
        if data is not known_data:
            columns = leaves(data)
            accepted = OutArrays(
                tuple(getattr(columns[-1], "shape", ())[: len(batch_shape)]) if columns else (), columns
            )
            self._check_arrays(data, accepted.batch_shape)
            if _is_immutable(data):
                self._last_accepted = data, accepted
        found = accepted.batch_shape
        if found != batch_shape and not _matches(found, batch_shape):
            raise ConfigError(f"out has the leading shape {found}, but this draw's is {batch_shape}. {_FIX}")
        if data is not out:
            for name, dtype in _DTYPES.items():
                if not _fits(getattr(out, name), found[-1:], dtype):
                    raise ConfigError(f"out's keys, weights and probabilities do not match its data. {_FIX}")
        return accepted

    def _check_arrays(self, data: ArrayTree, batch_shape: tuple[int, ...]) -> None:
        given, wanted = dict(named_leaves(data)), dict(named_leaves(self.layout))
        if list(given) != list(wanted):
            raise ConfigError(f"out has the arrays {list(given)}, but a draw has {list(wanted)}. {_FIX}")
        for (path, array), slot in zip(given.items(), self.batch_slots(batch_shape), strict=True):
            if not _fits(array, slot.shape, slot.dtype):
                raise ConfigError(
                    f"out.{path or 'data'} is {describe(array)}, but a draw needs a contiguous, writable NumPy array "
                    f"of shape {slot.shape} and dtype {slot.dtype}. {_FIX}"
                )
        by_address = sorted((array.ctypes.data, array.nbytes, path) for path, array in given.items() if array.size)
        for (address, size, path), (following, _, other) in itertools.pairwise(by_address):
            if address + size > following:
                raise ConfigError(f"out.{path} and out.{other} share memory, so one would overwrite the other. {_FIX}")


def _matches(found: tuple[int, ...], wanted: BatchShape) -> bool:
    return len(found) == len(wanted) and all(want in (size, None) for want, size in zip(wanted, found, strict=True))


def _fits(array: object, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return type(array) is np.ndarray and array.shape == shape and array.dtype == dtype and array.flags.carray


def _is_immutable(tree: ArrayTree) -> bool:
    """Whether a nest will always have the same arrays, unlike a dict."""
    return all(map(_is_immutable, tree)) if isinstance(tree, tuple) else tree is None or type(tree) is np.ndarray
