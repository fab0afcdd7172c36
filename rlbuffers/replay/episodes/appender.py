"""Changing a `Replay`'s chains: new steps, cuts, eviction, and repair. The table's lock is held throughout."""

from __future__ import annotations

import numpy as np

from rlbuffers import native
from rlbuffers.core.tree import leaves
from rlbuffers.native.twins import chain as link
from rlbuffers.native.twins.chain import StepChain
from rlbuffers.replay.episodes import streams
from rlbuffers.replay.episodes.frame_stacks import FrameStacks
from rlbuffers.replay.episodes.step_batch import StepBatch
from rlbuffers.replay.episodes.steps import FIRST, OBSERVATION, STEP, TERMINATED, TRUNCATED, Steps
from rlbuffers.replay.storage.header import DIRTY, END, HEARTBEAT, INSERTED, START, STEPS, STREAM_CHANGES, Header
from rlbuffers.replay.storage.pool import Pool
from rlbuffers.replay.storage.records import RecordStore, Write

_CHUNK, _KEY = 1 << 18, np.dtype(np.int64)


class Appender:
    """Writes steps into a `Replay`, and keeps the links, the streams and the counters in step."""

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        header: Header,
        store: RecordStore,
        pool: Pool,
        chain: StepChain,
        steps: Steps,
        stacks: FrameStacks,
        first_mass: float | None,
        successors: bool,
        across: bool,
    ) -> None:
        """`first_mass` is None if the selector has no masses. `successors` and `across` are as the `chain` has them."""
        self._needs_successors, self._across = successors, across
        self._links, self.streams = arrays["links"], streams.Streams(arrays["streams"], header)
        self._header, self._store, self._pool, self._chain = header, store, pool, chain
        self._steps, self._stacks, self._first_mass = steps, stacks, first_mass
        self._truncated = store.mover(STEP, [len(leaves(store.layouts[STEP])) + TRUNCATED])
        observation_mover, step_mover = store.joint_mover(OBSERVATION), store.joint_mover(STEP)
        self._kernel = None  # stacks and a heap need more than a copy of each field
        if observation_mover and step_mover and not stacks.axes and not store.has_jagged:
            memory = self.streams.entries, arrays["header"], len(self._links)
            self._kernel = native.step_appender(chain, observation_mover, step_mover, *memory, first_mass or 0.0)

    def append(self, batch: StepBatch, masses: np.ndarray | None, source: int, index: int | None) -> np.ndarray:
        """Store steps, and return their keys [T * B].

        Args:
            masses: [T * B], one for all, or None for the default.
            source: whose streams the steps continue.
            index: the rollout's index. A gap since the source's last rollout cuts the source's episodes.
        """
        B = batch.B
        stream_rows, complete = self.streams.look_up(source, B)
        if complete and batch.T == 1 and self._kernel and batch.successor_unknown is None:
            # Most single steps cut no episode, and then one kernel does all that follows.
            if self._store.is_file:
                self._store.plan((), 2 * B)
            keys, number = np.empty(B, _KEY), -1 if index is None else index
            if self._kernel.append(
                keys, stream_rows, number, batch.observations, batch.next_observations, batch.steps, masses
            ):
                return keys

        # Decide where each step goes. Nothing changes yet, so a refusal leaves the table as it was.
        header, count = self._header, batch.T * B
        start, end, starts = header[START], header[END], batch.steps[FIRST].copy()
        steps = [*batch.steps[:FIRST], np.empty(count, bool)]  # `link` fills `first`
        indices, positions, last_keys = cursors = self.streams.read(stream_rows)
        if index is not None:
            starts[:B] |= indices != index
        self._steps.mark_changed(starts if count == B else starts[:B], last_keys, batch.observations)
        keys, heads = np.empty(count, np.int64), np.empty(count, np.int32)
        head_count, interrupted = self._chain.place(start, end, keys, heads, starts, last_keys)
        broken = None
        if interrupted:
            broken = self._interrupted_streams(batch, stream_rows, last_keys, starts[:B], heads[:B])
        writes = self._head_writes(batch, keys, heads, end) if head_count else []
        writes += (OBSERVATION, keys, self._stacks.frames(batch.next_observations, -1)), (STEP, keys, steps)
        new_end = keys.item(-1) + 1
        if not end:
            self._store.expect_streams(B)
        new_start, placement = self._store.plan(writes, new_end - end)

        # Cut, evict, store, and publish.
        header[DIRTY] = 1
        if broken is not None:
            self._cut(last_keys[broken])
            positions[broken] &= link.STREAM_PART
        if not complete:
            self.streams.claim(source, stream_rows, self._cut, self._across)
        evicts_last_observations = self.evict(new_start) or new_start > end
        (terminated, truncated, first), unknown = steps[TERMINATED:], batch.successor_unknown
        self._chain.link(new_start, new_end, keys, heads, terminated, truncated, first, last_keys, positions, unknown)
        self._store.write(writes, new_start, placement)
        if self._first_mass is not None:
            self._pool.add_masses(keys, masses, self._first_mass, new_start, new_end)
        header[END] = new_end
        self._settle(np.arange(max(new_start, end), new_end, dtype=np.int64) if head_count else keys)
        if unknown is not None:
            self._end_before(keys[unknown & (keys >= new_start)])
        indices.fill(0 if index is None else index + 1)
        self.streams.write(stream_rows, cursors)
        if evicts_last_observations:
            _, newest_frames = self._steps.successors(last_keys)
            gone = np.flatnonzero((newest_frames < 0) & (last_keys > 0))
            digests = streams.digests(batch.next_observations, gone - B)  # the batch's last B rows
            self.streams.entries[stream_rows[gone], streams.DIGEST] = digests
        header[INSERTED] += count
        header[DIRTY] = 0
        return keys

    def _interrupted_streams(
        self, batch: StepBatch, stream_rows: np.ndarray, last_keys: np.ndarray, starts: np.ndarray, heads: np.ndarray
    ) -> np.ndarray:
        """Which streams have an open episode that their first new step does not continue. Each array is [B]."""
        is_open = last_keys > 0
        broken = is_open & starts
        # A stream whose last observation was evicted may go on from a new head, at its place in the episode.
        if len(evicted := np.flatnonzero(is_open & ~starts & (heads > 0))):
            remembered = self.streams.entries[stream_rows[evicted], streams.DIGEST]
            broken[evicted] = remembered != streams.digests(batch.observations, evicted)
        return broken

    def _head_writes(self, batch: StepBatch, keys: np.ndarray, heads: np.ndarray, end: int) -> list[Write]:
        """The writes of the episodes' first observations. Where a stack of frames needs more than one slot, `heads`
        and `keys` are changed to fit.
        """
        with_head = heads.nonzero()[0]
        firsts = [_take(column, with_head) for column in batch.observations]
        if self._stacks.axes:
            heads[with_head] = self._stacks.heads(firsts, len(with_head))
            keys[:] = (abs(heads) + 1).cumsum(dtype=np.int64) + (end - 1)
        writes: list[Write] = [(OBSERVATION, keys[with_head] - 1, self._stacks.frames(firsts, -1))]
        for back in range(2, self._stacks.size + 1):
            if len(rows := (abs(heads[with_head]) >= back).nonzero()[0]):
                frames = self._stacks.frames([column[rows] for column in firsts], -back)
                writes.append((OBSERVATION, keys[with_head[rows]] - back, frames))
        return writes

    def note_lost(self, count: int, episodes: int) -> None:
        header, end = self._header, self._header[END]
        new_start, placement = self._store.plan([], count)
        header[DIRTY] = 1
        self.evict(new_start)
        self._store.write([], new_start, placement)
        keys = np.arange(max(new_start, end), end + count, dtype=np.int64)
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
        self._cut(used[chosen, streams.LAST_KEY])
        self.streams.end_episodes(chosen)
        self._header[DIRTY] = 0

    def _cut(self, last_keys: np.ndarray) -> None:
        last_keys = np.sort(last_keys[last_keys >= max(self._header[START], 1)])
        self._truncated.scatter(last_keys, [np.ones(len(last_keys), bool)], 0)
        self._links[last_keys % len(self._links), link.FLAGS] |= link.ENDED
        self._settle(last_keys)

    def _end_before(self, keys: np.ndarray) -> None:
        """The step before one that has no successor is truncated if the view needs successors, and only then."""
        links = self._links[keys % len(self._links)]
        before = (keys - links[:, link.BACK])[links[:, link.FLAGS] & link.NO_SUCCESSOR > 0]
        before = before[self._links[before % len(self._links), link.POSITION] >= 0]
        self._truncated.scatter(before, [np.full(len(before), self._needs_successors)], self._header[START])

    def _settle(self, keys: np.ndarray) -> None:
        """Link new or newly ended slots to their episodes, and mark the steps that have become drawable."""
        self._header[STEPS] += self._chain.settle(self._header[START], self._header[END], keys)

    def evict(self, new_start: int) -> bool:
        """Drop the keys below `new_start`. Returns whether that took some stream's last observation."""
        header = self._header
        if new_start <= header[START]:
            return False
        lost, evicts_last_observations = self._chain.evict(header[START], header[END], new_start)
        if evicts_last_observations:
            self._digest_last_observations(new_start)
        header[START] = new_start
        header[STEPS] -= lost
        return bool(evicts_last_observations)

    def _digest_last_observations(self, new_start: int) -> None:
        """Hash each last observation that is about to go, to tell later whether its stream's next step follows."""
        used = self.streams.used
        # Without stacks, an observation goes with its step's slot.
        last_keys, frames = used[:, streams.LAST_KEY], self._stacks.size
        evicted = np.flatnonzero((last_keys >= max(self._header[START], 1)) & ((last_keys < new_start) | (frames > 1)))
        slots = self._steps.frames(last_keys[evicted], True).reshape(len(evicted), frames)
        evicted = evicted[((slots >= 0) & (slots < new_start)).any(axis=1)]
        last, _ = self._steps.successors(used[evicted, streams.LAST_KEY])
        used[evicted, streams.DIGEST] = streams.digests(last, np.arange(len(evicted)))

    def rebuild(self) -> None:
        """Recompute what is derived from the links. An open episode that no stream can continue is cut."""
        header, capacity = self._header, len(self._links)
        start, end = header[START], header[END]
        links = self._links[: min(end, capacity)]
        links[:, link.NEXT] = 0
        links[:, link.FLAGS] &= link.GIVEN_FLAGS
        header[STEPS] = 0
        for low in range(start, end, _CHUNK):
            self._settle(np.arange(low, min(low + _CHUNK, end), dtype=np.int64))
            header[HEARTBEAT] += 1
        self._pool.rebuild(links[:, link.FLAGS] & link.DRAWABLE > 0)

        def keys_where(chosen: np.ndarray) -> np.ndarray:
            keys = start + (np.flatnonzero(chosen) - start) % capacity
            return keys[keys < end]

        position, flags, is_last = links[:, link.POSITION], links[:, link.FLAGS], links[:, link.NEXT] == 0
        self._end_before(keys_where(flags & link.NO_SUCCESSOR > 0))
        open_keys, used = keys_where((position >= 0) & (flags & link.ENDED == 0) & is_last), self.streams.used
        truncated = np.empty(len(open_keys), bool)  # a cut sets this before it sets ENDED
        self._truncated.gather(open_keys, [truncated])
        last_keys = used[:, streams.LAST_KEY]
        is_open = np.isin(last_keys, open_keys[~truncated]) | ((last_keys > 0) & (last_keys < start))
        self.streams.end_episodes(~is_open)
        # A writer that died may have left an entry that is not its stream's last step. Such a stream starts anew.
        heads, last = keys_where(position < -1), np.abs(last_keys)
        is_stale = (last >= end) | np.isin(last, heads + 2 + position[heads % capacity])
        is_stale |= (last >= start) & (self._links[last % capacity, link.NEXT] != 0)
        used[is_stale, streams.LAST_KEY : streams.POSITION + 1] = 0
        header[STREAM_CHANGES] += 1
        self._cut(np.setdiff1d(open_keys, last_keys))


def _take(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return column.take(rows, 0) if type(column) is np.ndarray else column[rows]
