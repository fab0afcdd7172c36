"""Sizes that a sampler refuses before it has taken the machine's memory, or minutes, to fail."""

from __future__ import annotations

from collections.abc import Mapping

from rlbuffers.buffers.storage import check_storage, storage_slots
from rlbuffers.core.errors import ConfigError, MemoryLimitError
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import format_bytes
from rlbuffers.envs.schemas import PARTS
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import spans_in

MAX_SIDE = 1 << 20  # for T and for B, each of which costs Python objects as well as rows
_WORKER_BYTES = 16 << 20  # the least that a worker takes for itself


def check_start(spec: BatchSpec, declared: Mapping[str, Schema], workers: int) -> None:
    """What can be told before any environment is made."""
    _check_memory(spec, declared)
    _check_side("B", spec.B, "Use several samplers.")
    if workers * _WORKER_BYTES > (free := available_memory() if workers > 8 else float("inf")):
        raise MemoryLimitError(
            f"{workers} workers need over {format_bytes(workers * _WORKER_BYTES)}, but {format_bytes(int(free))} is "
            "available. Use fewer: each steps several environments."
        )


def check_rollout(spec: BatchSpec, schema: Mapping[str, Schema]) -> None:
    """The rest, once the first environment has shown its spaces."""
    _check_memory(spec, schema)
    _check_side("T", spec.T, "Collect several shorter rollouts.")


def check_fixed_shapes(schema: Mapping[str, Schema]) -> None:
    """For `cuda_graph=True`. The policy never sees `env_info`."""
    if unbounded := spans_in(as_field({**schema, "env_info": None}).layout(Site())):
        raise ConfigError(
            f"A CUDA graph needs fixed shapes, but {unbounded[0].entry.path} has no maximum. Give it one, in maxima or "
            "in the schema, or set cuda_graph=False."
        )


def _check_memory(spec: BatchSpec, schema: Mapping[str, Schema]) -> None:
    check_storage(storage_slots({**dict.fromkeys(PARTS), **schema}, *spec)[0])


def _check_side(name: str, size: int, fix: str) -> None:
    if size > MAX_SIDE:
        raise ConfigError(f"{name} is {size:,}, but a sampler takes at most {MAX_SIDE:,}. {fix}")
