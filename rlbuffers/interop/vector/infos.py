"""Infos on their way from a worker to the caller.

Most hold the same few numbers at every step. Such infos are packed as records, in one block for each layout, so that
the caller batches them with a few array operations, however many environments there are. Any other info is pickled.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.interop.vector.pickling import pickle_result, unpickle

Info: TypeAlias = dict[Any, Any]
AddInfo: TypeAlias = Callable[[Info, Info, int], Info]  # Gymnasium's `_add_info(batch, info, column)`

# These two are plain tuples since they are pickled at every step, and a named tuple takes several times as long.
Layout: TypeAlias = tuple[tuple[str, ...], str]  # the keys, and a letter for the type of each value
InfoBlock: TypeAlias = tuple[Layout | None, list[int], Any]  # a layout, columns and their records; or one pickled info

# `struct`'s letters for NumPy's types, and letters of our own for Python's, which must come back as they were.
_TYPES: dict[str, type] = {
    **{"b": np.int8, "h": np.int16, "i": np.int32, "q": np.int64, "f": np.float32, "d": np.float64},
    **{"B": np.uint8, "H": np.uint16, "I": np.uint32, "Q": np.uint64, "F": float, "N": int, "T": bool},
}
_LETTERS = {kind: letter for letter, kind in _TYPES.items()}
_NUMBERS = frozenset(_LETTERS)
_TO_STRUCT = str.maketrans("FNT", "dq?")
_MAX_LAYOUTS = 256  # that are cached: an environment may make keys up as an episode goes


class InfoPacker:
    """Collects the infos of one step in a worker. Each is copied at once, since an environment may reuse its dict."""

    def __init__(self) -> None:
        self._copies: dict[int, Info] = {}  # by column
        self._blocks: list[InfoBlock] = []
        self._only_numbers = True  # whether no info so far had to be pickled

    def add(self, column: int, info: Info) -> None:
        if not info:
            return
        if type(info) is dict and _NUMBERS.issuperset(map(type, info.values())):
            self._copies[column] = info.copy()
        else:
            self._pickle(column, info)

    def add_quickly(self, column: int, info: Info) -> None:
        """`add` between the steps of two environments, when the processor's caches are cold.

        While all infos have held only numbers, looking at the values is left to `take_blocks`.
        """
        if info:
            if type(info) is dict and self._only_numbers:
                self._copies[column] = info.copy()
            else:
                self.add(column, info)

    def take_blocks(self) -> list[InfoBlock]:
        """The infos that were added since the last call."""
        if self._copies:
            copies, self._copies = self._copies, {}
            if not self._pack_if_alike(copies):
                groups: dict[tuple[Any, ...], dict[int, Info]] = {}
                for column, info in copies.items():
                    groups.setdefault((*info, *map(type, info.values())), {})[column] = info
                for group in groups.values():
                    if not self._pack_if_alike(group):
                        for column, info in group.items():
                            self._pickle(column, info)
        blocks, self._blocks = self._blocks, []
        return blocks

    def _pack_if_alike(self, infos: dict[int, Info]) -> bool:
        """Make one block of infos that have the same keys, and numbers of the same types."""
        values = [*chain.from_iterable(map(dict.values, infos.values()))]
        keys, types = [*chain.from_iterable(infos.values())], [*map(type, values)]
        size = len(values) // len(infos)
        if types != types[:size] * len(infos) or keys != keys[:size] * len(infos):
            return False
        if (record := _record_for(tuple(keys[:size]), tuple(types[:size]))) is None:
            return False
        try:
            data = struct.pack("=" + record.format * len(infos), *values)
        except struct.error:  # an int of more than 64 bits
            return False
        self._blocks.append((record.layout, [*infos], data))
        return True

    def _pickle(self, column: int, info: Info) -> None:
        self._only_numbers = False
        try:
            if not hasattr(info, "items"):
                raise SchemaError(f"is a {type(info).__name__}", "Return a dict.", "info")
            self._blocks.append((None, [column], pickle_result(info, "info")))
        except SchemaError as error:
            error.env = column
            raise


def batch_infos(batch: Info, blocks: Iterable[InfoBlock], count: int, add_info: AddInfo) -> Info:
    """`batch` after Gymnasium's `add_info` of each info, in the order of the `count` environments."""
    for block in _merged(blocks):
        layout, columns, data = block
        if layout is None or not _add_records(batch, _record(layout), columns, data, count):
            for column, info in each_info([block]):
                batch = add_info(batch, info, column)
    return batch


