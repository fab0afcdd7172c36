"""The counters at the start of a table's memory. All zeros is an empty table."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from rlbuffers.schema.slots import Slot

Header: TypeAlias = Any  # a memoryview of int64, which reads and writes faster than an array does

SLOT = Slot((32,), np.dtype(np.int64))

# These indexes are part of the format of a `path=` file.
START = 0  # the oldest key
END = 1  # the next key
DIRTY = 2  # a write is under way, or its writer died: the links, trees and counts must be rebuilt from the rows
RANDOM_COUNTER = 3  # how many random streams the table's generator has given out
INSERTED = 4  # rows inserted since the last `clear`, for the rate limit
SAMPLED = 5  # rows drawn since then
CLOSED = 6
HOLDER = 7  # the process that last took the lock
HEARTBEAT = 8  # the lock's holder increments it, so that waiters can tell slow from stuck
HEAP_END = 9  # bytes ever packed
STEPS = 10  # how many steps a Replay holds
MAX_MASS = 11  # the highest mass seen, as a float64
SELECTOR_STATE = 12  # one integer that the selector keeps with the table
STREAM_COUNT = 13  # entries in use in a Replay's list of streams
STREAM_CHANGES = 14  # incremented when an entry passes to another stream, which invalidates cached look-ups
LOADING = 15  # `rb.load` has not finished filling the table
TILE_WIDTH = 16  # how many streams' records are interleaved in a tile
STARVING = 17  # a process has waited long for the lock, and the others should let it go first
HEAP_FREED = 18  # blocks of a sparse ring ever given back
JOURNALED = 19  # rows of an update that are in the journal, and perhaps not yet in the records
CLEARED = 20  # END when the table was last cleared
PACKED_END = 21  # HEAP_END less the compressed bytes, in a table with packed_bytes
