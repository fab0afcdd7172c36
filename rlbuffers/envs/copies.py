"""Pickling an environment so that its copy goes on exactly as it would, or saying why that cannot be done.

Plain pickling often succeeds and loses the state: `EzPickle` keeps only the constructor's arguments, a `__getstate__`
leaves the simulator out, an array that was a view of another becomes a copy.

Saved states name `_view`, `_set_attributes` and `_live_class` in this module, so they cannot be renamed. The same holds
for the adapters in `agents/` with their settings, and `attributes.put`. `sampling/old_paths.py` has their old paths.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import io
import logging
import pickle
import random
import sys
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from rlbuffers.core.errors import RLBuffersError
from rlbuffers.workers.pickling import Pickler, find_by_name

PROMISE = "pickles_exactly"  # an attribute by which a class overrules the checks, either way

_STATELESS = (type(None), type(threading.Lock()), type(threading.RLock()), logging.Logger, FunctionType)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_HANDLES = ("multiprocessing", "subprocess", "socket")  # what these define stands for something outside the process
# Their containers and numbers know how they pickle. Their environments are checked like any others.
_TRUSTED = sys.stdlib_module_names | {
    "numpy",
    "scipy",
    "pandas",
    "networkx",
    "torch",
    "gymnasium",
    "mujoco",
    "rlbuffers",
}


class NotCopyable(RLBuffersError):
    """The reason why an environment cannot be saved or loaded."""


def freeze(env: Any, generators: list[Any] | None = None) -> bytes:
    """`generators` receives the random generators that the environment holds."""
    file = io.BytesIO()
    pickler = _ExactPickler(file)
    pickler.generators = [] if generators is None else generators
    try:
        pickler.dump((_identity(env), env))
    except NotCopyable:
        raise
    except Exception as error:
        raise NotCopyable(f"it cannot be pickled ({error})") from None
    return file.getvalue()


def thaw(data: bytes, like: Any) -> Any:
    """The copy, which must be of the same kind as the live environment `like`."""
    try:
        identity, env = _LiveClassUnpickler(data, like).load()
    except Exception as error:
        raise NotCopyable(f"its copy cannot be loaded ({type(error).__name__}: {error})") from None
    if identity.replace("Roster/", "ParallelEnvAdapter/", 1) != _identity(like):  # as earlier states call it
        raise NotCopyable(f"the saved environment is {identity}, but make_env gives {_identity(like)}")
    return env


class _ExactPickler(Pickler):
    generators: list[Any]
    _of_spaces: frozenset[int] = frozenset()

    def reducer_override(self, obj: Any) -> Any:
        if _is_instance(obj, "gymnasium.spaces.space", "Space"):  # often shared, and seldom drawn from
            self._of_spaces |= {id(getattr(obj, "_np_random", None))}
        if isinstance(obj, _GENERATORS) and id(obj) not in self._of_spaces:
            self.generators.append(obj)
        if isinstance(obj, np.ndarray):
            return _reduce_view(obj)
        if isinstance(obj, type):
            by_value = super().reducer_override(obj)
            if by_value is NotImplemented or obj.__module__ == "builtins":
                return by_value
            return _live_class, (obj.__module__, obj.__qualname__, _pickled_class(obj))
        kind = type(obj)
        promise = getattr(kind, PROMISE, None)
        if promise is False:
            raise NotCopyable(f"{kind.__name__}.{PROMISE} is False")
        if promise is None and kind is not FunctionType:
            if _is_instance(obj, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
                # MuJoCo's model and data pickle whole. It is EzPickle that would leave them out.
                return copyreg.__newobj__, (kind,), vars(obj), None, None, _set_attributes  # type: ignore[attr-defined]
            _check(obj)
        return super().reducer_override(obj)


def _check(obj: Any) -> None:
    kind = type(obj)
    if any(base.__module__.partition(".")[0] in _HANDLES for base in kind.__mro__):
        raise NotCopyable(f"it holds a {kind.__name__}, which stands for something outside its process")
    hooks = ("__getstate__", "__reduce__", "__reduce_ex__")
    owners = [base for base in kind.__mro__[:-1] if any(hook in vars(base) for hook in hooks)]
    if owners and owners[0].__name__ == "EzPickle":
        raise NotCopyable(f"{kind.__name__} uses EzPickle, which keeps only its constructor's arguments")
    is_env = hasattr(kind, "step") and hasattr(kind, "reset")
    if not any(is_env or owner.__module__.partition(".")[0] not in _TRUSTED for owner in owners):
        return
    slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    attributes = {**getattr(obj, "__dict__", {}), **{name: getattr(obj, name, None) for name in slots}}
    kept = {id(part): part for part in _parts(obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[1:])}
    for name, value in attributes.items():
        if id(value) not in kept and not _is_stateless(value) and not _has_equal(value, kept.values()):
            raise NotCopyable(f"pickling a {kind.__name__} leaves out its attribute {name!r}")


def _parts(state: Any, depth: int = 3) -> Iterator[Any]:
    yield state
    if depth and isinstance(state, dict | tuple | list):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _parts(part, depth - 1)


def _is_stateless(value: Any) -> bool:
    return isinstance(value, _STATELESS) or (isinstance(value, io.IOBase) and (value.closed or not value.readable()))


def _has_equal(value: Any, others: Any) -> bool:
    with contextlib.suppress(Exception):
        data = cloudpickle.dumps(value)
        return any(type(other) is type(value) and cloudpickle.dumps(other) == data for other in others)
    return False


def _reduce_view(array: np.ndarray) -> Any:
    """A view stays a view of the array that owns its memory."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    memory = owner.base.obj if isinstance(owner.base, memoryview) else owner.base
    if not isinstance(memory, bytes | bytearray | np.ndarray | None) and owner.flags.writeable:
        raise NotCopyable(f"it holds an array over memory that is not its own ({type(memory).__name__})")
    if owner is array or type(array) is not np.ndarray or array.dtype.hasobject or not array.size:
        return NotImplemented
    if not (owner.flags.c_contiguous or owner.flags.f_contiguous):
        return NotImplemented
    offset = array.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
    return _view, (owner, array.shape, array.dtype, offset, array.strides, array.flags.writeable)


