"""`GpuSampler` on a GPU: Pong-sized observations, and a network of three convolutions."""

from __future__ import annotations

import contextlib
import importlib.util
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import rlbuffers as rb
from benchmarks import peers
from benchmarks.results import Results
from benchmarks.sampling import SPEED, collecting, sampler
from benchmarks.script import define
from benchmarks.timing import Timing, progress
from benchmarks.workloads import FRAMES, WORKLOADS, T, Workload

B = 128
networks = define("networks")
OURS = {
    "groups=1": {},
    "groups=2": {"groups": 2},
    "groups=1, graph": {"cuda_graph": True},
    "groups=2, graph": {"groups": 2, "cuda_graph": True},
}


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    if not torch.cuda.is_available():
        return Results(absent={"the GPU's rows": "torch sees no CUDA device"})
    results = Results(notes=[f"{torch.cuda.get_device_name()}, torch {torch.__version__}, B = {B}."])
    if not only or "uploads" in only:
        progress("uploads")
        _uploads(results, timing)
    for name in ("pixels", "pong") if importlib.util.find_spec("ale_py") else ("pixels",):
        if not only or name in only:
            progress(name)
            rates = _race(replace(WORKLOADS[name], B=B), timing)
            results.show(SPEED, name, {side: turns * T * B / 1000 for side, turns in rates.items()})
            for side in OURS:
                results.compare(f"{name}: {side} / Async", rates[side], rates["Async"], 3)
            results.compare(f"{name}: limit / Async", rates["limit"], rates["Async"])
    return results


def _race(workload: Workload, timing: Timing) -> Any:
    network = networks.Convolutions().cuda()
    staging = torch.empty((B, *FRAMES), dtype=torch.uint8).pin_memory()

    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        staging.numpy()[:] = observation  # quicker than uploading from pageable memory
        return network.act(staging.cuda(non_blocking=True)).cpu().numpy()

    sides = {name: collecting(rb.GpuSampler, workload, network, **own) for name, own in OURS.items()}
    sides["Async"] = peers.gymnasium("Async", workload, act)
    sides["limit"] = peers.limit(workload)  # with no network and no storage
    with contextlib.ExitStack() as stack:
        return timing.race({name: stack.enter_context(side) for name, side in sides.items()})


def _uploads(results: Results, timing: Timing) -> None:
    """A sampler's time in a policy that computes nothing, beside bare copies of the frames up and the actions down."""
    pinned = list(torch.zeros((T, B, *FRAMES), dtype=torch.uint8).pin_memory())
    target, actions = pinned[0].cuda(), torch.zeros(B, dtype=torch.int64).cuda()

    def bare() -> float:
        start = time.perf_counter()
        for frames in pinned:
            target.copy_(frames, non_blocking=True)
            actions.cpu()  # which waits for the upload
        return time.perf_counter() - start

    with sampler(rb.GpuSampler, replace(WORKLOADS["pixels"], B=B), networks.RepeatAction().cuda()) as running:
        turns = [(bare(), running.collect().times.policy) for _ in range(1 + timing.rounds)]
    theirs, ours = np.transpose(turns[1:])  # the first turn was cold
    speed = T * target.nbytes / np.median(theirs) / 1e9
    results.compare(f"serving a step with no network / bare pinned copies at {speed:.0f} GB/s", theirs, ours, 0.8)