def each_info(blocks: Iterable[InfoBlock]) -> Iterator[tuple[int, Info]]:
    """Each environment's index, and its info as it was returned."""
    for layout, columns, data in blocks:
        if layout is None:
            yield columns[0], unpickle(data)
            continue
        record = _record(layout)
        for column, values in zip(columns, struct.iter_unpack("=" + record.format, data), strict=True):
            yield column, {key: kind(value) for (key, _, _, kind), value in zip(record.members, values, strict=True)}


def _merged(blocks: Iterable[InfoBlock]) -> list[InfoBlock]:
    """One block for each layout, ordered by first column: the first environment that has a key decides its dtype."""
    by_column: dict[int, InfoBlock] = {}
    first_columns: dict[Layout, int] = {}
    for layout, columns, data in blocks:
        first = columns[0] if layout is None else first_columns.setdefault(layout, columns[0])
        if first in by_column:
            _, earlier_columns, earlier_data = by_column[first]
            columns, data = earlier_columns + columns, earlier_data + data
        by_column[first] = layout, columns, data
    return [by_column[first] for first in sorted(by_column)]


def _add_records(batch: Info, record: _Record, columns: list[int], data: bytes, count: int) -> bool:
    """Add a block with array operations, unless the batch has some of its keys in another form."""
    table = np.frombuffer(data, record.dtype)
    if len(columns) == count and not batch:
        for key, mask, name, _ in record.members:
            batch[key], batch[mask] = table[name].copy(), _all_true(count).copy()
        return True
    if not all(_has_room(batch, member) for member in record.members):
        return False
    rows = np.array(columns)
    for key, mask, name, kind in record.members:
        if key not in batch:
            batch[key], batch[mask] = np.zeros(count, kind), np.zeros(count, bool)
        batch[key][rows], batch[mask][rows] = table[name], True
    return True


def _has_room(batch: Info, member: _Member) -> bool:
    if member.key not in batch:
        return member.mask not in batch
    array = batch[member.key]
    return type(array) is np.ndarray and array.ndim == 1 and array.dtype == member.kind


class _Member(NamedTuple):
    key: str
    mask: str  # the key under which Gymnasium says which environments have `key`
    name: str  # in the record's dtype
    kind: type


class _Record(NamedTuple):
    """How one info of a layout is stored."""

    layout: Layout
    format: str  # for `struct`
    dtype: np.dtype
    members: list[_Member]


@functools.lru_cache(_MAX_LAYOUTS)
def _record(layout: Layout) -> _Record:
    keys, letters = layout
    members = [_Member(key, f"_{key}", f"f{i}", _TYPES[letters[i]]) for i, key in enumerate(keys)]
    dtype = np.dtype([(member.name, member.kind) for member in members])
    return _Record(layout, letters.translate(_TO_STRUCT), dtype, members)


@functools.lru_cache(_MAX_LAYOUTS)
def _record_for(keys: tuple[Any, ...], types: tuple[type, ...]) -> _Record | None:
    """None if such an info must be pickled. Gymnasium treats "final_obs" apart, and "_key" may meet a mask."""
    if _NUMBERS.issuperset(types) and all(type(key) is str and key != "final_obs" and key[:1] != "_" for key in keys):
        return _record((keys, "".join(_LETTERS[kind] for kind in types)))
    return None


@functools.lru_cache(8)
def _all_true(count: int) -> np.ndarray:
    return np.ones(count, bool)
