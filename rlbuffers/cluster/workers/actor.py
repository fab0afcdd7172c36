"""The Ray actor of a `RaySampler`: a pool of workers over shared memory, as in a `CpuSampler`, for some columns."""

from __future__ import annotations

import itertools
import os
import pickle
import signal
import sys
import threading
from collections.abc import Collection, Mapping

from rlbuffers.buffers.arena import Arena
from rlbuffers.buffers.storage import Storage
from rlbuffers.cluster.joining import adopt_paths
from rlbuffers.cluster.workers.messages import ActorSettings, Report, Request, Work
from rlbuffers.cluster.workers.policy_updates import PolicyUpdate
from rlbuffers.cluster.workers.stand_ins import POLICY, PickledCall, run_pickled
from rlbuffers.cluster.workers.transfer import PackedColumns, Transfer
from rlbuffers.core.errors import ConfigError
from rlbuffers.sampling.collector import PackedEnds
from rlbuffers.sampling.loop import Signals
from rlbuffers.workers.messages import Call
from rlbuffers.workers.pickling import UnpicklesAs
from rlbuffers.workers.pool import LOOK_AROUND, ProcessPool, Startup


def library_version() -> str:
    return sys.modules["rlbuffers"].__version__


class _ReportingPool(ProcessPool):
    """Its replies go on to the caller as they are, still pickled."""

    _reported: Collection[int] = ()  # the workers whose failure in the latest call is in a report already

    def send(self, calls: Mapping[int, Call], fills: Storage | None = None) -> None:
        super().send(calls)
        self._reported = ()

    @property
    def has_report(self) -> bool:
        """Whether every worker has answered, or a failure must be told without waiting for the others."""
        return not self.awaited or any(worker not in self._reported for worker in self._failures)

    def take_report(self, location: str) -> Report:
        replies, self._replies = self._replies, {}
        failures = {worker: failure for worker, failure in self._failures.items() if worker not in self._reported}
        self._reported = set(self._failures)
        return Report(location, replies, failures, failures.keys() & self.dead.keys(), list(self._warnings), [])


