"""`StepWorker`: what runs beside some of a vector environment's environments, in a worker process."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import Space

from rlbuffers.core.errors import ConfigError, WorkerError
from rlbuffers.core.text import describe
from rlbuffers.envs.factories import CallersRegistry, Factory
from rlbuffers.envs.opening import EnvMaker
from rlbuffers.envs.results import explaining_interface, naming_env
from rlbuffers.envs.rewards import returned_shape
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.single import SingleEnvs, close_env
from rlbuffers.envs.source import Env
from rlbuffers.interop.vector.pickling import Pickled, pickle_result, unpickle
from rlbuffers.interop.vector.recorder import StepBuffers, StepRecorder, StepReply
from rlbuffers.workers.status import Activity
from rlbuffers.workers.worker import WorkerContext


class EnvDescription(NamedTuple):
    observation_space: Space
    action_space: Space
    metadata: dict[str, Any]
    render_mode: str | None


class Outcome(NamedTuple):
    """A result, or else an exception that leaves the worker sound and that the caller raises with its own type."""

    result: Any = None
    error: Pickled | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise unpickle(self.error)
        return self.result


class StepWorker:
    """The environments of some consecutive `columns`, with a factory for each. `autoreset` names Gymnasium's mode."""

    def __init__(
        self,
        index: int,
        factories: Sequence[Factory],
        columns: range,
        autoreset: str,
        registry: CallersRegistry | None,  # which has done its work by arriving
        context: WorkerContext,
    ) -> None:
        self._columns, self._same_step, self._generators = columns, autoreset == "SAME_STEP", context.generators
        self._index = index  # among the pool's workers
        maker, envs = EnvMaker(factories, context.status), []
        with contextlib.ExitStack() as on_failure:
            for i, column in enumerate(columns):
                context.status.mark(Activity.CONSTRUCTOR, column)
                with naming_env(column):
                    envs.append(env := maker.make(i))
                    on_failure.callback(close_env, env)
                    with explaining_interface(env):
                        _check_spaces(env)
            on_failure.pop_all()
        context.status.mark(Activity.OTHER)
        self._source = SingleEnvs(envs, columns, None, context.status, autoreset)

    def describe(self) -> list[EnvDescription]:
        return [
            EnvDescription(
                env.observation_space, env.action_space, getattr(env, "metadata", {}), getattr(env, "render_mode", None)
            )
            for env in self._source.envs
        ]

    def reward_shape(self) -> tuple[int, ...]:
        return returned_shape(self._source.envs[0])

    def attach(self, buffers: StepBuffers) -> None:
        self._heap = buffers.observations.heap  # every step and reset writes all of this worker's observations anew
        if self._heap:
            self._heap.claim(self._index)
        own = slice(self._columns.start, self._columns.stop)
        self._shared_actions: Any = None if buffers.actions is None else buffers.actions[own]
        self._recorder = StepRecorder(buffers, self._columns, self._same_step)
        self._step = self._source.compile_step(self._recorder)

    def reset(self, arguments: Mapping[int, Pickled], seed: int | None) -> StepReply | None:
        """Reset the columns that have keyword `arguments`. `seed` is for the process-wide generators."""
        if seed is not None and self._generators:
            self._generators.seed(Seeds(seed).process(self._columns.start))
        if self._heap:
            self._heap.rewind()
        for column, latest in zip(self._columns, self._source.observations, strict=True):
            if column in arguments:
                self._source.reset(self._recorder, {column: unpickle(arguments[column])})
                self._recorder.clear_flags(column)
            else:  # with copy=False, the caller may have written over it
                with naming_env(column):
                    self._recorder.write_again(column, latest)
        return self._recorder.take_reply()

    def step(self, actions: Pickled | None = None) -> StepReply | None:
        """Without `actions`, they are in the shared memory. They are copied, since an environment may keep its own."""
        self._recorder.start_step(self._shared_actions.copy() if actions is None else unpickle(actions))
        if self._heap:
            self._heap.rewind()
        self._step(0)
        return self._recorder.take_reply()

    def each(self, pickled_function: Pickled, columns: Sequence[int]) -> Outcome:
        """The pickled result of `function(env, column)` for each of `columns`, which may repeat."""

        def apply() -> list[Pickled]:
            function, results = unpickle(pickled_function), list[Pickled]()

            def keep_result(env: Env, column: int) -> None:
                results.append(pickle_result(function(env, column), "the result"))

            self._source.each(keep_result, columns)
            return results

        outcome = _attempt(apply)
        self._step = self._source.compile_step(self._recorder)  # the function may have replaced a method
        return outcome

    def close_envs(self) -> Outcome:
        return _attempt(self.close)

    def close(self) -> None:
        self._source.close()


def _check_spaces(env: Env) -> None:
    if hasattr(env, "single_action_space") or not all(
        hasattr(getattr(env, name, None), "np_random") for name in ("observation_space", "action_space")
    ):
        raise ConfigError(
            "Each of env_fns must return one environment whose observation_space and action_space are "
            f"Gymnasium spaces, got {describe(env)}."
        )
    if type(env.observation_space).__module__.startswith("gym."):
        raise ConfigError(
            "This environment has the spaces of the old gym package, and rlbuffers needs Gymnasium's. Convert it with "
            "the shimmy package: shimmy.GymV21CompatibilityV0(env=env), or GymV26CompatibilityV0 from gym 0.26 on."
        )


def _attempt(function: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(function())
    except Exception as error:
        trace = "".join(traceback.format_exception(error)).rstrip()
        error.add_note(f"\nIn a worker:\n{trace}")
        with contextlib.suppress(Exception):  # not every exception can be pickled and unpickled
            unpickle(pickled := pickle_result(error, "the error"))
            return Outcome(error=pickled)
        stand_in = WorkerError(f"An environment raised {type(error).__name__}: {error}\n\n{trace}")
        return Outcome(error=pickle_result(stand_in, "the error"))
