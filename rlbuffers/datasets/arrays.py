"""The arguments of `load_arrays` as a dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, named_as_dict
from rlbuffers.datasets.columns import Column, Key, chosen, name_of
from rlbuffers.datasets.flat import FlatReader
from rlbuffers.datasets.reader import ReadOptions
from rlbuffers.datasets.streamed import StreamedColumn, in_pieces

ARRAYS = Path("load_arrays")  # what messages name, in place of a file
_NESTS = ("observations", "next_observations", "actions")


def open_arrays(parts: Mapping[str, ArrayTree], episode_ends: Any, options: ReadOptions) -> FlatReader:
    arrays: dict[Key, Column] = {}
    for name, part in parts.items():
        if part is None and name not in ("observations", "actions"):
            continue
        if name.endswith("observations") and options.fields is not None:
            part = named_as_dict(part)
            part = {key: part[key] for key in chosen(part if isinstance(part, Mapping) else [], options.fields)}
        for key, array in _arrays((name,), part) if name in _NESTS else [((name,), _array((name,), part))]:
            arrays[key] = StreamedColumn(name_of(key), array.shape, array.dtype, partial(in_pieces, array))
    stops = None if episode_ends is None else np.asarray(_array(("episode_ends",), episode_ends))
    return FlatReader(ARRAYS, "arrays", arrays, options.ends, stops)


def _arrays(key: Key, tree: ArrayTree) -> Iterator[tuple[Key, Any]]:
    """Each array of a nest, with its path."""
    tree = named_as_dict(tree)
    if not isinstance(tree, Mapping | tuple) or not tree:
        yield key, _array(key, tree)
        return
    for name, member in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from _arrays((*key, str(name) if isinstance(tree, Mapping) else name), member)


def _array(key: Key, value: Any) -> Any:
    """What has NumPy's `dtype` and a `shape` may be on disk, and is left there."""
    fix = "Give an array with a row for each step, or a dict of those; Replay.add_episode takes rows that vary in size."
    array = value.detach().cpu() if hasattr(value, "detach") else value
    try:
        if not isinstance(getattr(array, "dtype", None), np.dtype) or not hasattr(array, "shape"):
            array = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{name_of(key)} is {describe(value)}, which makes no array ({error}). {fix}") from None
    if not array.shape or (array.dtype.kind == "O" and not all(isinstance(row, str) for row in array)):
        raise FormatError(f"{name_of(key)} is {describe(value)}. {fix}")
    return array
