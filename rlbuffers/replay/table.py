"""`Table`: a ring of rows of any schema."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.tree import leaves
from rlbuffers.replay.base import BaseTable
from rlbuffers.replay.header import DIRTY, END, INSERTED, START
from rlbuffers.replay.intake import Columns, Intake, row_priority
from rlbuffers.replay.waiting import NoRoom
from rlbuffers.schema.field import Field, Site, Slot
from rlbuffers.schema.record import as_field


class Table(BaseTable):
    """Up to `capacity` rows of `schema`; a new row takes the place of the oldest. Any thread may use it.

    Args:
        selector: which rows a draw returns; `Uniform()` by default.
        shared: other processes can use it too, once it is passed to them or attached.
        path: keep it in this file, which may exceed memory. It is shared, and reopens if the file exists.
        packed_bytes: store fields that vary without their padding, in this many bytes.
        min_size: readers wait until there are this many rows.
        samples_per_insert: readers wait rather than draw more rows than this for each row inserted, and writers
            wait while they are `max_lead` rows ahead of that rate (by default, `capacity`).
        timeout: the seconds that a call waits unless it gives its own.

    >>> import rlbuffers as rb
    >>> table = rb.Table({"words": rb.Ragged((8,), "int64")}, 2, seed=0)
    >>> table.extend([{"words": [1]}, {"words": [2, 2]}, {"words": [3, 3, 3]}])
    array([0, 1, 2])
    >>> table.get(table.keys(), trim=True).words.values.tolist()
    [[2, 2, 0], [3, 3, 3]]
    """

    kind, _bound = "Table", ("_gather",)

    def add(self, row: Any, priority: Any = None, *, priorities: Any = None, timeout: float | None = None) -> int:
        """Store one row, and return its key."""
        masses = self._masses(row_priority(priority, priorities), (1,))
        return int(self._patiently(timeout, self._insert, self._intake.row(row), 1, masses)[0])

    def extend(self, rows: Any, priorities: Any = None, *, timeout: float | None = None) -> np.ndarray:
        """Store a list of rows, or a batch with one leading axis, and return their keys. Of more rows than the table
        holds, the last stay. `priorities` are one for each row, or one for all."""
        if type(rows) is Rollout:
            raise SchemaError("got a rollout", "Give it to an rb.Replay; a Table takes one leading axis.", "rows")
        count = self._intake.count(rows)
        columns, masses = self._intake.columns(rows, count), self._masses(priorities, (count,))
        return self._patiently(timeout, self._insert, columns, count, masses)

    def _insert(self, columns: Columns, count: int, masses: np.ndarray | None) -> np.ndarray:
        header = self._header
        start, end = header[START], header[END]
        keys = np.arange(end, end + count, dtype=np.int64)
        writes = ((0, keys, columns),)
        floor, placement = self._store.plan(writes, count)
        if self._selector.consumes and floor > start:
            if floor > end:
                raise ConfigError(f"These {count} rows do not fit even in an empty queue. Add fewer at once.")
            raise NoRoom(f"The queue is full: it has {end - start} rows, and no room for {count} more.")
        if self._limits and count:
            self._limits.check_writer(header, end - start, end - start)
        header[DIRTY] = 1
        self._evict(floor, end + count)
        self._store.write(writes, floor, placement)
        if self._selector.has_masses:
            self._pool.enter(keys, masses, self._first_mass, (floor, end + count))
        header[END] = end + count
        header[INSERTED] += count
        header[DIRTY] = 0
        return keys

    def _describe(self) -> tuple[Sequence[Any], Any, dict[str, Slot]]:
        field = as_field(self.schema)
        self._intake, layout = Intake(field, self._site), field.layout(Site())
        if not leaves(layout):
            raise SchemaError("holds no array", "Give it at least one field.", "schema")
        return [layout], layout, {}

    def _bind(self, arrays: dict[str, np.ndarray]) -> None:
        self._gather = self._store.reader(0)

    def _rows(self) -> int:
        return max(self._header[END] - self._header[START], 0)

    def _holds(self, keys: np.ndarray, drawable: bool) -> np.ndarray:
        return (keys >= self._header[START]) & (keys < self._header[END])

    def _lead(self, n: int, keys: np.ndarray | None) -> tuple[Any, ...]:
        return (n,)

    def _read(self, keys: np.ndarray, columns: Columns, data: Any) -> None:
        self._gather(keys, columns)

    def _evict(self, floor: int, end: int) -> None:
        header = self._header
        if floor > end - self.capacity and floor > header[START] and self._selector.has_masses:
            self._pool.retire(header[START], min(floor, header[END]))  # no new row will take the place of some
        header[START] = floor

    def _rebuild(self) -> None:
        start, end = self._header[START], self._header[END]
        if self._selector.has_masses:
            self._pool.rebuild((np.arange(min(end, self.capacity)) - start) % self.capacity < end - start)

    def _counts(self) -> dict[str, int]:
        return {"episodes": 0, "unreachable": 0}

    @staticmethod
    def _part_fields(arguments: dict[str, Any]) -> dict[str, Field]:
        return {"rows": as_field(arguments["schema"])}
