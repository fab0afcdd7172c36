"""The source of single environments, which it steps one by one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rlbuffers.envs.copies import NotCopyable, freeze, thaw
from rlbuffers.envs.results import checked_reset, explain_step_result, explaining_interface, naming_env
from rlbuffers.envs.schemas import complete_schema
from rlbuffers.envs.source import Env, EnvFunction, EnvSource, Observe, Recorder, SavedCopy, Step
from rlbuffers.schema import Schema
from rlbuffers.workers.status import Activity, WorkerStatus

EnvStep = Callable[[Any], tuple[Any, ...]]  # an environment's `step`, or what stands in for it

_IDLE = object()  # in place of the next observation, where no episode follows


class SingleEnvs(EnvSource):
    """By default an environment is reset within the step that ends its episode.

    `autoreset` may also be Gymnasium's "NEXT_STEP", in which its next step is only the reset, or "DISABLED".
    """

    def __init__(
        self,
        envs: list[Env],
        columns: range,
        observe: Observe | None,
        status: WorkerStatus,
        autoreset: str = "SAME_STEP",
    ) -> None:
        self.envs, self.columns, self.staggers = envs, columns, [0] * len(envs)
        self.observations: list[Any] = [None] * len(envs)  # the latest of each, as it was stored
        self._observe, self._status, self._autoreset = observe, status, autoreset
        self.options = [None] * len(envs)
        self._awaiting_reset: set[int] = set()
        self._cut: list[int] = []
        self._early_reset: list[tuple[Any, Any]] = []
        # A compiled step reads this list. An environment that needs special care has a stand-in for its `step` here,
        # so that the others pay nothing for that.
        self._steps: list[EnvStep] = [self._step_of(i) for i in range(len(envs))]

    def compile_step(self, recorder: Recorder, playing: list[int] | None = None) -> Step:
        read_actions = recorder.action_reader([getattr(env, "action_space", None) for env in self.envs], playing)
        write_observation, write_reward, write_info = (
            recorder.write_observation,
            recorder.write_reward,
            recorder.write_info,
        )
        first_row, rows_per_step, lead = recorder.first_row, recorder.rows_per_step, recorder.observation_lead
        places, steps = range(len(self.envs)) if playing is None else playing, self._steps
        observe, observations, cut, finish_step = self._observe, self.observations, self._cut, recorder.finish_step
        end_episode = self._compile_episode_end(recorder, self._autoreset if playing is None else None)

        def step(t: int) -> None:
            actions, row, i = read_actions(t), t * rows_per_step + first_row, 0
            next_row = row + lead
            try:
                # The range comes first and ends the loop: an array's iterator ends by raising an IndexError.
                for i, action in zip(places, actions):  # noqa: B905
                    observation, reward, terminated, truncated, info = steps[i](action)
                    write_reward(i, reward)
                    if terminated or truncated:
                        observation = end_episode(i, row + i, observation, terminated, truncated, info)
                        if observation is _IDLE:
                            continue
                    else:
                        if write_info is not None:
                            write_info(row + i, info)
                        if observe is not None:
                            observation = observe(observation, info)
                    write_observation(next_row + i, observation)
                    observations[i] = observation
            except BaseException as error:
                with naming_env(self.columns[i]), explaining_interface(self.envs[i]):
                    explain_step_result(error, __name__)
                    raise
            finish_step(t, cut)
            if cut:
                cut.clear()

        return step

    def _compile_episode_end(self, recorder: Recorder, autoreset: str | None) -> Callable[..., Any]:
        observe, marking = self._observe, self._status.marking
        resets = [marking(env.reset, Activity.RESET, b) for b, env in zip(self.columns, self.envs, strict=True)]

        def end_episode(i: int, row: int, observation: Any, terminated: Any, truncated: Any, info: Any) -> Any:
            """Store the episode's last step, and return the observation for the next row."""
            recorder.write_last_info(row, info)
            if observe is not None:
                observation = observe(observation, info)
            recorder.write_end(row, observation, terminated, truncated)
            if autoreset == "SAME_STEP":
                observation, info = resets[i]() if self.options[i] is None else resets[i](**self._with_options(i, {}))
                recorder.write_reset_info(row, info)
                return observation if observe is None else observe(observation, info)
            if autoreset == "NEXT_STEP":
                self._awaiting_reset.add(i)
                self._steps[i] = lambda _: self._reset_as_a_step(i)
            return observation if autoreset else _IDLE

        return end_episode

    def _step_of(self, i: int) -> EnvStep:
        if i in self._awaiting_reset:
            return lambda _: self._reset_as_a_step(i)
        step = self._status.marking(self.envs[i].step, Activity.STEP, self.columns[i])
        return self._staggering(i, step) if self.staggers[i] else step

    def _reset_as_a_step(self, i: int) -> tuple[Any, ...]:
        self._awaiting_reset.discard(i)
        self._steps[i] = self._step_of(i)
        observation, info = self._status.marking(self.envs[i].reset, Activity.RESET, self.columns[i])()
        return observation, 0.0, False, False, info

    def _staggering(self, i: int, step: EnvStep) -> EnvStep:
        """`step`, which truncates whichever episode it is in when its stagger has run out."""

        def counting_down(action: Any) -> tuple[Any, ...]:
            observation, reward, terminated, truncated, info = step(action)
            self.staggers[i] -= 1
            if not self.staggers[i]:
                self._steps[i] = step
                if not (terminated or truncated):
                    self._cut.append(i)
                    return self._cut_short(i, observation, reward, info)
            return observation, reward, terminated, truncated, info

        return counting_down

    def _cut_short(self, i: int, observation: Any, reward: Any, info: Any) -> tuple[Any, ...]:
        """The result of a step after which this source truncates the episode."""
        return observation, reward, False, True, info

    def _look_up_steps(self) -> None:
        self._steps[:] = map(self._step_of, range(len(self.envs)))

    def complete_schema(
        self, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Sequence[int]
    ) -> dict[str, Schema]:
        def first_observation() -> Any:
            with self._inside(Activity.RESET, 0):
                self._early_reset = [self._reset_one(0, {"seed": seeds[0]})]
            return self._early_reset[0][0]

        with explaining_interface(self.envs[0]):
            return complete_schema(given, maxima, self.envs[0], first_observation if self._observe else None)

    def reset(self, recorder: Recorder, arguments: Mapping[int, Mapping[str, Any]], t: int = 0) -> None:
        first_row = t * recorder.rows_per_step + recorder.first_row
        for column, keywords in arguments.items():
            i = column - self.columns.start
            with self._inside(Activity.RESET, i):
                observation, info = self._early_reset.pop() if self._early_reset else self._reset_one(i, keywords)
                recorder.write_observation(first_row + i, observation)
                recorder.write_reset_info(first_row + i, info)
            self.observations[i] = observation
            self._awaiting_reset.discard(i)
            self._steps[i] = self._step_of(i)

    def _reset_one(self, i: int, keywords: Mapping[str, Any]) -> tuple[Any, Any]:
        observation, info = checked_reset(self.envs[i].reset(**self._with_options(i, keywords)))
        return observation if self._observe is None else self._observe(observation, info), info

    @contextlib.contextmanager
    def _inside(self, activity: Activity, i: int) -> Iterator[None]:
        self._status.mark(activity, self.columns[i])
        with naming_env(self.columns[i]), explaining_interface(self.envs[i]):
            yield
        self._status.mark(Activity.OTHER)

    def set_staggers(self, staggers: Mapping[int, int]) -> None:
        for column, steps in staggers.items():
            if steps != self.staggers[i := column - self.columns.start]:
                self.staggers[i] = steps
                self._steps[i] = self._step_of(i)

    def each(self, function: EnvFunction, only: Sequence[int] | None = None) -> dict[int, Any]:
        results = {}
        try:
            for column in self.columns if only is None else only:
                with naming_env(column):
                    results[column] = function(self.envs[column - self.columns.start], column)
        finally:
            self._look_up_steps()  # the function may have replaced one
        return results

    def save(self, generators: dict[range, list[Any]]) -> list[SavedCopy]:
        copies = []
        for column, env in zip(self.columns, self.envs, strict=True):
            self._status.mark(Activity.OTHER)
            try:
                copies.append(SavedCopy(freeze(env, generators.setdefault(range(column, column + 1), []))))
            except NotCopyable as error:
                copies.append(SavedCopy(None, str(error)))
        return copies

    def load(self, copies: Sequence[SavedCopy]) -> dict[int, str]:
        problems = {}
        for i, (column, (data, problem)) in enumerate(zip(self.columns, copies, strict=True)):
            self._status.mark(Activity.OTHER)
            try:
                if data is None:
                    raise NotCopyable(problem)
                replaced, self.envs[i] = self.envs[i], thaw(data, self.envs[i])
            except NotCopyable as error:
                problems[column] = str(error)
            else:
                with naming_env(column):
                    close_env(replaced)
        self._look_up_steps()
        return problems

    def close(self) -> None:
        self._steps.clear()
        with contextlib.ExitStack() as stack:  # which goes on to the others if one fails
            while self.envs:
                stack.callback(close_env, self.envs.pop())


def close_env(env: Env) -> None:
    getattr(env, "close", lambda: None)()
