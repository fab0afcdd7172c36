"""rlpyt's `affinity`: how many workers there are, their cores, and their torch threads."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.checks import as_int, whole_number
from rlbuffers.core.errors import ConfigError, warn
from rlbuffers.interop.arguments import flag

_MOST_CORES = 8192  # that Linux can be built for


class Affinity(NamedTuple):
    """Where the workers run. The default leaves their number and their cores to the sampler."""

    cores: tuple[frozenset[int], ...] = ()  # of each worker; a worker with none keeps the caller's
    torch_threads: int = 1

    def pin(self, worker: int) -> None:
        """In a worker that is about to make its environments, so that their threads inherit the cores."""
        if self.cores and self.cores[worker]:
            os.sched_setaffinity(0, self.cores[worker])

    def set_torch_threads(self) -> None:
        """In a worker whose environments have been made, since making them leaves torch with one thread."""
        if self.torch_threads > 1:
            import torch

            torch.set_num_threads(self.torch_threads)


def checked_affinity(affinity: Mapping[str, Any], start_method: str) -> Affinity:
    """What can be honoured of `affinity`, with a warning for the rest."""
    threads = whole_number("affinity['worker_torch_threads']", affinity.get("worker_torch_threads") or 1)
    if threads > 1 and start_method == "fork":
        warn(
            f"affinity['worker_torch_threads'] is {threads}, but each worker gets one: with more, torch hangs in a "
            "forked process. Give the sampler start_method='spawn', or set it to 1."
        )
        threads = 1
    entries = affinity.get("workers_cpus")
    if entries is None:
        return Affinity((), threads)
    if isinstance(entries, str | Mapping) or not hasattr(entries, "__len__") or not len(entries):
        raise ConfigError(f"affinity['workers_cpus'] must list the cores of each worker, got {entries!r}.")
    if not flag("affinity['set_affinity']", affinity.get("set_affinity", True)):
        entries = [None] * len(entries)
    return Affinity(_cores(entries), threads)


def _cores(entries: Collection[Any]) -> tuple[frozenset[int], ...]:
    """Each entry is a core, several cores, an empty list for all cores, or None for the caller's."""
    unpinned = (frozenset[int](),) * len(entries)
    if all(entry is None for entry in entries):
        return unpinned
    if not (permitted := _permitted_cores()):
        warn("This system cannot pin workers to affinity['workers_cpus']. Set affinity['set_affinity'] to False.")
        return unpinned
    wanted = [[] if own is None else (list(own) or permitted) if np.iterable(own) else [own] for own in entries]
    if refused := [core for own in wanted for core in own if as_int(core) not in permitted]:
        warn(
            f"affinity['workers_cpus'] has {refused}, but the cores that this process is permitted are {permitted}. "
            "A worker gets the rest of its entry, or else the caller's cores. Correct the list, or set "
            "affinity['set_affinity'] to False."
        )
    return tuple(frozenset(core for core in map(as_int, own) if core in permitted) for own in wanted)


def _permitted_cores() -> list[int]:
    """The cores to which a worker can be pinned. The caller's own mask does not say: rlpyt's runner has narrowed it to
    `master_cpus`. A mask belongs to a thread, so a spare thread asks for every core and sees which it was granted."""

    def widen() -> list[int]:
        try:
            os.sched_setaffinity(0, range(_MOST_CORES))
        except (AttributeError, OSError):  # macOS and Windows lack the call, and a sandbox may forbid it
            return []
        return sorted(os.sched_getaffinity(0))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(widen).result()
