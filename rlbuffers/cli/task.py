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
from rlbuffers.envs.agents.adapter import AgentsAdapter
from rlbuffers.envs.agents.schema import distinct, has_agents, takes_turns
from rlbuffers.envs.factories import Factory
from rlbuffers.envs.opening import adapted
from rlbuffers.envs.schemas import complete_schema
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import Env, Observe
from rlbuffers.envs.vector.infos import info_row
from rlbuffers.envs.vector.vendors import VectorAdapter, VectorTraits
from rlbuffers.sampling.policy.replica import Policy
from rlbuffers.schema import Array, Schema
from rlbuffers.schema.spaces import MAXIMA


@dataclass(frozen=True)
class Task:
    """What a sampler needs of a config's `[env]` and `[schema]`, and what choosing a network needs."""

    make_env: Factory
    observe: Observe | None
    schema: dict[str, Schema]
    observation_space: gymnasium.Space | None  # None where `observe` stores something else
    action_space: gymnasium.Space | None  # of one column or agent; each space is None where the agents' differ
    vector: VectorTraits | None  # where `make_env` gives a vector environment
    seats: int  # the players of a turn-based game, and 0 in any other environment

    @property
    def width(self) -> int:
        """The columns that one call of `make_env` fills."""
        return self.vector.width if self.vector else 1

    @property
    def has_agents(self) -> bool:
        return has_agents(self.schema)

    def random_policy(self) -> Policy | None:
        """On the graph tasks, a random policy that takes only legal actions. Otherwise None, for the sampler's own."""
        if type(self.schema["observation"]) is Array or self.has_agents or self.seats:  # which spares importing torch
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
        env = _adapted_to_batch(env, config)
        try:
            schema = _complete_schema(env, config, observe)
        except SchemaError as error:
            if error.path == "max_agents":
                raise ConfigError(f"env.id: {name!r} has no possible_agents. List every agent there.") from None
            if error.path in MAXIMA:
                raise ConfigError(f"schema.{error}") from None
            part = error.path.partition(".")[0]
            raise ConfigError(f"{error.path}: {error.problem}. Set schema.{part}.") from None
        observation_space, action_space = None if observe else _space(env, "observation"), _space(env, "action")
        vector = env.traits if isinstance(env, VectorAdapter) else None
        seats = len(env.env.possible_agents) if takes_turns(schema) else 0
        return Task(partial(factory, **kwargs), observe, schema, observation_space, action_space, vector, seats)


def _space(env: Env, part: str) -> gymnasium.Space | None:
    if not isinstance(env, AgentsAdapter):
        return getattr(env, f"{part}_space", None)
    kinds = distinct([getattr(env.env, f"{part}_space")(agent) for agent in env.env.possible_agents])
    return kinds[0] if len(kinds) == 1 else None


def refuse_agents(config: Config, task: Task, command: str) -> None:
    if task.has_agents:
        raise ConfigError(
            f"env.id: {config.env.id!r} gives a PettingZoo environment, which {command} does not take. "
            "Give it to a sampler in Python, as docs/multi-agent.md shows."
        )


def _adapted_to_batch(env: Env, config: Config) -> Env:
    """The environment in the adapter that a sampler would give it. A vector environment must fit `batch.B`."""
    name, B = config.env.id, config.batch.B
    try:
        source = adapted(env)
    except ConfigError as error:
        raise ConfigError(f"env.id: {str(error).replace('make_env', repr(name))}") from None
    if not isinstance(source, VectorAdapter):
        return source
    if B % source.width:
        raise ConfigError(
            f"env.id: {name!r} gives a vector environment of {source.width}, but batch.B is {B}. "
            f"Set batch.B to {source.width} or a multiple of it."
        )
    if source.traits.fixed_seeds and source.width != B:
        raise ConfigError(
            f"env.id: {name!r} gives an EnvPool of {source.width}, and several would have the same seeds. "
            f"Set batch.B to {source.width}, or make a pool of {B}."
        )
    return source


def _complete_schema(env: Env, config: Config, observe: Observe | None) -> dict[str, Schema]:
    """What `[schema]` declares, and the rest from the spaces or from an example of what `observe` returns."""
    given, maxima, seed = config.schema.declared(), config.schema.maxima(), config.sampler.seed
    if config.env.success:
        if not isinstance(declared := given.get("env_info", {}), dict):
            raise ConfigError("schema.env_info must be a table of the info's keys, so that env.success can join them.")
        given["env_info"] = {config.env.success: Array((), "float32"), **declared}
    if isinstance(env, AgentsAdapter):
        return env.complete_schema(given, maxima, observe, seed)
    make_example = None if observe is None else lambda: observe(*_reset_first_column(env, seed))
    return complete_schema(given, maxima, env, make_example)


def _reset_first_column(env: Env, seed: int) -> tuple[object, object]:
    """One column's observation and info after a reset."""
    if not isinstance(env, VectorAdapter):
        return env.reset(seed=seed)
    observations, infos = env.reset([Seeds(seed).environment(column) for column in range(env.width)])
    return env.pick(observations, 0), info_row(infos, 0)


def import_callable(key: str, name: str) -> Callable[..., Any] | None:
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
