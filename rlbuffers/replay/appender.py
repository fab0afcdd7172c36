"""Changing a `Replay`'s chains: new steps, cuts, eviction, and repair. The table's lock is held throughout."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlbuffers import native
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
        header, B = self._header, arrival.B
        end, starts = header[END], arrival.starts.copy()
        places, complete = (np.full(B, -1), False) if source is None else self.streams.known(source, B)
        entries = self.streams.entries.take(places, axis=0).T.copy()
        if not complete:
            entries[:, places < 0] = 0
        tips, positions = entries[streams.TIP], entries[streams.POSITION]
        broken = self._continue(arrival, entries, index, starts[:B])

        count, heads = len(starts), np.zeros(len(starts), np.int32)
        writes: list[Write] = []
        if len(fresh := starts.nonzero()[0]):
            keys, writes = self._place_heads(arrival, fresh, heads, end)
        else:
            keys = np.arange(end, end + count, dtype=np.int64)
        writes += [(OBSERVATION, keys, self._stacks.frames(arrival.successors, -1)), (STEP, keys, arrival.steps)]
        new_end = int(keys[-1]) + 1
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
        self._settle(np.arange(max(floor, end), new_end, dtype=np.int64))
        if source is not None:
            entries[streams.NEXT_INDEX] = 0 if index is None else index + 1
            self.streams.entries[places, streams.TIP : streams.DIGEST] = entries[streams.TIP : streams.DIGEST].T
            if outruns_tips:
                gone = np.flatnonzero((self._steps.successors(tips)[1] < 0) & (tips > 0))
                self.streams.entries[places[gone], streams.DIGEST] = streams.digests(arrival.successors, gone - B)
        header[INSERTED] += count
        header[DIRTY] = 0
        return keys

    def _continue(self, arrival: Arrival, entries: np.ndarray, index: int | None, starts: np.ndarray) -> Any:
        """Mark in `starts` [B] the streams whose first step needs a head. Returns which ones are cut, or None."""
        tips, B = entries[streams.TIP], arrival.B
        if index is not None:
            starts |= entries[streams.NEXT_INDEX] != index
        last, newest = self._steps.successors(tips)
        gone, differs = newest <= 0, np.zeros(B, bool)
        for old, new in zip(last, arrival.observations, strict=True):
            native.mark_unequal(differs, old, new[:B])
        is_open = tips > 0
        # A stream whose last observation was evicted goes on from a new head, at its place in the episode.
        if len(behind := (gone & is_open).nonzero()[0]):
            differs[behind] = entries[streams.DIGEST, behind] != streams.digests(arrival.observations, behind)
        starts |= differs
        broken = starts & is_open
        starts |= gone
        return broken if np.count_nonzero(broken) else None

    def _place_heads(
        self, arrival: Arrival, fresh: np.ndarray, heads: np.ndarray, end: int
    ) -> tuple[np.ndarray, list[Write]]:
        firsts = [column[fresh] for column in arrival.observations]
        heads[fresh] = self._stacks.heads(firsts, len(fresh)) if self._stacks.axes else 1
        counts = abs(heads)
        keys = (counts + 1).cumsum(dtype=np.int64) + (end - 1)
        writes: list[Write] = [(OBSERVATION, keys[fresh] - 1, self._stacks.frames(firsts, -1))]
        for back in range(2, self._stacks.size + 1):
            if len(rows := (counts[fresh] >= back).nonzero()[0]):
                frames = self._stacks.frames([column[rows] for column in firsts], -back)
                writes.append((OBSERVATION, keys[fresh[rows]] - back, frames))
        return keys, writes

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
        span = self._header[START], self._header[END]
        admitted, held = self._chain.settle(*span, keys)
        self._header[STEPS] += held
        if admitted:
            self._pool.switch(np.frombuffer(admitted, np.int64), True, span)

    def evict(self, floor: int) -> bool:
        """Returns whether that took some stream's last observation."""
        header = self._header
        if floor <= header[START]:
            return False
        span = header[START], header[END]
        retired, lost, reaches_tips = self._chain.evict(*span, floor)
        if reaches_tips:
            self._remember_tips(floor)
        header[START] = floor
        header[STEPS] -= lost
        if retired:
            self._pool.switch(np.frombuffer(retired, np.int64), False, span)
        return bool(reaches_tips)

    def _remember_tips(self, floor: int) -> None:
        """Before a stream's last observation goes, keep enough to tell whether its next step follows from it."""
        used = self.streams.used
        slots = self._steps.frames(used[:, streams.TIP].copy(), True).reshape(len(used), self._stacks.size)
        going = np.flatnonzero((used[:, streams.TIP] > 0) & ((slots >= 0) & (slots < floor)).any(axis=1))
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
            header[STEPS] += self._chain.settle(start, end, np.arange(low, min(low + _CHUNK, end), dtype=np.int64))[1]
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
