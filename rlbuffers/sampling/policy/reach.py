"""Everything that a policy can read: the objects in it, their arrays, and the globals that the user's own code names.

Pickle sends a function or class of an importable module by name. A worker would then read its own import of that
module: an old epsilon, or a module-level network with other weights. Installed libraries do go by name.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import gc
import importlib.util
import itertools
import logging
import pathlib
import pickle
import random
import re
import sys
import types
import weakref
from collections.abc import Collection, Iterable
from operator import is_not
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.sharing import reduce_shared
from rlbuffers.core.tree import is_tensor
from rlbuffers.workers.namespaces import Globals, is_users, is_users_module

Key = tuple[str, str, str]  # of a variable: its module, its class's qualified name or "", and its own name

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_IMMUTABLE = (
    *(np.generic, np.dtype, np.ufunc, range, slice, enum.Enum, re.Pattern, pathlib.PurePath, logging.Logger),
    *(types.CodeType, types.BuiltinFunctionType, weakref.ref, type(...)),
)
_IMMUTABLE_IN_TORCH = {("torch", "dtype"), ("torch", "device")}
# Whatever these hold, the garbage collector can list.
_TRANSPARENT = (
    *(dict, list, set, collections.deque),
    *(tuple, frozenset, types.CellType, types.MethodType, types.SimpleNamespace, functools.partial),
    *(property, staticmethod, classmethod),
)
CachedFunction = type(functools.cache(abs))


class Binding(NamedTuple):
    """A global, or an attribute of a class, that the policy's code names."""

    owner: Globals | type
    name: str
    value: Any

    @property
    def key(self) -> Key:
        return _key(self.owner, self.name)


