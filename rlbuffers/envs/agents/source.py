"""The sources of PettingZoo's two kinds of environment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rlbuffers.envs.agents.turns import TurnBasedAdapter
from rlbuffers.envs.single import SingleEnvs
from rlbuffers.envs.source import BatchRecorder, Env, Observe, SavedCopy, Step
from rlbuffers.schema import Schema
from rlbuffers.workers.status import Activity, WorkerStatus


class _AgentEnvs(SingleEnvs):
    """Each is stepped as one single environment, through its adapter, which applies `observe` to each agent."""

    def __init__(self, envs: list[Env], columns: range, observe: Observe | None, status: WorkerStatus) -> None:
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


class ParallelEnvs(_AgentEnvs):
    def _cut_short(self, i: int, observation: Any, reward: Any, info: Any) -> tuple[Any, ...]:
        """The agents that would have gone on are truncated too."""
        info["truncated"] |= observation["mask"] & ~observation["first"]
        observation["mask"][:] = observation["first"][:] = False
        return observation, reward, False, True, info


class TurnBasedEnvs(_AgentEnvs):
    """Around each move, it exchanges the policy's `state` and `prev_*` for those of the player who moves next."""

    envs: list[TurnBasedAdapter]

    def compile_step(self, recorder: BatchRecorder, playing: list[int] | None = None) -> Step:  # type: ignore[override]
        step_envs, envs = super().compile_step(recorder, playing), self.envs
        places, lead = range(len(envs)) if playing is None else playing, recorder.observation_lead
        read_action, read_state, read_observation = map(recorder.reader, ("action", "state", "observation"))
        write_memory, clear_memory = recorder.write_memory, recorder.clear_memory
        # Whole episodes are put together again, so no move has to be carried from one rollout to the next.
        first_step, last_step = (0, recorder.length - 1) if playing is None else (None, None)

        def step(t: int) -> None:
            first_row = t * recorder.rows_per_step + recorder.first_row
            for i in places:
                row = first_row + i
                envs[i].before_move(row, read_action(row), read_state(row + lead), t == first_step)
            step_envs(t)
            for i in places:
                if (player := envs[i].mover).moves:
                    write_memory(i, first_row + i + lead, player.action, player.reward, player.state)
                else:
                    clear_memory(i, first_row + i + lead)
                if t == last_step:
                    envs[i].keep_open_moves(lambda row: read_observation(row)["values"])

        return step

    def _cut_short(self, i: int, observation: Any, reward: Any, info: Any) -> tuple[Any, ...]:
        return self.envs[i].cut_short(observation, reward, info)
