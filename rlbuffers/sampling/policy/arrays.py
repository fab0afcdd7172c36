"""The contents of a policy's tensors and arrays, as they were when the policy was last looked at."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import ALIGNMENT, new_memory
from rlbuffers.buffers.arena import Arena
from rlbuffers.core.machine import allowed_cpus
from rlbuffers.core.tree import is_tensor

HEADER_BYTES = ALIGNMENT  # two int64: where the description starts, and its size

_BYTES_FOR_THREADS, _MOST_THREADS = 1 << 24, 4
_stamps = itertools.count(1)


class ArraySpec(NamedTuple):
    """An array's place in a store. It is aligned as a new tensor is: a product's last bits depend on that."""

    offset: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: Any  # NumPy's or torch's
    order: str  # "C", "F" for an array that is stored transposed, or "tensor"

    def bytes_in(self, memory: np.ndarray) -> np.ndarray:
        return memory[self.offset : self.offset + self.nbytes]

    def view(self, memory: np.ndarray) -> Any:
        if self.order != "tensor":
            return self.bytes_in(memory).view(self.dtype).reshape(self.shape, order="F" if self.order == "F" else "C")
        torch = sys.modules["torch"]
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.frombuffer(self.bytes_in(memory), dtype=self.dtype).reshape(self.shape).detach()


class ArrayStore:
    """A copy of each array in one block of `memory`, followed by a stamp for each and by a description.

    An array's stamp changes whenever its contents do. Tensors that are to run on a CUDA device are kept
    there instead, in `on_device`, and are updated in place, since a CUDA graph holds their addresses.
    """

    def __init__(self, shared: bool, device: str | None) -> None:
        """Without a `device`, the tensors of a private store stay where they are."""
        self._shared, self._device = shared, device
        self.originals: list[Any] = []
        self.specs: list[ArraySpec] = []
        self.on_device: dict[int, Any] = {}
        self.arena: Arena | None = None
        self.memory = np.zeros(0, np.uint8)
        self.stamps = np.zeros(0, np.int64)
        self._forms: list[Any] = []
        # Each original's bytes, if they are in one piece, and its copy.
        self._pairs: list[tuple[np.ndarray | None, np.ndarray]] = []
        self._threads = 1  # that share the comparing

    def plan(self, originals: Sequence[Any]) -> list[ArraySpec]:
        specs, offset = [], HEADER_BYTES
        for array in originals:
            order = "tensor" if is_tensor(array) else "F" if array.flags.fnc else "C"
            size = 0 if self._device_for(array) else array.nbytes
            specs.append(ArraySpec(offset, size, tuple(array.shape), array.dtype, order))
            offset += -(-size // ALIGNMENT) * ALIGNMENT
        return specs

    def assign(self, originals: list[Any], specs: list[ArraySpec], description: bytes) -> bool:
        """Follow these arrays from now on, as planned. The result says whether the copies have moved."""
        start = stamps_at(specs) + 8 * len(specs)
        devices = {i: device for i, array in enumerate(originals) if (device := self._device_for(array))}
        moved = specs != self.specs or devices != {i: str(copy.device) for i, copy in self.on_device.items()}
        if len(self.memory) < (size := start + len(description)):
            block, earlier = new_memory(size + min(size // 8, 1 << 20), self._shared), self.memory
            self.arena, self.memory = block if self._shared else None, np.frombuffer(block, np.uint8)
            if not moved:
                self.memory[: len(earlier)] = earlier
            moved = True
        if moved:
            self.on_device = {i: _clone(originals[i], device) for i, device in devices.items()}
        self.memory[:16].view(np.int64)[:] = start, len(description)
        self.memory[start:size] = np.frombuffer(description, np.uint8)
        self.stamps = self.memory[stamps_at(specs) : start].view(np.int64)
        if specs != self.specs:
            self.stamps[:] = [next(_stamps) for _ in specs]
        self.originals, self.specs, self._forms = originals, specs, list(map(_form, originals))
        self._pairs = [
            (_bytes_in_place(array), spec.bytes_in(self.memory)) for array, spec in zip(originals, specs, strict=True)
        ]
        # Another thread would not be on the caller's CUDA stream.
        is_on_host = not devices and not any(getattr(array, "is_cuda", False) for array in originals)
        self._threads = min(len(allowed_cpus()), _MOST_THREADS) if is_on_host and size >= _BYTES_FOR_THREADS else 1
        return moved

    def has_other_forms(self) -> bool:
        """Whether an original has been given other memory, or another shape or dtype, as by `tensor.data = other`."""
        return list(map(_form, self.originals)) != self._forms

    def update(self) -> bool:
        """Copy each array that differs from its copy. Whether any did."""
        places, threads = range(len(self._pairs)), self._threads
        if threads == 1:
            return self._update(places)
        with ThreadPoolExecutor(threads - 1) as pool:  # the workers are idle, and one core cannot fill the memory bus
            left = iter(sorted(places, key=lambda i: -self.specs[i].nbytes))  # each thread takes the next
            others = [pool.submit(self._update, left) for _ in range(1, threads)]
            return any([self._update(left), *(other.result() for other in others)])

    def _update(self, places: Iterable[int]) -> bool:
        changed, differs = False, np.zeros(1, bool)
        for i in places:
            current, copy = self._pairs[i]
            if i in self.on_device:
                if not _update_on_device(self.on_device[i], self.originals[i]):
                    continue
            else:
                current = _gathered_bytes(self.originals[i]) if current is None else current
                native.mark_unequal(differs, current, copy)
                if not differs[0]:
                    continue
                copy[:], differs[0] = current, False
            changed, self.stamps[i] = True, next(_stamps)
        return changed

    def _device_for(self, array: Any) -> str | None:
        device = None if self._shared or not is_tensor(array) else self._device or str(array.device)
        return None if device == "cpu" else device


def stamps_at(specs: Sequence[ArraySpec]) -> int:
    return -(-(specs[-1].offset + specs[-1].nbytes) // ALIGNMENT) * ALIGNMENT if specs else HEADER_BYTES


def description_in(memory: np.ndarray) -> bytes:
    start, size = memory[:16].view(np.int64).tolist()
    return memory[start : start + size].tobytes()


def _form(array: Any) -> tuple[Any, ...]:
    if type(array) is np.ndarray:
        return array.shape, array.dtype
    return array.data_ptr(), array.shape, array.stride(), array.dtype, array.requires_grad


def _bytes_in_place(array: Any) -> np.ndarray | None:
    """A view that shows later changes. It also keeps a tensor's memory, so that no other can get its address."""
    if is_tensor(array):
        is_plain = array.is_cpu and array.is_contiguous() and not (array.is_conj() or array.is_neg())
    else:
        is_plain = array.flags.forc
    return _gathered_bytes(array) if is_plain else None


def _gathered_bytes(array: Any) -> np.ndarray:
    if not is_tensor(array):
        return np.ascontiguousarray(array.T if array.flags.fnc else array).reshape(-1).view(np.uint8)
    # By way of DLPack, since `numpy()` would forbid the user's tensor ever to be resized.
    return np.from_dlpack(_tensor_bytes(array).cpu())


def _tensor_bytes(tensor: Any) -> Any:
    """In which NaN equals itself."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    return flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8)  # a lone element has any stride


def _clone(tensor: Any, device: str) -> Any:
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # such a tensor could not be updated outside that mode
        copy = tensor.detach().to(device, copy=True)
        return copy if type(tensor) is torch.Tensor else torch.nn.Parameter(copy, tensor.requires_grad)


def _update_on_device(copy: Any, original: Any) -> bool:
    if _tensor_bytes(copy).equal(_tensor_bytes(original).to(copy.device)):
        return False
    copy.detach().copy_(original.detach())
    return True
