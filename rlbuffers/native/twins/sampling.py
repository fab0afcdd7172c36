"""The kernels that fill a rollout: writers, row copies, a step's sums, and waiting between processes."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rlbuffers.native.twins.heap import OFFSET_BITS

Writer = Callable[[int, Any], None]
Copier = Callable[[int, int, int], None]

FLAG_WIDTH = 16  # int32s in a flag, which fills a cache line


def array_writer(
    values: np.ndarray,
    fit: Callable[[Any], np.ndarray],
    length: np.ndarray | None = None,
    axes: tuple[int, ...] = (),
    pad: bytes = b"",
    /,
) -> Writer:
    """`write(row, value)` into the contiguous `values` [N, ...].

    With `length` (int32), a value may be short on the ascending `axes`: the rest of its row is filled with
    the element `pad` and its sizes are recorded. `fit` turns whatever does not fit into an array that does.
    The whole rest is filled on every write, because a learner may have written to it.
    """
    dtype, shape = values.dtype, values.shape[1:]
    if length is None:

        def write(row: int, value: Any) -> None:
            fits = type(value) is np.ndarray and value.dtype == dtype and value.shape == shape
            values[row] = value if fits else fit(value)

        return write

    filler = np.frombuffer(pad, dtype)[0]

    def write_leading(row: int, value: Any) -> None:
        fits = type(value) is np.ndarray and value.dtype == dtype and value.ndim == len(shape)
        if not (fits and value.shape[1:] == shape[1:] and len(value) <= shape[0]):
            value = fit(value)
        length[row] = count = len(value)
        values[row, :count] = value
        values[row, count:] = filler

    def write_any(row: int, value: Any) -> None:
        value = fit(value)
        values[row] = filler
        values[row][tuple(map(slice, value.shape))] = value
        length[row] = [value.shape[axis] for axis in axes] if len(axes) > 1 else value.shape[axes[0]]

    return write_leading if axes == (0,) else write_any


def record_writer(
    keys: tuple[Any, ...],
    children: tuple[Writer | None, ...],
    split: Callable[[Any], tuple[Any, ...]],
    ordered_types: set[type],
    lenient: bool,
    /,
) -> Writer:
    """`write(row, value)` that hands each member of `value` to its child; children beyond `keys` get None.

    `split` gives the members in the order of `keys`. It may be skipped for a dict with just those keys (or
    more, if `lenient`) and for a tuple of one of the `ordered_types`, if members are None where children are.
    """
    extra = (None,) * (len(children) - len(keys))

    def write(row: int, value: Any) -> None:
        for child, member in zip(children, (*split(value), *extra), strict=True):
            if child is not None:
                child(row, member)

    return write


def link_checker(
    links: np.ndarray,
    length: np.ndarray,
    nodes: np.ndarray,
    edges: np.ndarray,
    complain: Callable[[int], None],
    targets: np.ndarray | None = None,
    own: list[np.ndarray] | None = None,
    /,
) -> Writer:
    """A writer that stores nothing: it calls `complain(row)` unless that row of `links` [N, E, 2] has as many
    links as `edges` [N] counts, and all of them lie below its count of `nodes` [N].

    With `targets` [N], a link's second end lies below that instead. With a heap's `own` segment, `links` [N, 1] has
    each row's address in that.
    """
    counts = nodes, nodes if targets is None else targets

    def check(row: int, _: Any) -> None:
        ends = links[row] if own is None else own[0][links[row, 0] % (1 << OFFSET_BITS) :][: 8 * int(length[row])]
        real = ends.view(np.uint32).reshape(-1, 2)[: length[row]]
        if length[row] != edges[row] or (real >= [count[row] for count in counts]).any():
            complain(row)

    return check


def row_copier(targets: list[np.ndarray], sources: list[np.ndarray], /) -> Copier:
    """`copy(to, start, count)` that moves a run of rows from each contiguous source to its target."""
    pairs = list(zip(targets, sources, strict=True))

    def copy(to: int, start: int, count: int) -> None:
        for target, source in pairs:
            target[to : to + count] = source[start : start + count]

    return copy


def gather(targets: list[np.ndarray], sources: list[np.ndarray], index: np.ndarray, /) -> None:
    """`target[i] = source[index[i]]` for each pair of contiguous arrays; `index` is int64."""
    for target, source in zip(targets, sources, strict=True):
        target[: len(index)] = source.take(index, axis=0)


def step_tally(
    rewards: np.ndarray, totals: np.ndarray, stored: np.ndarray, keys: np.ndarray, stride: int, /
) -> Callable[[int], int]:
    """`tally(row)` that adds the float64 `rewards` [n] to `totals` [n], stores them in the float32 `stored` [N]
    from `row` on, and adds `stride` to the int64 `keys` [n]. It returns the place of the first finite reward
    that became infinite, or -1."""

    def tally(row: int) -> int:
        with np.errstate(over="ignore", invalid="ignore"):
            np.add(totals, rewards, totals)
            stored[row : row + len(rewards)] = narrow = rewards.astype(np.float32)
        np.add(keys, stride, keys)
        overflowed = np.isinf(narrow) & ~np.isinf(rewards)
        return int(overflowed.argmax()) if overflowed.any() else -1

    return tally


def all_finite(values: np.ndarray, /) -> bool:
    """Whether contiguous float32 or float64 `values` have no NaN and no infinity."""
    return bool(np.isfinite(values).all())


def post(flags: np.ndarray, value: int, /) -> None:
    """Set `flags` [n, FLAG_WIDTH] to `value`. Whoever sees that also sees everything written before."""
    _fence()
    flags[:, 0] = value


def wait(flags: np.ndarray, target: int, spin: float, give_way: float, timeout: float, /) -> bool:
    """Whether every flag reached `target` within `timeout` seconds.

    Spins for `spin` seconds, offers the core to others for `give_way` more, and then sleeps.
    """
    start, values = time.perf_counter(), flags[:, 0]
    while min(values.tolist(), default=target) < target:
        waited = time.perf_counter() - start
        if waited >= timeout:
            return False
        if waited < spin + give_way and hasattr(os, "sched_yield"):
            os.sched_yield()
        else:
            time.sleep(min(waited / 8, 1e-3))
    _fence()
    return True


def _fence() -> None:
    """Python has no memory barrier, but releasing a lock and then taking one orders accesses on ARM too."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
