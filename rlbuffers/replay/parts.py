"""What selectors and views have in common: they are settings, which print and save as their arguments."""

from __future__ import annotations

import inspect
import json
from typing import Any, ClassVar

from rlbuffers.core.errors import ConfigError


class Part:
    """Keeps each argument of its constructor in an attribute of the same name, and no state of a table's."""

    _types: ClassVar[dict[str, type[Part]]] = {}
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The arguments that nothing stored depends on, so that they may differ between users of one table."""

    def __init_subclass__(cls) -> None:
        known = Part._types.get(cls.__name__)
        if known is None or not known.__module__.startswith("rlbuffers."):
            Part._types[cls.__name__] = cls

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


def part_to_data(part: Part) -> dict[str, Any]:
    name = type(part).__name__
    if Part._types[name].__module__ != type(part).__module__:
        raise ConfigError(f"{Part._types[name].__module__} has a class named {name} too. Rename yours.")
    try:
        return {"type": name, **json.loads(json.dumps(part.config(), allow_nan=False))}
    except (TypeError, ValueError):
        raise ConfigError(f"{part!r} cannot be stored. Give it arguments that JSON can hold.") from None


def part_from_data(data: dict[str, Any]) -> Part:
    arguments = dict(data)
    if (name := arguments.pop("type")) not in Part._types:
        raise ConfigError(f"The table has the selector or view {name!r}. Import its class first.")
    return Part._types[name](**arguments)


def is_alike(part: Part, data: dict[str, Any]) -> bool:
    """Whether what was stored under the part that `data` describes holds under `part` too."""
    mine = part_to_data(part)
    # A file from before an argument existed means its default.
    arguments = inspect.signature(type(part)).parameters
    data = {**{name: argument.default for name, argument in arguments.items() if name in mine}, **data}
    return all(mine.get(name) == data.get(name) for name in {*mine, *data} - set(part.adjustable))
