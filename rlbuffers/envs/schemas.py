"""A sampler's schema: what the user gave, completed from the first environment."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves
from rlbuffers.envs.rewards import check_declared_reward, reward_part
from rlbuffers.envs.vector.vendors import VectorAdapter
from rlbuffers.schema import Schema, as_field, schema_from_examples
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import blank
from rlbuffers.schema.spaces import MAXIMA, check_paths, convert_space

PARTS = ("observation", "action", "env_info", "policy_info", "state")
_MAXIMA = (*MAXIMA, "max_agents", "overflow")


def checked_schema(schema: Any, maxima: Any) -> tuple[dict[str, Schema], dict[str, Any]]:
    """The `schema` and `maxima` arguments as dicts, refused if they have unknown keys."""
    for name, given, known in (("schema", schema, (*PARTS, "reward")), ("maxima", maxima, _MAXIMA)):
        if given is not None and not isinstance(given, Mapping):
            raise ConfigError(f"{name} must be a dict with some of the keys {list(known)}, got {describe(given)}.")
        if unknown := [key for key in given or () if key not in known]:
            raise ConfigError(f"{name} has the unknown key {unknown[0]!r}. It may have {list(known)}.")
    parts = {name: part for name, part in (schema or {}).items() if part is not None}
    for name, part in parts.items():
        as_field(part, name)
    if "reward" in parts:
        check_declared_reward(parts["reward"])
    return parts, dict(maxima or {})


def complete_schema(
    given: Mapping[str, Schema], maxima: Mapping[str, Any], env: Any, observed: Callable[[], Any] | None
) -> dict[str, Schema]:
    """`observed` gives an example of what `observe` makes, if there is an `observe`."""
    if "max_agents" in maxima:
        raise ConfigError("max_agents is for a PettingZoo parallel environment, and this is none. Leave it out.")
    check_paths(maxima, lambda name: [getattr(env, f"{name}_space", None)])

    def from_space(name: str) -> Schema:
        space = getattr(env, f"{name}_space", None)
        if space is None:
            raise SchemaError(f"the environment has no {name}_space", f"Give schema={{'{name}': ...}}.", name)
        return convert_space(space, name, maxima)

    reward = reward_part(given, env.env if isinstance(env, VectorAdapter) else env)
    schema = {"env_info": {}, "policy_info": {}, "state": None, **given}
    if "action" not in given:
        schema["action"] = from_space("action")
    if "observation" not in given and observed is None:
        schema["observation"] = from_space("observation")
    elif "observation" not in given and observed is not None:
        schema["observation"] = observed_schema(observed(), lambda: from_space("observation"))
    return {name: schema[name] for name in PARTS} | reward


def observed_schema(example: Any, from_space: Callable[[], Schema]) -> Schema:
    """The space's schema if `observe` kept the observation's form, and otherwise that of its first result."""
    with contextlib.suppress(SchemaError):
        field = as_field(schema := from_space())
        layout = field.layout(Site())
        field.writer(node := blank(layout, 1), Site())(0, example)
        kinds = {leaf.dtype.kind for leaf in leaves(example) if hasattr(leaf, "dtype")}
        if kinds <= {leaf.dtype.kind for leaf in leaves(node)}:
            return schema
    try:
        return schema_from_examples([example])
    except SchemaError as error:
        path = f"observation.{error.path}".rstrip(".")
        raise SchemaError(error.problem, "Declare what observe returns in schema['observation'].", path) from None
