"""`GpuSampler` on a GPU: Pong-sized observations, and a network of three convolutions."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import rlbuffers as rb
from benchmarks import peers
from benchmarks.networks import Convolutions
from benchmarks.results import Results
from benchmarks.sampling import SPEED, collecting
from benchmarks.timing import Timing, progress, repeated
from benchmarks.workloads import FRAMES, WORKLOADS, T, Workload
from rlbuffers.buffers.cuda import PageLock, Uploader
from rlbuffers.buffers.storage import Storage, step_at
from rlbuffers.core.tree import leaves

B = 128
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
    network = Convolutions().cuda()
    staging = torch.empty((B, *FRAMES), dtype=torch.uint8).pin_memory()

    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        staging.numpy()[:] = observation  # quicker than uploading from pageable memory
        return network.act(staging.cuda(non_blocking=True)).cpu().numpy()

    sides = {name: collecting(rb.GpuSampler, workload, network, device="cuda", **own) for name, own in OURS.items()}
    sides["Async"] = peers.vector_env(workload, asynchronous=True, act=act)
    sides["limit"] = peers.limit(workload)  # with no network and no storage
    with contextlib.ExitStack() as stack:
        return timing.race({name: stack.enter_context(side) for name, side in sides.items()})


def _uploads(results: Results, timing: Timing) -> None:
    """Each step's whole input from a page-locked arena, beside its observations alone from pinned memory."""
    device = torch.device("cuda", torch.cuda.current_device())
    schema = {"observation": rb.Array(FRAMES, "uint8"), "action": rb.Array((), "int64")}
    storage = Storage({**schema, "env_info": {}, "policy_info": {}, "state": None}, T, B, shared=True)
    lock, inputs = PageLock(storage.arena, device), rb.to_torch(storage.inputs())
    uploader, steps = Uploader(step_at(inputs, 0), device), [leaves(step_at(inputs, t)) for t in range(T)]
    pinned = list(torch.zeros((T, B, *FRAMES), dtype=torch.uint8).pin_memory())
    target = torch.empty_like(pinned[0], device=device)

    def ours() -> None:
        for step in steps:
            uploader.upload(step)
            torch.cuda.synchronize()

    def bare() -> None:
        for frames in pinned:
            target.copy_(frames, non_blocking=True)
            torch.cuda.synchronize()

    try:
        rates = timing.race({"ours": repeated(ours), "bare": repeated(bare)})
    finally:
        lock.release()
    speed = np.median(rates["bare"]) * T * target.nbytes / 1e9
    results.compare(f"uploading a step / a bare pinned copy at {speed:.0f} GB/s", rates["ours"], rates["bare"], 0.8)
