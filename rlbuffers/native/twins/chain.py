"""Episodes as chains of slots in a ring.

An episode's first observation takes a *head* slot, or one for each frame. Each step then takes a slot, with the
observation that it led to, so its own observation is in the slot before it on the chain. A slot's link is:

- `BACK`: how many keys back the slot before it is. At a chain's start, 0 if earlier frames repeat this one, and -1
  if they are zeros.
- `NEXT`: how many keys on the slot after it is, or 0. It is negated if that slot is a step that the view passes over.
  Under a view across episodes, an episode's last step has the distance to its stream's next step.
- `POSITION`: the step's place in its episode. A head's is -1, and the last head's is lower by the distance from the
  step after it back to its stream's previous step, if there was one.
- `FLAGS`: `ENDED`, `TERMINATED`, `NO_SUCCESSOR` (the slot's observation is a placeholder) and `LOST` (it only counts a
  step that could not be stored) are given. So are `IN_STREAM`, which steps of version 1 lack, and from `COUNT_SHIFT`
  up, the step's place in its stream. `HELD` (a step whose observation is whole) and `DRAWABLE` follow from the rest,
  as `NEXT` does.

Every method takes the ring's span of keys, [start, end). The key -1 stands for no slot.
"""

from __future__ import annotations

import numpy as np

from rlbuffers.native.twins.random import units
from rlbuffers.native.twins.tree import MassTree

BACK, NEXT, POSITION, FLAGS = range(4)
ENDED, TERMINATED, LOST, HELD, DRAWABLE, NO_SUCCESSOR, IN_STREAM = 1, 2, 4, 8, 16, 32, 64
GIVEN_FLAGS = ~(HELD | DRAWABLE)  # the flags that cannot be derived
NO_TAILS, ALL_TAILS, WHOLE_TAILS = range(3)
LAST_POSITION = 1 << 30  # in an endless episode, positions stay near this
COUNT_SHIFT, COUNT_LIMIT = 7, 1 << 24
COUNT_WRAP = 14_414_400  # at the limit, a place in a stream drops by about this much, which most strides divide
LONGEST_ACROSS = 1 << 21  # of a stride, or of a reach ahead or behind: below any place that has wrapped
STREAM_PART = -1 << 32  # the bits of a stream's next position that hold its place in the stream
TRIES = 16  # for each key, in `draw`


