"""Calling an rlpyt agent, and bringing it to a worker.

An agent keeps its recurrent state inside itself, gets its weights through shared memory, and may hold locks that only
a fork can inherit. So it goes to each worker once, as the worker starts.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlbuffers import native
from rlbuffers.buffers.tensors import call_without_gradients
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import is_module, is_tensor, leaves
from rlbuffers.interop.rlpyt.buffers import Buffer, buffer_func, torchify_buffer
from rlbuffers.interop.rlpyt.plan import SamplingPlan
from rlbuffers.interop.rlpyt.samples import Agent, call_if_present, checked_agent_step
from rlbuffers.sampling.policy.actor import batch_writer
from rlbuffers.schema import Field, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.record import Record
from rlbuffers.workers.namespaces import Namespace
from rlbuffers.workers.pickling import CallPickler, Reduction, SharedTensor, dumps

if TYPE_CHECKING:
    import torch


class AgentRunner:
    """Calls the agent for consecutive `columns`. Of two runners that share an agent, only one `initializes` it."""

    def __init__(self, plan: SamplingPlan, agent: Agent, columns: range, initializes: bool) -> None:
        self._plan, self._agent, self._columns, self._initializes = plan, agent, columns, initializes

    def __reduce__(self) -> Reduction:
        return _unpickle_runner, (self._plan, dumps(self._agent, _AgentPickler), self._columns, self._initializes)

    def open(self) -> None:
        """In the process where the agent acts."""
        plan, own = self._plan, slice(self._columns.start, self._columns.stop)
        self._current = current = buffer_func(plan.current, lambda array: array[own])
        self._inputs = torchify_buffer((current.observation, current.action, current.reward))
        self._outputs = leaves((current.action, current.agent_info))
        one_step = buffer_func(current, lambda array: array[None])
        self._writers = {
            name: _output_writer(as_field(plan.schema[name]), one_step[name], len(self._columns), Site(name))
            for name in ("action", "agent_info", "value")
            if current[name] is not None
        }
        if self._initializes:
            call_if_present(
                self._agent, "collector_initialize", global_B=plan.global_B, env_ranks=list(plan.ranks[own])
            )
            call_if_present(self._agent, "reset")
            call_if_present(self._agent, "sample_mode", 0)

    def begin(self, itr: int) -> None:
        if self._plan.evaluating:
            # The mode comes first, so that a recurrent agent puts its sampling state aside.
            call_if_present(self._agent, "eval_mode", itr)
            call_if_present(self._agent, "reset")
        else:
            call_if_present(self._agent, "sample_mode", itr)

    def act(self, t: int) -> None:
        action, agent_info = checked_agent_step(self._call(self._agent.step))
        if self._current.agent_info is not None:
            self._store("agent_info", agent_info)  # first, since agent_info may hold a view of prev_action
        self._store("action", action)
        if not self._plan.collector.mid_batch_reset and len(waiting := self._current.waiting.nonzero()[0]):
            for array in self._outputs:
                array[waiting] = 0

    def end(self) -> None:
        """Leave the agent ready for the next batch, since its state is put aside for training."""
        if self._current.value is None:
            self._reset_ended()
        else:
            self._store("value", self._call(self._agent.value))

    def _call(self, method: Callable[..., Any]) -> Any:
        self._reset_ended()
        return call_without_gradients(method, *self._inputs)

    def _reset_ended(self) -> None:
        """Tell the agent of each environment that has started anew."""
        current, collector = self._current, self._plan.collector
        for index in current.restart.nonzero()[0].tolist():
            current.restart[index] = False
            if collector.zeroes_inputs or not collector.mid_batch_reset:
                for array in leaves((current.action, current.reward)):
                    array[index] = 0
            call_if_present(self._agent, "reset_one", idx=index)

    def _store(self, name: str, batch: Buffer) -> None:
        try:
            self._writers[name](0, batch)
        except SchemaError as error:
            if error.row is not None:
                error.env = self._columns[error.row]
            raise


def _output_writer(field: Field, node: Buffer, count: int, site: Site) -> native.Writer:
    """`batch_writer` with the same checks, but little Python between a namedtuple of tensors and their copies."""
    import torch

    if not isinstance(field, Record):
        write, tensor, bfloat16 = batch_writer(field, node, count, site), torch.Tensor, torch.bfloat16
        return lambda t, x: write(t, x.numpy(force=True) if type(x) is tensor and x.dtype is not bfloat16 else x)
    ordered_types: set[type] = set()  # which the kernel splits by itself

    def split(batch: Buffer) -> tuple[Buffer, ...]:
        if getattr(type(batch), "_fields", None) == field.names:
            ordered_types.add(type(batch))
        return field.split(batch, site)

    members = zip(field.names, field.fields, node, strict=True)
    writers = tuple(_output_writer(member, child, count, site.child(name)) for name, member, child in members)
    return native.record_writer(field.keys, writers, split, ordered_types, False)


def share_weights(agent: Agent) -> None:
    """Share the modules of an agent that ignored `share_memory=True`, or workers would act on its first weights."""
    modules = [part for part in (agent, *getattr(agent, "__dict__", {}).values()) if is_module(part)]
    if not any(tensor.is_shared() for module in modules for tensor in module.parameters()):
        for module in modules:
            module.share_memory()


class _AgentPickler(CallPickler):
    """For a worker that is not forked. Tensors in shared memory go by reference, as a fork would have them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, Namespace.for_environments)

    def reducer_override(self, obj: Any) -> Any:
        if is_tensor(obj) and obj.is_cpu and obj.is_shared():
            return _as_kind, (SharedTensor(obj.detach()), type(obj), obj.requires_grad)
        return super().reducer_override(obj)


def _as_kind(tensor: torch.Tensor, kind: type, requires_grad: bool) -> torch.Tensor:
    """A parameter is a parameter again."""
    return tensor if kind is type(tensor) else kind(tensor, requires_grad)


def _unpickle_runner(plan: SamplingPlan, agent: bytes, columns: range, initializes: bool) -> AgentRunner:
    return AgentRunner(plan, pickle.loads(agent), columns, initializes)
