"""Reading the steps of a `Replay`. `native/twins/chain.py` says how episodes lie in its ring."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers.core.tree import ArrayTree, Columns, leaves
from rlbuffers.native.twins.chain import HELD, StepChain
from rlbuffers.replay.episodes.frame_stacks import FrameStacks
from rlbuffers.replay.episodes.named_fields import NamedFields, Part
from rlbuffers.replay.storage.batch_arrays import BatchAllocator
from rlbuffers.replay.storage.header import END, START, Header
from rlbuffers.replay.storage.records import Reader, RecordStore
from rlbuffers.replay.storage.trimming import TrimmedReader
from rlbuffers.replay.storage.validate import unequal_rows
from rlbuffers.schema.slots import Layout

OBSERVATION, STEP = range(2)  # the parts of a slot
REWARD, TERMINATED, TRUNCATED, FIRST = range(-4, 0)  # the last columns of the step part


class Steps:
    """A `Replay`'s steps, as a view reads them. Keys are int64 arrays of any shape, and -1 gives an empty row.

    A view's walks stay within a step's episode, unless the view is `across_episodes`.

    `remaining` and `preceding` index each ended episode that they meet, in up to 28 bytes a slot of this process's
    memory. On open episodes, and in the NumPy fallback, they and `at` walk step by step.
    """

    def __init__(
        self,
        store: RecordStore,
        chain: StepChain,
        header: Header,
        stacks: FrameStacks,
        layout: Layout,
        capacity: int,
        random: Callable[[int], np.ndarray],
        trimmed: TrimmedReader | None = None,
    ) -> None:
        """With `trimmed`, batches are read through that, and have its columns."""
        self._store, source = store, trimmed or store
        self._chain, self._header, self._stacks, self.capacity = chain, header, stacks, capacity
        self._observations, self._random = BatchAllocator(layout.observation), random
        self._named = NamedFields(store, layout, stacks)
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

    def random(self, n: int) -> np.ndarray:
        """[n] uniforms in (0, 1), from the generator that the table shares and saves."""
        return self._random(n)

    def remaining(self, keys: ArrayLike) -> np.ndarray:
        """How many steps each key's episode has from that key on, itself included. Once this or `preceding` has met
        an ended episode, neither they nor `at` take longer for a long episode than for a short one."""
        return self._extents(keys)[1]

    def preceding(self, keys: ArrayLike) -> np.ndarray:
        """How many steps before each key, in its episode, are still held."""
        return self._extents(keys)[0]

    def _extents(self, keys: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        preceding, remaining = np.empty(np.shape(keys), np.int64), np.empty(np.shape(keys), np.int64)
        self._chain.extents(self._header[START], self._header[END], preceding.ravel(), remaining.ravel(), _flat(keys))
        return preceding, remaining

    def at(self, keys: ArrayLike, offsets: ArrayLike) -> np.ndarray:
        """The key that is `offsets` steps after each key, or before it if negative, and -1 beyond the episode. The two
        are broadcast together."""
        if np.shape(keys) != np.shape(offsets):
            keys, offsets = np.broadcast_arrays(keys, offsets)
        out = np.empty(np.shape(keys), np.int64)
        self._chain.offset(self._header[START], self._header[END], out.ravel(), _flat(keys), _flat(offsets))
        return out

    def follow(self, keys: np.ndarray, ahead: int, behind: int = 0) -> np.ndarray:
        """[behind + ahead, n]: the keys around each of `keys` [n] in its episode, and -1 beyond it."""
        out = np.empty((behind + ahead, len(keys)), np.int64)
        if out.size:
            self._chain.follow(self._header[START], self._header[END], out, _flat(keys), behind)
        return out

    def lengths(self, keys: np.ndarray) -> np.ndarray:
        """[n]: the steps of each key's episode from that key on."""
        out = np.empty(len(keys), np.int64)
        self._chain.lengths(self._header[START], self._header[END], out, _flat(keys))
        return out

    def get(self, keys: ArrayLike, field: str | None = None) -> ArrayTree:
        """The stored fields of some steps, in new arrays. Or only the `field` at a dotted path, which may begin with
        `next_observation`."""
        data = self._named.allocate(np.shape(keys), field)
        self._read_named(keys, data, field or "")
        return self._named.exposed(data)

    def read(self, keys: ArrayLike, data: ArrayTree) -> None:
        """Fill those fields of `data` that have the name of a stored field."""
        self._read_named(keys, data, "")

    def read_successors(self, keys: ArrayLike, observations: ArrayTree) -> None:
        """Fill `observations`, which may lack some of an observation's fields, from each step's next observation."""
        self._read_named(keys, observations, "next_observation")

    def _read_named(self, given: ArrayLike, data: ArrayTree, path: str) -> None:
        keys = np.empty(np.shape(given) or 1, np.int64)
        self._chain.sift(self._header[START], self._header[END], keys.ravel(), _flat(given), HELD)
        self._named.read(keys, data, path, self._read_part)

    def _read_part(self, part: Part, keys: np.ndarray, columns: Columns, gather: Reader | None) -> None:
        """Read all the columns of a part, or with `gather` only some."""
        if part == "observation" and gather:
            gather(self.frames(keys, False)[self._stacks.size - 1 :: self._stacks.size].copy(), columns)
        elif part == "observation":
            self._read_observations(keys, columns, False)
        else:
            (gather or (self._read_step if part == "step" else self._read_successors))(keys, columns)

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
            self._read_shifted(keys, columns[: self._observation_end], columns[self._step_end :])

    def _read_shifted(self, keys: np.ndarray, observations: Columns, successors: Columns) -> None:
        """`_read_successors`, given the steps' observations. So the frames that both have are decoded only once."""
        if any(self._stacks.axes.values()):  # strided copies would cost more than they save
            self._read_successors(keys, successors)
            return
        self._read_unstacked(keys, successors)
        for i, read in self._frame_readers.items():
            read(keys, [newest := np.empty_like(successors[i][:, -1], order="C")])
            successors[i][:, :-1], successors[i][:, -1] = observations[i][:, 1:], newest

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

    def read_windows(self, steps: np.ndarray, data: ArrayTree, observed: int, successors: bool) -> None:
        """Fill the stored fields of a batch [L, n] with any `steps` [L, n], and `next_observation` if it has
        `successors`. Observations are read for the first `observed` rows only."""
        columns = leaves(data)
        self._read_step(steps, columns[self._observation_end : self._step_end])
        self._read_observations(steps[:observed], columns[: self._observation_end], False)
        if successors:
            self._read_successors(steps[:observed], leaves(data.next_observation))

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

    def _read_successors(self, keys: np.ndarray, columns: Columns) -> None:
        if self._frame_readers:
            self._read_observations(keys, columns, True)
        else:
            self._read_unstacked(keys, columns)

    def successors(self, keys: np.ndarray) -> tuple[Columns, np.ndarray]:
        """Each step's next observation, and the slot of its newest frame, which is -1 if any frame has been evicted."""
        columns = self._observations.allocate(keys.shape)
        newest = self._read_observations(np.where(keys > 0, keys, -1), columns, True)  # the key 0 is no step's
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


def _flat(numbers: ArrayLike) -> np.ndarray:
    """A user's view may pass a list, or any slice of its keys."""
    array = np.asarray(numbers)
    return array.astype(np.int64, casting="same_kind" if array.size else "unsafe", copy=False).ravel()
