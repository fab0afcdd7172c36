"""robomimic's HDF5, which Isaac Lab, MimicGen and LIBERO write too: a group `data/demo_N` for each episode."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.columns import Column, Key, info_advice, name_of, rows_of, wanted
from rlbuffers.datasets.flat import FlatReader
from rlbuffers.datasets.hdf5 import Hdf5, Hdf5Column
from rlbuffers.datasets.reader import ReadOptions, errors_about
from rlbuffers.datasets.streamed import Pieces, StreamedColumn, in_pieces

_PARTS = {"actions": "actions", "obs": "observations", "next_obs": "next_observations"}
_PARTS |= {"rewards": "rewards", "dones": "dones"}
_NOT_BY_STEP = "initial_state"  # Isaac Lab's


def is_robomimic(file: Hdf5) -> bool:
    return any({"actions", "obs"} <= set(file.names_below(("data", demo))) for demo in demo_names(file))


def open_robomimic(path: Path, file: Hdf5, options: ReadOptions) -> FlatReader:
    data, lengths, notes = file.open(file.root, "data"), dict[str, int](), list[str]()
    forms: dict[Key, tuple[tuple[int, ...], np.dtype]] = {}  # each array's rows, in the widest dtype of any demo
    places: dict[Key, Key] = {}
    for demo in demo_names(file):
        with errors_about(demo):
            if not (found := _arrays(file, file.open(data, demo), options)):
                continue
            places = places or {key: _place(key) for key in found}
            if key := min(found.keys() ^ places.keys(), key=name_of, default=None):
                state = "is here, but in no earlier demo" if key in found else "is missing, but earlier demos have it"
                raise FormatError(f"{name_of(_place(key))} {state}.{_advice(key)}")
            lengths[demo] = steps = rows_of(*next(iter(found.items())))
            for key, column in found.items():
                shape, dtype = forms.get(key, (column.shape[1:], column.dtype))
                if column.shape != (steps, *shape) or (column.dtype != dtype and "O" in column.dtype.kind + dtype.kind):
                    raise FormatError(
                        f"{name_of(places[key])} is {column.dtype} {list(column.shape)}, but {steps:,} actions and any"
                        f" earlier demos make it {dtype} {[steps, *shape]}.{_advice(key)}"
                    )
                forms[key] = shape, np.promote_types(dtype, column.dtype)
                if not notes and not column.is_written():
                    notes.append(f"{demo}/{name_of(places[key])} was not all written, and holds HDF5's fill value.")
    if not lengths:
        raise FormatError("it holds no steps.")

    def pieces(key: Key) -> Pieces:
        for demo in lengths:
            with errors_about(demo):
                node = file.open(data, demo)
                for name in places[key]:
                    node = file.open(node, str(name))
                yield from in_pieces(file.as_column(node, places[key]))

    stops = np.cumsum(list(lengths.values()))
    arrays: dict[Key, Column] = {
        key: StreamedColumn(name_of(places[key]), (int(stops[-1]), *shape), dtype, partial(pieces, key))
        for key, (shape, dtype) in forms.items()
    }
    reader = FlatReader(path, "robomimic HDF5", arrays, options.ends, stops, file.close)
    reader.notes += notes
    return reader


def demo_names(file: Hdf5) -> list[str]:
    names = file.names_below(("data",)) if "data" in file.top else []
    return sorted((name for name in names if re.fullmatch(r"demo_\d+", name)), key=lambda name: int(name[5:]))


def _arrays(file: Hdf5, demo: Any, options: ReadOptions) -> dict[Key, Hdf5Column]:
    """A demo's arrays, the actions first, under the paths that `FlatReader` knows. A demo of no steps has none."""
    names = file.names(demo)
    if set(names) <= {_NOT_BY_STEP}:
        return {}
    found = file.part(demo, "actions", "actions")
    if not rows_of(*next(iter(found.items()))):
        return {}
    for name, part in _PARTS.items():
        if name == "obs" or (name in names and name != "actions"):
            found |= file.part(demo, name, part, options.fields if name.endswith("obs") else None)
    for name in names:
        if name not in (*_PARTS, _NOT_BY_STEP) and wanted(options.infos, name):
            found.update(file.columns(demo, name, ("infos", name)))
    return found


def _place(key: Key) -> Key:
    """An array's path within its demo."""
    return (*(name for name, part in _PARTS.items() if part == key[0]), *key[1:])


def _advice(key: Key) -> str:
    if str(key[0]).endswith("observations") and key[1:]:
        return " To leave it out, name the observations that you want: fields=[...]."
    return info_advice(key)
