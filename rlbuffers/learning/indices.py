"""Checks of indices within rows, which `take` and `Categorical` share."""

from __future__ import annotations

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayOrTensor, as_numpy, is_tensor, namespace
from rlbuffers.learning.reductions import is_inexact


def as_indices(indices: ArrayOrTensor, name: str) -> ArrayOrTensor:
    """An array or a tensor of any integers, as int64."""
    if is_tensor(indices):
        if not is_inexact(indices) and indices.dtype is not namespace(indices).bool:
            return indices.long()
    elif isinstance(indices, np.ndarray | np.generic) and (indices.dtype.kind in "iu" or not indices.size):
        return np.asarray(indices, np.int64)
    raise SchemaError(f"got {describe(indices)}", "Give one array or tensor of integers.", name)


def check_within(indices: ArrayOrTensor, length: ArrayOrTensor | int, used: ArrayOrTensor | None, name: str) -> None:
    """Raise unless each index is from 0 to `length` - 1, wherever `used` is true. The three broadcast together."""
    outside = (indices < 0) | (indices >= length)
    outside = outside if used is None else outside & used
    fix = "An index counts from 0 within its own row."
    if _is_being_recorded(outside):
        namespace(outside)._assert_async(~outside.any(), f"{name}: got an index outside its row. {fix}")
    elif outside.any():
        place = tuple(np.argwhere(as_numpy(outside))[0].tolist())
        index, limit = (np.broadcast_to(as_numpy(part), outside.shape)[place] for part in (indices, length))
        raise SchemaError(f"got {index} at {list(place)}, for a row of {limit} entries", fix, name)


def _is_being_recorded(array: ArrayOrTensor) -> bool:
    """Whether operations on `array` are being traced or captured, so that Python cannot branch on its values."""
    if not is_tensor(array):
        return False
    torch = namespace(array)
    return (
        torch.compiler.is_compiling() or array.is_meta or (array.is_cuda and torch.cuda.is_current_stream_capturing())
    )
