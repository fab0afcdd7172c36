"""Drawing batches, and putting them on a device, ahead of the learner."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import numpy as np

from rlbuffers.buffers.tensors import Device, to_torch
from rlbuffers.core.checks import switched_on, whole_number
from rlbuffers.core.errors import ConfigError, NotEnoughData, TableClosed, WaitTimeout
from rlbuffers.core.varying import _map_arrays
from rlbuffers.replay.storage.lock import holds_any_lock

Batch = TypeVar("Batch")

_THREAD_NAME = "rlbuffers-prefetch"


class BatchSource(Generic[Batch]):
    """Adds `batches` to a class that has `sample`: a table, a mixture, or the client of a served table."""

    def sample(self, n: int, *, trim: bool = False, timeout: float | None = None) -> Batch:
        """A named tuple with `data`, `keys`, `weights` and `probabilities`."""
        raise NotImplementedError

    def _may_draw_ahead(self) -> bool:
        """Whether a draw made now could be put back."""
        raise NotImplementedError

    def _was_cleared(self, keys: np.ndarray) -> bool:
        """Whether a table has been cleared since it gave this draw."""
        raise NotImplementedError

    def _put_back(self, keys: np.ndarray) -> None:
        """Undo a draw that nobody used."""
        raise NotImplementedError

    def batches(
        self,
        n: int,
        *,
        device: Device = None,
        prefetch: int = 2,
        trim: bool = False,
        count: int | None = None,
        timeout: float | None = None,
    ) -> Iterator[Batch]:
        """An iterator of draws as tensors. `keys` and `source` stay NumPy arrays.

        Args:
            n: rows in each draw.
            device: where the tensors go; the CPU by default.
            prefetch: how many batches a thread draws ahead. Those miss the latest rows, updates and weights.
            count: how many draws; by default there is no end.
            trim, timeout: as for `sample`.

        Stopping early loses nothing: the thread never draws ahead from a queue, and gives an epoch's rows back.

        >>> import rlbuffers as rb
        >>> table = rb.Table(rb.Array((), "int64"), 10)
        >>> key = table.add(7)
        >>> [batch.data for batch in table.batches(2, count=2)]
        [tensor([7, 7]), tensor([7, 7])]
        """
        n, prefetch = whole_number("n", n), whole_number("prefetch", prefetch, 0)
        count = None if count is None else whole_number("count", count, 0)
        trim = switched_on("trim", trim)
        upload, mark_in_use = _uploader(device)

        def draw(timeout: float | None) -> Any:
            drawn: Any = self.sample(n, trim=trim, timeout=timeout)
            data, weights, probabilities = upload((drawn.data, drawn.weights, drawn.probabilities))
            return drawn._replace(data=data, weights=weights, probabilities=probabilities)

        return _prefetched(self, draw, mark_in_use, prefetch, count, timeout)  # so bad arguments raise at the call


def _prefetched(
    source: BatchSource[Any],
    draw: Callable[[float | None], Any],
    mark_in_use: Callable[[Any], None],
    prefetch: int,
    count: int | None,
    timeout: float | None,
) -> Iterator[Any]:
    """`count` draws, up to `prefetch` of them made ahead by a thread.

    The thread never waits, and makes no draw that would be lost if the caller stopped. What it cannot draw, the
    caller draws, so waits, errors and Ctrl-C happen in the caller's thread.
    """

    def draw_ahead() -> Any:
        with contextlib.suppress(NotEnoughData, WaitTimeout, TableClosed):
            return draw(0) if source._may_draw_ahead() else None

    def put_back(future: Future[Any]) -> None:
        if not future.cancelled() and future.exception() is None and future.result() is not None:
            with contextlib.suppress(TableClosed):
                source._put_back(future.result().keys)

    pending: deque[Future[Any]] = deque()
    thread = ThreadPoolExecutor(1, _THREAD_NAME)
    try:
        for made in itertools.count(1) if count is None else range(1, count + 1):
            batch = None
            while batch is None and pending:
                batch = pending[0].result()
                future = pending.popleft()
                if batch is not None and source._was_cleared(batch.keys):
                    put_back(future)  # for a mixture's other tables
                    batch = None
            batch = draw(timeout) if batch is None else batch
            while len(pending) < (prefetch if count is None else min(prefetch, count - made)):
                pending.append(thread.submit(draw_ahead))
            mark_in_use(batch)
            yield batch
    finally:
        # The garbage collector may end this iterator anywhere: in the drawing thread itself, or in a call whose lock
        # that thread waits for.
        may_wait = not (holds_any_lock() or threading.current_thread().name.startswith(_THREAD_NAME))
        thread.shutdown(wait=may_wait, cancel_futures=True)
        for future in pending:
            future.add_done_callback(put_back)


def _uploader(device: Device) -> tuple[Callable[[Any], Any], Callable[[Any], None]]:
    """A function that puts a nest on the device, and a function to call on a batch just before the learner gets it."""
    import torch

    try:
        device = None if device is None else torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ConfigError(f"The device {device!r} cannot be used: {error}") from None
    if device is None or device.type != "cuda":
        return (lambda tree: to_torch(tree, device)), lambda _: None
    stream = torch.cuda.Stream(device)

    def upload(tree: Any) -> Any:
        with torch.cuda.stream(stream):
            tree = _map_arrays(lambda tensor: tensor.pin_memory().to(device, non_blocking=True), to_torch(tree))
        stream.synchronize()
        return tree

    def mark_in_use(batch: Any) -> None:
        # Otherwise a later upload could reuse the memory while the learner's kernels still read it.
        current, tensors = torch.cuda.current_stream(device), (batch.data, batch.weights, batch.probabilities)
        _map_arrays(lambda tensor: tensor.record_stream(current), tensors)

    return upload, mark_in_use
