"""The schema of a multi-agent sampler: one that holds every agent's space, for all agents or for the mover."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlbuffers.buffers.agents import OBSERVATION, OUTCOME
from rlbuffers.buffers.storage import reward_shape
from rlbuffers.buffers.turns import TURN, TURN_OUTCOME, Carried, Ended
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.envs.schemas import PARTS, observed_schema
from rlbuffers.schema import Array, Maybe, OneOf, Ragged, Schema
from rlbuffers.schema import Sequence as SequenceField
from rlbuffers.schema.per_agent import PerAgent
from rlbuffers.schema.spaces import check_paths, convert_space

_PLAYER = Array((), "int64")


class _Unlike(Exception):
    """No one field holds these schemas."""


def has_agents(schema: Mapping[str, Schema]) -> bool:
    return _is_lifted(schema.get("observation"), OBSERVATION)


def takes_turns(schema: Mapping[str, Schema]) -> bool:
    return _has_members(schema.get("observation"), TURN) and _has_members(schema.get("env_info"), TURN_OUTCOME)


def one_agent(schema: Mapping[str, Schema]) -> dict[str, Schema]:
    """The `observation` and `action` of one agent."""
    if takes_turns(schema):
        return {"observation": schema["observation"]["values"], "action": schema["action"]}
    if not has_agents(schema):
        raise ConfigError("This sampler has no agent axis. That needs a PettingZoo environment.")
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
    maxima = dict(maxima)
    count = maxima.pop("max_agents", given["observation"]["values"].count if has_agents(given) else possible)
    if count is None:
        fix = "Give the most that are there at once: maxima={'max_agents': ...}."
        raise SchemaError("the environment has no possible_agents", fix, "max_agents")
    count = whole_number("max_agents", count)
    own = dict(given)
    if has_agents(given):
        own["observation"] = given["observation"]["values"].item
    if isinstance(given.get("action"), PerAgent):
        own["action"] = given["action"].item
    if _is_lifted(given.get("env_info"), OUTCOME):
        own["env_info"] = given["env_info"]["info"].item
    schema = _complete_one_agent(own, maxima, possible, spaces, observed)
    observation, action, info = (schema[name] for name in ("observation", "action", "env_info"))
    flags, rewards = Array(count, "bool"), Array(count, "float32")
    schema["observation"] = dict(zip(OBSERVATION, (PerAgent(observation, count), flags, flags, flags), strict=True))
    schema["action"] = PerAgent(action, count)
    schema["env_info"] = dict(zip(OUTCOME, (rewards, flags, flags, PerAgent(info, count)), strict=True))
    return schema


def complete_turn_schema(
    given: Mapping[str, Schema],
    maxima: Mapping[str, Any],
    possible: int,
    spaces: Callable[[str], list[Any]],
    observed: Callable[[], list[Any]] | None,
) -> dict[str, Schema]:
    """The same for a turn-based game. `buffers/turns.py` says what its `env_info` holds."""
    if "max_agents" in maxima:
        raise ConfigError("A row of a turn-based game holds only the mover, so it needs no max_agents. Leave it out.")
    own = dict(given)
    if _has_members(given.get("observation"), TURN) and given["observation"]["player"] == _PLAYER:
        own["observation"] = given["observation"]["values"]
    if _has_members(given.get("env_info"), TURN_OUTCOME):
        own["env_info"] = given["env_info"]["info"]
    schema = _complete_one_agent(own, maxima, possible, spaces, observed)
    observation, flag, reward = schema["observation"], Array((), "bool"), Array((), "float32")
    final = Maybe(observation), Maybe(schema["state"])
    ended = _PLAYER, reward, flag, flag, *final, Array((), "int64"), Array((), "float64")
    carried = _PLAYER, flag, observation, schema["action"]
    lists = (
        SequenceField(dict(zip(*pair, strict=True))) for pair in ((Ended._fields, ended), (Carried._fields, carried))
    )
    schema["observation"] = dict(zip(TURN, (observation, _PLAYER), strict=True))
    schema["env_info"] = dict(zip(TURN_OUTCOME, (flag, reward, *lists, schema["env_info"]), strict=True))
    return schema


def _complete_one_agent(
    given: Mapping[str, Schema],
    maxima: Mapping[str, Any],
    possible: int | None,
    spaces: Callable[[str], list[Any]],
    observed: Callable[[], list[Any]] | None,
) -> dict[str, Schema]:
    if reward_shape(given):
        raise ConfigError("Vector rewards are for environments of one agent. Put each agent's objectives in its info.")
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
    if "observation" not in given:
        schema["observation"] = from_spaces("observation") if observed is None else from_examples(observed())
    if "action" not in given:
        schema["action"] = from_spaces("action")
    return {name: schema[name] for name in PARTS}


def _has_members(part: Schema, names: tuple[str, ...]) -> bool:
    return isinstance(part, Mapping) and tuple(part) == names


def _is_lifted(part: Schema, names: tuple[str, ...]) -> bool:
    return _has_members(part, names) and any(isinstance(member, PerAgent) for member in part.values())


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
