"""The plain values in the user's own modules and classes, which workers follow whoever reads them.

A plain value is a number, a string, or a small list, tuple, set or dict of plain values. Only those that the caller has
changed are sent, so a counter that an environment keeps in a worker's module goes on counting.

What the caller changed before its sampler was made cannot be seen as a change. So each module's values are also
*offered* to the workers, as they were when first seen. A worker takes one in place of its own import's if it is a
setting, as `source_code` tells, or if the policy names it.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import pickle
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.sampling.policy.reach import Binding, Key, class_variables, is_class_data
from rlbuffers.sampling.policy.source_code import is_set_by_its_module, is_setting
from rlbuffers.workers.imports import ImportHook
from rlbuffers.workers.namespaces import Globals, is_users, namespaces_of
from rlbuffers.workers.pickling import find_by_name, received_classes

MOST_ITEMS, MOST_CHARACTERS = 1000, 100_000  # in one plain value

_CONTAINERS, _NUMBERS = {list, tuple, set, frozenset, dict}, {type(None), bool, int, float, complex}
_NUMPY_NUMBERS = np.number, np.bool_


class Change(NamedTuple):
    number: int  # a worker applies each once. 0 is for a value that is only offered
    data: bytes | None  # the pickled value, or None if the variable was deleted
    first: bytes | None = None  # the value when first seen, if this is still that container, which others may hold too


Changes = Mapping[Key, Change]


class GlobalsWatcher:
    """The caller's side. `offered` has the values that the modules had when this was made."""

    def __init__(self) -> None:
        self._modules: dict[str, _PlainValues] = {}
        self._module_count, self._numbers = 0, itertools.count(1)
        self.offered = self._watch_new_modules()
        self._changes: Changes = {}  # the latest for each variable

    def refresh(self) -> Changes:
        """Every change since this was made. The result is the same object for as long as nothing changes."""
        changes = self._watch_new_modules() if len(sys.modules) != self._module_count else {}
        for name, before in self._modules.items():
            if before.may_have_changed():
                self._modules[name] = now = _PlainValues.of_module(before.holder, before)
                changes |= self._between(before, now)
        if changes:
            self._changes = {**self._changes, **changes}
        return self._changes

    def _watch_new_modules(self) -> dict[Key, Change]:
        self._module_count = len(sys.modules)
        new = {
            name: _PlainValues.of_module(vars(module)) for name, module in _users_modules() if name not in self._modules
        }
        self._modules |= new
        new.pop("__main__", None)  # which no worker imports: its values travel with its functions and classes
        return {key: Change(0, data) for module in new.values() for key, data in module.pickled.items()}

    def _between(self, before: _PlainValues, now: _PlainValues) -> dict[Key, Change]:
        changes = {key: Change(next(self._numbers), None) for key in before.pickled.keys() - now.names}
        for key, data in now.pickled.items():
            if data != (old := before.pickled.get(key)):
                in_place = old is not None and now.values[key] is before.values[key]
                first = (self._changes[key].first if key in self._changes else None) or old
                changes[key] = Change(next(self._numbers), data, first if in_place else None)
        return changes


def _users_modules() -> list[tuple[str, ModuleType]]:
    modules = [(name, module) for name, module in list(sys.modules.items()) if type(module) is ModuleType]
    return [(name, module) for name, module in modules if module.__name__ == name and is_users(vars(module))]


class _PlainValues:
    """Those in one `holder` at one time: in a module's variables, in a class that it defines, or in a container.

    A script's loop counter changes its module at every rollout. So the classes and containers in it are parts of their
    own, and each is taken over from the `earlier` look if it is as it was.
    """

    def __init__(self, key: Key, holder: Any, earlier: _PlainValues | None = None) -> None:
        self.holder, self.names = holder, set[Key]()
        self.values: dict[Key, Any] = {}
        self.pickled: dict[Key, bytes] = {}
        self._parts: dict[Key, _PlainValues] = {}
        self._watched: list[Any] = []
        if key[2] and type(holder) in _CONTAINERS:
            if containers := _containers_in(holder):
                self.values[key], self.pickled[key], self._watched = holder, pickle.dumps(holder), containers
                # Holding the members keeps their addresses from passing to other objects. A module's other values are
                # not held, since that would keep a dropped sampler open.
                self._held = gc.get_referents(*containers)
        else:
            self._look_through(key[0], earlier._parts if earlier else {})
        self._fingerprint = native.member_addresses(self._watched)

    @classmethod
    def of_module(cls, variables: Globals, earlier: _PlainValues | None = None) -> _PlainValues:
        return cls((variables["__name__"], "", ""), variables, earlier)

    def _look_through(self, module: str, earlier: Mapping[Key, _PlainValues]) -> None:
        if isinstance(kind := self.holder, type):
            variables, owner = class_variables(kind), kind.__qualname__
            found = [item for item in variables.items() if is_class_data(kind, *item)]
        else:
            variables, owner = self.holder, ""
            found = [item for item in list(variables.items()) if item[0][:2] != "__"]
        self._watched.append(variables)
        for name, value in found:
            self.names.add(key := (module, owner, name))
            if (kind := type(value)) in _CONTAINERS or (issubclass(kind, type) and _is_defined_at(key, value)):
                part = earlier.get(key)
                if part is None or part.holder is not value or part.may_have_changed():
                    part = _PlainValues(key, value, part)
                if part._watched:
                    self._add_part(key, part)
            elif _is_scalar(value):
                self.values[key], self.pickled[key] = value, pickle.dumps(value)

    def _add_part(self, key: Key, part: _PlainValues) -> None:
        self._parts[key] = part
        self._watched += part._watched
        self.names |= part.names
        self.values |= part.values
        self.pickled |= part.pickled

    def may_have_changed(self) -> bool:
        return native.member_addresses(self._watched) != self._fingerprint


