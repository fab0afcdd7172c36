"""Proximal policy optimisation, from top to bottom. It is the same for vectors and for graphs of any size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.learning.advantages import gae
from rlbuffers.learning.minibatches import minibatches
from rlbuffers.recipes.agent import Agent
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.settings import PpoSettings


class Ppo(Learner):
    """PPO with a clipped objective and generalised advantage estimation. `Learner` has an example."""

    settings: PpoSettings

    def update(self, rollout: Rollout, progress: float) -> Iterator[float]:
        agent, settings, samples = self.agent, self.settings, rollout.samples

        value = samples.policy_info.value
        advantage, target = gae(
            samples.reward * settings.reward_scale,
            value,
            rollout.next_values(value, agent.value),
            samples.terminated,
            samples.truncated,
            settings.gamma,
            settings.lam,
        )
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        rows = (samples.observation, samples.action, samples.policy_info.log_prob, advantage, target)
        for batch in minibatches(
            rows, settings.minibatch, settings.epochs, seed=self.generator, device=self.device, trim=True
        ):
            yield self.gradient_step(ppo_loss(agent, settings, batch))

        # Only now, since the old log-probabilities assume the old statistics.
        agent.update_normalization(samples.observation)


def ppo_loss(agent: Agent, settings: PpoSettings, batch: tuple[Any, ...]) -> torch.Tensor:
    """The clipped objective of a minibatch, with the value's error and the entropy."""
    observation, action, old_log_prob, advantage, target = batch
    distribution, value = agent.distribution_and_value(observation)
    ratio = (distribution.log_prob(action) - old_log_prob).exp()
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
    return (
        -torch.min(ratio * advantage, clipped * advantage).mean()
        + settings.value_weight * torch.nn.functional.mse_loss(value, target)
        - settings.entropy_weight * distribution.entropy().mean()
    )
