"""The schema of a multi-agent sampler: one that holds every agent's space, with an agent axis before it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlbuffers.buffers.agents import OBSERVATION, OUTCOME
from rlbuffers.buffers.storage import reward_shape
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.envs.schemas import PARTS, observed_schema
from rlbuffers.schema import Array, Maybe, OneOf, Ragged, Schema
from rlbuffers.schema.per_agent import PerAgent
from rlbuffers.schema.spaces import check_paths, convert_space


class _Unlike(Exception):
    """No one field holds these schemas."""


def has_agents(schema: Mapping[str, Schema]) -> bool:
    return _is_lifted(schema.get("observation"), OBSERVATION)


def one_agent(schema: Mapping[str, Schema]) -> dict[str, Schema]:
    """The `observation` and `action` of one agent."""
    if not has_agents(schema):
        raise ConfigError("This sampler has no agent axis. That needs a PettingZoo parallel environment.")
    return {"observation": schema["observation"]["values"].item, "action": schema["action"].item}


def kind_names(count: int) -> list[str]:
    """The members of an action where the agents' spaces are of several kinds."""
    return [f"kind{index}" for index in range(count)]


def distinct(things: Sequence[Any]) -> list[Any]:
    found: list[Any] = []
    for thing in things:
        if thing not in found:
            found.append(thing)
    return found


def complete_agent_schema(
    given: Mapping[str, Schema],
    maxima: Mapping[str, Any],
    possible: int | None,
    spaces: Callable[[str], list[Any]],
    observed: Callable[[], list[Any]] | None,
) -> dict[str, Schema]:
    """`given` describes one agent, or is a complete schema already. `observed` gives what `observe` makes."""
    if reward_shape(given):
        raise ConfigError("Vector rewards are for environments of one agent. Put each agent's objectives in its info.")
    maxima = dict(maxima)
    count = maxima.pop("max_agents", given["observation"]["values"].count if has_agents(given) else possible)
    if count is None:
        fix = "Give the most that are there at once: maxima={'max_agents': ...}."
        raise SchemaError("the environment has no possible_agents", fix, "max_agents")
    count = whole_number("max_agents", count)
    check_paths(maxima, spaces)

    def from_spaces(name: str) -> Schema:
        kinds = [convert_space(space, name, maxima) for space in spaces(name)]
        with contextlib.suppress(_Unlike):
            return _merged(kinds, dense=name == "action")
        if possible is None:
            raise SchemaError("the agents' spaces are of several kinds", f"Give schema={{'{name}': ...}}.", name)
        return OneOf(*kinds) if name == "observation" else dict(zip(kind_names(len(kinds)), kinds, strict=True))

    def from_examples(examples: list[Any]) -> Schema:
        try:
            return _merged([observed_schema(each, lambda: from_spaces("observation")) for each in examples], False)
        except _Unlike:
            fix = "Declare what it returns in schema['observation']."
            raise SchemaError("observe gives the agents values of several kinds", fix, "observation") from None

    schema = {"env_info": {}, "policy_info": {}, "state": None, **given}
    observation, action, info = (schema.get(name) for name in ("observation", "action", "env_info"))
    if observation is None:
        observation = from_spaces("observation") if observed is None else from_examples(observed())
    elif has_agents(given):
        observation = observation["values"].item
    action = from_spaces("action") if action is None else action.item if isinstance(action, PerAgent) else action
    info = schema["env_info"]["info"].item if _is_lifted(info, OUTCOME) else info
    flags, rewards = Array(count, "bool"), Array(count, "float32")
    schema["observation"] = dict(zip(OBSERVATION, (PerAgent(observation, count), flags, flags, flags), strict=True))
    schema["action"] = PerAgent(action, count)
    schema["env_info"] = dict(zip(OUTCOME, (rewards, flags, flags, PerAgent(info, count)), strict=True))
    return {name: schema[name] for name in PARTS}


def _is_lifted(part: Schema, names: tuple[str, ...]) -> bool:
    return isinstance(part, Mapping) and tuple(part) == names and any(isinstance(p, PerAgent) for p in part.values())


def _merged(schemas: list[Schema], dense: bool) -> Schema:
    """One schema that holds them all. A `dense` one is as large as the largest, and no part of it is optional."""
    first, *others = schemas = distinct(schemas)
    if not others:
        return first
    if all(isinstance(schema, Mapping) for schema in schemas):
        members = {key: [each[key] for each in schemas if key in each] for schema in schemas for key in schema}
        merged = {key: _merged(parts, dense) for key, parts in members.items()}
        return {
            key: part if dense or len(members[key]) == len(schemas) else Maybe(part) for key, part in merged.items()
        }
    if all(isinstance(schema, tuple) for schema in schemas) and len(set(map(len, schemas))) == 1:
        return tuple(_merged(list(parts), dense) for parts in zip(*schemas, strict=True))
    if not all(type(schema) is Array for schema in schemas):
        raise _Unlike
    dtype = np.result_type(*(schema.dtype for schema in schemas))
    if any(
        len(each.shape) != len(first.shape) or (each.dtype.kind in "fc") != (dtype.kind in "fc") for each in schemas
    ):
        raise _Unlike
    sizes = list(zip(*(schema.shape for schema in schemas), strict=True))
    shape, axes = [max(own) for own in sizes], [axis for axis, own in enumerate(sizes) if len(set(own)) > 1]
    return Array(shape, dtype) if dense or not axes else Ragged(shape, dtype, axes)
