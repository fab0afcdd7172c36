"""A running mean and variance, for standardising observations or returns."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from rlbuffers.buffers.tensors import to_numpy, to_torch
from rlbuffers.core.checks import real_number
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayOrTensor, is_on_host, is_tensor
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.learning.reductions import Values, as_booleans
from rlbuffers.schema import Array
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Site


class RunningMoments(torch.nn.Module):
    """Standardises values by the mean and the variance of all that `update` has seen.

    Only `update` changes `mean`, `var` and `count`. They are buffers, so they are saved with a policy that holds this
    module, and reach its workers as its weights do. Until the first update, the mean is 0 and the variance 1.

    Args:
        shape: of one value, such as an observation or a node's features. All axes before those are pooled.
        eps: added to the variance, so that a constant feature gives 0.

    On the CPU, `update` refuses NaN and infinity. The moments are float64, which Apple's GPUs lack.

    >>> moments = RunningMoments(())
    >>> moments.update(torch.tensor([1.0, 3.0, 99.0]), mask=[True, True, False])
    >>> moments(torch.tensor([2.0, 4.0]))
    tensor([0., 2.])
    """

    mean: torch.Tensor
    var: torch.Tensor
    count: torch.Tensor

    def __init__(self, shape: int | Iterable[int] = (), *, eps: float = 1e-8) -> None:
        super().__init__()
        self.shape, self.eps = Array(shape).shape, real_number("eps", eps)
        self.register_buffer("mean", torch.zeros(self.shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(self.shape, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    @torch.no_grad()
    def update(self, x: Values, mask: ArrayOrTensor = None) -> None:
        """Take in the values [..., *shape] of an array, a tensor, a `Padded` or a `Jagged`, without the padding.

        `mask` covers the first axes of `x`, as `rollout.mask` does, and is true for the values that count.
        """
        x = to_torch(x if isinstance(x, Padded | Jagged) or is_tensor(x) else to_numbers(x, Site("x")))
        values = self._values_of(x)
        pooled = values.shape[: values.ndim - len(self.shape)]
        real = self._real(x) if isinstance(x, Padded) else values.new_ones((1,) * len(pooled), dtype=torch.bool)
        if mask is not None:
            mask = to_torch(as_booleans(mask), values.device)
            covered = x.shape if isinstance(x, Jagged) else pooled
            if mask.shape != covered[: mask.ndim]:
                problem = f"got the shape {tuple(mask.shape)} for values that are laid out as {tuple(covered)}"
                raise SchemaError(problem, "A mask covers the first axes of its values.", "mask")
            if isinstance(x, Jagged):
                mask = _with_axes(mask, x.ndim).expand(x.shape).reshape(-1)[x.row]
            real = real & _with_axes(mask, len(pooled))
        rows = math.prod(pooled)
        real = _with_axes(real.expand(pooled).reshape(rows), 1 + len(self.shape)).to(self.mean.device)
        self._merge(values.reshape(rows, *self.shape).to(self.mean.device, torch.float64), real)

    def _merge(self, values: torch.Tensor, real: torch.Tensor) -> None:
        """Chan's update, from the moments of the `real` rows of `values` [n, *shape]."""
        added = real.sum()
        mean = values.where(real, 0).sum(0) / added.clamp(min=1)
        squares = (values - mean).where(real, 0).square_().sum(0)
        if is_on_host(squares) and not squares.isfinite().all():
            fix = "It would spoil the moments for good, so nothing was taken in. Replace it, or leave it out by mask=."
            raise SchemaError("has a value that is NaN or infinite", fix, "x")
        total = self.count + added
        share, shift = added.double() / total.clamp(min=1), mean - self.mean
        self.var.copy_((1 - share) * (self.var + share * shift.square()) + squares / total.clamp(min=1))
        self.mean.add_(share * shift)
        self.count.copy_(total)

    def forward(self, x: Values) -> Values:
        """`(x - mean) / sqrt(var + eps)` in the form of `x`, with zeros as any padding. Integers become float32."""
        if not is_tensor(x.length if isinstance(x, Padded | Jagged) else x):
            arrays = x if isinstance(x, Padded | Jagged) else to_numbers(x, Site("x"))
            return to_numpy(self.forward(to_torch(arrays, self.mean.device)))
        values = self._values_of(x)
        dtype = torch.promote_types(values.dtype, torch.float32)
        result = (values.to(dtype) - self.mean.to(dtype)) * (self.var + self.eps).rsqrt().to(dtype)
        result = result.to(values.dtype) if values.is_floating_point() else result
        if isinstance(x, Padded):
            return Padded(result.where(_with_axes(self._real(x), result.ndim), 0), x.length, x.axes)
        return Jagged(result, x.length) if isinstance(x, Jagged) else result

    def _values_of(self, x: Values) -> torch.Tensor:
        """The one tensor in `x`, whose last axes must be `shape` and must not vary."""
        values: ArrayOrTensor = x
        pooled = 0
        if isinstance(x, Padded | Jagged):
            values, pooled = x.values, 1 if isinstance(x, Jagged) else len(x.leading_shape) + x.axes[-1] + 1
        if not is_tensor(values):
            raise SchemaError(f"got {describe(values)}", "Give each array of a nest its own RunningMoments.", "x")
        start = values.ndim - len(self.shape)
        if start < pooled or values.shape[start:] != self.shape:
            problem = f"got the shape {tuple(values.shape)}, but the moments have {self.shape}"
            raise SchemaError(problem, "Give RunningMoments the shape of one value, or of one entry of a row.", "x")
        return values

    def _real(self, x: Padded) -> torch.Tensor:
        """`x.mask`, with an axis for each of those that are pooled."""
        leading, widths = x.leading_shape, dict(zip(x.axes, x.widths, strict=True))
        within = range(x.values.ndim - len(self.shape) - len(leading))
        return x.mask.reshape(*leading, *[widths.get(axis, 1) for axis in within])

    def extra_repr(self) -> str:
        return f"shape={self.shape}"


def _with_axes(mask: torch.Tensor, count: int) -> torch.Tensor:
    """`mask` with axes of size 1 after its own, up to `count`."""
    return mask.reshape((*mask.shape, *[1] * (count - mask.ndim)))
