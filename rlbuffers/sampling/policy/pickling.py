"""Pickling a policy: whole, for workers, or as an outline from which the caller makes a replica."""

from __future__ import annotations

import io
import pickle
import random
import sys
import types
import warnings
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from rlbuffers.core.tree import is_module, is_tensor
from rlbuffers.sampling.pickling import Pickler
from rlbuffers.sampling.policy.reach import Reach

_CODE = (type, types.FunctionType, types.ModuleType)
_BUILT_IN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, set})
_MAKE_ARRAY = np.zeros(1).__reduce_ex__(pickle.HIGHEST_PROTOCOL)[0]


class _PolicyPickler(Pickler):
    def __init__(self, file: io.BytesIO, reach: Reach | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._reach = reach
        self.parts: dict[int, tuple[int, Any]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if self._reach and isinstance(obj, _CODE):
            return self._reach.reduce(obj, super().reducer_override)
        if is_module(obj) and "parametrizations" in obj._modules:  # weight_norm and its kin refuse plain pickle
            return object.__new__, (type(obj),), obj.__dict__
        return super().reducer_override(obj)


class ToWorkers(_PolicyPickler):
    def reducer_override(self, obj: Any) -> Any:
        if obj is np.dtype or obj is _MAKE_ARRAY or isinstance(obj, np.dtype):  # the workers wait while this runs
            return NotImplemented
        if _is_plain_tensor(obj):
            return _tensor, (
                raw_bytes(obj).cpu().numpy().tobytes(),
                obj.dtype,
                tuple(obj.shape),
                type(obj),
                obj.requires_grad,
            )
        if _is_torch(obj, "device"):
            return type(obj), ("cpu",)
        if _is_torch(obj, "jit.ScriptModule"):
            sys.modules["torch"].jit.save(obj, file := io.BytesIO())
            return _script_module, (file.getvalue(),)
        if _is_generator(obj):
            return _fresh_generator, (type(obj), type(getattr(obj, "bit_generator", None)))
        return super().reducer_override(obj)


class Outliner(_PolicyPickler):
    """Leaves tensors, classes and generators out of the pickle, and gathers them in `parts`."""

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in _BUILT_IN:  # this is called for every entry of a table
            return None
        if _is_plain_tensor(obj):
            summary: Any = (tuple(obj.shape), str(obj.dtype), str(obj.device), type(obj).__name__)
        elif isinstance(obj, type) or _is_generator(obj):
            summary = id(obj)
        elif _is_torch(obj, "device"):
            summary = str(obj)
        else:
            return None
        return self.parts.setdefault(id(obj), (len(self.parts), obj))[0], summary


class Rebuilder(pickle.Unpickler):
    """Makes a policy from its outline and some parts."""

    def __init__(self, outline: bytes, parts: list[Any], device: Any) -> None:
        super().__init__(io.BytesIO(outline))
        self._parts, self._device = parts, device

    def persistent_load(self, key: Any) -> Any:
        part = self._parts[key[0]]
        return type(part)(self._device) if self._device is not None and _is_torch(part, "device") else part


class Packer:
    """Pickles one policy again and again, with the user's code that it reaches for as long as that can be pickled."""

    def __init__(self, pickler: type[_PolicyPickler]) -> None:
        self._pickler = pickler
        self._reach: Reach | None = Reach()

    def __call__(self, policy: Any) -> tuple[bytes, list[Any]]:
        """The pickle, and the parts that it leaves out."""
        try:
            return self._pack(policy, self._reach)
        except Exception as error:
            if self._reach is None:
                raise
            packed, self._reach = self._pack(policy, None), None
            if self._pickler is ToWorkers:
                warnings.warn(
                    f"The policy's code reads a global or class attribute that cannot be pickled ({error}). Workers "
                    "will read their own imports of its modules, and miss the changes that you make to them.",
                    RuntimeWarning,
                    stacklevel=5,
                )
            return packed

    def _pack(self, policy: Any, reach: Reach | None) -> tuple[bytes, list[Any]]:
        while True:  # a module may have been pickled before all the names that are read from it were known
            known = len(reach.names) if reach else 0
            pickler = self._pickler(file := io.BytesIO(), reach)
            pickler.dump(policy)
            if not reach or len(reach.names) == known:
                return file.getvalue(), [part for _, part in pickler.parts.values()]


def _is_torch(obj: Any, name: str) -> bool:
    return "torch" in sys.modules and isinstance(obj, _torch_type(name))


@cache
def _torch_type(name: str) -> type:
    return attrgetter(name)(sys.modules["torch"])


def _is_plain_tensor(obj: Any) -> bool:
    if not is_tensor(obj):
        return False
    torch = sys.modules["torch"]
    return type(obj) in (torch.Tensor, torch.nn.Parameter) and obj.layout is torch.strided and not obj.is_quantized


def _is_generator(obj: Any) -> bool:
    return type(obj) in (np.random.Generator, np.random.RandomState, random.Random) or _is_torch(obj, "Generator")


def _fresh_generator(kind: Any, bits: Any) -> Any:
    """A copy of the caller's generator would repeat the same numbers in every worker and every rollout."""
    seed = random.getrandbits(32)
    if kind is np.random.Generator:
        return kind(bits(seed))
    return kind().manual_seed(seed) if hasattr(kind, "manual_seed") else kind(seed)


def raw_bytes(tensor: Any) -> Any:
    """A tensor's bytes, in which NaN equals itself."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    return flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8)  # a lone element has any stride


def clone(tensor: Any, device: Any) -> Any:
    with sys.modules["torch"].inference_mode(False):  # such a tensor could not be updated outside that mode
        copy = tensor.detach().to(device or tensor.device, copy=True)
        return _as_kind(copy, type(tensor), tensor.requires_grad)


def _tensor(data: bytes, dtype: Any, shape: tuple[int, ...], kind: type, requires_grad: bool) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype)  # aligned as the caller's is, which a product's last bits depend on
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return _as_kind(tensor, kind, requires_grad)


def _as_kind(tensor: Any, kind: type, requires_grad: bool) -> Any:
    return tensor if kind is type(tensor) else kind(tensor, requires_grad)


def _script_module(data: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(data), map_location="cpu")
