"""A feature of LeRobot's Parquet files, as arrays: numbers, lists of those, text, or embedded images."""

from __future__ import annotations

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.checks import require
from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.reader import errors_about
from rlbuffers.datasets.streamed import Pieces

_ROWS, _IMAGE_ROWS = 4096, 16  # read at a time


def read_feature(folder: Path, files: Iterable[str], name: str, images: bool = False) -> Pieces:
    """The feature's rows in each file in turn."""
    parquet = require("pyarrow.parquet", "robots")
    for place in files:
        # With a buffer, a row group of images is not read whole.
        with errors_about(place), parquet.ParquetFile(folder / place, buffer_size=1 << 20, pre_buffer=False) as file:
            if name not in file.schema_arrow.names:
                raise FormatError(f"{name} is missing.")
            for batch in file.iter_batches(_IMAGE_ROWS if images else _ROWS, columns=[name], use_threads=False):
                if images:
                    yield from (_image(name, cell)[None] for cell in batch.column(name).to_pylist())
                else:
                    yield _numbers(name, batch.column(name))


def _numbers(name: str, array: Any) -> np.ndarray:
    types, shape = require("pyarrow", "robots").types, [len(array)]
    while True:
        array = getattr(array, "storage", array)  # an extension type, if the datasets package has been imported
        if array.null_count:
            raise FormatError(f"{name} has empty values.")
        if not (types.is_list(array.type) or types.is_large_list(array.type) or types.is_fixed_size_list(array.type)):
            break
        lengths = require("pyarrow.compute", "robots").list_value_length(array).to_numpy()
        if (lengths != lengths[:1]).any():
            raise FormatError(f"{name} holds rows of varying length.")
        shape.append(int(lengths.max(initial=0)))
        array = array.flatten()
    if not (types.is_primitive(array.type) or types.is_string(array.type) or types.is_large_string(array.type)):
        raise FormatError(f"{name} holds {array.type}, but only numbers, strings and images are read.")
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def _image(name: str, cell: dict[str, Any] | None) -> np.ndarray:
    """[H, W, channels]"""
    pillow = require("PIL.Image", "robots")
    if not cell or not cell.get("bytes"):
        raise FormatError(f"{name} has a row whose image is not embedded in the file.")
    image = pillow.open(io.BytesIO(cell["bytes"]), formats=["PNG", "JPEG", "TIFF", "WEBP"])
    return np.atleast_3d(image.convert("RGB") if image.mode == "P" else image)
