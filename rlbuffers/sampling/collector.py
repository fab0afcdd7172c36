"""One set of environments on a pool, with the storages that it fills."""

from __future__ import annotations

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlbuffers.buffers.rollout import End
from rlbuffers.buffers.storage import Storage
from rlbuffers.buffers.tensors import device_of, to_torch
from rlbuffers.core.machine import usable_cores
from rlbuffers.core.tree import is_module, leaves
from rlbuffers.sampling.actor import call_module
from rlbuffers.sampling.factories import export_registry
from rlbuffers.sampling.host import SERVED, EnvPlan
from rlbuffers.sampling.loop import Signals, Stopped
from rlbuffers.sampling.pool import LocalPool, WorkerPool
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.server import Server
from rlbuffers.sampling.snapshots import Snapshot
from rlbuffers.sampling.spec import BatchSpec, lanes_for, split
from rlbuffers.schema import Schema

_ORIGIN = 0  # the key of the storage of no steps, where resets go
_STOPPING = 2.0  # seconds for a rollout to notice that it should stop


@dataclass(frozen=True)
class Serving:
    """How the caller runs the policy for its workers."""

    device: str
    groups: int
    cuda_graph: bool


class Filled(NamedTuple):
    storage: Storage
    ends: list[End]
    crops: dict[str, int]


class Collector:
    def __init__(self, pool: LocalPool | WorkerPool, name: str, spec: BatchSpec, serving: Serving | None) -> None:
        self._pool, self._name, self._spec, self._serving = pool, name, spec, serving
        self._lanes = lanes_for(spec.B, pool.size, serving.groups if serving else 1)
        self._workers = sorted({lane.worker for lane in self._lanes})
        self._signals = Signals(self._lanes, pool.shared, spare_cores=usable_cores() > pool.size)
        self._server: Server | None = None
        self._storages: list[Storage] = []
        self._latest = _ORIGIN
        self._job: Job | None = None
        self.schema: dict[str, Schema] = {}

    def open(self, plan: EnvPlan, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Seeds) -> None:
        """Make the environments, and learn what the user did not declare."""
        pool, registry = self._pool, export_registry() if self._pool.shared else []
        shares = {w: [lane for lane in self._lanes if lane.worker == w] for w in self._workers}
        if isinstance(pool, WorkerPool) and not pool.columns:
            pool.columns = {w: [b for lane in lanes for b in lane.columns] for w, lanes in shares.items()}
        pool.send({w: (self._name, "open", (lanes, self._signals, plan, registry)) for w, lanes in shares.items()})
        pool.gather(patient=False)
        self.schema = self._ask_first("describe", given, maxima, seeds)
        self._add_storage(0)
        if serving := self._serving:
            groups = split(range(self._spec.B), serving.groups)
            self._server = Server(groups, self._signals, serving.device, serving.cuda_graph, bool(plan.quotas))

    def reset(self, seeds: Seeds, reseed: bool, stagger: int = 0) -> None:
        self._storages[_ORIGIN].carry.key[:] = self._storages[self._latest].carry.key
        self._ask("reset", _ORIGIN, seeds, reseed, stagger, patient=False)
        self._latest = _ORIGIN

    def materialize(self, policy: Any) -> bool:
        """Call a module that has lazy layers, or each copy would draw weights of its own. Whether it had any."""
        if not is_module(policy) or not any(map(sys.modules["torch"].nn.parameter.is_lazy, policy.parameters())):
            return False
        step = to_torch(self._storages[_ORIGIN].following, device_of(policy))
        call_module(policy, step, leaves(step))
        return True

    def probe(self, snapshot: Snapshot) -> None:
        """Complete the schema with what one call of the policy returns."""
        if self._server:
            self.schema["policy_info"] = self._server.probe(self._storages[_ORIGIN], snapshot)
        else:
            self.schema["policy_info"] = self._ask_first("probe", _ORIGIN, snapshot)

    def reserve(self, count: int) -> None:
        """See that there are `count` storages for rollouts."""
        while len(self._storages) <= count:
            self._add_storage(self._spec.T)

    def prepare(self, snapshot: Snapshot | None, spare_latest: bool = False) -> Callable[[], Filled]:
        """Set a rollout up, into the latest one's storage unless it is to be spared. The result fills it."""
        pool, source = self._pool, self._latest
        key = 3 - source if spare_latest and source != _ORIGIN else max(source, 1)
        self.reserve(key)
        target, serve = self._storages[key], None
        if self._server and snapshot and isinstance(pool, WorkerPool):
            serve = self._server.prepare(self._storages[source], target, snapshot, pool.check)
        command = (self._name, "collect", (source, key, SERVED if serve else snapshot))

        def fill() -> Filled:
            self._latest = key
            pool.send(dict.fromkeys(self._workers, command))
            crops = Counter(serve() if serve else ())
            replies = pool.gather(patient=False)
            for _, counts in replies:
                crops.update(counts)
            return Filled(target, list(itertools.chain.from_iterable(ends for ends, _ in replies)), dict(crops))

        return fill

    def in_background(self, fill: Callable[[], Filled]) -> Job:
        self._job = Job(fill)
        return self._job

    @property
    def streaming(self) -> bool:
        """Whether a rollout is going on in the background."""
        return self._job is not None and self._job.is_alive()

    def each(self, function: Callable[[Any, int], Any]) -> list[Any]:
        """`function(env, column)` for every environment, where it lives."""
        results = {b: result for reply in self._ask("each", function) for b, result in reply.items()}
        return [results[b] for b in range(self._spec.B)]

    def dismiss(self) -> None:
        """Close the environments, and leave the pool to others."""
        self._ask("close")

    def wind_down(self) -> None:
        """After a failure, give the workers that are still in the command a moment to leave it."""
        self._signals.halt()
        if isinstance(self._pool, WorkerPool):
            self._pool.drain(_STOPPING)

    def stop(self) -> None:
        """Abandon any rollout in progress, and let go of the memory."""
        self._signals.halt()
        if self._job is not None:
            self._job.abandon()
        if self._server:
            self._server.close()
        self._storages, self._job, self._server = [], None, None
        self._signals = Signals(self._lanes, shared=False, spare_cores=False)

    def _add_storage(self, T: int) -> None:
        storage = Storage(self.schema, T, self._spec.B, self._pool.shared)
        self._ask("attach", len(self._storages), storage)
        self._storages.append(storage)

    def _ask(self, command: str, *arguments: Any, patient: bool = True) -> list[Any]:
        self._pool.send(dict.fromkeys(self._workers, (self._name, command, arguments)))
        return self._pool.gather(patient)

    def _ask_first(self, command: str, *arguments: Any) -> Any:
        self._pool.send({self._workers[0]: (self._name, command, arguments)})
        return self._pool.gather()[0]


class Job(threading.Thread):
    """A rollout in the background."""

    def __init__(self, fill: Callable[[], Filled]) -> None:
        super().__init__(name="rlbuffers-stream", daemon=True)
        self._fill: Any = fill
        self._outcome: Any = None
        self.start()

    def run(self) -> None:
        try:
            self._outcome = self._fill()
        except BaseException as error:
            self._outcome = error
        self._fill = None

    def abandon(self) -> None:
        if self is not threading.current_thread():  # the garbage collector may close a sampler from any thread
            self.join(_STOPPING)
        self._outcome = Stopped()  # a traceback would keep the rollout's memory, in a cycle through this job

    def result(self) -> Filled:
        self.join()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome
