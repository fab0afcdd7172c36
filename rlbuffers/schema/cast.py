"""The one rule for changing a value's dtype: floats may round, and nothing else may change."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.text import describe
from rlbuffers.core.tree import CompositeLeaf, as_numpy, is_tensor
from rlbuffers.schema.field import Site


def to_numbers(value: Any, site: Site) -> np.ndarray:
    """`value` as an array of numbers, in whatever dtype holds them."""
    if isinstance(value, NamedArrayTuple | CompositeLeaf):
        raise site.error(f"got {describe(value)}, but the field holds one array", "Correct the value or the schema.")
    listed = isinstance(value, list | tuple)
    try:
        if listed and value and is_tensor(value[0]):
            value = [as_numpy(part) for part in value]
        array = as_numpy(value)
        if array.dtype.kind == "O" and array.size and isinstance(value, np.ndarray):
            listed, value = True, array.tolist()
            array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise site.error(
            f"got {describe(value)}, whose parts differ in shape",
            "Give a rectangular array, or declare a Sequence of Ragged.",
        ) from None
    if array.dtype.kind not in "biufc" and array.size:
        fix = "Wrap the field in Maybe to allow None." if value is None else "Give numbers of up to 64 bits."
        raise site.error(f"got {describe(value)}, but the field holds numbers", fix)
    if type(value).__name__ == "MaskedArray" and value.mask.any():
        raise site.error("got a masked array, whose mask would be lost", "Store .filled() and .mask apart.")
    if listed and array.dtype == np.float64 and (np.abs(array) >= 2.0**53).any():
        return _without_rounding(value, array, site)
    return array


def _without_rounding(value: Any, floats: np.ndarray, site: Site) -> np.ndarray:
    """NumPy makes floats of a list that mixes large integers with floats, or with another integer type."""
    numbers = [v.item() if hasattr(v, "item") else v for v in np.array(value, dtype=object).flat]
    if not any(isinstance(v, int) and v != float(v) for v in numbers):
        return floats
    if all(isinstance(v, int) or v.is_integer() for v in numbers):
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
                return np.array([int(v) for v in numbers], dtype).reshape(floats.shape)
    raise site.error(f"got {describe(value)}, which no one dtype holds", "Convert it to an array yourself.")


def cast(array: np.ndarray, dtype: np.dtype, site: Site, batched: bool = False) -> np.ndarray:
    """`array` in `dtype`. If `batched`, an error says which row was at fault."""
    source = array.dtype
    if source == dtype:
        return array
    if not array.size:
        return np.empty(array.shape, dtype)
    whole = source.kind in "iu"
    # NumPy calls int64 to float64 safe, though it rounds.
    if np.can_cast(source, dtype) and not (whole and source.itemsize == 8 and dtype.kind in "fc"):
        return array.astype(dtype)
    if source.kind == "c" and dtype.kind != "c":
        raise site.error(f"got {source} values, but the field holds {dtype}", "Declare a complex dtype.")

    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if whole and dtype.kind in "fc":
            real = result.real.astype(np.float64)
            changed = ~(np.abs(real) < float(np.iinfo(source).max + 1)) & (real != np.iinfo(source).min)
            changed |= real.astype(source) != array
        elif dtype.kind in "fc":
            changed = np.isinf(result) & ~np.isinf(array)
        elif whole or dtype.kind == "b":
            changed = (result.astype(source) != array) | ((result < 0) != (array < 0))
        else:
            wide, limits = array.astype(np.promote_types(source, np.float64)), np.iinfo(dtype)
            changed = ~((wide >= limits.min) & (wide < float(limits.max + 1)) & (wide == np.floor(wide)))
    if changed.any():
        place = np.unravel_index(int(np.argmax(changed)), array.shape)
        raise site.error(
            f"got {array[place].item()!r}, which {dtype} cannot hold",
            "Declare a dtype that holds it, or convert the value yourself.",
            int(place[0]) if batched else None,
        )
    return result
