"""When a reader waits for rows, or a writer for room."""

from __future__ import annotations

from rlbuffers.core.checks import real_number, whole_number
from rlbuffers.core.errors import ConfigError, NotEnoughData
from rlbuffers.replay.storage.header import INSERTED, SAMPLED, Header


class ExceedsCapacity(NotEnoughData):
    """A draw needs more rows than the table can hold, so waiting cannot help."""


class WriteBlocked(Exception):
    """A write must wait. The message says for what."""


class RateLimiter:
    """Holds readers back until `min_size`, and then to `samples_per_insert` rows for each row inserted.

    A writer waits while it is `max_lead` rows ahead of the readers. Readers may then draw a batch of any size, so that
    the two never wait for each other.
    """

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
            raise WriteBlocked(
                f"samples_per_insert is {self.rate:g}, but {header[SAMPLED]} rows were drawn for {header[INSERTED]} "
                f"inserted: writers are max_lead={self.max_lead} rows ahead of the readers."
            )

    @staticmethod
    def _credit(header: Header, rate: float) -> float:
        return header[INSERTED] * rate - header[SAMPLED] + 1e-6  # 0.29 * 100 is just under 29


def checked_timeout(timeout: float) -> float:
    return timeout if timeout == float("inf") else real_number("timeout", timeout)
