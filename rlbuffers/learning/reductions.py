"""What a masked reduction runs over: some axes under a mask, or the rows of a `Jagged`."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.checks import as_int
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.tree import ArrayOrTensor, is_on_host, is_tensor, namespace
from rlbuffers.core.varying import Jagged, Padded

Dim: TypeAlias = int | tuple[int, ...] | None
Values: TypeAlias = Padded | Jagged | ArrayOrTensor


class OverMask:
    """A reduction over `axes`, of the entries where `mask` is true. The mask has as many axes as the values."""

    def __init__(self, mask: ArrayOrTensor, axes: tuple[int, ...]) -> None:
        self.mask, self.axes = mask, axes

    def real(self, values: ArrayOrTensor, fill: float) -> ArrayOrTensor:
        """`values`, with `fill` in place of the padding."""
        return namespace(values).where(self.mask, values, fill)

    def sum(self, values: ArrayOrTensor, dtype: Any = None) -> ArrayOrTensor:
        return values.sum(self.axes, dtype=dtype)

    def count(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """The number of real entries in each sum."""
        return namespace(values).broadcast_to(self.mask, values.shape).sum(self.axes)

    def sum_at_entries(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """The sums, in a shape that broadcasts against `values`."""
        return values.sum(self.axes, keepdims=True)

    def max_at_entries(self, values: ArrayOrTensor) -> ArrayOrTensor:
        return _max(values, self.axes)


class OverRows:
    """`OverMask`'s methods for the values [total, ...] of `rows`, with no padding made.

    Besides the entries of each row, the reduction takes in the `leading` axes of the rows and the `trailing` axes of
    the values.
    """

    def __init__(self, rows: Jagged, leading: tuple[int, ...] = (), trailing: tuple[int, ...] = ()) -> None:
        self.rows, self.row, self.leading, self.trailing = rows, rows.row, leading, trailing
        # All the reduced axes, in an array with one element for each row: [leading axes..., trailing axes...].
        self.axes = (*leading, *[axis - 1 + rows.ndim for axis in trailing])

    def real(self, values: ArrayOrTensor, fill: float) -> ArrayOrTensor:
        return values

    def sum(self, values: ArrayOrTensor, dtype: Any = None) -> ArrayOrTensor:
        dtype = values[:0].sum().dtype if dtype is None else dtype
        sums = self._row_sums(values)
        return cast(sums.sum(self.axes) if self.axes else sums, dtype)

    def count(self, values: ArrayOrTensor) -> ArrayOrTensor:
        length = self.rows.length.reshape((*self.rows.shape, *[1] * (values.ndim - 1)))
        counts = namespace(values).broadcast_to(length, (*self.rows.shape, *values.shape[1:]))
        return counts.sum(self.axes) if self.axes else counts

    def sum_at_entries(self, values: ArrayOrTensor) -> ArrayOrTensor:
        sums = self._row_sums(values)
        return self._at_entries(cast(sums.sum(self.axes, keepdims=True) if self.axes else sums, values.dtype))

    def max_at_entries(self, values: ArrayOrTensor) -> ArrayOrTensor:
        if is_tensor(values):
            row = self.row.reshape(-1, *[1] * (values.ndim - 1)).expand_as(values)
            maxima = values.new_full(self._flat_shape(values), -math.inf).scatter_reduce(0, row, values, "amax")
        else:
            maxima = self._reduce_rows(np.maximum, values, np.full(self._flat_shape(values), -np.inf, values.dtype))
        maxima = maxima.reshape((*self.rows.shape, *values.shape[1:]))
        return self._at_entries(_max(maxima, self.axes) if self.axes else maxima)

    def _row_sums(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """[leading axes..., trailing axes...] in 64 bits: added one by one, a long row would lose digits in 32."""
        library = namespace(values)
        wide = library.float32 if getattr(values, "is_mps", False) else library.float64
        wide = library.promote_types(values.dtype, wide) if is_inexact(values) else library.int64
        if is_tensor(values):
            sums = values.new_zeros(self._flat_shape(values), dtype=wide).index_add(0, self.row, values.to(wide))
        else:
            sums = self._reduce_rows(np.add, values, np.zeros(self._flat_shape(values), wide))
        return sums.reshape((*self.rows.shape, *values.shape[1:]))

    def _reduce_rows(self, function: np.ufunc, values: np.ndarray, results: np.ndarray) -> np.ndarray:
        filled = self.rows.length.reshape(-1) > 0
        results[filled] = function.reduceat(values, self.rows.offsets[:-1][filled], dtype=results.dtype)
        return results

    def _flat_shape(self, values: ArrayOrTensor) -> tuple[int, ...]:
        return (math.prod(self.rows.shape), *values.shape[1:])

    def _at_entries(self, results: ArrayOrTensor) -> ArrayOrTensor:
        trailing = results.shape[self.rows.ndim :]
        results = namespace(results).broadcast_to(results, (*self.rows.shape, *trailing))
        results = results.reshape((math.prod(self.rows.shape), *trailing))
        return results.index_select(0, self.row) if is_tensor(results) else results[self.row]


Reduction: TypeAlias = OverMask | OverRows


def reduction_of(values: Values, mask: Values, dim: Dim) -> tuple[ArrayOrTensor, Reduction]:
    """The arguments of a masked reduction, checked: the array or tensor, and what to reduce it over."""
    if isinstance(values, (Padded, Jagged)):
        if mask is not None:
            problem = f"came with a {type(values).__name__}, which has its own"
            raise SchemaError(problem, "Give its .values, or name dim=.", "mask")
        values, mask = values.values, values
    if isinstance(values, (tuple, dict, Jagged)) or mask is None:
        raise SchemaError("needs one array and its mask", "Give a Padded or a Jagged of one array, or both.", "values")
    values = values if is_tensor(values) else np.asarray(values)
    return _over_rows(values, mask.length, dim) if isinstance(mask, Jagged) else _over_mask(values, mask, dim)


def as_booleans(mask: ArrayOrTensor) -> ArrayOrTensor:
    """True where `mask` is not 0. An additive mask is refused, unless looking would wait for a GPU."""
    mask = mask if is_tensor(mask) else np.asarray(mask)
    if is_inexact(mask) and is_on_host(mask) and (mask < 0).any():
        raise SchemaError("has negative entries, as an additive mask does", "Give True where real: mask == 0.", "mask")
    return mask != 0


def is_inexact(values: ArrayOrTensor) -> bool:
    """Whether `values` are floats or complex numbers."""
    return values.dtype.is_floating_point or values.dtype.is_complex if is_tensor(values) else values.dtype.kind in "fc"


def cast(values: ArrayOrTensor, dtype: Any) -> ArrayOrTensor:
    return values.to(dtype) if is_tensor(values) else values.astype(dtype)


def _over_mask(values: ArrayOrTensor, mask: Padded | ArrayOrTensor, dim: Dim) -> tuple[ArrayOrTensor, OverMask]:
    if isinstance(mask, Padded):
        leading = len(mask.leading_shape)
        varying, mask = tuple(leading + axis for axis in mask.axes), mask.mask
        covered: tuple[int, ...] = (*range(leading), *varying)
    else:
        mask = as_booleans(mask)
        covered = tuple(range(mask.ndim))
        varying = covered[-1:]
    values, mask = _of_one_kind(values, mask)
    sizes = dict(zip(covered, mask.shape, strict=True))
    if not sizes or any(axis >= values.ndim or 1 != size != values.shape[axis] for axis, size in sizes.items()):
        problem = f"got the shape {tuple(mask.shape)} for values of shape {tuple(values.shape)}"
        raise SchemaError(problem, "A mask covers the first axes of its values.", "mask")
    mask = mask.reshape([sizes.get(axis, 1) for axis in range(values.ndim)])
    return values, OverMask(mask, varying if dim is None else _axes(dim, values.ndim))


def _over_rows(values: ArrayOrTensor, length: ArrayOrTensor, dim: Dim) -> tuple[ArrayOrTensor, Reduction]:
    """`dim` counts the axes that the rows would have if they were padded."""
    values, length = _of_one_kind(values, length)
    rows = Jagged(values, length)
    axes = (rows.ndim,) if dim is None else _axes(dim, rows.ndim + values.ndim)
    leading = tuple(axis for axis in axes if axis < rows.ndim)
    trailing = tuple(axis - rows.ndim for axis in axes if axis > rows.ndim)
    if rows.ndim in axes:
        return values, OverRows(rows, leading, trailing)
    if leading:
        raise ConfigError(
            f"dim={dim!r} would reduce across the rows of a Jagged, whose entries do not line up. "
            f"Include the axis {rows.ndim}, which varies, or use .padded()."
        )
    return _over_mask(values, rows.row >= 0, trailing)  # within each entry, and all of them are real


def _of_one_kind(values: ArrayOrTensor, other: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    if is_tensor(values) and is_tensor(other):
        return values, other.to(values.device)
    if is_tensor(values) or is_tensor(other):
        return to_torch((values, other), (values if is_tensor(values) else other).device)
    return values, other


def _axes(dim: Any, count: int) -> tuple[int, ...]:
    given = [as_int(axis) for axis in (dim if isinstance(dim, (tuple, list, range)) or _is_vector(dim) else [dim])]
    axes = [axis % count for axis in given if axis is not None and -count <= axis < count]
    if not axes or len(set(axes)) != len(given):
        raise ConfigError(f"dim must name some of the {count} axes of the values, got {dim!r}.")
    return tuple(axes)


def _is_vector(dim: Any) -> bool:
    return getattr(dim, "ndim", 0) == 1


def _max(values: ArrayOrTensor, axes: tuple[int, ...]) -> ArrayOrTensor:
    """The largest along `axes`, which stay as axes of size 1. Along an empty axis it is 0."""
    if all(values.shape[axis] for axis in axes):
        return namespace(values).amax(values, axes, keepdims=True)
    return values.sum(axes, keepdims=True)
