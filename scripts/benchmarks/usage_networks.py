"""Collection with a real network as the policy, beside Gymnasium's vector environments calling the same one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import rlbuffers as rb
from benchmarks import peers
from benchmarks.checks import check
from benchmarks.networks import MessagePassing, Mlp
from benchmarks.results import Results
from benchmarks.sampling import SPEED, sampler
from benchmarks.timing import Side, Timing, repeated
from benchmarks.workloads import WORKLOADS, T, Workload
from rlbuffers.core.machine import usable_cores
from rlbuffers.core.tree import merge_axes


def mlp(results: Results, timing: Timing) -> None:
    torch.manual_seed(0)
    for name, network in (("cartpole", Mlp(4, 2, discrete=True)), ("halfcheetah", Mlp(17, 6, discrete=False))):
        _race(results, timing, f"{name}, MLP", WORKLOADS[name], network, torch.from_numpy)


def graphnet(results: Results, timing: Timing) -> None:
    torch.manual_seed(0)
    workload = WORKLOADS["graphs"]
    _race(results, timing, "graphs, graph network", workload, MessagePassing(workload.maxima), _padder(workload))


def _padder(workload: Workload) -> Callable[[Any], Any]:
    """What a user of Gymnasium writes by hand: each step's graphs, copied into arrays that were made in advance."""
    B, nodes, edges = workload.B, workload.maxima["max_nodes"], workload.maxima["max_edges"]
    parts = np.zeros((B, nodes, 8), np.float32), np.zeros((B, edges, 2), np.float32), np.zeros((B, edges, 2), np.int32)
    lengths = np.zeros((3, B), np.int32)
    padded = (rb.Padded(torch.from_numpy(p), torch.from_numpy(n)) for p, n in zip(parts, lengths, strict=True))
    batch = SimpleNamespace(**dict(zip(("nodes", "edges", "links"), padded, strict=True)))

    def pad(graphs: Any) -> Any:
        for part, length, rows in zip(parts, lengths, zip(*graphs, strict=True), strict=True):
            part.fill(0)
            length[:] = sizes = list(map(len, rows))
            for b, size in enumerate(sizes):
                part[b, :size] = rows[b]
        return batch

    return pad


def _race(results: Results, timing: Timing, row: str, workload: Workload, network: Any, convert: Any) -> None:
    @torch.no_grad()
    def act(observation: Any) -> np.ndarray:
        return network.act(convert(observation)).numpy()

    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        ours = {
            "CpuSampler": stack.enter_context(sampler(rb.CpuSampler, workload, network)),
            "GpuSampler": stack.enter_context(sampler(rb.GpuSampler, workload, network, device="cpu")),
        }
        theirs = {"Sync": stack.enter_context(peers.vector_env(workload, False, act))}
        if not timing.quick:
            theirs["Async"] = stack.enter_context(peers.vector_env(workload, True, act))
        sides = {name: repeated(running.collect) for name, running in ours.items()} | theirs
        # The MLP is faster on one thread. The graph network may gain by more, so the sides that call it here try both.
        threaded = ("GpuSampler", "Sync") if workload.maxima and not timing.quick else ()
        many = {f"{name}+": _on_threads(sides[name], usable_cores()) for name in threaded}
        rates = timing.race({name: _on_threads(side, 1) for name, side in sides.items()} | many)
        for name in many:
            rates[name[:-1]] = max(rates[name[:-1]], rates.pop(name), key=np.median)

        torch.set_num_threads(1)
        with torch.no_grad():
            for name, running in ours.items():
                rows = rb.to_torch(merge_axes(running.collect().samples))
                _check_actions(name, rows.action.numpy(), network.act(rows.observation).numpy())
        for name, side in theirs.items():
            _check_actions(name, side.last().action, np.stack([act(seen) for seen in side.observations]))
    results.show(SPEED, row, {name: turns * T * workload.B / 1000 for name, turns in rates.items()})
    best = max(theirs, key=lambda name: np.median(rates[name]))
    results.compare(f"{row}: CpuSampler / {best}", rates["CpuSampler"], rates[best])


def _on_threads(side: Side, threads: int) -> Side:
    return lambda count: (torch.set_num_threads(threads), side(count))


def _check_actions(side: str, stored: np.ndarray, expected: np.ndarray) -> None:
    """A product's last bits depend on the batch's size, so a near tie may fall the other way."""
    check(np.isclose(stored, expected, atol=1e-4).mean() > 0.995, side, "each action is the network's answer")
