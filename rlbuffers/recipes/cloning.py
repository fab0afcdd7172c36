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
    """It learns nothing from the rollouts, which only show how well it plays. `steps` counts the dataset's."""

    settings: CloningSettings

    def __init__(self, sampler: Sampler, agent: Agent, settings: CloningSettings, shown: Demonstrations) -> None:
        super().__init__(sampler, agent, settings)
        self.shown, self.steps_each = shown, settings.updates * settings.minibatch
        for part in shown.parts():
            agent.adapt(part[None].observation)

    def update(self, rollout: Rollout, progress: float) -> Iterator[float]:
        for _ in range(self.settings.updates):
            batch = to_torch(self.shown.draw(self.settings.minibatch, self.generator), self.device)
            distribution, _ = self.agent.assess(batch.observation)
            yield self.descend(-distribution.log_prob(batch.action).mean())

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dataset": self.shown.digest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["dataset"] != self.shown.digest:
            raise ConfigError(
                f"learner.dataset: {self.settings.dataset} no longer holds the steps that this run began with. "
                "Name those with --set learner.dataset=PATH, or start a new run."
            )
        super().load_state_dict(state)
