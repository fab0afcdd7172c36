"""Changing a `Replay`'s chains: new steps, cuts, eviction, and repair. The table's lock is held throughout."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlbuffers.core.tree import leaves
from rlbuffers.native.twins import chain as link
from rlbuffers.replay import streams
from rlbuffers.replay.arrivals import Arrival
from rlbuffers.replay.header import BEAT, DIRTY, END, INSERTED, START, STEPS, STREAM_CHANGES, Header
from rlbuffers.replay.pool import Pool
from rlbuffers.replay.stacks import Stacks
from rlbuffers.replay.steps import FIRST, OBSERVATION, STEP, TERMINATED, TRUNCATED, Steps
from rlbuffers.replay.store import Store, Write

_GIVEN = link.ENDED | link.TERMINATED | link.LOST
_CHUNK = 1 << 18


class Appender:
    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        header: Header,
        store: Store,
        pool: Pool,
        chain: Any,
        steps: Steps,
        stacks: Stacks,
        first_mass: float | None,
    ) -> None:
        """`first_mass` is None if the selector has no masses."""
        self._links, self.streams = arrays["links"], streams.Streams(arrays["streams"], header)
        self._header, self._store, self._pool, self._chain = header, store, pool, chain
        self._steps, self._stacks, self._first_mass = steps, stacks, first_mass
        self._truncated = store.mover(STEP, [len(leaves(store.layouts[STEP])) + TRUNCATED])

    def append(self, arrival: Arrival, masses: np.ndarray | None, source: int | None, index: int | None) -> np.ndarray:
        """Store steps, and return their keys. With no `source` they are a whole episode, which continues nothing."""
        header, B, count = self._header, arrival.B, len(arrival.starts)
        start, end, starts = header[START], header[END], arrival.starts.copy()
        places, complete = (np.full(B, -1, np.int64), False) if source is None else self.streams.known(source, B)
        indices, positions, tips = cursors = self.streams.read(places)
        if index is not None:
            starts[:B] |= indices != index
        self._steps.mark_changed(starts if count == B else starts[:B], tips, arrival.observations)
        keys, heads = np.empty(count, np.int64), np.empty(count, np.int32)
        headed, interrupted = self._chain.place(start, end, keys, heads, starts, tips)
        broken = self._broken(arrival, places, tips, starts[:B], heads[:B]) if interrupted else None
        writes = self._head_writes(arrival, keys, heads, end) if headed else []
        writes += (OBSERVATION, keys, self._stacks.frames(arrival.successors, -1)), (STEP, keys, arrival.steps)
        new_end = keys.item(-1) + 1
        if not end:
            self._store.expect_streams(B)
        floor, placement = self._store.plan(writes, new_end - end)

        header[DIRTY] = 1
        if broken is not None:
            self._cut(tips[broken])
            positions[broken] = 0
        if source is not None and not complete:
            self.streams.claim(source, places, self._cut)
        outruns_tips = self.evict(floor) or floor > end
        steps = arrival.steps
        self._chain.link(
            floor, new_end, keys, heads, steps[TERMINATED], steps[TRUNCATED], steps[FIRST], tips, positions
        )
        self._store.write(writes, floor, placement)
        if self._first_mass is not None:
            self._pool.enter(keys, masses, self._first_mass, (floor, new_end))
        header[END] = new_end
        self._settle(np.arange(max(floor, end), new_end, dtype=np.int64) if headed else keys)
        if source is not None:
            indices.fill(0 if index is None else index + 1)
            self.streams.write(places, cursors)
            if outruns_tips:
                gone = np.flatnonzero((self._steps.successors(tips)[1] < 0) & (tips > 0))
                self.streams.entries[places[gone], streams.DIGEST] = streams.digests(arrival.successors, gone - B)
        header[INSERTED] += count
        header[DIRTY] = 0
        return keys

    def _broken(
        self, arrival: Arrival, places: np.ndarray, tips: np.ndarray, starts: np.ndarray, heads: np.ndarray
    ) -> np.ndarray:
        """Which streams have an open episode that their first new step does not continue. Each array is [B]."""
        is_open = tips > 0
        broken = is_open & starts
        # A stream whose last observation was evicted may go on from a new head, at its place in the episode.
        if len(evicted := np.flatnonzero(is_open & ~starts & (heads > 0))):
            remembered = self.streams.entries[places[evicted], streams.DIGEST]
            broken[evicted] = remembered != streams.digests(arrival.observations, evicted)
        return broken

    def _head_writes(self, arrival: Arrival, keys: np.ndarray, heads: np.ndarray, end: int) -> list[Write]:
        """The first observations. Where a stack needs more than one slot, `heads` and `keys` are changed to fit."""
        fresh = heads.nonzero()[0]
        firsts = [column.take(fresh, 0) for column in arrival.observations]
        if self._stacks.axes:
            heads[fresh] = self._stacks.heads(firsts, len(fresh))
            keys[:] = (abs(heads) + 1).cumsum(dtype=np.int64) + (end - 1)
        writes: list[Write] = [(OBSERVATION, keys[fresh] - 1, self._stacks.frames(firsts, -1))]
        for back in range(2, self._stacks.size + 1):
            if len(rows := (abs(heads[fresh]) >= back).nonzero()[0]):
                frames = self._stacks.frames([column[rows] for column in firsts], -back)
                writes.append((OBSERVATION, keys[fresh[rows]] - back, frames))
        return writes

    def note_lost(self, count: int, episodes: int) -> None:
        header, end = self._header, self._header[END]
        floor, placement = self._store.plan([], count)
        header[DIRTY] = 1
        self.evict(floor)
        self._store.write([], floor, placement)
        keys = np.arange(max(floor, end), end + count, dtype=np.int64)
        slots = keys % len(self._links)
        self._links[slots] = 0, 0, 1, link.LOST | link.ENDED
        self._links[slots[:episodes], link.POSITION] = 0
        header[END] = end + count
        self._settle(keys)
        header[DIRTY] = 0

    def cut(self, source: int | None) -> None:
        """End the open episodes of a source, or of all."""
        used = self.streams.used
        chosen = slice(None) if source is None else used[:, streams.SOURCE] == source
        self._header[DIRTY] = 1
        self._cut(used[chosen, streams.TIP])
        used[chosen, streams.TIP : streams.POSITION + 1] = 0
        self._header[DIRTY] = 0

    def _cut(self, tips: np.ndarray) -> None:
        tips = np.sort(tips[tips >= max(self._header[START], 1)])
        self._truncated.scatter(tips, [np.ones(len(tips), bool)], 0)
        self._links[tips % len(self._links), link.FLAGS] |= link.ENDED
        self._settle(tips)

    def _settle(self, keys: np.ndarray) -> None:
        self._header[STEPS] += self._chain.settle(self._header[START], self._header[END], keys)

    def evict(self, floor: int) -> bool:
        """Returns whether that took some stream's last observation."""
        header = self._header
        if floor <= header[START]:
            return False
        lost, reaches_tips = self._chain.evict(header[START], header[END], floor)
        if reaches_tips:
            self._remember_tips(floor)
        header[START] = floor
        header[STEPS] -= lost
        return bool(reaches_tips)

    def _remember_tips(self, floor: int) -> None:
        """Before a stream's last observation goes, keep enough to tell whether its next step follows from it."""
        used = self.streams.used
        # Without stacks, an observation goes with its step's slot.
        tips, frames = used[:, streams.TIP], self._stacks.size
        going = np.flatnonzero((tips >= max(self._header[START], 1)) & ((tips < floor) | (frames > 1)))
        slots = self._steps.frames(tips[going], True).reshape(len(going), frames)
        going = going[((slots >= 0) & (slots < floor)).any(axis=1)]
        last = self._steps.successors(used[going, streams.TIP])[0]
        used[going, streams.DIGEST] = streams.digests(last, np.arange(len(going)))

    def rebuild(self) -> None:
        """An episode that a dead writer left open, with no stream to continue it, is cut."""
        header, capacity = self._header, len(self._links)
        start, end = header[START], header[END]
        links = self._links[: min(end, capacity)]
        links[:, link.NEXT] = 0
        links[:, link.FLAGS] &= _GIVEN
        header[STEPS] = 0
        for low in range(start, end, _CHUNK):
            self._settle(np.arange(low, min(low + _CHUNK, end), dtype=np.int64))
            header[BEAT] += 1
        self._pool.rebuild(links[:, link.FLAGS] & link.DRAWABLE > 0)

        slots = np.flatnonzero(
            (links[:, link.POSITION] >= 0) & (links[:, link.FLAGS] & link.ENDED == 0) & (links[:, link.NEXT] == 0)
        )
        keys = start + (slots - start) % capacity
        loose, used = keys[keys < end], self.streams.used
        marked = np.empty(len(loose), bool)  # a cut sets this before it sets ENDED
        self._truncated.gather(loose, [marked])
        tips = used[:, streams.TIP]
        sound = np.isin(tips, loose[~marked]) | ((tips > 0) & (tips < start))
        used[~sound, streams.TIP : streams.POSITION + 1] = 0
        header[STREAM_CHANGES] += 1
        self._cut(np.setdiff1d(loose, tips))
