"""What a draw returns, and the memory for it."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import check_memory, repeat
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import assembler, leaves, named_leaves
from rlbuffers.replay.intake import Columns

Room = tuple[tuple[int, ...], Columns]  # the leading shape and the arrays of a batch that may be overwritten

_BESIDE_DATA = tuple(map(np.dtype, (np.int64, np.float32, np.float64)))
_FIX = "Give what an earlier, untrimmed draw of the same size returned."


class Drawn(NamedTuple):
    """A batch, all of it the caller's own.

    `keys` [n] are int64. `probabilities` [n], float64, are the chances that one draw gives each row, and `weights`
    [n], float32, are the importance weights that correct for them.
    """

    data: Any
    keys: Any
    weights: Any
    probabilities: Any


class Outputs:
    """Makes the arrays of batches with one layout, or checks those that a caller gives back."""

    def __init__(self, layout: Any) -> None:
        self.layout, self._slots, self.assemble = layout, leaves(layout), assembler(layout)
        self._last: tuple[Any, list[tuple[tuple[int, ...], np.dtype]]] = None, []
        self._accepted: tuple[Any, tuple[int, ...], Columns] = None, (), []

    def allocate(self, lead: tuple[int, ...]) -> Columns:
        known, arrays = self._last
        if lead != known:
            self.check(lead)
            self._last = known, arrays = lead, [((*lead, *slot.shape), slot.dtype) for slot in self._slots]
        return list(itertools.starmap(np.empty, arrays))

    def check(self, lead: tuple[int, ...]) -> None:
        check_memory(repeat(self._slots, *lead), "Draw fewer rows at once.")

    def accept(self, out: Any, lead: tuple[int | None, ...]) -> Room:
        """The leading shape and the columns of `out`, refused unless it fits `lead`, where None is any size."""
        data = out.data if isinstance(out, Drawn) else out
        known, found, columns = self._accepted
        if data is not known:
            columns = leaves(data)
            found = tuple(getattr(columns[0], "shape", ())[: len(lead)]) if columns else ()
            self._check_arrays(data, found)
            if _cannot_change(data):
                self._accepted = data, found, columns
        if found != lead and (
            len(found) != len(lead) or any(a not in (b, None) for a, b in zip(lead, found, strict=True))
        ):
            raise ConfigError(f"out has the leading shape {found}, but this draw's is {lead}. {_FIX}")
        for array, dtype in zip(out[1:] if data is not out else (), _BESIDE_DATA, strict=False):
            if not _fits(array, found[-1:], dtype):
                raise ConfigError(f"out's keys, weights and probabilities do not match its data. {_FIX}")
        return found, columns

    def _check_arrays(self, data: Any, lead: tuple[int, ...]) -> None:
        given, wanted = dict(named_leaves(data)), dict(named_leaves(self.layout))
        if list(given) != list(wanted):
            raise ConfigError(f"out has the arrays {list(given)}, but a draw has {list(wanted)}. {_FIX}")
        for (path, array), slot in zip(given.items(), self._slots, strict=True):
            if not _fits(array, (*lead, *slot.shape), slot.dtype):
                raise ConfigError(
                    f"out.{path or 'data'} is {describe(array)}, but a draw needs a contiguous, writable NumPy array "
                    f"of shape {(*lead, *slot.shape)} and dtype {slot.dtype}. {_FIX}"
                )
        by_address = sorted((array.ctypes.data, array.nbytes, path) for path, array in given.items() if array.size)
        for (address, size, path), (following, _, other) in itertools.pairwise(by_address):
            if address + size > following:
                raise ConfigError(f"out.{path} and out.{other} share memory, so one would overwrite the other. {_FIX}")


def _fits(array: Any, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return type(array) is np.ndarray and array.shape == shape and array.dtype == dtype and array.flags.carray


def _cannot_change(tree: Any) -> bool:
    """Whether a nest will always have the same arrays, unlike a dict."""
    return all(map(_cannot_change, tree)) if isinstance(tree, tuple) else tree is None or type(tree) is np.ndarray
