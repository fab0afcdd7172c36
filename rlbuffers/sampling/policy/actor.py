"""Calling the policy on some columns, and storing its answer."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.step import Decision, Step
from rlbuffers.buffers.storage import Storage, step_at
from rlbuffers.buffers.tensors import call_without_gradients, to_torch
from rlbuffers.core.errors import RLBuffersError, SchemaError
from rlbuffers.core.tree import is_module, is_tensor, leaves, named_leaves, tensor_as_numpy
from rlbuffers.sampling.loop import Phase
from rlbuffers.schema import Array, Field, as_field
from rlbuffers.schema.examples import schema_from_batch
from rlbuffers.schema.field import Site, fills, row_of
from rlbuffers.schema.heap import Heap, LiveRows, gathered
from rlbuffers.schema.record import Record

PolicyCall = Callable[[int], Any]  # from a step's number to the policy's answer
BatchWriter = Callable[[int, Any], None]

# Bytes. One writer for all steps spares a call, but would put longer ones past the cache, just before they are read.
_SHORT_STEP = 4096
_writes_to = operator.attrgetter("_version")  # of a tensor


class Actor:
    """The views and the write plan for some columns of one storage, compiled once."""

    def __init__(self, storage: Storage, columns: range, crops: Counter[str], state_optional: bool = False) -> None:
        self.storage, self.columns, self._state_optional = storage, columns, state_optional
        self.envs: Sequence[int] | np.ndarray = columns  # as errors name them
        self._slice = slice(columns.start, columns.stop)
        self._array_steps = _Steps(storage.inputs(self._slice, _read_only))
        self._writable_steps = _Steps(storage.inputs(self._slice))
        self._live_steps: dict[int, LiveRows] = {}
        self._tensor_steps: _Steps | None = None
        self._writers, self._fills = {}, {}
        for name in ("action", "policy_info", "state"):
            field, node = as_field(storage.schema[name]), storage.rows[:, self._slice][name]
            site = Site(name, crops, lenient=name == "policy_info")
            self._writers[name] = batch_writer(field, node, len(columns), site)
            self._fills[name] = fills(node, field.layout(site))

    @property
    def tensor_steps(self) -> _Steps:
        if self._tensor_steps is None:
            import torch

            with torch.inference_mode(False):  # such tensors would not count the writes to them
                self._tensor_steps = _Steps(to_torch(self._writable_steps.inputs))
        return self._tensor_steps

    def caller(self, policy: Any) -> PolicyCall:
        """How to call a policy on the CPU: a module with tensors, and anything else with NumPy arrays."""
        if self.storage.heap is not None:
            return self._caller_with_heap(policy, self.storage.heap)
        if is_module(policy):
            tensors, watched = self.tensor_steps, leaves(self.tensor_steps.inputs)
            return lambda t: call_module(policy, tensors[t], watched)
        steps = self._array_steps
        return lambda t: policy(steps[t]._rewound())

    def _caller_with_heap(self, policy: Any, heap: Heap) -> PolicyCall:
        """NumPy entries are gathered only if the policy reads them."""
        if is_module(policy):
            return lambda t: call_module(policy, self.gathered_step(t))
        steps = self._live_steps

        def call(t: int) -> Any:
            rows = steps.get(t) or steps.setdefault(t, LiveRows(self._array_steps[t], heap))
            answer = policy(rows.show()._rewound())
            rows.release()
            return answer

        return call

    def gathered_step(self, t: int, device: str | None = None) -> Step:
        """The tensors of a step that has fields with no maximum."""
        import torch

        with torch.inference_mode(False):
            return to_torch(gathered(self._writable_steps[t]), device)

    def phase(self, call: PolicyCall, only_acts: bool = False) -> Phase:
        """`only_acts` is for the random policy, whose info and state are empty whatever the schema declares."""
        write_action, write_info, write_state = self._writers.values()
        has_info, has_state = bool(self._fills["policy_info"]), bool(self._fills["state"])

        def act(t: int) -> None:
            try:
                action, info, state = answer if isinstance(answer := call(t), Decision) else (answer, None, None)
            except Exception as error:
                error.add_note(f"Raised by the policy, acting for envs {self.envs[0]} to {self.envs[-1]}.")
                raise
            try:
                write_action(t, action)
                if has_info:
                    self._empty("policy_info", t) if only_acts else write_info(t, info)
                if state is not None:
                    write_state(t + 1, state)
                elif has_state:
                    if not (only_acts or self._state_optional):
                        fix = "Return rb.Decision(action, state=...), or take it out of the schema."
                        raise SchemaError("is declared, but the policy returned none", fix, "state")
                    self._empty("state", t + 1)
            except SchemaError as error:
                error.env = int(self.envs[error.row or 0])
                if action is None:
                    error.fix = "Return an action for each environment from the policy."
                elif type(action) is tuple and not isinstance(self.storage.schema["action"], tuple):
                    error.fix += " To return info or state as well, use rb.Decision(action, info, state)."
                raise

        return act

    def _empty(self, name: str, t: int) -> None:
        for array, fill in self._fills[name]:
            array[t] = fill


def info_schema(answer: Any) -> Any:
    """The schema of the `info` in a policy's answer."""
    info = answer.info if isinstance(answer, Decision) else None
    return {} if info is None else schema_from_batch(info, "policy_info")


