"""`Padded` and `Jagged`: the two forms of rows that vary in size, with a maximum and without."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, Self, cast

import numpy as np

from rlbuffers.core.arraytuple import Binding, NamedArrayTuple, member_getters
from rlbuffers.core.checks import as_int, whole_number
from rlbuffers.core.errors import MemoryLimitError, SchemaError
from rlbuffers.core.machine import UNCHECKED_BYTES, available_memory
from rlbuffers.core.text import describe, format_bytes
from rlbuffers.core.tree import (
    ArrayOrTensor,
    ArrayTree,
    CompositeLeaf,
    is_on_host,
    is_tensor,
    leaves,
    namespace,
    put,
    tree_map,
)


class Padded(NamedArrayTuple):
    """`values` [..., width, ...], of which each row's first `length` [...] entries are real.

    Indexing goes over the leading axes.

    Args:
        values: an array or a tensor, or a nest of them.
        length: integers [...], or [..., len(axes)] if several axes vary.
        axes: the axes that vary, counted from 0 after the leading axes.

    >>> Padded(np.array([[1, 2, 0], [3, 0, 0]]), np.array([2, 1])).mask.tolist()
    [[True, True, False], [True, False, False]]
    """

    _fields = ("values", "length")
    values, length = member_getters(2)
    axes: tuple[int, ...] = (0,)

    def __init__(self, values: ArrayTree, length: ArrayOrTensor, axes: int | Iterable[int] = (0,)) -> None:
        """This gives the class its signature. A tuple is complete once `_new` has made it."""

    @classmethod
    def _new(cls, values: ArrayTree, length: ArrayOrTensor, axes: int | Iterable[int] = (0,)) -> Self:
        if isinstance(values, list):
            values = _rectangular(values, "values")
        if not hasattr(length, "shape"):
            length, first = _rectangular(length, "length"), next(iter(leaves(values)), None)
            if first is not None and is_tensor(first):
                length = namespace(first).as_tensor(length, device=first.device)
        return cls._unchecked(values, length, _checked_axes(axes))

    @classmethod
    def _unchecked(cls, values: ArrayTree, length: ArrayOrTensor, axes: tuple[int, ...]) -> Self:
        node = tuple.__new__(cls, (values, length))
        node.__dict__["axes"] = axes
        return node

    @property
    def _asdict(self) -> Callable[[], dict[str, Any]]:
        # torch's pytrees take any class with a method of this name for a plain namedtuple, and would drop `axes`.
        return lambda: dict(self._items())

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The sizes of the axes before those that vary, such as (T, B)."""
        return tuple(self.length.shape if len(self.axes) == 1 else self.length.shape[:-1])

    @property
    def widths(self) -> tuple[int, ...]:
        """The padded size of each axis that varies."""
        shape, leading = leaves(self.values)[0].shape, len(self.leading_shape)
        return tuple(shape[leading + axis] for axis in self.axes)

    @property
    def mask(self) -> ArrayOrTensor:
        """True where an entry is real: [leading axes..., varying axes...], on the device of `length`."""
        count, length = len(self.axes), self.length
        options = {"device": length.device} if is_tensor(length) else {}
        if count == 1:
            return namespace(length).arange(self.widths[0], **options) < length[..., None]
        mask = None
        for i, width in enumerate(self.widths):
            places = namespace(length).arange(width, **options).reshape(width, *[1] * (count - 1 - i))
            limit = length[..., i]
            real = places < limit.reshape((*limit.shape, *[1] * count))
            mask = real if mask is None else mask & real
        return mask

    def jagged(self) -> Jagged:
        """The same rows without their padding. It is differentiable."""
        if self.axes != (0,):
            raise SchemaError(
                f"this Padded varies on the axes {self.axes}", "Only the first can be jagged: use rb.pack."
            )
        mask = self.mask
        return Jagged(tree_map(lambda leaf: leaf[mask], self.values), self.length)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return super().__getitem__(index)
        if isinstance(index, tuple) and any(part is Ellipsis for part in index[:-1]):
            raise IndexError("A Padded is indexed by its leading axes. Index .values to reach the others.")
        if len(self.axes) > 1:
            # The last axis of `length` is not a leading one, and must stay out of the index's reach.
            np.broadcast_to(0, self.leading_shape)[tree_map(_on_host, index)]
        return self._like((tree_map(lambda leaf: leaf[index], self.values), self.length[index]))

    def _value_per_field(self, value: Any) -> list[Any]:
        if not isinstance(value, Padded) or (value.axes, value.widths) != (self.axes, self.widths):
            raise SchemaError(
                "this Padded has no schema, so it takes only another Padded of its own width",
                "Make it with rb.allocate to have plain values padded.",
            )
        return list(value)


