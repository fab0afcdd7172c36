"""The episodes that end and start in one step of a vector environment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rlbuffers.native.twins.sampling import Copier


def episode_finisher(
    flags: tuple[np.ndarray, np.ndarray, np.ndarray],
    column: int,
    episodes: tuple[np.ndarray, np.ndarray, list[Any]],
    copiers: tuple[Copier | None, Copier | None, Copier | None],
    lag: tuple[np.ndarray | None, np.ndarray, int],
    /,
) -> Callable[[int], list[int] | None]:
    """`finish_episodes(t)` for the n columns from `column` on. It returns the places of those that end at `t`.

    Args:
        flags: `terminated` and `truncated` [T, B], which are read, and `first` [T + 1, B], whose row t + 1 is set.
        episodes: each column's float64 total reward and the int64 length of its episode so far, both [n], and
            the list that gets (t, b, slot, length, total, True) for each end. Slots count up from `column * T`.
        copiers: `keep` copies an ended column's next row to its slot. For a new episode, `clear_previous` copies row 0
            over its column, and `clear_state` over its next row. Rows are numbered t * B + b.
        lag: `resetting` [n], `keys` [n] and their `stride`. Unless `resetting` is None, a new episode starts one step
            after an end, and `resetting` marks the columns in between. That step is no transition, so its stride is
            taken off the key again. If it ends an episode too, nothing changes and the result is None.
    """
    (terminated, truncated, first), (totals, lengths, ends) = flags, episodes
    (keep, clear_previous, clear_state), (resetting, keys, stride) = copiers, lag
    (T, B), columns = terminated.shape, slice(column, column + len(totals))

    def finish_episodes(t: int) -> list[int] | None:
        fresh = over = terminated[t, columns] | truncated[t, columns]
        if resetting is not None:
            if (over & resetting).any():
                return None
            fresh, resetting[:] = resetting.copy(), over
            keys[fresh] -= stride
        first[t + 1, columns], following = fresh, (t + 1) * B + column
        lengths[:] += 1
        for i in (ended := over.nonzero()[0].tolist()):
            ends.append((t, column + i, slot := column * T + len(ends), int(lengths[i]), float(totals[i]), True))
            if keep:
                keep(slot, following + i, 1)
        for i in fresh.nonzero()[0].tolist():
            totals[i] = lengths[i] = 0
            if clear_previous:
                clear_previous(column + i, 0, 1)
            if clear_state:
                clear_state(following + i, 0, 1)
        return ended

    return finish_episodes
