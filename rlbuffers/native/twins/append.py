"""The commonest writes: arrays that need no conversion, and a step of streams that nothing has interrupted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlbuffers.native.twins.chain import StepChain
from rlbuffers.native.twins.records import Mover

# A stream's entry has six int64s. These three are the key of its last step, its next step's place in the episode, and
# the index that its next rollout should have.
LAST_KEY, POSITION, NEXT_INDEX = 2, 3, 4
START, END, DIRTY, INSERTED, STEPS, MAX_MASS = 0, 1, 2, 4, 10, 11  # as in replay/storage/header.py

Converter = Callable[[Any, int], list[np.ndarray]]


def column_converter(
    kind: type[np.ndarray], dtype: np.dtype, shape: tuple[int, ...], otherwise: Converter, /
) -> Converter:
    """A function of a batch and a count. It gives `[batch]` for a contiguous array [count, *shape] of exactly this
    `kind` and `dtype`, and leaves anything else to `otherwise`."""

    def convert(batch: Any, count: int, /) -> list[np.ndarray]:
        fits = type(batch) is kind and batch.dtype == dtype and batch.shape == (count, *shape)
        return [batch] if fits and batch.flags.c_contiguous else otherwise(batch, count)

    return convert


class StepAppender:
    """Writes through a `chain` whose observations have one frame, and the movers of a slot's two parts.

    It keeps the streams' int64 `entries` [N, 6] and the table's int64 `header` up to date. `first_mass` is a new step's
    until some mass has been seen.
    """

    def __init__(
        self,
        chain: StepChain,
        observations: Mover,
        steps: Mover,
        entries: np.ndarray,
        header: np.ndarray,
        capacity: int,
        first_mass: float,
        /,
    ) -> None:
        self._chain, self._observations, self._steps, self._entries = chain, observations, steps, entries
        self._header, self._capacity, self._first_mass = header, capacity, first_mass

    def append(
        self,
        keys: np.ndarray,
        rows: np.ndarray,
        index: int,
        observations: list[np.ndarray],
        next_observations: list[np.ndarray],
        steps: list[np.ndarray],
        masses: np.ndarray | None,
        /,
    ) -> bool:
        """Store a step of each of the streams with these `rows` [n] in `entries`, and fill `keys` [n]. Returns False,
        and changes no memory of the table, if an open episode does not go on, or its last step would be evicted.

        Args:
            index: the rollout's, or -1 if the steps come from no rollout. A gap interrupts episodes.
            observations: an episode is interrupted where these are not what the stream's last step led to.
            steps: they end with `terminated`, `truncated` and `first`.
            masses: float64 [n] or [1], or None for the highest seen.
        """
        header, chain, entries = self._header, self._chain, self._entries[rows]
        last_keys, positions = entries[:, LAST_KEY].copy(), entries[:, POSITION].copy()
        start, end, heads = int(header[START]), int(header[END]), last_keys < 0
        keys[:] = end + np.arange(len(keys)) + heads.cumsum()
        new_end, (*others, terminated, truncated, starts) = end + len(keys) + int(heads.sum()), steps
        new_start = max(start, new_end - self._capacity)
        breaks = starts | (last_keys < max(new_start, 1)) | (last_keys >= end)
        if index >= 0:
            breaks |= entries[:, NEXT_INDEX] != index
        self._observations.compare(breaks, last_keys, observations, 0)
        if (breaks & ~heads).any() or new_start > end or chain._has_open_end(np.arange(start, new_start)):
            return False

        header[DIRTY] = 1
        lost, _ = chain.evict(start, end, new_start)
        header[START] = new_start
        if chain._masses is not None:
            max_mass = header[MAX_MASS : MAX_MASS + 1].view(np.float64)
            masses = np.array([max_mass[0] or self._first_mass]) if masses is None else masses
            max_mass[0] = max(max_mass[0], chain._masses.set(keys, masses, new_start, new_end, -1)[1])
        first = np.empty(len(keys), bool)
        chain.link(new_start, new_end, keys, heads.astype(np.int32), terminated, truncated, first, last_keys, positions)
        self._observations.scatter(np.where(heads, keys - 1, -1), observations, 0)
        self._observations.scatter(keys, next_observations, 0)
        self._steps.scatter(keys, [*others, terminated, truncated, first], 0)
        # The last key goes last, since a repair after a crash trusts an entry whose last key is valid.
        self._entries[rows, NEXT_INDEX], self._entries[rows, POSITION] = index + 1, positions
        self._entries[rows, LAST_KEY] = last_keys
        header[STEPS] += chain.settle(new_start, new_end, np.arange(end, new_end)) - lost
        header[END] = new_end
        header[INSERTED] += len(keys)
        header[DIRTY] = 0
        return True
