"""Moving a vector environment's batches to and from its columns of a storage: observations, infos and actions."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlbuffers.buffers.storage import Storage
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.tree import leaves, merge_axes
from rlbuffers.sampling.envs.group import Observe
from rlbuffers.sampling.policy.actor import batch_writer
from rlbuffers.sampling.vector.block import Block
from rlbuffers.sampling.vector.infos import info_row, truncation_watch
from rlbuffers.schema import Array, Field, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.record import Record
from rlbuffers.schema.space_forms import array_form, space_form

_OBJECT = np.dtype(object)


class Observations:
    """Writes a block's batches of observations, or what `observe` makes of each row."""

    def __init__(self, block: Block, storage: Storage, observe: Observe | None, crops: Counter[str]) -> None:
        self._source, self._observe, self._start, self._B = block.source, observe, block.columns.start, storage.B
        kind, site = as_field(storage.schema["observation"]), Site("observation", crops)
        node = storage.rows.observation[:, self._start : block.columns.stop]
        self.write_batch = batch_writer(kind, node, len(block.columns), site)  # only without `observe`
        self._write_row = kind.writer(merge_axes(storage.rows.observation), site)
        self._write_final = kind.writer(storage.finals["observation"], site)
        self._places = range(len(block.columns))

    def write_all(self, t: int, observations: Any, infos: Any) -> None:
        if self._observe is None:
            self.write_batch(t, observations)
        else:
            self.write_some(t, self._places, observations, infos, False)

    def write_some(self, t: int, chosen: Sequence[int], observations: Any, infos: Any, compact: bool) -> None:
        """A `compact` batch has only the chosen rows."""
        pick, observe, first = self._source.pick, self._observe, t * self._B + self._start
        is_array, write = type(observations) is np.ndarray, self._write_row
        try:
            for place, i in enumerate(chosen):
                row = place if compact else i
                observation = observations[row] if is_array else pick(observations, row)
                if observe is not None:
                    (info := info_row(infos, row)).pop("final_info", None)
                    observation = observe(observation, info)
                write(first + i, observation)
        except SchemaError as error:
            error.row = i
            raise

    def write_final(self, slot: int, infos: Any, i: int) -> None:
        """From the infos of same-step mode."""
        try:
            observation = self._source.final_observation(infos, i)
            if self._observe is not None:
                observation = self._observe(observation, self._source.final_info(infos, i))
            self._write_final(slot, observation)
        except SchemaError as error:
            error.row = i
            raise


def info_writer(
    block: Block, storage: Storage, crops: Counter[str]
) -> Callable[[int, Any, Sequence[int]], None] | None:
    """Compile `write(t, infos, columns whose own is in final_info)`."""
    if not leaves(storage.rows.env_info):
        return None
    if block.source.loses_final_info:
        raise ConfigError(
            "In same-step mode ale-py returns no info for an episode's last step, so env_info would be wrong there. "
            "Leave its autoreset_mode at next-step, which costs nothing here."
        )
    kind, site = as_field(storage.schema["env_info"]), Site("env_info", crops, lenient=True)
    start, count = block.columns.start, len(block.columns)
    write_row = kind.writer(merge_axes(storage.rows.env_info), site)
    write_batch = batch_writer(kind, storage.rows.env_info[:, start : start + count], count, site)
    keys = kind.keys if isinstance(kind, Record) else None
    plain = isinstance(kind, Record) and all(type(member) is Array for member in kind.fields)
    watch = None if block.source.has_exact_infos else truncation_watch(kind, storage.rows.env_info)

    def is_whole(infos: Any) -> bool:
        return type(infos) is dict and all(
            np.ndim(column := infos.get(key, 0))
            and getattr(column, "dtype", None) is not _OBJECT
            and infos.get(f"_{key}", np.True_).all()
            for key in keys or ()
        )

    def write(t: int, infos: Any, final: Sequence[int]) -> None:
        if watch is not None:
            watch(infos)
        if plain and not final and is_whole(infos):
            write_batch(t, infos)
            return
        in_final, skipped = set(final), block.resetting.tolist()
        for i in range(count):
            try:
                if not skipped[i]:
                    info = block.source.final_info(infos, i) if i in in_final else info_row(infos, i, keys)
                    write_row(t * storage.B + start + i, info)
            except SchemaError as error:
                error.row = i
                raise

    return write


def action_reader(space: Any, kind: Field, node: Any, clip: bool) -> Callable[[int], Any]:
    """Compile the environment's own copy of a step's actions, batched as Gymnasium batches `space`."""
    parts = getattr(space, "spaces", None)
    if type(kind) is Array:
        steps, form = list(node), array_form(space, clip)
        if clip or getattr(space, "dtype", kind.dtype) != kind.dtype:
            return lambda t: form(steps[t].copy())
        return lambda t: steps[t].copy()
    if isinstance(kind, Record) and parts is not None and not isinstance(space, sys.modules["gymnasium"].spaces.OneOf):
        spaces = parts if isinstance(parts, Mapping) else dict(zip(kind.keys, parts, strict=False))
        members = zip(kind.keys, kind.fields, node, strict=True)
        readers = [action_reader(spaces.get(key), member, child, clip) for key, member, child in members]
        return lambda t: kind.join([read(t) for read in readers])
    if node is None:
        return lambda _: None
    one, places = space_form(space, clip), range(leaves(node)[0].shape[1])
    return lambda t: tuple(one(kind.read(node[t, i])) for i in places)
