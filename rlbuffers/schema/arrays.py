"""`Array` and `Ragged`: the fields that hold numbers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rlbuffers import native
from rlbuffers.core.errors import MemoryLimitError, SchemaError
from rlbuffers.core.text import describe, dtype_name, format_bytes
from rlbuffers.core.tree import ArrayTree, as_numpy, tree_map
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.schema.binding import bind, checked_lengths, plain, real_part
from rlbuffers.schema.cast import cast, to_numbers
from rlbuffers.schema.field import Field, Site, columns_of, limit_of, overflow_argument, size_argument
from rlbuffers.schema.heap import Spans
from rlbuffers.schema.limits import MAX_RANK
from rlbuffers.schema.slots import COUNT, Slot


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
        max_shape: the largest shape of one value. Its first size may be None, for no maximum: only that axis then
            varies, and in a buffer the field is a `Jagged`.
        dtype: as for `Array`.
        axes: the axes of `max_shape` that vary. With several, `length` is [..., len(axes)].
        pad: what the padding holds.
        overflow: what happens to a value that is too large: "error", or "crop".

    An empty list, or an array of shape `(0,)`, fits any `Ragged`.

    >>> import rlbuffers as rb
    >>> buffer = rb.allocate(rb.Ragged((3,), "int64", pad=-1), 2)
    >>> buffer[:] = [[7, 8], [9]]
    >>> buffer.values.tolist(), buffer.length.tolist()
    ([[7, 8, -1], [9, -1, -1]], [2, 1])
    """

    def __init__(
        self,
        max_shape: int | Iterable[int | None] | None,
        dtype: DTypeLike = "float32",
        axes: int | Iterable[int] = (0,),
        pad: Any = 0,
        *,
        overflow: str = "error",
    ) -> None:
        sizes = list(islice(max_shape, MAX_RANK + 1)) if np.iterable(max_shape) else [max_shape]
        self._has_maximum = all(size is not None for size in sizes)
        self._limits, self.dtype = _shape_argument("max_shape", map(limit_of, sizes)), dtype_argument(dtype)
        self.max_shape = self._limits if self._has_maximum else (None, *self._limits[1:])
        self.axes = _axes_argument(axes, len(sizes))
        if not self._has_maximum and (self.axes != (0,) or any(size is None for size in sizes[1:])):
            fix = "Only the first axis may vary without a maximum. For more, nest: rb.Sequence(rb.Ragged((None,)))."
            raise SchemaError(f"got {tuple(sizes)} with the axes {self.axes}", fix, "max_shape")
        self.pad = Array((), self.dtype).fit(pad, Site("pad")).item()
        self.overflow = overflow_argument(overflow)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 0.1 lack the first two."""
        self.__dict__.update({"_has_maximum": True, "_limits": state["max_shape"], **state})

    def layout(self, site: Site) -> Padded | Spans:
        if not self._has_maximum:
            return bind(Spans.layout(Slot(self._limits[1:], self.dtype), site.path), self, site)
        length = COUNT if len(self.axes) == 1 else COUNT.repeated(len(self.axes))
        return bind(Padded(Slot(self._limits, self.dtype, self.pad), length, self.axes), self, site)

    def writer(self, node: Padded | Spans, site: Site) -> native.Writer:
        if isinstance(node, Spans):
            return node.writer(partial(self.fit, site=site), partial(_refuse_unequal, site))
        pad = np.array(self.pad, self.dtype).tobytes()
        return native.array_writer(node.values, partial(self.fit, site=site), node.length, self.axes, pad)

    def fit(self, value: Any, site: Site) -> np.ndarray:
        if isinstance(value, Padded) and not declares_axes(value):
            value = Padded(value.values, value.length, self.axes)
        array = to_numbers(plain(value, site), site)
        if array.shape == (0,):  # an empty list has lost its other axes
            array = array.reshape([0 if a in self.axes else n for a, n in enumerate(self._limits)])
        self._check_shape(array.shape, site)
        if any(size > limit for size, limit in zip(array.shape, self._limits, strict=True)):
            self._overflow([array.shape[axis] for axis in self.axes], site)
            array = array[tuple(map(slice, self._limits))]
        return cast(array, self.dtype, site)

    def read(self, node: Padded | Spans | Jagged) -> np.ndarray:
        return np.array(node.values[real_part(node)] if isinstance(node, Padded) else node.values)

    def reader(self, node: Padded | Spans) -> Callable[[int], Any]:
        if self.axes != (0,) or isinstance(node, Spans):
            return super().reader(node)
        values, length = node
        return lambda row: values[row, : length[row]].copy()

    def assign_columns(self, node: Padded | Spans, count: int, batch: Any, site: Site) -> None:
        if isinstance(node, Spans):
            self._assign_without_maximum(node, count, batch, site)
            return
        batch = as_padded(batch, count, site)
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
        limits = [self._limits[axis] for axis in self.axes]
        for row in np.flatnonzero((sizes > limits).any(axis=1)).tolist():
            self._overflow(sizes[row].tolist(), site, row)
        node.length[...] = np.minimum(sizes, limits).reshape(length.shape)

        values = values[(slice(None), *map(slice, self._limits))]
        mask = Padded(values, node.length, self.axes).mask
        mask = mask.reshape(count, *(n if a in self.axes else 1 for a, n in enumerate(values.shape[1:])))
        if values.dtype != self.dtype:  # whatever the caller's padding holds must not fail the cast
            values = cast(np.where(mask, values, values.dtype.type(0)), self.dtype, site, batched=True)
        node.values[...] = self.pad
        np.copyto(node.values[tuple(map(slice, values.shape))], values, where=mask)

    def _assign_without_maximum(self, node: Spans, count: int, batch: Any, site: Site) -> None:
        if declares_axes(batch) and batch.axes != self.axes:
            self.assign(node, count, plain(batch, site), site)
        elif (rows := as_jagged(batch, count, site)) is None:
            self.assign(node, count, list(batch_array(batch, count, site)), site)
        else:
            entries = to_numbers(rows.values, site)
            self._check_shape(entries.shape, site)
            with naming_the_row(rows):
                node.put(cast(entries, self.dtype, site, batched=True), rows.length)

    def _assign_without_conversion(self, node: Padded, values: np.ndarray, length: np.ndarray) -> bool:
        """Write a batch that needs no cast and no crop, as a policy's is at every step. False for any other."""
        target, width = node.values, self._limits[0]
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
        fixed = [a for a in range(len(self._limits)) if a not in self.axes]
        if len(shape) != len(self._limits) or any(shape[a] != self._limits[a] for a in fixed):
            allowed = (
                str(n) if a in fixed else "any" if n is None else f"up to {n}" for a, n in enumerate(self.max_shape)
            )
            flipped = len(shape) == len(self._limits) == 2 and all(shape[1 - a] == self._limits[a] for a in fixed)
            raise site.error(
                f"got the shape {shape}, but the field's is ({', '.join(allowed)})",
                "Transpose it." if flipped else "Correct the value or the schema; only the field's `axes` may vary.",
            )

    def _overflow(self, sizes: list[int], site: Site, row: int | None = None) -> None:
        crop = self.overflow == "crop"
        if not self._has_maximum:
            size = format_bytes(sizes[0] * math.prod(self._limits[1:]) * self.dtype.itemsize)
            raise MemoryLimitError(
                f"{site.path or 'A field'} got a row of {sizes[0]:,} entries ({size}), but even with no maximum a row "
                f"holds at most {self._limits[0]:,}. Split it, or make each entry a block of them."
            )
        if site.limit != "max_shape":
            site.overflow(f"{sizes[0]} rows", self._limits[0], crop, row)
        else:
            varying = dict(zip(self.axes, sizes, strict=True))
            shape = tuple(varying.get(a, n) for a, n in enumerate(self._limits))
            site.overflow(f"the shape {shape}", self._limits, crop, row)


