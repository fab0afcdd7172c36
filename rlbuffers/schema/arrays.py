"""`Array` and `Ragged`: the fields that hold numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rlbuffers import native
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.padded import Padded
from rlbuffers.core.text import describe, dtype_name
from rlbuffers.core.tree import ArrayTree
from rlbuffers.schema.binding import bind, checked_lengths, plain, real_part
from rlbuffers.schema.cast import cast, to_numbers
from rlbuffers.schema.field import COUNT, Field, Site, Slot, columns_of, overflow_argument, size_argument
from rlbuffers.schema.limits import MAX_RANK


class Array(Field):
    """An array of fixed shape. In a buffer it is a NumPy array, [..., *shape].

    Args:
        shape: of one value; `()` is a single number.
        dtype: a NumPy or torch dtype, or its name. Floats may be rounded to fit it, and no other value may change.

    >>> import rlbuffers as rb
    >>> rb.allocate(rb.Array((3,), "int64"), (4, 2)).shape
    (4, 2, 3)
    """

    def __init__(self, shape: int | Iterable[int] = (), dtype: DTypeLike = "float32") -> None:
        self.shape, self.dtype = _shape_argument("shape", shape), dtype_argument(dtype)

    def layout(self, site: Site) -> Slot:
        return Slot(self.shape, self.dtype)

    def writer(self, node: np.ndarray, site: Site) -> native.Writer:
        return native.array_writer(node, partial(self.fit, site=site))

    def fit(self, value: Any, site: Site) -> np.ndarray:
        array = to_numbers(value, site)
        self._check_shape(array.shape, site)
        return cast(array, self.dtype, site)

    def read(self, node: ArrayTree) -> Any:
        return np.array(node)[()]

    def reader(self, node: np.ndarray) -> Callable[[int], Any]:
        return (lambda row: node[row].copy()) if self.shape else node.__getitem__

    def assign_columns(self, node: np.ndarray, count: int, batch: Any, site: Site) -> None:
        array = batch_array(batch, count, site)
        self._check_shape(array.shape[1:], site)
        node[...] = cast(array, self.dtype, site, batched=True)

    def _check_shape(self, shape: tuple[int, ...], site: Site) -> None:
        if shape != self.shape:
            raise site.error(
                f"got the shape {shape}, but the field's is {self.shape}",
                "Correct the value or the schema; if the size varies, declare a Ragged.",
            )


class Ragged(Field):
    """An array whose size varies. In a buffer it is a `Padded`: `values` [..., *max_shape] and `length` [...].

    Args:
        max_shape: the largest shape of one value.
        dtype: as for `Array`.
        axes: the axes of `max_shape` that vary. With several, `length` is [..., len(axes)].
        pad: what the padding holds.
        overflow: what happens to a value that is too large: "error", or "crop".

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate(rb.Ragged((3,), "int64", pad=-1), 2)
    >>> buffer[:] = [[7, 8], [9]]
    >>> buffer.values.tolist(), buffer.length.tolist()
    ([[7, 8, -1], [9, -1, -1]], [2, 1])
    """

    def __init__(
        self,
        max_shape: int | Iterable[int],
        dtype: DTypeLike = "float32",
        axes: int | Iterable[int] = (0,),
        pad: Any = 0,
        *,
        overflow: str = "error",
    ) -> None:
        self.max_shape, self.dtype = _shape_argument("max_shape", max_shape), dtype_argument(dtype)
        self.axes = _axes_argument(axes, len(self.max_shape))
        self.pad = Array((), self.dtype).fit(pad, Site("pad")).item()
        self.overflow = overflow_argument(overflow)

    def layout(self, site: Site) -> Padded:
        length = COUNT if len(self.axes) == 1 else COUNT.repeated(len(self.axes))
        return bind(Padded(Slot(self.max_shape, self.dtype, self.pad), length, self.axes), self, site)

    def writer(self, node: Padded, site: Site) -> native.Writer:
        pad = np.array(self.pad, self.dtype).tobytes()
        return native.array_writer(node.values, partial(self.fit, site=site), node.length, self.axes, pad)

    def fit(self, value: Any, site: Site) -> np.ndarray:
        if isinstance(value, Padded) and not declares_axes(value):
            value = Padded(value.values, value.length, self.axes)
        array = to_numbers(plain(value, site), site)
        if array.shape == (0,):  # an empty list has lost its other axes
            array = array.reshape([0 if a in self.axes else n for a, n in enumerate(self.max_shape)])
        self._check_shape(array.shape, site)
        if any(size > limit for size, limit in zip(array.shape, self.max_shape, strict=True)):
            self._overflow([array.shape[axis] for axis in self.axes], site)
            array = array[tuple(map(slice, self.max_shape))]
        return cast(array, self.dtype, site)

    def read(self, node: Padded) -> np.ndarray:
        return node.values[real_part(node)].copy()

    def reader(self, node: Padded) -> Callable[[int], Any]:
        if self.axes != (0,):
            return super().reader(node)
        values, length = node
        return lambda row: values[row, : length[row]].copy()

    def assign_columns(self, node: Padded, count: int, batch: Any, site: Site) -> None:
        columns = columns_of(batch, "values", "length")
        if columns is None:
            self.assign(node, count, list(batch_array(batch, count, site)), site)
            return
        values, length = (batch_array(column, count, site) for column in columns)
        if declares_axes(batch) and batch.axes != self.axes:
            self.assign(node, count, plain(batch, site), site)
            return
        self._check_shape(values.shape[1:], site)
        if length.shape != node.length.shape:
            raise site.error(
                f"got a length of shape {length.shape[1:]} for each row, not {node.length.shape[1:]}",
                f"Give one length for each of the axes {self.axes}.",
            )
        if self._assign_without_conversion(node, values, length):
            return
        sizes = checked_lengths(Padded(values, length, self.axes), site)
        limits = [self.max_shape[axis] for axis in self.axes]
        for row in np.flatnonzero((sizes > limits).any(axis=1)).tolist():
            self._overflow(sizes[row].tolist(), site, row)
        node.length[...] = np.minimum(sizes, limits).reshape(length.shape)

        values = values[(slice(None), *map(slice, self.max_shape))]
        mask = Padded(values, node.length, self.axes).mask
        mask = mask.reshape(count, *(n if a in self.axes else 1 for a, n in enumerate(values.shape[1:])))
        if values.dtype != self.dtype:  # whatever the caller's padding holds must not fail the cast
            values = cast(np.where(mask, values, values.dtype.type(0)), self.dtype, site, batched=True)
        node.values[...] = self.pad
        np.copyto(node.values[tuple(map(slice, values.shape))], values, where=mask)

    def _assign_without_conversion(self, node: Padded, values: np.ndarray, length: np.ndarray) -> bool:
        """Write a batch that needs no cast and no crop, as a policy's is at every step. False for any other."""
        target, width = node.values, self.max_shape[0]
        if self.axes != (0,) or values.shape != target.shape or values.dtype != self.dtype or length.dtype.kind != "i":
            return False
        sizes = length.tolist()
        if not sizes or min(sizes) < 0 or max(sizes) > width:
            return False
        padding = np.arange(width) >= length[:, None]
        target[...], node.length[...] = values, length
        target[padding] = self.pad
        return True

    def _check_shape(self, shape: tuple[int, ...], site: Site) -> None:
        fixed = [a for a in range(len(self.max_shape)) if a not in self.axes]
        if len(shape) != len(self.max_shape) or any(shape[a] != self.max_shape[a] for a in fixed):
            allowed = (str(n) if a in fixed else f"up to {n}" for a, n in enumerate(self.max_shape))
            flipped = len(shape) == len(self.max_shape) == 2 and all(shape[1 - a] == self.max_shape[a] for a in fixed)
            raise site.error(
                f"got the shape {shape}, but the field's is ({', '.join(allowed)})",
                "Transpose it." if flipped else "Correct the value or the schema; only the field's `axes` may vary.",
            )

    def _overflow(self, sizes: list[int], site: Site, row: int | None = None) -> None:
        crop = self.overflow == "crop"
        if site.limit != "max_shape":
            site.overflow(f"{sizes[0]} rows", self.max_shape[0], crop, row)
        else:
            varying = dict(zip(self.axes, sizes, strict=True))
            shape = tuple(varying.get(a, n) for a, n in enumerate(self.max_shape))
            site.overflow(f"the shape {shape}", self.max_shape, crop, row)


