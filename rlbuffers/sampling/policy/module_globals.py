"""The plain values in the user's own modules and classes, which workers follow whoever reads them.

A plain value is a number, a string, or a small list, tuple, set or dict of plain values. Only those that the caller has
changed are sent, so a counter that an environment keeps in a worker's module goes on counting.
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
from rlbuffers.sampling.policy.reach import Key, class_variables, is_class_data
from rlbuffers.workers.imports import ImportHook
from rlbuffers.workers.namespaces import Globals, is_users, namespaces_of
from rlbuffers.workers.pickling import find_by_name, received_classes

MOST_ITEMS, MOST_CHARACTERS = 1000, 100_000  # in one plain value


class Change(NamedTuple):
    number: int  # a worker applies each once. 0 is for a value that may have changed before the sampler was made
    data: bytes
    in_place: bool = False  # whether it is still the same container, which others may hold too


Changes = Mapping[Key, Change]


class GlobalsWatcher:
    """The caller's side."""

    def __init__(self) -> None:
        self._changes: Changes = {}  # the latest for each variable
        self._initial: Changes = {}
        self._modules: dict[str, _PlainValues] = {}
        self._module_count, self._numbers = 0, itertools.count(1)
        self.refresh({})

    def refresh(self, initial: Changes) -> Changes:
        """Every change since this was made, and `initial` for variables that have had none.

        The result is the same object for as long as nothing changes.
        """
        if initial is not self._initial and not initial.keys() <= self._changes.keys():
            self._changes = {**initial, **self._changes}
        self._initial = initial
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            for name, module in list(sys.modules.items()):
                if (
                    name not in self._modules
                    and type(module) is ModuleType
                    and module.__name__ == name
                    and is_users(vars(module))
                ):
                    self._modules[name] = _PlainValues(vars(module))
        for name, before in self._modules.items():
            if before.may_have_changed():
                self._modules[name] = now = _PlainValues(before.variables)
                changed = {
                    key: Change(next(self._numbers), data, key in before.values and value is before.values[key][0])
                    for key, (value, data) in now.values.items()
                    if key not in before.values or data != before.values[key][1]
                }
                if changed:
                    self._changes = {**self._changes, **changed}
        return self._changes


class _PlainValues:
    """Those of one module and of the classes that it defines, at one time."""

    def __init__(self, variables: Globals) -> None:
        self.variables, self._watched = variables, list[Any]([variables])
        self.values: dict[Key, tuple[Any, bytes]] = {}
        module = variables["__name__"]
        found = [((module, "", name), value) for name, value in list(variables.items()) if not name.startswith("__")]
        for key, value in found:  # which grows by each class's attributes
            if issubclass(type(value), type):
                if (value.__module__, value.__qualname__) == (module, ".".join(filter(None, key[1:]))):
                    self._watched.append(members := class_variables(value))
                    own = [item for item in members.items() if is_class_data(value, *item)]
                    found += [((module, value.__qualname__, name), member) for name, member in own]
            elif (containers := _containers_in(value)) is not None:
                self._watched += containers
                self.values[key] = value, pickle.dumps(value)
        self._held = gc.get_referents(
            *(each for each in self._watched if each is not variables and _containers_in(each))
        )
        # The module's other values are not held, since that would keep a dropped sampler open.
        self._fingerprint = native.member_addresses(self._watched)

    def may_have_changed(self) -> bool:
        return native.member_addresses(self._watched) != self._fingerprint


def as_they_are(variables: Globals) -> dict[Key, Change]:
    """Every plain value of a module."""
    return {key: Change(0, data) for key, (_, data) in _PlainValues(variables).values.items()}


def is_plain(value: Any) -> bool:
    return _containers_in(value) is not None


def _containers_in(value: Any) -> list[Any] | None:
    """A plain value's containers, at any depth. None if it is not plain."""
    containers, parts = [], [value]
    for part in parts:
        if (kind := type(part)) in (list, tuple, set, frozenset, dict):
            if len(parts) + len(part) > MOST_ITEMS:
                return None
            containers.append(part)
            parts += [*part, *part.values()] if kind is dict else part
        elif kind in (str, bytes):
            if len(part) > MOST_CHARACTERS:
                return None
        elif kind not in (type(None), bool, int, float, complex) and not issubclass(kind, np.number | np.bool_):
            return None
    return containers


class GlobalsFollower:
    """A worker's side. A change to a module that the worker has not imported is applied when it does."""

    def __init__(self, imports: ImportHook | None) -> None:
        self.applied: dict[Key, Change] = {}
        self._latest: Changes | None = None
        if imports is not None:
            imports.listeners.append(self._on_import)

    def apply(self, changes: Changes) -> None:
        if changes is not self._latest:
            for key, change in changes.items():
                if key not in self.applied or change.number > self.applied[key].number:
                    _set(key, change)
                    self.applied[key] = change
            self._latest = changes

    def _on_import(self, module: ModuleType) -> None:
        for key, change in self.applied.items():
            if key[0] == module.__name__:
                _set(key, change)


def _set(key: Key, change: Change) -> None:
    module, class_name, name = key
    for owner in _classes_named(module, class_name) if class_name else namespaces_of(module):
        value, current = pickle.loads(change.data), (vars(owner) if class_name else owner).get(name, ...)
        if change.in_place and type(current) is type(value) and type(value) in (list, set, dict):
            current.clear()
            current.extend(value) if type(value) is list else current.update(value)
        elif not (is_plain(current) and pickle.dumps(current) == change.data):
            setattr(owner, name, value) if class_name else owner.__setitem__(name, value)


def _classes_named(module: str, name: str) -> Iterator[Any]:
    found = {kind for kind in received_classes() if (kind.__module__, kind.__qualname__) == (module, name)}
    with contextlib.suppress(KeyError, AttributeError):
        found.add(find_by_name(module, name))
    return iter(found)
