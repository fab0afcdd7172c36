"""Where the functions of the user's script find their globals in a worker.

A worker does not run the script. Its functions and classes arrive by value, some with the environments and some with
the policy, and they must meet in one namespace as they do in the caller.
"""

from __future__ import annotations

import functools
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

Globals = dict[str, Any]

_INSTALLED = frozenset({"site-packages", "dist-packages"})
_LIBRARIES = ("rlbuffers", "torch", "numpy", "gymnasium")  # even where they run from a checkout

_stand_ins: dict[str, Globals] = {}  # for modules that this worker has not imported, by `Namespace.key`
_chosen: dict[str, Globals] = {}


class Namespace(NamedTuple):
    """A module's globals, by name."""

    key: str  # the module's name; with a number, if the globals are those of an `exec` and no module's
    identity: Globals  # `__name__`, `__file__` and `__package__`

    @staticmethod
    def of(variables: Globals) -> Namespace:
        name = str(variables.get("__name__"))
        key = name if getattr(sys.modules.get(name), "__dict__", None) is variables else f"{name}@{id(variables)}"
        return Namespace(key, {k: variables[k] for k in ("__name__", "__file__", "__package__") if k in variables})

    def for_environments(self) -> Globals:
        """A closure from an importable module has globals of its own, and leaves the worker's import alone."""
        return self.for_policy() if self.key == "__main__" else _stand_ins.setdefault(self.key, dict(self.identity))

    def for_policy(self) -> Globals:
        """The module's own globals, if the worker has imported it."""
        if self.key not in _chosen:
            module = sys.modules.get(self.key)
            _chosen[self.key] = vars(module) if module else _stand_ins.setdefault(self.key, dict(self.identity))
        return _chosen[self.key]


def namespaces_of(module: str) -> list[Globals]:
    """Every namespace in this worker that stands for one of the caller's modules."""
    found = getattr(sys.modules.get(module), "__dict__", None), _stand_ins.get(module)
    return [variables for variables in found if variables is not None]


def is_stand_in(variables: object, module: str) -> bool:
    return _stand_ins.get(module) is variables


def is_users(variables: Globals) -> bool:
    """Whether these globals are of the user's own code, and not of Python or an installed library."""
    name, place = (
        variables.get("__name__"),
        variables.get("__file__") or next(iter(variables.get("__path__", ())), None),
    )
    if name == "__main__" or not isinstance(place, str):
        return name == "__main__" or name not in sys.modules  # those of an `exec` belong to no module
    return _is_users_file(str(name), place)


def is_users_module(name: str | None) -> bool:
    variables = getattr(sys.modules.get(name or ""), "__dict__", None)
    return is_users(variables) if variables is not None else name in _stand_ins


@functools.cache
def _is_users_file(name: str, place: str) -> bool:
    if name.partition(".")[0] in _LIBRARIES:
        return False
    path = Path(place)
    installed = not _INSTALLED.isdisjoint(path.parts) or path.is_relative_to(_standard_library())
    return not installed and (path.suffix == ".py" or path.is_dir())


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib")
