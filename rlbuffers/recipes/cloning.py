"""Behaviour cloning, from top to bottom: make a dataset's actions likely. It is the same for every kind of action."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.errors import ConfigError
from rlbuffers.recipes.agent import Agent
from rlbuffers.recipes.demonstrations import Demonstrations
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.settings import CloningSettings
from rlbuffers.sampling.sampler import Sampler


class Cloning(Learner):
    """Learns from `demonstrations` alone, and `steps` counts the steps drawn from them. Rollouts only measure play.

    The whole dataset is first checked against the environment, which refuses other fields or shapes, values that are
    not finite or not in their `Discrete`, and a `Box` that most steps lie outside. Two environments with the same
    spaces cannot be told apart.
    """

    settings: CloningSettings

    def __init__(
        self, sampler: Sampler, agent: Agent, settings: CloningSettings, demonstrations: Demonstrations
    ) -> None:
        super().__init__(sampler, agent, settings)
        self.demonstrations = demonstrations
        self.steps_per_iteration = settings.updates * settings.minibatch
        for chunk in demonstrations.chunks():
            agent.update_normalization(chunk[None].observation)

    def update(self, rollout: Rollout, progress: float) -> Iterator[float]:
        for _ in range(self.settings.updates):
            batch = to_torch(self.demonstrations.sample(self.settings.minibatch, self.generator), self.device)
            distribution, _ = self.agent.distribution_and_value(batch.observation)
            yield self.gradient_step(-distribution.log_prob(batch.action).mean())

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dataset": self.demonstrations.digest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["dataset"] != self.demonstrations.digest:
            raise ConfigError(
                f"learner.dataset: {self.settings.dataset} no longer holds the steps that this run began with. "
                "Name those with --set learner.dataset=PATH, or start a new run."
            )
        super().load_state_dict(state)
