"""Minari's Arrow and Parquet storage: a folder for each episode, whose columns all have T + 1 rows."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.checks import require
from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import Column, Key, info_advice, name_of, wanted
from rlbuffers.datasets.episodic import REWARDS, TERMINATIONS, TRUNCATIONS, Episode
from rlbuffers.datasets.minari.images import JpegColumn
from rlbuffers.datasets.minari.metadata import METADATA, SPACES, count_in, parse_metadata, read_json
from rlbuffers.datasets.minari.reader import MinariReader
from rlbuffers.datasets.reader import ReadOptions

ARROW_START, PARQUET_START = b"ARROW1", b"PAR1"


class MinariArrowReader(MinariReader):
    def __init__(self, folder: Path, content: dict[str, Any], options: ReadOptions) -> None:
        metadata = parse_metadata(content)
        self._folders = sorted((name for name in os.listdir(folder) if name.isascii() and name.isdigit()), key=int)
        super().__init__(folder, "Minari Arrow", lambda: None, metadata, list(map(int, self._folders)))
        if missing := [name for part, name in SPACES.items() if not metadata.describes(part)]:
            raise FormatError(f"{METADATA} has no {missing[0]}, and the shapes of Arrow's columns are only there.")
        self._infos, self.fields, self._arrow = options.infos, options.fields, require("pyarrow", "datasets")
        self.labels = [f"episode {name}" for name in self._folders]

    def episode(self, index: int) -> Episode:
        folder = self.path / self._folders[index]
        names = os.listdir(folder)
        parts = sorted((name for name in names if name != METADATA and name[0] not in "._"), key=_numbered)
        if not parts:
            raise FormatError("its folder holds no data file.")
        tables = [self._table(folder / name) for name in parts]
        table = tables[0] if len(tables) == 1 else self._arrow.concat_tables(tables)
        table.validate(full=True)  # Arrow trusts a file's offsets unless it is asked not to
        steps = max(table.num_rows - 1, 0)

        def read(name: str, start: int, rows: int) -> Episode:
            if name not in table.schema.names:
                raise FormatError(f"{name} is missing.")
            column = table.column(name)
            array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            return dict(self._columns((name,), array.slice(start, rows), None))

        scalars = {key: read(key[0], 0, steps + 1)[key][:] for key in (REWARDS, TERMINATIONS, TRUNCATIONS)}
        # Without its final observation an episode is written with no row of padding, and would lose its last step.
        declared = count_in(read_json(folder / METADATA), "total_steps") if METADATA in names else None
        if declared not in (None, steps) or any(values[steps:].any() for values in scalars.values()):
            count = steps + 1 if declared in (None, steps) else declared or 0
            raise FormatError(f"observations has {table.num_rows:,} rows, but {count:,} steps need {count + 1:,}.")
        episode = self.in_space("observations", read("observations", 0, steps + 1))
        episode |= self.in_space("actions", read("actions", 0, steps))
        episode |= {key: values[:steps] for key, values in scalars.items()}
        return episode | (read("infos", 1, steps) if self._infos and "infos" in table.schema.names else {})

    def _table(self, path: Path) -> Any:
        with self._arrow.memory_map(str(path)) as file:
            start = file.read_at(len(ARROW_START), 0)
            if start.startswith(PARQUET_START):
                self.format = "Minari Parquet"
                return require("pyarrow.parquet", "datasets").ParquetFile(file).read(use_threads=False)
            if start != ARROW_START:
                raise FormatError(f"{path.name} is neither Arrow nor Parquet.")
            return self._arrow.ipc.open_file(file).read_all()

    def _columns(self, key: Key, array: Any, field: Any) -> Iterator[tuple[Key, Column]]:
        types, kind = self._arrow.types, array.type
        if array.null_count:
            raise FormatError(f"{name_of(key)} has missing values.{info_advice(key)}")
        if types.is_struct(kind):
            positional = any(path[: len(key) + 1] == (*key, 0) for path in self.metadata.leaves)
            for place, member in enumerate(kind):
                if key != ("infos",) or wanted(self._infos, member.name):
                    name = int(member.name) if positional else member.name
                    yield from self._columns((*key, name), array.field(place), member)
            return
        leaf = self.metadata.leaves.get(key)
        if (types.is_binary(kind) or types.is_large_binary(kind)) and leaf and leaf.image:
            yield key, JpegColumn(key, array.to_numpy(zero_copy_only=False), leaf.shape)
        elif types.is_string(kind) or types.is_large_string(kind):
            yield key, array.to_numpy(zero_copy_only=False)
        else:
            values = self._numbers(key, array)
            noted = (field.metadata or {}).get(b"shape") if field else None  # an info's shape before it was flattened
            shape = leaf.shape if leaf else None if noted is None else tuple(map(int, re.findall(rb"\d+", noted)))
            fits = shape is not None and math.prod(shape) == math.prod(values.shape[1:])
            yield key, values.reshape(len(values), *shape) if shape is not None and fits else values

    def _numbers(self, key: Key, array: Any) -> np.ndarray:
        types, kind = self._arrow.types, array.type
        if array.null_count:
            raise FormatError(f"{name_of(key)} has missing values.{info_advice(key)}")
        if types.is_fixed_size_list(kind):
            width = kind.list_size
            inner = self._numbers(key, array.values.slice(array.offset * width, len(array) * width))
            return inner.reshape(len(array), width, *inner.shape[1:])
        if (types.is_list(kind) or types.is_large_list(kind)) and len(widths := set(np.diff(array.offsets))) == 1:
            inner = self._numbers(key, array.flatten())
            return inner.reshape(len(array), widths.pop(), *inner.shape[1:])
        if not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
            raise FormatError(f"{name_of(key)} holds {kind}, which has no fixed shape.{info_advice(key)}")
        return np.array(array.to_numpy(zero_copy_only=False))  # a view would keep the file mapped


def _numbered(name: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", name)))
