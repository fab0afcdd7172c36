"""The samplers and `VectorEnv` beside the bare-loop limit and Gymnasium's vector environments, on the CPU."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import rlbuffers as rb
from benchmarks import peers
from benchmarks.timing import VERDICT_HEADER, Rates, Side, Timing, repeated, verdict
from benchmarks.workloads import WORKLOADS, FixedPolicy, T, Workload
from rlbuffers.core.text import format_table
from rlbuffers.core.tree import leaves

COLUMNS = ("limit", "CpuSampler", "GpuSampler", "VectorEnv", "SerialSampler", "Sync", "Async")
CACHED = "limit, copying into one cached row"

# Our side, the side that it is measured against, and the least ratio that is acceptable.
TARGETS: dict[str, list[tuple[str, str, float | None]]] = {
    "cartpole": [
        ("CpuSampler", "limit", 0.85),
        ("SerialSampler", "Sync", 1.1),
        ("GpuSampler", "Sync", 1.5),
        ("GpuSampler", "Async", 15),
        ("VectorEnv", "Sync", 1.5),
        ("VectorEnv", "Async", 15),
    ],
    "halfcheetah": [
        ("CpuSampler", "limit", 0.92),
        ("SerialSampler", "Sync", 1),
        ("GpuSampler", "limit", 0.8),
        ("VectorEnv", "limit", 0.8),
    ],
    "pong": [("CpuSampler", "limit", 0.92), ("SerialSampler", "Sync", 1)],
    "pixels": [("CpuSampler", "limit", 0.7), ("CpuSampler", CACHED, None), ("SerialSampler", "Sync", 1)],
    "graphs": [("CpuSampler", "Sync", 4)],
}


def run(timing: Timing, only: Sequence[str] | None) -> None:
    speeds, verdicts = [("thousand steps a second", *COLUMNS)], [VERDICT_HEADER]
    footnotes = ['GpuSampler runs with device="cpu". The limit for pixels copies each observation into a rollout.']
    for name, workload in WORKLOADS.items():
        if not only or name in only:
            print(f"Measuring {name}", flush=True)
            rates = _race(name, workload, timing)
            thousands = (np.median(rates[side]) * T * workload.B / 1000 for side in COLUMNS)
            speeds.append((f"{name}, B = {workload.B}", *(f"{k:.1f}" for k in thousands)))
            verdicts += [verdict(f"{name}: {a} / {b}", rates[a], rates[b], least) for a, b, least in TARGETS[name]]
    if not only or "overlap" in only:
        print("Measuring overlap", flush=True)
        verdicts += [_groups(timing), _stream(timing)]
    if not only or "memory" in only:
        footnotes += [_footprint(name) for name in ("pixels", "graphs")]
    print("", format_table(speeds), "", format_table(verdicts), "", *footnotes, sep="\n")


def sampler(kind: Any, workload: Workload, policy: Any = None, **options: Any) -> Any:
    policy, spec = policy or FixedPolicy(workload), rb.BatchSpec(T, workload.B)
    return kind(workload.make_env, policy, spec, seed=0, maxima=workload.maxima, **options)


@contextlib.contextmanager
def collecting(kind: Any, workload: Workload, policy: Any = None, **options: Any) -> Iterator[Side]:
    with sampler(kind, workload, policy, **options) as running:
        yield repeated(running.collect)


def _race(name: str, workload: Workload, timing: Timing) -> Rates:
    sides = {
        "GpuSampler": collecting(rb.GpuSampler, workload, device="cpu"),
        "VectorEnv": peers.filling(rb.VectorEnv, workload),
        "limit": peers.limit(workload, copy_rows=T if name == "pixels" else 0),
        "CpuSampler": collecting(rb.CpuSampler, workload),
        **({CACHED: peers.limit(workload, copy_rows=1)} if name == "pixels" else {}),
        "Sync": peers.vector_env(workload, asynchronous=False),
        "SerialSampler": collecting(rb.SerialSampler, workload),
        "Async": peers.vector_env(workload, asynchronous=True),
    }
    with contextlib.ExitStack() as stack:
        return timing.race({side: stack.enter_context(opened) for side, opened in sides.items()})


class _SlowPolicy(FixedPolicy):
    seconds_a_row = 0.0

    def __call__(self, step: Any) -> np.ndarray:
        time.sleep(self.seconds_a_row * len(step.first))
        return super().__call__(step)


def _groups(timing: Timing) -> tuple[str, ...]:
    """Serving a group takes as long as stepping it."""
    workload, policy = WORKLOADS["pong"], _SlowPolicy(WORKLOADS["pong"])
    with (
        collecting(rb.GpuSampler, workload, policy, device="cpu", groups=1) as one,
        collecting(rb.GpuSampler, workload, policy, device="cpu", groups=2) as two,
    ):

        def calibrate(_: int) -> None:  # in every round, since the machine's speed drifts
            policy.seconds_a_row, start = 0.0, time.perf_counter()
            one(1)
            policy.seconds_a_row = (time.perf_counter() - start) / (T * workload.B)

        rates = timing.race({"calibrate": calibrate, "one": one, "two": two})
    return verdict("pong, serving as slow as stepping: groups=2 / groups=1", rates["two"], rates["one"], 1.6)


def _stream(timing: Timing) -> tuple[str, ...]:
    """Learning takes as long as collecting."""
    workload = WORKLOADS["halfcheetah"]
    with sampler(rb.CpuSampler, workload) as plain, sampler(rb.CpuSampler, workload) as streaming:
        learning, rollouts = _seconds(repeated(plain.collect)), streaming.stream()

        def turn(next_rollout: Any) -> Side:
            return repeated(lambda: (next_rollout(), time.sleep(learning)))

        # Long turns, since a stream finishes its next rollout while the other side has its turn.
        rates = Timing(max(3, timing.rounds // 3), 8 * timing.seconds).race(
            {"collect": turn(plain.collect), "stream": turn(rollouts.__next__)}
        )
    return verdict(
        "halfcheetah, learning as slow as collecting: stream / collect", rates["stream"], rates["collect"], 1.8
    )


def _seconds(side: Side) -> float:
    return 1 / float(np.median(Timing(7, 0.1).race({"side": side})["side"]))


def _footprint(name: str) -> str:
    """The memory that a `CpuSampler`'s arenas have really taken, and the CPU time that it uses when idle."""
    others, finals = set(psutil.Process().children()), 0
    with sampler(rb.CpuSampler, WORKLOADS[name]) as running:
        for _ in range(10):
            rollout = running.collect()
            finals = max(finals, sum(leaf.nbytes for leaf in leaves(rollout.final_observations().observation)))
        payload = sum(leaf.nbytes for leaf in leaves(rollout.samples)) * (T + 1) / T + finals
        arenas = [path.stat() for path in Path("/proc/self/fd").glob("*") if "memfd:rlbuffers" in str(path.resolve())]
        touched = sum({stat.st_ino: 512 * stat.st_blocks for stat in arenas}.values())
        workers = set(psutil.Process().children()) - others
        before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        time.sleep(1)
        idle = sum(sum(worker.cpu_times()[:2]) for worker in workers) - before
    memory = f"{touched / payload:.2f}x their payload (target: at most 1.15)" if touched else "not measurable here"
    return f"{name}: the arenas' touched bytes are {memory}; idle for 1 s, the workers used {idle:.2f} s of CPU."
