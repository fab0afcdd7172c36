"""How objects travel between the caller and its workers."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
import uuid
import weakref
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from rlbuffers.buffers.sharing import reduce_shared
from rlbuffers.core.errors import ConfigError
from rlbuffers.workers.namespaces import Globals, Namespace, is_users

Reduction = tuple[Any, ...]

_MULTIPROCESSING = tuple(f"multiprocessing.{name}" for name in ("sharedctypes", "heap", "connection"))
_TORCH_PACKAGES = frozenset({"torch", "stable_baselines3"})

# The classes that have gone to workers by value, each with a token that is the same in every process.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_unfilled: weakref.WeakSet[type] = weakref.WeakSet()


class Pickler(cloudpickle.Pickler):
    """Closures and what a script or notebook defines go by value, and shared buffers by reference."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray:
            return reduce_shared(obj) or NotImplemented
        if isinstance(obj, type | FunctionType):
            _send_by_value_unless_importable(obj.__module__)
        return super().reducer_override(obj)


class CallPickler(Pickler):
    """For what goes to a worker. A class of the script is defined there once: cloudpickle alone would set its
    attributes again with every message, and so undo whatever the worker's environments keep in them.

    A function of the user's that goes by value takes the values of its globals along, unless `with_values` is False.
    They are its own, unless `find_globals` gives it a namespace in the worker. `needs_torch` says afterwards whether
    unpickling imports torch.
    """

    def __init__(
        self, file: io.BytesIO, find_globals: Callable[[Namespace], Globals] | None = None, with_values: bool = True
    ) -> None:
        super().__init__(file)
        self._find_globals, self._with_values, self.needs_torch = find_globals, with_values, False

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType | ModuleType):
            home = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            self.needs_torch |= str(home).partition(".")[0] in _TORCH_PACKAGES
        # While a process starts, multiprocessing's own values, arrays and pipes can travel too.
        reduce = ForkingPickler._extra_reducers.get(type(obj))  # type: ignore[attr-defined]
        if reduce and get_spawning_popen() and reduce.__module__ in _MULTIPROCESSING:
            return reduce(obj)
        reduction = super().reducer_override(obj)
        if reduction is NotImplemented or not isinstance(obj, type | FunctionType) or len(reduction) < 6:
            return reduction
        if isinstance(obj, type):
            make, arguments, state, _, _, fill = reduction
            name = obj.__module__, obj.__qualname__
            return _class, (_token(obj), name, id(obj), make, arguments), (fill, state), None, None, _fill_class
        if self._find_globals is None or not is_users(obj.__globals__):
            return reduction
        return with_globals(
            reduction, UnpicklesAs(self._find_globals, Namespace.of(obj.__globals__)), self._with_values
        )


def startup_pickler(file: io.BytesIO) -> CallPickler:
    """For what a worker starts from, whose functions share their script's namespace with the policy's."""
    return CallPickler(file, Namespace.for_environments)


class ReplyPickler(Pickler):
    """For a worker's replies. A class that came from the caller goes back as a reference to the original."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in _tokens:
            return _class_with_token, (_tokens[obj],)
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<locals>" not in obj.__qualname__:
            return find_by_name, ("__main__", obj.__qualname__)
        return super().reducer_override(obj)


class UnpicklesAs:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self._reduction


class SharedTensor:
    """A tensor in torch's shared memory, which unpickles as a tensor over that memory. Each pickle serves once."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __reduce__(self) -> Reduction:
        import torch.multiprocessing  # noqa: F401 (which teaches the pickler)

        return pickle.loads, (bytes(ForkingPickler.dumps(self._tensor)),)


class StartupPayload:
    """An argument of a new process. A forked one inherits it as it is. For any other it is pickled while the process
    starts, but its `data` `follows` through the worker's own pipe: `multiprocessing` would wait for ever to hand a
    large argument to a process that has died. It is unpickled only in `open`, where a failure can be reported."""

    def __init__(self, contents: Any, needs_torch: bool = False, follows: bool = False) -> None:
        self._contents, self.needs_torch, self.follows = contents, needs_torch, follows
        self.data: bytes | None = None

    def __reduce__(self) -> Reduction:
        self.data, needs_torch = pickled_startup(self._contents, ", or pass start_method='fork'")
        self.needs_torch |= needs_torch
        return StartupPayload, (None, False, True)

    def open(self) -> Any:
        return self._contents if self.data is None else pickle.loads(self.data)


def pickled_startup(contents: Any, other_fix: str = "") -> tuple[bytes, bool]:
    """What a worker starts from, and whether it needs torch."""
    pickler = startup_pickler(file := io.BytesIO())
    try:
        pickler.dump(contents)
    except Exception as error:
        raise ConfigError(
            f"make_env and observe must be sent to the workers, but cannot be pickled: {error} "
            f"Create that object inside make_env{other_fix}."
        ) from error
    return file.getvalue(), pickler.needs_torch


def dumps(obj: Any, pickler: Callable[[io.BytesIO], Pickler] = Pickler) -> bytes:
    pickler(file := io.BytesIO()).dump(obj)
    return file.getvalue()


def with_globals(reduction: Reduction, namespace: UnpicklesAs, keep_values: bool = True) -> Reduction:
    """cloudpickle's reduction of a function, with `namespace` for its globals, and the values that it names or not."""
    make, (code, _, *others), (attributes, slots), *rest = reduction
    slots = slots if keep_values else {**slots, "__globals__": {}, "__annotations__": {}}
    return make, (code, namespace, *others), (attributes, slots), *rest


def received_classes() -> list[type]:
    return list(_classes.values())


def find_by_name(module: str, qualified_name: str) -> Any:
    return functools.reduce(getattr, qualified_name.split("."), sys.modules[module])


def is_importable(name: str) -> bool:
    """A module that was loaded from a path, as plugins and test files are, cannot be imported by its name."""
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        return name != "__main__" and any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
    return True


@functools.cache
def _send_by_value_unless_importable(name: str | None) -> None:
    module = sys.modules.get(name or "")
    if name and name != "__main__" and str(getattr(module, "__file__", "")).endswith(".py") and not is_importable(name):
        cloudpickle.register_pickle_by_value(module)


def _token(kind: type) -> str:
    token = _tokens.setdefault(kind, uuid.uuid4().hex)
    _classes[token] = kind
    return token


def _class_with_token(token: str) -> type:
    return _classes[token]


def _class(token: str, name: tuple[str, str], address: int, make: Callable[..., type], arguments: Any) -> type:
    if (kind := _classes.get(token)) is None:
        with contextlib.suppress(KeyError, AttributeError):
            kind = find_by_name(*name)
        if kind is None or id(kind) != address:  # a forked worker has the caller's very class
            _unfilled.add(kind := make(*arguments))
        _classes[token], _tokens[kind] = kind, token
    return kind


def _fill_class(kind: type, filling: tuple[Callable[[type, Any], None], Any]) -> None:
    if kind in _unfilled:
        _unfilled.discard(kind)
        fill, state = filling
        fill(kind, state)
