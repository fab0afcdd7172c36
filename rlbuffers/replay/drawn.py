"""What a draw returns."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rlbuffers.core.tree import ArrayOrTensor, ArrayTree


class Drawn(NamedTuple):
    """A batch from a table, in arrays that the caller owns. `batches` gives tensors for all but `keys`.

    Attributes:
        data: the rows, [n, ...], or [T, n, ...] under a view of sequences.
        keys: int64 [n], for `update_priorities` and `get`.
        weights: float32 [n], the importance weights that correct for `probabilities`.
        probabilities: float64 [n], the chance that a single draw gives each row.

    >>> import rlbuffers as rb
    >>> table = rb.Table(rb.Array((), "int64"), 10)
    >>> key = table.add(7)
    >>> data, keys, weights, probabilities = table.sample(2)
    >>> data.tolist(), keys.tolist(), weights.tolist()
    ([7, 7], [0, 0], [1.0, 1.0])
    """

    data: ArrayTree
    keys: np.ndarray
    weights: ArrayOrTensor
    probabilities: ArrayOrTensor
