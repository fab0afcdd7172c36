"""The policy as it is when a rollout starts: noticing that it has changed, and copying it to where it runs."""

from __future__ import annotations

import contextlib
import io
import pickle
import random
import sys
import types
import uuid
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import allocate
from rlbuffers.buffers.tensors import device_of
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.tree import is_module, is_tensor
from rlbuffers.sampling.pickling import Pickler, dumps
from rlbuffers.schema import Array

_INLINE_BYTES = 1 << 16  # a larger policy goes through shared memory instead of each worker's pipe
_BUILT_IN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, set})


class Snapshot(NamedTuple):
    """A policy for one rollout. A host opens it anew each time, unless it already holds one with this `token`."""

    open: Callable[[], Any]
    token: str | None = None
    identity: Any = None  # equal for two snapshots that run the same code on the same tensors


class RemotePolicy:
    """A policy that runs in workers, on their CPUs."""

    def __init__(self, policy: Any, sync: bool, version: int = 0) -> None:
        self.policy, self.version = policy, version
        self._token = None if sync else uuid.uuid4().hex
        self._data, self._mailbox = self._pickle(), np.zeros(0, np.uint8)
        self._used = self._posted = False

    def refresh(self) -> bool:
        """Look at the policy again. Whether it differs from the one that the last rollout used."""
        if self._token or (data := self._pickle()) == self._data:
            return False
        self._data, self._posted = data, False
        self.version += self._used
        self._used = False
        return True

    def snapshot(self, *, frozen: bool = False, trial: bool = False) -> Snapshot:
        self._used |= not trial
        data: Any = self._data
        if (size := len(data)) > _INLINE_BYTES:
            if len(self._mailbox) < size:
                self._mailbox, self._posted = allocate(Array((), "uint8"), size + size // 8, shared=True), False
            if not self._posted:
                self._mailbox[:size], self._posted = np.frombuffer(data, np.uint8), True
            data = self._mailbox[:size]
        return Snapshot(partial(pickle.loads, data), None if trial else self._token)

    def _pickle(self) -> bytes:
        try:
            return _try_by_value(lambda policy: dumps(policy, _ToWorkers), self.policy)
        except Exception as error:
            raise _unpicklable(error, "CpuSampler sends it to its workers") from error


class LocalPolicy:
    """A policy that runs in the caller: the object itself where possible, and otherwise a replica on `device`."""

    def __init__(self, policy: Any, sync: bool, version: int = 0, device: Any = "cpu") -> None:
        self.policy, self.version = policy, version
        self._device = device if is_module(policy) else None
        self._sync, self._used = True, False
        self._outline: bytes | None = None
        self._failure: Exception | None = None
        self._originals: list[Any] = []
        self._parts: list[Any] = []
        self.refresh()
        self._sync = sync
        self._only = None if sync or self._failure else self._replica()

    def refresh(self) -> bool:
        """Look at the policy again. Whether it differs from the one that the last rollout used."""
        if not self._sync:
            return False
        try:
            outline, self._originals = _try_by_value(_outline, self.policy)
            changed, self._failure = self._copy_tensors(outline), None
        except Exception as error:  # it can still run as it is, but whether it changed cannot be known
            outline, changed, self._failure = None, True, error
        self._outline = outline
        if changed:
            self.version += self._used
            self._used = False
        return changed

    def snapshot(self, *, frozen: bool = False, trial: bool = False) -> Snapshot:
        """`frozen` keeps later changes to the policy out. A `trial` leaves the policy untouched, if it can."""
        self._used |= not trial
        home = device_of(self.policy) if self._device is not None else None
        elsewhere = home is not None and str(home) != str(self._device)
        if self._failure and (frozen or elsewhere):
            reason = f"it must run on {self._device}" if elsewhere else "stream() runs a copy of it"
            raise _unpicklable(self._failure, reason) from self._failure
        policy, parts = self.policy, self._originals
        if self._only is not None and not trial:
            policy, parts = self._only, self._parts
        elif (frozen or elsewhere or trial) and not self._failure:
            policy, parts = self._replica(), self._parts
        addresses = [part.data_ptr() for part in parts if is_tensor(part)]
        return Snapshot(lambda: policy, None, self._outline and (self._outline, addresses))

    def _copy_tensors(self, outline: bytes) -> bool:
        """Bring the replica's tensors up to date, in place if possible, since a CUDA graph holds their addresses."""
        if outline != self._outline:
            self._parts = [_clone(part, self._device) if is_tensor(part) else part for part in self._originals]
            return True
        changed = False
        for place, original in enumerate(self._originals):
            if not is_tensor(original):
                self._parts[place] = original
            elif changed or not _raw(copy := self._parts[place]).equal(_raw(original).to(copy.device)):
                self._parts[place].detach().copy_(original.detach())
                changed = True
        return changed

    def _replica(self) -> Any:
        return _Rebuilder(self._outline or b"", self._parts, self._device).load()


class _PolicyPickler(Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if is_module(obj) and "parametrizations" in obj._modules:  # weight_norm and its kin refuse plain pickle
            return object.__new__, (type(obj),), obj.__dict__
        return super().reducer_override(obj)


class _ToWorkers(_PolicyPickler):
    def reducer_override(self, obj: Any) -> Any:
        if _is_plain_tensor(obj):
            return _tensor, (
                _raw(obj).cpu().numpy().tobytes(),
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


class _Outliner(_PolicyPickler):
    """Leaves tensors, classes and generators out of the pickle, and gathers them in `parts`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.parts: dict[int, tuple[int, Any]] = {}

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


class _Rebuilder(pickle.Unpickler):
    """Makes a policy from its outline and some parts."""

    def __init__(self, outline: bytes, parts: list[Any], device: Any) -> None:
        super().__init__(io.BytesIO(outline))
        self._parts, self._device = parts, device

    def persistent_load(self, key: Any) -> Any:
        part = self._parts[key[0]]
        return type(part)(self._device) if self._device is not None and _is_torch(part, "device") else part


def _outline(policy: Any) -> tuple[bytes, list[Any]]:
    outliner = _Outliner(file := io.BytesIO())
    outliner.dump(policy)
    return file.getvalue(), [part for _, part in outliner.parts.values()]


def _try_by_value(pack: Callable[[Any], Any], policy: Any) -> Any:
    """A function of an importable module is pickled by name, which would miss changes to the globals that it
    reads. A copy of it cannot be found by name, and so takes them along."""
    if type(policy) is types.FunctionType:
        copy = types.FunctionType(
            policy.__code__, policy.__globals__, policy.__name__, policy.__defaults__, policy.__closure__
        )
        copy.__kwdefaults__ = policy.__kwdefaults__
        copy.__dict__.update(policy.__dict__)
        with contextlib.suppress(Exception):
            return pack(copy)
    return pack(policy)


def _unpicklable(error: Exception, reason: str) -> ConfigError:
    return ConfigError(f"The policy cannot be pickled, but {reason}: {error}. Keep that object out of the policy.")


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


def _raw(tensor: Any) -> Any:
    """A tensor's bytes, in which NaN equals itself."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    return flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8)  # a lone element has any stride


def _clone(tensor: Any, device: Any) -> Any:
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
