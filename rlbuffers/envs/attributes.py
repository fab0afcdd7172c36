"""Reaching an environment's attributes through its wrappers. Each function ends in `(env, column)`.

For a vector environment they end in `(adapter, columns)`, and return a result for each column.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rlbuffers.envs.source import Env
from rlbuffers.envs.vector.vendors import VectorAdapter


def get(name: str, env: Env, column: Any) -> Any:
    if isinstance(env, VectorAdapter):
        return env.reach("get_attr", name)
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], env: Env, column: Any) -> Any:
    if isinstance(env, VectorAdapter):
        return env.reach("call", name, *args, **kwargs)
    found = get(name, env, column)
    return found(*args, **kwargs) if callable(found) else found


def put(name: str, values: Sequence[Any], env: Env, column: Any) -> Any:
    if isinstance(env, VectorAdapter):
        return env.reach("set_attr", name, [values[b] for b in column])
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, values[column])
    else:
        setattr(env, name, values[column])
    return None
