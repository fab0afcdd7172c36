"""`SequenceReplayBuffer`: whole episodes, with no schema."""

from __future__ import annotations

import contextlib
import multiprocessing.context
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.checks import generator, whole_number
from rlbuffers.core.errors import ConfigError, NotEnoughData, SchemaError
from rlbuffers.core.forks import watch_forks
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves, named_leaves, tree_map
from rlbuffers.replay.growing import Column, Ring, Values, in_one_dtype, unequal_ranks
from rlbuffers.schema.binding import plain
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Site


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
        self._rng = generator(seed)
        self._spans = Ring((2,), np.dtype(np.int64))  # each sequence's length, and the steps ever added before it
        self._added = 0
        self._columns: dict[Any, Any] = {}  # nested as a step is
        self._seeded, self._lock = seed is not None, threading.Lock()
        watch_forks(self)

    def _after_fork(self) -> None:
        """A copy in another process would repeat the original's draws."""
        self._lock = threading.Lock()
        if not self._seeded:
            self._rng = generator(None)

    def __len__(self) -> int:
        return self._spans.count

    def add(self, seq: Sequence[Mapping[Any, Any]]) -> None:
        """Keep a copy of a list of steps, on the CPU and without gradients. If it is refused, nothing changes."""
        incoming = _transposed(self._checked(seq), Site())
        with self._lock:
            columns = _admitting(self._columns, incoming, Site()) if len(self) else tree_map(Column.of, incoming)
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
        state = {name: value for name, value in self.__dict__.items() if name != "_lock"}
        starts_a_process = multiprocessing.context.get_spawning_popen() is not None
        return {**state, "_rng": generator(None)} if starts_a_process and not self._seeded else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_seeded": True, **state}, _lock=threading.Lock())
        watch_forks(self)

    def __repr__(self) -> str:
        keys = [path for path, _ in named_leaves(self._columns)]
        return f"SequenceReplayBuffer(size={self.size}), holding {len(self)} sequences of {keys}"


@dataclass
class _Write:
    column: Column
    steps: Values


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
    """A list of steps as one nest of `Values`."""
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


def _as_steps(values: list[Any], kinds: set[type], site: Site) -> Values:
    if len(kinds) == 1 and isinstance(values[0], int | float | np.number | np.bool_):
        with contextlib.suppress(SchemaError):  # the long way finds the step at fault
            (elements,) = in_one_dtype([_as_array(values, site)], site)
            doubles = np.float64 in kinds or _outgrows_float32(elements)
            return Values(elements, np.zeros((len(values), 0), np.int64), doubles)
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
            raise unequal_ranks(f"got the shape {shape} in step {t}, but {model} in step {shapes.index(model)}", site)
    elements = np.concatenate(in_one_dtype(arrays, site), axis=None)
    stated = (a.dtype == np.float64 and a.size and not _is_python(v) for v, a in zip(values, arrays, strict=True))
    return Values(elements, np.array(shapes, np.int64), any(stated) or _outgrows_float32(elements))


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
