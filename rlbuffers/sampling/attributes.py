"""Reaching an environment's attributes through its wrappers. Each function ends in `(env, column)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def get(name: str, env: Any, column: int) -> Any:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], env: Any, column: int) -> Any:
    found = get(name, env, column)
    return found(*args, **kwargs) if callable(found) else found


def put(name: str, values: Sequence[Any], env: Any, column: int) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, values[column])
    else:
        setattr(env, name, values[column])
