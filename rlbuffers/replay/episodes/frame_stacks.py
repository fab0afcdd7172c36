"""Observations that are stacks of frames, kept as one frame a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlbuffers.core.checks import as_int, whole_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.tree import Columns, join, named_leaves
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.field import Field, Site
from rlbuffers.schema.record import Record


class FrameStacks:
    """Which arrays of an observation are stacked, and how. With `size` None, no array is stacked.

    `axes` has the stack's axis for each such column, and `stored` is the observation's field with single frames.
    """

    def __init__(self, field: Field, size: int | None, axis: int, names: str | Sequence[str] | None) -> None:
        if size is None and (names is not None or axis != 0):
            raise ConfigError("stack_axis and stack_field have a meaning only with frame_stack. Give that too.")
        if as_int(axis) is None:
            raise ConfigError(f"stack_axis must be an integer, got {axis!r}.")
        self.size = 1 if size is None else whole_number("frame_stack", size)
        chosen = {} if size is None else _stacked_arrays(dict(_arrays(field, "")), self.size, axis, names)
        self._paths = [path for path, _ in named_leaves(field.layout(Site()))]
        self.axes = {self._paths.index(path): axis % len(array.shape) for path, array in chosen.items()}
        self.stored = _unstacked(field, "", chosen, axis)

    def frames(self, columns: Columns, place: int) -> Columns:
        """Columns of observations, with only the frame at `place` of each stack."""
        if not self.axes:
            return columns
        return [
            np.ascontiguousarray(self._by_frame(columns, i)[:, place]) if i in self.axes else column
            for i, column in enumerate(columns)
        ]

    def check_shift(self, observations: Columns, successors: Columns, unknown: np.ndarray | None) -> None:
        """Refuse a next observation that is not its observation shifted by one frame, unless it is `unknown`."""
        for i in self.axes:
            before, after = _bits(self._by_frame(observations, i)), _bits(self._by_frame(successors, i))
            wrong = (before[:, 1:] != after[:, :-1]).any(axis=tuple(range(1, before.ndim)))
            if unknown is not None:
                wrong &= ~unknown
            if wrong.any():
                raise SchemaError(
                    "is not the observation before it shifted by one frame",
                    "Check frame_stack and stack_axis. The newest frame comes last, and an episode's last step "
                    "leads to its true final observation, not to the reset.",
                    join("next_observation", self._paths[i]).rstrip("."),
                    int(wrong.argmax()),
                )

    def heads(self, observations: Columns, count: int) -> np.ndarray:
        """Int32 [count]: the slots that each first observation takes, negated if zeros precede those frames.

        A stack that begins with copies of one frame, or with zeros, as most do, needs no slots for them.
        """
        repeats, zeros = np.ones((count, self.size), bool), np.ones(count, bool)
        for i in self.axes:
            frames = _bits(self._by_frame(observations, i)).reshape(count, self.size, -1)
            repeats &= (frames == frames[:, :1]).all(axis=2)
            zeros &= ~frames[:, 0].any(axis=1)
        rest = self.size - repeats.cumprod(axis=1).sum(axis=1)
        return np.where(zeros & (rest > 0), -rest, rest + 1).astype(np.int32)

    def _by_frame(self, columns: Columns, i: int) -> np.ndarray:
        return np.moveaxis(columns[i], self.axes[i] + 1, 1) if self.axes[i] else columns[i]


def _bits(array: np.ndarray) -> np.ndarray:
    """The array as unsigned integers, so that NaN equals itself and 0.0 differs from -0.0."""
    if array.dtype.kind == "c":
        return _bits(np.stack([array.real, array.imag], axis=-1))
    return array.view(f"u{array.itemsize}")


def _arrays(field: Field, path: str) -> Iterator[tuple[str, Array]]:
    if type(field) is Array:
        yield path, field
    elif isinstance(field, Record):
        for name, member in zip(field.names, field.fields, strict=True):
            yield from _arrays(member, join(path, name))


def _stacked_arrays(arrays: dict[str, Array], size: int, axis: int, names: Any) -> dict[str, Array]:
    fitting = {path: a for path, a in arrays.items() if -len(a.shape) <= axis < len(a.shape) and a.shape[axis] == size}
    shapes = {path or "observation": array.shape for path, array in arrays.items()}
    if names is not None:
        names = list(names) if isinstance(names, list | tuple) else [names]
        if not names or not all(isinstance(name, str) and name in fitting for name in names):
            raise ConfigError(
                f"stack_field is {names}, but must name arrays with {size} on axis {axis}, among {shapes}."
            )
        return {name: fitting[name] for name in names}
    if not fitting:
        raise ConfigError(
            f"frame_stack is {size}, but no array of the observation has that size on axis {axis}: {shapes}. "
            "The schema describes the stacked observation."
        )
    rank = max(len(array.shape) for array in fitting.values())
    fitting = {path: array for path, array in fitting.items() if len(array.shape) == rank}
    if len(fitting) > 1:
        raise ConfigError(f"Any of {list(fitting)} could be a stack of {size}. Name those that are in stack_field.")
    return fitting


def _unstacked(field: Field, path: str, chosen: dict[str, Array], axis: int) -> Field:
    if chosen.get(path) is field:
        return Array(np.delete(np.array(chosen[path].shape), axis), chosen[path].dtype)
    if not isinstance(field, Record):
        return field
    members = zip(field.names, field.fields, strict=True)
    return Record(field.join([_unstacked(member, join(path, name), chosen, axis) for name, member in members]))
