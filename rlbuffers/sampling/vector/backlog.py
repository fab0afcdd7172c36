"""Rectangular rollouts from columns that spend a step on each reset, and so fall behind one another."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.allocate import check_memory, repeat
from rlbuffers.buffers.rollout import End, Times
from rlbuffers.buffers.step import KEY_STRIDE
from rlbuffers.buffers.storage import Storage
from rlbuffers.core.tree import leaves
from rlbuffers.sampling.state import Filled
from rlbuffers.schema import Schema
from rlbuffers.schema.field import Slot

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
        rows = self._targets[0].rows
        inputs, outcomes = _leaves(rows, _INPUTS), _leaves(rows, _OUTCOMES)
        self._slots = [Slot(leaf.shape[2:], leaf.dtype) for leaf in (*inputs, *outcomes)]
        self._slots += [Slot((), np.dtype(name)) for name in ("bool", "int64", "float64")]
        self._inputs = slice(len(inputs))
        self._outcomes = slice(len(inputs), -3)
        # Where the leaves of a final observation and its state lie among the inputs: all but `first`.
        self._finals = [place for place in range(len(inputs)) if place != len(leaves(rows.observation))]
        self._size = self._end = 0  # rows in the ring; steps ever appended
        self._ring: list[np.ndarray] = []
        self._places, self._ready = np.zeros((2, B), np.int64)  # each column's next real row; how many are complete
        self._carry: list[np.ndarray] = []
        self._latest, self._warned = 0, False

    def clear(self, origin: Storage) -> None:
        """Forget what is waiting, after a reset into `origin`."""
        self._places[:] = self._ready[:] = self._end = 0
        self._carry = [leaf.copy() for leaf in leaves(origin.carry)]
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
            began, crops, seconds = self._end, Counter[str](), np.zeros(3)
            while self._ready.min() < self._T:
                raw = (long if self._end == began else short)()
                self._append(raw)
                crops.update(raw.crops)
                seconds += raw.times
            ends, stale = self._take(target, began)
            return Filled(target, ends, dict(crops), [], Times(*seconds.tolist()), stale)

        return fill

    def _append(self, raw: Filled) -> None:
        rows, count = raw.storage.rows, raw.storage.T
        if (needed := self._end + count + 1 - int(self._places.min())) > self._size:
            self._resize(needed + needed // 2, keep=True)
        places = (self._end + np.arange(count + 1)) % self._size
        for ring, leaf in zip(self._ring[self._inputs], _leaves(rows, _INPUTS), strict=True):
            ring[places] = leaf
        for ring, leaf in zip(self._ring[self._outcomes], _leaves(rows, _OUTCOMES), strict=True):
            ring[places[:-1]] = leaf
        resets, lengths, totals = self._ring[-3:]
        resets[places[1:]] = ended = rows.terminated | rows.truncated
        if ends := list(raw.ends):
            t, b, _, length, total, _ = zip(*ends, strict=True)
            where = places[list(t)], np.array(b)
            lengths[where], totals[where] = length, total
        # A step is complete once the observation that the next real one starts from has come.
        self._ready += count - ended.sum(axis=0)
        self._end += count

    def _take(self, target: Storage, began: int) -> tuple[list[End], np.ndarray]:
        """Fill `target`. The result has its ends, and how many rows of each column are from before `began`."""
        T, B, size, flat = self._T, self._B, self._size, _flat(self._ring)
        window = self._places + np.arange(2 * T + 1)[:, None]  # every other row is real, at the least
        real = self._places + flat[-3][window % size * B + self._columns].argsort(axis=0, kind="stable")[: T + 1]
        index, rows = real % size * B + self._columns, target.rows
        native.gather(_flat(_leaves(rows, _INPUTS)), flat[self._inputs], index.reshape(-1))
        native.gather(_flat(_leaves(rows, _OUTCOMES)), flat[self._outcomes], index[:-1].reshape(-1))
        t, b = rows.first[1:].nonzero()
        finals = [leaf[: len(t)] for leaf in leaves(target.finals)]
        native.gather(finals, [flat[place] for place in self._finals], (real[t, b] + 1) % size * B + b)
        lengths, totals = (column[index[t, b]].tolist() for column in flat[-2:])
        ends = list(zip(t.tolist(), b.tolist(), range(len(t)), lengths, totals, [True] * len(t), strict=True))
        self._carry_on(target)
        self._places[:] = real[-1]
        self._ready -= T
        if (lead := int(self._ready.max())) > T + T // 8 + 1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"Env {self._ready.argmax()} is {lead} steps ahead of the rollouts, so its rows come from an older "
                f"policy: see rollout.stale. {_FIX}",
                RuntimeWarning,
                stacklevel=2,
            )
        return ends, (real[:-1] < began).sum(axis=0)

    def _carry_on(self, target: Storage) -> None:
        """Give a rollout the rest of the policy's input at its first step, and at the next rollout's."""
        rows, carry = target.rows, target.carry
        for opening, leaf in zip(leaves(target.opening), self._carry, strict=True):
            opening[...] = leaf
        blanks: list[Any] = [*leaves(target.blanks["action"]), 0]
        lasts = zip(leaves([rows.action, rows.reward]), blanks, strict=True)
        for leaf, (last, blank) in zip(leaves([carry.prev_action, carry.prev_reward]), lasts, strict=True):
            leaf[...] = last[-1]
            leaf[rows.first[-1]] = blank
        carry.key[...] = target.opening.key + np.full(self._B, self._T) * KEY_STRIDE
        self._carry = [leaf.copy() for leaf in leaves(carry)]

    def _resize(self, size: int, keep: bool) -> None:
        slots = repeat(self._slots, size, self._B)
        check_memory({"the steps that wait for a later rollout": slots}, _FIX)
        ring = [np.zeros(slot.shape, slot.dtype) for slot in slots]
        if keep:
            steps = np.arange(self._places.min(), self._end + 1)
            for new, old in zip(ring, self._ring, strict=True):
                new[steps % size] = old[steps % self._size]
        self._ring, self._size = ring, size


def _leaves(rows: Any, names: tuple[str, ...]) -> list[np.ndarray]:
    return leaves([rows[name] for name in names])


def _flat(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [array.reshape(len(array) * array.shape[1], *array.shape[2:]) for array in arrays]
