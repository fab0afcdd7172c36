"""Reductions over the real entries of rows that vary in size. They stay finite on a row that has none.

Whatever the padding holds, NaN included, reaches neither the result nor a gradient.
"""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayOrTensor, is_tensor, namespace
from rlbuffers.learning.reductions import Dim, Reduction, Values, cast, is_inexact, reduction_of


def masked_sum(values: Values, mask: Values = None, dim: Dim = None) -> ArrayOrTensor:
    """The sum of the real entries; 0 where there are none.

    Args:
        values: a `Padded`, a `Jagged`, or an array or a tensor [..., width, ...].
        mask: [..., width], True where real. It covers the first axes of `values`. A `Padded` or a `Jagged` has
            its own, and serves as the mask of any array that lines up with its values.
        dim: the axes to reduce. By default those that vary, which for a plain mask is its last axis. A `Jagged`'s
            axes are counted as if it were padded.

    For a `Jagged`, a `dim` that has a leading axis must have the varying one too.

    >>> import numpy as np, rlbuffers as rb
    >>> masked_sum(rb.Padded(np.array([[1.0, 2.0, 9.0], [9.0, 9.0, 9.0]]), np.array([2, 0])))
    array([3., 0.])
    >>> masked_sum(rb.Jagged(np.array([1.0, 2.0]), np.array([2, 0])))
    array([3., 0.])
    """
    values, over = reduction_of(values, mask, dim)
    return over.sum(over.real(values, 0))


def masked_mean(values: Values, mask: Values = None, dim: Dim = None) -> ArrayOrTensor:
    """The mean of the real entries; 0 where there are none. The arguments are those of `masked_sum`.

    >>> masked_mean([1.0, 3.0, 9.0], [True, True, False]).item()
    2.0
    """
    values, over = reduction_of(values, mask, dim)
    library, real, count = namespace(values), over.real(values, 0), over.count(values).clip(min=1)
    if not is_inexact(values):
        return over.sum(real) / count
    # A sum in half precision overflows long before its mean does.
    return cast(over.sum(real, library.promote_types(values.dtype, library.float32)) / count, values.dtype)


def masked_softmax(values: Values, mask: Values = None, dim: Dim = None) -> ArrayOrTensor:
    """Probabilities over the real entries, and 0 in the padding. The arguments are those of `masked_sum`.

    The result has the shape of the values, which for a `Jagged` is [total, ...]. A row with no real entry is all 0.

    >>> masked_softmax([1.0, 1.0, 9.0], [True, True, False])
    array([0.5, 0.5, 0. ])
    """
    terms = _softmax_terms(*reduction_of(values, mask, dim))
    return terms.weights / terms.total


def masked_log_softmax(values: Values, mask: Values = None, dim: Dim = None, *, fill: float = 0.0) -> ArrayOrTensor:
    """Log-probabilities over the real entries, and `fill` in the padding. They have the shape of the values.

    Args:
        values, mask, dim: as for `masked_sum`.
        fill: the default of 0 keeps `p * log_p` finite, but is larger than any real entry. So before `argmax`, or as
            the logits of a distribution, give `-math.inf`.

    >>> masked_log_softmax([1.0, 5.0], [True, False], fill=-math.inf)
    array([  0., -inf])
    """
    if not isinstance(fill, numbers.Real):
        raise ConfigError(f"fill must be a number, such as -math.inf, got {describe(fill)}.")
    values, over = reduction_of(values, mask, dim)
    shifted, _, total = _softmax_terms(values, over)
    library = namespace(shifted)
    lowest = float(library.finfo(shifted.dtype).min)  # so that -1e9 serves in half precision too
    return over.real(shifted - library.log(total), lowest if -math.inf < fill < lowest else float(fill))


class _SoftmaxTerms(NamedTuple):
    shifted: ArrayOrTensor  # the values less their row's largest
    weights: ArrayOrTensor  # the exponentials of `shifted`, and 0 in the padding
    total: ArrayOrTensor  # each row's sum of `weights`, or 1 for an empty row


def _softmax_terms(values: ArrayOrTensor, over: Reduction) -> _SoftmaxTerms:
    library, values = namespace(values), values * 1.0
    largest = over.max_at_entries(over.real(values.detach() if is_tensor(values) else values, -math.inf))
    shifted = over.real(values - library.where(largest == -math.inf, 0, largest), 0)
    weights = over.real(library.exp(shifted), 0)
    total = over.sum_at_entries(weights)
    return _SoftmaxTerms(shifted, weights, library.where(total == 0, 1, total))