def declares_axes(value: Any) -> bool:
    """Whether `value` says which axes vary. A plain `Padded(values, length)` takes them from its field."""
    return isinstance(value, Padded) and (value._binding is not None or value.axes != (0,))


def batch_array(batch: Any, count: int, site: Site) -> np.ndarray:
    """A batch as an array of numbers, refused unless it has `count` rows."""
    if isinstance(batch, Padded):
        raise site.error("got a Padded, but the field has a fixed size", "Declare a Ragged or a Sequence.")
    array = to_numbers(batch, site)
    if array.shape[:1] != (count,):
        raise site.error(
            f"got {describe(batch)} as a batch of {count}",
            "Give one value for each row, along the first axis.",
        )
    return array


def dtype_argument(dtype: DTypeLike) -> np.dtype:
    try:
        result = np.dtype(dtype_name(dtype) if type(dtype).__module__ == "torch" else dtype)
    except (TypeError, ValueError, SyntaxError):
        result = np.dtype(object)
    widest = 16 if result.kind == "c" else 8
    if dtype is None or result.kind not in "biufc" or result.itemsize > widest:
        fix = 'Give a numeric dtype such as "float32", "int64" or "bool"; strings go in a Text.'
        raise SchemaError(f"got {describe(dtype)}", fix, "dtype")
    return np.dtype(result.name)  # in this machine's byte order


def _shape_argument(name: str, shape: Any) -> tuple[int, ...]:
    sizes = list(islice(shape, MAX_RANK + 1)) if np.iterable(shape) else [shape]
    if len(sizes) > MAX_RANK:
        raise SchemaError(f"got more than {MAX_RANK} axes, which NumPy does not allow", "Merge some of them.", name)
    return tuple(size_argument(name, size) for size in sizes)


def _axes_argument(axes: Any, rank: int) -> tuple[int, ...]:
    given = list(islice(axes, MAX_RANK + 1)) if np.iterable(axes) else [axes]
    valid = all(isinstance(axis, int | np.integer) and -rank <= axis < rank for axis in given)
    result = tuple(int(axis) % rank for axis in given) if valid else ()
    if not result or list(result) != sorted(set(result)):
        fix = f"Name one or more of the {rank} axes of max_shape, in ascending order."
        raise SchemaError(f"got {axes!r}", fix, "axes")
    return result
