"""`rlbuffers plan`: a rollout's layout and memory, and how much of that a short probe finds to be padding."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import nbytes, repeat
from rlbuffers.buffers.storage import samples_schema, storage_slots
from rlbuffers.buffers.trim import padded_nodes
from rlbuffers.cli.config import Config
from rlbuffers.cli.display import kernel_status, say
from rlbuffers.cli.learners import policy_info
from rlbuffers.cli.task import Task, load_task
from rlbuffers.core.machine import available_memory
from rlbuffers.core.padded import Padded
from rlbuffers.core.text import format_bytes, format_table
from rlbuffers.core.tree import join, named_leaves
from rlbuffers.sampling.samplers import SerialSampler
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site

_PROBE_ENVS, _PROBE_STEPS, _PROBE_BYTES = 8, 128, 64 << 20


def run(config: Config) -> None:
    task, T, B = load_task(config), config.batch.T, config.batch.B
    schema = {**task.schema, "policy_info": policy_info(config)}
    row = as_field(samples_schema(schema)).layout(Site())
    slots = dict(named_leaves(repeat(row, T, B)))
    sizes = {path: math.prod(slot.shape) * slot.dtype.itemsize for path, slot in slots.items()}
    arena, free = nbytes(storage_slots(schema, T, B)[0]), available_memory()

    say(f"{config.env.id}: T={T}, B={B}; {kernel_status()}\n")
    layout = [(path, str(list(slot.shape)), str(slot.dtype), format_bytes(sizes[path])) for path, slot in slots.items()]
    say(format_table([("array", "shape", "dtype", "memory"), *layout]))
    say(f"\nA rollout takes {format_bytes(arena)}, of {format_bytes(free)} available.")
    if arena > free:
        say("It does not fit: lower batch.T, batch.B or the maxima.")

    rows = _PROBE_BYTES // nbytes(row)
    if rows < task.width:
        say(f"No probe: a single step takes {format_bytes(task.width * nbytes(row))}.")
        return
    columns = task.width if task.vector else min(rows, _PROBE_ENVS)
    spec = BatchSpec(min(rows // columns, _PROBE_STEPS), columns)
    samples, crops = _probe(config, task, spec)
    acting: Any = samples.observation.mask if task.has_agents else ...
    _show_padding(samples, acting, crops, spec, sizes)
    if task.has_agents:
        say(f"Agents act in {acting.mean():.0%} of their slots. Only fields that vary count idle ones as padding.")


def _show_padding(samples: Any, real: Any, crops: Counter[str], spec: BatchSpec, sizes: dict[str, int]) -> None:
    """`sizes` has the bytes of each of a rollout's arrays, by path. `real` picks the rows whose lengths count."""
    report: list[tuple[str, ...]] = [("field", "maximum", "longest", "mean", "padding")]
    padding = 0.0
    for path, padded, lengths, shares in _varying(samples, real=real):
        padding += sum(sizes[leaf] * share for leaf, share in shares.items())
        seen = lengths if len(lengths) else np.zeros((1, len(padded.axes)), int)
        columns = padded.widths, seen.max(0), seen.mean(0).round(1)
        report.append((path, *(" x ".join(map(str, column)) for column in columns), f"{1 - _filled(padded):.0%}"))
    say(f"\nIn a probe of {spec.size:,} random steps, {padding / sum(sizes.values()):.0%} of the memory is padding.")
    if len(report) > 1:
        say(format_table(report))
    for path, count in crops.items():
        say(f"{path} was cropped {count:,} times.")


def _probe(config: Config, task: Task, spec: BatchSpec) -> tuple[Any, Counter[str]]:
    options: dict[str, Any] = {"seed": config.sampler.seed, "schema": task.schema, "observe": task.observe}
    with SerialSampler(task.make_env, task.random_policy(), spec, **options) as sampler:
        rollout = sampler.collect()
        return rollout.samples, Counter(rollout.crops)


def _varying(tree: Any, real: Any) -> Iterator[tuple[str, Padded, np.ndarray, dict[str, float]]]:
    """Each `Padded` with its path, its lengths [rows, axes], and the share of padding in each array directly in it.

    `real` picks the rows that count. Inside a list, they are those that are not its padding.
    """
    for name, node, outer in padded_nodes(tree):
        parts = named_leaves(node.values, join(name, "values"), stop=Padded)
        arrays = [join(at, "length") if isinstance(part, Padded) else at for at, part in parts]
        lengths = node.length[real if outer is None else outer.mask].reshape(-1, len(node.axes))
        yield name, node, lengths, dict.fromkeys(arrays, 1 - _filled(node))


def _filled(padded: Padded) -> float:
    return float(mask.mean()) if (mask := padded.mask).size else 1.0
