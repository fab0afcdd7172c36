"""Reductions over the real entries of padded values. They stay finite on a row that has none.

Whatever the padding holds, NaN included, reaches neither the result nor a gradient.
"""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayOrTensor, is_tensor, namespace
from rlbuffers.core.varying import Padded

Dim = int | tuple[int, ...] | None


def masked_sum(values: Padded | ArrayOrTensor, mask: ArrayOrTensor = None, dim: Dim = None) -> ArrayOrTensor:
    """The sum of the real entries; 0 where there are none.

    Args:
        values: a `Padded`, or an array or a tensor [..., width, ...].
        mask: [..., width], True where real. It covers the first axes of `values`. A `Padded` has its own.
        dim: the axes to reduce. By default those that vary, which for a plain mask is its last axis.

    >>> masked_sum(Padded(np.array([[1.0, 2.0, 9.0], [9.0, 9.0, 9.0]]), np.array([2, 0])))
    array([3., 0.])
    """
    values, mask, axes = _aligned(values, mask, dim)
    return namespace(values).where(mask, values, 0).sum(axes)


def masked_mean(values: Padded | ArrayOrTensor, mask: ArrayOrTensor = None, dim: Dim = None) -> ArrayOrTensor:
    """The mean of the real entries; 0 where there are none. The arguments are those of `masked_sum`.

    >>> masked_mean([1.0, 3.0, 9.0], [True, True, False]).item()
    2.0
    """
    values, mask, axes = _aligned(values, mask, dim)
    library = namespace(values)
    count = library.broadcast_to(mask, values.shape).sum(axes).clip(min=1)
    real = library.where(mask, values, 0)
    if "float" not in str(values.dtype):
        return real.sum(axes) / count
    # A sum in half precision overflows long before its mean does.
    mean = real.sum(axes, dtype=library.promote_types(values.dtype, library.float32)) / count
    return mean.to(values.dtype) if is_tensor(mean) else mean.astype(values.dtype)


def masked_softmax(values: Padded | ArrayOrTensor, mask: ArrayOrTensor = None, dim: Dim = None) -> ArrayOrTensor:
    """Probabilities over the real entries, and 0 in the padding. The arguments are those of `masked_sum`.

    A row with no real entry is all 0.

    >>> masked_softmax([1.0, 1.0, 9.0], [True, True, False])
    array([0.5, 0.5, 0. ])
    """
    terms = _softmax_terms(values, mask, dim)
    return terms.weights / terms.total


def masked_log_softmax(
    values: Padded | ArrayOrTensor, mask: ArrayOrTensor = None, dim: Dim = None, *, fill: float = 0.0
) -> ArrayOrTensor:
    """Log-probabilities over the real entries, and `fill` in the padding.

    Args:
        values, mask, dim: as for `masked_sum`.
        fill: the default of 0 keeps `p * log_p` finite, but is larger than any real entry. So before `argmax`, or as
            the logits of a distribution, give `-math.inf`.

    >>> masked_log_softmax([1.0, 5.0], [True, False], fill=-np.inf)
    array([  0., -inf])
    """
    if not isinstance(fill, numbers.Real):
        raise ConfigError(f"fill must be a number, such as -math.inf, got {describe(fill)}.")
    shifted, _, total, mask = _softmax_terms(values, mask, dim)
    library = namespace(shifted)
    lowest = float(library.finfo(shifted.dtype).min)  # so that -1e9 serves in half precision too
    return library.where(mask, shifted - library.log(total), lowest if -np.inf < fill < lowest else float(fill))


class _SoftmaxTerms(NamedTuple):
    shifted: ArrayOrTensor  # the values less their row's largest
    weights: ArrayOrTensor  # the exponentials of `shifted`, and 0 in the padding
    total: ArrayOrTensor  # each row's sum of `weights`, or 1 for an empty row
    mask: ArrayOrTensor


def _softmax_terms(values: Padded | ArrayOrTensor, mask: ArrayOrTensor, dim: Dim) -> _SoftmaxTerms:
    values, mask, axes = _aligned(values, mask, dim)
    library, values = namespace(values), values * 1.0
    largest: Any = 0
    if all(values.shape[axis] for axis in axes):
        largest = library.amax(library.where(mask, values, -np.inf), axes, keepdims=True)
        largest = library.where(largest == -np.inf, 0, largest.detach() if is_tensor(largest) else largest)
    shifted = library.where(mask, values - largest, 0)
    weights = library.where(mask, library.exp(shifted), 0)
    total = weights.sum(axes, keepdims=True)
    return _SoftmaxTerms(shifted, weights, library.where(total == 0, 1, total), mask)


def _aligned(values: Padded | ArrayOrTensor, mask: ArrayOrTensor, dim: Dim) -> tuple[Any, Any, tuple[int, ...]]:
    """The values, a boolean mask of the same rank and kind, and the axes to reduce."""
    if isinstance(values, Padded):
        if mask is not None:
            raise SchemaError("came with a Padded, which has its own", "Give its .values, or name dim=.", "mask")
        values, mask = values.values, values
    if isinstance(values, tuple | dict) or mask is None:
        raise SchemaError("needs one array and its mask", "Give a Padded of one array, or both.", "values")
    values = values if is_tensor(values) else np.asarray(values)
    if isinstance(mask, Padded):
        leading = len(mask.leading_shape)
        varying, mask = tuple(leading + axis for axis in mask.axes), mask.mask
        covered: tuple[int, ...] = (*range(leading), *varying)
    else:
        mask = mask if is_tensor(mask) else np.asarray(mask)
        covered = tuple(range(mask.ndim))
        varying = covered[-1:]
    # A mask on a GPU is not looked into, since that would wait for the device.
    if "float" in str(mask.dtype) and getattr(mask, "is_cpu", True) and (mask < 0).any():
        raise SchemaError("has negative entries, as an additive mask does", "Give True where real: mask == 0.", "mask")
    if is_tensor(values) or is_tensor(mask):
        values, mask = to_torch((values, mask), (values if is_tensor(values) else mask).device)
    sizes = dict(zip(covered, mask.shape, strict=True))
    if not sizes or any(axis >= values.ndim or size not in (1, values.shape[axis]) for axis, size in sizes.items()):
        problem = f"got the shape {tuple(mask.shape)} for values of shape {tuple(values.shape)}"
        raise SchemaError(problem, "A mask covers the first axes of its values.", "mask")
    mask = (mask != 0).reshape([sizes.get(axis, 1) for axis in range(values.ndim)])
    try:
        axes = varying if dim is None else np.arange(values.ndim)[np.atleast_1d(dim)].tolist()
    except IndexError:
        raise ConfigError(f"dim must name some of the {values.ndim} axes of the values, got {dim!r}.") from None
    return values, mask, tuple(axes)
