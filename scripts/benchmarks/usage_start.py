"""From a new interpreter to a first rollout of CartPole, and the memory that is then in use."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from typing import Any

import psutil

from benchmarks.guests import Guest, Unavailable
from benchmarks.libraries import LIBRARIES
from benchmarks.results import Results
from benchmarks.script import define
from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS

NAME, MIB = "cartpole", 2**20
# The peer's package, the function that opens the side, and its arguments.
SIDES: dict[str, tuple[Any, ...]] = {
    "CpuSampler": (None, "usage_start:ours", False, {}),
    "CpuSampler, torch policy": (None, "usage_start:ours", True, {}),
    "CpuSampler, torch policy, fork": (None, "usage_start:ours", True, {"start_method": "fork"}),
    "Async": (None, "peers:gymnasium", "Async", WORKLOADS[NAME], None, "same-step", "fork"),
    **{
        label: (library.package, library.function, NAME, library.settings[-1])
        for label, library in LIBRARIES.items()
        if label != "SB3 Dummy"
    },
}


def run(results: Results, timing: Timing) -> None:
    turns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(max(1, timing.rounds // 2)):
        for label in list(SIDES)[:: -1 if turn % 2 else 1]:
            try:
                for what, figure in _start(label, *SIDES[label]).items():
                    turns[what][label].append(figure)
            except Unavailable as reason:
                if SIDES[label][0] is None:
                    raise
                results.absent[f"{label}'s start"] = str(reason)
    for what, sides in turns.items():
        results.show("CartPole, B = 64, from a new interpreter", what, sides)
    results.notes.append("Only the sides named so call torch in their policy. SB3 and TorchRL import it anyway.")


def ours(torch_policy: bool, options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    import rlbuffers as rb
    from benchmarks.sampling import collecting

    policy = define("networks").pushing_left() if torch_policy else None
    return collecting(rb.CpuSampler, WORKLOADS[NAME], policy, **options)


def _start(label: str, package: str | None, function: str, *args: Any) -> dict[str, float]:
    start = time.perf_counter()
    with Guest(package) as guest:
        guest.open(function, *args)
        guest(1)
        figures = {"seconds to a rollout": time.perf_counter() - start}
        caller = psutil.Process(guest.pid)
        memory = {child: child.memory_full_info() for child in caller.children(recursive=True)}
        workers = [used.uss for child, used in memory.items() if _is_worker(child)]
        figures["workers"] = len(workers)
        if workers:
            figures["private MiB a worker"] = sum(workers) / len(workers) / MIB
        # Only Linux divides shared pages among their users.
        everyone = (caller.memory_full_info(), *memory.values())
        figures["MiB in all"] = sum(getattr(used, "pss", used.uss) for used in everyone) / MIB
        guest.apply("libraries:checked", label, NAME)
    return figures


def _is_worker(process: psutil.Process) -> bool:
    """Neither a process that workers are started from, nor multiprocessing's tracker."""
    return not process.children() and "resource_tracker" not in "".join(process.cmdline())
