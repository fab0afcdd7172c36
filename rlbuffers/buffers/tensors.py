"""Buffers as torch tensors, and back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rlbuffers.buffers.sharing import share_tensors_through_multiprocessing
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, CompositeLeaf, as_numpy, is_tensor, tree_map

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "torch.device | str | int | None"


def to_torch(tree: ArrayTree, device: Device = None) -> ArrayTree:
    """Any nest of arrays as tensors. On the CPU they share the arrays' memory.

    An array that torch cannot view (reversed, big-endian or read-only) is copied.

    Args:
        tree: a buffer, a draw, or any dict, list or tuple of arrays or tensors.
        device: where the tensors go, as copies. By default each stays where it is.

    >>> to_torch({"reward": np.array([1, 2])})
    {'reward': tensor([1, 2])}
    """
    convert = _converter()

    def move(leaf: Any) -> Any:
        return leaf._map(move) if isinstance(leaf, CompositeLeaf) else convert(leaf).to(device)

    return tree_map(convert if device is None else move, tree)


@functools.cache
def _converter() -> Callable[[Any], Any]:
    """From a leaf to a tensor. It is made on first use, since torch is imported only then."""
    from torch import from_numpy

    share_tensors_through_multiprocessing()

    def convert(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.flags.writeable:
            try:
                return from_numpy(leaf)
            except (TypeError, ValueError):  # asking torch is several times as quick as checking first
                pass
        if isinstance(leaf, CompositeLeaf):
            return leaf._map(convert)
        return leaf if is_tensor(leaf) else from_numpy(_viewable_by_torch(leaf))

    return convert


def _viewable_by_torch(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise SchemaError(f"got {describe(value)}", "Give arrays of numbers; a Text field holds strings.")
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.writeable and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return array.view(np.uint64) if array.dtype.char == "Q" else array  # torch knows only "L"


def to_numpy(tree: ArrayTree) -> ArrayTree:
    """Any nest of tensors as NumPy arrays, without gradients. Tensors on the CPU share their memory.

    >>> import torch
    >>> to_numpy({"reward": torch.tensor([1, 2])})
    {'reward': array([1, 2])}
    """
    return tree_map(as_numpy, tree)


def call_without_gradients(function: Callable[..., Any], *arguments: Any) -> Any:
    """As under `torch.no_grad()`, which takes six Python calls to do the same."""
    torch = sys.modules["torch"]
    had_gradients = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(False)
        return function(*arguments)
    finally:
        torch._C._set_grad_enabled(had_gradients)


def device_of(module: Any) -> Any:
    """Where a module keeps its first tensor, or None if it has none."""
    for tensors in (module.parameters(), module.buffers()):
        for tensor in tensors:
            return tensor.device
    return None
