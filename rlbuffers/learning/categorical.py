"""`Categorical`: a distribution over choices whose number varies from row to row."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from rlbuffers.buffers.packing import pack, unpack
from rlbuffers.buffers.step import Step
from rlbuffers.buffers.tensors import to_numpy, to_torch
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayOrTensor, is_on_host, is_tensor, namespace
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.learning.choices import NEXT_UNIFORM, DenseChoices, JaggedChoices, places_in_rows
from rlbuffers.learning.indices import as_indices
from rlbuffers.learning.reductions import Values, as_booleans

if TYPE_CHECKING:
    from torch import Tensor

# Added to an environment's key for each of its rows, and for each entry of a row. No width enters a key, so a draw does
# not depend on how far the other rows of its batch made it be padded.
_NEXT_ROW, _NEXT_ENTRY = 0x5851F42D4C957F2D, 0x369DEA0F31A53F85


class Categorical:
    """A batch of distributions over choices. An illegal choice is never drawn, and no gradient is NaN.

    Args:
        logits: one of three forms, each of which may have several leading axes in place of n.

            - Plain logits [n, V]. Actions and results are [n].
            - A `Padded` or a `Jagged` with one logit for each entry. A row's entries are its choices, and an action is
              an index within the row. Actions and results are [n].
            - A `Padded` or a `Jagged` with V logits for each entry, as for tokens. Each entry is a distribution, and
              actions and results are a `Padded` or a `Jagged` of the same rows. In place of V logits, each entry may
              have a `Padded` or a `Jagged` row of its own.
        mask: True where a choice is legal, in the shape of the logits' values or in the logits' own form. A logit of
            -inf is illegal too.

    Where no choice is legal, the action is -1, and `log_prob` and the entropy are 0. Results are tensors, or NumPy
    arrays if the logits are.

    On the CPU, `sample` and `mode` raise if a legal logit is NaN or +inf; on a GPU that check would wait, and is left
    out. Draws are the same for a `Padded` of any width as for a `Jagged`.

    >>> import torch
    >>> choice = Categorical(Jagged(torch.tensor([0.0, 9.0, 5.0]), torch.tensor([2, 0, 1])))
    >>> choice.mode
    tensor([ 1, -1,  0])
    >>> choice.log_prob(choice.sample()).shape
    torch.Size([3])
    """

    def __init__(self, logits: Values, mask: Values = None) -> None:
        values = _innermost(logits)
        self._gives_numpy = not is_tensor(values)
        if self._gives_numpy or values is not logits:
            logits = _as_tensors(logits, "cpu" if self._gives_numpy else values.device)
            values = _innermost(logits)
        if not values.is_floating_point() or not values.ndim:
            raise SchemaError(f"got {describe(values)}", "Give floats, with an axis of choices.", "logits")
        self._device, self._is_plain = values.device, values is logits
        legal = None if mask is None else _legal(mask, logits)

        # The rows of which each entry is a distribution, if the logits have that form.
        self._entries: Padded | Jagged | None = None
        if not self._is_plain and not _has_one_logit_each(logits):
            self._entries, logits = logits, logits.values
            if isinstance(self._entries, Padded):
                logits, legal = _without_padding(self._entries, legal)
        self._choices = _choices(logits, legal)

    def sample(self, step: Step | None = None) -> Any:
        """Draw int64 actions, with one call of `step.random`, or from torch's generator if there is no step.

        With a step, an environment's draws do not depend on which others share its batch.
        """
        log_p = self._checked_log_p()
        if step is None:
            torch = namespace(log_p)
            uniforms = torch.rand(log_p.shape, dtype=torch.float32, device=log_p.device).clamp_(min=2.0**-25)
        else:
            keys = self._keys(step)
            uniforms = self._choices.uniforms(step._random_from, keys)
        return self._result(self._choices.argmax(log_p - uniforms.log_().neg_().log_()))  # the Gumbel-max trick

    @property
    def mode(self) -> Any:
        """The likeliest actions; of equally likely choices, the first."""
        return self._result(self._choices.argmax(self._checked_log_p()))

    def log_prob(self, action: Values) -> Any:
        """The log-probability of each action. It is -inf for an illegal one, and an index outside its row raises."""
        action = _as_tensors(action, self._device)
        if self._entries is not None and not is_tensor(action):
            action = _lined_up(action, self._entries, "action").values
        action = as_indices(action, "action")
        if tuple(action.shape) != self._choices.shape:
            problem = f"got the shape {tuple(action.shape)} for distributions of shape {self._choices.shape}"
            raise SchemaError(problem, "Give one index for each, as sample() does.", "action")
        return self._result(self._choices.log_prob(action))

    def entropy(self) -> Any:
        """The entropy of each distribution, in nats."""
        return self._result(self._choices.entropy())

    def _checked_log_p(self) -> Tensor:
        """Among NaNs the first choice would always win, and a policy that has diverged would seem to go on acting."""
        log_p = self._choices.log_p.detach()
        if is_on_host(log_p) and math.isnan(log_p.sum(dtype=namespace(log_p).float32)):
            fix = "Make the legal logits finite: the network has diverged, or its dtype has overflowed."
            raise SchemaError("a legal choice has a logit of NaN or +inf", fix, "logits")
        return log_p

    def _result(self, values: Tensor) -> Any:
        result: Any = values
        if isinstance(self._entries, Padded):
            result = Padded(values.where(self._entries.mask, 0), self._entries.length)
        elif self._entries is not None:
            result = Jagged._unchecked(values, self._entries.length)
        return to_numpy(result) if self._gives_numpy else result

    def _keys(self, step: Step) -> Tensor:
        """A random key for each distribution."""
        if not isinstance(step, Step):
            raise SchemaError(f"got {describe(step)}", "Give the policy's step, or nothing.", "step")
        keys, entries, choices = _as_tensors(step.random_key, self._device), self._entries, self._choices
        torch, shape = namespace(keys), choices.shape if entries is None else entries.leading_shape
        if tuple(keys.shape) != shape[: keys.ndim]:
            problem = f"has rows of shape {tuple(keys.shape)}, but the logits have {shape}"
            raise SchemaError(problem, "Give the step that the logits came from, or the same rows of it.", "step")
        if len(shape) > keys.ndim:  # several rows for each environment, such as one for each agent
            stride = _NEXT_ROW
            if self._is_plain:  # whose uniforms are those of one `step.random`, in order
                stride = (choices.log_p.shape[-1] * NEXT_UNIFORM + 2**63) % 2**64 - 2**63
            numbers = torch.arange(math.prod(shape[keys.ndim :]), device=keys.device)
            keys = (keys[..., None] + numbers * stride).reshape(shape)
        if isinstance(entries, Padded):
            return keys[..., None] + torch.arange(entries.widths[0], device=keys.device) * _NEXT_ENTRY
        return keys if entries is None else keys.reshape(-1)[entries.row] + places_in_rows(entries) * _NEXT_ENTRY


def _innermost(rows: Values) -> Any:
    return _innermost(rows.values) if isinstance(rows, (Padded, Jagged)) else rows


def _as_tensors(rows: Any, device: Any) -> Any:
    """One array, or a `Padded` or a `Jagged` of one, as tensors on `device`."""
    if is_tensor(rows):
        return rows if rows.device == device else rows.to(device)
    if isinstance(rows, Jagged):
        return Jagged._unchecked(_as_tensors(rows.values, device), _as_tensors(rows.length, device))
    if isinstance(rows, Padded):
        if rows.axes != (0,):
            raise SchemaError(f"got rows that vary on the axes {rows.axes}", "Only the first may vary.", "Categorical")
        return Padded(_as_tensors(rows.values, device), _as_tensors(rows.length, device))
    if isinstance(rows, dict) or hasattr(rows, "_fields"):
        raise SchemaError(f"got {describe(rows)}", "Give one array, or a Padded or a Jagged of one.", "Categorical")
    return to_torch(np.asarray(rows), device)


def _has_one_logit_each(logits: Padded | Jagged) -> bool:
    entry_axes = 1 if isinstance(logits, Jagged) else len(logits.leading_shape) + 1
    values = logits.values
    if is_tensor(values):
        if values.ndim in (entry_axes, entry_axes + 1):
            return values.ndim == entry_axes
    elif len(values.leading_shape) == entry_axes and _has_one_logit_each(values):
        return False
    fix = "Give each entry one logit, or one row of logits."
    raise SchemaError(f"got values of shape {tuple(_innermost(logits).shape)}", fix, "logits")


def _legal(mask: Values, logits: Values) -> Tensor:
    """`mask` as booleans in the shape of the logits' values."""
    values = _innermost(logits)
    mask = _as_tensors(mask, values.device)
    while not is_tensor(mask):
        if is_tensor(logits):
            fix = "Give the logits the same form, or give a plain mask."
            raise SchemaError(f"got a {type(mask).__name__} for plain logits", fix, "mask")
        mask, logits = _lined_up(mask, logits, "mask").values, logits.values
    if mask.ndim != values.ndim or any(1 != size != full for size, full in zip(mask.shape, values.shape, strict=True)):
        problem = f"got the shape {tuple(mask.shape)} for logits of shape {tuple(values.shape)}"
        raise SchemaError(problem, "Give the same shape, or 1 for an axis along which it repeats.", "mask")
    return as_booleans(mask).expand_as(values)


