"""A PettingZoo parallel environment as one environment, whose values have a slot for each agent."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.envs.agents.schema import complete_agent_schema, distinct, has_agents, kind_names, one_agent
from rlbuffers.envs.results import checked_reward
from rlbuffers.schema import OneOf, Schema
from rlbuffers.schema.space_forms import space_form


def is_multi_agent(env: Any) -> bool:
    """PettingZoo's spaces are methods that take an agent."""
    if not callable(getattr(env, "action_space", None)):
        return False
    if hasattr(env, "agent_iter"):
        raise ConfigError(
            f"make_env gave {describe(env)}, whose agents take turns. Give a parallel environment: the module's "
            "parallel_env(), or pettingzoo.utils.aec_to_parallel(env)."
        )
    return True


@dataclass
class _Settings:
    """What an adapter learns from the sampler's schema and options."""

    count: int = 0
    fixed: dict[Any, int] | None = None  # each agent's slot, if all of `possible_agents` have one
    observe: Callable[..., Any] | None = None
    clip_actions: bool = False
    # The distinct spaces, where the agents' are of several kinds.
    observation_kinds: list[Any] | None = None
    action_kinds: list[Any] | None = None
    forms: dict[int, tuple[Any, str | None, Callable[[Any], Any]]] = field(default_factory=dict)  # by a space's id


