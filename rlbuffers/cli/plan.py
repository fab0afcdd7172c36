"""`rlbuffers plan`: a rollout's layout and memory, and what a short probe finds of its sizes and its padding.

Nothing of the rollout's size is allocated. With no maximum, the memory is estimated from the probe's sizes, which miss
rare instances. A PettingZoo environment needs `possible_agents`; its lengths are those of the agents that act, and idle
slots count as padding only in fields that vary.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlbuffers.buffers.allocate import nbytes, repeat
from rlbuffers.buffers.sizes import VaryingField, varying_fields
from rlbuffers.buffers.storage import samples_schema, storage_slots
from rlbuffers.cli.config import Config
from rlbuffers.cli.display import echo, kernel_status
from rlbuffers.cli.learners import policy_info
from rlbuffers.cli.task import Task, load_task
from rlbuffers.core.machine import available_memory
from rlbuffers.core.text import format_bytes, format_table
from rlbuffers.core.tree import ArrayTree, join, named_leaves
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.native.twins.heap import USED
from rlbuffers.sampling.samplers import SerialSampler
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import Spans, has_spans
from rlbuffers.schema.slots import Layout, Slot

_PROBE_ENVS, _PROBE_STEPS, _PROBE_BYTES = 8, 128, 64 << 20


class _Probe(NamedTuple):
    """A small rollout of random actions."""

    spec: BatchSpec
    samples: ArrayTree
    crops: dict[str, int]
    entry_bytes: int  # of the fields with no maximum, final and bootstrap observations included

    def entry_bytes_for(self, T: int, B: int) -> int:
        """An estimate for another rollout, which also holds one more row than it has steps."""
        return self.entry_bytes * (T + 1) * B // ((self.spec.T + 1) * self.spec.B)


def run(config: Config) -> None:
    task, T, B = load_task(config), config.batch.T, config.batch.B
    schema = {**task.schema, "policy_info": policy_info(config)}
    row = as_field(samples_schema(schema)).layout(Site())
    arena, free = nbytes(storage_slots(schema, T, B)[0]), available_memory()

    echo(f"{config.env.id}: T={T}, B={B}; {kernel_status()}\n")
    table, sizes = [("array", "shape", "dtype", "memory")], dict[str, float]()
    for path, slot, are_entries in _arrays(repeat(row, T, B)):
        if not are_entries:
            sizes[path] = size = math.prod(slot.shape) * slot.dtype.itemsize
        shape = ", ".join(map(str, ["total"] * are_entries + list(slot.shape)))
        table.append((path, f"[{shape}]", str(slot.dtype), "varies" if are_entries else format_bytes(size)))
    echo(format_table(table))
    more = " and the entries of its fields with no maximum" if has_spans(row) else ""
    echo(f"\nA rollout takes {format_bytes(arena)}{more}, of {format_bytes(free)} available.")
    if arena > free:
        echo("It does not fit: lower batch.T, batch.B or the maxima.")

    if (step_bytes := task.width * nbytes(row)) > _PROBE_BYTES:
        echo(f"No probe: a single step takes {format_bytes(step_bytes)}.")
        return
    probe = _largest_probe(config, task, row)
    sizes = {path: array.nbytes * T * B / probe.spec.size for path, array in probe.samples._arrays()} | sizes
    acting = probe.samples.observation.mask if task.has_agents else ...
    _show_sizes(probe, list(varying_fields(probe.samples, real=acting)), sizes)
    if isinstance(acting, np.ndarray):
        echo(f"Agents act in {acting.mean():.0%} of their slots. Only fields that vary count idle ones as padding.")
    if has_spans(row):
        estimate = arena + probe.entry_bytes_for(T, B)
        echo(f"\nEstimate: at the probe's sizes, a rollout takes about {format_bytes(estimate)} in all.")
        echo("Rare large instances, a curriculum or a trained policy can change that.")
        if arena <= free < estimate:
            echo("That would not fit: lower batch.T or batch.B.")


def _arrays(layout: Layout, path: str = "", are_entries: bool = False) -> Iterator[tuple[str, Slot, bool]]:
    """Each array's path and slot, and whether that is the slot of one entry of a field with no maximum."""
    for name, part in named_leaves(layout, path, stop=Spans):
        if isinstance(part, Spans):
            yield from _arrays(part.entry.layout, join(name, "values"), True)
            name, part = join(name, "length"), part.length
        yield name, part, are_entries


def _show_sizes(probe: _Probe, fields: list[VaryingField], sizes: dict[str, float]) -> None:
    """`sizes` has the bytes of each of a rollout's arrays, by path."""
    report: list[tuple[str, ...]] = [("field", "maximum", "longest", "mean", "padding")]
    padding_bytes = 0.0
    for path, node, real in fields:
        maxima = ("none",) if isinstance(node, Jagged) else node.widths
        padding_share = 0.0
        if isinstance(node, Padded) and node.mask.size:
            padding_share = 1 - float(node.mask.mean())
            padding_bytes += sum(sizes[array] * padding_share for array in _array_paths(path, node))
        lengths = node.length[real].reshape(-1, len(maxima))
        if not len(lengths):
            lengths = np.zeros((1, len(maxima)), int)
        columns = maxima, lengths.max(0), lengths.mean(0).round(1)
        report.append((path, *(" x ".join(map(str, column)) for column in columns), f"{padding_share:.0%}"))
    share = padding_bytes / sum(sizes.values())
    echo(f"\nIn a probe of {probe.spec.size:,} random steps, {share:.0%} of the memory is padding.")
    if fields:
        echo(format_table(report))
    for path, count in probe.crops.items():
        echo(f"{path} was cropped {count:,} times.")


def _largest_probe(config: Config, task: Task, row: Layout) -> _Probe:
    """As many steps as `_PROBE_BYTES` hold. Where some field has no maximum, one step is measured first."""
    row_bytes = nbytes(row)
    if has_spans(row):
        row_bytes += _probe(config, task, BatchSpec(1, task.width)).entry_bytes_for(0, 1)
    rows = max(_PROBE_BYTES // row_bytes, task.width)
    columns = task.width if task.vector else min(rows, _PROBE_ENVS)
    return _probe(config, task, BatchSpec(min(rows // columns, _PROBE_STEPS), columns))


def _probe(config: Config, task: Task, spec: BatchSpec) -> _Probe:
    policy, seed = task.random_policy(), config.sampler.seed
    with SerialSampler(task.make_env, policy, spec, seed=seed, schema=task.schema, observe=task.observe) as sampler:
        rollout = sampler.collect()
        heap = rollout._contents.heap
        return _Probe(spec, rollout.samples, rollout.crops, int(heap.cursor[USED]) if heap else 0)


def _array_paths(path: str, padded: Padded) -> list[str]:
    """The arrays directly inside a `Padded`. A nested `Padded` or `Jagged` counts with its lengths only."""
    parts = named_leaves(padded.values, join(path, "values"), stop=Padded)
    return [join(name, "length") if isinstance(part, Padded | Jagged) else name for name, part in parts]
