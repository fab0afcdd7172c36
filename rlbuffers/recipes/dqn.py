"""Double DQN with n-step returns and prioritised replay, from top to bottom."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.errors import ConfigError, NotEnoughData
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.mlp import QAgent
from rlbuffers.recipes.settings import DqnSettings
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.selectors import Prioritized
from rlbuffers.replay.views import Transitions
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.schema import Schema


class Dqn(Learner):
    """Double DQN on a prioritised replay. A resumed run passes its saved `replay`; by default a new one is made."""

    agent: QAgent
    settings: DqnSettings

    def __init__(self, sampler: Sampler, agent: QAgent, settings: DqnSettings, replay: Replay | None = None) -> None:
        super().__init__(sampler, agent, settings)
        self.target = copy.deepcopy(self.agent).requires_grad_(False)
        self.updates = 0
        if settings.capacity < (min_capacity := 2 * sampler.spec.B * (settings.n_step + 1)):
            raise ConfigError(
                f"learner.capacity must be at least {min_capacity}, or steps leave before they can be drawn."
            )
        self.replay = new_replay(sampler.schema, settings, seed=sampler.seed) if replay is None else replay

    def update(self, rollout: Rollout, progress: float) -> Iterator[float]:
        agent, settings, replay = self.agent, self.settings, self.replay
        replay.extend(rollout)
        agent.update_normalization(rollout.samples.observation)
        if self.steps < settings.warmup:
            return
        decayed = min(progress / settings.exploration, 1) if settings.exploration else 1
        agent.epsilon.fill_(1 + decayed * (settings.epsilon - 1))
        replay.selector.beta = settings.beta + progress * (1 - settings.beta)

        for _ in range(settings.updates):
            if self.updates % settings.target_every == 0:
                self.target.load_state_dict(agent.state_dict())
            try:
                sample = replay.sample(settings.minibatch)
            except NotEnoughData:  # no episode has n steps yet
                return
            loss, priorities = double_q_step(self, self.target, *to_torch((sample.data, sample.weights), self.device))
            replay.update_priorities(sample.keys, priorities)
            self.updates += 1
            yield loss

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "target": self.target.state_dict(), "updates": self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.target.load_state_dict(state["target"])
        self.updates = int(state["updates"])


def new_replay(schema: Mapping[str, Schema], settings: DqnSettings, **options: Any) -> Replay:
    """A prioritised replay of n-step transitions, for a sampler's `schema`. `options` go to `Replay`."""
    return Replay(
        {part: schema[part] for part in ("observation", "action")},
        settings.capacity,
        view=Transitions(settings.n_step, settings.gamma),
        selector=Prioritized(settings.alpha, settings.beta),
        **options,
    )


def double_q_step(learner: Learner, target: QAgent, batch: Any, weights: torch.Tensor) -> tuple[float, torch.Tensor]:
    """One gradient step on a batch of transitions. The result is the loss, and each row's new priority."""
    agent = learner.agent
    with torch.no_grad():
        best_action = agent.q_values(batch.next_observation).argmax(1, keepdim=True)
        next_value = target.q_values(batch.next_observation).gather(1, best_action)[:, 0]
        # The discount is 0 after a termination, and a truncated episode goes on from its final observation.
        td_target = batch.reward * learner.settings.reward_scale + batch.discount * next_value
    value = agent.q_values(batch.observation).gather(1, batch.action.long()[:, None] - agent.start)[:, 0]
    errors = torch.nn.functional.huber_loss(value, td_target, reduction="none")
    # The weights are scaled by the largest in the table, which would shrink the step as priorities spread.
    return learner.gradient_step((weights * errors).sum() / weights.sum()), (value.detach() - td_target).abs()