class ScatteredRows(Protocol):
    """Rows that lie apart in a sampler's memory."""

    @property
    def length(self) -> np.ndarray: ...

    @property
    def is_current(self) -> bool:
        """Whether the memory still holds them."""

    def gather(self) -> ArrayTree:
        """Their entries, in new arrays."""

    def reshape(self, *shape: int) -> Self: ...

    def __getitem__(self, index: Any) -> Self: ...


class Jagged(CompositeLeaf):
    """Rows of varying length with no padding: what a field with no maximum is, in a step, a rollout or a batch.

    Args:
        values: [total, ...], the entries of all rows in order. It may be a nest of arrays or tensors, or another
            `Jagged` whose `length` is [total].
        length: [leading axes...], the number of entries in each row.

    Indexing goes over the leading axes, and costs what it picks. A rollout's `values` are gathered when they are first
    read, and are read-only. After the next `collect()`, that first read raises.

    Under `torch.compile`, lengths are not checked, and an index outside its row is torch's `RuntimeError`. A
    namedarraytuple with a dot in a field's name cannot be compiled over: pass its members. A `Jagged` or `Padded` that
    `torch.utils._pytree` rebuilds has no schema, so `unpad` gives a `Text` field's bytes.

    `shape` is that of `length`, and `values, length = rows` works. Rows cannot be assigned, and have no `rb.handle`. A
    `Jagged` can be written to a field with a maximum, and a `Padded` to a field without one.

    >>> rows = Jagged(np.array([1, 2, 3]), np.array([2, 0, 1]))
    >>> rows.offsets, rows.row
    (array([0, 2, 2, 3]), array([0, 0, 2]))
    >>> rows[::-1].values
    array([3, 1, 2])
    >>> rows.padded().values.tolist()
    [[1, 2], [0, 0], [3, 0]]
    """

    _binding: Binding | None = None
    _scattered: ScatteredRows | None = None
    _values: ArrayTree = None
    _offsets: ArrayOrTensor = None

    def __init__(self, values: ArrayTree, length: ArrayOrTensor) -> None:
        self._values = np.asarray(values) if isinstance(values, list) else values
        self.length = _checked_length(self._values, length)

    @classmethod
    def _unchecked(cls, values: ArrayTree, length: ArrayOrTensor, binding: Binding | None = None) -> Jagged:
        jagged = object.__new__(cls)
        jagged._values, jagged.length, jagged._binding = values, length, binding
        return jagged

    @classmethod
    def _over(cls, rows: ScatteredRows, binding: Binding | None) -> Jagged:
        jagged = cls._unchecked(None, rows.length, binding)
        jagged._scattered = rows
        return jagged

    @property
    def values(self) -> ArrayTree:
        """[total, ...]: exactly the real entries, in the order of the rows."""
        if self._values is None and self._scattered is not None:
            self._values = _map_arrays(_read_only, self._scattered.gather())
        return self._values

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes."""
        return tuple(self.length.shape)

    leading_shape = shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def offsets(self) -> ArrayOrTensor:
        """Int64 [rows + 1]: where each row starts in `values`, with the leading axes flattened."""
        if self._offsets is None:
            self._offsets = offsets_of(self.length)
        return self._offsets

    @property
    def row(self) -> ArrayOrTensor:
        """Int64 [total]: the flattened row of each entry, which PyG calls `batch`."""
        length = self.length.reshape(-1)
        if not is_on_host(length):
            return namespace(length).repeat_interleave(length.long(), output_size=leaves(self.values)[0].shape[0])
        rows = np.arange(len(length), dtype=np.int64).repeat(np.asarray(length))  # torch's would wake its threads
        return namespace(length).from_numpy(rows) if is_tensor(length) else rows

    def padded(self, width: int | None = None) -> Padded:
        """A `Padded` of these rows, as wide as the longest or as `width`. It is differentiable."""
        longest = int(self.length.max()) if 0 not in self.shape else 0
        width = longest if width is None else whole_number("width", width, 0)
        if width < longest:
            raise SchemaError(f"got {width}, but the longest row has {longest} entries", "Give at least that.", "width")
        if is_on_host(self.length):
            _check_room(math.prod(self.shape), width, self.values)
        mask, pad = _below(self.length, width), getattr(self._binding and self._binding.field, "pad", 0)
        length = self.length if is_tensor(self.length) else np.array(self.length)
        return Padded(tree_map(lambda leaf: spread(leaf, mask, pad), self.values), length)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            if index not in ("values", "length"):
                raise KeyError(f"Jagged has no field {index!r}; it has ['values', 'length']")
            return getattr(self, index)
        if isinstance(index, tuple) and any(part is Ellipsis for part in index[:-1]):
            raise IndexError("A Jagged is indexed by its leading axes. Index .values to reach the others.")
        if (scattered := self._in_place()) is not None:
            return Jagged._over(scattered[index], self._binding)
        length, starts = self.length[index], self.offsets[:-1].reshape(self.shape)[index]
        places = _places(starts, length) if length.ndim else slice(int(starts), int(starts) + int(length))
        return self._like(tree_map(lambda leaf: select(leaf, places), self.values), length)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise SchemaError("a Jagged's rows cannot be replaced", "Make a new one, with rb.collate or rb.Jagged.")

    def reshape(self, *shape: Any) -> Jagged:
        """The same rows under other leading axes."""
        if (scattered := self._in_place()) is not None:
            return Jagged._over(scattered.reshape(*shape), self._binding)
        return self._like(self.values, self.length.reshape(*shape))

    def copy(self) -> Jagged:
        """A `Jagged` that the caller owns and may write to."""
        if (scattered := self._in_place()) is not None:
            return self._like(scattered.gather(), self.length.copy())
        return self._map(lambda array: array.clone() if is_tensor(array) else array.copy())

    def _in_place(self) -> ScatteredRows | None:
        """The rows in the sampler's memory, unless they have been gathered."""
        return self._scattered if self._values is None else None

    def _like(self, values: ArrayTree, length: ArrayOrTensor) -> Jagged:
        return Jagged._unchecked(values, length, self._binding)

    def _map(self, function: Callable[[ArrayOrTensor], ArrayOrTensor]) -> Jagged:
        own = self if self._in_place() is None else self.copy()  # so that a tensor need not copy them once more
        return self._like(_map_arrays(function, own.values), function(own.length))

    def _arrays(self, prefix: str = "") -> Iterator[tuple[str, ArrayOrTensor]]:
        if (scattered := self._in_place()) is None or scattered.is_current:
            values = self.values
            yield from (
                values._arrays(f"{prefix}values.") if hasattr(values, "_arrays") else [(f"{prefix}values", values)]
            )
        yield f"{prefix}length", self.length

    def __iter__(self) -> Iterator[Any]:
        return iter((self.values, self.length))

    def __reduce__(self) -> tuple[Any, ...]:
        return Jagged._unchecked, (self.values, self.length, self._binding)

    def __repr__(self) -> str:
        return f"Jagged({', '.join(f'{path}: {describe(array)}' for path, array in self._arrays())})"


