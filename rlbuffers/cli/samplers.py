"""From a config's `[sampler]` table to a sampler."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from rlbuffers.buffers.step import Step
from rlbuffers.buffers.storage import check_storage, storage_slots
from rlbuffers.cli.config import SamplerSection
from rlbuffers.cli.task import Task
from rlbuffers.cluster.sampler import RaySampler
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.sampling.samplers import CpuSampler, GpuSampler, SerialSampler
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.schema import Schema

Policy: TypeAlias = Callable[[Step], Any]

_WORKER_KEYS = ("workers", "timeout", "on_failure")
# Each kind's class, and the keys of the section that the class takes besides `seed` and `stagger`.
_SAMPLERS: dict[str, tuple[Callable[..., Sampler], tuple[str, ...]]] = {
    "serial": (SerialSampler, ()),
    "cpu": (CpuSampler, (*_WORKER_KEYS, "start_method", "pin")),
    "gpu": (GpuSampler, (*_WORKER_KEYS, "start_method", "pin", "device", "groups", "cuda_graph")),
    "ray": (RaySampler, (*_WORKER_KEYS, "actors", "address", "wait")),
}


def open_sampler(
    section: SamplerSection,
    task: Task,
    policy: Policy | None,
    spec: BatchSpec,
    schema: Mapping[str, Schema],
    live: bool = False,
) -> Sampler:
    """A sampler of the section's kind. `schema` has the parts of the task's schema to declare to the sampler.

    `live` asks for `sync="live"`, which every kind but Ray's has.
    """
    check_storage(storage_slots({**task.schema, **schema}, *spec)[0])  # before B environments are made
    sampler_class, keys = _SAMPLERS[section.kind]
    options = {key: getattr(section, key) for key in ("seed", "stagger", *keys)}
    options["sync"] = "live" if live and section.kind != "ray" else True
    return sampler_class(task.make_env, policy, spec, schema=schema, observe=task.observe, clip_actions=True, **options)
