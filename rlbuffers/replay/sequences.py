"""`SequenceReplayBuffer`: whole episodes, with no schema."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import check_memory
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.errors import ConfigError, NotEnoughData, SchemaError, whole_number
from rlbuffers.core.padded import Padded
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves, named_leaves, tree_map
from rlbuffers.schema.binding import plain
from rlbuffers.schema.cast import cast, to_numbers
from rlbuffers.schema.field import Site, Slot


class SequenceReplayBuffer:
    """Keeps sequences of per-step dicts, and draws them as padded tensors [num_seq, T, ...] with a mask.

    `size` counts sequences, and the oldest is overwritten; with `None` the buffer grows without bound.

    A step holds numbers, arrays, tensors and lists of numbers, in dicts and tuples nested freely, and every step has
    the same keys. A key's dtype widens when a later value needs that. Python floats are drawn as float32, as in torch,
    unless that would round one beyond 2 ** 24. Once a key's shape has varied, it is drawn as a `Padded`, as wide as
    the batch's largest.

    >>> buffer = SequenceReplayBuffer(size=100, seed=0)
    >>> buffer.add([{"reward": 0}, {"reward": 0.5}])
    >>> buffer.add([{"reward": 2}])
    >>> batch = buffer.all()
    >>> batch["reward"].tolist(), batch["mask"].tolist()
    ([[0.0, 0.5], [2.0, 0.0]], [[True, True], [True, False]])
    """

    def __init__(self, size: int | None = None, seed: Any = None, mask_key: str = "mask") -> None:
        self.size = None if size is None else whole_number("size", size)
        if not isinstance(mask_key, str):
            raise ConfigError(f"mask_key must be a string, got {mask_key!r}.")
        self.mask_key = mask_key
        try:
            self._rng = np.random.default_rng(seed)
        except (TypeError, ValueError):
            problem = f"seed must be a whole number of at least 0, or a NumPy generator, got {seed!r}."
            raise ConfigError(problem) from None
        self._spans = _Ring((2,), np.dtype(np.int64))  # each sequence's length, and the steps ever added before it
        self._added = 0
        self._columns: dict[Any, Any] = {}  # nested as a step is
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._spans.count

    def add(self, seq: Sequence[Mapping[Any, Any]]) -> None:
        """Keep a copy of a list of steps, on the CPU and without gradients. If it is refused, nothing changes."""
        incoming = _transposed(self._checked(seq), Site())
        with self._lock:
            columns = _admitting(self._columns, incoming, Site()) if len(self) else tree_map(_Column.of, incoming)
            writes = leaves(tree_map(_Write, columns, incoming))
            evicted = int(len(self) == self.size)
            leaving = int(self._spans.take(0)[0]) if evicted else 0
            self._spans.reserve(1 - evicted)
            for write in writes:
                write.column.reserve(write.steps, leaving)
            # Whatever can fail has been done.
            for write in writes:
                write.column.push(write.steps, leaving)
            self._spans.push(np.array([[len(seq), self._added]]), evicted)
            self._columns, self._added = columns, self._added + len(seq)

    def sample(self, num_seq: int, seq_len: int = 0) -> dict[Any, Any]:
        """A random window of `seq_len` steps from each of `num_seq` sequences, or the whole of each for 0.

        The sequences are distinct when there are enough. T is `seq_len`, or the longest drawn; what a sequence
        lacks is zeros at its end, and False in the mask [num_seq, T]. The tensors are the caller's own.
        """
        num_seq, seq_len = whole_number("num_seq", num_seq), whole_number("seq_len", seq_len, 0)
        with self._lock:
            if not len(self):
                raise NotEnoughData("The buffer holds no sequence. Add one before sampling.")
            lengths, starts = self._located(self._rng.choice(len(self), num_seq, replace=num_seq > len(self)))
            if seq_len:
                starts = starts + self._rng.integers(np.maximum(lengths - seq_len, 0) + 1)
            return self._batch(starts, lengths, seq_len or int(lengths.max()))

    def all(self) -> dict[Any, Any]:
        """Every sequence, oldest first, in the form of `sample`. An empty buffer gives only a mask of [0, 0]."""
        with self._lock:
            if not len(self):
                return self._batch(np.zeros(0, np.int64), np.zeros(0, np.int64), 0)
            lengths, starts = self._located(np.arange(len(self)))
            return self._batch(starts, lengths, int(lengths.max()))

    def _located(self, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each one's length, and its first step counted from the oldest that is held."""
        lengths, before = self._spans.take(sequences).T
        return lengths, before - self._spans.take(0)[1]

    def _batch(self, starts: np.ndarray, lengths: np.ndarray, width: int) -> dict[Any, Any]:
        from torch import from_numpy

        times = np.arange(width)
        mask = times < lengths[:, None]
        steps, padding = (starts[:, None] + times) * mask, np.nonzero(~mask)
        batch = tree_map(lambda column: tree_map(from_numpy, column.take(steps, padding)), self._columns)
        return {**batch, self.mask_key: from_numpy(mask)}

    def _checked(self, seq: Any) -> list[Any]:
        # An iterator is refused, since it may hand out one dict or array again and again, changing it in between.
        if isinstance(seq, str | bytes | NamedArrayTuple) or not isinstance(seq, Sequence):
            raise SchemaError(f"got {describe(seq)}", "Give a list with one dict for each step.", "seq")
        if not seq:
            raise SchemaError("has no steps", "Add only sequences of at least one step.", "seq")
        steps = [step if type(step) is dict else _unwrapped(step, Site()) for step in seq]
        for t, step in enumerate(steps):
            if not isinstance(step, Mapping) or not step:
                raise SchemaError(f"step {t} is {describe(step)}", "Give a dict of values for each step.", "seq")
            if self.mask_key in step:
                fix = "Rename your key, or make the buffer with another mask_key."
                raise SchemaError(f"is a key of step {t}, and also where the padding's mask goes", fix, self.mask_key)
        return steps

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def __repr__(self) -> str:
        keys = [path for path, _ in named_leaves(self._columns)]
        return f"SequenceReplayBuffer(size={self.size}), holding {len(self)} sequences of {keys}"


