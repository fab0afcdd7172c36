"""A log's numbers as TensorBoard events."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rlbuffers.core.checks import require


class EventWriter:
    """A new event file in `folder`, which makes TensorBoard drop the earlier files' events from `first_step` on.

    TensorBoard's own writer is avoided because it starts a thread, which is unsafe beside forked workers.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._event_pb2 = require("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._record_writer = require("tensorboard.summary.writer.record_writer", "tensorboard").RecordWriter(self)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # files are read in the order of their names
        self._path = folder / f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.rlbuffers"
        self._pending = bytearray()
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=first_step, session_log={"status": self._event_pb2.SessionLog.START})

    def add(self, step: int, row: Mapping[str, float | str]) -> None:
        with np.errstate(over="ignore"):
            values = [
                {"tag": name.encode(errors="backslashreplace").decode(), "simple_value": float(np.float32(value))}
                for name, value in row.items()
                if not isinstance(value, str) and not math.isnan(value)
            ]
        self._add_event(step=step, summary={"value": values})

    def _add_event(self, **fields: object) -> None:
        self._record_writer.write(self._event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())

    def write(self, record: bytes) -> None:
        """The file interface that `RecordWriter` calls."""
        self._pending += record

    def flush(self) -> None:
        """After an `OSError`, the bytes that were not written are still pending."""
        with open(self._path, "ab", buffering=0) as file:
            while self._pending:
                del self._pending[: file.write(self._pending)]
