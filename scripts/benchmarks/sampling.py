"""The samplers and `VectorEnv` beside the bare-loop limit and other libraries, on the CPU."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import rlbuffers as rb
from benchmarks import peers
from benchmarks.checks import Collected, Collector, array_bytes, real_share
from benchmarks.guests import Guest, Unavailable
from benchmarks.libraries import LIBRARIES
from benchmarks.results import Results
from benchmarks.script import from_script
from benchmarks.timing import Rates, Timing, progress, repeated
from benchmarks.workloads import WORKLOADS, T, Workload, policies

IN_STEP, CACHED, NO_COPY = "limit in step", "limit, copying into one cached row", "VectorEnv, copy=False"
BY_ROLLOUTS = "limit by rollouts"
OURS = ("CpuSampler", "GpuSampler", "VectorEnv", NO_COPY, "SerialSampler")
COLUMNS = ("limit", BY_ROLLOUTS, IN_STEP, *OURS, "Sync", "Async", *LIBRARIES)
_ROLLOUTS_A_TURN = 4
SPEED = "thousand steps a second"

# Our side, the side that it is measured against, and the least ratio that is acceptable.
TARGETS: dict[str, list[tuple[str, str, float | None]]] = {
    "cartpole": [
        ("CpuSampler", "limit", 0.9),
        (BY_ROLLOUTS, "limit", None),
        ("SerialSampler", "Sync", 1.1),
        ("GpuSampler", "Sync", 1.5),
        ("GpuSampler", "Async", 15),
        ("VectorEnv", "Sync", 1.5),
        ("VectorEnv", "Async", 15),
        ("VectorEnv", IN_STEP, None),
        (IN_STEP, "Async", None),
    ],
    "halfcheetah": [
        ("CpuSampler", "limit", 0.95),
        ("SerialSampler", "Sync", 1),
        ("GpuSampler", "limit", 0.8),
        ("VectorEnv", "limit", 0.8),
        (IN_STEP, "limit", None),
    ],
    "pong": [("CpuSampler", "limit", 0.99), ("SerialSampler", "Sync", 1)],
    "pixels": [("CpuSampler", "limit", 0.85), ("CpuSampler", CACHED, None), ("SerialSampler", "Sync", 1)],
    "graphs": [("CpuSampler", "Sync", 4)],
}


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results, guests = Results(), {}
    if names := [name for name in WORKLOADS if not only or name in only]:
        results.notes.append(
            'GpuSampler has device="cpu". The limit for pixels copies each observation into a rollout.'
        )
        results.notes.append("Graphs from Sync, Async and VectorEnv are padded by hand, into preallocated arrays.")
        results.notes.append("Each side's last rollout was checked. Steps that are spent on a reset do not count.")
    with contextlib.ExitStack() as stack:
        for label, library in LIBRARIES.items() if names else ():
            try:
                guests[label] = stack.enter_context(Guest(library.package))
            except Unavailable as reason:
                results.absent[label] = str(reason)
        for name in names:
            progress(name)
            _report(results, name, _race(results, name, timing, guests))
    if not only or "overlap" in only:
        progress("overlap")
        _groups(results, timing)
        _stream(results, timing)
    if not only or "memory" in only:
        progress("memory")
        _footprint(results, "pixels")
        _footprint(results, "graphs")
    return results


def _report(results: Results, name: str, rates: Rates) -> None:
    B = WORKLOADS[name].B
    results.show(SPEED, f"{name}, B = {B}", {side: rates[side] * T * B / 1000 for side in COLUMNS if side in rates})
    others = [side for side in ("Sync", "Async", *LIBRARIES) if side in rates]
    best = max(others, key=lambda side: np.median(rates[side]))
    for ours, theirs, least in TARGETS[name]:
        results.compare(f"{name}: {ours} / {theirs}", rates[ours], rates[theirs], least)
    if all(target[:2] != ("CpuSampler", best) for target in TARGETS[name]):
        results.compare(f"{name}: CpuSampler / {best}, the best peer", rates["CpuSampler"], rates[best])


def sampler(kind: Any, workload: Workload, policy: Any = None, steps: int = T, **options: Any) -> Any:
    """A sampler of `kind`, by default under the workload's fixed action."""
    policy, spec = from_script(policy or policies.FixedPolicy(workload.actions)), rb.BatchSpec(steps, workload.B)
    return kind(from_script(workload.make_env), policy, spec, seed=0, maxima=workload.maxima, **options)


@contextlib.contextmanager
def collecting(kind: Any, workload: Workload, policy: Any = None, **options: Any) -> Iterator[Collector]:
    def last() -> Collected:
        rows = running.collect().samples
        seen = rows.observation
        seen = np.stack([seen.nodes.length, seen.links.length], -1) if workload.maxima else seen
        return Collected(seen, rows.action, rows.reward, rows.terminated | rows.truncated)

    with sampler(kind, workload, policy, **options) as running:
        yield Collector(repeated(running.collect), last)


