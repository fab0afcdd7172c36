"""When a caller waits for rows or room, for how long, and the error that ends the wait."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from rlbuffers.core.checks import real_number, whole_number
from rlbuffers.core.errors import ConfigError, NotEnoughData, RowsTimeout, TableClosed, WaitTimeout
from rlbuffers.replay.header import CLOSED, INSERTED, SAMPLED, Header

if TYPE_CHECKING:
    from rlbuffers.replay.base import BaseTable


class Hopeless(NotEnoughData):
    """More rows than the table could ever have, so that waiting is no use."""


class NoRoom(Exception):
    """A write must wait. The message says for what."""


class Limits:
    """Readers get `samples_per_insert` rows for each row inserted. A writer waits while it is `max_lead` rows ahead
    of them, and readers may then draw a batch of any size, so that the two never wait for each other."""

    def __init__(
        self, capacity: int, min_size: int | None, samples_per_insert: float | None, max_lead: int | None
    ) -> None:
        self.min_size = whole_number("min_size", 0 if min_size is None else min_size, 0)
        self.rate = None if samples_per_insert is None else real_number("samples_per_insert", samples_per_insert, 1e-9)
        self.max_lead = capacity if max_lead is None else whole_number("max_lead", max_lead)
        if self.min_size > capacity:
            raise ConfigError(f"min_size is {self.min_size}, but capacity is {capacity}. Lower min_size.")
        if max_lead is not None and self.rate is None:
            raise ConfigError("max_lead has a meaning only with samples_per_insert. Give that too, or neither.")

    def check_reader(self, header: Header, rows: int, n: int) -> None:
        if rows < self.min_size:
            raise NotEnoughData(f"The table has {rows} rows, but min_size is {self.min_size}.")
        if self.rate and (credit := self._credit(header, self.rate)) < min(n, self.max_lead * self.rate):
            raise NotEnoughData(
                f"samples_per_insert is {self.rate:g}: the {header[INSERTED]} rows inserted allow "
                f"{max(int(credit), 0)} more to be drawn, not {n}."
            )

    def check_writer(self, header: Header, rows: int, drawable: int) -> None:
        readers_may_draw = drawable and rows >= self.min_size
        if self.rate and readers_may_draw and self._credit(header, self.rate) >= self.max_lead * self.rate:
            raise NoRoom(
                f"samples_per_insert is {self.rate:g}, but {header[SAMPLED]} rows were drawn for {header[INSERTED]} "
                f"inserted: writers are max_lead={self.max_lead} rows ahead of the readers."
            )

    @staticmethod
    def _credit(header: Header, rate: float) -> float:
        return header[INSERTED] * rate - header[SAMPLED] + 1e-6  # 0.29 * 100 is just under 29


def seconds(timeout: Any) -> float:
    return timeout if timeout == float("inf") else real_number("timeout", timeout)


def reason_to_stop(table: BaseTable, unmet: Exception, waited: float, timeout: float | None) -> Exception | None:
    """What to raise, or None if the caller should wait on."""
    reading = isinstance(unmet, NotEnoughData)
    if reading and ((timeout is None and not table._limits) or isinstance(unmet, Hopeless)):
        return NotEnoughData(f"{unmet} Add rows first, or draw fewer.")
    if table._header[CLOSED]:
        return TableClosed(f"The table was closed, so the wait has ended. {unmet}")
    late = RowsTimeout if reading else WaitTimeout
    if timeout is None and table._memory.open_lock is None and threading.active_count() == 1:
        return late(f"{unmet} No other thread or process can change that, so waiting would never end.")
    if timeout is not None and waited >= timeout:
        return late(f"Timed out after {timeout:g} s. {unmet}")
    return None