class _Ring:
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
class _Steps:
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


class _Column:
    """One key's values, for every step that is held. Those of varying shape are kept without padding."""

    def __init__(self, form: tuple[int | None, ...], dtype: np.dtype) -> None:
        self.form, self.dtype, self.doubles = form, np.dtype(dtype.name), False  # torch knows no ulonglong
        self.axes = [axis for axis, size in enumerate(form) if size is None]
        self.values = _Ring(() if self.axes else tuple(size or 0 for size in form), self.dtype)
        # Where the shape varies: for each step, the elements ever added before it, and then its shape.
        self.places, self.added = _Ring((1 + len(form),), np.dtype(np.int64)), 0

    @classmethod
    def of(cls, steps: _Steps) -> _Column:
        return cls(steps.form(), steps.elements.dtype)

    def admitting(self, steps: _Steps, site: Site) -> _Column:
        """This column, or a wider copy of it, that holds `steps` too. `steps` is cast to its dtype."""
        steps.fill_in_axes(self.form)
        theirs, form = steps.form(), self.form
        if form == (0,) and len(theirs) > 1:
            form = (0, *(size or 0 for size in theirs[1:]))
        if len(form) != len(theirs):
            shown = tuple("any" if size is None else size for size in form)
            came = tuple(steps.shapes[0].tolist())
            raise _unequal_ranks(f"got the shape {came}, but earlier steps had {shown}", site)
        form = tuple(size if size == other else None for size, other in zip(form, theirs, strict=True))
        suits = self.values.count and self.dtype in _dtypes_for(self.dtype, steps.elements.dtype)[:1]
        if form == self.form and (suits or not steps.elements.size):
            with contextlib.suppress(SchemaError):
                steps.elements = cast(steps.elements, self.dtype, site)
                return self
        held = self._contents()
        held.fill_in_axes(theirs)
        held.elements, steps.elements = _in_one_dtype([held.elements, steps.elements], site)
        wider = _Column(form, held.elements.dtype)
        wider.reserve(held, 0)
        wider.push(held, 0)
        return wider

    def reserve(self, steps: _Steps, leaving: int) -> None:
        if self.axes:
            self.places.reserve(len(steps.shapes) - leaving)
            self.values.reserve(steps.elements.size - self._elements_in(leaving))
        else:
            self.values.reserve(len(steps.shapes) - leaving)

    def push(self, steps: _Steps, leaving: int) -> None:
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

    def _contents(self) -> _Steps:
        if self.axes:
            return _Steps(self.values.rows(), self.places.rows()[:, 1:], self.doubles)
        shapes = np.tile(np.array(self.form, np.int64), (self.values.count, 1))
        return _Steps(self.values.rows().ravel(), shapes, self.doubles)


