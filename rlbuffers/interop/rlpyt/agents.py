"""An rlpyt agent as a policy.

Each rollout starts from the caller's policy, but an agent keeps its recurrent state inside itself, gets its weights
through shared memory, and may hold locks that only a fork can inherit. So the agent goes to each worker once, with the
environments, and the policy only says where to find the agent.
"""

from __future__ import annotations

import io
import pickle
import uuid
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from rlbuffers.buffers.step import Decision, Step
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import is_module, is_tensor, leaves
from rlbuffers.interop.rlpyt.buffers import Buffer, buffer_func, torchify_buffer
from rlbuffers.interop.rlpyt.plan import SamplingPlan
from rlbuffers.interop.rlpyt.samples import Agent, call_if_present, checked_agent_step
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site
from rlbuffers.workers.namespaces import Namespace
from rlbuffers.workers.pickling import CallPickler, Reduction, SharedTensor, dumps

if TYPE_CHECKING:
    import torch

_runners: WeakValueDictionary[str, AgentRunner] = WeakValueDictionary()  # of this process, by key


class AgentRunner:
    """Calls the agent for the consecutive `columns` that this process acts for. Its copies have the same `key`."""

    def __init__(self, plan: SamplingPlan, agent: Agent, key: str | None = None) -> None:
        self._plan, self._agent, self._key = plan, agent, key or uuid.uuid4().hex
        self.columns: list[int] = []
        self._fields = {name: (as_field(schema), Site(name)) for name, schema in plan.schema.items()}
        _runners[self._key] = self

    def __reduce__(self) -> Reduction:
        return _unpickle_runner, (self._plan, dumps(self._agent, _AgentPickler), self._key)

    @property
    def policy(self) -> Callable[[Step], Decision]:
        """A policy that calls this runner, or its copy in a worker."""
        return partial(_act, self._key)

    def open(self, initialize_agent: bool) -> None:
        """Call this once `columns` is complete. An agent that two runners share is initialized by only the first."""
        plan, own = self._plan, slice(self.columns[0], self.columns[-1] + 1)
        self._current = current = buffer_func(plan.current, lambda array: array[own])
        self._inputs = torchify_buffer((current.observation, current.action, current.reward))
        self._outputs = leaves((current.action, current.agent_info))
        self._decision = Decision(current.action, None if plan.evaluating else {"agent_info": current.agent_info})
        if initialize_agent:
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

    def act(self) -> Decision:
        action, agent_info = checked_agent_step(self._call(self._agent.step))
        if self._current.agent_info is not None:
            self._store("agent_info", agent_info)  # first, since agent_info may hold a view of prev_action
        self._store("action", action)
        if not self._plan.collector.mid_batch_reset:
            for array in self._outputs:
                array[self._current.waiting] = 0
        return self._decision

    def end(self) -> None:
        """Leave the agent ready for the next batch, since its state is put aside for training."""
        if self._current.value is None:
            self._reset_ended()
        else:
            self._store("value", self._call(self._agent.value))

    def _call(self, method: Callable[..., Any]) -> Any:
        import torch

        self._reset_ended()
        with torch.no_grad():
            return method(*self._inputs)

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
        field, site = self._fields[name]
        try:
            field.assign(self._current[name], len(self.columns), batch, site)
        except SchemaError as error:
            if error.row is not None:
                error.env = self.columns[error.row]
            raise


def _act(key: str, step: Step) -> Decision:
    return _runners[key].act()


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


def _unpickle_runner(plan: SamplingPlan, agent: bytes, key: str) -> AgentRunner:
    return AgentRunner(plan, pickle.loads(agent), key)
