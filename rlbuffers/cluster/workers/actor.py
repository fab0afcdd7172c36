"""The actor of a `RaySampler`: a pool of workers over shared memory, as in a `CpuSampler`, for some of the columns."""

from __future__ import annotations

import itertools
import math
import os
import pickle
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import allocate, nbytes, new_memory
from rlbuffers.buffers.storage import Storage, check_storage, storage_slots
from rlbuffers.cluster.joining import adopt_paths
from rlbuffers.cluster.workers.messages import (
    Forwarded,
    Orders,
    Pickled,
    Report,
    SignalsLike,
    SnapshotLike,
    StorageLike,
    Transfer,
)
from rlbuffers.core.errors import ConfigError
from rlbuffers.sampling.collector import PackedEnds
from rlbuffers.sampling.loop import Signals
from rlbuffers.sampling.policy.snapshots import Snapshot
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.spec import Lane
from rlbuffers.sampling.workers.pool import Crew, WorkerPool
from rlbuffers.schema import Array

_LIVENESS = 0.1  # seconds between checks that the workers live


class Settings(NamedTuple):
    """What every actor of one sampler starts from."""

    version: str
    paths: list[str]
    contents: Pickled  # the factories and `observe`
    crew: Crew  # of the whole sampler, whose numbers the workers keep
    timeout: float | None


def version() -> str:
    return sys.modules["rlbuffers"].__version__


class _LocalWorkers(WorkerPool):
    """Those of a sampler's workers that run here."""

    def __init__(self, settings: Settings) -> None:
        self._ready = False
        super().__init__((), None, Seeds(0), settings.crew, settings.timeout)
        self._ready = True
        self._contents = Forwarded(settings.contents.data)  # type: ignore[assignment]
        self._told: set[int] = set()

    def start(self, index: int, seeds: Seeds) -> None:
        if self._ready:  # the constructor would start them all
            super().start(index, seeds)

    def retire(self, indices: Collection[int]) -> None:
        if own := self._workers.keys() & indices:  # any others ended with the actor before this one
            super().retire(own)

    def send(self, commands: Any) -> None:
        self._told = set()
        super().send(commands)

    def next_report(self, place: str) -> Report:
        """What has come since the last call, once every worker has answered or one has failed."""
        while self._awaited and self._failures.keys() <= self._told:
            self._receive(_LIVENESS)
        replies, self._replies = self._replies, {}
        failures = {index: failure for index, failure in self._failures.items() if index not in self._told}
        self._told.update(failures)
        return Report(place, replies, failures, [index for index in failures if index in self.dead], [])


