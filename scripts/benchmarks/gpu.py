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
from benchmarks.sampling import collecting
from benchmarks.timing import VERDICT_HEADER, Timing, repeated, verdict
from benchmarks.workloads import FRAMES, WORKLOADS, T, Workload
from rlbuffers.buffers.cuda import PageLock, Uploader
from rlbuffers.buffers.storage import Storage, step_at
from rlbuffers.core.text import format_table
from rlbuffers.core.tree import leaves

B = 128
OURS = {
    "groups=1": {},
    "groups=2": {"groups": 2},
    "groups=1, graph": {"cuda_graph": True},
    "groups=2, graph": {"groups": 2, "cuda_graph": True},
}


def run(timing: Timing, only: Sequence[str] | None) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("scripts/bench gpu needs a CUDA device, and torch sees none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, B = {B}.")
    speeds, verdicts = [("thousand steps a second", *OURS, "Async", "limit")], [VERDICT_HEADER]
    if not only or "uploads" in only:
        verdicts += _uploads(timing)
    for name in ("pixels", "pong") if importlib.util.find_spec("ale_py") else ("pixels",):
        if not only or name in only:
            print(f"Measuring {name}", flush=True)
            rates = _race(replace(WORKLOADS[name], B=B), timing)
            speeds.append((name, *(f"{np.median(turns) * T * B / 1000:.1f}" for turns in rates.values())))
            verdicts += [verdict(f"{name}: {side} / Async", rates[side], rates["Async"], 3) for side in OURS]
            verdicts.append(verdict(f"{name}: limit / Async", rates["limit"], rates["Async"]))
    print("", format_table(speeds), "", format_table(verdicts), sep="\n")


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


def _uploads(timing: Timing) -> list[tuple[str, ...]]:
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
    return [verdict(f"uploading a step / a bare pinned copy at {speed:.0f} GB/s", rates["ours"], rates["bare"], 0.8)]
