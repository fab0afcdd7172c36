"""A vector environment's part in a worker: some consecutive environments, stepped when the caller says so."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.core.errors import ConfigError, WorkerError
from rlbuffers.core.text import describe
from rlbuffers.interop.vector.infos import freeze_part
from rlbuffers.interop.vector.mail import STEP, freeze, thaw
from rlbuffers.interop.vector.stepper import Desk, Stepper
from rlbuffers.sampling.envs.factories import Factory, make_new
from rlbuffers.sampling.envs.results import blame, explaining_interface
from rlbuffers.sampling.seeds import ProcessSeeder
from rlbuffers.sampling.workers.pulse import Activity, Pulse

_LOOK_AROUND = 0.25  # seconds between an idle worker's checks on the caller
_NAP = 0.02  # seconds between an idle worker's looks at its flag, where there is no way to be woken


class Description(NamedTuple):
    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None


class VectorHost:
    def __init__(
        self, index: int, columns: range, factories: Sequence[Factory], pulse: Pulse, seeder: ProcessSeeder
    ) -> None:
        self._index, self._columns, self._factories = index, columns, factories
        self._pulse, self._seeder = pulse, seeder
        self._envs: dict[int, Any] = {}

    def make(self) -> list[Description]:
        self._seeder.catch_up()
        taken: list[Any] = []
        for column in self._columns:
            self._pulse.mark(Activity.CONSTRUCTOR, column)
            with blame(column):
                self._envs[column] = env = make_new(self._factories[column], taken)
                with explaining_interface(env):
                    _check_spaces(env)
        self._pulse.mark(Activity.CHORE)
        self._seeder.catch_up()
        return [
            Description(
                env.observation_space, env.action_space, getattr(env, "metadata", {}), getattr(env, "render_mode", None)
            )
            for env in self._envs.values()
        ]

    def serve(self, desk: Desk) -> None:
        """Carry out orders until the board is halted. An exception in a reset or a step ends this for good."""
        board, own, mark = desk.board, slice(self._index, self._index + 1), self._pulse.mark
        go, done, bell, orders, replies = board.go[own], board.done[own], board.bell, board.orders, board.replies
        take, put, go_at, stop_at = orders[self._index].take, replies[self._index].put, go[0].data, board.stop[0].data
        wait, post, (spin, give_way), waiting = native.wait, native.post, desk.patience, int(Activity.WAITING)
        stepper = Stepper(self._envs, desk, self._pulse, self._seeder)
        actions = None if desk.actions is None else desk.actions[self._columns.start : self._columns.stop]
        chores: dict[str, Callable[..., Any]] = {
            "step": lambda frozen: stepper.step(thaw(frozen)),
            "reset": stepper.reset,
            "each": partial(self._each, stepper),
            "close": lambda: _attempt(self.close),
        }
        while True:
            post(done, 1)
            post(bell, 1)
            mark(waiting)
            if not wait(go, 1, spin, give_way, _LOOK_AROUND) and not _idle(go):
                return
            signal = go_at[0]
            post(go, 0)
            if stop_at[0]:
                return
            if signal == STEP and actions is not None:
                put(stepper.step(actions.copy()))  # an environment may keep its action
            else:
                mark(Activity.CHORE)
                name, *arguments = take()
                put(chores[name](*arguments))

    def _each(self, stepper: Stepper, function: Any, columns: list[int]) -> tuple[bool, Any]:
        def results() -> list[Any]:
            apply, found = thaw(function), []
            for column in columns:
                with blame(column):
                    found.append(freeze_part(apply(self._envs[column], column), "the result"))
            return found

        outcome = _attempt(results)
        stepper.look_up_methods()
        return outcome

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # which goes on to the others if one fails
            while self._envs:
                stack.callback(getattr(self._envs.popitem()[1], "close", lambda: None))


def _check_spaces(env: Any) -> None:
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


def _idle(go: np.ndarray) -> bool:
    """Sleep until `go` is raised. False if the caller is gone."""
    caller = multiprocessing.parent_process()
    while not native.wait(go, 1, 0.0, 0.0, _LOOK_AROUND if native.ENABLED else 0.0):
        if caller is not None and not caller.is_alive():
            return False
        if not native.ENABLED:
            time.sleep(_NAP)
    return True


def _attempt(function: Callable[[], Any]) -> tuple[bool, Any]:
    """True and the result, or False and the frozen exception: the caller's code may expect its very type."""
    try:
        return True, function()
    except Exception as error:
        trace = "".join(traceback.format_exception(error)).rstrip()
        error.add_note(f"\nIn a worker:\n{trace}")
        with contextlib.suppress(Exception):
            thaw(frozen := freeze(error))
            return False, frozen
        return False, freeze(WorkerError(f"An environment raised {type(error).__name__}: {error}\n\n{trace}"))
