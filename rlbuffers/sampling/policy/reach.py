"""Which of the user's own code must travel with a policy, because it reads something that can change.

Pickle sends a function or class of an importable module by name. A worker would then read its own import of that
module: an old epsilon, or a module-level network with other weights. Installed libraries always go by name.
"""

from __future__ import annotations

import enum
import functools
import importlib
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

_INSTALLED = frozenset({"site-packages", "dist-packages"})
_LIBRARIES = ("rlbuffers", "torch", "numpy", "gymnasium")  # even where they run from a checkout


class Reach:
    """What has been learnt about one policy's code."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # every global or attribute name that the code uses
        self._verdicts: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

    def reduce(self, obj: Any, reduce: Callable[[Any], Any]) -> Any:
        """How to pickle a function, class or module. `reduce` is cloudpickle's way."""
        if isinstance(obj, ModuleType):
            if not _is_own(obj.__name__) or obj.__name__ == "__main__":
                return reduce(obj)
            used = {name: value for name, value in vars(obj).items() if name in self.names and name[:2] != "__"}
            return _stand_in, (obj.__name__,), used
        if not _is_own(obj.__module__):
            return reduce(obj)
        if obj not in self._verdicts:
            self._verdicts[obj] = self._reads_state(obj, set())
        # A method goes with its class, which its calls to super() name.
        wanted = self._verdicts[obj] or (isinstance(obj, FunctionType) and "." in obj.__qualname__)
        if not wanted or obj.__module__ in cloudpickle.list_registry_pickle_by_value():
            return reduce(obj)
        cloudpickle.register_pickle_by_value(module := sys.modules[obj.__module__])
        try:
            return reduce(obj)
        finally:
            cloudpickle.unregister_pickle_by_value(module)

    def _reads_state(self, obj: Any, seen: set[int]) -> bool:
        """Whether `obj` is data, or is the user's code and leads to some."""
        if isinstance(obj, ModuleType):
            return _is_own(obj.__name__)
        if not isinstance(obj, type | FunctionType):
            return True
        if id(obj) in seen or not _is_own(obj.__module__):
            return False
        seen.add(id(obj))
        # A list, so that every part is visited for its names.
        return any([self._reads_state(part, seen) for part in self._parts(obj)])  # noqa: C419

    def _parts(self, obj: type | FunctionType) -> Iterator[Any]:
        if isinstance(obj, FunctionType):
            names = set(_names(obj.__code__))
            self.names |= names
            yield from (obj.__globals__[name] for name in names if name in obj.__globals__)
            if hasattr(obj, "__wrapped__"):
                yield obj.__wrapped__
        elif not issubclass(obj, enum.Enum | tuple | BaseException):  # these are compared by identity
            yield from obj.__bases__
            for name, member in vars(obj).items():
                code = getattr(member, "__func__", None) or getattr(member, "fget", member)
                is_data = not hasattr(type(member), "__get__") and not name.startswith(("__", "_abc_"))
                if is_data or isinstance(code, FunctionType):
                    yield member if is_data else code


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@functools.cache
def _is_own(name: str | None) -> bool:
    """Whether a module is the user's, rather than part of Python or of an installed library."""
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    if name == "__main__" or not name or not isinstance(file, str):
        return name == "__main__"
    path = Path(file)
    installed = path.is_relative_to(sysconfig.get_path("stdlib")) or not _INSTALLED.isdisjoint(path.parts)
    return path.suffix == ".py" and not installed and name.partition(".")[0] not in _LIBRARIES


def _stand_in(name: str) -> ModuleType:
    """A module that pickle then fills with the caller's values. Any other name comes from the real one."""

    def fall_back(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(importlib.import_module(name), attribute)

    module = ModuleType(name)
    module.__dict__["__getattr__"] = fall_back
    return module