def _lined_up(rows: Padded | Jagged, like: Padded | Jagged, name: str) -> Padded | Jagged:
    """`rows` in the form and at the width of `like`. Their lengths must agree, and are compared on the host."""
    if rows.leading_shape != like.leading_shape or (is_on_host(like.length) and (rows.length != like.length).any()):
        raise SchemaError("its rows differ in length from the logits'", "Give one for each entry of the logits.", name)
    if type(rows) is type(like) and (isinstance(rows, Jagged) or rows.widths == like.widths):  # type: ignore[union-attr]
        return rows
    return unpack(pack(rows).values, like)


def _without_padding(entries: Padded, legal: Tensor | None) -> tuple[Values, Tensor]:
    """The logits of `entries`, and a mask that leaves no choice to the entries that are padding."""
    logits, real = entries.values, entries.mask
    real = real.reshape(-1)[logits.row] if isinstance(logits, Jagged) else real[..., None]
    return logits, real if legal is None else legal & real


def _choices(logits: Values, legal: ArrayOrTensor) -> DenseChoices | JaggedChoices:
    if isinstance(logits, Jagged):
        return JaggedChoices(logits, legal)
    if isinstance(logits, Padded):
        return DenseChoices(logits.values, logits.mask if legal is None else legal & logits.mask, logits.length)
    return DenseChoices(logits, legal)
