"""Whole episodes from a batched simulator, in waves: reset every column, and step until each has ended once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.tensor_rollout import Recording, Running, Tensor, cloned, where
from rlbuffers.core.errors import MemoryLimitError, warn
from rlbuffers.core.machine import UNCHECKED_BYTES, available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.core.tree import ArrayTree, leaves, namespace, put, tree_map
from rlbuffers.envs.source import ResetOptions
from rlbuffers.schema.field import row_of

STEPS_BETWEEN_WAITS = 16  # a wave looks this often whether its episodes have ended


class Wave(NamedTuple):
    """One reset of the simulator."""

    columns: np.ndarray  # [B]: the result's column that each of the simulator's plays
    used: int  # how many of those count. The rest only fill the batch
    seed: int | list[int]
    options: list[ResetOptions]


def waves(B: int, repeats: int, seeds: list[int], seeds_each: bool, options: list[ResetOptions]) -> Iterator[Wave]:
    """`seeds` and `options` have an item for each episode.

    Unless `seeds_each`, a reset gets one seed for the batch, so copies start alike only in separate waves of that seed.
    """
    columns = np.arange(len(seeds) * repeats)
    for run in [columns] if seeds_each else columns.reshape(-1, repeats).T:
        for part in np.split(run, range(B, len(run), B)):
            filled = np.pad(part, (0, B - len(part)), "edge")
            episodes = (filled // repeats).tolist()
            seed = [seeds[i] for i in episodes] if seeds_each else seeds[episodes[0]]
            yield Wave(filled, len(part), seed, [options[i] for i in episodes])


class _Rows(NamedTuple):
    """Some rows [m, ...], each with its step and column in the result."""

    t: Tensor
    column: Tensor
    values: ArrayTree


class WholeEpisodes:
    """Keeps the real rows of each wave, and lays them out as [longest, width]. `blank` is one empty row of samples."""

    def __init__(self, width: int, max_steps: int | None, blank: ArrayTree) -> None:
        self._width, self._max_steps, self._blank = width, max_steps, blank
        self._rows: list[_Rows] = []
        self._ends: list[_Rows] = []
        self._longest = 0

    def play(self, wave: Wave, record: Callable[[int], Recording]) -> None:
        """After the wave's reset. `record` takes that many steps."""
        torch, device = namespace(self._blank.first), self._blank.first.device
        columns = torch.as_tensor(wave.columns, device=device)
        playing, taken = torch.arange(len(columns), device=device) < wave.used, 0
        while playing.any():
            count = min(STEPS_BETWEEN_WAITS, (self._max_steps or np.inf) - taken)
            recording = record(int(count))
            samples, ended, finals = recording.samples, recording.ended, recording.finals
            if taken + count == self._max_steps:
                cut = torch.zeros_like(ended)
                cut[-1] = ~ended[-1]
                samples.truncated.logical_or_(cut)
                ended, finals = ended | cut, where(cut, recording.bootstrap, finals)
            real = playing & (ended.cumsum(0) == ended)
            t, b = real.nonzero(as_tuple=True)
            self._rows.append(_Rows(t + taken, columns[b], samples[t, b]))
            self._longest = max(self._longest, taken + int(t[-1]) + 1)
            self._check_memory()
            t, b = (real & ended).nonzero(as_tuple=True)
            last = [row_of(rows, (t, b)) for rows in (*finals.values(), recording.lost)]
            self._ends.append(_Rows(t + taken, columns[b], last))
            playing, taken = playing & ~ended.any(0), taken + len(ended)

    def _check_memory(self) -> None:
        needed = self._longest * self._width * sum(leaf.nbytes for leaf in leaves(self._blank))
        if needed <= UNCHECKED_BYTES:
            return
        device, cuda = self._blank.first.device, namespace(self._blank.first).cuda
        if device.type == "cuda":
            free = cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device)
        else:
            free = available_memory()
        if needed > free:
            raise MemoryLimitError(
                f"An episode has run for {self._longest:,} steps, so {self._width:,} columns need "
                f"{format_bytes(needed)}, but {format_bytes(free)} is available. Give max_steps, or collect fewer."
            )

    def finish(self, keys: np.ndarray, repeats: int) -> tuple[Tensor, Recording]:
        """The mask of real rows, and the recording. `keys` has each column's first `random_key`."""
        blank, shape = self._blank, (self._longest, self._width)
        torch, device = namespace(blank.first), blank.first.device
        samples, mask = _repeated(blank, *shape), blank.first.new_zeros(shape)
        while self._rows:
            t, column, values = self._rows.pop()
            _scatter((samples, mask), (t, column), (values, mask.new_ones(())))
        ended, last = torch.zeros_like(mask), self._ends[0].values
        last = tree_map(lambda leaf: leaf.new_zeros((self._width, *leaf.shape[1:])), last)
        for t, column, values in self._ends:
            ended[t, column] = True
            _scatter(last, column, values)
        observation, state, lost = tree_map(lambda leaf: leaf.expand(self._longest, *leaf.shape), last)
        _warn_unless_alike(samples.observation[0], repeats)

        none = _repeated(blank, self._width)
        previous = tree_map(
            lambda before, rows: torch.cat([before[None], rows]),
            (none.action, none.reward),
            (samples.action, samples.reward),
        )
        return mask, Recording(
            samples,
            previous[0],
            previous[1],
            ended,
            {"observation": observation, "state": state},
            {"observation": none.observation, "state": none.state},
            torch.as_tensor(keys, device=device),
            Running.none(none.reward),
            blank.action,
            None if lost is None else lost & ended,
        )


def _repeated(row: ArrayTree, *counts: int) -> ArrayTree:
    return cloned(tree_map(lambda leaf: leaf.expand(*counts, *leaf.shape), row))


def _scatter(targets: ArrayTree, index: Any, values: ArrayTree) -> None:
    for target, rows in zip(leaves(targets), leaves(values), strict=True):
        put(target, index, rows)


def _warn_unless_alike(first_observations: ArrayTree, repeats: int) -> None:
    for leaf in leaves(first_observations):
        copies = leaf.unflatten(0, (-1, repeats))
        if ((copies != copies[:, :1]) & (copies == copies)).any():  # NaN differs from itself
            warn(
                "The repeats of an episode started from different observations, so they are no fair group. Have the "
                "simulator's reset(seed=) decide all that is random in an episode's start."
            )
            return
