"""The kernels of fields with no maximum, whose rows lie apart in a heap.

An address is a segment's number, shifted left by `OFFSET_BITS`, plus an offset in that segment.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

OFFSET_BITS = 48
ALIGNMENT = 8  # of every run that is appended
USED, TAG = range(2)  # the words of a cursor: the bytes taken in a segment, and its shifted number


def heap_writer(
    template: np.ndarray,
    length: np.ndarray,
    start: np.ndarray,
    column: int,
    own: list[np.ndarray],
    cursor: np.ndarray,
    callbacks: tuple[Callable[[Any], np.ndarray], Callable[[int], None], Callable[[int, int], None]],
    /,
) -> Callable[[int, Any], None]:
    """`write(row, value)` that appends an array like `template` [0, ...], of any length, to the segment `own[0]`.

    Its address goes to `start` [N, columns], int64. Column 0 sets `length` [N], int32, and any other must match that.
    The callbacks are `fit(value)`, which turns whatever does not fit into an array that does; `make_room(size)`, which
    replaces `own[0]` by a segment with room for so many more bytes; and `unequal(length, count)`, which raises.
    """
    fit, make_room, unequal = callbacks

    def write(row: int, value: Any) -> None:
        fits = type(value) is np.ndarray and value.dtype == template.dtype and value.ndim == template.ndim
        if not (fits and value.shape[1:] == template.shape[1:]):
            value = fit(value)
        if column and length[row] != len(value):
            unequal(int(length[row]), len(value))
        used, size = int(cursor[USED]), -(-value.nbytes // ALIGNMENT) * ALIGNMENT
        if used + size > len(own[0]):
            make_room(size)
        own[0][used : used + value.nbytes].view(value.dtype).reshape(value.shape)[...] = value
        length[row], start[row, column], cursor[USED] = len(value), cursor[TAG] + used, used + size

    return write


def move_spans(
    packed: np.ndarray, segments: list[np.ndarray], length: np.ndarray, start: np.ndarray, column: int, to_heap: bool, /
) -> None:
    """Copy rows from the heap's `segments` of bytes into `packed` [total, ...], end to end, or else the other way.

    Row i has `length[i]` entries (int32), at the address `start[i, column]` (int64). A lone segment is a ring: a whole
    address is then its offset, modulo the ring's size, and a row may wrap around.
    """
    flat, counts = packed.reshape(-1).view(np.uint8), length.reshape(-1).tolist()
    if sum(counts) != len(packed) or min(counts, default=0) < 0:
        raise ValueError("the rows' lengths do not add up to the packed array's")
    if not flat.size:
        return
    done, entry_bytes = 0, flat.size // len(packed)
    for address, count in zip(start.reshape(len(counts), -1)[:, column].tolist(), counts, strict=True):
        if not (size := count * entry_bytes):
            continue
        number, offset = divmod(address, 1 << OFFSET_BITS) if len(segments) > 1 else (0, address)
        segment = segments[number] if 0 <= number < len(segments) else flat[:0]
        if address < 0 or size + offset * (len(segments) > 1) > len(segment):
            raise ValueError("a row lies outside its heap")
        offset %= len(segment)
        for part in (segment[offset : offset + size], segment[: max(offset + size - len(segment), 0)]):
            if to_heap:
                part[:] = flat[done : done + len(part)]
            else:
                flat[done : done + len(part)] = part
            done += len(part)