def offsets_of(length: ArrayOrTensor) -> ArrayOrTensor:
    """Int64 [rows + 1]: 0, and the running total of the flattened `length`."""
    length = length.reshape(-1)
    if is_tensor(length):
        return namespace(length).nn.functional.pad(length.cumsum(0), (1, 0))
    offsets = np.zeros(len(length) + 1, np.int64)
    np.cumsum(length, out=offsets[1:])
    return offsets


def spread(entries: ArrayOrTensor | Jagged, mask: ArrayOrTensor, pad: Any = 0) -> ArrayOrTensor | Jagged:
    """`entries` [total, ...] at the places of `mask`, and `pad` elsewhere."""
    if isinstance(entries, Jagged):
        return entries._like(entries.values, spread(entries.length, mask))
    shape = (*mask.shape, *entries.shape[1:])
    result = entries.new_full(shape, pad) if is_tensor(entries) else np.full(shape, pad, entries.dtype)
    put(result, mask, entries)
    return result


def joined(*batches: ArrayTree) -> ArrayTree:
    """The rows of several NumPy batches [n, ...] of one form, one after another, in new arrays."""

    def join(*parts: np.ndarray | Jagged) -> np.ndarray | Jagged:
        if not isinstance(parts[0], Jagged):
            return np.concatenate(cast("tuple[np.ndarray, ...]", parts))
        values, lengths = zip(*parts, strict=True)
        return parts[0]._like(joined(*values), np.concatenate(lengths))

    return tree_map(join, *batches)