class Reach:
    """Walks from some roots. The variables in `skipped` are neither followed nor watched.

    `has_changed` then says in microseconds whether any object that was met has other members than it had. It cannot
    see into the `arrays`, nor into the `opaque` objects, whose state only their own pickling shows.
    """

    def __init__(self, roots: Iterable[Any], skipped: Collection[Key] = ()) -> None:
        self.bindings: dict[tuple[int, str], Binding] = {}
        self.arrays: list[Any] = []
        self.opaque: list[Any] = []
        self.named_modules: list[Globals] = []  # of the user's, which the code holds whole
        self.uses_torch = False
        self.parents: dict[int, Any] = {}  # of each object that was met: what holds it, a `Binding`, or None
        self.watched: list[Any] = []
        self._skipped, self._names, self._pending = skipped, set[str](), list[tuple[Any, Any]]()
        self._classes: list[type] = []
        self._instantiated: set[type] = set()
        self._lookups: dict[tuple[int, str], tuple[Globals, str]] = {}  # those that found nothing too
        self._namespaces: dict[int, Globals] = {}
        self.extend(roots)

    def extend(self, roots: Iterable[Any]) -> None:
        self._pending += [(root, None) for root in roots]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for module in self.named_modules:
                for name in sorted(self._names.intersection(module)):
                    if not name.startswith("__"):
                        self._look_up(module, name)
            for kind in self._classes:
                self._follow_members(kind)
        self._remember_members()
        self._sizes = list(map(len, self._namespaces.values()))

    def _remember_members(self) -> None:
        # Holding the members keeps their addresses from passing to other objects.
        self._members = gc.get_referents(*self.watched) + self._looked_up()
        self._keys = [list(each) for each in self.watched if isinstance(each, dict)]
        self._fingerprint = self._take_fingerprint()

    def follow_scalars(self) -> bool | None:
        """If only numbers and strings have been replaced, as when an epsilon decays, whether any has another value now.

        That spares a new walk. After any other change the result is None, and this reach is of no more use.
        """
        members, _old_keys, fingerprint = self._members, self._keys, self._fingerprint
        self._remember_members()
        if len(fingerprint) != len(self._fingerprint) or len(members) != len(self._members):
            return None
        replaced = list(
            itertools.compress(zip(members, self._members, strict=True), map(is_not, members, self._members))
        )
        moved = np.count_nonzero(np.frombuffer(fingerprint, np.uintp) != np.frombuffer(self._fingerprint, np.uintp))
        if moved != len(replaced) or not all(type(each) in _SCALARS for pair in replaced for each in pair):
            return None
        return any(pickle.dumps(before) != pickle.dumps(now) for before, now in replaced)

    def _looked_up(self) -> list[Any]:
        return list(itertools.starmap(dict.get, self._lookups.values()))

    def _take_fingerprint(self) -> bytes:
        return native.member_addresses([*self.watched, self._looked_up()])

    def has_changed(self) -> bool:
        return self._take_fingerprint() != self._fingerprint

    def has_new_variables(self) -> bool:
        return list(map(len, self._namespaces.values())) != self._sizes

    def _visit(self, obj: Any, parent: Any) -> None:
        if id(obj) in self.parents or (kind := type(obj)) in _SCALARS:
            return
        self.parents[id(obj)], children = parent, list[Any]()
        if issubclass(kind, types.ModuleType):
            self.uses_torch |= obj.__name__.partition(".")[0] == "torch"
            if is_users(vars(obj)):
                self._name_module(vars(obj))
        elif issubclass(kind, type):
            if is_users_module(obj.__module__):
                self._classes.append(obj)
                children = list(obj.__bases__)
        elif kind is types.FunctionType:
            children = self._visit_function(obj)
        elif kind is types.BuiltinFunctionType:  # such as a dict's `get`
            children = [] if isinstance(obj.__self__, types.ModuleType) else [obj.__self__]
        elif kind is CachedFunction:
            children = [obj.__wrapped__]
        elif is_array(obj):
            self.arrays.append(obj)
            children = [vars(obj)] if is_tensor(obj) else []
        elif not is_kept_whole(obj):
            self._instantiated.update(kind.__mro__)
            children = [kind]
            if issubclass(kind, _TRANSPARENT) or _pickles_its_attributes(kind):
                own = getattr(obj, "__dict__", None) if kind.__dictoffset__ else None  # which may make it only now
                children += [own, *gc.get_referents(obj)]
                self.watched.append(obj)
            elif not issubclass(kind, _IMMUTABLE) and (kind.__module__, kind.__name__) not in _IMMUTABLE_IN_TORCH:
                self.opaque.append(obj)
        self._pending += [(child, obj) for child in reversed(children) if type(child) not in _SCALARS]

    def _visit_function(self, function: types.FunctionType) -> list[Any]:
        if is_users(variables := function.__globals__):
            names = _names_in(function.__code__)
            self._names |= names.attributes
            for name in names.globals:
                self._look_up(variables, name)
            for name in names.imports:
                self._follow_import(name, variables.get("__package__"))
            if not {"globals", "eval"}.isdisjoint(names.globals):
                self._name_module(variables)
        elif not is_users_module(function.__module__) and "<" not in function.__qualname__:
            return []  # a library's own, and not one that it has wrapped around the user's
        children = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
        self.watched.append(function)
        return children

    def _follow_import(self, name: str, package: str | None) -> None:
        if name.startswith("."):
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, package)
        for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
            self._lookups[id(sys.modules), prefix] = sys.modules, prefix
            self._pending.append((sys.modules.get(prefix), None))

    def _name_module(self, variables: Globals) -> None:
        if not any(variables is other for other in self.named_modules):
            self.named_modules.append(variables)
            self._namespaces[id(variables)] = variables

    def _follow_members(self, kind: type) -> None:
        # A policy that reads a constant from its environment's class has nothing to do with the rest of that class.
        only_named = hasattr(kind, "step") and hasattr(kind, "reset") and kind not in self._instantiated
        self._namespaces[id(kind)] = members = class_variables(kind)
        for name, member in members.items():
            if only_named and name not in self._names:
                continue
            is_code = isinstance(member, types.FunctionType | property | staticmethod | classmethod | CachedFunction)
            if is_code or is_class_data(kind, name, member):
                self._look_up(kind, name)
            elif hasattr(type(member), "__get__") and not isinstance(member, enum.Enum):  # such as a cached_property
                inner = [each for each in gc.get_referents(getattr(member, "__dict__", {})) if callable(each)]
                self._pending += [(each, kind) for each in inner if id(each) not in self.parents]

    def _look_up(self, owner: Globals | type, name: str) -> None:
        variables = owner if isinstance(owner, dict) else class_variables(owner)
        if (id(owner), name) in self._lookups or _key(owner, name) in self._skipped:
            return
        self._lookups[id(owner), name] = variables, name
        if name in variables:
            self.bindings[id(owner), name] = binding = Binding(owner, name, variables[name])
            self._pending.append((binding.value, binding))

    def path_of(self, obj: Any) -> str:
        """As the user would write it, such as `policy.norm.running_mean`."""
        parent = self.parents.get(id(obj))
        if parent is None:
            return "policy"
        if isinstance(parent, Binding):
            return ".".join(filter(None, parent.key[1:]))
        if isinstance(parent, dict):
            return self.path_in(parent, next((key for key, value in parent.items() if value is obj), "?"))
        if isinstance(parent, types.FunctionType) and obj is parent.__closure__:
            return parent.__name__
        if isinstance(obj, types.CellType) and isinstance(function := self.parents[id(parent)], types.FunctionType):
            return function.__code__.co_freevars[[cell is obj for cell in parent].index(True)]
        if isinstance(parent, list | tuple):
            return f"{self.path_of(parent)}[{next((i for i, each in enumerate(parent) if each is obj), '?')}]"
        return self.path_of(parent)

    def path_in(self, container: dict[Any, Any], key: Any) -> str:
        is_modules_own = key in ("_modules", "_parameters", "_buffers")  # whose members are attributes to the user
        return self.path_of(container) + ("" if is_modules_own else f".{key}")


