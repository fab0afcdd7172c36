"""Images that a file keeps as JPEG."""

from __future__ import annotations

import io

import numpy as np

from rlbuffers.core.checks import require
from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import Column, Key, name_of

JPEG_START = b"\xff\xd8\xff"


class JpegColumn:
    """A `Column` that decodes the rows of another as they are read. By default, `shape` is the first image's."""

    dtype = np.dtype(np.uint8)

    def __init__(self, key: Key, encoded: Column, shape: tuple[int, ...] | None) -> None:
        self._key, self._encoded, self._pillow = key, encoded, require("PIL.Image", "datasets")
        self.shape = (encoded.shape[0], *(shape or self._decode(encoded[:1][0], 0).shape))

    def __getitem__(self, rows: slice) -> np.ndarray:
        encoded = self._encoded[rows]
        images = np.empty((len(encoded), *self.shape[1:]), self.dtype)
        for place, data in enumerate(encoded):
            image = self._decode(data, row := (rows.start or 0) + place)
            if image.shape != self.shape[1:] and (*image.shape, 1) != self.shape[1:]:
                raise FormatError(
                    f"{name_of(self._key)} has an image of {image.shape} in row {row}, but needs {self.shape[1:]}."
                )
            images[place] = image.reshape(self.shape[1:])
        return images

    def _decode(self, data: np.ndarray | bytes, row: int) -> np.ndarray:
        try:
            return np.asarray(self._pillow.open(io.BytesIO(bytes(data)), formats=["JPEG"]))
        except (OSError, self._pillow.DecompressionBombError) as error:
            raise FormatError(f"{name_of(self._key)} has a damaged JPEG image in row {row}.") from error
