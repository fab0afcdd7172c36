"""From a config to its environment and its schema."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium

from rlbuffers.cli.config import Config
from rlbuffers.core.errors import ConfigError, MissingExtraError, SchemaError
from rlbuffers.sampling.schemas import complete_schema
from rlbuffers.schema import Array, Schema
from rlbuffers.schema.spaces import MAXIMA


@dataclass(frozen=True)
class Task:
    make_env: Callable[[], Any]
    observe: Callable[[Any, Any], Any] | None
    schema: dict[str, Schema]
    observation_space: Any  # None where `observe` stores something else
    action_space: Any

    def random_policy(self) -> Any:
        """One that takes only legal actions on the graph tasks, and otherwise None: a sampler's own random one."""
        if type(self.schema["observation"]) is Array:  # which spares importing torch
            return None
        from rlbuffers.recipes.matching import make_agent

        try:
            return make_agent(self.schema, self.observation_space, self.action_space, 1, 1).random_policy
        except ConfigError:  # no network suits the task
            return None


def load_task(config: Config) -> Task:
    """Make one environment here, so that a mistake in `[env]` is named before any worker starts."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for the user's own modules, which `python -m` would find too
    name, kwargs = config.env.id, config.env.kwargs
    factory = import_callable("env.id", name) or partial(gymnasium.make, name)
    observe = None if config.env.observe is None else import_callable("env.observe", config.env.observe)
    if config.env.observe is not None and observe is None:
        raise ConfigError(f'env.observe must name a function as "module:callable", got {config.env.observe!r}.')

    with _as_config_error(f"env.id: cannot make {name!r}" + (f" with env.kwargs {kwargs}" if kwargs else "")):
        env = factory(**kwargs)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise ConfigError(f"env.id: {name!r} returned a {type(env).__name__}, which has no reset and step.")
    with contextlib.ExitStack() as stack:
        stack.callback(getattr(env, "close", lambda: None))
        try:
            first = observe and (lambda: observe(*env.reset(seed=config.sampler.seed)))
            schema = complete_schema(config.schema.declared(), config.schema.maxima(), env, first)
        except SchemaError as error:
            if error.path in MAXIMA:
                raise ConfigError(f"schema.{error}") from None
            missing = [key for key in MAXIMA if key in error.problem] or [error.path.partition(".")[0]]
            raise ConfigError(f"{error.path}: {error.problem}. Set schema.{missing[0]}.") from None
        observation_space = None if observe else getattr(env, "observation_space", None)
        return Task(partial(factory, **kwargs), observe, schema, observation_space, getattr(env, "action_space", None))


def import_callable(key: str, name: str) -> Any:
    """What `module:callable` names, or None. Gymnasium's own `package:Name-v0` has the same form."""
    module, colon, attribute = name.partition(":")
    if not colon or not attribute.isidentifier():
        return None
    with _as_config_error(f"{key}: cannot import {module!r}"):
        found = getattr(importlib.import_module(module), attribute, None)
    if not callable(found) and not any(spec.name == attribute for spec in gymnasium.registry.values()):
        raise ConfigError(f"{key}: the module {module!r} has no callable {attribute!r}.")
    return found if callable(found) else None


@contextlib.contextmanager
def _as_config_error(subject: str) -> Iterator[None]:
    try:
        yield
    except MissingExtraError:
        raise
    except Exception as error:
        raise ConfigError(f"{subject}: {type(error).__name__}: {error}") from None
