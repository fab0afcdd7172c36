"""Buffers as torch tensors, and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rlbuffers.buffers.sharing import share_tensors_through_multiprocessing
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, as_numpy, is_tensor, tree_map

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
    import torch

    share_tensors_through_multiprocessing()

    def convert(leaf: Any) -> Any:
        if not is_tensor(leaf):
            array = np.asarray(leaf)
            if array.dtype.kind not in "biufc":
                raise SchemaError(f"got {describe(leaf)}", "Give arrays of numbers; a Text field holds strings.")
            odd_steps = any(step < 0 or step % array.itemsize for step in array.strides)
            if odd_steps or not (array.flags.writeable and array.dtype.isnative):
                array = array.astype(array.dtype.newbyteorder("="), order="C")
            leaf = torch.from_numpy(array.view(np.uint64) if array.dtype.char == "Q" else array)  # it knows only "L"
        return leaf if device is None else leaf.to(device)

    return tree_map(convert, tree)


def to_numpy(tree: ArrayTree) -> ArrayTree:
    """Any nest of tensors as NumPy arrays, without gradients. Tensors on the CPU share their memory.

    >>> import torch
    >>> to_numpy({"reward": torch.tensor([1, 2])})
    {'reward': array([1, 2])}
    """
    return tree_map(as_numpy, tree)


def device_of(module: Any) -> Any:
    """Where a module keeps its first tensor, or None if it has none."""
    for tensors in (module.parameters(), module.buffers()):
        for tensor in tensors:
            return tensor.device
    return None
