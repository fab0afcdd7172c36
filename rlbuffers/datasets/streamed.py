"""A column that is decoded piece by piece, from its start: video, Parquet, a zarr array, or arrays end to end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import TEXT, Column, row_bytes
from rlbuffers.datasets.reader import block_rows

Pieces = Generator[np.ndarray, None, None]  # consecutive ranges of a column's rows


class StreamedColumn:
    """A `Column` that keeps only the rows being read. A range that starts before the last one starts it again."""

    _start: int  # the number of the first row that is held
    _held: np.ndarray

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype, pieces: Callable[[], Pieces]) -> None:
        self.shape, self.dtype = shape, TEXT if dtype.kind in "OSTU" else dtype.newbyteorder("=")
        self._name, self._pieces = name, pieces
        self._rewind()

    @classmethod
    def like_first_piece(cls, name: str, rows: int, pieces: Callable[[], Pieces]) -> StreamedColumn:
        with contextlib.closing(pieces()) as stream:
            first = next(stream)
        return cls(name, (rows, *first.shape[1:]), first.dtype, pieces)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if start < self._start:
            self._rewind()
        parts, end = [self._held], self._start + len(self._held)
        while end < stop:
            parts.append(self._checked(next(self._stream), end))
            end += len(parts[-1])
        parts[0] = parts[0][start - self._start :]
        held = parts[0] if len(parts) == 1 else np.concatenate(parts)
        self._start, self._held = start, held[len(held) - (end - start) :]
        return self._held[: stop - start]

    def _rewind(self) -> None:
        self._stream, self._start, self._held = self._pieces(), 0, np.empty((0, *self.shape[1:]), self.dtype)

    def _checked(self, piece: np.ndarray, row: int) -> np.ndarray:
        if piece.shape[1:] != self.shape[1:] or not np.can_cast(piece.dtype, self.dtype):
            raise FormatError(
                f"{self._name} holds {piece.dtype} {list(piece.shape[1:])} from row {row:,} on, but {self.dtype}"
                f" {list(self.shape[1:])} before it."
            )
        return (np.char.decode(piece, "utf-8") if piece.dtype.kind == "S" else piece).astype(self.dtype, copy=False)


def in_pieces(array: Column | Any) -> Pieces:
    """About a block at a time, and whole chunks where the array has them, so that none is inflated twice."""
    chunk = (getattr(array, "chunks", None) or (1,))[0]
    size = -(-block_rows(row_bytes(array)) // chunk) * chunk
    for start in range(0, array.shape[0], size):
        yield np.asarray(array[start : start + size])
