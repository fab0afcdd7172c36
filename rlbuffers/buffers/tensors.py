"""Buffers as torch tensors, and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rlbuffers.buffers.sharing import share_tensors_through_multiprocessing
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import as_numpy, is_tensor, tree_map

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "torch.device | str | int | None"


def to_torch(tree: Any, device: Any = None) -> Any:
    """Any nest of arrays as tensors. On the CPU they share the arrays' memory; on another `device` they are
    copies. An array that torch cannot view (reversed, big-endian or read-only) is copied too."""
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


def to_numpy(tree: Any) -> Any:
    """Any nest of tensors as NumPy arrays, without gradients. Tensors on the CPU share their memory."""
    return tree_map(as_numpy, tree)


def device_of(module: Any) -> Any:
    """Where a module keeps its first tensor, or None if it has none."""
    for tensors in (module.parameters(), module.buffers()):
        for tensor in tensors:
            return tensor.device
    return None
