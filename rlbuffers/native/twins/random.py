"""A counter-based generator, SplitMix64: its whole state is two integers, which processes can share."""

from __future__ import annotations

import numpy as np

GAMMA = 0x9E3779B97F4A7C15
MIX = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def uniform(out: np.ndarray, keys: np.ndarray, call: int, /) -> None:
    """Fill float64 `out` [n, k] from (0, 1). An entry depends only on its row's key, `call` and its column."""
    out[:] = units(keys.view(np.uint64)[:, None], np.arange(out.shape[1], dtype=np.uint64) + np.uint64(call << 32))


def random_stream(seed: int, number: int, /) -> int:
    """The 63-bit state of a seed's stream of that number."""
    return int(_bits(np.uint64(seed % 2**64), np.array([number], np.uint64))[0]) >> 1


def integers(out: np.ndarray, stream: int, low: int, count: int, distinct: bool, /) -> None:
    """Fill int64 `out` [n] from the `count` numbers that start at `low`.

    With `distinct`, repeats in the stream are passed over, which is quick while n is at most half of `count`.
    """
    n = tried = len(out)
    if count < (n if distinct and n else 1):
        raise ValueError("the range is too small for the draw")
    while True:
        numbers = (units(np.uint64(stream), np.arange(tried, dtype=np.uint64)) * count).astype(np.int64)
        if distinct:
            numbers = numbers[np.sort(np.unique(numbers, return_index=True)[1])]
        if len(numbers) >= n:
            break
        tried *= 2
    out[:] = numbers[:n] + low


def units(state: np.ndarray | np.uint64, places: np.ndarray) -> np.ndarray:
    """The numbers in (0, 1) at uint64 `places` of a stream."""
    return ((_bits(state, places) >> np.uint64(12)) + 0.5) * 2.0**-52


def _bits(state: np.ndarray | np.uint64, places: np.ndarray) -> np.ndarray:
    x = state + places * np.uint64(GAMMA)
    for shift, factor in MIX:
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x
