"""Proximal policy optimisation, from top to bottom. It is the same for vectors and for graphs of any size."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from rlbuffers.buffers.rollout import Episode
from rlbuffers.buffers.tensors import device_of
from rlbuffers.learning.advantages import gae
from rlbuffers.learning.minibatches import minibatches
from rlbuffers.recipes.agent import Agent
from rlbuffers.recipes.settings import PpoSettings
from rlbuffers.sampling.sampler import Sampler


def ppo(sampler: Sampler, agent: Agent, settings: PpoSettings) -> Iterator[list[Episode]]:
    """Train `agent`, which is the sampler's policy. After each rollout's update, yield the episodes that it ended."""
    optimizer = torch.optim.Adam(agent.parameters(), settings.learning_rate, eps=1e-5, fused=True)
    shuffler, device = np.random.default_rng(sampler.seed), device_of(agent)

    for done in range(0, settings.steps, sampler.spec.size):
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - done / settings.steps)
        rollout = sampler.collect()
        samples = rollout.samples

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

        rows = (rollout.inputs(), samples.action, samples.policy_info.log_prob, advantage, target)
        batches = minibatches(rows, settings.minibatch, settings.epochs, seed=shuffler, device=device, trim=True)
        for step, action, old_log_prob, advantage, target in batches:
            distribution, value = agent.assess(step.observation)
            ratio = (distribution.log_prob(action) - old_log_prob).exp()
            clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
            loss = (
                -torch.min(ratio * advantage, clipped * advantage).mean()
                + settings.value_weight * (value - target).square().mean()
                - settings.entropy_weight * distribution.entropy().mean()
            )
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(agent.parameters(), settings.max_grad_norm, foreach=True)
            optimizer.step()

        agent.adapt(samples.observation)  # only now, since the old log-probabilities assume the old statistics
        yield rollout.episodes
