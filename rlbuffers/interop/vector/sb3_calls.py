"""Stable-Baselines3's ways of reaching an environment. They run in workers, which need not import that library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Wrapper

from rlbuffers.envs import attributes
from rlbuffers.envs.source import Env


def has_attribute(name: str, env: Env, column: int) -> bool:
    return env.has_wrapper_attr(name) if hasattr(env, "has_wrapper_attr") else hasattr(env, name)


def call_method(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], env: Env, column: int) -> Any:
    return attributes.get(name, env, column)(*args, **kwargs)


def set_outermost(name: str, value: Any, env: Env, column: int) -> None:
    setattr(env, name, value)


def is_wrapped(module: str, name: str, env: Env, column: int) -> bool:
    """The wrapper's class is known by its name, since importing it could bring torch into the worker."""
    while isinstance(env, Wrapper):
        if any((kind.__module__, kind.__qualname__) == (module, name) for kind in type(env).__mro__):
            return True
        env = env.env
    return False
