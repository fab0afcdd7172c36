"""Resetting and stepping one worker's environments, into the memory that it shares with the caller."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.interop.vector.infos import InfoPacker, freeze_part
from rlbuffers.interop.vector.mail import Switchboard, thaw
from rlbuffers.interop.vector.observations import Observations
from rlbuffers.sampling.envs.results import blame, checked_reward, explain_step_result, explaining_interface
from rlbuffers.sampling.seeds import ProcessSeeder, Seeds
from rlbuffers.sampling.workers.pulse import Activity, Pulse

# A step's infos, the infos and observations that ended episodes, the mailed observations, and the counts of crops.
Report = tuple[Any, Any, Any, Any, Any]

_CONTAINERS = (list, tuple, dict)  # which are true whatever they hold
_STEP_FIX = "Return (observation, reward, terminated, truncated, info), with one bool for each flag."


class Desk(NamedTuple):
    """What the caller and all of its workers share. The arrays are [B, ...]."""

    board: Switchboard
    patience: tuple[float, float]  # seconds of spinning, then of yielding the core, before a waiter sleeps
    observations: Observations
    actions: np.ndarray | None  # if one array can hold them
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    finals: np.ndarray | None  # for the last observations of episodes, in same-step mode, if they are plain arrays
    autoreset: str  # the name of Gymnasium's mode


class Stepper:
    """Resets and steps a worker's environments into the shared arrays. What does not go there is in the `Report`."""

    def __init__(self, envs: dict[int, Any], desk: Desk, pulse: Pulse, seeder: ProcessSeeder) -> None:
        self._envs, self._desk, self._pulse, self._seeder = envs, desk, pulse, seeder
        self._columns = range(min(envs), max(envs) + 1)
        self._own = slice(self._columns.start, self._columns.stop)
        self._crops: Counter[str] = Counter()
        self._write, self._mailed = desk.observations.writer(self._crops)
        self._infos, self._final_infos = InfoPacker(), InfoPacker()
        self._write_reward = native.array_writer(desk.rewards, lambda reward: np.array(checked_reward(reward)))
        self._flags: Any = desk.terminated.data, desk.truncated.data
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
            with blame(b), explaining_interface(env):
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
        write_reward, (terminated_at, truncated_at) = self._write_reward, self._flags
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
                    write_reward(b, 0.0)
                else:
                    observation, reward, terminated, truncated, info = step(action)
                    write_reward(b, reward)
                    if terminated or truncated:
                        if isinstance(terminated, _CONTAINERS) or isinstance(truncated, _CONTAINERS):
                            raise SchemaError(f"got the flags {terminated} and {truncated}", _STEP_FIX, "step")
                        terminated_at[b], truncated_at[b] = terminated, truncated
                        self._ended.append(b)
                        if same_step:
                            finals.append((b, self._keep_final(b, observation)))  # a reset may reuse its memory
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
        except BaseException as error:
            with blame(b), explaining_interface(self._envs[b]):
                explain_step_result(error)
                raise
        if waiting:
            self._infos.add_together(waiting)
        return self._report(finals)

    def _keep_final(self, b: int, observation: Any) -> Any:
        """None if it went into the shared array as it is, and otherwise a frozen copy."""
        shared = self._desk.finals
        if shared is not None and _is_array_of(observation, shared.dtype, shared.shape[1:]):
            shared[b] = observation
            return None
        return freeze_part(observation, "observation")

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


def _is_array_of(value: Any, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    return type(value) is np.ndarray and value.dtype == dtype and value.shape == shape