def is_array(obj: Any) -> bool:
    """Whether `obj` is a plain array or tensor, whose contents are compared and copied, and not pickled."""
    if type(obj) is np.ndarray:
        return obj.dtype.kind in "biufc" and reduce_shared(obj) is None
    if not is_tensor(obj):
        return False
    torch = sys.modules["torch"]
    is_dense = obj.layout is torch.strided and not (obj.is_quantized or obj.is_nested or obj.is_meta)
    return type(obj) in (torch.Tensor, torch.nn.Parameter) and is_dense


def is_generator(obj: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return type(obj) in kinds or type(obj) is getattr(sys.modules.get("torch"), "Generator", None)


def is_kept_whole(obj: Any) -> bool:
    """Whether the contents of `obj` never go into a copy of the policy: it is a generator or a shared buffer."""
    return is_generator(obj) or (type(obj) is np.ndarray and reduce_shared(obj) is not None)


def is_class_data(kind: type, name: str, member: Any) -> bool:
    # An enumeration's members are compared by identity, and a named tuple's attributes are its own business.
    is_ordinary = not issubclass(kind, enum.Enum | tuple) and not name.startswith(("__", "_abc_"))
    return is_ordinary and not hasattr(type(member), "__get__")


def class_variables(kind: type) -> Globals:
    """The very dict that `vars` shows a proxy of. It must not be written to."""
    (variables,) = gc.get_referents(vars(kind))
    return variables


def _key(owner: Globals | type, name: str) -> Key:
    return (
        (str(owner.get("__name__")), "", name)
        if isinstance(owner, dict)
        else (owner.__module__, owner.__qualname__, name)
    )


def _pickles_its_attributes(kind: Any) -> bool:
    """Whether an instance is its attributes and no more. torch's modules leave out only what they work out again."""
    is_plain = (
        kind.__new__ is object.__new__
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
    )
    home = getattr(kind.__getstate__, "__module__", "")
    return is_plain and (kind.__getstate__ is object.__getstate__ or home.startswith("torch.nn.modules."))


class _Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]  # with the strings that `getattr` might be given
    imports: tuple[str, ...]  # with the strings that `import_module` might be given


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> _Names:
    strings = [each for each in code.co_consts if isinstance(each, str)]
    found, imports = list[str](), [each for each in strings if is_users_module(each)]
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for place, instruction in enumerate(instructions):
        if instruction.opname.endswith(("_GLOBAL", "LOAD_NAME")):
            found.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[place - 2 : place])
            module = "." * level + instruction.argval
            imports += [
                module,
                *(f"{module}.{each}" if instruction.argval else module + each for each in members or ()),
            ]
    attributes = {*code.co_names, *strings}
    for inner in map(_names_in, (each for each in code.co_consts if isinstance(each, types.CodeType))):
        found, attributes, imports = [*found, *inner.globals], attributes | inner.attributes, [*imports, *inner.imports]
    return _Names(tuple(dict.fromkeys(found)), frozenset(attributes), tuple(imports))
