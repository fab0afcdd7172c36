"""Carrying a command through, by replacing the workers that fail in it."""

from __future__ import annotations

import copy
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rlbuffers.buffers.rollout import Restart
from rlbuffers.core.errors import WorkerError
from rlbuffers.sampling.host import Command
from rlbuffers.sampling.loop import Stopped
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.workers.pool import LocalPool, WorkerPool

log = logging.getLogger("rlbuffers")

# From a worker's index and how often it has been replaced: its seeds, and the command that makes it ready for work.
Induction = Callable[[int, int], tuple[Seeds, Command]]
# Given the workers that are about to get a command, it sets up the caller's own part in that command.
Meanwhile = Callable[[Collection[int]], Callable[[], None]]


class Restarter:
    """It replaces one worker at most `limit` times within one command."""

    def __init__(self, pool: WorkerPool, limit: int) -> None:
        self._pool, self.limit = pool, limit
        self._lives: Counter[int] = Counter()
        self.unreported: list[Restart] = []
        self.stopped = False

    def ask(
        self,
        commands: Mapping[int, Command],
        induct: Induction,
        *,
        harmless: bool = False,
        again: bool = True,
        meanwhile: Meanwhile | None = None,
    ) -> list[Any]:
        """The replies, by worker. Replacements get their command `again`, unless their induction stands for it.

        An exception in a `harmless` command leaves its worker sound, and is raised.
        """
        replies: dict[int, Any] = {}
        tries: Counter[int] = Counter()
        self.replace(self._pool.dead, induct, tries)
        while commands:
            own_part = meanwhile and meanwhile(commands.keys())
            self._pool.send(commands)
            if own_part:
                own_part()
            answered, failed = self._pool.outcomes(patient=harmless)
            replies |= answered
            if harmless and (raised := sorted(failed.keys() - self._pool.dead.keys())):
                raise copy.copy(failed[raised[0]])
            self.replace(failed, induct, tries)
            commands = {worker: commands[worker] for worker in failed if again}
        return [reply for _, reply in sorted(replies.items())]

    def replace(self, failed: Mapping[int, WorkerError], induct: Induction, tries: Counter[int]) -> None:
        try:
            while failed:
                failed = self._try_replacing(dict(failed), induct, tries)
        except BaseException:
            self.stopped = True  # some columns have no environment
            raise

    def _try_replacing(
        self, failed: dict[int, WorkerError], induct: Induction, tries: Counter[int]
    ) -> dict[int, WorkerError]:
        if self.stopped:
            raise Stopped
        tries.update(failed.keys())
        for worker, error in sorted(failed.items()):
            if tries[worker] > self.limit:
                raise self.given_up(f"Worker {worker}", error)
        self._pool.retire(failed)
        commands = {}
        for worker, error in sorted(failed.items()):
            log.warning("Replacing worker %d. %s", worker, str(error))
            self.unreported.append(Restart(worker, tuple(self._pool.columns[worker]), str(error)))
            self._lives[worker] += 1
            seeds, commands[worker] = induct(worker, self._lives[worker])
            self._pool.start(worker, seeds)
        self._pool.send(commands)
        _, failed = self._pool.outcomes(patient=False)
        self._pool.note_strays()
        return failed

    def report(self) -> list[Restart]:
        """The restarts since this was last called."""
        restarts, self.unreported = self.unreported, []
        return restarts

    def given_up(self, subject: str, error: WorkerError) -> WorkerError:
        count = f"{self.limit + 1} times in a row, and max_restarts is {self.limit}"
        return WorkerError(f"{subject} failed {count}, so the sampler gave up. The last failure:\n{error}")


def is_broken(pool: LocalPool | WorkerPool, restarter: Restarter | None) -> bool:
    """Whether some worker is in mid-command, or dead for good."""
    return pool.busy or (restarter.stopped if restarter else bool(pool.dead))
