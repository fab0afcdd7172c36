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
from benchmarks.results import Results
from benchmarks.sampling import SPEED, sampler
from benchmarks.script import define
from benchmarks.timing import Side, Timing, repeated
from benchmarks.workloads import WORKLOADS, T, Workload

DEFAULT_THREADS = torch.get_num_threads()
networks = define("networks")


def mlp(results: Results, timing: Timing) -> None:
    torch.manual_seed(0)
    for name, network in (("cartpole", networks.Mlp(4, 2, True)), ("halfcheetah", networks.Mlp(17, 6, False))):
        _race(results, timing, f"{name}, MLP", WORKLOADS[name], network, torch.from_numpy)


def graphnet(results: Results, timing: Timing) -> None:
    torch.manual_seed(0)
    _race(results, timing, "graphs, graph network", WORKLOADS["graphs"], networks.MessagePassing(), _graph_tensors)


def on_threads(side: Side, threads: int) -> Side:
    return lambda count: (torch.set_num_threads(threads), side(count))


def on_either_threads(name: str, side: Side) -> dict[str, Side]:
    """A peer with one torch thread and with the default, under names that `Results.keep_fastest` merges."""
    return {f"{name}: torch threads = {threads}": on_threads(side, threads) for threads in (1, DEFAULT_THREADS)}


def _graph_tensors(padded: tuple[np.ndarray, ...]) -> Any:
    """A step of `peers.PaddedGraphs`, in the form that the network takes."""
    nodes, edges, links, node_counts, edge_counts = map(torch.from_numpy, padded)
    return SimpleNamespace(
        nodes=rb.Padded(nodes, node_counts), edges=rb.Padded(edges, edge_counts), links=rb.Padded(links, edge_counts)
    )


def _race(
    results: Results, timing: Timing, row: str, workload: Workload, network: Any, to_tensors: Callable[[Any], Any]
) -> None:
    @torch.no_grad()
    def act(observation: Any, convert: Callable[[Any], Any] = to_tensors) -> np.ndarray:
        return network.act(convert(observation)).numpy()

    kinds = ("Sync",) if timing.quick else ("Sync", "Async")
    with contextlib.ExitStack() as stack:
        ours = {
            "CpuSampler": stack.enter_context(sampler(rb.CpuSampler, workload, network)),
            "GpuSampler": stack.enter_context(sampler(rb.GpuSampler, workload, network, device="cpu")),
        }
        theirs = {
            name: stack.enter_context(side)
            for kind in kinds
            for name, side in peers.gymnasium_sides(kind, workload, act).items()
        }
        sides = {name: on_threads(repeated(running.collect), DEFAULT_THREADS) for name, running in ours.items()}
        sides["GpuSampler, one torch thread"] = on_threads(repeated(ours["GpuSampler"].collect), 1)
        for name, side in theirs.items():  # the MLP is faster on one thread, and the graph network may gain by more
            sides |= on_either_threads(name, side) if workload.maxima else {name: on_threads(side, 1)}
        rates = timing.race(sides)

        torch.set_num_threads(1)
        for name, running in ours.items():
            rows = running.collect().samples
            _check_actions(name, rows.action, [act(rows.observation[t], rb.to_torch) for t in range(T)])
        for name, side in theirs.items():
            collected = side.last()
            _check_actions(name, collected.action, [act(side.observations[t]) for t in range(T)])
            if collected.reset_steps:
                rates[name] *= 1 - collected.ended.mean()
    rates = results.keep_fastest(row, rates)
    results.show(SPEED, row, {name: turns * T * workload.B / 1000 for name, turns in rates.items()})
    best = max(kinds, key=lambda name: np.median(rates[name]))
    results.compare(f"{row}: CpuSampler / {best}", rates["CpuSampler"], rates[best])


def _check_actions(side: str, stored: np.ndarray, expected: list[np.ndarray]) -> None:
    """A product's last bits depend on the batch's size, so a near tie may fall the other way."""
    check(np.isclose(stored, expected, atol=1e-4).mean() > 0.995, side, "each action is the network's answer")
