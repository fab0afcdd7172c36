"""The codecs of compressed fields. Each encodes one row at a time, with a checksum, and decodes many in one call."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from rlbuffers.core.checks import require


class Codec(Protocol):
    error: type[Exception]  # what `decode` raises for damaged bytes

    def encode(self, row: np.ndarray) -> bytes: ...

    def decode(self, encoded: np.ndarray, out: memoryview) -> bool:
        """Decode rows that lie end to end, and return whether they fill `out` exactly. It stops one byte past that."""


class Lz4:
    """A row is the blocks of an LZ4 frame, without its header and its end mark. The blocks are independent, so the rows
    of a batch form one frame, which is decoded with a single release of the GIL.
    """

    _HEADER, _END_MARK = bytes.fromhex("04224d187040ad"), bytes(4)  # for blocks of up to 64 KiB, with checksums
    error: type[Exception] = RuntimeError

    def __init__(self) -> None:
        self._frame = require("lz4.frame", "compress")

    def encode(self, row: np.ndarray) -> bytes:
        frame: bytes = self._frame.compress(
            row, block_size=self._frame.BLOCKSIZE_MAX64KB, block_linked=False, block_checksum=True, store_size=False
        )
        return frame[len(self._HEADER) : -len(self._END_MARK)]

    def decode(self, encoded: np.ndarray, out: memoryview) -> bool:
        frame = b"".join((self._HEADER, encoded.data, self._END_MARK))
        decoded, _, _ = self._frame.decompress_chunk(self._frame.create_decompression_context(), frame, len(out) + 1)
        if fits := len(decoded) == len(out):
            out[:] = decoded
        return fits


class Zstd:
    """A row is a Zstandard frame."""

    def __init__(self) -> None:
        zstandard = require("zstandard", "compress")
        self.error = zstandard.ZstdError
        self.encode = zstandard.ZstdCompressor(write_checksum=True).compress
        self._decompressor = zstandard.ZstdDecompressor()

    def decode(self, encoded: np.ndarray, out: memoryview) -> bool:
        reader = self._decompressor.stream_reader(encoded, read_across_frames=True)
        return reader.readinto(out) == len(out) and not reader.read(1)


CODECS: dict[str, type[Codec]] = {"lz4": Lz4, "zstd": Zstd}


def most_encoded_bytes(size: int) -> int:
    """The most that either codec makes of `size` bytes."""
    return size + size // 128 + 128
