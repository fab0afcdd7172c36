"""A vector environment's part in a worker: some consecutive environments, stepped when the caller says so."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.core.errors import ConfigError, SchemaError, WorkerError
from rlbuffers.core.text import describe
from rlbuffers.interop.vector.infos import InfoPacker, freeze_part
from rlbuffers.interop.vector.mail import STEP, Switchboard, freeze, thaw
from rlbuffers.interop.vector.observations import Observations
from rlbuffers.sampling.envs.factories import Factory, make_new
from rlbuffers.sampling.envs.results import blame
from rlbuffers.sampling.seeds import ProcessSeeder, Seeds
from rlbuffers.sampling.workers.pulse import Activity, Pulse
from rlbuffers.schema.cast import to_numbers
from rlbuffers.schema.field import Site

_LOOK_AROUND = 0.25  # seconds between an idle worker's checks on the caller
_NAP = 0.02  # seconds between an idle worker's looks at its flag, where there is no way to be woken

# A step's infos, the infos and observations that ended episodes, the mailed observations, and the counts of crops.
Report = tuple[Any, Any, Any, Any, Any]


class Description(NamedTuple):
    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None


class Desk(NamedTuple):
    """What the caller and all of its workers share. The arrays are [B, ...]."""

    board: Switchboard
    patience: tuple[float, float]  # seconds of spinning, then of yielding the core, before a waiter sleeps
    observations: Observations
    actions: np.ndarray | None  # if one array can hold them
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    autoreset: str  # the name of Gymnasium's mode


class VectorHost:
    def __init__(
        self, index: int, columns: range, factories: Sequence[Factory], pulse: Pulse, seeder: ProcessSeeder
    ) -> None:
        self._index, self._columns, self._factories, self._pulse, self._seeder = (
            index,
            columns,
            factories,
            pulse,
            seeder,
        )
        self._envs: dict[int, Any] = {}

    def make(self) -> list[Description]:
        self._seeder.catch_up()
        taken: list[Any] = []
        for column in self._columns:
            self._pulse.mark(Activity.CONSTRUCTOR, column)
            with blame(column):
                self._envs[column] = env = make_new(self._factories[column], taken)
                if hasattr(env, "single_action_space") or not all(
                    hasattr(getattr(env, name, None), "np_random") for name in ("observation_space", "action_space")
                ):
                    raise ConfigError(
                        "Each of env_fns must return one environment whose observation_space and action_space are "
                        f"Gymnasium spaces, got {describe(env)}."
                    )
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


class Stepper:
    """Resets and steps a worker's environments into the shared arrays. What does not go there is in the `Report`."""

    def __init__(self, envs: dict[int, Any], desk: Desk, pulse: Pulse, seeder: ProcessSeeder) -> None:
        self._envs, self._desk, self._pulse, self._seeder = envs, desk, pulse, seeder
        self._columns = range(min(envs), max(envs) + 1)
        self._own = slice(self._columns.start, self._columns.stop)
        self._crops: Counter[str] = Counter()
        self._write, self._mailed = desk.observations.writer(self._crops)
        self._infos, self._final_infos = InfoPacker(), InfoPacker()
        self._views: Any = desk.rewards.data, desk.terminated.data, desk.truncated.data
        self._ended: list[int] = []  # in the last step, and not reset by the caller since
        self._latest: dict[int, Any] = {}
        self.look_up_methods()

    def look_up_methods(self) -> None:
        """Again whenever the caller may have replaced one."""
        marking = self._pulse.marking
        self._steps = [marking(env.step, Activity.STEP, b) for b, env in self._envs.items()]
        self._resets = {b: marking(env.reset, Activity.RESET, b) for b, env in self._envs.items()}

    def reset(self, arguments: dict[int, Any], seed: int | None) -> Report | None:
        """Reset the environments that have frozen `arguments`. `seed` is for the process-wide generators."""
        if seed is not None:
            self._seeder.seed(Seeds(seed).process(self._columns.start))
        for b, env in self._envs.items():
            with blame(b):
                if b not in arguments:
                    # With copy=False the caller may have written over it. Its crops have been counted.
                    counted = self._crops.copy()
                    self._write(b, self._latest[b])
                    self._crops.clear()
                    self._crops.update(counted)
                    continue
                self._pulse.mark(Activity.RESET, b)
                result = env.reset(**thaw(arguments[b]))
                if not (isinstance(result, tuple | list) and len(result) == 2):
                    raise SchemaError(f"returned {describe(result)}", "Return (observation, info).", "reset")
                self._latest[b], info = result
                self._write(b, self._latest[b])
                if info:
                    self._infos.add(b, info)
                self._desk.terminated[b] = self._desk.truncated[b] = False
        self._ended = [b for b in self._ended if b not in arguments]
        return self._report([])

    def step(self, actions: Iterable[Any]) -> Report | None:
        rewards, terminated_at, truncated_at = self._views
        write, add_info, resets, latest = self._write, self._infos.add, self._resets, self._latest
        before, same_step = self._ended, self._desk.autoreset == "SAME_STEP"
        due = set(before) if before and self._desk.autoreset == "NEXT_STEP" else ()
        # Between two steps the caches are cold, so infos wait for the end of the loop. That is safe for numbers only.
        waiting: dict[int, Any] = {}
        may_wait = dict if self._infos.only_numbers else None
        for b in before:
            terminated_at[b] = truncated_at[b] = False
        self._ended, finals, b = [], [], self._columns.start
        try:
            # The range comes first and ends the loop: an array's iterator ends by raising an IndexError.
            for b, step, action in zip(self._columns, self._steps, actions):  # noqa: B905
                if b in due:
                    observation, info = resets[b]()
                    rewards[b] = 0.0
                else:
                    observation, reward, terminated, truncated, info = step(action)
                    try:
                        rewards[b] = reward
                    except (TypeError, ValueError):
                        rewards[b] = _fit_reward(reward)
                    if terminated or truncated:
                        if isinstance(terminated, _CONTAINERS) or isinstance(truncated, _CONTAINERS):
                            raise SchemaError(f"got the flags {terminated} and {truncated}", _STEP_FIX, "step")
                        terminated_at[b], truncated_at[b] = terminated, truncated
                        self._ended.append(b)
                        if same_step:
                            finals.append((b, freeze_part(observation, "observation")))  # a reset may reuse it
                            if info:
                                self._final_infos.add(b, info)
                            observation, info = resets[b]()
                write(b, observation)
                latest[b] = observation
                if info:
                    if type(info) is may_wait:
                        waiting[b] = info.copy()
                    else:
                        add_info(b, info)
        except (Exception, SystemExit) as error:
            with blame(b):
                in_the_loop = error.__traceback__ is not None and error.__traceback__.tb_next is None
                if in_the_loop and any(words in str(error) for words in ("unpack", "truth value")):
                    problem = f"its result cannot be read: {str(error).split('.')[0]}"
                    raise SchemaError(problem, _STEP_FIX, "step") from error
                raise
        if waiting:
            self._infos.add_together(waiting)
        return self._report(finals)

    def _report(self, finals: list[Any]) -> Report | None:
        infos, mailed, crops = self._infos.flush(), None, None
        if self._mailed:
            mailed = freeze_part([values[self._own] for values in self._mailed], "observation")
        if self._crops:
            crops = dict(self._crops)
            self._crops.clear()
        if not (infos or finals or mailed or crops):
            return None
        return infos, self._final_infos.flush() if finals else (), finals, mailed, crops


_CONTAINERS = (list, tuple, dict)  # which are true whatever they hold
_STEP_FIX = "Return (observation, reward, terminated, truncated, info), with one bool for each flag."


def _fit_reward(reward: Any) -> float:
    site = Site("reward")
    array = np.zeros(0) if reward is None else to_numbers(reward, site)
    if array.size != 1 or array.dtype.kind == "c":
        raise site.error(f"got {describe(reward)}", "Return one real number; further signals go in the info.")
    return float(array.item())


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
