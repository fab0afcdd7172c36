"""An rlpyt agent as a policy.

A policy is copied for each rollout, but an agent keeps its recurrent state inside itself and gets its weights through
shared memory. So it goes to each worker once, with the environments, and the policy only says where to find it.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakValueDictionary

from rlbuffers.buffers.step import Decision
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import is_module, is_tensor, leaves
from rlbuffers.interop.rlpyt.buffers import buffer_func, torchify_buffer
from rlbuffers.interop.rlpyt.samples import agent_step, call_if_present
from rlbuffers.interop.rlpyt.stage import Stage
from rlbuffers.sampling.pickling import _StartPickler, dumps
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site

_drivers: WeakValueDictionary[str, Driver] = WeakValueDictionary()


def act(key: str, step: Any) -> Decision:
    """The policy, once it is given a stage's key."""
    return _drivers[key].act()


class Driver:
    """Calls the agent for the `columns` that this process steps, which are consecutive."""

    def __init__(self, stage: Stage, agent: Any) -> None:
        self._stage, self._agent = stage, agent
        self.columns: list[int] = []
        self._fields = {name: (as_field(schema), Site(name)) for name, schema in stage.schema.items()}
        _drivers[stage.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_driver, (self._stage, dumps(self._agent, _AgentPickler))

    def open(self, initialize: bool) -> None:
        """Once `columns` is complete. `initialize` is false for an agent that another driver has initialized."""
        stage, own = self._stage, slice(self.columns[0], self.columns[-1] + 1)
        self._current = current = buffer_func(stage.current, lambda array: array[own])
        self._inputs = torchify_buffer((current.observation, current.action, current.reward))
        self._outputs = leaves((current.action, current.agent_info))
        self._decision = Decision(current.action, None if stage.evaluating else {"agent_info": current.agent_info})
        if initialize:
            call_if_present(
                self._agent, "collector_initialize", global_B=stage.global_B, env_ranks=list(stage.ranks[own])
            )
            call_if_present(self._agent, "reset")
            call_if_present(self._agent, "sample_mode", 0)

    def begin(self, itr: int) -> None:
        if self._stage.evaluating:
            call_if_present(
                self._agent, "eval_mode", itr
            )  # first, so that a recurrent agent puts its sampling state aside
            call_if_present(self._agent, "reset")
        else:
            call_if_present(self._agent, "sample_mode", itr)

    def act(self) -> Decision:
        action, agent_info = agent_step(self._call(self._agent.step))
        if self._current.agent_info is not None:
            self._store("agent_info", agent_info)  # first, since it may hold a view of prev_action
        self._store("action", action)
        if not self._stage.collector.mid_batch_reset:
            for array in self._outputs:
                array[self._current.waiting] = 0
        return self._decision

    def end(self) -> None:
        """Leave the agent ready for the next batch, since its state is put aside for training."""
        if self._current.value is None:
            self._restart()
        else:
            self._store("value", self._call(self._agent.value))

    def _call(self, method: Any) -> Any:
        import torch

        self._restart()
        with torch.no_grad():
            return method(*self._inputs)

    def _restart(self) -> None:
        current, collector = self._current, self._stage.collector
        for index in current.restart.nonzero()[0].tolist():
            current.restart[index] = False
            if collector.zeroes_inputs or not collector.mid_batch_reset:
                for array in leaves((current.action, current.reward)):
                    array[index] = 0
            call_if_present(self._agent, "reset_one", idx=index)

    def _store(self, name: str, batch: Any) -> None:
        field, site = self._fields[name]
        try:
            field.assign(self._current[name], len(self.columns), batch, site)
        except SchemaError as error:
            if error.row is not None:
                error.env = self.columns[error.row]
            raise


def share_weights(agent: Any) -> None:
    """Share the modules of an agent that ignored `share_memory=True`, or workers would act on its first weights."""
    modules = list(_modules(agent))
    if not any(tensor.is_shared() for module in modules for tensor in module.parameters()):
        for module in modules:
            module.share_memory()


def _modules(agent: Any) -> Iterator[Any]:
    return filter(is_module, [agent, *getattr(agent, "__dict__", {}).values()])


class _AgentPickler(_StartPickler):
    """For a worker that is not forked. Tensors in shared memory go by reference, as a fork would have them."""

    def reducer_override(self, obj: Any) -> Any:
        if is_tensor(obj) and obj.is_cpu and obj.is_shared():
            import torch.multiprocessing  # noqa: F401 (which teaches the pickler)

            return _shared_tensor, (bytes(ForkingPickler.dumps(obj.detach())), type(obj), obj.requires_grad)
        return super().reducer_override(obj)


def _shared_tensor(data: bytes, kind: type, requires_grad: bool) -> Any:
    tensor = pickle.loads(data)
    return tensor if kind is type(tensor) else kind(tensor, requires_grad)


def _unpickle_driver(stage: Stage, agent: bytes) -> Driver:
    return Driver(stage, pickle.loads(agent))
