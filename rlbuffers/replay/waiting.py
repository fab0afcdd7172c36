"""How long a caller waits for rows or room, and the error that ends the wait."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from rlbuffers.core.errors import NotEnoughData, RowsTimeout, TableClosed, WaitTimeout, real_number
from rlbuffers.replay.header import CLOSED

if TYPE_CHECKING:
    from rlbuffers.replay.base import BaseTable


class Hopeless(NotEnoughData):
    """More rows than the table could ever have, so that waiting is no use."""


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
