"""`rlbuffers plan`: a rollout's layout and memory, and how much of that a short probe finds to be padding."""

from __future__ import annotations

import math
from collections import Counter
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.buffers.allocate import nbytes, repeat
from rlbuffers.buffers.storage import samples_schema, storage_slots
from rlbuffers.buffers.trim import padded_nodes
from rlbuffers.cli.config import Config
from rlbuffers.cli.display import echo, kernel_status
from rlbuffers.cli.learners import policy_info
from rlbuffers.cli.task import Task, load_task
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import format_bytes, format_table
from rlbuffers.core.tree import join, named_leaves
from rlbuffers.core.varying import Padded
from rlbuffers.sampling.samplers import SerialSampler
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site

_RowMask: TypeAlias = np.ndarray | EllipsisType  # `...` takes every row

_PROBE_ENVS, _PROBE_STEPS, _PROBE_BYTES = 8, 128, 64 << 20


def run(config: Config) -> None:
    task, T, B = load_task(config), config.batch.T, config.batch.B
    schema = {**task.schema, "policy_info": policy_info(config)}
    row = as_field(samples_schema(schema)).layout(Site())
    slots = dict(named_leaves(repeat(row, T, B)))
    sizes = {path: math.prod(slot.shape) * slot.dtype.itemsize for path, slot in slots.items()}
    arena, free = nbytes(storage_slots(schema, T, B)[0]), available_memory()

    echo(f"{config.env.id}: T={T}, B={B}; {kernel_status()}\n")
    layout = [(path, str(list(slot.shape)), str(slot.dtype), format_bytes(sizes[path])) for path, slot in slots.items()]
    echo(format_table([("array", "shape", "dtype", "memory"), *layout]))
    echo(f"\nA rollout takes {format_bytes(arena)}, of {format_bytes(free)} available.")
    if arena > free:
        echo("It does not fit: lower batch.T, batch.B or the maxima.")

    rows = _PROBE_BYTES // nbytes(row)
    if rows < task.width:
        echo(f"No probe: a single step takes {format_bytes(task.width * nbytes(row))}.")
        return
    columns = task.width if task.vector else min(rows, _PROBE_ENVS)
    spec = BatchSpec(min(rows // columns, _PROBE_STEPS), columns)
    samples, crops = _probe(config, task, spec)
    _show_padding(samples, samples.observation.mask if task.has_agents else ..., crops, spec, sizes)
    if task.has_agents:
        acting = samples.observation.mask
        echo(f"Agents act in {acting.mean():.0%} of their slots. Only fields that vary count idle ones as padding.")


def _show_padding(samples: Any, rows: _RowMask, crops: Counter[str], spec: BatchSpec, sizes: dict[str, int]) -> None:
    """`sizes` has the bytes of each of a rollout's arrays, by path. Only the lengths in `rows` count."""
    report: list[tuple[str, ...]] = [("field", "maximum", "longest", "mean", "padding")]
    padding_bytes = 0.0
    for path, padded, outer in padded_nodes(samples):
        padding_share = 1 - float(padded.mask.mean()) if padded.mask.size else 0.0
        padding_bytes += sum(sizes[array] * padding_share for array in _array_paths(path, padded))
        # Inside a list, the entries that count are those that are not the list's own padding.
        lengths = padded.length[rows if outer is None else outer.mask].reshape(-1, len(padded.axes))
        if not len(lengths):
            lengths = np.zeros((1, len(padded.axes)), int)
        columns = padded.widths, lengths.max(0), lengths.mean(0).round(1)
        report.append((path, *(" x ".join(map(str, column)) for column in columns), f"{padding_share:.0%}"))
    share = padding_bytes / sum(sizes.values())
    echo(f"\nIn a probe of {spec.size:,} random steps, {share:.0%} of the memory is padding.")
    if len(report) > 1:
        echo(format_table(report))
    for path, count in crops.items():
        echo(f"{path} was cropped {count:,} times.")


def _probe(config: Config, task: Task, spec: BatchSpec) -> tuple[Any, Counter[str]]:
    options: dict[str, Any] = {"seed": config.sampler.seed, "schema": task.schema, "observe": task.observe}
    with SerialSampler(task.make_env, task.random_policy(), spec, **options) as sampler:
        rollout = sampler.collect()
        return rollout.samples, Counter(rollout.crops)


def _array_paths(path: str, padded: Padded) -> list[str]:
    """The arrays directly inside a `Padded`. A nested `Padded` counts with its lengths only."""
    parts = named_leaves(padded.values, join(path, "values"), stop=Padded)
    return [join(part_path, "length") if isinstance(part, Padded) else part_path for part_path, part in parts]
