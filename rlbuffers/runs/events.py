"""A log's numbers as TensorBoard events."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.checks import require


class Events:
    """A new event file in `folder`, in which TensorBoard forgets what earlier ones hold from `first_step` on.

    It uses TensorBoard's records but not its writer, whose thread would be in the way of forked workers.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._messages = require("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._records = require("tensorboard.summary.writer.record_writer", "tensorboard").RecordWriter(self)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # files are read in the order of their names
        self._path = folder / f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.rlbuffers"
        self._waiting = bytearray()
        self._add(file_version="brain.Event:2")
        self._add(step=first_step, session_log={"status": self._messages.SessionLog.START})

    def add(self, step: int, row: Mapping[str, float | str]) -> None:
        with np.errstate(over="ignore"):
            values = [
                {"tag": name.encode(errors="backslashreplace").decode(), "simple_value": float(np.float32(value))}
                for name, value in row.items()
                if not isinstance(value, str) and not math.isnan(value)
            ]
        self._add(step=step, summary={"value": values})

    def _add(self, **fields: Any) -> None:
        self._records.write(self._messages.Event(wall_time=time.time(), **fields).SerializeToString())

    def write(self, record: bytes) -> None:
        """For `RecordWriter`."""
        self._waiting += record

    def flush(self) -> None:
        """After an `OSError`, what was not written waits on."""
        with open(self._path, "ab", buffering=0) as file:
            while self._waiting:
                del self._waiting[: file.write(self._waiting)]
