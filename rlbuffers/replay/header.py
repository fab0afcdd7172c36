"""The counters at the start of a table's memory. All zeros is an empty table."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from rlbuffers.schema.field import Slot

Header: TypeAlias = Any  # a memoryview of int64, which reads and writes faster than an array does

SLOT = Slot((32,), np.dtype(np.int64))

# These places are part of the format of a `path=` file.
START = 0  # the oldest key
END = 1  # the next key
DIRTY = 2  # a change is under way, or its maker died: what follows from the rows must be worked out again
STREAMS_DRAWN = 3  # the generator's counter
INSERTED = 4  # rows, for the rate limit
SAMPLED = 5
CLOSED = 6
HOLDER = 7  # the process that last took the lock
BEAT = 8  # rises whenever a holder of the lock gets on
HEAP_END = 9  # bytes ever packed
STEPS = 10  # that a Replay holds
HIGHEST = 11  # the highest mass seen, as a float64
MARK = 12  # the selector's own
STREAM_COUNT = 13  # entries in use in a Replay's list of streams
STREAM_CHANGES = 14  # rises when an entry goes to another stream
LOADING = 15  # `rb.load` has not finished filling it
WIDTH = 16  # of the tiles in which records are stored transposed
STARVING = 17  # a process has waited long for the lock, and the others should let it go first
