"""Finding a `Replay`'s stored fields by name, for a view that reads some of them into arrays of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import ArrayTree, Columns, join, leaves, named_leaves, tree_map
from rlbuffers.replay.episodes.frame_stacks import FrameStacks
from rlbuffers.replay.storage.packing import padded_columns
from rlbuffers.replay.storage.records import Reader, RecordStore
from rlbuffers.schema.heap import exposed, in_heap
from rlbuffers.schema.slots import Layout, Slot

Part = Literal["observation", "step", "next_observation"]
PartReader = Callable[[Part, np.ndarray, Columns, Reader | None], None]


class _Read(NamedTuple):
    """One call of a `PartReader`."""

    part: Part
    columns: list[tuple[int | None, Slot]]  # for each: which of the view's arrays it goes to, if any, and a row's form
    gather: Reader | None  # None if the whole part has to be read


class NamedFields:
    """The fields of a step, whose `layout` begins with the observation, and those of its next observation."""

    def __init__(self, store: RecordStore, layout: Layout, stacks: FrameStacks) -> None:
        self._store, self._layout, self._stacked = store, layout, stacks.axes
        self._plans: dict[tuple[str, ...], list[_Read]] = {}

    def allocate(self, shape: tuple[int, ...], path: str | None) -> ArrayTree:
        """New arrays for the field at a dotted path, or for all the stored fields."""
        node, names = self._layout, [] if path is None else path.split(".")
        for name in ["observation", *names[1:]] if names[:1] == ["next_observation"] else names:
            if name not in getattr(node, "_fields", ()):
                raise SchemaError("is not stored", f"Name one of {self._paths()}.", str(path))
            node = node[name]
        return tree_map(lambda slot: np.empty(shape + slot.shape, slot.dtype), node)

    def exposed(self, data: ArrayTree) -> ArrayTree:
        """What was read into new arrays, with a `Jagged` for each field with no maximum."""
        return exposed(in_heap(data, self._store.heap)) if self._store.has_jagged else data

    def read(self, keys: np.ndarray, data: ArrayTree, path: str, read_part: PartReader) -> None:
        """Fill the arrays of `data` that are named as stored ones are, when `path` is put before their names."""
        if not (named := dict(named_leaves(data))):
            return
        arrays, names = list(named.values()), (path, *named)
        if names not in self._plans:
            self._plans[names] = self._plan(path, [join(path, name).rstrip(".") for name in named])
        for part, wanted, gather in self._plans[names]:
            targets = [(None if i is None else arrays[i], slot) for i, slot in wanted]
            columns = [_column(target, keys.shape, slot) for target, slot in targets]
            read_part(part, keys, columns, gather)
            for (target, _), column in zip(targets, columns, strict=True):
                if target is not None and target is not column:
                    target[...] = column

    def _plan(self, path: str, names: list[str]) -> list[_Read]:
        stored, split = list(named_leaves(self._layout)), len(leaves(self._layout.observation))
        parts: dict[Part, list[tuple[str, Slot]]] = {"observation": stored[:split], "step": stored[split:]}
        if path.partition(".")[0] == "next_observation":
            parts = {"next_observation": [(f"next_{name}", slot) for name, slot in stored[:split]]}
        reads = []
        for part, members in parts.items():
            columns = [(names.index(name) if name in names else None, slot) for name, slot in members]
            wanted, number = [i for i, (array, _) in enumerate(columns) if array is not None], int(part == "step")
            entangled = {padded.column for padded in padded_columns(self._store.layouts[number])}
            if entangled.union(() if number else self._stacked).intersection(wanted):
                reads.append(_Read(part, columns, None))
            elif wanted:
                reads.append(_Read(part, [columns[i] for i in wanted], self._store.mover(number, wanted).gather))
        if not reads:
            raise SchemaError("is not stored", f"Give the view's arrays names among {self._paths()}.", names[0])
        return reads

    def _paths(self) -> list[str]:
        return [path for path, _ in named_leaves(self._layout)]


def _column(target: np.ndarray | None, shape: tuple[int, ...], slot: Slot) -> np.ndarray:
    """`target` if a kernel can fill it directly, or else a new array."""
    shape += slot.shape
    if target is not None and target.dtype == slot.dtype and target.size == math.prod(shape) and target.flags.carray:
        return target
    return np.empty(shape, slot.dtype)
