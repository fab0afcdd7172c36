"""`Table`: a ring of rows of any schema."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.tree import ArrayTree, Columns, leaves
from rlbuffers.replay.base import BaseTable, TableLayouts
from rlbuffers.replay.storage.batch_arrays import BatchShape
from rlbuffers.replay.storage.header import DIRTY, END, INSERTED, START
from rlbuffers.replay.storage.rate_limit import WriteBlocked
from rlbuffers.replay.storage.trimming import trimmed_reader
from rlbuffers.replay.storage.validate import Validator, row_priority
from rlbuffers.schema.field import Field, Site
from rlbuffers.schema.record import as_field


class Table(BaseTable):
    """Up to `capacity` rows of `schema`; a new row takes the place of the oldest. Any thread may use it.

    Args:
        schema: the fields of one row.
        selector: which rows a draw returns; `Uniform()` by default.
        shared: other processes can use the table too, once it is passed to them or attached.
        path: keep the table in this file, which may exceed memory. It is shared, and reopens if the file exists.
        packed_bytes: store fields that vary without their padding, in this many bytes. A shared or mapped table
            needs it if a field has no maximum; a private one otherwise grows.
        compress: "lz4" or "zstd" for the large arrays, or a dict of those by dotted path. Rows come back exact.
        min_size: readers wait until there are this many rows.
        samples_per_insert: readers wait rather than draw more rows than this for each row inserted, and writers
            wait while they are `max_lead` rows ahead of that rate (by default, `capacity`).
        timeout: the seconds that a call waits unless it gives its own.
        seed: for the draws; an int or a NumPy generator.

    Given a folder, the `path` file is `table.rlbuffers` in it. A table that would not fit in memory is refused before
    anything is allocated. A write that does not fit raises `MemoryLimitError`, or `StorageError` for a full disk, and
    changes nothing.

    A private table's fields with no maximum take 1.25 times their size after they grow or shrink, and its compressed
    arrays about 1.06 times when it is full. Both take at most twice their size, and the old memory is held too while it
    is replaced. In a shared or mapped table, only the compressed rows that are held have pages, though only Linux gives
    back those of evicted rows.

    In a dict of `compress`, an array's path counts whatever its size, a nest's covers the large arrays in it, the
    longest path decides, and None leaves an array out. `table.compress` has the arrays that were chosen. Each array or
    frame is encoded by itself, without the GIL but under the table's lock. A draw decodes only what it returns, and
    raises `FormatError` for damaged bytes.

    The handles of a shared table share one generator. `pickle` and `deepcopy` make a private copy, except of a table in
    a file. Unless a `seed` was given, each copy in another process makes draws of its own. A reader's `WaitTimeout` is
    also a `NotEnoughData`, which is raised at once if no other thread or process could end the wait. Leaving a `with`
    block closes the table for the handle that made it, and for any other only ends that handle.

    A handler, selector or view that draws from or changes the table in the middle of another call gets a `WaitTimeout`
    at once. If a signal handler calls `save` during a write, that write is saved as if its writer had died.

    >>> import rlbuffers as rb
    >>> table = rb.Table({"words": rb.Ragged((8,), "int64")}, 2, seed=0)
    >>> table.extend([{"words": [1]}, {"words": [2, 2]}, {"words": [3, 3, 3]}])
    array([0, 1, 2])
    >>> table.get(table.keys(), trim=True).words.values.tolist()
    [[2, 2, 0], [3, 3, 3]]
    """

    kind, _bound_attributes = "Table", ("_gather", "_gather_trimmed")

    def add(
        self,
        row: ArrayTree,
        priority: ArrayLike | None = None,
        *,
        priorities: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> int:
        """Store one row, and return its key. `priorities` is another name for `priority`."""
        masses = self._masses(row_priority(priority, priorities), (1,))
        return int(self._retry_until_ready(timeout, self._insert, self._validator.row(row), 1, masses)[0])

    def extend(
        self, rows: ArrayTree, priorities: ArrayLike | None = None, *, timeout: float | None = None
    ) -> np.ndarray:
        """Store several rows, and return their keys, [n]. Of more rows than the table holds, the last stay.

        Args:
            rows: a list of n rows, or a nest of arrays [n, ...].
            priorities: [n], or one number for all. By default, the highest priority seen.
            timeout: seconds to wait for room in a queue, or for the rate limit.
        """
        if type(rows) is Rollout:
            raise SchemaError("got a rollout", "Give it to an rb.Replay; a Table takes one leading axis.", "rows")
        count = self._validator.count(rows)
        columns, masses = self._validator.columns(rows, count), self._masses(priorities, (count,))
        return self._retry_until_ready(timeout, self._insert, columns, count, masses)

    def _insert(self, columns: Columns, count: int, masses: np.ndarray | None) -> np.ndarray:
        header = self._header
        start, end = header[START], header[END]
        keys = np.arange(end, end + count, dtype=np.int64)
        writes = ((0, keys, columns),)
        new_start, placement = self._store.plan(writes, count)
        if self._selector.consumes and new_start > start:
            if new_start > end:
                raise ConfigError(f"These {count} rows do not fit even in an empty queue. Add fewer at once.")
            raise WriteBlocked(f"The queue is full: it has {end - start} rows, and no room for {count} more.")
        if self._rate_limiter and count:
            self._rate_limiter.check_writer(header, end - start, end - start)
        header[DIRTY] = 1
        self._evict(new_start, end + count)
        self._store.write(writes, new_start, placement)
        if self._selector.has_masses:
            self._pool.add_masses(keys, masses, self._first_mass, new_start, end + count)
        header[END] = end + count
        header[INSERTED] += count
        header[DIRTY] = 0
        return keys

    def _layouts(self) -> TableLayouts:
        field = as_field(self.schema)
        self._validator, layout = Validator(field, self._site), field.layout(Site())
        if not leaves(layout):
            raise SchemaError("holds no array", "Give it at least one field.", "schema")
        return TableLayouts([layout], layout, {})

    def _bind(self, arrays: dict[str, np.ndarray]) -> None:
        self._gather = self._store.reader(0)
        self._pool.read_with(self.get)
        self._trimmed = trimmed_reader(self._store, self._allocator.layout, [0])
        self._gather_trimmed = (self._trimmed or self._store).reader(0)

    def _row_count(self) -> int:
        return max(self._header[END] - self._header[START], 0)

    def _contains(self, keys: np.ndarray, drawable: bool) -> np.ndarray:
        return (keys >= self._header[START]) & (keys < self._header[END])

    def _batch_shape(self, n: int, keys: np.ndarray | None) -> BatchShape:
        return (n,)

    def _read(self, keys: np.ndarray, columns: Columns, data: ArrayTree) -> None:
        self._gather(keys, columns)

    def _read_trimmed(self, keys: np.ndarray, columns: Columns) -> None:
        self._gather_trimmed(keys, columns)

    def _evict(self, new_start: int, end: int) -> None:
        header = self._header
        if new_start > end - self.capacity and new_start > header[START] and self._selector.has_masses:
            self._pool.deactivate(header[START], min(new_start, header[END]))  # not all are overwritten
        header[START] = new_start

    def _rebuild(self) -> None:
        start, end = self._header[START], self._header[END]
        if self._selector.has_masses:
            self._pool.rebuild((np.arange(min(end, self.capacity)) - start) % self.capacity < end - start)

    def _counts(self) -> dict[str, int]:
        return {"episodes": 0, "unreachable": 0}

    @staticmethod
    def _part_fields(arguments: dict[str, Any]) -> dict[str, Field]:
        return {"rows": as_field(arguments["schema"])}
