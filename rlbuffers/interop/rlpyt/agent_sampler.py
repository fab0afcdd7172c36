"""One of the library's samplers, which steps rlpyt's environments for an rlpyt agent."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from rlbuffers.core.errors import SchemaError
from rlbuffers.envs.source import EnvFunction
from rlbuffers.interop.rlpyt.agents import AgentRunner
from rlbuffers.interop.rlpyt.buffers import Buffer
from rlbuffers.interop.rlpyt.envs import EnvAdapter, Trajectory
from rlbuffers.interop.rlpyt.plan import SamplingPlan
from rlbuffers.interop.rlpyt.samples import Agent, call_if_present
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.sampling.samplers import CpuSampler
from rlbuffers.sampling.spec import BatchSpec


class AgentSampler:
    """A sampler of the class `kind`, with the agent's and the environments' hooks around each batch.

    Under a `CpuSampler` each worker has a copy of the `AgentRunner`. Otherwise the caller has the only one.
    """

    def __init__(
        self, kind: type[Sampler], plan: SamplingPlan, agent: Agent, seed: int | None, options: Mapping[str, Any]
    ) -> None:
        self.plan, self._agent, self._acts_in_workers = plan, agent, kind is CpuSampler
        self._runner = runner = AgentRunner(plan, agent)
        B, schema = len(plan.seeds), {"observation": {}, "action": plan.schema["action"], "policy_info": {}}
        if not plan.evaluating:
            schema |= {name: plan.schema[name] for name in ("observation", "env_info")}
            schema["policy_info"] = {"agent_info": plan.schema["agent_info"]}
        factories = [partial(EnvAdapter, plan, b, runner if self._acts_in_workers else None) for b in range(B)]
        with _without_schema_advice():
            spec = BatchSpec(plan.T, B)
            self._sampler = kind(factories, runner.policy, spec, seed=seed, schema=schema, sync=False, **options)
        with self._closing_on_failure():
            if self._acts_in_workers:
                self._each(_open)
            else:
                runner.columns = list(range(B))
                runner.open(initialize_agent=not plan.evaluating)

    @property
    def samples(self) -> Buffer:
        """The library's `samples` [T, B], which every `collect` fills again."""
        return self._sampler._collector.storage.samples

    def begin(self, itr: int) -> None:
        """Before a batch, or before the batches of an evaluation."""
        if self._acts_in_workers:
            call_if_present(self._agent, "sync_shared_memory")
        with self._closing_on_failure():
            self._each(partial(_begin, itr))
            if not self._acts_in_workers:
                self._runner.begin(itr)

    def collect(self) -> list[Trajectory]:
        """Fill `samples`. The result has the trajectories that ended, in order of time."""
        with self._closing_on_failure():
            self._sampler.collect()
            ended = [trajectory for own in self._each(_end) for trajectory in own]
            if not self._acts_in_workers:
                self._runner.end()
        return sorted(ended, key=lambda trajectory: (trajectory.last_step, trajectory.column))

    def close(self) -> None:
        self._sampler.close()

    def _each(self, function: EnvFunction) -> list[Any]:
        """Unlike the sampler's `call`, this keeps the compiled steps, which matters for batches of one step."""
        return self._sampler._each(function, recompile=False)

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """After a failure in a hook, the agent and the environments would be out of step."""
        try:
            with _without_schema_advice():
                yield
        except BaseException:
            self.close()
            raise


# The hooks, for each environment in turn. A worker's agent has its turn after the worker's last environment.


def _open(env: EnvAdapter, column: int) -> None:
    if runner := _runner_after(env):
        runner.open(initialize_agent=True)


def _begin(itr: int, env: EnvAdapter, column: int) -> None:
    env.begin()
    if runner := _runner_after(env):
        runner.begin(itr)


def _end(env: EnvAdapter, column: int) -> list[Trajectory]:
    if runner := _runner_after(env):
        runner.end()
    return env.take_trajectories()


def _runner_after(env: EnvAdapter) -> AgentRunner | None:
    return env.runner if env.runner and env.column == env.runner.columns[-1] else None


@contextlib.contextmanager
def _without_schema_advice() -> Iterator[None]:
    """Reword advice about a schema, since an rlpyt program has none to correct."""
    try:
        yield
    except SchemaError as error:
        if any(word in error.fix.lower() for word in ("declare", "schema", "maybe")):
            error.fix = "The first step sets each shape and dtype: return the same at every step, as 0.0 for a float."
        raise
