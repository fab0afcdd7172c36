"""Storage with no schema: columns that grow, and widen their dtype and shape, as values come."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import check_memory
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.padded import Padded
from rlbuffers.schema.cast import cast
from rlbuffers.schema.field import Site, Slot


class Ring:
    """A queue of rows in one array, which grows on demand. Rows are numbered from the oldest."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.array, self.head, self.count = np.zeros((1, *shape), dtype), 0, 0

    def take(self, rows: Any) -> np.ndarray:
        return self.array.take(rows + self.head, axis=0, mode="wrap")

    def rows(self) -> np.ndarray:
        return self.take(np.arange(self.count))

    def reserve(self, more: int) -> None:
        if self.count + more > len(self.array):
            shape = ((self.count + more) * 3 // 2, *self.array.shape[1:])
            check_memory(Slot(shape, self.array.dtype))
            larger, front = np.zeros(shape, self.array.dtype), self.array[self.head : self.head + self.count]
            larger[: len(front)], larger[len(front) : self.count] = front, self.array[: self.count - len(front)]
            self.array, self.head = larger, 0

    def push(self, rows: np.ndarray, leaving: int) -> None:
        """Drop the oldest `leaving` rows and append `rows`, for which room was reserved."""
        size = len(self.array)
        end = (self.head + self.count) % size
        fits = min(len(rows), size - end)
        self.array[end : end + fits], self.array[: len(rows) - fits] = rows[:fits], rows[fits:]
        self.head, self.count = (self.head + leaving) % size, self.count + len(rows) - leaving


@dataclass
class Values:
    """One key's values over a run of steps: all their elements in one flat array, and each step's shape [L, rank]."""

    elements: np.ndarray
    shapes: np.ndarray
    doubles: bool  # whether float32 will not do: some value came as a NumPy or torch float64, or is too large

    def form(self) -> tuple[int | None, ...]:
        """The shape of a step, with None for an axis that varies."""
        same = (self.shapes == self.shapes[0]).all(axis=0)
        return tuple(size if fixed else None for size, fixed in zip(self.shapes[0].tolist(), same, strict=True))

    def fill_in_axes(self, form: tuple[int | None, ...]) -> None:
        """Give empty lists the axes that they have lost."""
        if len(form) > 1 and self.form() == (0,):
            self.shapes = np.tile([0, *(size or 0 for size in form[1:])], (len(self.shapes), 1))


class Column:
    """One key's values, for every step that is held. Those of varying shape are kept without padding."""

    def __init__(self, form: tuple[int | None, ...], dtype: np.dtype) -> None:
        self.form, self.dtype, self.doubles = form, np.dtype(dtype.name), False  # torch knows no ulonglong
        self.axes = [axis for axis, size in enumerate(form) if size is None]
        self.values = Ring(() if self.axes else tuple(size or 0 for size in form), self.dtype)
        # Where the shape varies: for each step, the elements ever added before it, and then its shape.
        self.places, self.added = Ring((1 + len(form),), np.dtype(np.int64)), 0

    @classmethod
    def of(cls, steps: Values) -> Column:
        return cls(steps.form(), steps.elements.dtype)

    def admitting(self, steps: Values, site: Site) -> Column:
        """This column, or a wider copy of it, that holds `steps` too. `steps` is cast to its dtype."""
        steps.fill_in_axes(self.form)
        theirs, form = steps.form(), self.form
        if form == (0,) and len(theirs) > 1:
            form = (0, *(size or 0 for size in theirs[1:]))
        if len(form) != len(theirs):
            shown = tuple("any" if size is None else size for size in form)
            came = tuple(steps.shapes[0].tolist())
            raise unequal_ranks(f"got the shape {came}, but earlier steps had {shown}", site)
        form = tuple(size if size == other else None for size, other in zip(form, theirs, strict=True))
        suits = self.values.count and self.dtype in _dtypes_for(self.dtype, steps.elements.dtype)[:1]
        if form == self.form and (suits or not steps.elements.size):
            with contextlib.suppress(SchemaError):
                steps.elements = cast(steps.elements, self.dtype, site)
                return self
        held = self._contents()
        held.fill_in_axes(theirs)
        held.elements, steps.elements = in_one_dtype([held.elements, steps.elements], site)
        wider = Column(form, held.elements.dtype)
        wider.reserve(held, 0)
        wider.push(held, 0)
        return wider

    def reserve(self, steps: Values, leaving: int) -> None:
        if self.axes:
            self.places.reserve(len(steps.shapes) - leaving)
            self.values.reserve(steps.elements.size - self._elements_in(leaving))
        else:
            self.values.reserve(len(steps.shapes) - leaving)

    def push(self, steps: Values, leaving: int) -> None:
        """Drop the oldest `leaving` steps, and append `steps`."""
        self.doubles |= steps.doubles
        if not self.axes:
            self.values.push(steps.elements.reshape(len(steps.shapes), *self.values.array.shape[1:]), leaving)
            return
        sizes = steps.shapes.prod(axis=1)
        self.values.push(steps.elements, self._elements_in(leaving))
        self.places.push(np.column_stack([self.added + sizes.cumsum() - sizes, steps.shapes]), leaving)
        self.added += steps.elements.size

    def take(self, steps: np.ndarray, padding: tuple[np.ndarray, ...]) -> Any:
        """The values at `steps` [n, T], empty at the places `padding`."""
        dtype = np.dtype(np.float32) if self.dtype == np.float64 and not self.doubles else self.dtype
        taken = (self.places if self.axes else self.values).take(steps)
        taken[padding] = 0
        if not self.axes:
            return taken.astype(dtype, copy=False)
        offsets, shapes = taken[..., 0].ravel() - self.places.take(0)[0], taken[..., 1:]
        sizes = shapes.prod(axis=-1).ravel()
        elements = np.repeat(offsets - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
        widths = [most if size is None else size for size, most in zip(self.form, shapes.max(axis=(0, 1)), strict=True)]
        values, length = np.zeros((*steps.shape, *widths), dtype), shapes[..., self.axes].astype(np.int32)
        result = Padded(values, length if len(self.axes) > 1 else length[..., 0], self.axes)
        fixed = [2 + axis for axis, size in enumerate(self.form) if size is not None]
        values[np.broadcast_to(np.expand_dims(result.mask, fixed), values.shape)] = self.values.take(elements)
        return result

    def _elements_in(self, oldest: int) -> int:
        return int(self.places.take(np.arange(oldest))[:, 1:].prod(axis=1).sum())

    def _contents(self) -> Values:
        if self.axes:
            return Values(self.values.rows(), self.places.rows()[:, 1:], self.doubles)
        shapes = np.tile(np.array(self.form, np.int64), (self.values.count, 1))
        return Values(self.values.rows().ravel(), shapes, self.doubles)


def _dtypes_for(*given: np.dtype) -> list[np.dtype]:
    """The dtypes that may hold values of all those, best first. As in torch, an integer alone widens no float."""
    if inexact := [dtype for dtype in given if dtype.kind in "fc"]:
        options = [np.result_type(*inexact, least) for least in (np.float16, np.float32, np.float64)]
        return [dtype for dtype in options if dtype.itemsize <= (16 if dtype.kind == "c" else 8)]
    common = np.result_type(*given)
    return [np.dtype(np.int64), np.dtype(np.uint64)] if common.kind == "f" else [common]


def in_one_dtype(arrays: list[np.ndarray], site: Site) -> list[np.ndarray]:
    """`arrays` in a dtype that changes none of their values. An empty one has no say."""
    given = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    for dtype in _dtypes_for(*given):
        with contextlib.suppress(SchemaError):
            return [cast(array, dtype, site) for array in arrays]
    found = " and ".join(sorted(map(str, given)))
    raise site.error(f"got {found} values, which no dtype of a tensor holds exactly", "Convert them yourself.")


def unequal_ranks(problem: str, site: Site) -> SchemaError:
    return site.error(problem, "Sizes may vary between steps, but the number of axes may not. Reshape the value.")
