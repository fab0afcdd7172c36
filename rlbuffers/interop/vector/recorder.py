"""The memory that a vector environment shares with its workers, and the `Recorder` that writes a step into it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate
from rlbuffers.core.errors import SchemaError
from rlbuffers.envs.results import fitted_reward
from rlbuffers.interop.vector.infos import Info, InfoBlock, InfoPacker
from rlbuffers.interop.vector.observations import ObservationBatch
from rlbuffers.interop.vector.pickling import Pickled, pickle_result
from rlbuffers.schema import Array

# What a worker's step or reset gives beyond the shared memory. A plain tuple is the quickest to pickle.
StepReply: TypeAlias = tuple[
    list[InfoBlock],  # the infos
    Sequence[InfoBlock],  # the infos of the steps that ended episodes, in same-step mode
    Sequence[tuple[int, Pickled | None]],  # their columns, and their observations unless these are in shared memory
    Pickled | None,  # the parts of the observations that are not in shared memory
    dict[str, int] | None,  # the counts of crops
]

_ARRAY_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_FLAGS_FIX = "Return (observation, reward, terminated, truncated, info), with one bool for each flag."


class StepBuffers(NamedTuple):
    """The current step of all environments. The arrays are [B, ...]."""

    observations: ObservationBatch
    actions: np.ndarray | None  # if one array can hold them
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: np.ndarray | None  # in same-step mode, if one array can hold them

    @staticmethod
    def create(
        observations: ObservationBatch, action_space: Space, count: int, same_step: bool, reward_shape: tuple[int, ...]
    ) -> StepBuffers:
        is_array = isinstance(action_space, _ARRAY_SPACES)
        action = Array(action_space.shape or (), np.dtype(action_space.dtype)) if is_array else None
        flag, final = Array((), "bool"), observations.array_field if same_step else None
        reward = Array(reward_shape, "float64")
        return StepBuffers(observations, *allocate((action, reward, flag, flag, final), count, shared=True))


class StepRecorder:
    """Records one worker's `columns` by Gymnasium's conventions. There is only one step, so a row is a column."""

    rows_per_step = observation_lead = 0

    def __init__(self, buffers: StepBuffers, columns: range, same_step: bool) -> None:
        self._own, self._same_step = slice(columns.start, columns.stop), same_step
        self._terminated: Any = buffers.terminated.data
        self._truncated: Any = buffers.truncated.data
        self._shared_finals = buffers.final_observations
        self._crops: Counter[str] = Counter()
        self._infos, self._final_infos = InfoPacker(), InfoPacker()
        self._finals: list[tuple[int, Pickled | None]] = []
        self._ended: list[int] = []  # the columns whose flags are set
        self._actions: Sequence[Any] | np.ndarray = ()

        self.first_row = columns.start
        self.write_observation, self._unshared = buffers.observations.writer(self._crops)
        self.write_reward = native.array_writer(
            buffers.rewards[self._own], partial(fitted_reward, buffers.rewards.shape[1:])
        )
        self.write_info = self._infos.add_quickly

    def start_step(self, actions: Sequence[Any] | np.ndarray) -> None:
        self._actions = actions
        while self._ended:
            self.clear_flags(self._ended.pop())

    def clear_flags(self, row: int) -> None:
        self._terminated[row] = self._truncated[row] = False

    def action_reader(self, spaces: Sequence[Any], playing: list[int] | None) -> Callable[[int], Any]:
        return lambda t: self._actions

    def write_last_info(self, row: int, info: Info) -> None:
        (self._final_infos if self._same_step else self._infos).add(row, info)

    def write_end(self, row: int, observation: Any, terminated: Any, truncated: Any) -> None:
        if not (_is_flag(terminated) and _is_flag(truncated)):
            raise SchemaError(f"got the flags {terminated} and {truncated}", _FLAGS_FIX, "step")
        self._terminated[row], self._truncated[row] = terminated, truncated
        self._ended.append(row)
        if not self._same_step:
            return
        shared = self._shared_finals
        if shared is not None and _is_row_of(observation, shared):
            shared[row] = observation
            self._finals.append((row, None))
        else:  # Gymnasium hands it on as it is, even if that differs from the space
            self._finals.append((row, pickle_result(observation, "observation")))

    def write_reset_info(self, row: int, info: Info) -> None:
        self._infos.add(row, info)

    def finish_step(self, t: int, cut: Sequence[int]) -> None:
        """The flags are complete already."""

    def write_again(self, row: int, observation: Any) -> None:
        """`write_observation`, without counting the crops a second time."""
        counted = self._crops.copy()
        self.write_observation(row, observation)
        self._crops.clear()
        self._crops.update(counted)

    def take_reply(self) -> StepReply | None:
        """None if the shared memory has everything."""
        infos, finals, unshared, crops = self._infos.take_blocks(), self._finals, None, None
        if self._unshared:
            unshared = pickle_result([values[self._own] for values in self._unshared], "observation")
        if self._crops:
            crops = dict(self._crops)
            self._crops.clear()
        if finals:
            self._finals = []
            return infos, self._final_infos.take_blocks(), finals, unshared, crops
        return (infos, (), (), unshared, crops) if infos or unshared or crops else None


def _is_flag(value: Any) -> bool:
    """A list or a dict is true whatever it holds."""
    if type(value) is bool:
        return True
    return not isinstance(value, list | tuple | dict) and math.prod(getattr(value, "shape", ())) == 1


def _is_row_of(value: Any, array: np.ndarray) -> bool:
    return type(value) is np.ndarray and value.dtype == array.dtype and value.shape == array.shape[1:]