def _is_defined_at(key: Key, kind: type) -> bool:
    module, owner, name = key
    return kind.__module__ == module and kind.__qualname__ == (f"{owner}.{name}" if owner else name)


def is_watched(binding: Binding) -> bool:
    """Whether a `GlobalsWatcher` sees the changes to this variable. It cannot find a local class, for one."""
    module, class_name, name = binding.key
    with contextlib.suppress(KeyError, AttributeError):
        owner = find_by_name(module, class_name) if class_name else vars(sys.modules[module])
        return owner is binding.owner and not name.startswith("__") and is_plain(binding.value)
    return False


def is_plain(value: Any) -> bool:
    return _containers_in(value) is not None


def _containers_in(value: Any) -> list[Any] | None:
    """A plain value's containers, at any depth. None if it is not plain."""
    containers, parts, items = [], [value], 0
    for part in parts:
        if (kind := type(part)) in _CONTAINERS:
            if (items := items + len(part)) > MOST_ITEMS:
                return None
            containers.append(part)
            parts += [
                each for each in ([*part, *part.values()] if kind is dict else part) if type(each) not in _NUMBERS
            ]
        elif not _is_scalar(part):
            return None
    return containers


def _is_scalar(value: Any) -> bool:
    if (kind := type(value)) is str or kind is bytes:
        return len(value) <= MOST_CHARACTERS
    return kind in _NUMBERS or issubclass(kind, _NUMPY_NUMBERS)


class GlobalsFollower:
    """A worker's side. A change to a module that the worker has not imported is applied when it does."""

    def __init__(self, imports: ImportHook | None, offered: Changes) -> None:
        self._known, self._latest = dict(offered), offered
        self._applied: dict[Key, Change] = {}
        self._at_import: dict[Key, bytes] = {}
        self._making_envs = False
        if imports is not None:
            imports.listeners.append(self._on_import)
            for name, module in _users_modules():
                if name != "__main__":
                    self._on_import(module)

    def apply(self, changes: Changes) -> None:
        if changes is not self._latest:
            self._latest = changes
            for key, change in changes.items():
                if key not in self._known or change.number > self._known[key].number:
                    self._known[key] = change
                    self._take(key, change)

    @contextlib.contextmanager
    def making_envs(self) -> Iterator[None]:
        """What a module's own functions set is held back meanwhile: it may be a flag that says "already started"."""
        self._making_envs = True
        try:
            yield
        finally:
            self._making_envs = False
        for key, change in self._known.items():
            if change.number and self._applied.get(key) is not change:
                self._take(key, change)

    def offer(self, key: Key, data: bytes | None, named_by_policy: bool = False) -> None:
        """Take the caller's value in place of the one from the import, unless the worker has changed that since."""
        module, class_name, name = key
        at_import = self._at_import.get(key)
        if module == "__main__" or module not in sys.modules or key in self._applied or data == at_import:
            return
        with contextlib.suppress(AttributeError):
            current = vars(find_by_name(module, class_name) if class_name else sys.modules[module]).get(name, ...)
            is_untouched = current is ... if at_import is None else _pickles_as(current, at_import)
            if is_untouched and (named_by_policy or is_setting(key)):
                _set(key, data, at_import)

    def _take(self, key: Key, change: Change) -> None:
        if not change.number:
            self.offer(key, change.data)
        elif not (self._making_envs and key[0] in sys.modules and is_set_by_its_module(key)):
            # What the caller had when this worker last heard of it, which at first is as the worker imported it.
            earlier = self._applied[key].data if key in self._applied else self._at_import.get(key, change.first)
            _set(key, change.data, change.first and earlier)
            self._applied[key] = change

    def _on_import(self, module: ModuleType) -> None:
        if is_users(vars(module)):
            self._at_import |= _PlainValues.of_module(vars(module)).pickled
            for key, change in self._known.items():
                if key[0] == module.__name__:
                    self._applied.pop(key, None)
                    self._take(key, change)


def _set(key: Key, data: bytes | None, earlier: bytes | None) -> None:
    """With the caller's `earlier` value, a container is changed in place, and a dict only where the two differ."""
    module, class_name, name = key
    for owner in _classes_named(module, class_name) if class_name else namespaces_of(module):
        current = (vars(owner) if class_name else owner).get(name, ...)
        if data is None:
            if current is not ...:
                delattr(owner, name) if class_name else owner.pop(name)
            continue
        value, before = pickle.loads(data), pickle.loads(earlier or pickle.dumps(None))
        if type(current) is type(value) is type(before) is dict:
            for gone in before.keys() - value.keys():
                current.pop(gone, None)
            current.update({k: v for k, v in value.items() if k not in before or repr(v) != repr(before[k])})
            current.update({k: current.pop(k) for k in value if k in current})  # which gives them the caller's order
        elif type(current) is type(value) is type(before) in (list, set):
            current.clear()
            current.extend(value) if type(value) is list else current.update(value)
        elif not _pickles_as(current, data):
            setattr(owner, name, value) if class_name else owner.__setitem__(name, value)


def _pickles_as(value: Any, data: bytes) -> bool:
    return is_plain(value) and pickle.dumps(value) == data


def _classes_named(module: str, name: str) -> Iterator[Any]:
    found = {kind for kind in received_classes() if (kind.__module__, kind.__qualname__) == (module, name)}
    with contextlib.suppress(KeyError, AttributeError):
        found.add(find_by_name(module, name))
    return iter(found)
