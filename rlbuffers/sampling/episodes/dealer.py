"""The caller's side of whole episodes: it deals them out to the workers anew for each chunk."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rlbuffers.core.errors import WorkerError
from rlbuffers.sampling.collector import Collector
from rlbuffers.sampling.episodes.player import EpisodeStart, Order
from rlbuffers.sampling.policy.replica import PolicyCopy
from rlbuffers.sampling.policy.tracker import Snapshot
from rlbuffers.sampling.state import Filled
from rlbuffers.sampling.worker_groups import InPool, given_up


class Chunk(NamedTuple):
    filled: Filled
    abandoned: list[int]  # the episodes whose rows so far are void, since their worker was replaced. They start again


class Dealer:
    """`episodes` pairs each start with the column that must play it, or with None. They are numbered from 0."""

    def __init__(self, collector: Collector, episodes: Iterable[tuple[int | None, EpisodeStart]]) -> None:
        self._collector = collector
        self._episodes = {start.number: (column, start) for column, start in episodes}
        self._waiting: defaultdict[int | None, deque[EpisodeStart]] = defaultdict(deque)
        for column, start in self._episodes.values():
            self._waiting[column].append(start)
        self._running: dict[int, int] = {}  # each busy column's episode
        self._restarts: Counter[int] = Counter()  # by worker

    def play(self, snapshot: Snapshot, max_steps: int | None) -> Iterator[Chunk]:
        """Chunks until every episode has ended. Each lasts until the next is asked for."""
        collector, is_first = self._collector, True
        spare = collector.B * collector.chunk_steps
        while self._running or any(self._waiting.values()):
            queues = self._deal(spare)
            filled = collector.play(snapshot, {w: Order(own, max_steps, is_first) for w, own in queues.items()})
            abandoned = self._abandon(filled)
            self._running = {each.column: each.number for each in filled.segments if each.end is None}
            started = {each.number for each in filled.segments}
            dealt = (start.number for own in queues.values() for queue in own.values() for start in queue)
            for number in sorted([*(number for number in dealt if number not in started), *abandoned], reverse=True):
                column, start = self._episodes[number]
                self._waiting[column].appendleft(start)
            yield Chunk(filled, abandoned)
            # Twice what has just been played is plenty, and sending more would cost time.
            spare, is_first = 2 * len(started), False
            if isinstance(snapshot, PolicyCopy):  # all chunks are one rollout, so it keeps what it writes to itself
                snapshot = snapshot._replace(undoes_writes=False)

    def _deal(self, spare: int) -> dict[int, dict[int | None, list[EpisodeStart]]]:
        """Each worker's queues: an episode for each of its free columns, and then its share of `spare` more."""
        collector, anywhere = self._collector, self._waiting[None]
        width = collector.vectors[0].width if collector.vectors else 1
        queues: dict[int, dict[int | None, list[EpisodeStart]]] = {}
        free, every = [], []  # for each worker, its index once for each of its environments
        for worker, columns in collector.columns.items():
            pinned = (column for column in columns if self._waiting.get(column))
            queues[worker] = {None: [], **{b: _take(self._waiting[b], collector.chunk_steps) for b in pinned}}
            envs = [columns[i : i + width] for i in range(0, len(columns), width)]
            free.append([worker for env in envs if self._running.keys().isdisjoint(env)])
            every.append([worker] * len(envs))
        later = itertools.islice(itertools.cycle(_in_turns(every)), -(-spare // width))
        for worker in itertools.chain(_in_turns(free), later):
            if not anywhere:
                break
            queues[worker][None] += _take(anywhere, width)
        return queues

    def _abandon(self, filled: Filled) -> list[int]:
        """An episode that kills its worker late would otherwise be tried for ever, so the limit spans all chunks."""
        workers = self._collector.workers
        lost = []
        for worker, columns, cause in filled.restarts:
            assert isinstance(workers, InPool) and workers.max_restarts is not None
            lost += [self._running.pop(column) for column in columns if column in self._running]
            self._restarts[worker] += 1
            if self._restarts[worker] > workers.max_restarts:
                raise given_up(f"Worker {worker}", workers.max_restarts, WorkerError(cause))
        return lost


def _take(queue: deque[EpisodeStart], count: int) -> list[EpisodeStart]:
    return [queue.popleft() for _ in range(min(count, len(queue)))]


def _in_turns(lists: list[list[int]]) -> list[int]:
    """The first of each list, then the second of each, and so on."""
    return [item for items in itertools.zip_longest(*lists) for item in items if item is not None]
