"""Infos on their way from a worker to the caller.

Most hold the same few numbers at every step. Those are packed as records, in one block for each layout, so that the
caller batches them with a few array operations, however many environments there are. Any other info is pickled.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.interop.vector.mail import freeze, thaw

Layout: TypeAlias = tuple[tuple[str, ...], str]  # the keys, and a letter for the type of each value
Block: TypeAlias = tuple[Layout | None, list[int], Any]  # with its environments' records, or one frozen info
AddInfo: TypeAlias = Callable[[dict[str, Any], dict[str, Any], int], dict[str, Any]]

# `struct`'s letters for NumPy's types, and letters of our own for Python's, which must come back as they were.
_LETTERS: dict[type, str] = {
    **{
        np.dtype(f"{kind}{struct.calcsize('=' + c)}").type: c for kind, cs in (("i", "bhiq"), ("u", "BHIQ")) for c in cs
    },
    np.float32: "f",
    np.float64: "d",
    float: "F",
    int: "N",
    bool: "T",
}
_TYPES = {letter: kind for kind, letter in _LETTERS.items()}
_STORED = str.maketrans("FNT", "dq?")
_MAX_LAYOUTS = 256  # keys may be made up as an episode goes


class InfoPacker:
    """Takes a snapshot of each info at once, since an environment may use its dict again."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Any] = {}
        self._filling: list[tuple[Layout, list[int], list[bytes]]] = []
        self._others: list[Block] = []
        self._usual: tuple[Any, Any, Any] = None, None, None  # the last uniform step's form, layout and packer
        self.only_numbers = True  # whether every info so far has been packed

    def add_together(self, infos: dict[int, dict[str, Any]]) -> None:
        """`add` for a whole step's dicts, by column. It takes a few calls if they are as the last step's were."""
        columns, dicts = [*infos], infos.values()
        values = [*chain.from_iterable(map(dict.values, dicts))]
        form = columns, [*chain.from_iterable(dicts)], [*map(type, values)]
        usual, layout, pack = self._usual
        if form == usual:
            try:
                return self._others.append((layout, columns, pack(*values)))
            except struct.error:
                pass
        for column, info in infos.items():
            try:
                self.add(column, info)
            except SchemaError as error:
                error.env = column
                raise
        if len(self._filling) == 1 and self._filling[0][1] == columns:
            layout = self._filling[0][0]
            self._usual = form, layout, struct.Struct("=" + layout[1].translate(_STORED) * len(columns)).pack

    def add(self, column: int, info: Any) -> None:
        if type(info) is dict:
            values = info.values()
            signature = (*info, *map(type, values))
            if (known := self._known.get(signature)) is None:
                known = self._learn(signature, info)
            if known:
                pack, block, columns, records = known
                try:
                    records.append(pack(*values))
                except struct.error:  # an int of more than 64 bits
                    pass
                else:
                    if not columns:
                        self._filling.append(block)
                    columns.append(column)
                    return
        if not hasattr(info, "items"):
            raise SchemaError(f"is a {type(info).__name__}", "Return a dict.", "info")
        self.only_numbers = False
        self._others.append((None, [column], freeze_part(info, "info")))

    def _learn(self, signature: tuple[Any, ...], info: dict[Any, Any]) -> Any:
        if len(self._known) >= _MAX_LAYOUTS:
            self._known.clear()
        known: Any = ()
        # Gymnasium treats these keys apart, or they may meet its masks.
        ordinary = all(type(key) is str and key != "final_obs" and key[:1] != "_" for key in info)
        if ordinary and all(type(value) in _LETTERS for value in info.values()):
            letters = "".join(_LETTERS[type(value)] for value in info.values())
            block: Any = (tuple(info), letters), [], []
            known = struct.Struct("=" + letters.translate(_STORED)).pack, block, block[1], block[2]
        self._known[signature] = known
        return known

    def flush(self) -> list[Block]:
        blocks, self._others = self._others, []
        for layout, columns, records in self._filling:
            blocks.append((layout, columns[:], b"".join(records)))
            columns.clear()
            records.clear()
        self._filling.clear()
        return blocks


def freeze_part(value: Any, path: str) -> Any:
    try:
        return freeze(value)
    except Exception as error:
        problem = f"cannot be pickled, so it cannot leave its worker: {error}"
        raise SchemaError(problem, "Leave that object out, or convert it in a wrapper.", path) from error


def batch_infos(infos: dict[str, Any], blocks: Iterable[Block], count: int, add_info: AddInfo) -> dict[str, Any]:
    """`infos` after Gymnasium's `add_info` of each info in the order of the environments, which come ascending."""
    merged: dict[Any, Block] = {}
    for layout, columns, data in blocks:
        if layout in merged:
            _, earlier, records = merged[layout]
            columns, data = earlier + columns, records + data
        merged[layout or columns[0]] = layout, columns, data
    # The first environment that has a key decides its dtype.
    for block in sorted(merged.values(), key=itemgetter(1)):
        layout, columns, data = block
        if layout is None:
            infos = add_info(infos, thaw(data), columns[0])
            continue
        record, names = _record(layout)
        table = np.frombuffer(data, record)
        if len(columns) == count and not infos:
            for name, key, mask in names:
                infos[key], infos[mask] = table[name].copy(), _all(count).copy()
        elif all(_suits(infos, key, mask, record[name]) for name, key, mask in names):
            rows = np.array(columns)
            for name, key, mask in names:
                if key not in infos:
                    infos[key], infos[mask] = np.zeros(count, record[name]), np.zeros(count, bool)
                infos[key][rows], infos[mask][rows] = table[name], True
        else:
            for column, info in each_info([block]):
                infos = add_info(infos, info, column)
    return infos


def each_info(blocks: Iterable[Block]) -> Iterator[tuple[int, Any]]:
    """Each environment's index, and its info as it was returned."""
    for layout, columns, data in blocks:
        if layout is None:
            yield columns[0], thaw(data)
            continue
        keys, letters = layout
        kinds = [_TYPES[letter] for letter in letters]
        for column, values in zip(columns, struct.iter_unpack("=" + letters.translate(_STORED), data), strict=True):
            yield column, {key: kind(value) for key, kind, value in zip(keys, kinds, values, strict=True)}


def _suits(infos: dict[str, Any], key: str, mask: str, dtype: np.dtype) -> bool:
    if key not in infos:
        return mask not in infos
    array = infos[key]
    return type(array) is np.ndarray and array.ndim == 1 and array.dtype == dtype


@functools.lru_cache(_MAX_LAYOUTS)
def _record(layout: Layout) -> tuple[np.dtype, list[tuple[str, str, str]]]:
    """A layout's dtype, and each value's name in it, its key and its mask's key."""
    keys, letters = layout
    record = np.dtype([(f"f{i}", _TYPES[letter]) for i, letter in enumerate(letters)])
    return record, [(f"f{i}", key, f"_{key}") for i, key in enumerate(keys)]


@functools.lru_cache(8)
def _all(count: int) -> np.ndarray:
    return np.ones(count, bool)
