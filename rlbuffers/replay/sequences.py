"""`SequenceReplayBuffer`: a queue of whole episodes, with no schema, padded when drawn."""

from __future__ import annotations

import contextlib
import math
import multiprocessing.context
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import check_memory
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.checks import SeedLike, generator, whole_number
from rlbuffers.core.errors import ConfigError, NotEnoughData, SchemaError
from rlbuffers.core.forks import watch_forks
from rlbuffers.core.machine import UNCHECKED_BYTES
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, leaves, named_leaves, tree_map
from rlbuffers.core.varying import Padded
from rlbuffers.replay import growing
from rlbuffers.replay.sequence_values import (
    Form,
    Values,
    by_key,
    check_same_nesting,
    dtypes_for,
    empty_shape,
    in_one_dtype,
    unequal_ranks,
    unwrapped,
)
from rlbuffers.schema.cast import cast
from rlbuffers.schema.field import Site
from rlbuffers.schema.slots import Slot


class SequenceReplayBuffer:
    """Keeps sequences of per-step dicts, and draws them as padded tensors [num_seq, T, ...] with a mask.

    A step holds numbers, arrays, tensors and lists of numbers, in dicts and tuples nested freely, and every step has
    the same keys. A key's dtype widens when a later value needs that. Python floats are drawn as float32, as in torch,
    unless that would round one beyond 2 ** 24. Once a key's shape has varied, it is drawn as a `Padded`, as wide as
    the batch's largest.

    Args:
        size: how many sequences are kept; the oldest is dropped. With None the buffer grows without bound.
        seed: for the draws; an int or a NumPy generator.
        mask_key: where a batch has its mask.

    >>> buffer = SequenceReplayBuffer(size=100, seed=0)
    >>> buffer.add([{"reward": 0}, {"reward": 0.5}])
    >>> buffer.add([{"reward": 2}])
    >>> batch = buffer.all()
    >>> batch["reward"].tolist(), batch["mask"].tolist()
    ([[0.0, 0.5], [2.0, 0.0]], [[True, True], [True, False]])
    """

    def __init__(self, size: int | None = None, seed: SeedLike = None, mask_key: str = "mask") -> None:
        self.size = None if size is None else whole_number("size", size)
        if not isinstance(mask_key, str):
            raise ConfigError(f"mask_key must be a string, got {mask_key!r}.")
        self.mask_key = mask_key
        self._rng = generator(seed)
        self._lengths: deque[int] = deque(maxlen=self.size)
        self._columns: ArrayTree = {}  # a `_Column` for each key, nested as a step is
        self._unchecked_bytes = 0  # added since the system was last asked for its free memory
        self._seeded, self._lock = seed is not None, threading.Lock()
        watch_forks(self)

    def _after_fork(self) -> None:
        """A copy in another process would repeat the original's draws."""
        self._lock = threading.Lock()
        if not self._seeded:
            self._rng = generator(None)

    def __len__(self) -> int:
        return len(self._lengths)

    def add(self, seq: Sequence[Mapping[Any, Any]]) -> None:
        """Keep a copy of a list of steps, on the CPU and without gradients. If it is refused, nothing changes."""
        incoming = by_key(self._checked(seq), Site())
        with self._lock:
            columns = self._columns or tree_map(lambda values: _Column.empty_for(values, self.size), incoming)
            columns = _widened(columns, incoming, Site())
            self._check_memory(sum(values.elements.nbytes for values in leaves(incoming)))
            # Whatever can fail has been done.
            tree_map(_Column.append, columns, incoming)
            self._columns = columns
            self._lengths.append(len(seq))

    def sample(self, num_seq: int, seq_len: int = 0) -> dict[Any, Any]:
        """A random window from each of `num_seq` sequences, as tensors [num_seq, T, ...] that the caller owns.

        The sequences are distinct when there are enough. What a sequence lacks of T steps is zeros at its end, and
        False in the mask [num_seq, T].

        Args:
            seq_len: T, the length of a window. With 0, whole sequences are drawn, and T is the longest's length.
        """
        num_seq, seq_len = whole_number("num_seq", num_seq), whole_number("seq_len", seq_len, 0)
        with self._lock:
            if not len(self):
                raise NotEnoughData("The buffer holds no sequence. Add one before sampling.")
            indexes = self._rng.choice(len(self), num_seq, replace=num_seq > len(self)).tolist()
            if not seq_len:
                return self._whole_sequences(indexes)
            lengths = np.array([self._lengths[index] for index in indexes])
            starts = self._rng.integers(np.maximum(lengths - seq_len, 0) + 1)
            stops = np.minimum(starts + seq_len, lengths)
            return self._batch(list(map(_Window, indexes, starts.tolist(), stops.tolist())), seq_len)

    def all(self) -> dict[Any, Any]:
        """Every sequence, oldest first, in the form of `sample`. An empty buffer gives only a mask of [0, 0]."""
        with self._lock:
            return self._whole_sequences(range(len(self)))

    def _whole_sequences(self, indexes: Iterable[int]) -> dict[Any, Any]:
        windows = [_Window(index, 0, self._lengths[index]) for index in indexes]
        return self._batch(windows, max((window.stop for window in windows), default=0))

    def _batch(self, windows: list[_Window], T: int) -> dict[Any, Any]:
        from torch import from_numpy

        mask = np.arange(T) < np.array([window.stop - window.start for window in windows])[:, None]
        batch = tree_map(lambda column: column.read(windows, mask), self._columns)
        return tree_map(from_numpy, {**batch, self.mask_key: mask})

    def _check_memory(self, added_bytes: int) -> None:
        """Refuse to grow once the system has no room for as much again as was added lately."""
        unchecked = self._unchecked_bytes + added_bytes
        check_memory(Slot((unchecked,), np.dtype(np.uint8)), "Give the buffer a size, or a smaller size.")
        self._unchecked_bytes = 0 if unchecked > UNCHECKED_BYTES else unchecked

    def _checked(self, seq: Any) -> list[Any]:
        # An iterator is refused, since it may hand out one dict or array again and again, changing it in between.
        if isinstance(seq, str | bytes | NamedArrayTuple) or not isinstance(seq, Sequence):
            raise SchemaError(f"got {describe(seq)}", "Give a list with one dict for each step.", "seq")
        if not seq:
            raise SchemaError("has no steps", "Add only sequences of at least one step.", "seq")
        steps = [step if type(step) is dict else unwrapped(step, Site()) for step in seq]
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
        self.__dict__.update({"_seeded": True, "_unchecked_bytes": 0, **state}, _lock=threading.Lock())
        if (spans := self.__dict__.pop("_spans", None)) is not None:  # pickled by version 0.1
            self._lengths = deque(growing.sequence_lengths(spans), self.size)
            self._columns = tree_map(
                lambda old: _Column(old.form, old.dtype, old.doubles, deque(old.split(self._lengths), self.size)),
                self._columns,
            )
        watch_forks(self)

    def __repr__(self) -> str:
        keys = [path for path, _ in named_leaves(self._columns)]
        return f"SequenceReplayBuffer(size={self.size}), holding {len(self)} sequences of {keys}"


