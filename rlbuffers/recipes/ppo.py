"""Proximal policy optimisation, from top to bottom. It is the same for vectors and for graphs of any size.

A rollout may come from `sampler.stream()`, and so from the weights and input statistics of one update ago. Clipping
around that policy's log-probabilities would count the last update's move against this one. So the clipping is around
the policy as it is now, and each advantage is weighted by how much likelier its action has become. For a fresh rollout,
this is plain PPO.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import rlbuffers as rb
from rlbuffers.recipes.agent import Agent
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.settings import ClippingSettings, PpoSettings

_LARGEST_WEIGHT = 2.0


class Ppo(Learner):
    """PPO with a clipped objective and generalised advantage estimation. `Learner` has an example."""

    settings: PpoSettings

    def collect(self, sampler: rb.Sampler) -> rb.Rollout:
        # A stream leaves one rollout under way, and the next stream begins with it.
        return next(sampler.stream()) if self.settings.overlap else sampler.collect()

    def update(self, rollout: rb.Rollout, progress: float) -> Iterator[float]:
        agent, settings, samples = self.agent, self.settings, rollout.samples

        log_prob, value = self._log_probs_and_values(samples)
        advantage, target = rb.gae(
            samples.reward * settings.reward_scale,
            value,
            rollout.next_values(value, agent.value),
            samples.terminated,
            samples.truncated,
            settings.gamma,
            settings.lam,
        )
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        # After standardising, or the weights would turn the advantages' mean into a signal.
        advantage *= (log_prob - torch.from_numpy(samples.policy_info.log_prob)).exp().clamp(max=_LARGEST_WEIGHT)

        rows = (samples.observation, samples.action, log_prob, advantage, target)
        for batch in self._minibatches(rows, settings.minibatch, settings.epochs, self.generator, settings.bucket):
            yield self.gradient_step(ppo_loss(agent, settings, batch))

        # Only now, since `log_prob` assumes the old statistics.
        agent.update_normalization(samples.observation)

    @torch.no_grad()
    def _log_probs_and_values(self, samples: Any) -> tuple[Tensor, Tensor]:
        """Each [T, B], under the present weights."""
        shape = samples.reward.shape
        log_probs, values = torch.empty(shape), torch.empty(shape)
        rows = (samples.observation, samples.action, torch.arange(values.numel()).view(shape))
        size = 2 * self.settings.minibatch  # with no gradients to keep, this takes less memory than a step does
        for observation, action, places in self._minibatches(rows, size, epochs=1, seed=0, bucket=True):
            distribution, value = self.agent.distribution_and_value(observation)
            log_probs.put_(places.cpu(), distribution.log_prob(action).cpu())
            values.put_(places.cpu(), value.cpu())
        return log_probs, values

    def _minibatches(self, rows: tuple[Any, ...], size: int, epochs: int, seed: Any, bucket: bool) -> Iterator[Any]:
        """Of `rows`, whose first member is the observations. To `bucket` graphs by size saves padding."""
        sizes = self.agent.padded_sizes(rows[0]) if bucket else None
        buckets: dict[str, Any] = {} if sizes is None else {"cost": sizes, "budget": math.inf, "bucket": True}
        return rb.minibatches(rows, size, epochs, seed=seed, device=self.device, trim=True, **buckets)


def ppo_loss(agent: Agent, settings: ClippingSettings, batch: tuple[Any, ...]) -> Tensor:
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