def call_module(module: Any, step: Step, watched: list[Any] | None = None) -> Any:
    """Call a module without gradients. Tensors cannot be read-only, but they count the writes to them."""
    watched = list(filter(is_tensor, leaves(step))) if watched is None else watched
    before = list(map(_writes_to, watched))
    answer = call_without_gradients(module, step._rewound())
    if before != (after := list(map(_writes_to, watched))):
        paths = [path for path, leaf in named_leaves(step) if is_tensor(leaf)]
        paths = [path for path, a, b in zip(paths, before, after, strict=True) if a != b]
        raise RLBuffersError(
            f"The policy changed step.{paths[0]} in place, but a step is read-only: it is the rollout's own "
            "memory. Write x = x / 255 instead of x /= 255, or clone it first."
        )
    return answer


class _Steps(dict[int, Step]):
    """Each step's views, made when first asked for."""

    def __init__(self, inputs: Step) -> None:
        self.inputs = inputs

    def __missing__(self, t: int) -> Step:
        self[t] = step = step_at(self.inputs, t)
        return step


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def batch_writer(field: Field, node: Any, count: int, site: Site) -> BatchWriter:
    """Compile `write(t, batch)` for a node [T, count, ...]."""

    def write_any(t: int, batch: Any) -> None:
        field.assign(row_of(node, t), count, batch, site)

    if type(field) is Array:
        shape, dtype = node.shape[1:], node.dtype

        def fit(batch: Any) -> np.ndarray:
            if is_tensor(batch) and (batch := tensor_as_numpy(batch)).shape == shape and batch.dtype == dtype:
                return batch
            field.assign(fitted := np.empty_like(node[0]), count, batch, site)
            return fitted

        if node.flags.c_contiguous and node[:1].nbytes < _SHORT_STEP:
            return native.array_writer(node, fit)
        # A step's columns are contiguous, so each step is the one row of a writer of its own.
        steps = [native.array_writer(step[None], fit) for step in node]
        return lambda t, batch: steps[t](0, batch)
    if isinstance(field, Record):
        members = zip(field.names, field.fields, node, strict=True)
        writers = [batch_writer(member, child, count, site.child(name)) for name, member, child in members]

        def write_record(t: int, batch: Any) -> None:
            if field.is_rows(batch):
                write_any(t, batch)
                return
            for write, column in zip(writers, field.split(batch, site), strict=True):
                write(t, column)

        return write_record
    return write_any
