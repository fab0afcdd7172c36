"""Graphs whose sizes have a heavy tail, in fields with no maximum: whether memory and time follow the data."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch

import rlbuffers as rb
from benchmarks.checks import check
from benchmarks.results import Results
from benchmarks.sampling import sampler
from benchmarks.timing import Timing, progress, repeated
from benchmarks.workloads import WORKLOADS, Workload, environments

T, B, BATCH = 128, 16, 256
SPEED = "thousand steps a second"
USUAL = Workload(environments.HeavyTail, B, np.zeros((), np.int64))
TENFOLD = replace(USUAL, make_env=environments.TenfoldHeavyTail)
SCALES = {"": USUAL, ", ten times the sizes": TENFOLD}


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results = Results()
    for row in (resident, collecting, small, pyg, draw, trim):
        if not only or row.__name__ in only:
            progress(row.__name__)
            row(results, timing)
    return results


def _data_bytes(graphs: Any) -> int:
    return int(graphs.nodes.length.sum()) * 19 * 4 + int(graphs.links.length.sum()) * 2 * 4


def resident(results: Results, timing: Timing) -> None:
    """The pages of all the sampler's shared memory, and whatever private memory its processes gain while collecting."""
    for label, workload in SCALES.items():
        with sampler(rb.CpuSampler, workload, steps=T) as running:
            processes = [psutil.Process(pid) for pid in {os.getpid(), *running.get_attr("pid")}]
            before = sum(map(_private_bytes, processes))
            largest = max(_data_bytes(running.collect().samples.observation) for _ in range(12))
            taken = _shared_bytes() + max(sum(map(_private_bytes, processes)) - before, 0)
        results.compare(f"resident memory / the largest rollout's data{label}", taken, largest, most=1.5)


def _private_bytes(process: psutil.Process) -> int:
    return sum(area.anonymous for area in process.memory_maps())


def _shared_bytes() -> int:
    files = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("/memfd:rlbuffers"):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(files.values())


def collecting(results: Results, timing: Timing) -> None:
    """Every graph of a rollout is kept: in the sampler's memory, or in lists of Gymnasium's copies."""
    for label, workload in SCALES.items():
        with sampler(rb.CpuSampler, workload, steps=T) as running, _in_lists(workload) as listing:
            rates = timing.race({"CpuSampler": repeated(running.collect), "Sync": repeated(listing)})
            ours = running.collect().samples.observation
            check(ours.links.values.shape == (4 * len(ours.nodes.values), 2), "CpuSampler", "it has every link")
            check(
                (ours.nodes.values[:, 0] == ours.nodes.length.ravel()[ours.nodes.row]).all(),
                "CpuSampler",
                "it has every node",
            )
        results.show(SPEED, f"heavy tail{label}", {side: turns * T * B / 1000 for side, turns in rates.items()})
        results.compare(
            f"collecting{label}: CpuSampler / Sync", rates["CpuSampler"], rates["Sync"], None if label else 3
        )


@contextlib.contextmanager
def _in_lists(workload: Workload) -> Iterator[Any]:
    envs = gym.vector.SyncVectorEnv([workload.make_env] * B, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    envs.reset(seed=0)
    actions = workload.actions
    with contextlib.closing(envs):
        yield lambda: [envs.step(actions)[:4] for _ in range(T)]


def small(results: Results, timing: Timing) -> None:
    """Graphs of 5 to 64 nodes, where a maximum wastes little."""
    bounded = WORKLOADS["graphs"]
    with sampler(rb.CpuSampler, replace(bounded, maxima={})) as free, sampler(rb.CpuSampler, bounded) as padded:
        rates = timing.race({"no maximum": repeated(free.collect), "maxima": repeated(padded.collect)})
    results.compare("collecting 5 to 64 nodes: no maximum / maxima", rates["no maximum"], rates["maxima"], 0.9)


def pyg(results: Results, timing: Timing) -> None:
    """An epoch of shuffled PyG batches. The peer's list of `Data` is made beforehand, untimed."""
    from torch_geometric.data import Batch, Data

    for label, workload in SCALES.items():
        with sampler(rb.CpuSampler, workload, steps=T) as running:
            graphs, rng = running.collect().samples.observation, np.random.default_rng(0)
            listed = [
                Data(
                    x=torch.from_numpy(graph["nodes"]),
                    edge_index=torch.from_numpy(graph["links"].T.astype(np.int64, "C")),
                )
                for step in rb.unpad(graphs)
                for graph in step
            ]

            def ours(graphs: Any = graphs) -> int:
                return sum(len(rb.to_pyg(batch).x) for batch in rb.minibatches(graphs, BATCH))

            def theirs(listed: list[Any] = listed, rng: Any = rng) -> int:
                picks = rng.permutation(T * B).reshape(-1, BATCH).tolist()
                return sum(len(Batch.from_data_list([listed[i] for i in pick]).x) for pick in picks)

            check(ours() == theirs(), "minibatches", "an epoch has every node")
            rates = timing.race({"minibatches": repeated(ours), "from_data_list": repeated(theirs)})
        results.show(
            "milliseconds", f"a PyG batch of 256{label}", {s: 1e3 * BATCH / (T * B) / r for s, r in rates.items()}
        )
        results.compare(f"to a PyG Batch{label}: minibatches / from_data_list", *rates.values(), None if label else 5)


def draw(results: Results, timing: Timing) -> None:
    for label, workload in SCALES.items():
        with sampler(rb.CpuSampler, workload, steps=T) as running:
            replay = rb.Replay({name: running.schema[name] for name in ("observation", "action")}, 2 * T * B, seed=0)
            for _ in range(3):
                replay.extend(running.collect())
        batches = [replay.sample(BATCH).data for _ in range(timing.rounds)]
        data = [_data_bytes(batch.observation) + _data_bytes(batch.next_observation) for batch in batches]
        results.compare(f"a draw of 256{label}: bytes / its graphs'", list(map(_owned_bytes, batches)), data, most=1.1)


def _owned_bytes(nest: Any) -> int:
    if isinstance(nest, np.ndarray):
        return _owned_bytes(nest.base) if isinstance(nest.base, np.ndarray) else nest.nbytes
    return 0 if nest is None else sum(map(_owned_bytes, nest))


def trim(results: Results, timing: Timing) -> None:
    """Graphs of 50 nodes, under a maximum that just fits and under one a hundred times as large."""
    rng, sides = np.random.default_rng(0), {}
    graph = {"nodes": rng.random((50, 19), np.float32), "links": rng.integers(50, size=(200, 2), dtype=np.int32)}
    for most in (50, 5000):
        field = rb.Graph(rb.Array(19), max_nodes=most, max_edges=4 * most)
        rows, table = rb.allocate(field, (T // 2, B)), rb.Table(field, T * B // 2, seed=0)
        for t in range(T // 2):
            rows[t] = [graph] * B
            table.extend(rows[t])
        check(table.sample(BATCH, trim=True).data.nodes.widths == (50,), "trim", "a draw is 50 wide")
        sides[f"minibatches, {most}"] = repeated(lambda rows=rows: list(rb.minibatches(rows, BATCH, trim=True)))
        sides[f"draws, {most}"] = repeated(lambda table=table: table.sample(BATCH, trim=True))
    rates = timing.race(sides)
    for job in ("minibatches", "draws"):
        results.compare(
            f"trim=True, {job}: time under 5000 / under 50", rates[f"{job}, 50"], rates[f"{job}, 5000"], most=1.5
        )
