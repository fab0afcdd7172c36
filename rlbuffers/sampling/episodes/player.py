"""A worker's side of whole episodes: it starts the next one in each environment that has become free."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rlbuffers.buffers.rollout import End
from rlbuffers.buffers.storage import BOOTSTRAPPED, Storage
from rlbuffers.envs.source import EnvSource, ResetOptions
from rlbuffers.sampling.loop import Phase
from rlbuffers.sampling.recorder import StorageRecorder
from rlbuffers.schema.heap import spans_in


class EpisodeStart(NamedTuple):
    """How one episode is to begin. With None, the environment keeps its generator, its options or its random key."""

    number: int
    env_id: int  # as the policy sees it
    seed: int | None = None
    options: ResetOptions = None
    random_key: int | None = None


class Order(NamedTuple):
    """What a worker may start in one chunk."""

    queues: Mapping[int | None, list[EpisodeStart]]  # by the column that must play them, or None for any column
    max_steps: int | None
    is_first: bool  # of its call, so that no episode goes on from the chunk before


class Segment(NamedTuple):
    """The rows `start` to `stop` of a chunk's `column`, which belong to the episode `number`."""

    number: int
    column: int
    start: int
    stop: int
    end: End | None  # if the episode ended there


class EpisodePlayer:
    """Plays chunks in one storage. `storage.playing` tells whoever runs the policy which columns need an action."""

    def __init__(self, storage: Storage, recorders: Mapping[EnvSource, StorageRecorder]) -> None:
        self._storage, self._recorders = storage, recorders
        self._running: dict[int, tuple[int, int]] = {}  # by column: the episode's number, and its first row here
        self._places: dict[EnvSource, list[int]] = {source: [] for source in recorders}  # of those, in each source
        self._queues: dict[int | None, deque[EpisodeStart]] = {}
        self._max_steps: int | None = None
        self._segments: list[Segment] = []
        self._lengths = [  # of the fields with no maximum, in the rows that a chunk's steps write
            spans.length[int(name in BOOTSTRAPPED) :, source.columns.start : source.columns.stop]
            for name, node in storage.rows._items()
            for spans in spans_in(node)
            for source in recorders
        ]

    def take(self, order: Order) -> None:
        self._queues = {column: deque(starts) for column, starts in order.queues.items()}
        self._max_steps, self._segments = order.max_steps, []
        if order.is_first:
            self._running.clear()
            for places in self._places.values():
                places.clear()

    def start_chunk(self) -> None:
        """Idle rows are never written, so they must not keep addresses in the heap of the chunk before."""
        for lengths in self._lengths:
            lengths[...] = 0
        for source in self._recorders:
            self._start_episodes(source, 0)

    def steps(self) -> Iterator[int]:
        """The stop rule: until no episode is running, or the chunk is full."""
        for t in range(self._storage.T):
            if not self._running:
                return
            yield t

    def finish_chunk(self) -> list[Segment]:
        for column, (number, start) in self._running.items():
            self._segments.append(Segment(number, column, start, self._storage.T, None))
            self._running[column] = number, 0
        return self._segments

    def compile_step(self, source: EnvSource) -> Phase:
        places, recorder = self._places[source], self._recorders[source]
        step_source, ends = source.compile_step(recorder, places), recorder.ends

        def step(t: int) -> None:
            if not places:
                return
            earlier = len(ends)
            step_source(t)
            if len(ends) > earlier:
                self._end_episodes(source, ends[earlier:])
                if t + 1 < self._storage.T:  # otherwise the next chunk's order decides
                    self._start_episodes(source, t + 1)

        return step

    def _end_episodes(self, source: EnvSource, ends: list[End]) -> None:
        for end in ends:
            t, column, *_ = end
            if column in self._running:  # a vector environment's columns play on until all have ended once
                number, start = self._running.pop(column)
                self._segments.append(Segment(number, column, start, t + 1, end))
                self._places[source].remove(column - source.columns.start)
                source.set_staggers({column: 0})

    def _start_episodes(self, source: EnvSource, t: int) -> None:
        places, storage, recorder = self._places[source], self._storage, self._recorders[source]
        if source.steps_together and places:
            return
        starts = {}
        for column in source.columns:
            if column not in self._running:
                if queue := self._queues.get(column) or self._queues.get(None):
                    starts[column] = start = queue.popleft()
                    self._running[column] = start.number, t
                    places.append(column - source.columns.start)
                storage.playing[column] = column in starts
        if not starts:
            return
        places.sort()
        wanted = dict.fromkeys(starts, self._max_steps or 0)
        if source.steps_together:  # its spare columns repeat an episode
            starts = {column: starts.get(column, start) for column in source.columns}
        source.reset(recorder, {column: _reset_keywords(start) for column, start in starts.items()}, t)
        source.set_staggers(dict.fromkeys(starts, 0) | wanted)
        for column, start in starts.items():
            recorder.start_episode(column, t)
            storage.env_id[column], storage.playing[column] = start.env_id, True
            if start.random_key is not None:
                storage.carry.key[column] = start.random_key


def _reset_keywords(start: EpisodeStart) -> dict[str, Any]:
    return {name: value for name, value in (("seed", start.seed), ("options", start.options)) if value is not None}
