"""The workers of one collector: the caller itself, or some processes of a pool, which are replaced if they fail."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from rlbuffers.buffers.rollout import Restart
from rlbuffers.buffers.storage import Storage
from rlbuffers.core.errors import WorkerError
from rlbuffers.envs.factories import CallersRegistry, Factory
from rlbuffers.envs.seeds import Seeds
from rlbuffers.envs.source import Env, Observe
from rlbuffers.sampling.policy.module_globals import Changes
from rlbuffers.sampling.worker import RolloutWorker
from rlbuffers.workers.messages import Call, Stopped
from rlbuffers.workers.pool import Pool, Startup
from rlbuffers.workers.status import WorkerStatus
from rlbuffers.workers.worker import MakeHandler, WorkerContext

log = logging.getLogger("rlbuffers")

# From a worker's index and how often it has been replaced: its seeds, and the call that brings it up to date.
CatchUp = Callable[[int, int], tuple[Seeds, Call]]
# Given the workers that are about to get a call, it sets up the caller's own part in that call, and returns that part.
CallersPart = Callable[[Collection[int]], Callable[[], None]]


class InCaller:
    """One `RolloutWorker`, whose methods are called directly."""

    indices, shared, is_broken = range(1), False, False

    def __init__(self, worker: RolloutWorker) -> None:
        self.worker = worker

    def use(self, columns: Mapping[int, list[int]], seeds: Seeds) -> None:
        """There is nothing to start."""

    def ask(self, calls: Mapping[int, Call], catch_up: CatchUp, **options: Any) -> list[Any]:
        return [call.method(self.worker, *call.arguments) for call in calls.values()]

    def note_descendants(self) -> None:
        """The processes that these environments start are the caller's own."""

    def close(self) -> None:
        self.worker.close()


class InPool:
    """The processes of a pool that have these `indices`, each of which makes its `RolloutWorker` with `make_worker`.

    With `max_restarts`, a worker that fails is replaced, at most that often within one call.
    """

    shared = True

    def __init__(
        self, pool: Pool, indices: range, make_worker: MakeHandler, needs_torch: bool, max_restarts: int | None
    ) -> None:
        self.pool, self.indices, self.needs_torch, self.max_restarts = pool, indices, needs_torch, max_restarts
        self._make_worker = make_worker
        self.running: set[int] = set()
        self.restarts: list[Restart] = []  # that no rollout has reported yet
        self.stopped = False
        self._lives: Counter[int] = Counter()

    def use(self, columns: Mapping[int, list[int]], seeds: Seeds) -> None:
        """See that just the workers that have `columns` are running."""
        self.dismiss(self.running - columns.keys())
        self.pool.columns.update(columns)
        for worker in sorted(columns.keys() - self.running):
            self.running.add(worker)
            self._start(worker, seeds)

    def dismiss(self, workers: Collection[int]) -> None:
        if workers := sorted(workers):
            self.running.difference_update(workers)
            self.pool.dismiss(workers)

    def close(self) -> None:
        """End the processes. The next `use` starts others."""
        self.dismiss(self.running)

    def _start(self, worker: int, seeds: Seeds) -> None:
        self.pool.start(
            worker, Startup(self._make_worker, seeds.process(worker - self.indices.start), self.needs_torch)
        )

    def note_descendants(self) -> None:
        self.pool.note_descendants()

    @property
    def is_broken(self) -> bool:
        """Whether some worker is in mid-call, or dead for good."""
        return bool(self.pool.awaited) or (bool(self._dead()) if self.max_restarts is None else self.stopped)

    def _dead(self) -> dict[int, WorkerError]:
        return {worker: error for worker, error in self.pool.dead.items() if worker in self.running}

    def ask(
        self,
        calls: Mapping[int, Call],
        catch_up: CatchUp,
        *,
        harmless: bool = False,
        again: bool = True,
        callers_part: CallersPart | None = None,
        fills: Storage | None = None,
    ) -> list[Any]:
        """The results, by worker. Replacements get their call `again`, unless catching up stands for it.

        An exception in a `harmless` call leaves its worker sound, and is raised.
        """
        if self.max_restarts is None:
            if dead := self._dead():
                raise copy.copy(dead[min(dead)])
            self._send(calls, callers_part, fills)
            return self.pool.gather(calls, patient=harmless)
        results: dict[int, Any] = {}
        tries: Counter[int] = Counter()
        self._replace(self._dead(), catch_up, tries)
        while calls:
            self._send(calls, callers_part, fills)
            answered, failed = self.pool.outcomes(calls, patient=harmless)
            results |= answered
            if harmless and (raised := sorted(failed.keys() - self.pool.dead.keys())):
                raise copy.copy(failed[raised[0]])
            self._replace(failed, catch_up, tries)
            calls = {worker: calls[worker] for worker in failed if again}
        return [result for _, result in sorted(results.items())]

    def _send(self, calls: Mapping[int, Call], callers_part: CallersPart | None, fills: Storage | None) -> None:
        own_part = callers_part and callers_part(calls.keys())
        self.pool.send(calls, fills)
        if own_part:
            own_part()

    def _replace(self, failed: Mapping[int, WorkerError], catch_up: CatchUp, tries: Counter[int]) -> None:
        try:
            while failed:
                failed = self._try_replacing(sorted(failed.items()), catch_up, tries)
        except BaseException:
            self.stopped = True  # some columns have no environment
            raise

    def _try_replacing(
        self, failed: Sequence[tuple[int, WorkerError]], catch_up: CatchUp, tries: Counter[int]
    ) -> dict[int, WorkerError]:
        assert self.max_restarts is not None
        if self.stopped:
            raise Stopped
        for worker, error in failed:
            tries[worker] += 1
            if tries[worker] > self.max_restarts:
                raise given_up(f"Worker {worker}", self.max_restarts, error)
        self.pool.retire([worker for worker, _ in failed])
        calls = {}
        for worker, error in failed:
            log.warning("Replacing worker %d. %s", worker, str(error))
            self.restarts.append(Restart(worker, tuple(self.pool.columns[worker]), str(error)))
            self._lives[worker] += 1
            seeds, calls[worker] = catch_up(worker, self._lives[worker])
            self._start(worker, seeds)
        self.pool.send(calls)
        _, failed_again = self.pool.outcomes(calls, patient=False)
        self.pool.note_descendants()
        return failed_again

    def take_restarts(self) -> list[Restart]:
        restarts, self.restarts = self.restarts, []
        return restarts


