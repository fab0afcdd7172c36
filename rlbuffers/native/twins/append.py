"""The commonest write to a `Replay`, in two calls: one step of n streams whose episodes all go on."""

from __future__ import annotations

import numpy as np

from rlbuffers.native.twins.chain import StepChain
from rlbuffers.native.twins.records import Mover

# A stream's entry has six int64s. These three are the key of its last step, its next step's place in the episode, and
# the index that its next rollout should have.
LAST_KEY, POSITION, NEXT_INDEX = 2, 3, 4


class StepAppender:
    """Writes through a `chain` whose observations have one frame, and the movers of a slot's two parts.

    Each method takes the keys [start, end) that the ring holds, the streams' `rows` [n] in the int64 `entries` [N, 6],
    and the rollout's `index`, which is -1 if the steps come from no rollout.
    """

    def __init__(self, chain: StepChain, observations: Mover, steps: Mover, entries: np.ndarray, /) -> None:
        self._chain, self._observations, self._steps, self._entries = chain, observations, steps, entries

    def continues(
        self,
        start: int,
        end: int,
        keys: np.ndarray,
        rows: np.ndarray,
        index: int,
        starts: np.ndarray,
        observations: list[np.ndarray],
        /,
    ) -> bool:
        """Whether each stream's last step is held and led to its row of `observations`, with no gap in `index` and
        none of the bool `starts` [n] set. If so, `keys` [n] are filled with the keys from `end` on."""
        entries = self._entries[rows]
        last_keys = entries[:, LAST_KEY].copy()
        interrupted = starts | (last_keys < max(start, 1)) | (last_keys >= end)
        if index >= 0:
            interrupted |= entries[:, NEXT_INDEX] != index
        self._observations.compare(interrupted, last_keys, observations, 0)
        keys[:] = np.arange(end, end + len(keys))
        return not interrupted.any()

    def store(
        self,
        start: int,
        end: int,
        keys: np.ndarray,
        rows: np.ndarray,
        index: int,
        next_observations: list[np.ndarray],
        steps: list[np.ndarray],
        /,
    ) -> int:
        """Store, link and settle steps that `continues` has accepted, and advance their streams. The span includes the
        new `keys`. `steps` end with `terminated`, `truncated` and `first`, which is filled. Returns how many steps
        became held."""
        *_, terminated, truncated, first = steps
        last_keys, positions = self._entries[rows, LAST_KEY], self._entries[rows, POSITION]
        no_heads = np.zeros(len(keys), np.int32)
        self._chain.link(start, end, keys, no_heads, terminated, truncated, first, last_keys, positions)
        self._observations.scatter(keys, next_observations, 0)
        self._steps.scatter(keys, steps, 0)
        held = self._chain.settle(start, end, keys)
        self._entries[rows, NEXT_INDEX], self._entries[rows, POSITION] = index + 1, positions
        self._entries[rows, LAST_KEY] = last_keys
        return held
