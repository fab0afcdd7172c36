"""The memory that a sampler fills."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlbuffers.buffers.allocate import carve, check_memory, nbytes, new_memory, repeat
from rlbuffers.buffers.shared_heap import SharedHeap, counters_slot
from rlbuffers.buffers.step import Step
from rlbuffers.core.tree import tree_map
from rlbuffers.schema import Array, Schema, as_field
from rlbuffers.schema.field import Site, row_of
from rlbuffers.schema.heap import Heap, blank, has_spans, in_heap
from rlbuffers.schema.slots import Layout

# These have a row T as well, which is where the next rollout starts.
BOOTSTRAPPED = ("observation", "first", "state")

_storages: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()


def reward_shape(schema: Mapping[str, Schema]) -> tuple[int, ...]:
    """A sampler's schema has a `reward` only if that is a vector."""
    return tuple(schema["reward"].shape) if "reward" in schema else ()


def samples_schema(schema: Mapping[str, Schema]) -> dict[str, Schema]:
    """One row of `rollout.samples`, given a sampler's schema."""
    flag = Array((), "bool")
    return {
        "observation": schema["observation"],
        "action": schema["action"],
        "reward": Array(reward_shape(schema), "float32"),
        "terminated": flag,
        "truncated": flag,
        "first": flag,
        "state": schema["state"],
        "policy_info": schema["policy_info"],
        "env_info": schema["env_info"],
    }


def storage_slots(
    schema: Mapping[str, Schema], T: int, B: int, workers: int = 1, final_rows: int | None = None
) -> tuple[Layout, Layout]:
    """The layouts of a `Storage`'s arena and of its final observations."""
    row = as_field(samples_schema(schema)).layout(Site())
    rows = row._like(repeat(member, T + (name in BOOTSTRAPPED), B) for name, member in row._items())
    reward = samples_schema(schema)["reward"]
    carry = {"prev_action": schema["action"], "prev_reward": reward, "key": Array((), "int64")}
    carried = repeat(as_field(carry).layout(Site()), B)
    slots = {
        "rows": rows,
        "carry": carried,
        "opening": carried,
        "env_id": repeat(Array((), "int64").layout(Site()), B),
        "playing": repeat(Array((), "bool").layout(Site()), B),
    }
    if has_spans(row):
        slots["heap_counters"] = counters_slot(workers)
    return slots, repeat({"observation": row.observation, "state": row.state}, final_rows or T * B)


def check_storage(slots: Layout) -> None:
    """Refuse an arena that would not fit, naming its largest array as `samples` does."""
    check_memory({**slots, "rows": None, **slots["rows"]._asdict()})


class Storage:
    """A rollout's arena, laid out once. When shared, it pickles by reference.

    `rows` is [T, B], with a row T for what the next step starts from. `carry` [B] is the rest of the policy's
    input at the current step, and `opening` what it was at step 0. `finals` has room for an episode to end at
    every step, or else `final_rows`, but is filled from the front of each group's part, so only what is used takes
    memory. While whole episodes are played, `playing` [B] marks the columns that need an action.

    If some field has no maximum, its entries lie in `heap`, to which that many `workers` and the caller can append.
    By default that is a new one.
    """

    def __init__(
        self,
        schema: Mapping[str, Schema],
        T: int,
        B: int,
        shared: bool,
        memory: Any = None,
        workers: int = 1,
        heap_paths: Sequence[str] = (),
        heap: Heap | None = None,
        final_rows: int | None = None,
    ) -> None:
        self.schema, self.T, self.B, self._workers = dict(schema), T, B, workers
        slots, final_slots = storage_slots(schema, T, B, workers, final_rows)
        if memory is None:
            check_storage(slots)
            memory = new_memory(nbytes(slots), shared), new_memory(nbytes(final_slots), shared)
        self.arena, self._finals_arena = memory
        parts, self.finals = carve(slots, self.arena), carve(final_slots, self._finals_arena)
        self.heap: Heap | None = None
        if (counters := parts.pop("heap_counters", None)) is not None:
            if heap_paths:
                self.heap = SharedHeap(heap_paths, counters)
            else:
                self.heap = heap or (SharedHeap.create(counters) if shared else Heap())
            parts, self.finals = in_heap((parts, self.finals), self.heap)
        self.rows, self.carry, self.opening, self.env_id, self.playing = parts.values()
        # One empty row of each, which is what the policy sees of them at an episode's start.
        self.blanks = {name: blank(as_field(schema[name]).layout(Site()), 1) for name in ("action", "state")}
        self.env_id[:] = np.arange(B)
        self.samples, self.following = self.rows[:T], step_at(self.inputs(), T)
        self.latest_rollout: Callable[[], Any] = lambda: None  # a weak reference, which a `Rollout` sets
        _storages[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        arenas, heap_paths = (self.arena, self._finals_arena), getattr(self.heap, "paths", ())
        return Storage, (self.schema, self.T, self.B, True, arenas, self._workers, heap_paths)

    def inputs(self, columns: slice = slice(None), view: Any = np.asarray) -> Step:
        """The policy's inputs for some columns, through `view`. `step_at` picks a step's from them."""
        rows, carry = self.rows[:, columns], self.carry[columns]
        env_id = self.env_id[columns]
        step = Step(rows.observation, carry.prev_action, carry.prev_reward, rows.first, rows.state, env_id, carry.key)
        return tree_map(view, step)


def live_storages() -> list[Storage]:
    return [storage for reference in _storages.valuerefs() if (storage := reference()) is not None]


def step_at(inputs: Step, t: int) -> Step:
    """The step that the policy sees when the storage's `carry` belongs to row `t`."""
    return inputs._like(row_of(part, t) if name in BOOTSTRAPPED else part for name, part in inputs._items())
