"""Reading the steps of a `Replay`. `native/twins/chain.py` says how episodes lie in its ring."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlbuffers.core.tree import leaves
from rlbuffers.replay.drawn import Outputs
from rlbuffers.replay.header import END, START, Header
from rlbuffers.replay.intake import Columns
from rlbuffers.replay.stacks import Stacks
from rlbuffers.replay.store import Store

OBSERVATION, STEP = range(2)  # the parts of a slot
REWARD, TERMINATED, TRUNCATED, FIRST = range(-4, 0)  # the last columns of the step part


class Steps:
    """What a view reads from. Keys are int64 arrays of any shape, and the key -1 gives an empty row."""

    def __init__(self, store: Store, chain: Any, header: Header, stacks: Stacks, layout: Any, capacity: int) -> None:
        self._chain, self._header, self._stacks, self.capacity = chain, header, stacks, capacity
        self._stored, self._observations = Outputs(layout), Outputs(layout.observation)
        self._split, self._total = len(leaves(store.layouts[OBSERVATION])), len(leaves(layout))
        width = self._total - self._split
        self._read_unstacked, self._read_step = store.reader(OBSERVATION, list(stacks.axes)), store.reader(STEP)
        self._frame_slots = leaves(store.layouts[OBSERVATION])
        self._frame_readers = {i: store.mover(OBSERVATION, [i]).gather for i in stacks.axes}
        self._read_rewards = store.mover(STEP, [width + REWARD]).gather
        self._read_ends = store.mover(STEP, [width + TERMINATED, width + TRUNCATED]).gather

    def follow(self, keys: np.ndarray, ahead: int, behind: int = 0) -> np.ndarray:
        """[behind + ahead, n]: the keys around each of `keys` [n] in its episode, and -1 beyond it."""
        out = np.empty((behind + ahead, len(keys)), np.int64)
        if out.size:
            self._chain.follow(self._header[START], self._header[END], out, np.ascontiguousarray(keys), behind)
        return out

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        """[n]: the steps of each key's episode from that key on."""
        out = np.empty(len(keys), np.int64)
        self._chain.lengths(self._header[START], self._header[END], out, np.ascontiguousarray(keys))
        return out

    def get(self, keys: np.ndarray) -> Any:
        """The stored fields of some steps, in new arrays."""
        data = self._stored.assemble(self._stored.allocate(keys.shape))
        self.read(np.ascontiguousarray(keys), data)
        return data

    def read(self, keys: np.ndarray, data: Any) -> None:
        """Fill the stored fields of a batch."""
        columns = leaves(data)
        self._read_step(keys, columns[self._split : self._total])
        self._read_observations(keys, columns[: self._split], False)

    def read_successors(self, keys: np.ndarray, observations: Any) -> None:
        """Fill `observations` with what the steps led to."""
        if self._frame_readers:
            self._read_observations(keys, leaves(observations), True)
        else:
            self._read_unstacked(keys, leaves(observations))

    def successors(self, keys: np.ndarray) -> tuple[Columns, np.ndarray]:
        """What the steps led to, and the slot of each one's newest frame, which is -1 where it is no longer whole."""
        columns = self._observations.allocate(keys.shape)
        return columns, self._read_observations(keys, columns, True)

    def frames(self, keys: np.ndarray, successors: bool) -> np.ndarray:
        """The slots of each step's observation or successor, oldest frame first, flat."""
        slots = np.empty(keys.size * self._stacks.size, np.int64)
        self._chain.frames(self._header[START], self._header[END], slots, keys, successors)
        return slots

    def _read_observations(self, keys: np.ndarray, columns: Columns, successors: bool) -> np.ndarray:
        size, slots = self._stacks.size, self.frames(keys, successors)
        newest = slots if size == 1 else slots[size - 1 :: size].copy()
        self._read_unstacked(newest, columns)
        for i, read in self._frame_readers.items():
            if not (axis := self._stacks.axes[i]):
                read(slots, [columns[i]])
                continue
            slot = self._frame_slots[i]
            frames = np.empty((*keys.shape, *slot.shape), slot.dtype)
            for place, target in enumerate(np.moveaxis(columns[i], keys.ndim + axis, 0)):
                read(slots[place::size].copy(), [frames])
                target[...] = frames
        return newest

    def sum_rewards(self, keys: np.ndarray, n_step: int, gamma: float, data: Any) -> np.ndarray:
        """Turn single steps that `read` gave into n-step ones, and return the last key that each one summed."""
        last, reward = np.empty(len(keys), np.int64), data.reward
        if n_step == 1:
            self._chain.returns(last, data.discount, reward, keys[None], reward[None], gamma)
            return keys
        steps = self.follow(keys, n_step)
        rewards = np.empty((n_step, *reward.shape), reward.dtype)
        self._read_rewards(steps, [rewards])
        self._chain.returns(last, data.discount, reward, steps, rewards, gamma)
        self._read_ends(last, [data.terminated, data.truncated])
        return last
