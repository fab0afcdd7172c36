"""Whole episodes from a batched simulator, in waves: reset every column, and step until each has ended once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.step import Step
from rlbuffers.buffers.tensor_rollout import Recording, Running, Tensor, cloned, where
from rlbuffers.core.errors import MemoryLimitError, warn
from rlbuffers.core.machine import UNCHECKED_BYTES, available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.core.tree import ArrayTree, leaves, namespace, put, tree_map
from rlbuffers.envs.seeds import Seeds
from rlbuffers.schema.field import row_of

STEPS_BETWEEN_WAITS = 16  # a wave looks this often whether its episodes have ended


class Wave(NamedTuple):
    """One reset of the simulator. Its first columns play the result's `columns`, and the rest are ignored."""

    columns: np.ndarray
    seed: int | list[int]
    options: Any

    def filled(self, B: int) -> np.ndarray:
        """A column of the result for each of the simulator's."""
        return np.pad(self.columns, (0, B - len(self.columns)), "edge")


def waves(n: int, repeats: int, B: int, seeds: Sequence[int] | None, options: Any, derived: Seeds) -> Iterator[Wave]:
    """Without `seeds`, a reset gets one seed for the batch. Copies then start alike only in waves of that same seed."""
    if seeds is None:
        starts = [(start, copy) for start in range(0, n, B) for copy in range(repeats)]
        parts = [np.arange(start, min(start + B, n)) * repeats + copy for start, copy in starts]
    else:
        parts = np.split(np.arange(n * repeats), range(B, n * repeats, B))
    for columns in parts:
        wave = Wave(columns, derived.environment(int(columns[0]) // repeats), options)
        episodes = (wave.filled(B) // repeats).tolist()
        if seeds is not None:
            wave = wave._replace(seed=[seeds[i] for i in episodes])
        if isinstance(options, list):
            wave = wave._replace(options=[options[i] for i in episodes])
        yield wave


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

    def play(self, wave: Wave, B: int, record: Callable[[int], Recording]) -> None:
        """After the wave's reset. `record` takes that many steps."""
        torch, device = namespace(self._blank.first), self._blank.first.device
        columns = torch.as_tensor(wave.filled(B), device=device)
        playing, taken = torch.arange(B, device=device) < len(wave.columns), 0
        while playing.any():
            count = min(STEPS_BETWEEN_WAITS, (self._max_steps or np.inf) - taken)
            recording = record(int(count))
            samples, ended, finals = recording.samples, recording.ended, recording.final_observation
            if taken + count == self._max_steps:
                cut = torch.zeros_like(ended)
                cut[-1] = ~ended[-1]
                samples.truncated.logical_or_(cut)
                ended, finals = ended | cut, where(cut, recording.following.observation, finals)
            real = playing & (ended.cumsum(0) == ended)
            t, b = real.nonzero(as_tuple=True)
            self._rows.append(_Rows(t + taken, columns[b], samples[t, b]))
            self._longest = max(self._longest, taken + int(t[-1]) + 1)
            self._check_memory()
            t, b = (real & ended).nonzero(as_tuple=True)
            last = [row_of(rows, (t, b)) for rows in (finals, recording.final_state, recording.lost)]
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

    def finish(self, keys: np.ndarray, repeats: int) -> tuple[Recording, Tensor]:
        """The recording, and its mask. `keys` has each column's first `random_key`."""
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

        none, key = _repeated(blank, self._width), torch.as_tensor(keys, device=device)
        env_id = torch.arange(self._width, device=device)
        following = Step(none.observation, none.action, none.reward, ~none.first, none.state, env_id, key.clone())
        action, reward = tree_map(
            lambda before, rows: torch.cat([before[None], rows]),
            (none.action, none.reward),
            (samples.action, samples.reward),
        )
        lost = None if lost is None else lost & ended
        running = Running.none(none.reward)
        return Recording(
            samples, action, reward, ended, observation, state, following, key, running, blank.action, lost
        ), mask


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