def select(entries: ArrayOrTensor | Jagged, places: ArrayOrTensor | slice) -> ArrayOrTensor | Jagged:
    """`entries[places]`, by calls that are several times as quick as indexing, in the backward pass too."""
    if isinstance(entries, Jagged) or isinstance(places, slice):
        return entries[places]
    if not is_tensor(entries):
        return entries.take(places, 0)
    if not entries.is_floating_point():  # index_select lacks the wide unsigned integers
        return entries[places]
    return entries.index_select(0, places.reshape(-1)).reshape((*places.shape, *entries.shape[1:]))


def _check_room(rows: int, width: int, entries: ArrayTree) -> None:
    """One long row makes every row as wide."""
    arrays = [leaf.length if isinstance(leaf, Jagged) else leaf for leaf in leaves(entries)]
    size = rows * width * (1 + sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays))
    if size > UNCHECKED_BYTES and size > (free := available_memory()):
        raise MemoryLimitError(
            f"{rows:,} rows padded to {width:,} entries need {format_bytes(size)}, but {format_bytes(free)} is "
            "available. Pad fewer rows at once, as minibatches does with bucket=True, or use the values as they are."
        )


def _below(length: ArrayOrTensor, width: int) -> ArrayOrTensor:
    """[..., width]: whether each place is below its row's length."""
    places = namespace(length).arange(width, device=length.device) if is_tensor(length) else np.arange(width)
    return places < length[..., None]


def _places(starts: ArrayOrTensor, length: ArrayOrTensor) -> ArrayOrTensor:
    """The index of every entry of some rows."""
    length, offsets = length.reshape(-1), offsets_of(length)
    shifts, total = starts.reshape(-1) - offsets[:-1], int(offsets[-1])
    if is_tensor(length):
        numbers = namespace(length).arange(total, device=length.device)
        return shifts.repeat_interleave(length.long(), output_size=total) + numbers
    return shifts.repeat(length) + np.arange(total)


def _map_arrays(function: Callable[[ArrayOrTensor], ArrayOrTensor], tree: ArrayTree) -> ArrayTree:
    return tree_map(lambda leaf: leaf._map(function) if isinstance(leaf, Jagged) else function(leaf), tree)


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _checked_length(values: ArrayTree, length: ArrayOrTensor) -> ArrayOrTensor:
    """`length` in the kind of `values`, refused unless it counts their entries. Only lengths on the host are read."""
    arrays = leaves(values)
    if not arrays or not all(getattr(array, "ndim", 0) for array in arrays):
        fix = "Give an array or a tensor of all rows' entries, or a nest of them. rb.collate takes a list of rows."
        raise SchemaError(f"got {describe(values)}", fix, "Jagged.values")
    first = arrays[0].length if isinstance(arrays[0], Jagged) else arrays[0]
    if is_tensor(first):
        torch = namespace(first)
        length = length if is_tensor(length) else torch.tensor(np.asarray(length))
        length = length.to(first.device)
        if not length.is_cpu or torch.compiler.is_compiling():
            return length
    else:
        length = length.cpu().numpy() if is_tensor(length) else np.asarray(length)
    counts = np.asarray(length)
    if counts.size and (counts.dtype.kind not in "iu" or counts.min() < 0):
        raise SchemaError(f"got {describe(length)}", "Give whole numbers of at least 0.", "Jagged.length")
    if wrong := [array.shape[0] for array in arrays if array.shape[0] != counts.sum()]:
        problem = f"got {wrong[0]} entries, but the lengths add up to {counts.sum():.0f}"
        raise SchemaError(problem, "Give only the real entries. For padded ones, use rb.Padded.", "Jagged.values")
    if counts.dtype.kind != "i":
        return length.long() if is_tensor(length) else length.astype(np.int64)
    return length


def _checked_axes(axes: Any) -> tuple[int, ...]:
    if type(axes) is tuple and axes == (0,):
        return (0,)
    given = [as_int(axis) for axis in (axes if isinstance(axes, (tuple, list)) or np.iterable(axes) else [axes])]
    valid = sorted({axis for axis in given if axis is not None and axis >= 0})
    if not valid or valid != given:  # a negative axis would be taken for a leading axis
        fix = "Count them from 0 after the leading axes, in ascending order."
        raise SchemaError(f"got {axes!r}", fix, "Padded.axes")
    return tuple(valid)


def _rectangular(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        fix = "Pad them to one width, or write the list to a buffer, which pads it."
        raise SchemaError("got rows that differ in size", fix, f"Padded.{name}") from None


def _on_host(index: Any) -> Any:
    return index.cpu().numpy() if is_tensor(index) else index
