"""What the recipes have in common: the optimizer, the counters, and the state that a checkpoint keeps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.buffers.tensors import device_of
from rlbuffers.core.errors import RLBuffersError
from rlbuffers.recipes.adam import Adam
from rlbuffers.recipes.agent import Agent
from rlbuffers.recipes.settings import LearnerSettings
from rlbuffers.sampling.sampler import Sampler


class Learner:
    """Trains `agent`, which is the sampler's policy. A subclass supplies `update`, and the caller owns the loop.

    Args:
        sampler: Gives the seed, and the number of steps in each rollout.
        agent: The network to train.
        settings: The algorithm's settings.

    >>> import gymnasium, rlbuffers as rb
    >>> from rlbuffers.recipes import matching, ppo, settings
    >>> env = gymnasium.make("CartPole-v1")
    >>> with rb.SerialSampler("CartPole-v1", None, rb.BatchSpec(T=8, B=2)) as probe:
    ...     agent = matching.make_agent(probe.schema, env.observation_space, env.action_space)
    >>> with rb.SerialSampler("CartPole-v1", agent, rb.BatchSpec(T=8, B=2)) as sampler:
    ...     learner = ppo.Ppo(sampler, agent, settings.PpoSettings(steps=32))
    ...     while not learner.finished:
    ...         losses = list(learner.learn(sampler.collect()))
    >>> learner.steps
    32
    """

    replay: Any = None  # the algorithm's `Replay`, if it has any. It is saved by `replay.save`, not in `state_dict`
    log_interval = 1  # the fewest steps between two rows of a run's log

    def __init__(self, sampler: Sampler, agent: Agent, settings: LearnerSettings) -> None:
        self.agent: Any = agent
        self.settings: Any = settings
        self.device = device_of(agent)
        self.optimizer = Adam(agent.parameters(), settings.learning_rate)
        self.generator = np.random.default_rng(sampler.seed)
        self.steps = 0
        self.steps_per_iteration = sampler.spec.size

    @property
    def finished(self) -> bool:
        return self.steps >= self.settings.steps

    def collect(self, sampler: Sampler) -> Rollout:
        """The next rollout to learn from."""
        return sampler.collect()

    def steps_in(self, rollout: Rollout) -> int:
        """What learning from a rollout adds to `steps`."""
        return self.steps_per_iteration

    def returns(self, rollout: Rollout) -> list[float]:
        """The returns that show the training's progress, of the episodes that ended in a rollout."""
        return [episode.total_reward for episode in rollout.episodes]

    def learn(self, rollout: Rollout) -> Iterator[float]:
        """Learn from one rollout, and yield the loss after each gradient step. The caller may stop early."""
        progress = self.steps / self.settings.steps
        self.steps += self.steps_in(rollout)
        self.optimizer.lr = self.settings.learning_rate * (1 - progress)
        return self.update(rollout, progress)

    def update(self, rollout: Rollout, progress: float) -> Iterator[float]:
        """The algorithm. `progress` runs from 0 to 1 over the training."""
        raise NotImplementedError

    def gradient_step(self, loss: torch.Tensor) -> float:
        """One optimizer step on `loss`. A gradient that is not finite raises before it reaches the weights."""
        # For a small network, zero_grad and clip_grad_norm_ spend a seventh of the step on their own bookkeeping.
        weights = self.optimizer.weights
        for weight in weights:
            weight.grad = None
        loss.backward()
        gradients = [gradient for weight in weights if (gradient := weight.grad) is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if not math.isfinite(size := norm.item()):
            raise RLBuffersError(
                f"The gradient is not finite at step {self.steps:,}, where the loss is {loss.item():g}. "
                "Look for NaN or huge observations and rewards, or lower learner.learning_rate."
            )
        self.optimizer.step(norm / self.settings.max_grad_norm if size > self.settings.max_grad_norm else None)
        return loss.item()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only, which `torch.load(weights_only=True)` reads."""
        return {
            "agent": self.agent.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "generator": self.generator.bit_generator.state,
            "steps": self.steps,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.bit_generator.state = state["generator"]
        self.steps = int(state["steps"])