@dataclass
class _Write:
    column: _Column
    steps: _Steps


def _unwrapped(value: Any, site: Site) -> Any:
    """A row of a buffer as its plain value, and a named tuple as a dict."""
    value = plain(value, site)
    named = isinstance(value, tuple) and hasattr(value, "_fields")
    return dict(zip(value._fields, value, strict=True)) if named else value


def _outline(value: Any) -> Any:
    """What must agree between steps, at one level of their nesting."""
    if isinstance(value, Mapping):
        return value.keys()
    return len(value) if isinstance(value, tuple) else None if value is None else "numbers"


def _check_alike(value: Any, where: str, other: Any, elsewhere: str, site: Site) -> None:
    if _outline(value) == _outline(other):
        return
    if isinstance(value, Mapping) and isinstance(other, Mapping):
        key = next(key for key in (*value, *other) if (key in value) != (key in other))
        has, lacks = (where, elsewhere) if key in value else (elsewhere, where)
        fix = "Give every step the same keys, with a placeholder where there is no value."
        raise site.child(key).error(f"is in {has}, but not in {lacks}", fix)

    def name(node: Any) -> str:
        if isinstance(node, tuple):
            return f"a tuple of {len(node)}"
        return "a dict" if isinstance(node, Mapping) else str(_outline(node))

    fix = "Give every step the same nesting. What varies in size goes in a list or an array, which may be empty."
    raise site.error(f"holds {name(value)} in {where}, but {name(other)} in {elsewhere}", fix)


def _transposed(values: list[Any], site: Site) -> Any:
    """A list of steps as one nest of `_Steps`."""
    kinds = set(map(type, values))
    if any(issubclass(kind, tuple) for kind in kinds):
        values = [_unwrapped(value, site) for value in values]
        kinds = set(map(type, values))
    if not any(issubclass(kind, Mapping | tuple | None) for kind in kinds):
        return _as_steps(values, kinds, site)
    first = values[0]
    outline = _outline(first)
    for t, value in enumerate(values):
        if _outline(value) != outline:
            _check_alike(value, f"step {t}", first, "step 0", site)
    if isinstance(first, Mapping):
        return {key: _transposed([value[key] for value in values], site.child(key)) for key in first}
    if isinstance(first, tuple):
        return tuple(_transposed([value[i] for value in values], site.child(f"item{i}")) for i in range(len(first)))
    return None


def _admitting(columns: Any, incoming: Any, site: Site) -> Any:
    _check_alike(incoming, "this sequence", columns, "the earlier ones", site)
    if isinstance(columns, dict):
        return {key: _admitting(column, incoming[key], site.child(key)) for key, column in columns.items()}
    if isinstance(columns, tuple):
        return tuple(_admitting(column, incoming[i], site.child(f"item{i}")) for i, column in enumerate(columns))
    return None if columns is None else columns.admitting(incoming, site)


