"""A PettingZoo parallel environment as one environment, whose values have a slot for each agent."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.envs.agents.adapter import AgentsAdapter, Settings, agent_reward, mixed_with_pettingzoo
from rlbuffers.envs.agents.schema import complete_agent_schema, has_agents, one_agent
from rlbuffers.schema import Schema


class ParallelEnvAdapter(AgentsAdapter):
    """Gymnasium's `reset` and `step` over a PettingZoo parallel environment.

    An agent's slot is its place in `possible_agents`. Without those, or with fewer slots, it is the first free one.
    An agent that ends keeps its slot for one more observation, so that every slot's successor is the true one.
    The episode ends when no agent is left, and its reward is the sum of theirs.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.slots: list[Any] = []  # each one's agent, or None
        self._acting: dict[Any, int] = {}
        self._gone: set[Any] = set()
        self._peeked: list[Any] = []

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
            raise mixed_with_pettingzoo()
        self._configure(schema["action"].count, one_agent(schema), observe, clip_actions)

    @property
    def action_space(self) -> list[Any]:
        """For the random policy: each slot's own, or None where no agent acts."""
        spaces: list[Any] = [None] * len(self.slots)
        for agent, slot in self._acting.items():
            spaces[slot] = self._stored_action_space(agent)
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
        numbers = {agent: agent_reward(agent, reward) for agent, reward in rewards.items()}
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
                values[slot], present[slot] = self._observed(agent, observations[agent], infos.get(agent, {})), True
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

    def get_wrapper_attr(self, name: str) -> Any:
        return list(self.slots) if name == "slots" else super().get_wrapper_attr(name)


def _check_dicts(result: Any, call: str, names: tuple[str, ...]) -> None:
    if not (isinstance(result, tuple) and len(result) == len(names) and all(isinstance(p, Mapping) for p in result)):
        raise SchemaError(f"returned {describe(result)}", f"Return ({', '.join(names)}), each a dict by agent.", call)


Roster, _Settings = ParallelEnvAdapter, Settings  # their names in earlier saved states