def _view(owner: np.ndarray, shape: Any, dtype: np.dtype, offset: int, strides: Any, writeable: bool) -> np.ndarray:
    view: np.ndarray = np.ndarray(shape, dtype, owner if owner.flags.c_contiguous else owner.T, offset, strides)
    if not writeable:
        view.flags.writeable = False
    return view


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


def _pickled_class(kind: type) -> bytes | None:
    with contextlib.suppress(Exception):  # it matters only if no live class is found
        return cloudpickle.dumps(kind)
    return None


def _live_class(module: str, name: str, data: bytes | None, known: tuple[type, ...] = ()) -> Any:
    """A class that a script defined, as it is now: its saved copy has the code and the globals of then."""
    found = {kind for kind in known if (kind.__module__, kind.__qualname__) == (module, name)}
    if len(found) == 1:
        return found.pop()
    with contextlib.suppress(AttributeError, KeyError):
        return find_by_name(module, name)
    if data is None:
        raise LookupError(f"the class {name} is not defined here")
    return pickle.loads(data)


class _LiveClassUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, like: Any) -> None:
        super().__init__(io.BytesIO(data))
        objects = [part for layer in layers_of_env(like) for part in (layer, *getattr(layer, "__dict__", {}).values())]
        self._known = tuple({base for part in objects for base in type(part).__mro__})

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, known=self._known) if found is _live_class else found


def layers_of_env(env: Any) -> list[Any]:
    layers = [env]
    while hasattr(inner := getattr(layers[-1], "__dict__", {}).get("env"), "step") and len(layers) < 100:
        layers.append(inner)
    return layers


def _identity(env: Any) -> str:
    layers = layers_of_env(env)
    name = getattr(getattr(layers[-1], "spec", None), "id", None)
    return "/".join(type(layer).__name__ for layer in layers) + (f" ({name})" if isinstance(name, str) else "")


def _is_instance(obj: Any, module: str, name: str) -> bool:
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))