def _refuse_unequal(site: Site, length: int, count: int) -> None:
    raise site.error(f"got {count} rows, but an earlier member has {length}", "Give each member one row for each item.")


def as_jagged(batch: Any, count: int, site: Site) -> Jagged | None:
    """A `Jagged` or a padded batch of `count` rows, as a `Jagged` of NumPy arrays. None for any other batch."""
    if isinstance(batch, Jagged):
        if batch.shape != (count,):
            raise site.error(f"got {describe(batch)} as a batch of {count}", "Give one length for each row.")
        rows = batch._map(as_numpy)
        try:  # it may have been made on a device, or changed since
            return Jagged(rows.values, rows.length)
        except SchemaError as error:
            raise site.error(error.problem, error.fix) from None
    if (columns := columns_of(batch, "values", "length")) is None:
        return None
    try:
        values = tree_map(as_numpy, columns[0], stop=list)
    except ValueError:
        problem = f"got {describe(columns[0])} as padded values, whose rows differ in shape"
        raise site.error(problem, "Pad them to one width, or give a list of rows.") from None
    length = batch_array(columns[1], count, site)
    if length.ndim != 1:
        raise site.error(f"got a length of shape {length.shape}", "Give one length for each row.")
    return Padded(values, checked_lengths(Padded(values, length), site)[:, 0]).jagged()


def as_padded(batch: Any, count: int, site: Site) -> Any:
    """A `Jagged` as a `Padded`, for a field that has a maximum. Any other batch stays as it is."""
    rows = as_jagged(batch, count, site) if isinstance(batch, Jagged) else None
    return batch if rows is None else rows.padded()


@contextlib.contextmanager
def naming_the_row(rows: Jagged) -> Iterator[None]:
    """Around a check of the entries: an error that counts entries is made to count rows."""
    try:
        yield
    except SchemaError as error:
        error.row = None if error.row is None else int(rows.row[error.row])
        raise


def declares_axes(value: Any) -> bool:
    """Whether `value` says which axes vary. A plain `Padded(values, length)` takes them from its field."""
    return isinstance(value, Padded) and (value._binding is not None or value.axes != (0,))


def batch_array(batch: Any, count: int, site: Site) -> np.ndarray:
    """A batch as an array of numbers, refused unless it has `count` rows."""
    if isinstance(batch, Padded | Jagged):
        raise site.error(
            f"got a {type(batch).__name__}, but the field has a fixed size", "Declare a Ragged or a Sequence."
        )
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
