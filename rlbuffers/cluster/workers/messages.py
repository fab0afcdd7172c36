"""What a `RaySampler` and its actors say to each other."""

from __future__ import annotations

from typing import NamedTuple

from rlbuffers.cluster.workers.stand_ins import PickledCall
from rlbuffers.cluster.workers.transfer import PackedColumns
from rlbuffers.workers.messages import Failure
from rlbuffers.workers.pool import WorkerConfig


class ActorSettings(NamedTuple):
    """What every actor of one sampler starts from."""

    version: str  # of the caller's rlbuffers
    import_paths: list[str]
    config: WorkerConfig  # of the whole sampler, so that a worker has one index everywhere
    timeout: float | None
    workers: int  # the most that any actor has for training, and so for an evaluation


class PickledStartup(NamedTuple):
    """A worker's `Startup`, whose `make_handler` only the worker unpickles."""

    make_handler: bytes
    seed: int
    needs_torch: bool


class Work(NamedTuple):
    """One actor's share of a `Pool.send`."""

    calls: dict[int, PickledCall]  # by worker
    columns: dict[int, list[int]]  # by worker
    evaluating: bool  # an actor keeps one policy for its training workers, and one for its evaluation workers
    fills: int | None  # the number of the storage whose columns go back
    in_use: set[int]  # the numbers of the stand-ins that the caller still has


class Request(NamedTuple):
    """The actor retires some workers, starts some, and then has them do the `work`."""

    number: int
    retire: set[int]
    start: dict[int, PickledStartup]
    work: Work
    after: int | None  # for a prefetched rollout: the number of the request that must succeed first


class Report(NamedTuple):
    """What some of an actor's workers have answered."""

    location: str  # of the actor
    replies: dict[int, bytes]
    failures: dict[int, Failure]
    dead: set[int]  # among the workers that failed
    warnings: list[str]
    columns: list[PackedColumns]
