"""What the adapters of PettingZoo's two kinds of environment share: agents whose spaces may differ."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlbuffers.core.errors import ConfigError
from rlbuffers.envs.agents.schema import distinct, kind_names
from rlbuffers.envs.results import checked_reward
from rlbuffers.envs.source import Env, Observe
from rlbuffers.schema import OneOf, Schema
from rlbuffers.schema.space_forms import space_form


def is_multi_agent(env: Env) -> bool:
    """PettingZoo's spaces are methods that take an agent."""
    return callable(getattr(env, "action_space", None))


def mixed_with_pettingzoo() -> ConfigError:
    return ConfigError("make_env gave a PettingZoo environment beside one of another kind. Give one kind only.")


def agent_reward(agent: Any, reward: Any) -> float:
    if type(reward) is float:
        return reward
    return checked_reward(reward, f" for agent {agent!r}", "Return one number for each agent.")


@dataclass
class Settings:
    """What an adapter learns from the sampler's schema and options."""

    count: int = 0
    fixed: dict[Any, int] | None = None  # each agent's slot, if all of `possible_agents` have one
    observe: Callable[..., Any] | None = None
    clip_actions: bool = False
    # The distinct spaces, where the agents' are of several kinds.
    observation_kinds: list[Any] | None = None
    action_kinds: list[Any] | None = None
    forms: dict[int, tuple[Any, str | None, Callable[[Any], Any]]] = field(default_factory=dict)  # by a space's id


class AgentsAdapter:
    """A subclass gives a PettingZoo environment Gymnasium's `reset` and `step`."""

    pickles_exactly = True  # what `__getstate__` leaves out, `configure` brings back

    def __init__(self, env: Env) -> None:
        self.env, self._settings = env, Settings()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_settings": Settings()}

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def complete_schema(
        self, given: Mapping[str, Schema], maxima: Mapping[str, Any], observe: Observe | None, seed: int
    ) -> dict[str, Schema]:
        """`given` describes one agent, or is a sampler's complete schema. A reset with `seed` stands for the next."""
        raise NotImplementedError

    def configure(self, schema: Mapping[str, Schema], observe: Observe | None, clip_actions: bool) -> None:
        """Before the first reset, and after unpickling."""
        raise NotImplementedError

    def _configure(self, count: int, agent: Mapping[str, Schema], observe: Observe | None, clip_actions: bool) -> None:
        """`agent` is the schema of one of `count` agents."""
        possible, observation, action = self._possible, agent["observation"], agent["action"]
        fixed = {name: slot for slot, name in enumerate(possible)} if possible and len(possible) <= count else None
        observation_kinds = action_kinds = None
        if possible and observe is None and isinstance(observation, OneOf):
            kinds = self._spaces("observation", possible)
            observation_kinds = None if all(type(kind).__name__ == "OneOf" for kind in kinds) else kinds
        if possible and isinstance(action, Mapping) and list(action) == kind_names(len(action)):
            action_kinds = self._spaces("action", possible)
        self._settings = Settings(count, fixed, observe, clip_actions, observation_kinds, action_kinds)

    @property
    def _possible(self) -> list[Any] | None:
        return list(getattr(self.env, "possible_agents", ())) or None

    def _spaces(self, name: str, agents: list[Any]) -> list[Any]:
        return distinct([getattr(self.env, f"{name}_space")(agent) for agent in agents])

    def _observed(self, agent: Any, observation: Any, info: Any) -> Any:
        """What is stored of an agent's observation."""
        settings = self._settings
        if settings.observe is not None:
            # A copy, since it may fill the same array for the next agent before this one's is stored.
            return copy.deepcopy(settings.observe(observation, info))
        if settings.observation_kinds:
            return settings.observation_kinds.index(self.env.observation_space(agent)), observation
        return observation

    def _stored_action_space(self, agent: Any) -> Any:
        """For the random policy: an agent's space, in the place that it has in a stored action."""
        space, kinds = self.env.action_space(agent), self._settings.action_kinds
        return SimpleNamespace(spaces={f"kind{kinds.index(space)}": space}) if kinds else space

    def _action(self, agent: Any, value: Any) -> Any:
        space, settings = self.env.action_space(agent), self._settings
        if id(space) not in settings.forms:
            if len(settings.forms) > 4 * settings.count:  # some environments make a new space at each call
                settings.forms.clear()
            kind = f"kind{settings.action_kinds.index(space)}" if settings.action_kinds else None
            settings.forms[id(space)] = space, kind, space_form(space, settings.clip_actions)
        _, kind, form = settings.forms[id(space)]
        return form(_own_part(value[kind] if kind else value, space))

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self._holder(name), name, value)

    def _holder(self, name: str) -> Any:
        """The outermost layer that itself has the attribute. PettingZoo's wrappers pass reads on, but not writes."""
        layer = self.env
        while layer is not None:
            own = getattr(layer, "__dict__", {})
            if name in own or hasattr(type(layer), name):
                return layer
            layer = own.get("env", own.get("aec_env"))
        return self.env

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


def _own_part(value: Any, space: Any) -> Any:
    """What an agent's space has of an action that is as large as the largest agent's."""
    parts = getattr(space, "spaces", None)
    if isinstance(value, dict) and isinstance(parts, Mapping):
        return {key: _own_part(member, parts[key]) for key, member in value.items() if key in parts}
    if isinstance(value, tuple) and type(space).__name__ == "Tuple" and len(value) == len(space):
        return tuple(map(_own_part, value, space))
    if isinstance(value, np.ndarray) and value.ndim and value.ndim == len(getattr(space, "shape", None) or ()):
        return value[tuple(map(slice, space.shape))]
    return value
