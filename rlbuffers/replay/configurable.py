"""The base of selectors and views, which print and save as their constructor's arguments."""

from __future__ import annotations

import inspect
import json
from typing import Any, ClassVar

from rlbuffers.core.errors import ConfigError

_FUNCTION = {"unsaved": "function"}  # the data of an argument that is one


class Configurable:
    """Keeps each argument of its constructor in an attribute of the same name, and none of a table's state."""

    _types: ClassVar[dict[str, type[Configurable]]] = {}
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The arguments that nothing stored depends on, so that they may differ between users of one table."""

    def __init_subclass__(cls) -> None:
        known = Configurable._types.get(cls.__name__)
        if known is None or not known.__module__.startswith("rlbuffers."):
            Configurable._types[cls.__name__] = cls

    def __setattr__(self, name: str, value: Any) -> None:
        built_in = type(self).__module__.startswith("rlbuffers.")
        if built_in and name in self.__dict__ and name.removeprefix("_") not in self.adjustable:
            raise AttributeError(
                f"{type(self).__name__}'s {name} cannot be changed, since what a table stores depends on it. "
                "Save the table, and load it with another selector= or view=."
            )
        super().__setattr__(name, value)

    def config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        names = () if type(self).__init__ is object.__init__ else inspect.signature(type(self)).parameters
        if missing := [name for name in names if not hasattr(self, name)]:
            raise ConfigError(f"{type(self).__name__} must keep its argument {missing[0]!r} in self.{missing[0]}.")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.config().items())})"


class UnsavedFunction:
    """Stands for an argument that was a function, since files and handles hold no code."""

    def __init__(self, owner: str, argument: str) -> None:
        self.problem = (
            f"The {argument} of the table's {owner} is a function, which is not saved. "
            f"Supply it again: give rb.load a new {owner}(...) as view= or selector=."
        )

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise ConfigError(self.problem)


def check_functions(configured: Any) -> None:
    """Refuse a selector or view from `config_from_data` that lacks a function."""
    for value in configured.config().values() if isinstance(configured, Configurable) else ():
        if isinstance(value, UnsavedFunction):
            raise ConfigError(value.problem)


def config_to_data(configured: Configurable) -> dict[str, Any]:
    name = type(configured).__name__
    if Configurable._types[name].__module__ != type(configured).__module__:
        raise ConfigError(f"{Configurable._types[name].__module__} has a class named {name} too. Rename yours.")
    config = {argument: _FUNCTION if callable(value) else value for argument, value in configured.config().items()}
    try:
        return {"type": name, **json.loads(json.dumps(config, allow_nan=False))}
    except (TypeError, ValueError):
        raise ConfigError(f"{configured!r} cannot be stored. Give it arguments that JSON can hold.") from None


def config_from_data(data: dict[str, Any]) -> Configurable:
    arguments = dict(data)
    if (name := arguments.pop("type")) not in Configurable._types:
        raise ConfigError(f"The table has the selector or view {name!r}. Import its class first.")
    functions = {key: UnsavedFunction(name, key) for key, value in arguments.items() if value == _FUNCTION}
    return Configurable._types[name](**{**arguments, **functions})


def is_compatible(configured: Configurable, data: dict[str, Any]) -> bool:
    """Whether a table that was filled under the selector or view described by `data` can use `configured`."""
    current = config_to_data(configured)
    # A file from before an argument existed means its default.
    arguments = inspect.signature(type(configured)).parameters
    data = {**{name: argument.default for name, argument in arguments.items() if name in current}, **data}
    return all(current.get(name) == data.get(name) for name in {*current, *data} - set(configured.adjustable))
