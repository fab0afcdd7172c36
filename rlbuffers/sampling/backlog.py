"""Rectangular rollouts from columns that spend a step on each reset, and so fall behind one another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import check_memory, repeat
from rlbuffers.buffers.rollout import End, Times
from rlbuffers.buffers.step import KEY_STRIDE
from rlbuffers.buffers.storage import Storage, reward_shape
from rlbuffers.core.errors import warn
from rlbuffers.core.tree import leaves, tree_map, with_leaves
from rlbuffers.sampling.state import Filled
from rlbuffers.schema import Schema
from rlbuffers.schema.heap import Heap, in_heap, moved_to, spans_in, store
from rlbuffers.schema.slots import Slot

_INPUTS = ("observation", "first", "state")  # which a storage has for the row after its last, too
_OUTCOMES = ("action", "reward", "terminated", "truncated", "policy_info", "env_info")
_FIX = (
    "The columns of a vector environment in next-step mode drift apart unless it can reset some of them alone. "
    "Use same-step mode, move its wrappers to the single environments, or call sampler.reset() now and then."
)


class Backlog:
    """A ring of the vector environment's steps as they came, resets included, with a reading place for each column.

    Nothing can make the columns that are ahead stand still, so their steps wait here for a later rollout.
    """

    def __init__(self, schema: Mapping[str, Schema], T: int, B: int) -> None:
        self._T, self._B, self._columns = T, B, np.arange(B)
        self._targets = [Storage(schema, T, B, shared=False)]
        rows, first = self._targets[0].rows, _Views(self._targets[0])
        inputs, outcomes = first.inputs, first.outcomes
        self._slots = [Slot(leaf.shape[2:], leaf.dtype) for leaf in (*inputs, *outcomes)]
        # The last three say whether a row is a reset, and have the length and total of an episode that ends there.
        self._slots += [Slot((), np.dtype(name)) for name in ("bool", "int64")]
        self._slots.append(Slot(reward_shape(schema), np.dtype(np.float64)))
        self._inputs = slice(len(inputs))
        self._outcomes = slice(len(inputs), -3)
        # Where the leaves of a final observation and its state lie among the inputs: all but `first`.
        self._finals = [place for place in range(len(inputs)) if place != len(leaves(rows.observation))]
        self._size = self._end = 0  # rows in the ring; steps ever appended
        self._ring: list[np.ndarray] = []
        self._flat_ring: list[np.ndarray] = []
        self._views: dict[Storage, _Views] = {}
        self._places, self._ready = np.zeros((2, B), np.int64)  # each column's next real row; how many are complete
        self._carry: list[np.ndarray] = []
        self._key_advance = np.full(B, T) * KEY_STRIDE
        self._latest, self._warned = 0, False
        self._heap = self._targets[0].heap and Heap()  # for the ring and the carry, if some field has no maximum

    def clear(self, origin: Storage) -> None:
        """Forget what is waiting, after a reset into `origin`."""
        self._places[:] = self._ready[:] = self._end = 0
        self._heap = self._heap and Heap()
        self._carry = [
            leaf.copy() for leaf in leaves(moved_to(self._heap, origin.carry) if self._heap else origin.carry)
        ]
        self._resize(2 * self._T + 2, keep=False)

    def filler(
        self, long: Callable[[], Filled], short: Callable[[], Filled], spare_latest: bool
    ) -> Callable[[], Filled]:
        """Set a rollout up: T steps from `long`, and a few from `short` until the last column has enough."""
        self._latest ^= spare_latest
        if self._latest == len(self._targets):
            self._targets.append(Storage(self._targets[0].schema, self._T, self._B, shared=False))
        target = self._targets[self._latest]

        def fill() -> Filled:
            began, crops, seconds, lost_writes = self._end, Counter[str](), np.zeros(3), list[str]()
            while self._ready.min() < self._T:
                raw = (long if self._end == began else short)()
                self._append(raw)
                crops.update(raw.crops)
                seconds += raw.times
                lost_writes += raw.lost_writes
            ends, stale = self._take(target, began)
            return Filled(target, ends, dict(crops), [], Times(*seconds.tolist()), stale, lost_writes)

        return fill

    def _append(self, raw: Filled) -> None:
        rows, count = raw.storage.rows, raw.storage.T
        if (needed := self._end + count + 1 - int(self._places.min())) > self._size:
            self._resize(needed + needed // 2, keep=True)
        places = (self._end + np.arange(count + 1)) % self._size
        views, first = self._views_of(raw.storage), int(places[0])
        inputs, outcomes = views.inputs, views.outcomes
        if self._heap:  # the raw storage's is about to be reused
            inputs, outcomes = (
                leaves(moved_to(self._heap, _parts(raw.storage, names))) for names in (_INPUTS, _OUTCOMES)
            )
        for rings, arrays in ((self._ring[self._inputs], inputs), (self._ring[self._outcomes], outcomes)):
            where = slice(first, first + len(arrays[0])) if first + count < self._size else places[: len(arrays[0])]
            for ring, array in zip(rings, arrays, strict=True):
                ring[where] = array
        resets, lengths, totals = self._ring[-3:]
        resets[places[1:]] = ended = rows.terminated | rows.truncated
        if ends := list(raw.ends):
            t, b, _, length, total, _ = zip(*ends, strict=True)
            cells = places[list(t)], np.array(b)
            lengths[cells], totals[cells] = length, total
        # A step is complete once the observation that the next real one starts from has come.
        self._ready += count - ended.sum(axis=0)
        self._end += count

    def _take(self, target: Storage, began: int) -> tuple[list[End], np.ndarray]:
        """Fill `target`. The result has its ends, and how many rows of each column are from before `began`."""
        T, B, size, flat = self._T, self._B, self._size, self._flat_ring
        window = self._places + np.arange(2 * T + 1)[:, None]  # every other row is real, at the least
        real = self._places + flat[-3][window % size * B + self._columns].argsort(axis=0, kind="stable")[: T + 1]
        index, rows, views = real % size * B + self._columns, target.rows, self._views_of(target)
        native.gather(views.flat_inputs, flat[self._inputs], index.reshape(-1))
        native.gather(views.flat_outcomes, flat[self._outcomes], index[:-1].reshape(-1))
        t, b = rows.first[1:].nonzero()
        finals = [leaf[: len(t)] for leaf in views.finals]
        native.gather(finals, [flat[place] for place in self._finals], (real[t, b] + 1) % size * B + b)
        lengths, totals = (column[index[t, b]].tolist() for column in flat[-2:])
        ends = list(zip(t.tolist(), b.tolist(), range(len(t)), lengths, totals, [True] * len(t), strict=True))
        self._carry_on(target)
        self._places[:] = real[-1]
        self._ready -= T
        if self._heap:
            self._move_entries(target, len(t), self._heap)
        if (lead := int(self._ready.max())) > T + T // 8 + 1 and not self._warned:
            self._warned = True
            warn(
                f"Env {self._ready.argmax()} is {lead} steps ahead of the rollouts, so its rows come from an older "
                f"policy: see rollout.stale. {_FIX}"
            )
        return ends, (real[:-1] < began).sum(axis=0)

    def _move_entries(self, target: Storage, final_count: int, old: Heap) -> None:
        """Give `target` the entries of its rows, and start a new heap with only those that are still waiting."""
        assert target.heap is not None
        target.heap.rewind()
        finals = tree_map(lambda leaf: leaf[:final_count], target.finals)
        for spans in spans_in([target.rows, finals, target.opening, target.carry]):
            store(spans, in_heap(spans, old))
        self._heap, first = Heap(), int(self._places.min())
        self._carry = leaves(moved_to(self._heap, in_heap(with_leaves(target.carry, self._carry), old)))
        for names, ring, stop in ((_INPUTS, self._inputs, self._end + 1), (_OUTCOMES, self._outcomes, self._end)):
            waiting = np.arange(first, stop) % self._size
            for spans in spans_in(with_leaves(_parts(target, names), self._ring[ring])):
                spans.start[waiting] = moved_to(self._heap, in_heap(spans[waiting], old)).start

    def _carry_on(self, target: Storage) -> None:
        """Give a rollout the rest of the policy's input at its first step, and at the next rollout's."""
        views, fresh = self._views_of(target), target.rows.first[-1]
        for opening, leaf in zip(views.opening, self._carry, strict=True):
            opening[...] = leaf
        for previous, last, blank in views.previous:
            previous[...] = last
            previous[fresh] = blank
        np.add(target.opening.key, self._key_advance, target.carry.key)
        self._carry = [leaf.copy() for leaf in views.carry]

    def _views_of(self, storage: Storage) -> _Views:
        if storage not in self._views:
            self._views[storage] = _Views(storage)
        return self._views[storage]

    def _resize(self, size: int, keep: bool) -> None:
        slots = repeat(self._slots, size, self._B)
        check_memory({"the steps that wait for a later rollout": slots}, _FIX)
        ring = [np.zeros(slot.shape, slot.dtype) for slot in slots]
        if keep:
            steps = np.arange(self._places.min(), self._end + 1)
            for new, old in zip(ring, self._ring, strict=True):
                new[steps % size] = old[steps % self._size]
        self._ring, self._flat_ring, self._size = ring, _flat(ring), size


class _Views:
    """A storage's arrays in the lists that every rollout goes through."""

    def __init__(self, storage: Storage) -> None:
        rows, carry = storage.rows, storage.carry
        self.inputs, self.outcomes = (leaves(_parts(storage, names)) for names in (_INPUTS, _OUTCOMES))
        self.flat_inputs, self.flat_outcomes = _flat(self.inputs), _flat(self.outcomes)
        self.finals, self.opening, self.carry = leaves(storage.finals), leaves(storage.opening), leaves(carry)
        # Each leaf of the previous action and reward, with its last row and what a new episode has instead.
        lasts = [leaf[-1] for leaf in leaves([rows.action, rows.reward])]
        blanks: list[Any] = [*leaves(storage.blanks["action"]), 0]
        self.previous = list(zip(leaves([carry.prev_action, carry.prev_reward]), lasts, blanks, strict=True))


def _parts(storage: Storage, names: tuple[str, ...]) -> list[Any]:
    return [storage.rows[name] for name in names]


def _flat(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [array.reshape(len(array) * array.shape[1], *array.shape[2:]) for array in arrays]
