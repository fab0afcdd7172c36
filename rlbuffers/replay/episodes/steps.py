"""Reading the steps of a `Replay`. `native/twins/chain.py` says how episodes lie in its ring."""

from __future__ import annotations

import numpy as np

from rlbuffers.core.tree import ArrayTree, Columns, leaves
from rlbuffers.native.twins.chain import StepChain
from rlbuffers.replay.episodes.frame_stacks import FrameStacks
from rlbuffers.replay.storage.batch_arrays import BatchAllocator
from rlbuffers.replay.storage.header import END, START, Header
from rlbuffers.replay.storage.records import RecordStore
from rlbuffers.replay.storage.trimming import TrimmedReader
from rlbuffers.replay.storage.validate import unequal_rows
from rlbuffers.schema.heap import exposed, in_heap
from rlbuffers.schema.slots import Layout

OBSERVATION, STEP = range(2)  # the parts of a slot
REWARD, TERMINATED, TRUNCATED, FIRST = range(-4, 0)  # the last columns of the step part


class Steps:
    """A `Replay`'s steps, as a view reads them. Keys are int64 arrays of any shape, and -1 gives an empty row."""

    def __init__(
        self,
        store: RecordStore,
        chain: StepChain,
        header: Header,
        stacks: FrameStacks,
        layout: Layout,
        capacity: int,
        trimmed: TrimmedReader | None = None,
    ) -> None:
        """With `trimmed`, batches are read through that, and have its columns."""
        self._store, source = store, trimmed or store
        self._chain, self._header, self._stacks, self.capacity = chain, header, stacks, capacity
        self._stored, self._observations = BatchAllocator(layout), BatchAllocator(layout.observation)
        # A batch's columns are the observation's, then the step's other fields, then what the view adds.
        self._observation_end, self._step_end = len(leaves(store.layouts[OBSERVATION])), len(leaves(layout))
        width = self._step_end - self._observation_end
        self._read_unstacked, self._read_step = source.reader(OBSERVATION, list(stacks.axes)), source.reader(STEP)
        self._frame_slots = leaves(store.layouts[OBSERVATION])
        self._frame_readers = {i: store.mover(OBSERVATION, [i]).gather for i in stacks.axes}
        # Each is None where stacks or packing keep one kernel from doing all the work.
        self._observation_mover, self._step_mover, self._transition_mover = (
            None if stacks.axes else source.joint_mover(*parts)
            for parts in ([OBSERVATION], [OBSERVATION, STEP], [OBSERVATION, STEP, OBSERVATION])
        )
        self._read_rewards = store.mover(STEP, [width + REWARD]).gather
        self._read_ends = store.mover(STEP, [width + TERMINATED, width + TRUNCATED]).gather

    def follow(self, keys: np.ndarray, ahead: int, behind: int = 0) -> np.ndarray:
        """[behind + ahead, n]: the keys around each of `keys` [n] in its episode, and -1 beyond it."""
        out = np.empty((behind + ahead, len(keys)), np.int64)
        if out.size:
            self._chain.follow(self._header[START], self._header[END], out, _contiguous(keys), behind)
        return out

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        """[n]: the steps of each key's episode from that key on."""
        out = np.empty(len(keys), np.int64)
        self._chain.lengths(self._header[START], self._header[END], out, _contiguous(keys))
        return out

    def get(self, keys: np.ndarray) -> ArrayTree:
        """The stored fields of some steps, in new arrays."""
        data = self._stored.assemble(self._stored.allocate(keys.shape))
        self.read(keys, data)
        return exposed(in_heap(data, self._store.heap)) if self._store.has_jagged else data

    def read(self, keys: np.ndarray, data: ArrayTree) -> None:
        """Fill the stored fields of a batch."""
        self._read_stored(_contiguous(keys), leaves(data))

    def read_transitions(self, keys: np.ndarray, n_step: int, gamma: float, batch: Columns) -> None:
        """Fill the columns of the stored fields, `next_observation` and `discount`, for `keys` [n]."""
        *columns, discount = batch
        if n_step > 1:
            self._read_returns(keys, n_step, gamma, columns, discount)
            return
        origins = np.empty(len(keys), np.int64)
        self._chain.single_steps(self._header[START], self._header[END], origins, discount, keys, gamma)
        if self._transition_mover:
            self._transition_mover.gather_steps(keys, origins, columns, self._observation_end)
        else:
            self._read_stored(keys, columns)
            self._read_successors(keys, columns[self._step_end :])

    def _read_returns(
        self, keys: np.ndarray, n_step: int, gamma: float, columns: Columns, discount: np.ndarray
    ) -> None:
        reward, last = columns[self._step_end + REWARD], np.empty(len(keys), np.int64)
        steps, rewards = self.follow(keys, n_step), np.empty((n_step, *reward.shape), reward.dtype)
        self._read_stored(keys, columns)
        self._read_rewards(steps, [rewards])
        self._chain.returns(last, discount, reward, steps, rewards, gamma)
        self._read_ends(last, columns[self._step_end + TERMINATED : self._step_end + FIRST])
        self._read_successors(last, columns[self._step_end :])

    def read_sequences(self, keys: np.ndarray, behind: int, data: ArrayTree) -> None:
        """Fill the stored fields, `next_observation` and `mask` of a batch [L, n], with `keys` [n] in row `behind`."""
        columns = self.columns_up_to(data, "mask")
        if not (mask := columns.pop()).size:
            return
        steps = np.empty(mask.shape, np.int64)
        if unmasked := self._chain.follow(self._header[START], self._header[END], steps, keys, behind):
            mask.fill(True)
        else:
            np.greater_equal(steps, 0, out=mask)
        if self._transition_mover:
            # Each column's first step is its least key, if -1 is read as unsigned.
            firsts = steps[0] if unmasked or not behind else np.minimum.reduce(steps.view(np.uint64)).view(np.int64)
            self._transition_mover.gather_steps(steps, self.frames(firsts, False), columns, self._observation_end)
            return
        observations, successors = columns[: self._observation_end], columns[self._step_end :]
        self._read_step(steps, columns[self._observation_end : self._step_end])
        self._read_successors(steps, successors)
        if not unmasked:
            self._read_observations(steps, observations, False)
            return
        # Each observation is then a successor that was just read, so one block copy gives all but the first.
        self._read_observations(steps[0], [column[0] for column in observations], False)
        for column, successor in zip(observations, successors, strict=True):
            column[1:] = successor[:-1]

    def columns_up_to(self, data: ArrayTree, last: str) -> Columns:
        """The arrays of the stored fields, `next_observation` and `last`, without those that a subclass has added."""
        columns = leaves(data)
        if len(columns) == self._step_end + self._observation_end + 1 and data._fields[-1] == last:
            return columns
        return columns[: self._step_end] + leaves([data.next_observation, data[last]])

    def _read_stored(self, keys: np.ndarray, columns: Columns) -> None:
        if self._step_mover:
            self._step_mover.gather_steps(
                keys, self.frames(keys, False), columns[: self._step_end], self._observation_end
            )
        else:
            self._read_step(keys, columns[self._observation_end : self._step_end])
            self._read_observations(keys, columns[: self._observation_end], False)

    def read_successors(self, keys: np.ndarray, observations: ArrayTree) -> None:
        """Fill `observations` with each step's next observation."""
        self._read_successors(_contiguous(keys), leaves(observations))

    def _read_successors(self, keys: np.ndarray, columns: Columns) -> None:
        if self._frame_readers:
            self._read_observations(keys, columns, True)
        else:
            self._read_unstacked(keys, columns)

    def successors(self, keys: np.ndarray) -> tuple[Columns, np.ndarray]:
        """Each step's next observation, and the slot of its newest frame, which is -1 if any frame has been evicted."""
        columns = self._observations.allocate(keys.shape)
        newest = self._read_observations(keys, columns, True)
        return self._store.with_entries(OBSERVATION, columns), newest

    def mark_changed(self, marks: np.ndarray, last_keys: np.ndarray, observations: Columns) -> None:
        """Set `marks` [B] where the first B `observations` are not what the steps `last_keys` [B] led to. The key 0
        is skipped, and so is a step whose next observation has lost a frame to eviction.
        """
        if observations and len(observations[0]) > len(last_keys):
            observations = [column[: len(last_keys)] for column in observations]
        if self._observation_mover and not self._store.jagged[OBSERVATION]:  # addresses are not contents
            self._observation_mover.compare(marks, last_keys, observations, self._header[START] or 1)
            return
        last, newest = self.successors(last_keys)
        marks |= unequal_rows(last, observations, len(last_keys)) & (newest > 0)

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


def _contiguous(keys: np.ndarray) -> np.ndarray:
    """A user's view may pass any slice of its keys."""
    return np.ascontiguousarray(np.asarray(keys).astype(np.int64, casting="same_kind", copy=False))
