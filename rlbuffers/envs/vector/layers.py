"""The layers of a wrapped vector environment."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlbuffers.envs.source import Env

# Given a layer's own method, the function to call in its place.
Interceptor = Callable[[Callable[..., Any]], Callable[..., Any]]


def is_vector(env: Env) -> bool:
    return not isinstance(env, type) and hasattr(env, "single_action_space") and hasattr(env, "step")


def layers_of(env: Env) -> list[Env]:
    """From the outermost wrapper to the base."""
    layers = [env]
    while is_vector(inner := getattr(layers[-1], "__dict__", {}).get("env")):
        layers.append(inner)
    return layers


def intercepted(layers: Sequence[Env], interceptors: Mapping[tuple[int, str], Interceptor]) -> Env:
    """A view of a wrapped environment in which some methods of its layers, by depth and name, are replaced.

    The user's objects are not changed. Each layer's twin is of a subclass and shares the original's attributes, so
    a step through either is a step of the one environment. A layer that cannot have a twin hides those below it.
    """
    deepest = max((depth for depth, _ in interceptors), default=-1)
    inner = None
    for depth in range(deepest, -1, -1):
        methods = {name: interceptor for (place, name), interceptor in interceptors.items() if place == depth}
        inner = _twin(layers[depth], methods, inner)
    return layers[0] if inner is None else inner


def _twin(layer: Env, interceptors: Mapping[str, Interceptor], inner: Env | None) -> Env:
    kind = type(layer)
    if kind.__new__ is not object.__new__ or any(vars(base).get("__slots__") for base in kind.__mro__):
        return layer  # some of its state is not in its __dict__

    def method(name: str, interceptor: Interceptor) -> property:
        return property(lambda twin: interceptor(vars(twin).get(name) or getattr(kind, name).__get__(twin)))

    members: dict[str, Any] = {name: method(name, each) for name, each in interceptors.items() if hasattr(kind, name)}
    if inner is not None:
        original = layer.env
        members["env"] = property(
            lambda twin: inner if vars(twin)["env"] is original else vars(twin)["env"],
            lambda twin, value: vars(twin).__setitem__("env", value),
        )
    members |= {"__module__": kind.__module__, "__del__": lambda _: None}  # the original closes itself
    metaclass: Any = type(kind)
    twin = object.__new__(metaclass(kind.__name__, (kind,), members))
    object.__setattr__(twin, "__dict__", vars(layer))
    return twin