class StepChain:
    """The chains in int32 `links` [N, 4], whose observations have `frames` frames.

    A held step is drawable if its position is a multiple of `stride`, the `behind` steps before it are held (as
    many as its episode has), and `ahead` steps, itself included, have been stored. In an episode that has ended
    short of that, `tails` admits no step, all of them, or the first of the whole episode.

    With `successors`, a step that has none is passed over, and the step before it counts as its episode's end. With
    `across`, walks go on through a stream's episodes, and positions are places in the stream.

    As steps become drawable or cease to be, their leaves in the tree `ranks` become 1 or 0, and those in `masses`
    active or inactive.
    """

    def __init__(
        self,
        links: np.ndarray,
        frames: int,
        behind: int,
        ahead: int,
        stride: int,
        tails: int,
        ranks: MassTree | None = None,
        masses: MassTree | None = None,
        successors: bool = False,
        across: bool = False,
        /,
    ) -> None:
        self._links, self._frames, self._ranks, self._masses = links, frames, ranks, masses
        self._behind, self._ahead, self._stride, self._tails = behind, ahead, stride, tails
        self._skipped, self._across = NO_SUCCESSOR * successors, across

    def place(
        self, start: int, end: int, keys: np.ndarray, heads: np.ndarray, starts: np.ndarray, last_keys: np.ndarray, /
    ) -> tuple[int, int]:
        """Fill `keys` and `heads` for new steps [T, B], as `link` takes them, with one slot for each head.

        A step has a head where `starts` says so, and in the first row also unless its column's last key has a successor
        that is still whole. Returns how many have a head, and how many of those have a last key too.
        """
        heads[:], is_open = starts, last_keys > 0
        heads[: len(last_keys)] |= ~is_open | (self._stacks(start, _within(start, end, last_keys))[:, -1] < 0)
        keys[:] = end + np.arange(len(keys)) + heads.cumsum()
        return int(heads.sum()), int(heads[: len(last_keys)][is_open].sum())

    def link(
        self,
        start: int,
        end: int,
        keys: np.ndarray,
        heads: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        first: np.ndarray,
        last_keys: np.ndarray,
        positions: np.ndarray,
        unknown: np.ndarray | None = None,
        /,
    ) -> None:
        """Write the links of new steps [T, B], and fill `first`.

        Int32 `heads` counts the head slots just before each key, negated if zeros precede them; with none, a step
        follows its column's last one. Int64 `last_keys` [B] hold each column's last key, negated if its episode has
        ended, and `positions` [B] its next place in the episode and in the stream. Both are brought up to date. Bool
        `unknown` marks steps that have no successor, unless they terminated.
        """
        shape = (-1, len(last_keys))
        keys, heads = keys.reshape(shape), heads.reshape(shape)
        flags = truncated * ENDED if unknown is None else np.where(unknown, ENDED | NO_SUCCESSOR, truncated * ENDED)
        flags = np.where(terminated, ENDED | TERMINATED, flags).reshape(shape)
        counts, t = np.abs(heads), np.arange(len(keys))[:, None]
        began = np.maximum.accumulate((counts > 0) * t, axis=0)
        position = t - began + (began == 0) * (positions & ~STREAM_PART)
        position -= np.maximum(-((LAST_POSITION - position) // self._stride), 0) * self._stride
        places = self._wrapped(np.concatenate([positions[None] >> 32, flags & self._skipped == 0]).cumsum(axis=0))
        before = np.concatenate([abs(last_keys)[None], keys[:-1]])
        gaps = np.minimum(keys - before, 2**31 - 1)
        for j in range(1, counts.max() + 1):
            has, back = counts >= j, np.where(counts > j, 1, -1 * (heads < 0))
            self._put(start, end, keys[has] - j, back[has], -1 - (gaps * (before > 0) * (j == 1))[has], 0)
        self._put(start, end, keys, np.where(counts, 1, gaps), position, flags | IN_STREAM | places[:-1] << COUNT_SHIFT)
        first[...] = (position == 0).reshape(first.shape)
        last_keys[:] = np.where(flags[-1], -keys[-1], keys[-1])
        positions[:] = np.where(flags[-1], 0, position[-1] + 1 - (position[-1] >= LAST_POSITION) * self._stride)
        positions |= places[-1] << 32

    def settle(self, start: int, end: int, keys: np.ndarray, /) -> int:
        """Derive `NEXT`, `HELD` and `DRAWABLE` for new or newly ended slots, whose `keys` are in ascending order.

        Returns how many steps became held.
        """
        keys = keys[(keys >= start) & (keys < end)]
        position, flags = self._get(keys, POSITION), self._get(keys, FLAGS)
        before, skipped = self._previous(start, keys), flags & self._skipped > 0
        steps = (position >= 0) & (flags & LOST == 0)
        for linked in (before, np.where(steps, self._step_before(start, keys), -1)):
            self._links[linked[linked >= 0] % len(self._links), NEXT] = ((keys - linked) * (1 - 2 * skipped))[
                linked >= 0
            ]
        whole = self._stacks(start, before)[:, -1] >= 0
        held = keys[(position >= 0) & (flags & HELD == 0) & (whole | (flags & LOST > 0))]
        self._links[held % len(self._links), FLAGS] |= HELD
        if self._across:
            self._recount(start, keys[steps])

        keys[skipped] = self._earlier(start, keys[skipped])
        position, steps = self._position(keys), steps & (keys >= 0)
        spare, ended = position - (self._ahead - 1), steps & (flags & ENDED > 0)
        full = keys[steps & (spare >= 0) & (spare % self._stride == 0)]
        found = [self._walk_back(start, full, np.full(len(full), self._ahead - 1))]
        if self._tails == WHOLE_TAILS:
            found.append(self._walk_back(start, keys[ended & (spare < 0)], position[ended & (spare < 0)]))
        tail, count = keys[ended], 1
        while self._tails == ALL_TAILS and count < self._ahead and len(tail := tail[tail >= 0]):
            found.append(tail)
            tail, count = self._earlier(start, tail), count + 1

        keys = np.unique(np.concatenate(found))
        keys = keys[(keys >= 0) & (self._get(keys, FLAGS) & (HELD | DRAWABLE) == HELD)]
        keys = keys[self._position(keys) % self._stride == 0]
        keys = keys[self._is_held(self._walk_back(start, keys, np.minimum(self._position(keys), self._behind)))]
        self._links[keys % len(self._links), FLAGS] |= DRAWABLE
        self._update_trees(start, end, keys, True)
        return len(held)

    def _recount(self, start: int, keys: np.ndarray) -> None:
        """Steps that were stored under another view may have been counted with, or without, those passed over."""
        before = self._earlier(start, keys)
        keys, before = keys[before >= 0, None], before[before >= 0, None]
        if (self._position(keys) != self._wrapped(self._position(before) + 1)).any():
            for key, earlier in zip(keys, before, strict=True):
                flags = self._get(key, FLAGS) % (1 << COUNT_SHIFT)
                self._links[key % len(self._links), FLAGS] = (
                    flags | self._wrapped(self._position(earlier) + 1) << COUNT_SHIFT
                )

    def evict(self, start: int, end: int, new_start: int, /) -> tuple[int, int]:
        """Drop the slots below `new_start`. Returns how many steps were lost, and 1 if a frame of some open
        episode's last observation was among those slots."""
        keys, lost, last_keys = np.arange(start, min(new_start, end), dtype=np.int64), 0, 0
        last = keys
        for distance in range(self._frames + 1):
            last, found = np.where(keys >= 0, keys, last), keys[keys >= 0]
            flags = self._unmark(start, end, found, DRAWABLE | HELD)
            lost += int(np.count_nonzero(flags & HELD))
            last_keys |= int(distance < self._frames and self._has_open_end(found))
            keys = self._following(end, keys)
        for distance in range(self._behind):
            last = np.unique(self._later(end, last))
            if not len(last := last[(last >= 0) & (self._position(last) > distance)]):
                break
            self._unmark(start, end, last, DRAWABLE)
        return lost, last_keys

    def _has_open_end(self, keys: np.ndarray) -> bool:
        """Whether any of the keys is an open episode's last step."""
        is_last = (self._get(keys, POSITION) >= 0) & (self._get(keys, NEXT) == 0)
        return bool((is_last & (self._get(keys, FLAGS) & ENDED == 0)).any())

    def _unmark(self, start: int, end: int, keys: np.ndarray, marks: int) -> np.ndarray:
        """Clear some flags, and return the flags as they were."""
        flags = self._get(keys, FLAGS)
        self._update_trees(start, end, keys[flags & DRAWABLE > 0], False)
        self._links[keys % len(self._links), FLAGS] = flags & ~marks
        return flags

    def sift(self, start: int, end: int, out: np.ndarray, keys: np.ndarray, flag: int, /) -> None:
        """Copy `keys` to `out`, with -1 for each that is lost or lacks the flag."""
        out[:] = np.where(self._get(keys, FLAGS) & (flag | LOST) == flag, _within(start, end, keys), -1)

    def draw(self, start: int, end: int, out: np.ndarray, stream: int, /) -> bool:
        """Fill `out` [n] with drawable keys, by trying slots at random. Returns False if it ran out of tries."""
        places = np.arange(TRIES * (len(out) + 4), dtype=np.uint64)
        for tried in (places[: 2 * len(out)], places):
            keys = start + (units(np.uint64(stream), tried) * (end - start)).astype(np.int64)
            if len(keys := keys[self._get(keys, FLAGS) & DRAWABLE > 0]) >= len(out):
                out[:] = keys[: len(out)]
                return True
        return False

    def follow(self, start: int, end: int, out: np.ndarray, keys: np.ndarray, before: int, /) -> bool:
        """Fill `out` [L, n] with consecutive steps of each key's episode, the `keys` themselves in row `before`.
        Returns whether every entry is a step."""
        out[before], inside = keys, _within(start, end, keys)
        for row in range(before + 1, len(out)):
            out[row] = self._later(end, inside if row == before + 1 else out[row - 1])
        for row in reversed(range(before)):
            inside = self._earlier(start, inside)
            out[row] = inside = np.where(self._is_held(inside), inside, -1)
        return bool((out >= 0).all())

    def lengths(self, start: int, end: int, out: np.ndarray, keys: np.ndarray, /) -> None:
        """Fill int64 `out` [n] with how many steps each key's episode has from that key on."""
        out[:], rows, keys = 0, np.arange(len(keys)), _within(start, end, keys)
        while len(rows := rows[keys >= 0]):
            out[rows] += 1
            keys = self._later(end, keys[keys >= 0])

    def extents(self, start: int, end: int, preceding: np.ndarray, remaining: np.ndarray, keys: np.ndarray, /) -> None:
        """Count each key's held steps before it, and from it on, or 0 and 0 for a key that is no step. All are int64
        [n]. The C kernel indexes each ended episode that it meets here, and then neither this nor `offset` walks it."""
        preceding[:], rows, keys = -1, np.arange(len(keys)), self._steps(start, end, keys)
        self.lengths(start, end, remaining, keys)
        while len(rows):
            preceding[rows] += 1
            keys = self._steps(start, end, self._earlier(start, keys))
            rows, keys = rows[keys >= 0], keys[keys >= 0]

    def offset(self, start: int, end: int, out: np.ndarray, keys: np.ndarray, offsets: np.ndarray, /) -> None:
        """Fill `out` with the held step that is `offsets` steps after each key, or -1. All are int64 [n]."""
        out[:], taken = self._steps(start, end, keys), 0
        while len(rows := np.flatnonzero((out >= 0) & ((offsets > taken) | (offsets < -taken)))):
            moved = np.where(offsets[rows] > 0, self._later(end, out[rows]), self._earlier(start, out[rows]))
            out[rows], taken = self._steps(start, end, moved), taken + 1

    def frames(self, start: int, end: int, out: np.ndarray, keys: np.ndarray, successors: bool, /) -> None:
        """Fill `out` [n, frames] with the slots of each step's observation, or its successor's, oldest frame first.

        The row of an observation that is no longer whole is all -1.
        """
        keys = _within(start, end, keys.reshape(-1))
        out[...] = self._stacks(start, keys if successors else self._previous(start, keys)).reshape(out.shape)

    def single_steps(
        self, start: int, end: int, origins: np.ndarray, discounts: np.ndarray, keys: np.ndarray, gamma: float, /
    ) -> None:
        """For transitions of one step: fill `origins` [n] with the slot before each of `keys`, and the float32
        `discounts` with `gamma`, or 0 where the step terminated."""
        keys = _within(start, end, keys)
        origins[:] = self._previous(start, keys)
        discounts[:] = np.where((keys >= 0) & (self._get(keys, FLAGS) & TERMINATED > 0), 0, gamma)

    def returns(
        self,
        last: np.ndarray,
        discounts: np.ndarray,
        sums: np.ndarray,
        steps: np.ndarray,
        rewards: np.ndarray,
        gamma: float,
        /,
    ) -> None:
        """From `steps` [k, n] as `follow` gives them and their `rewards` [k, n, ...], fill each column's `last` key,
        its float32 discount, and its discounted sum [n, ...], which is added up in float64."""
        if not len(last):
            return
        steps, rewards = steps.reshape(-1, len(last)), rewards.reshape(steps.size // len(last), *sums.shape)
        counts = (steps >= 0).sum(axis=0)
        last[:] = steps[counts - 1, np.arange(len(last))]
        factors = np.cumprod([1.0, *[gamma] * len(steps)])
        discounts[:] = np.where(self._get(last, FLAGS) & TERMINATED, 0, factors[counts])
        with np.errstate(all="ignore"):
            terms = np.where((steps >= 0).T, rewards.T * factors[:-1], 0).T
            sums[...] = terms.cumsum(axis=0)[-1]

    def _update_trees(self, start: int, end: int, keys: np.ndarray, drawable: bool) -> None:
        if len(keys) and self._ranks is not None:
            self._ranks.set(keys, np.array([float(drawable)]), start, end, 1)
        if len(keys) and self._masses is not None:
            self._masses.set(keys, None, start, end, 1 if drawable else -1)

    def _get(self, keys: np.ndarray, column: int) -> np.ndarray:
        return self._links[keys % len(self._links), column]

    def _put(self, start: int, end: int, keys: np.ndarray, back: np.ndarray, *rest: np.ndarray | int) -> None:
        inside = (keys >= start) & (keys < end)
        self._links[keys[inside] % len(self._links)] = np.stack(np.broadcast_arrays(back, 0, *rest), axis=-1)[inside]

    def _is_held(self, keys: np.ndarray) -> np.ndarray:
        return (keys >= 0) & (self._get(keys, FLAGS) & HELD > 0)

    def _previous(self, start: int, keys: np.ndarray) -> np.ndarray:
        back = self._get(keys, BACK)
        return np.where((keys >= 0) & (back > 0) & (keys - back >= start), keys - back, -1)

    def _following(self, end: int, keys: np.ndarray) -> np.ndarray:
        gaps = abs(self._get(keys, NEXT))
        same_episode = self._get(keys + gaps, BACK) == gaps
        return np.where((keys >= 0) & (gaps > 0) & (keys + gaps < end) & same_episode, keys + gaps, -1)

    def _step_before(self, start: int, keys: np.ndarray) -> np.ndarray:
        before = self._previous(start, keys)
        gaps = np.where(before >= 0, -1 - self._get(before, POSITION), -1)  # negative unless that is a head
        return np.where(gaps < 0, before, np.where(self._across & (gaps > 0) & (keys - gaps >= start), keys - gaps, -1))

    def _earlier(self, start: int, keys: np.ndarray) -> np.ndarray:
        """The step before each, as the view sees them."""
        keys = self._step_before(start, keys)
        while (skipped := (keys >= 0) & (self._get(keys, FLAGS) & self._skipped > 0)).any():
            keys = np.where(skipped, self._step_before(start, keys), keys)
        return keys

    def _later(self, end: int, keys: np.ndarray) -> np.ndarray:
        """The step after each, as the view sees them."""
        gaps = self._get(keys, NEXT)
        while (skipped := (keys >= 0) & (gaps < 0) & (keys - gaps < end)).any():
            gaps = self._get(keys := np.where(skipped, keys - gaps, keys), NEXT)
        return np.where((keys >= 0) & (gaps > 0) & (keys + gaps < end), keys + gaps, -1)

    def _steps(self, start: int, end: int, keys: np.ndarray) -> np.ndarray:
        """The keys, with -1 for each that is not a held step of the view's."""
        return np.where(self._get(keys, FLAGS) & (HELD | LOST | self._skipped) == HELD, _within(start, end, keys), -1)

    def _position(self, keys: np.ndarray) -> np.ndarray:
        return (self._get(keys, FLAGS) >> COUNT_SHIFT if self._across else self._get(keys, POSITION)).astype(np.int64)

    def _wrapped(self, places: np.ndarray) -> np.ndarray:
        wrap = COUNT_WRAP - self._across * (COUNT_WRAP % self._stride)
        return places - np.maximum((places - COUNT_LIMIT) // wrap + 1, 0) * wrap

    def _walk_back(self, start: int, keys: np.ndarray, steps: np.ndarray) -> np.ndarray:
        back = self._earlier if self._across else self._previous
        for taken in range(steps.max(initial=0)):
            keys = np.where(steps > taken, back(start, keys), keys)
        return keys

    def _stacks(self, start: int, keys: np.ndarray) -> np.ndarray:
        stacks, whole = np.empty((len(keys), self._frames), np.int64), keys >= 0
        stacks[:, -1] = keys
        for j in reversed(range(self._frames - 1)):
            back = np.where(keys >= 0, self._get(keys, BACK), 0)
            stacks[:, j] = keys = np.where(back != 0, self._previous(start, keys), keys)
            whole &= (keys >= 0) | (back <= 0)
        stacks[~whole] = -1
        return stacks


def _within(start: int, end: int, keys: np.ndarray) -> np.ndarray:
    return np.where((keys >= start) & (keys < end), keys, -1)