class WorkerGroups:
    """A sampler's workers: those for `training`, and others for evaluation. Without a `pool`, all are in the caller.

    An evaluation's processes are its own, since a simulator may keep its state in the process.
    """

    def __init__(
        self,
        pool: Pool | None,
        factories: Sequence[Factory],
        observe: Observe | None,
        offered_globals: Changes,
        needs_torch: bool,
        max_restarts: int | None,
    ) -> None:
        self._pool, self._factories, self._observe = pool, factories, observe
        self._offered_globals = offered_globals
        self._kept: InCaller | InPool | None = None  # from one evaluation to the next
        self.training = self._group(factories, 0, needs_torch, max_restarts)

    def _group(
        self,
        factories: Sequence[Factory],
        first: int,
        needs_torch: bool,
        max_restarts: int | None,
        in_use: Sequence[Env] = (),
    ) -> InCaller | InPool:
        if self._pool is None:
            return InCaller(RolloutWorker(factories, self._observe, None, {}, WorkerContext(WorkerStatus()), in_use))
        make_worker = partial(RolloutWorker, factories, self._observe, CallersRegistry(), self._offered_globals)
        return InPool(self._pool, range(first, first + self._pool.size), make_worker, needs_torch, max_restarts)

    @contextlib.contextmanager
    def for_evaluation(self, factories: Sequence[Factory] | None, needs_torch: bool) -> Iterator[InCaller | InPool]:
        """Processes that run the sampler's own factories are kept for the next evaluation."""
        if self._pool is not None and factories is None:
            self._kept = self._kept or self._group(self._factories, self._pool.size, needs_torch, None)
            yield self._kept
            return
        if self._kept is not None:
            self._kept.close()
        in_use = self.training.worker.envs if isinstance(self.training, InCaller) else ()
        first = self._pool.size if self._pool else 0
        with contextlib.closing(self._group(factories or self._factories, first, needs_torch, None, in_use)) as group:
            yield group

    def stop_replacing(self) -> None:
        if isinstance(self.training, InPool):
            self.training.stopped = True

    def close(self) -> None:
        (self._pool or self.training).close()


def given_up(subject: str, max_restarts: int, error: WorkerError) -> WorkerError:
    count = f"{max_restarts + 1} times in a row, and max_restarts is {max_restarts}"
    return WorkerError(f"{subject} failed {count}, so the sampler gave up. The last failure:\n{error}")
