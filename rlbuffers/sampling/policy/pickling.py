"""A policy as an outline: a pickle that leaves out its arrays' contents, and whatever every copy has in common."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rlbuffers.core.tree import is_module, is_tensor
from rlbuffers.sampling.policy.reach import Binding, CachedFunction, is_array, is_kept_whole
from rlbuffers.workers.namespaces import is_users, is_users_module
from rlbuffers.workers.pickling import CallPickler, Reduction, UnpicklesAs, dumps, with_globals


class Outline(NamedTuple):
    """`data` pickles a value and some bindings, and names the entries of the two lists by their places."""

    data: bytes
    arrays: list[Any]
    references: list[Any]  # the user's classes, modules and namespaces; generators; shared buffers
    functions: list[types.FunctionType]  # the user's, which went by value and without their globals
    needs_torch: bool


def outline_of(value: Any, bindings: Iterable[Binding] = (), by_name: bool = False) -> Outline:
    """With `by_name`, the functions of importable modules go as pickle sends them, and changes to them are missed."""
    pickler = _OutlinePickler(file := io.BytesIO(), by_name)
    owned = [(pickler.reference_to(owner), name, value) for owner, name, value in bindings]
    pickler.dump((value, owned))
    arrays, references = ([obj for _, obj in found.values()] for found in (pickler.arrays, pickler.references))
    return Outline(file.getvalue(), arrays, references, pickler.functions, pickler.needs_torch)


def load_outline(
    data: bytes, array: Callable[[int], Any], reference: Callable[[int], Any], device: str | None
) -> tuple[Any, list[Binding]]:
    """The value and the bindings. Every `torch.device` in them becomes `device`, if that is given."""
    torch = sys.modules.get("torch")
    stand_ins = {_array: array, _reference: reference, _device: lambda own: _device(device or own)}
    with torch.inference_mode(False) if torch else contextlib.nullcontext():  # whose tensors do not count writes
        value, bindings = _OutlineUnpickler(data, stand_ins).load()
    return value, [Binding(*binding) for binding in bindings]


class _OutlinePickler(CallPickler):
    def __init__(self, file: io.BytesIO, by_name: bool) -> None:
        super().__init__(file)
        self._by_name = by_name
        self.arrays: dict[int, tuple[int, Any]] = {}
        self.references: dict[int, tuple[int, Any]] = {}
        self.functions: list[types.FunctionType] = []

    def reference_to(self, obj: Any) -> UnpicklesAs:
        return UnpicklesAs(_reference, self.references.setdefault(id(obj), (len(self.references), obj))[0])

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.FunctionType):
            return self._reduce_function(obj)
        is_users_code = (isinstance(obj, type) and is_users_module(obj.__module__)) or (
            isinstance(obj, types.ModuleType) and is_users(vars(obj))
        )
        if is_users_code or is_kept_whole(obj):
            return self.reference_to(obj).__reduce__()
        if is_array(obj):
            return self._reduce_array(obj)
        if isinstance(obj, CachedFunction) and is_users_module(obj.__module__):
            return _cached, (obj.cache_parameters(), obj.__wrapped__)
        if type(obj).__module__.startswith("torch") or is_module(obj):
            self.needs_torch = True
            if reduction := _reduce_torch_object(obj):
                return reduction
        return super().reducer_override(obj)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        reduction = super().reducer_override(function)
        has_users_globals = is_users(function.__globals__)
        if reduction is NotImplemented:
            if self._by_name or not (has_users_globals or is_users_module(function.__module__)):
                return reduction
            reduction = self._dynamic_function_reduce(function)
        if not has_users_globals:  # a library's decorator, say
            return reduction
        self.functions.append(function)
        return with_globals(reduction, self.reference_to(function.__globals__), keep_values=False)

    def _reduce_array(self, array: Any) -> Reduction:
        place = self.arrays.setdefault(id(array), (len(self.arrays), array))[0]
        if not is_tensor(array):
            return _array, (place,)
        self.needs_torch = True
        attributes = {name: value for name, value in vars(array).items() if _can_travel(value)}
        arguments = UnpicklesAs(_array, place), type(array), array.requires_grad
        return (_tensor, arguments, attributes, None, None, _set_attributes) if attributes else (_tensor, arguments)


class _OutlineUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, stand_ins: dict[Any, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._stand_ins = stand_ins

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._stand_ins.get(found, found) if module == __name__ else found


def _reduce_torch_object(obj: Any) -> Reduction | None:
    torch = sys.modules["torch"]
    if isinstance(obj, torch.device):
        return _device, (str(obj),)
    if isinstance(obj, torch.jit.ScriptModule):
        torch.jit.save(obj, file := io.BytesIO())
        return _script_module, (file.getvalue(), torch.device("cpu"))
    if isinstance(obj, torch.nn.parallel.DistributedDataParallel):  # a copy has no part in the process group
        from rlbuffers.sampling.policy.unwrapped import Unwrapped

        return Unwrapped, (obj.module, obj.training)
    if is_module(obj) and "parametrizations" in obj._modules:  # weight_norm and its kin refuse plain pickle
        return object.__new__, (type(obj),), obj.__dict__
    return None


def _can_travel(attribute: Any) -> bool:
    """Libraries hang hooks and handles on parameters, which a copy can do without."""
    with contextlib.suppress(Exception):
        return is_tensor(attribute) or bool(dumps(attribute))
    return False


def _array(place: int) -> Any:
    raise NotImplementedError("load_outline stands in for this")


def _reference(place: int) -> Any:
    raise NotImplementedError("load_outline stands in for this")


def _device(name: str) -> Any:
    import torch

    return torch.device(name)


def _tensor(data: Any, kind: type, requires_grad: bool) -> Any:
    return data if kind is type(data) else kind(data, requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _cached(parameters: dict[str, Any], function: Callable[..., Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _script_module(data: bytes, device: Any) -> Any:
    return sys.modules["torch"].jit.load(io.BytesIO(data), map_location=device)
