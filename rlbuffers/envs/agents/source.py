"""The source of PettingZoo parallel environments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rlbuffers.envs.agents.parallel import ParallelEnvAdapter
from rlbuffers.envs.single import SingleEnvs
from rlbuffers.envs.source import Observe, SavedCopy
from rlbuffers.schema import Schema
from rlbuffers.workers.status import Activity, WorkerStatus


class ParallelEnvs(SingleEnvs):
    """Each is stepped as one single environment, through its adapter, which applies `observe` to each agent."""

    def __init__(
        self, envs: list[ParallelEnvAdapter], columns: range, observe: Observe | None, status: WorkerStatus
    ) -> None:
        super().__init__(envs, columns, None, status)
        self._observe_agent = observe

    def complete_schema(
        self, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Sequence[int]
    ) -> dict[str, Schema]:
        with self._inside(Activity.RESET, 0):
            return dict(self.envs[0].complete_schema(given, maxima, self._observe_agent, seeds[0]))

    def use_schema(self, schema: Mapping[str, Schema], clip_actions: bool) -> None:
        self._schema, self._clip_actions = schema, clip_actions
        for env in self.envs:
            env.configure(schema, self._observe_agent, clip_actions)

    def load(self, copies: Sequence[SavedCopy]) -> dict[int, str]:
        problems = super().load(copies)
        self.use_schema(self._schema, self._clip_actions)
        return problems

    def _cut_short(self, i: int, observation: Any, reward: Any, info: Any) -> tuple[Any, ...]:
        """The agents that would have gone on are truncated too."""
        info["truncated"] |= observation["mask"] & ~observation["first"]
        observation["mask"][:] = observation["first"][:] = False
        return observation, reward, False, True, info
