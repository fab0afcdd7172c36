"""The common checks of arguments and of extras."""

from __future__ import annotations

import contextlib
import importlib
import math
import operator
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.core.errors import ConfigError, MissingExtraError
from rlbuffers.core.text import describe

SeedLike: TypeAlias = Any  # whatever `np.random.default_rng` takes: None, an int, a sequence of ints or a generator


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise MissingExtraError(
            f"{error.name} is not installed. It comes with the '{extra}' extra: pip install 'rlbuffers[{extra}]'"
        ) from None


def as_int(value: Any) -> int | None:
    """`value` as an int, or None if it is not of an integer type."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def as_count(value: Any) -> int | None:
    """`as_int`, which also takes a float that is exactly a whole number, since sizes are often written as 1e6."""
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) <= 2**53:
        return int(value)
    return as_int(value)


def whole_number(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, or a `ConfigError` that names the argument."""
    number = as_count(value)
    if number is None or number < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return number


def real_number(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    """`value` as a finite float, or a `ConfigError` that names the argument."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, bool | str | bytes) and least <= float(value) <= most and math.isfinite(value):
            return float(value)
    bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
    raise ConfigError(f"{name} must be a finite number {bounds}, got {value!r}.")


def true_or_false(name: str, value: Any, fix: str = "") -> bool:
    """`value` as a bool. Anything else is refused, since "no", or a number meant as a size, would count as true."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise ConfigError(f"{name} must be True or False, got {describe(value)}. {fix}".rstrip())
    return bool(value)


def switched_on(name: str, value: Any, fix: str = "") -> bool:
    """`true_or_false` for an option that is off by default, and so stays off for None."""
    return value is not None and true_or_false(name, value, fix)


def generator(seed: SeedLike) -> np.random.Generator:
    """The generator that a `seed` argument stands for, or a `ConfigError`."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ConfigError(f"seed must be a whole number of at least 0, or a NumPy generator, got {seed!r}.") from None
