"""`SamplingWorker`: what runs beside some of an rlpyt sampler's environments, in a worker process or in the caller."""

from __future__ import annotations

import contextlib
from itertools import repeat

from rlbuffers import native
from rlbuffers.core.tree import leaves, merge_axes
from rlbuffers.envs.results import naming_env
from rlbuffers.interop.rlpyt.agents import AgentRunner
from rlbuffers.interop.rlpyt.buffers import Buffer, buffer_func, copied_rows
from rlbuffers.interop.rlpyt.envs import EnvRunner, Trajectory
from rlbuffers.interop.rlpyt.plan import SamplingPlan
from rlbuffers.sampling import loop
from rlbuffers.sampling.policy.module_globals import Changes, GlobalsFollower
from rlbuffers.sampling.spec import EnvSlice
from rlbuffers.workers.lifetime import check_caller
from rlbuffers.workers.pickling import ReplyPickler, dumps
from rlbuffers.workers.worker import WorkerContext


class SamplingWorker:
    """Steps the environments of the slice `own`. Without an `agent`, the caller serves their actions."""

    def __init__(self, plan: SamplingPlan, own: EnvSlice, signals: loop.Signals, agent: AgentRunner | None) -> None:
        self._plan, self._own, self._signals, self._agent = plan, own, signals, agent
        self._current = buffer_func(plan.current, lambda array: array[own.columns.start : own.columns.stop])
        self._envs: list[EnvRunner] = []
        self._ended: list[Trajectory] = []
        self._phases = loop.Phases()

    def open(self) -> None:
        """Make the environments, seed and decorrelate them, and get the agent ready."""
        self._plan.affinity.pin(self._own.worker)
        for column in self._own.columns:
            with naming_env(column):
                self._envs.append(EnvRunner(self._plan, column, self._ended))
        self._plan.affinity.set_torch_threads()
        for env in self._envs:
            with naming_env(env.column):
                env.seed_and_decorrelate()
        if self._agent:
            self._agent.open()
        self._phases = self._compile()

    def _compile(self) -> loop.Phases:
        phases, current = loop.Phases(), self._current
        if self._agent:
            phases.append((loop.POLICY, self._agent.act))
        else:
            post_ready, served = self._signals.ready_poster(self._own), self._signals.served(self._own.group)
            phases.append((loop.WAITING, lambda t: post_ready(t - 1)))
            phases.append((loop.WAITING, self._signals.waiter(served, check_caller)))
        phases.append((loop.ENVIRONMENTS, self._step))
        if self._plan.evaluating:
            return phases
        agent, env = self._plan.samples
        record_observations = self._recorder(env.observation, current.observation)
        record_results = self._recorder(
            (agent.action, agent.agent_info, env.reward, env.done, env.env_info),
            (current.action, current.agent_info, current.reward, current.done, current.env_info),
        )
        return [(loop.ENVIRONMENTS, record_observations), *phases, (loop.ENVIRONMENTS, record_results)]

    def _recorder(self, samples: Buffer, current: Buffer) -> loop.Phase:
        """A phase that copies `current` into this worker's columns of `samples` [T, B]."""
        copy = native.row_copier(merge_axes(leaves(samples)), leaves(current))
        B, start, count = len(self._plan.seeds), self._own.columns.start, len(self._own.columns)
        return lambda t: copy(t * B + start, 0, count)

    def collect(self, itr: int, begins: bool, steps: int) -> list[Trajectory]:
        """The trajectories that end in the next `steps`. Only the first call of an evaluation `begins`."""
        if begins:
            self._plan.configure_traj_info()
            for env in self._envs:
                env.begin()
            if self._agent:
                self._agent.begin(itr)
        loop.run(range(steps), self._phases, self._signals)
        if self._agent:
            self._agent.end()
        ended, self._ended[:] = self._ended.copy(), []
        return ended

    def collect_pickled(self, itr: int, begins: bool, steps: int) -> bytes | None:
        """For a plain `Call`, which is far quicker to send, but whose result may not hold the user's classes."""
        return dumps(ended, ReplyPickler) if (ended := self.collect(itr, begins, steps)) else None

    def _step(self, t: int) -> None:
        """An environment or a `TrajInfo` may keep what it gets, so those are copies."""
        current = self._current
        if self._plan.traj_info_reads_inputs:
            observations = copied_rows(current.observation)
            agent_infos = copied_rows(current.agent_info, self._plan.tensor_infos)
        else:
            observations = agent_infos = repeat(None)
        for env, observation, action, agent_info in zip(
            self._envs, observations, copied_rows(current.action), agent_infos, strict=False
        ):
            try:
                env.step(observation, action, agent_info)
            except BaseException:
                with naming_env(env.column):  # only here, since entering it costs as much as a quick step
                    raise

    def close(self) -> None:
        self._phases = []
        with contextlib.ExitStack() as stack:  # which goes on to the others if one fails
            while self._envs:
                stack.callback(self._envs.pop().close)


def make_in_process(
    worker: SamplingWorker, registry: object, offered: Changes, context: WorkerContext
) -> SamplingWorker:
    """A spawned process takes the settings in the caller's modules. Unpickling `registry` has brought Gymnasium's."""
    GlobalsFollower(context.imports, offered)
    return worker
