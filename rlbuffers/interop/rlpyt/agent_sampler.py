"""The caller's side of one set of rlpyt environments: its workers, and the agent if that acts in the caller."""

from __future__ import annotations

import pickle
from functools import partial
from multiprocessing.util import Finalize
from operator import attrgetter
from typing import NoReturn

from rlbuffers.core.errors import RLBuffersError, SchemaError
from rlbuffers.envs.factories import CallersRegistry
from rlbuffers.envs.seeds import Seeds
from rlbuffers.interop.rlpyt.agents import AgentRunner
from rlbuffers.interop.rlpyt.envs import Trajectory
from rlbuffers.interop.rlpyt.plan import SamplingPlan
from rlbuffers.interop.rlpyt.samples import Agent, call_if_present
from rlbuffers.interop.rlpyt.worker import SamplingWorker, make_in_process
from rlbuffers.sampling import loop
from rlbuffers.sampling.arguments import checked_seed
from rlbuffers.sampling.policy.module_globals import GlobalsWatcher
from rlbuffers.sampling.spec import slices_for
from rlbuffers.workers.messages import Call, Stopped
from rlbuffers.workers.pool import ProcessPool, Startup, WorkerConfig

_in_order_of_time = attrgetter("last_step", "column")


class AgentSampler:
    """Runs a `plan`. A subclass says where the environments step and where the agent acts.

    A failure closes it, since the agent and the environments are then out of step.
    """

    _shut_down: Finalize | None = None  # also runs when this is dropped, and at exit

    def __init__(self, plan: SamplingPlan, agent: Agent, config: WorkerConfig, seed: int | None) -> None:
        self.plan, self._agent, self._closed_by = plan, agent, ""
        self._slices = slices_for(len(plan.seeds), range(len(config.cpus) or 1), groups=1)
        self._signals = loop.Signals(self._slices, bool(config.cpus), spare_core=False, spins=config.spins)
        try:
            self._open(config, seed)
        except BaseException as error:
            self._close_after(error)

    def _open(self, config: WorkerConfig, seed: int | None) -> None:
        raise NotImplementedError

    def _collect(self, itr: int, begins: bool, steps: int) -> list[Trajectory]:
        raise NotImplementedError

    def collect(self, itr: int, begins: bool, steps: int) -> list[Trajectory]:
        """`SamplingWorker.collect` for all environments."""
        if self._closed_by:
            raise RLBuffersError(f"This sampler was closed by {self._closed_by}. Make a new one.")
        try:
            return sorted(self._collect(itr, begins, steps), key=_in_order_of_time)
        except BaseException as error:
            self._close_after(error)

    def _close_after(self, error: BaseException) -> NoReturn:
        """Advice about a schema is reworded, since an rlpyt program has none to correct."""
        self._closed_by = f"an earlier {type(error).__name__}"
        self.close()
        if isinstance(error, Stopped):  # by a signal handler or a thread
            raise RLBuffersError("This sampler was closed by shutdown() while it was at work.") from None
        if isinstance(error, SchemaError) and any(word in error.fix.lower() for word in ("declare", "schema", "maybe")):
            error.fix = "The first step sets each shape and dtype: return the same at every step, as 0.0 for a float."
        raise error

    def close(self) -> None:
        self._signals.halt()
        if self._shut_down:
            self._shut_down()


class AllInCaller(AgentSampler):
    """For a `SerialSampler`."""

    def _open(self, config: WorkerConfig, seed: int | None) -> None:
        (own,) = self._slices
        runner = AgentRunner(self.plan, self._agent, own.columns, initializes=not self.plan.evaluating)
        self._worker = SamplingWorker(self.plan, own, self._signals, runner)
        self._shut_down = Finalize(self, self._worker.close, exitpriority=10)
        self._worker.open()

    def _collect(self, itr: int, begins: bool, steps: int) -> list[Trajectory]:
        return self._worker.collect(itr, begins, steps)


class _WithWorkers(AgentSampler):
    """The environments step in worker processes, which get one call for each batch."""

    def _start_workers(self, config: WorkerConfig, seed: int | None, runners: list[AgentRunner] | None) -> None:
        self._pool = pool = ProcessPool(config, timeout=None)
        self._workers = [own.worker for own in self._slices]
        self._shut_down = Finalize(self, pool.close, exitpriority=10)
        seeds, registry, offered = Seeds(checked_seed(seed)), CallersRegistry(), GlobalsWatcher().offered
        for own in self._slices:
            worker = SamplingWorker(self.plan, own, self._signals, runners[own.worker] if runners else None)
            make_worker = partial(make_in_process, worker, registry, offered)
            pool.columns[own.worker] = list(own.columns)
            pool.start(own.worker, Startup(make_worker, seeds.process(own.worker), needs_torch=bool(runners)))
        pool.send(dict.fromkeys(self._workers, Call(SamplingWorker.open)))
        pool.gather(self._workers, patient=False)
        pool.note_descendants()

    def _send(self, itr: int, begins: bool, steps: int) -> None:
        self._pool.send(
            dict.fromkeys(self._workers, Call(SamplingWorker.collect_pickled, (itr, begins, steps), plain=True))
        )

    def _gather(self) -> list[Trajectory]:
        replies = self._pool.gather(self._workers, patient=False)
        return [trajectory for reply in replies if reply for trajectory in pickle.loads(reply)]


class AgentInWorkers(_WithWorkers):
    """For a `CpuSampler`. Each worker keeps its own copy of the agent."""

    def _open(self, config: WorkerConfig, seed: int | None) -> None:
        runners = [AgentRunner(self.plan, self._agent, own.columns, initializes=True) for own in self._slices]
        self._start_workers(config, seed, runners)

    def _collect(self, itr: int, begins: bool, steps: int) -> list[Trajectory]:
        if begins:
            call_if_present(self._agent, "sync_shared_memory")
        self._send(itr, begins, steps)
        return self._gather()


class AgentInCaller(_WithWorkers):
    """For a `GpuSampler`. The caller meets the workers at every step."""

    def _open(self, config: WorkerConfig, seed: int | None) -> None:
        self._start_workers(config, seed, None)
        plan, signals = self.plan, self._signals
        self._runner = AgentRunner(plan, self._agent, range(len(plan.seeds)), initializes=not plan.evaluating)
        self._runner.open()
        self._phases = [
            (loop.WAITING, signals.waiter(signals.ready(0), self._pool.check)),
            (loop.POLICY, self._runner.act),
            (loop.WAITING, signals.served_poster(0)),
        ]

    def _collect(self, itr: int, begins: bool, steps: int) -> list[Trajectory]:
        self._signals.rewind()
        self._send(itr, begins, steps)
        if begins:
            self._runner.begin(itr)
        loop.run(range(steps), self._phases, self._signals)
        ended = self._gather()
        self._runner.end()
        return ended