class ParallelEnvAdapter:
    """Gymnasium's `reset` and `step` over a PettingZoo parallel environment.

    An agent's slot is its place in `possible_agents`. Without those, or with fewer slots, it is the first free one.
    An agent that ends keeps its slot for one more observation, so that every slot's successor is the true one.
    The episode ends when no agent is left, and its reward is the sum of theirs.
    """

    pickles_exactly = True  # what `__getstate__` leaves out, `configure` brings back

    def __init__(self, env: Any) -> None:
        self.env = env
        self.slots: list[Any] = []  # each one's agent, or None
        self._acting: dict[Any, int] = {}
        self._gone: set[Any] = set()
        self._peeked: list[Any] = []
        self._settings = _Settings()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_settings": _Settings()}

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def complete_schema(
        self, given: Mapping[str, Schema], maxima: Mapping[str, Any], observe: Callable[..., Any] | None, seed: int
    ) -> dict[str, Schema]:
        def opening() -> tuple[Any, Any]:
            self._peeked = self._peeked or [self._reset(seed=seed)]
            return self._peeked[0]

        def spaces(name: str) -> list[Any]:
            if self._possible is None:
                opening()
            return self._spaces(name, self._possible or self.env.agents)

        def observed() -> list[Any]:
            assert observe is not None
            observations, infos = opening()
            return [observe(observations[agent], infos.get(agent, {})) for agent in self.env.agents]

        possible = len(self._possible or ()) or None
        return complete_agent_schema(given, maxima, possible, spaces, observe and observed)

    def configure(self, schema: Mapping[str, Schema], observe: Callable[..., Any] | None, clip_actions: bool) -> None:
        if not has_agents(schema):
            raise ConfigError("make_env gave a PettingZoo environment beside one that is not. Give one kind only.")
        count, possible, (observation, action) = schema["action"].count, self._possible, one_agent(schema).values()
        fixed = {agent: slot for slot, agent in enumerate(possible)} if possible and len(possible) <= count else None
        observation_kinds = action_kinds = None
        if possible and observe is None and isinstance(observation, OneOf):
            kinds = self._spaces("observation", possible)
            observation_kinds = None if all(type(kind).__name__ == "OneOf" for kind in kinds) else kinds
        if possible and isinstance(action, Mapping) and list(action) == kind_names(len(action)):
            action_kinds = self._spaces("action", possible)
        self._settings = _Settings(count, fixed, observe, clip_actions, observation_kinds, action_kinds)

    @property
    def _possible(self) -> list[Any] | None:
        return list(getattr(self.env, "possible_agents", ())) or None

    def _spaces(self, name: str, agents: list[Any]) -> list[Any]:
        return distinct([getattr(self.env, f"{name}_space")(agent) for agent in agents])

    @property
    def action_space(self) -> list[Any]:
        """For the random policy: each slot's own, or None where no agent acts."""
        spaces: list[Any] = [None] * len(self.slots)
        kinds = self._settings.action_kinds
        for agent, slot in self._acting.items():
            space = self.env.action_space(agent)
            spaces[slot] = SimpleNamespace(spaces={f"kind{kinds.index(space)}": space}) if kinds else space
        return spaces

    def _reset(self, **keywords: Any) -> tuple[Any, Any]:
        result = self.env.reset(**keywords)
        _check_dicts(result, "reset", ("observations", "infos"))
        if not self.env.agents:
            raise SchemaError("left no agent in env.agents", "Start each episode with at least one.", "reset")
        return result

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observations, infos = self._peeked.pop() if self._peeked else self._reset(**keywords)
        self.slots, self._acting, self._gone = [None] * self._settings.count, {}, set()
        for agent, slot in (self._settings.fixed or {}).items():
            self.slots[slot] = agent
        return self._assign_slots(list(self.env.agents), observations, infos, "reset"), {}

    def step(self, actions: list[Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acted, count = self._acting, self._settings.count
        result = self.env.step({agent: self._action(agent, actions[slot]) for agent, slot in acted.items()})
        _check_dicts(result, "step", ("observations", "rewards", "terminations", "truncations", "infos"))
        observations, rewards, terminations, truncations, infos = result
        # Some environments still list an agent that has ended, and may say no more about it.
        staying = [
            agent
            for agent in self.env.agents
            if not (terminations.get(agent) or truncations.get(agent))
            and (agent in observations or agent not in self._gone)
        ]
        observation = self._assign_slots(staying, observations, infos, "step")
        terminated, truncated, own_infos = np.zeros(count, bool), np.zeros(count, bool), [None] * count
        for agent, slot in acted.items():
            own_infos[slot] = infos.get(agent, {})
            if agent not in self._acting:
                self._gone.add(agent)
                terminated[slot] = bool(terminations.get(agent))
                truncated[slot] = bool(truncations.get(agent)) or not terminated[slot]
                if agent not in observations and not terminated[slot]:
                    fix = "Return its last observation, from which its value is bootstrapped, or terminate it."
                    raise SchemaError(f"agent {agent!r} left without terminating, and has no observation", fix, "step")
        numbers = {agent: _number(agent, reward) for agent, reward in rewards.items()}
        reward = np.array([numbers.get(agent, 0.0) for agent in self.slots])
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated, "info": own_infos}
        over, cut_short = not self._acting, bool((truncated & ~terminated).any())
        return observation, sum(numbers.values()), over and not cut_short, over and cut_short, outcome

    def _assign_slots(self, agents: list[Any], observations: Any, infos: Any, call: str) -> dict[str, Any]:
        """Make `agents` those that act next, and build the observation."""
        settings, before = self._settings, self._acting
        if settings.fixed is None:
            self.slots = [agent if agent in before else None for agent in self.slots]
        self._acting = {agent: before[agent] if agent in before else self._free_slot(agent) for agent in agents}
        values: list[Any] = [None] * settings.count
        mask, first, present = np.zeros((3, settings.count), bool)
        for agent, slot in (before | self._acting).items():
            if agent in observations:
                value = observations[agent]
                if settings.observe is not None:
                    # A copy, since it may fill the same array for the next agent before this one's is stored.
                    value = copy.deepcopy(settings.observe(value, infos.get(agent, {})))
                elif settings.observation_kinds:
                    value = settings.observation_kinds.index(self.env.observation_space(agent)), value
                values[slot], present[slot] = value, True
            elif agent in self._acting:
                raise SchemaError(f"agent {agent!r} is in env.agents, but has no observation", "Return one.", call)
        for agent, slot in self._acting.items():
            mask[slot], first[slot] = True, agent not in before
        return {"values": values, "mask": mask, "first": first, "present": present}

    def _free_slot(self, agent: Any) -> int:
        if (fixed := self._settings.fixed) is not None:
            if agent not in fixed:
                raise SchemaError(f"agent {agent!r} is not in possible_agents", "Add it there.", "observation")
            return fixed[agent]
        if None not in self.slots:
            raise SchemaError(
                f"agent {agent!r} finds no free slot, since max_agents is {len(self.slots)}",
                "Raise max_agents. An agent that ends holds its slot for one more step.",
                "observation",
            )
        self.slots[slot := self.slots.index(None)] = agent
        return slot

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
        return list(self.slots) if name == "slots" else getattr(self._holder(name), name)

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


def _number(agent: Any, reward: Any) -> float:
    if type(reward) is float:
        return reward
    return checked_reward(reward, f" for agent {agent!r}", "Return one number for each agent.")


def _check_dicts(result: Any, call: str, names: tuple[str, ...]) -> None:
    if not (isinstance(result, tuple) and len(result) == len(names) and all(isinstance(p, Mapping) for p in result)):
        raise SchemaError(f"returned {describe(result)}", f"Return ({', '.join(names)}), each a dict by agent.", call)


Roster = ParallelEnvAdapter  # its name in earlier saved states
