"""Page-locking an arena, and uploading from it."""

from __future__ import annotations

import contextlib
import warnings

import torch

from rlbuffers.buffers.arena import Arena
from rlbuffers.core.tree import ArrayTree, leaves, tree_map

_PORTABLE = 1  # cudaHostRegisterPortable: locked for every device


class PageLock:
    """Keeps an arena page-locked, and mapped, until `release`: the GPU can then read it with no staging copy."""

    def __init__(self, arena: Arena, device: torch.device) -> None:
        self._arena: Arena | None = None
        self._device = device
        with torch.cuda.device(device):
            code = int(torch.cuda.cudart().cudaHostRegister(arena.address, len(arena), _PORTABLE))
        if code == 0:
            self._arena = arena
            return
        with contextlib.suppress(RuntimeError):  # CUDA reports the failure again at its next call
            torch.ones(1, device=device).add_(1)
        warnings.warn(
            f"Page-locking {len(arena):,} bytes failed (CUDA error {code}), so uploads will be slower.",
            RuntimeWarning,
            stacklevel=2,
        )

    def release(self) -> None:
        if self._arena is not None:
            with contextlib.suppress(RuntimeError):  # a device that has failed has no copy in flight
                torch.cuda.synchronize(self._device)
            torch.cuda.cudart().cudaHostUnregister(self._arena.address)
            self._arena = None


class Uploader:
    """Tensors at fixed addresses on a device, in the form of `example`, refilled from the host."""

    def __init__(self, example: ArrayTree, device: torch.device) -> None:
        self.tree = tree_map(lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device=device), example)
        self.tensors = leaves(self.tree)

    def upload(self, host_tensors: list[torch.Tensor]) -> None:
        """Queue the copies on the current stream. The sources must not change until it has passed them."""
        for target, source in zip(self.tensors, host_tensors, strict=True):
            target.copy_(source, non_blocking=True)