class SamplerActor:
    """Holds some of a sampler's workers. Ray calls its methods on several threads, which take turns with the pool.

    A request takes the place of any earlier request that is still waiting for workers, unless it is prefetched.
    """

    def __init__(self, settings: ActorSettings, cores: float) -> None:
        import ray

        self._location = f"pid {os.getpid()} on {ray.util.get_node_ip_address()}"
        adopt_paths(settings.import_paths)
        if threading.current_thread() is threading.main_thread():
            # Ray's handler raises SystemExit even in an actor that is exiting, which prints a traceback in the caller.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.environ.get("OMP_NUM_THREADS") == str(int(cores)):  # Ray's doing, and each worker would take as many
            del os.environ["OMP_NUM_THREADS"]
        self._callers_version, self._pool = settings.version, _ReportingPool(settings.config, settings.timeout)
        self._workers = settings.workers
        self._counterparts: dict[int, Storage | Signals] = {}  # by the number of their stand-in
        self._transfers: dict[int, Transfer] = {}  # for the storages among those
        self._policies: dict[bool, Arena] = {}  # by `Work.evaluating`
        self._turn = threading.Condition()
        self._oldest_wanted = 0  # the number of a request; nobody waits for the reports of earlier requests
        self._succeeded: dict[int, bool] = {}  # of the latest request that has had its turn

    def locate(self) -> str:
        """The actor's process and node. The answer also shows that the actor lives."""
        return self._location

    def run(self, request: Request, update: PolicyUpdate | None) -> Report | None:
        """The first report on a request, or None if the request is no longer wanted."""
        if request.after is None:
            self._oldest_wanted = max(self._oldest_wanted, request.number)
        with self._turn:
            if not self._may_run(request):
                return None
            self._succeeded = {request.number: False}
            self._turn.notify_all()
            self._begin(request, update)
            report = self._await_report(request.number)
            self._succeeded[request.number] = not report.failures
        # The workers go on to a prefetched rollout meanwhile.
        return report._replace(columns=self._pack(request.work, report))

    def next_report(self, number: int, work: Work) -> Report | None:
        """More of a request's answers, after a report that a failure has cut short."""
        with self._turn:
            if number < self._oldest_wanted:
                return None
            report = self._await_report(number)
            return report._replace(columns=self._pack(work, report))

    def _may_run(self, request: Request) -> bool:
        if (after := request.after) is None:
            return request.number >= self._oldest_wanted
        self._turn.wait_for(lambda: after in self._succeeded or request.number < self._oldest_wanted)
        return request.number >= self._oldest_wanted and self._succeeded[after]

    def _begin(self, request: Request, update: PolicyUpdate | None) -> None:
        if self._callers_version != library_version():
            raise ConfigError(
                f"The caller has rlbuffers {self._callers_version}, but the actor ({self._location}) has "
                f"{library_version()}. Install the same on every node."
            )
        pool, work = self._pool, request.work
        if request.retire:
            pool.dismiss(request.retire)
        pool.columns.update(work.columns)
        for worker, (make_handler, seed, needs_torch) in request.start.items():
            pool.start(worker, Startup(UnpicklesAs(pickle.loads, make_handler), seed, needs_torch))  # type: ignore[arg-type]
        if update is not None:
            self._policies[work.evaluating] = update.apply(self._policies.get(work.evaluating))
        for number in self._counterparts.keys() - work.in_use:
            del self._counterparts[number]
            self._transfers.pop(number, None)
        pool.send({worker: self._forwarded(call, work) for worker, call in work.calls.items()})

    def _forwarded(self, call: PickledCall, work: Work) -> Call:
        counterparts: dict[int, Storage | Signals | Arena] = {}
        for stand_in in call.stand_ins:
            if (number := stand_in.number) not in self._counterparts:
                own_columns = sum(map(len, work.columns.values()))
                self._counterparts[number] = made = stand_in.allocate(own_columns, self._workers)
                if isinstance(made, Storage):
                    self._transfers[number] = Transfer(made)
            counterparts[number] = self._counterparts[number]
        if work.evaluating in self._policies:
            counterparts[POLICY] = self._policies[work.evaluating]
        return Call(run_pickled, (call.data, counterparts))

    def _await_report(self, number: int) -> Report:
        while not self._pool.has_report and number >= self._oldest_wanted:
            self._pool.receive(LOOK_AROUND)
        return self._pool.take_report(self._location)

    def _pack(self, work: Work, report: Report) -> list[PackedColumns]:
        """The columns of the workers that have answered, in one piece for each run of neighbouring workers."""
        if work.evaluating:  # only the episodes count
            return []
        if work.fills is None or (transfer := self._transfers.get(work.fills)) is None:
            return []
        packed = []
        for _, neighbours in itertools.groupby(enumerate(sorted(report.replies)), lambda pair: pair[1] - pair[0]):
            workers = [worker for _, worker in neighbours]
            # A rollout's reply is a `Collected`, and a reset's is empty.
            replies = [pickle.loads(reply) for worker in workers if (reply := report.replies[worker])]
            ends = PackedEnds([packed_ends for packed_ends, *_ in replies])
            columns = range(work.columns[workers[0]][0], work.columns[workers[-1]][-1] + 1)
            packed.append(transfer.pack(columns, [final_row for _, _, final_row, *_ in ends]))
        return packed

    def note_descendants(self) -> None:
        with self._turn:
            self._pool.note_descendants()

    def halt(self, numbers: Collection[int]) -> None:
        """Have the workers abandon the rollouts that these signals belong to."""
        for signals in map(self._counterparts.get, numbers):
            if isinstance(signals, Signals):
                signals.halt()

    def close(self) -> None:
        self._oldest_wanted = sys.maxsize
        self.halt(list(self._counterparts))
        with self._turn:
            self._turn.notify_all()
            self._pool.close()
