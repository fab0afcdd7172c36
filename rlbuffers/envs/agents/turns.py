"""A PettingZoo AEC environment as one environment, in which a step is one player's move."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlbuffers.buffers.turns import Carried, Ended
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.envs.agents.adapter import AgentsAdapter, agent_reward, mixed_with_pettingzoo
from rlbuffers.envs.agents.schema import complete_turn_schema, one_agent, takes_turns
from rlbuffers.envs.source import Env, Observe
from rlbuffers.schema import Schema


@dataclass
class Player:
    """One player's episode so far. All but the first two are of its latest move."""

    moves: int = 0
    total_reward: float = 0.0
    reward: float = 0.0  # known once its next turn has come
    action: Any = None
    state: Any = None  # what the policy returned with that action
    row: int | None = None  # of the current rollout
    observation: Any = None  # in place of `row`, if the move is from an earlier rollout


class TurnBasedAdapter(AgentsAdapter):
    """Gymnasium's `reset` and `step` over an AEC environment. Its `info` is the outcome that `buffers/turns.py` reads.

    It learns of rewards and ends only through `last()`, as a plain loop does. The episode ends when no player is left.
    A step's reward is the sum of what the players have been told of since the step before.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        if self._possible is None:
            raise ConfigError(
                f"A turn-based game needs possible_agents, and {describe(env)} has none. List them there."
            )
        self.mover = Player()
        self._agent: Any = None  # the mover's name, or None once the game is over
        self._players: dict[Any, Player] = {}  # of those that have had a turn, and have not ended
        self._turn: tuple[Any, Any] = None, {}  # the mover's observation and info
        self._ended: list[Ended] = []  # these three are reported with the next step
        self._carried: list[Carried] = []
        self._paid = 0.0
        self._was_reset = self._keeps_info = False

    def complete_schema(
        self, given: Mapping[str, Schema], maxima: Mapping[str, Any], observe: Observe | None, seed: int
    ) -> dict[str, Schema]:
        def observed() -> list[Any]:
            assert observe is not None
            self.env.reset(seed=seed)
            self._was_reset = True
            observation, *_, info = self.env.last()
            return [observe(observation, info)]

        agents = self._possible or []
        return complete_turn_schema(
            given, maxima, len(agents), lambda name: self._spaces(name, agents), observe and observed
        )

    def configure(self, schema: Mapping[str, Schema], observe: Observe | None, clip_actions: bool) -> None:
        if not takes_turns(schema):
            raise mixed_with_pettingzoo()
        self._configure(len(self._possible or ()), one_agent(schema), observe, clip_actions)
        self._keeps_info = schema["env_info"]["info"] != {}

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        if not self._was_reset:
            self.env.reset(**keywords)
        self._players, self._ended, self._paid, self._was_reset = {}, [], 0.0, False
        if (observation := self._next_turn()) is None:
            raise SchemaError("left no player to move", "Start each game with at least one move to make.", "reset")
        return observation, {}

    def before_move(self, row: int, action: Any, state: Any, starts_rollout: bool) -> None:
        """`action` and `state` are the policy's answer at `row`, as they were stored."""
        self._carried = (
            []
            if not starts_rollout
            else [
                Carried(self._index(agent), player.moves == 1, player.observation, player.action)
                for agent, player in self._waiting()
            ]
        )
        mover = self.mover
        mover.moves, mover.row, mover.action, mover.state = mover.moves + 1, row, action, state

    def keep_open_moves(self, read_observation: Callable[[int], Any]) -> None:
        """At a rollout's end, before its rows are reused."""
        for _, player in self._waiting():
            if player.row is not None:
                player.observation, player.row = read_observation(player.row), None

    def _waiting(self) -> list[tuple[Any, Player]]:
        """The players whose latest move has no outcome yet."""
        return [(agent, player) for agent, player in self._players.items() if player is not self.mover]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        agent, is_first = self._agent, self.mover.moves == 1
        self.env.step(self._action(agent, action))
        info = copy.deepcopy(self.env.infos.get(agent, {})) if self._keeps_info else {}
        earlier = len(self._ended)
        observation = self._next_turn()
        ended, reward, self._ended, self._paid = self._ended, self._paid, [], 0.0
        outcome = {
            "first": is_first,
            "next_reward": self.mover.reward,
            "ended": ended,
            "carried": self._carried,
            "info": info,
        }
        if observation is not None:
            return observation, reward, False, False, outcome
        if self._players or len(ended) == earlier:
            problem = f"removed {next(iter(self._players), agent)!r} from env.agents before last() had shown its end"
            raise SchemaError(problem, "Set its termination or truncation, and remove it at its step(None).", "step")
        cut_short, last = any(not end.terminated for end in ended[earlier:]), ended[earlier]
        final = None if last.observation is None else {"values": last.observation, "player": last.player}
        return final, reward, not cut_short, cut_short, outcome

    def _next_turn(self) -> dict[str, Any] | None:
        """Go past the players that have ended. The result is the next mover's observation, if anybody is left."""
        env, gone = self.env, None
        while env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if agent == gone and (terminated or truncated):
                problem = f"step(None) left {agent!r} selected, though it has ended"
                raise SchemaError(problem, "Remove it from env.agents there, as _was_dead_step does.", "step")
            player = self._pay(agent, reward)
            if not (terminated or truncated):
                self._agent, self.mover, self._turn = agent, player, (observation, info)
                return {"values": self._observed(agent, observation, info), "player": self._index(agent)}
            self._end(agent, observation, info, bool(terminated), bool(truncated))
            env.step(None)
            gone = agent
        self._agent, self.mover = None, Player()
        return None

    def _pay(self, agent: Any, reward: Any) -> Player:
        """What a player is paid before its first move belongs to no move, but counts in its total."""
        player, number = (
            self._players.get(agent) or self._players.setdefault(agent, Player()),
            agent_reward(agent, reward),
        )
        player.total_reward += number
        player.reward = number if player.moves else 0.0
        self._paid += number
        return player

    def _end(self, agent: Any, observation: Any, info: Any, terminated: bool, truncated: bool) -> None:
        player = self._players.pop(agent)
        if observation is not None:  # a copy, since the next player's may come in the same array
            try:
                observation = copy.deepcopy(self._observed(agent, observation, info))
            except Exception as error:
                error.add_note(f"This was the final observation of {agent!r}, which has ended. observe gets those too.")
                raise
        elif player.moves and not terminated:
            fix = "Return its last observation, from which its value is bootstrapped, or terminate it."
            raise SchemaError(f"agent {agent!r} was truncated, and has no observation", fix, "step")
        end = Ended(
            self._index(agent),
            player.reward,
            terminated,
            truncated,
            observation,
            player.state,
            player.moves,
            player.total_reward,
        )
        self._ended.append(end)

    def cut_short(self, observation: Any, reward: float, outcome: dict[str, Any]) -> tuple[Any, ...]:
        """The result of a step after which the sampler truncates the game, for every player who is left."""
        env, observation = self.env, copy.deepcopy(observation)
        self._end(self._agent, *self._turn, False, True)
        for agent in env.agents:
            if agent != self._agent:
                self._pay(agent, env._cumulative_rewards[agent])  # which is what last() would give
                terminated = bool(env.terminations[agent])
                self._end(agent, env.observe(agent), env.infos[agent], terminated, not terminated)
        outcome = {**outcome, "ended": outcome["ended"] + self._ended}
        self._agent, self.mover = None, Player()
        return observation, reward + self._paid, False, True, outcome

    def _index(self, agent: Any) -> int:
        if (index := (self._settings.fixed or {}).get(agent)) is None:
            raise SchemaError(f"agent {agent!r} is not in possible_agents", "Add it there.", "observation")
        return index

    def choices(self) -> tuple[Any, Any, Any]:
        """For the random policy: the mover's space as it is stored, the space itself, and any `action_mask`."""
        if self._agent is None:
            return None, None, None
        masks = (part.get("action_mask") for part in self._turn if isinstance(part, Mapping))
        mask = next((mask for mask in masks if mask is not None), None)
        stored = self._stored_action_space(self._agent)
        return stored, next(iter(stored.spaces.values())) if self._settings.action_kinds else stored, mask
