"""An exact number of a sampler's steps, put in order of environment so that each episode is in one piece."""

from __future__ import annotations

import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import carve, nbytes, new_memory, repeat
from rlbuffers.buffers.rollout import Rollout
from rlbuffers.core.errors import MemoryLimitError
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.core.tree import ArrayOrTensor, tree_map
from rlbuffers.core.varying import Jagged
from rlbuffers.datasets.reader import block_rows
from rlbuffers.native.twins.heap import USED
from rlbuffers.schema import Array, Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import Heap, gathered, has_spans, in_heap, store


class Recording:
    """Room for `steps` steps of `width` environments. What memory cannot hold goes to a nameless file in `scratch`.

    The entries of fields with no maximum are always in memory.
    """

    def __init__(self, schema: Mapping[str, Schema], steps: int, width: int, scratch: Path) -> None:
        self.schema = {name: part for name, part in schema.items() if part is not None and part != {}}
        self.steps, self.lengths = steps, [len(range(b, steps, width)) for b in range(width)]
        flag, reward = Array((), "bool"), self.schema.get("reward", Array())
        more = {"reward": reward, "terminated": flag, "truncated": flag, "next_observation": schema["observation"]}
        slots = repeat(as_field(self.schema | more).layout(Site()), width, self.lengths[0])
        self._fixed_bytes, self._heap, self._time = nbytes(slots), Heap(), 0
        self.in_memory = 3 * self.nbytes < available_memory()  # a Replay of the same steps comes next
        memory = new_memory(self.nbytes, False) if self.in_memory else self._mapped(scratch)
        self._steps = in_heap(carve(slots, memory), self._heap)

    @property
    def nbytes(self) -> int:
        return self._fixed_bytes + int(self._heap.cursor[USED])

    @property
    def packed_bytes(self) -> int | None:
        """What a `Replay` of these steps needs if it is in a file, and some field has no maximum."""
        return 2 * self.nbytes if has_spans(self._steps) else None

    def leaves_memory_for_replay(self) -> bool:
        """Whether a `Replay` of these steps fits in memory too. The entries' size is known only at the end."""
        return self.in_memory and 2 * int(self._heap.cursor[USED]) < available_memory()

    def _mapped(self, scratch: Path) -> mmap.mmap:
        if 2 * self.nbytes > (free := shutil.disk_usage(scratch).free):
            raise MemoryLimitError(
                f"Collecting {self.steps:,} steps takes {format_bytes(2 * self.nbytes)} of disk, but {scratch} has"
                f" {format_bytes(free)} free. Collect fewer, or to another disk."
            )
        with tempfile.TemporaryFile(dir=scratch) as file:
            file.truncate(self.nbytes)
            if hasattr(os, "posix_fallocate"):  # or a full disk would be a bus error
                os.posix_fallocate(file.fileno(), 0, self.nbytes)
            return mmap.mmap(file.fileno(), self.nbytes)

    @property
    def done(self) -> int:
        return min(self._time * len(self.lengths), self.steps)

    def add(self, rollout: Rollout) -> None:
        """Take the next rollout of a sampler that is never reset or restarted, or as much of it as is needed."""
        steps, samples, start = self._steps, rollout.samples, self._time
        self._time = stop = min(start + len(samples.reward), self.lengths[0])
        for name in steps._fields:
            part = rollout.next_observation() if name == "next_observation" else samples[name]
            store(steps[name][:, start:stop], tree_map(lambda leaf: _by_environment(leaf[: stop - start]), part))
        if self.done == self.steps:
            last = np.arange(len(self.lengths)), np.array(self.lengths) - 1
            steps.truncated[last] |= ~steps.terminated[last]

    def count_episodes(self) -> int:
        return sum(len(self._stops(b)) for b in range(len(self.lengths)))

    def episodes(self) -> Iterator[Any]:
        """Each episode's [L] steps."""
        for b in range(len(self.lengths)):
            stops, column = self._stops(b).tolist(), self._steps[b]
            yield from (gathered(column[start:stop]) for start, stop in zip([0, *stops], stops, strict=False))

    def blocks(self) -> Iterator[dict[str, Any]]:
        """The same steps as `Replay.extend` takes them."""
        size = block_rows(self.nbytes // self.steps)
        for b, length in enumerate(self.lengths):
            for t in range(0, length, size):
                yield gathered(self._steps[b, t : min(t + size, length)])._asdict()

    def _stops(self, b: int) -> np.ndarray:
        length = self.lengths[b]
        return np.flatnonzero(self._steps.terminated[b, :length] | self._steps.truncated[b, :length]) + 1


def _by_environment(rows: ArrayOrTensor | Jagged) -> ArrayOrTensor | Jagged:
    """[T, B, ...] as [B, T, ...]."""
    if not isinstance(rows, Jagged):
        return rows.swapaxes(0, 1)
    return rows[np.arange(rows.shape[0]), np.arange(rows.shape[1])[:, None]]