class _Window(NamedTuple):
    sequence: int  # counted from the oldest
    start: int
    stop: int


@dataclass
class _Column:
    """One key: its `Values` in each sequence that is held, and the form and dtype that fit them all."""

    form: Form
    dtype: np.dtype
    needs_float64: bool
    sequences: deque[Values]

    @classmethod
    def empty_for(cls, values: Values, size: int | None) -> _Column:
        return cls(values.form(), values.elements.dtype, False, deque(maxlen=size))

    def widened_for(self, new: Values, site: Site) -> _Column:
        """This column, or a copy with a wider form or dtype, that can take `new`. `new` is converted to fit."""
        new.shapes = new.with_rank_of(self.form).shapes
        form, new_form, sequences = self.form, new.form(), self.sequences
        if form == (0,) and len(new_form) > 1:
            form = empty_shape(new_form)
            sequences = deque((held.with_rank_of(new_form) for held in sequences), sequences.maxlen)
        if len(form) != len(new_form):
            shown = tuple("any" if size is None else size for size in form)
            raise unequal_ranks(f"got the shape {tuple(new.shapes[0].tolist())}, but earlier steps had {shown}", site)
        form = tuple(size if size == other else None for size, other in zip(form, new_form, strict=True))
        if not new.elements.size or self._dtype_is_best_for(new.elements.dtype):
            with contextlib.suppress(SchemaError):
                new.elements = cast(new.elements, self.dtype, site)
                return _Column(form, self.dtype, self.needs_float64, sequences)
        *arrays, new.elements = in_one_dtype([*(held.elements for held in sequences), new.elements], site)
        converted = (replace(held, elements=array) for held, array in zip(sequences, arrays, strict=True))
        return _Column(form, new.elements.dtype, self.needs_float64, deque(converted, sequences.maxlen))

    def _dtype_is_best_for(self, new: np.dtype) -> bool:
        """A dtype that came only from empty arrays never is."""
        return self.dtype in dtypes_for(self.dtype, new)[:1] and any(held.elements.size for held in self.sequences)

    def append(self, values: Values) -> None:
        self.needs_float64 |= values.needs_float64
        self.sequences.append(values)

    def read(self, windows: list[_Window], mask: np.ndarray) -> np.ndarray | Padded:
        """The windows' values, [n, T, ...], with zeros where `mask` [n, T] is False."""
        # By name, since torch knows no ulonglong.
        dtype = "float32" if self.dtype == np.float64 and not self.needs_float64 else self.dtype.name
        if None in self.form:
            return self._read_padded(windows, mask, dtype)
        step_shape = tuple(size or 0 for size in self.form)
        step_size = math.prod(step_shape)
        rows = np.zeros((len(windows), mask.shape[1] * step_size), dtype)
        for row, (sequence, start, stop) in zip(rows, windows, strict=True):
            row[: (stop - start) * step_size] = self.sequences[sequence].elements[start * step_size : stop * step_size]
        return rows.reshape(*mask.shape, *step_shape)

    def _read_padded(self, windows: list[_Window], mask: np.ndarray, dtype: str) -> Padded:
        shapes, elements = np.zeros((*mask.shape, len(self.form)), np.int64), []
        for row, (sequence, start, stop) in zip(shapes, windows, strict=True):
            held = self.sequences[sequence]
            row[: stop - start] = held.shapes[start:stop]
            elements.append(held.elements[held.offsets[start] : held.offsets[stop]])
        varying = [axis for axis, size in enumerate(self.form) if size is None]
        widths = [most if size is None else size for size, most in zip(self.form, shapes.max(axis=(0, 1)), strict=True)]
        values, length = np.zeros((*mask.shape, *widths), dtype), shapes[..., varying].astype(np.int32)
        padded = Padded(values, length if len(varying) > 1 else length[..., 0], varying)
        fixed = [mask.ndim + axis for axis, size in enumerate(self.form) if size is not None]
        values[np.broadcast_to(np.expand_dims(padded.mask, fixed), values.shape)] = np.concatenate(elements)
        return padded


def _widened(columns: ArrayTree, incoming: ArrayTree, site: Site) -> ArrayTree:
    """The nest of columns, each widened to take its `Values` in `incoming`. No column is changed."""
    check_same_nesting(incoming, "this sequence", columns, "the earlier ones", site)
    if isinstance(columns, dict):
        return {key: _widened(column, incoming[key], site.child(key)) for key, column in columns.items()}
    if isinstance(columns, tuple):
        return tuple(_widened(column, incoming[i], site.child(f"item{i}")) for i, column in enumerate(columns))
    return None if columns is None else columns.widened_for(incoming, site)