class _Memory:
    """What the workers share for one set of environments."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.signals = Signals([Lane(0, 0, range(1))], shared=True, spare_cores=False)  # for its stop flag
        self.transfers: dict[int, Transfer] = {}


class _Mailbox:
    """A pickled policy, where the workers can read it."""

    def __init__(self) -> None:
        self._memory = np.zeros(0, np.uint8)
        self.contents: Any = self._memory

    def put(self, data: np.ndarray) -> None:
        if len(self._memory) < len(data):
            self._memory = allocate(Array((), "uint8"), len(data) + len(data) // 8, shared=True)
        self.contents = self._memory[: len(data)]
        self.contents[:] = data


class SamplerActor:
    """Holds some of a sampler's workers. One `run` or `report` at a time has them, and the other methods come
    meanwhile, on other threads."""

    def __init__(self, settings: Settings, cores: float) -> None:
        import ray

        self._place = f"pid {os.getpid()} on {ray.util.get_node_ip_address()}"
        adopt_paths(settings.paths)
        if threading.current_thread() is threading.main_thread():
            # Ray's handler raises SystemExit even in an actor that is exiting, which prints a traceback in the caller.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.environ.get("OMP_NUM_THREADS") == str(int(cores)):  # Ray's doing, and each worker would take as many
            del os.environ["OMP_NUM_THREADS"]
        self._settings, self._pool = settings, _LocalWorkers(settings)
        self._memories: dict[str, _Memory] = {}
        self._mailboxes: defaultdict[str, _Mailbox] = defaultdict(_Mailbox)
        self._orders: Any = None
        self._turn = threading.Condition()
        self._ended: float = -1  # the number of the last orders that have either succeeded or met a failure
        self._succeeded = -1

    def locate(self) -> str:
        """Its process and node. The answer also shows that it lives."""
        return self._place

    def run(self, orders: Orders, weights: np.ndarray | None) -> Report | None:
        """`weights` come only when they are new. Ray fetches them once for all the actors of a node."""
        if (after := orders.after) is not None:
            with self._turn:
                self._turn.wait_for(lambda: self._ended >= after)
                if self._succeeded != after:
                    return None
        succeeded = False
        try:
            self._begin(orders, weights)
            report = self._pool.next_report(self._place)
            succeeded = not report.failures
            if orders.commands[0][1] != "collect":  # environments are made, or loaded, in the other commands
                self._pool.note_strays()
        finally:  # before packing, so that the workers go on to orders that were sent ahead
            self._end(orders.number, succeeded)
        return self._with_columns(report, orders)

    def report(self) -> Report:
        """The rest of a `run` that a failure has cut short."""
        return self._with_columns(self._pool.next_report(self._place), self._orders)

    def _end(self, number: float, succeeded: bool) -> None:
        with self._turn:
            self._ended, self._succeeded = max(self._ended, number), int(number) if succeeded else -1
            self._turn.notify_all()

    def _begin(self, orders: Orders, weights: np.ndarray | None) -> None:
        pool, name, self._orders = self._pool, orders.name, orders
        if self._settings.version != version():
            raise ConfigError(
                f"The caller has rlbuffers {self._settings.version}, but the actor ({self._place}) has {version()}. "
                "Install the same on every node."
            )
        if name == "training":
            pool.columns |= {worker: list(columns) for worker, columns in orders.columns.items()}
        pool.retire(orders.retire)
        for index, seeds in orders.start.items():
            pool.start(index, seeds)
        if weights is not None:
            self._mailboxes[name].put(weights)
        commands: dict[int, Any] = {}
        for workers, command, arguments in orders.commands:
            commands |= dict.fromkeys(workers, (name, command, self._local(name, command, arguments)))
            if command == "close":
                self._memories.pop(name, None)
        pool.send(commands)

    def _with_columns(self, report: Report, orders: Orders) -> Report:
        """The report, with the columns of the workers that have answered."""
        if orders.fetch is None:
            return report
        transfer, replies = self._memories[orders.name].transfers[orders.fetch], report.replies
        for _, neighbours in itertools.groupby(enumerate(sorted(replies)), lambda pair: pair[1] - pair[0]):
            workers = [worker for _, worker in neighbours]
            ends = PackedEnds([pickle.loads(replies[w])[0] for w in workers if orders.commands[0][1] == "collect"])
            columns = range(orders.columns[workers[0]].start, orders.columns[workers[-1]].stop)
            report.parts.append(transfer.pack(columns, [end[2] for end in ends]))
        return report

    def _local(self, name: str, command: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
        if command == "several":
            return tuple((part, self._local(name, part, own)) for part, own in arguments)
        return tuple(self._counterpart(name, argument) for argument in arguments)

    def _counterpart(self, name: str, argument: Any) -> Any:
        if isinstance(argument, Pickled):
            return Forwarded(argument.data)
        if isinstance(argument, SnapshotLike):
            return Snapshot(partial(pickle.loads, self._mailboxes[name].contents), argument.token)
        if isinstance(argument, SignalsLike):
            if name not in self._memories or self._memories[name].number != argument.number:
                self._memories[name] = _Memory(argument.number)
            return self._memories[name].signals
        if isinstance(argument, StorageLike):
            transfers = self._memories[name].transfers
            if argument.number not in transfers:
                transfers[argument.number] = Transfer(self._storage(argument))
            return transfers[argument.number].storage
        return argument

    def _storage(self, like: StorageLike) -> Storage:
        schema, own = pickle.loads(like.schema.data), sum(map(len, self._orders.columns.values()))
        check_storage(storage_slots(schema, like.T, own)[0])
        memory = [new_memory(nbytes(slots), shared=True) for slots in storage_slots(schema, like.T, like.B)]
        return Storage(schema, like.T, like.B, True, memory)

    def halt(self, number: int) -> None:
        """Have the workers abandon the rollout that these signals belong to."""
        for memory in list(self._memories.values()):
            if memory.number == number:
                memory.signals.halt()

    def close(self) -> None:
        self._end(math.inf, False)
        for memory in list(self._memories.values()):
            memory.signals.halt()
        self._pool.close()
