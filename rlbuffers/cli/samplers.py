"""From a config's `[sampler]` table to a sampler."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rlbuffers.buffers.storage import check_storage, storage_slots
from rlbuffers.cli.config import SamplerSection
from rlbuffers.cli.task import Task
from rlbuffers.cluster.sampler import RaySampler
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.sampling.samplers import CpuSampler, GpuSampler, SerialSampler
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.schema import Schema

_OF_WORKERS = ("workers", "timeout", "on_failure")
_KINDS: dict[str, tuple[Callable[..., Sampler], tuple[str, ...]]] = {
    "serial": (SerialSampler, ()),
    "cpu": (CpuSampler, (*_OF_WORKERS, "start_method", "pin")),
    "gpu": (GpuSampler, (*_OF_WORKERS, "start_method", "pin", "device", "groups", "cuda_graph")),
    "ray": (RaySampler, (*_OF_WORKERS, "actors", "address", "wait")),
}


def open_sampler(
    chosen: SamplerSection, task: Task, policy: Any, spec: BatchSpec, schema: Mapping[str, Schema]
) -> Sampler:
    """`schema` has the parts of the task's that are declared to the sampler."""
    check_storage(storage_slots({**task.schema, **schema}, *spec)[0])  # before B environments are made
    kind, keys = _KINDS[chosen.kind]
    options = {key: getattr(chosen, key) for key in ("seed", "stagger", *keys)}
    return kind(task.make_env, policy, spec, schema=schema, observe=task.observe, clip_actions=True, **options)
