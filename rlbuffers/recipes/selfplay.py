"""Self-play in a turn-based game, from top to bottom: PPO against itself and a pool of its past selves.

A row of a rollout is one move, and `rollout.agents` follows each player from one of its moves to its next.

One network plays every seat, and sees only the mover's observation. `learner.steps` counts moves. A rollout's opponent
also takes over the games in progress, and the log's returns are the network's own. A player's last move of a rollout is
left out unless it ended the game, so keep `batch.T` well above the number of players. Where the mask is in the info,
`env.observe` can put it in the observation.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import rlbuffers as rb
from rlbuffers.recipes.agent import Agent, Observations, orthogonal_layer, output_layer
from rlbuffers.recipes.inputs import Inputs
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.ppo import ppo_loss
from rlbuffers.recipes.settings import SelfPlaySettings


class Player(Agent):
    """The moves and the value of whoever is to move. `observation.values.action_mask` marks the legal moves."""

    def __init__(self, inputs: Inputs, moves: int, hidden: int, layers: int) -> None:
        super().__init__()
        sizes = pairwise([inputs.size] + [hidden] * layers)
        self.body = nn.Sequential(*(part for size in sizes for part in (orthogonal_layer(*size), nn.ReLU())))
        self.inputs = inputs
        self.actor, self.critic = output_layer(hidden, moves), output_layer(hidden, 1)

    def distribution_and_value(self, observation: Observations) -> tuple[rb.Categorical, Tensor]:
        features = self.body(self.inputs(observation.values))
        return rb.Categorical(self.actor(features), observation.values.action_mask), self.critic(features)[:, 0]


class Match(Agent):
    """The sampler's policy. `opponent` has one seat in most environments, and `player` has all the other seats."""

    def __init__(self, player: Player, seats: int) -> None:
        super().__init__()
        self.player, self.opponent, self.seats = player, copy.deepcopy(player).requires_grad_(False), seats

    def is_opponent(self, seat: Any, env_id: Any) -> Any:
        """The opponent's seat goes round with the environments, and in one more the player meets only itself."""
        return seat == env_id % (self.seats + 1)

    def forward(self, step: rb.Step) -> rb.Decision:
        own, past = self.player(step), self.opponent(step)
        return rb.Decision(
            past.action.where(self.is_opponent(step.observation.player, step.env_id), own.action), own.info
        )


class AgainstRandom(nn.Module):
    """A policy in which `player` has seat `env_id % seats`, and the other seats make legal moves at random."""

    def __init__(self, player: Player, seats: int) -> None:
        super().__init__()
        self.player, self.seats = player, seats

    def forward(self, step: rb.Step) -> rb.Decision:
        own, legal = self.player(step), step.observation.values.action_mask
        random = rb.Categorical(torch.zeros_like(legal, dtype=torch.float32), legal).sample(step)
        return rb.Decision(own.action.where(step.observation.player == step.env_id % self.seats, random), own.info)


class SelfPlay(Learner):
    """Trains `agent.player` on its own moves. Each rollout has an opponent from `pool`, the player's latest copies."""

    agent: Match
    settings: SelfPlaySettings

    def __init__(self, sampler: rb.Sampler, agent: Match, settings: SelfPlaySettings) -> None:
        super().__init__(sampler, agent, settings)
        self.pool = [copy.deepcopy(agent.player.state_dict())]

    def returns(self, rollout: rb.Rollout) -> list[float]:
        episodes = rollout.agents.episodes
        return [own.total_reward for own in episodes if not self.agent.is_opponent(own.player, own.env_id)]

    def update(self, rollout: rb.Rollout, progress: float) -> Iterator[float]:
        agent, settings, samples, players = self.agent, self.settings, rollout.samples, rollout.agents

        # `gae` reads the rewards itself, so the values go to it in the rewards' own scale.
        value, scale = samples.policy_info.value, settings.reward_scale
        next_value = players.next_values(value, agent.player.value)
        advantage, target = players.gae(value / scale, next_value / scale, settings.gamma, settings.lam)

        # A move is closed if the player's next turn, or the game's end, lies within this rollout.
        mask = players.closed & ~agent.is_opponent(samples.observation.player, np.arange(value.shape[1]))
        if mask.any():
            advantage = (advantage - advantage[mask].mean()) / (advantage[mask].std() + 1e-8)
            rows = (samples.observation, samples.action, samples.policy_info.log_prob, advantage, target * scale)
            for batch in rb.minibatches(
                rows, settings.minibatch, settings.epochs, mask=mask, seed=self.generator, device=self.device
            ):
                yield self.gradient_step(ppo_loss(agent.player, settings, batch))

        agent.player.inputs.update_normalization(samples.observation.values)
        if self.steps // self.steps_per_iteration % settings.pool_every == 0:
            self.pool = [*self.pool, copy.deepcopy(agent.player.state_dict())][-settings.pool :]
        agent.opponent.load_state_dict(self.pool[self.generator.integers(len(self.pool))])

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "pool": self.pool}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.pool = list(state["pool"])