def _as_steps(values: list[Any], kinds: set[type], site: Site) -> _Steps:
    if len(kinds) == 1 and isinstance(values[0], int | float | np.number | np.bool_):
        with contextlib.suppress(SchemaError):  # the long way finds the step at fault
            (elements,) = _in_one_dtype([_as_array(values, site)], site)
            doubles = np.float64 in kinds or _outgrows_float32(elements)
            return _Steps(elements, np.zeros((len(values), 0), np.int64), doubles)
    arrays = []
    for t, value in enumerate(values):
        try:
            arrays.append(value if type(value) is np.ndarray and value.dtype.kind in "biuf" else _as_array(value, site))
        except SchemaError as error:
            raise site.error(f"in step {t}, {error.problem}", error.fix) from None
    shapes = [array.shape for array in arrays]
    model = next((shape for shape in shapes if shape != (0,)), (0,))
    if len(model) > 1:  # an empty list has lost its other axes
        shapes = [(0, *model[1:]) if shape == (0,) else shape for shape in shapes]
    for t, shape in enumerate(shapes):
        if len(shape) != len(model):
            raise _unequal_ranks(f"got the shape {shape} in step {t}, but {model} in step {shapes.index(model)}", site)
    elements = np.concatenate(_in_one_dtype(arrays, site), axis=None)
    stated = (a.dtype == np.float64 and a.size and not _is_python(v) for v, a in zip(values, arrays, strict=True))
    return _Steps(elements, np.array(shapes, np.int64), any(stated) or _outgrows_float32(elements))


def _as_array(value: Any, site: Site) -> np.ndarray:
    try:
        array = to_numbers(value, site)
    except SchemaError:
        fix = "Give numbers of up to 64 bits, alone or in a dense, rectangular array. For other kinds, use rb.Replay."
        raise site.error(f"got {describe(value)}", fix) from None
    return array if array.dtype.kind in "biufc" else array.astype(np.float32)  # only an empty one is of another kind


def _is_python(value: Any) -> bool:
    """Whether `value` has only Python's own numbers, which state no width."""
    return all(map(_is_python, value)) if isinstance(value, list | tuple) else type(value) in (float, int, bool)


def _outgrows_float32(elements: np.ndarray) -> bool:
    """Whether float32 would round a value by as much as 1."""
    if elements.dtype not in (np.int32, np.uint32, np.int64, np.uint64, np.float64):
        return False
    large = elements[(elements > 2**24) | (elements < np.int64(-(2**24)))]
    with np.errstate(over="ignore"):
        return bool((large.astype(np.float32) != large).any())


def _dtypes_for(*given: np.dtype) -> list[np.dtype]:
    """The dtypes that may hold values of all those, best first. As in torch, an integer alone widens no float."""
    if inexact := [dtype for dtype in given if dtype.kind in "fc"]:
        options = [np.result_type(*inexact, least) for least in (np.float16, np.float32, np.float64)]
        return [dtype for dtype in options if dtype.itemsize <= (16 if dtype.kind == "c" else 8)]
    common = np.result_type(*given)
    return [np.dtype(np.int64), np.dtype(np.uint64)] if common.kind == "f" else [common]


def _in_one_dtype(arrays: list[np.ndarray], site: Site) -> list[np.ndarray]:
    """`arrays` in a dtype that changes none of their values. An empty one has no say."""
    given = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    for dtype in _dtypes_for(*given):
        with contextlib.suppress(SchemaError):
            return [cast(array, dtype, site) for array in arrays]
    found = " and ".join(sorted(map(str, given)))
    raise site.error(f"got {found} values, which no dtype of a tensor holds exactly", "Convert them yourself.")


def _unequal_ranks(problem: str, site: Site) -> SchemaError:
    return site.error(problem, "Sizes may vary between steps, but the number of axes may not. Reshape the value.")