def _race(results: Results, name: str, timing: Timing, guests: Mapping[str, Guest]) -> Rates:
    """Rollouts' worth of real transitions a second."""
    workload, failures = WORKLOADS[name], {}
    sides = {  # those that are compared are close together, since the machine's speed drifts
        **peers.gymnasium_sides("Async", workload),
        **({IN_STEP: peers.limit(workload, in_step=True)} if name in ("cartpole", "halfcheetah") else {}),
        "GpuSampler": collecting(rb.GpuSampler, workload, device="cpu"),
        "VectorEnv": peers.filling(rb.VectorEnv, workload.make_env, workload),
        **({NO_COPY: peers.filling(rb.VectorEnv, workload.make_env, workload, copy=False)} if name == "pixels" else {}),
        "limit": peers.limit(workload, copy_rows=T if name == "pixels" else 0),
        "CpuSampler": collecting(rb.CpuSampler, workload),
        **({BY_ROLLOUTS: peers.limit_by_rollouts(workload)} if name == "cartpole" else {}),
        **({CACHED: peers.limit(workload, copy_rows=1)} if name == "pixels" else {}),
        **peers.gymnasium_sides("Sync", workload),
        "SerialSampler": collecting(rb.SerialSampler, workload),
    }
    with contextlib.ExitStack() as stack:
        ready = {side: stack.enter_context(opened) for side, opened in sides.items()}

        def attempt(label: str, job: Any, *args: Any) -> Any:
            """A peer that fails, at whatever point, is left out from then on."""
            try:
                return None if label in failures else job(*args)
            except Unavailable as reason:
                failures[label] = results.absent[f"{label} on {name}"] = str(reason)

        for label, guest in guests.items():
            stack.callback(guest.leave)
            attempt(label, _open_at_its_best, results, label, guest, name, timing)
        rates = timing.race(ready | {label: partial(attempt, label, guest) for label, guest in guests.items()})
        for label, side in ready.items():
            if isinstance(side, Collector):
                rates[label] *= real_share(label, name, side.last())
        for label, guest in guests.items():
            rates[label] *= attempt(label, guest.apply, "libraries:checked", label, name) or 0
    return results.keep_fastest(name, {label: turns for label, turns in rates.items() if label not in failures})


def _open_at_its_best(results: Results, label: str, guest: Guest, name: str, timing: Timing) -> None:
    """Try a library's settings, and leave the fastest open. A quick run takes the one that is usually best."""
    library, speeds, problem = LIBRARIES[label], {}, None
    if timing.quick or len(library.settings) == 1:
        return guest.open(library.function, name, library.settings[-1])
    for setting in library.settings:
        try:
            guest.open(library.function, name, setting)
            speeds[setting] = Timing(1, timing.seconds).race({setting: guest})[setting][0]
        except Unavailable as reason:
            problem = reason
    if problem and not speeds:
        raise problem
    best = max(speeds, key=speeds.__getitem__)
    if best != library.settings[-1]:
        guest.open(library.function, name, best)
    results.settings.setdefault(label, {})[name] = best


def _groups(results: Results, timing: Timing) -> None:
    """Serving a group takes as long as stepping it."""
    workload, policy = WORKLOADS["pong"], policies.SlowPolicy(WORKLOADS["pong"].actions)
    with (
        collecting(rb.GpuSampler, workload, policy, device="cpu", groups=1) as one,
        collecting(rb.GpuSampler, workload, policy, device="cpu", groups=2) as two,
    ):

        def calibrate(_: int) -> None:  # in every round, since the machine's speed drifts
            policy.seconds_a_row, start = 0.0, time.perf_counter()
            one(1)
            policy.seconds_a_row = (time.perf_counter() - start) / (T * workload.B)

        rates = timing.race({"calibrate": calibrate, "one": one, "two": two})
    results.compare("pong, serving as slow as stepping: groups=2 / groups=1", rates["two"], rates["one"], 1.6)


def _stream(results: Results, timing: Timing) -> None:
    """Learning takes as long as collecting."""
    workload, turns = WORKLOADS["halfcheetah"], []

    def seconds(next_rollout: Any, learning: float, count: int = _ROLLOUTS_A_TURN) -> float:
        start = time.perf_counter()
        for _ in range(count):
            next_rollout()
            time.sleep(learning)
        return (time.perf_counter() - start) / count

    with sampler(rb.CpuSampler, workload) as plain, sampler(rb.CpuSampler, workload) as streaming:
        rollouts = streaming.stream()
        for _ in range(timing.rounds):
            learning = seconds(plain.collect, 0.0, 3)  # in every round, since the machine's speed drifts
            seconds(rollouts.__next__, learning, 1)  # not counted, since it was collected before the turn
            streamed = seconds(rollouts.__next__, learning)
            streaming.get_attr("spec")  # waits for the rollout under way, which would slow the other side
            turns.append((seconds(plain.collect, learning), streamed))
    results.compare("halfcheetah, learning as slow as collecting: stream / collect", *np.transpose(turns), 1.8)


def _footprint(results: Results, name: str) -> None:
    """The memory that a `CpuSampler`'s arenas have really taken, and the CPU time that it uses when idle."""
    others, finals = set(psutil.Process().children(recursive=True)), 0
    with sampler(rb.CpuSampler, WORKLOADS[name]) as running:
        for _ in range(10):
            rollout = running.collect()
            finals = max(finals, array_bytes(rollout.final_observations().observation))
        payload = array_bytes(rollout.samples) * (T + 1) / T + finals
        arenas = [path.stat() for path in Path("/proc/self/fd").glob("*") if "memfd:rlbuffers" in str(path.resolve())]
        touched = sum({stat.st_ino: 512 * stat.st_blocks for stat in arenas}.values())
        workers = set(psutil.Process().children(recursive=True)) - others
        before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        time.sleep(1)
        idle = sum(sum(worker.cpu_times()[:2]) for worker in workers) - before
    if touched:
        results.compare(f"{name}: the arenas' touched bytes / their payload", touched, payload, most=1.15)
    else:
        results.absent[f"the arenas' touched bytes on {name}"] = "they can be read only from a memfd, on Linux"
    results.compare(f"{name}: the workers' CPU time / the time spent idle", idle, 1, most=0.01)
