"""`RaySampler` beside `CpuSampler` on the same cores, the bytes that cross a link, and what a step costs each side."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import rlbuffers as rb
from benchmarks import cluster_nodes
from benchmarks.checks import array_bytes
from benchmarks.cluster_nodes import Cluster, Node
from benchmarks.machine import CORES
from benchmarks.results import Results
from benchmarks.sampling import SPEED, sampler
from benchmarks.timing import Timing, progress, repeated
from benchmarks.workloads import WORKLOADS, T, policies

ROWS = ("halfcheetah", "traffic", "costs", "table")
FAR = {"far": 1}  # the resource that only the second node has


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    """Run this module again, where Ray has no way out."""
    if obstacle := cluster_nodes.obstacle():
        return Results(absent={"the cluster": obstacle})
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        program = f"import sys, {__name__} as suite; suite.serve(*sys.argv[1:])"
        command = [sys.executable, "-c", program, folder, str(timing.rounds), str(timing.seconds), *(only or ROWS)]
        inside = cluster_nodes.isolated(command, cwd=folder, stdout=sys.stderr)
        try:
            if status := inside.wait():
                sys.exit(status)
        finally:
            inside.kill()
        return pickle.loads(Path(folder, "results").read_bytes())


def _measure(cluster: Cluster, timing: Timing, rows: Sequence[str]) -> Results:
    results, node = Results(), None
    for row in rows:
        progress(row)
        if row == "halfcheetah":
            _race(results, timing)
        else:
            node = node or cluster.add_node(CORES)
            {"traffic": _traffic, "costs": _costs, "table": _table}[row](results, node, timing)
    results.notes.append("Ray's own processes share the cores throughout. The link is a veth pair on this machine.")
    return results


def _race(results: Results, timing: Timing) -> None:
    workload, policy = WORKLOADS["halfcheetah"], policies.FixedPolicy(WORKLOADS["halfcheetah"].actions)
    policy.weights = bytearray(1 << 16)
    with sampler(rb.CpuSampler, workload, policy) as local, sampler(rb.RaySampler, workload, policy) as remote:

        def learning(running: Any) -> None:
            policy.weights[:8] = os.urandom(8)
            running.collect()

        if local.collect().samples.observation.tobytes() != remote.collect().samples.observation.tobytes():
            raise RuntimeError("The two samplers collected different rollouts.")
        for label, job in (("halfcheetah", rb.Sampler.collect), ("halfcheetah, new weights each rollout", learning)):
            rates = timing.race({type(each).__name__: repeated(partial(job, each)) for each in (local, remote)})
            results.show(SPEED, label, {side: rate * T * workload.B / 1000 for side, rate in rates.items()})
            results.compare(f"{label}: RaySampler / CpuSampler", rates["RaySampler"], rates["CpuSampler"], 0.85)


def _traffic(results: Results, node: Node, timing: Timing) -> None:
    """Both directions, with every header and Ray's own messages, over the real bytes of the rollouts' rows."""
    crossed, real, padded = [], [], []
    with sampler(rb.RaySampler, WORKLOADS["graphs"], resources=FAR) as running:
        running.collect()
        for _ in range(timing.rounds):
            before, samples = sum(node.traffic()), running.collect().samples
            crossed.append(sum(node.traffic()) - before)
            real.append(array_bytes(rb.unpad(samples)))
            padded.append(array_bytes(samples))
    results.compare("graphs: bytes on the link / unpadded rows", crossed, real, most=1.2)
    results.compare("graphs: padded rows / unpadded rows", padded, real)


def _costs(results: Results, node: Node, timing: Timing) -> None:
    for name in ("halfcheetah", "graphs", "pixels"):
        with sampler(rb.RaySampler, WORKLOADS[name], resources=FAR) as running:
            size, near, far, busy, _ = _spent(lambda: running.collect().samples.reward.size, node, timing)
        figures = {"bytes on the link": size, "us in workers": busy, "us to send": far, "us to receive": near}
        results.show("for each step", f"{name}, {T} x {running.spec.B}", figures)


def _table(results: Results, node: Node, timing: Timing) -> None:
    workload = WORKLOADS["halfcheetah"]
    with sampler(rb.SerialSampler, workload) as running:
        rollout, schema = running.collect(), {name: running.schema[name] for name in ("observation", "action")}
    replay = rb.serve(rb.Replay(schema, 10**6, selector=rb.Prioritized()), node=node.address)

    def learn() -> int:
        drawn = replay.sample(256)
        return replay.update_priorities(drawn.keys, drawn.weights)

    jobs = {f"insert {T} x {workload.B}": lambda: replay.extend(rollout).size, "draw and update 256": learn}
    for label, job in jobs.items():
        size, near, far, _, rate = _spent(job, node, timing)
        figures = {"bytes on the link": size, "us in the table": far, "us in the client": near, "a second": rate}
        results.show("for each served halfcheetah row", label, figures)
    replay.shutdown()


def _spent(job: Callable[[], int], node: Node, timing: Timing) -> tuple[float, ...]:
    """For each row that `job` counts, the bytes and then the microseconds of `_cpu_times`; and rows a second."""
    for _ in range(5):
        job()
    rows, began, before = 0, time.perf_counter(), (sum(node.traffic()), *_cpu_times(node))
    while (seconds := time.perf_counter() - began) < timing.rounds * timing.seconds:
        rows += job()
    after = (sum(node.traffic()), *_cpu_times(node))
    return *((b - a) / rows for a, b in zip(before, after, strict=True)), rows / seconds


def _cpu_times(node: Node) -> list[float]:
    """Of the caller and its raylet, which moves the data; of the other node's actors and raylet; of their workers."""
    theirs, near = psutil.Process(node.pid).children(recursive=True), [psutil.Process()]
    near += [each for each in psutil.process_iter() if _name(each) == "raylet" and each not in theirs]
    actors = [each for each in theirs if _name(each).startswith(("ray::SamplerActor", "ray::TableActor"))]
    far = actors + [each for each in theirs if _name(each) == "raylet"]
    workers = [worker for actor in actors for worker in actor.children(recursive=True)]
    return [1e6 * sum(sum(each.cpu_times()[:2]) for each in group) for group in (near, far, workers)]


def _name(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):  # the last sampler's processes may be ending
        return process.name()
    return ""


def serve(folder: str, rounds: str, seconds: str, *rows: str) -> None:
    found = _measure(Cluster(CORES, folder), Timing(int(rounds), float(seconds)), rows)
    Path(folder, "results").write_bytes(pickle.dumps(found))
