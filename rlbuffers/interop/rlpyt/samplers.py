"""rlpyt's samplers, on the library's rollout loop and worker pool."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from rlbuffers import native
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError, RLBuffersError, warn
from rlbuffers.core.machine import usable_cores
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves, merge_axes
from rlbuffers.interop.arguments import flag
from rlbuffers.interop.rlpyt import collectors
from rlbuffers.interop.rlpyt.affinity import Affinity, checked_affinity
from rlbuffers.interop.rlpyt.agent_sampler import AgentInCaller, AgentInWorkers, AgentSampler, AllInCaller
from rlbuffers.interop.rlpyt.agents import share_weights
from rlbuffers.interop.rlpyt.buffers import Buffer, buffer_from_example
from rlbuffers.interop.rlpyt.envs import Trajectory
from rlbuffers.interop.rlpyt.plan import CurrentStep, SamplingPlan
from rlbuffers.interop.rlpyt.records import BatchSpec, TrajInfo
from rlbuffers.interop.rlpyt.samples import (
    Agent,
    build_samples_buffer,
    call_if_present,
    schema_of,
    trial_step,
    value_example,
)
from rlbuffers.sampling import limits, spec
from rlbuffers.sampling.samplers import served_cpus
from rlbuffers.workers.pool import WorkerConfig

# The steps between looks at whether an evaluation has enough trajectories. The agent acts until the next look,
# so the random numbers of a seeded run depend on this.
_EVALUATION_STEPS = 32


class BaseSampler:
    """Collects batches for an rlpyt agent. Construct a `SerialSampler`, a `CpuSampler` or a `GpuSampler`.

    Args:
        EnvCls, env_kwargs: `EnvCls(**env_kwargs)` makes an rlpyt environment.
        batch_T, batch_B: a batch has T steps of each of B environments.
        max_decorrelation_steps: each environment first takes up to this many random steps.
        TrajInfoCls: makes the `TrajInfo` of each trajectory.
        eval_n_envs, eval_env_kwargs: the environments of `evaluate_agent`. The arguments default to `env_kwargs`.
        eval_max_steps, eval_max_trajectories: the limits of one evaluation, over all its environments.
        CollectorCls, eval_CollectorCls: the collectors of this package, which say what happens at a `done`.
        start_method: by default "fork" on Linux, as in rlpyt, whose agents hold locks that only a fork can inherit.

    As in rlpyt:

    - `env_info.traj_done`, or without that field `done`, resets the environment and ends its `TrajInfo`.
    - `prev_action` and `prev_reward` are `action` and `reward` one row earlier, in the same memory.
    - A number in `env_info` fills the array or nested tuple in its place, as `GymEnvWrapper`'s 0 for an absent key
      does.
    - Any sampler takes any of this package's collectors, or rlpyt's class of the same name.

    Unlike rlpyt:

    - An `env_info` of None is stored as zeros, and so is that of an environment that waits for the batch's end.
    - Where the last row is `done`, `bootstrap_value` is the value of what the agent sees next.
    - While an environment decorrelates, `TrajInfo.step` gets the observation from before the step, as at other times.
    - A parallel sampler evaluates in workers of its own, which sleep in between.
    - To be spawned, a `CpuSampler`'s agent must pickle, and its `multiprocessing` locks must come from the same start
      method. A `SerialSampler` has no use for `start_method` or `affinity`.

    Example:
        sampler = CpuSampler(EnvCls=Corridor, env_kwargs={}, batch_T=32, batch_B=4)
        sampler.initialize(agent, affinity={"workers_cpus": [0, 1]}, seed=0)
        samples, traj_infos = sampler.obtain_samples(itr=0)
        assert samples.env.reward.shape == (32, 4)
        sampler.shutdown()
    """

    alternating = False
    _sampler_class: ClassVar[type[AgentSampler]]
    _default_collector: ClassVar[type[collectors.Collector]]
    _default_eval_collector: ClassVar[type[collectors.Collector]]

    def __init__(
        self,
        EnvCls: Callable[..., Any],
        env_kwargs: Mapping[str, Any] | None,
        batch_T: int,
        batch_B: int,
        max_decorrelation_steps: int = 100,
        TrajInfoCls: Callable[[], TrajInfo] = TrajInfo,
        eval_n_envs: int = 0,
        eval_env_kwargs: Mapping[str, Any] | None = None,
        eval_max_steps: float | None = None,
        eval_max_trajectories: float | None = None,
        *,
        CollectorCls: type | None = None,
        eval_CollectorCls: type | None = None,
        start_method: str | None = None,
    ) -> None:
        for name, value in (("EnvCls", EnvCls), ("TrajInfoCls", TrajInfoCls)):
            if not callable(value):
                raise ConfigError(f"{name} must be a class or a function, got {describe(value)}.")
        self.EnvCls, self.TrajInfoCls = EnvCls, TrajInfoCls
        self.start_method = start_method or ("fork" if sys.platform == "linux" else "spawn")
        self.env_kwargs = _keywords("env_kwargs", env_kwargs)
        self.eval_env_kwargs = _keywords("eval_env_kwargs", env_kwargs if eval_env_kwargs is None else eval_env_kwargs)
        self.batch_T, self.batch_B = self.batch_spec = BatchSpec(
            whole_number("batch_T", batch_T), whole_number("batch_B", batch_B)
        )
        self.max_decorrelation_steps = whole_number("max_decorrelation_steps", max_decorrelation_steps, 0)
        training = CollectorCls or self._default_collector
        evaluation = eval_CollectorCls or self._default_eval_collector
        self.CollectorCls = collectors.checked_collector("CollectorCls", training, collectors.TRAINING)
        self.eval_CollectorCls = collectors.checked_collector("eval_CollectorCls", evaluation, collectors.EVALUATION)
        self.mid_batch_reset = self.CollectorCls.mid_batch_reset
        self.eval_n_envs = whole_number("eval_n_envs", eval_n_envs or 0, 0)
        self.eval_max_steps = self.eval_max_trajectories = None
        if eval_max_steps is not None:
            self.eval_max_steps = _limit("eval_max_steps", eval_max_steps, self.eval_n_envs)
        if eval_max_trajectories is not None:
            self.eval_max_trajectories = _limit("eval_max_trajectories", eval_max_trajectories, self.eval_n_envs > 0)
        if self.eval_n_envs and eval_max_steps is None and eval_max_trajectories is None:
            raise ConfigError("An evaluation would never end. Give eval_max_steps or eval_max_trajectories.")
        self._training: AgentSampler | None = None
        self._evaluation: AgentSampler | None = None

    @property
    def batch_size(self) -> int:
        """The steps in a batch: T times B."""
        return self.batch_spec.size

    def initialize(
        self,
        agent: Agent,
        affinity: Mapping[str, Any] | None = None,
        seed: int | None = None,
        bootstrap_value: bool = False,
        traj_info_kwargs: Mapping[str, Any] | None = None,
        world_size: int = 1,
        rank: int = 0,
        worker_process: None = None,
    ) -> dict[str, Any]:
        """Initialize the agent, start the environments and decorrelate them.

        Args:
            agent: has rlpyt's `initialize` and `step`, and `value` if `bootstrap_value` is set.
            affinity: rlpyt's dict, of which `workers_cpus`, `set_affinity` and `worker_torch_threads` are used.
            seed: environment i, counted across ranks, gets `seed + i`.
            bootstrap_value: add `agent.bootstrap_value` [1, B] to each batch.
            traj_info_kwargs: attributes for `TrajInfoCls`, each of which gets a leading underscore.
            world_size, rank: the number of processes that train, and this process's place among them.
            worker_process: must be None.

        Returns:
            One example each of `observation`, `reward`, `done`, `env_info`, `action` and `agent_info`.

        A trial step runs in the caller, on an environment that is then closed, and calls the agent with `batch_B` rows.
        Spaces with a `seed` method get their environment's seed, and evaluation environments get the seeds after the
        last. If the agent ignores `share_memory=True`, the modules among its attributes are shared for it.

        `workers_cpus` has an entry for each worker: a core, a list of cores, or None for the master's. They need not be
        among `master_cpus`, and with `set_affinity=False` only their number counts. Evaluation worker i has the cores
        of entry i too. A core that cannot be used gives a warning, and the worker keeps the rest of its entry, or else
        the master's cores. Only Linux can pin. A forked worker gets one torch thread, with a warning if more were asked
        for.
        """
        if worker_process is not None:
            raise ConfigError(
                "worker_process must be None, since the workers run a loop of their own. Move its work into the "
                "agent, an environment wrapper or TrajInfoCls."
            )
        bootstrap_value = flag("bootstrap_value", bootstrap_value or False)
        for method in ("initialize", "step", *["value"] * bootstrap_value):
            if not callable(getattr(agent, method, None)):
                raise ConfigError(f"The agent must have the method {method}(), got {describe(agent)}.")
        seed = None if seed is None else whole_number("seed", seed, 0)
        world_size, rank = whole_number("world_size", world_size, 0), whole_number("rank", rank, 0)
        if rank >= world_size:
            raise ConfigError(f"rank must be below world_size, which is {world_size}, got {rank}. Give both by name.")
        worker_affinity, kwargs = self._affinity(affinity), _keywords("traj_info_kwargs", traj_info_kwargs)
        if kwargs and not isinstance(self.TrajInfoCls, type):
            warn(
                f"traj_info_kwargs has {list(kwargs)}, but TrajInfoCls is no class, so the objects that it makes do "
                "not get them. Give a subclass of TrajInfo."
            )
        self.shutdown()
        self.agent, self.world_size, self.rank = agent, world_size, rank
        T, B = self.batch_spec
        ranks = range(rank * B, (rank + 1) * B)
        workers = self._workers(worker_affinity, B)
        limits.check_start(spec.BatchSpec(T, B), {}, len(workers.cpus))
        examples, shared = self._initialize_agent(ranks), bool(workers.cpus)
        value = value_example(examples) if bootstrap_value else None
        row = CurrentStep(**examples, value=value, restart=False, waiting=False)
        self.samples_pyt, self.samples_np, _ = build_samples_buffer(
            agent, None, (T, B), bootstrap_value, shared, shared, examples=examples
        )
        plan = SamplingPlan(
            make_env=partial(self.EnvCls, **self.env_kwargs),
            seeds=_seeds(seed, ranks),
            ranks=ranks,
            global_B=B * world_size,
            T=T,
            collector=self.CollectorCls,
            max_decorrelation_steps=self.max_decorrelation_steps,
            TrajInfoCls=self.TrajInfoCls,
            traj_info_kwargs=kwargs,
            tensor_infos=self._sampler_class is not AgentInCaller,
            affinity=worker_affinity,
            schema={name: schema_of(part, name) for name, part in row.items()},
            current=buffer_from_example(row, B, shared),
            samples=self.samples_np,
        )
        plan.configure_traj_info()
        previous = leaves((self.samples_np.agent.prev_action, self.samples_np.env.prev_reward))
        self._copy_previous = native.row_copier(
            merge_axes(previous), leaves((plan.current.action, plan.current.reward))
        )
        self._warned_of_reward = False
        try:
            self._training = self._sampler_class(plan, agent, workers, seed)
            if self.eval_n_envs:
                evaluation = self._evaluation_plan(plan, row, shared, seed)
                workers = self._workers(worker_affinity, self.eval_n_envs)
                self._evaluation = self._sampler_class(evaluation, agent, workers, evaluation.seeds[0])
        except BaseException:
            self.shutdown()
            raise
        return examples

    def _affinity(self, affinity: Mapping[str, Any] | None) -> Affinity:
        return checked_affinity(_keywords("affinity", affinity), self.start_method)

    def _workers(self, affinity: Affinity, B: int) -> WorkerConfig:
        """They pin themselves. As rlpyt's do, they sleep while they wait, which leaves the cores to the learner."""
        return WorkerConfig(
            [None] * min(len(affinity.cores) or self._default_workers(B), B), self.start_method, spins=False
        )

    def _default_workers(self, B: int) -> int:
        raise NotImplementedError

    def _initialize_agent(self, ranks: range) -> dict[str, Any]:
        """Initialize the agent and take the examples, with an environment that is made for the purpose."""
        env, shares = self.EnvCls(**self.env_kwargs), self._sampler_class is AgentInWorkers
        try:
            if missing := [name for name in ("spaces", "action_space", "reset", "step") if not hasattr(env, name)]:
                raise ConfigError(
                    f"EnvCls made {describe(env)}, which lacks rlpyt's {missing[0]!r}. "
                    "For a Gymnasium environment, use rb.CpuSampler."
                )
            global_B = len(ranks) * self.world_size
            self.agent.initialize(env.spaces, share_memory=shares, global_B=global_B, env_ranks=list(ranks))
            examples = trial_step(self.agent, env, len(ranks))
        finally:
            call_if_present(env, "close")
        if shares:
            share_weights(self.agent)
        return examples

    def _evaluation_plan(self, training: SamplingPlan, row: Buffer, shared: bool, seed: int | None) -> SamplingPlan:
        count = self.eval_n_envs
        row = row._replace(value=None, agent_info=row.agent_info if training.traj_info_reads_inputs else None)
        first = training.global_B + self.rank * count
        return replace(
            training,
            make_env=partial(self.EnvCls, **self.eval_env_kwargs),
            seeds=_seeds(seed, range(first, first + count)),
            ranks=[training.ranks[b % self.batch_B] for b in range(count)],
            collector=self.eval_CollectorCls,
            current=buffer_from_example(row, count, shared),
            samples=None,
        )

    def obtain_samples(self, itr: int) -> tuple[Buffer, list[TrajInfo]]:
        """The next `Samples` [T, B] of tensors, which overwrite the last batch, and the trajectories that ended."""
        sampler, (agent, env) = self._started(self._training), self.samples_np
        self._copy_previous(0, 0, self.batch_B)
        finished = sampler.collect(itr, begins=True, steps=self.batch_spec.T)
        if (value := sampler.plan.current.value) is not None:
            agent.bootstrap_value[0] = value
        if not (self._warned_of_reward or native.all_finite(env.reward)):
            self._warned_of_reward, (t, b) = True, np.argwhere(~np.isfinite(env.reward))[0]
            warn(
                f"The reward of env {b} at step {t} of itr {itr} is {env.reward[t, b]}. It was stored, and spoils "
                "every return that includes it. Correct it in the environment."
            )
        return self.samples_pyt, [trajectory.info for trajectory in finished]

    def evaluate_agent(self, itr: int) -> list[TrajInfo]:
        """The trajectories that end within `eval_max_steps`, or by the step at which there are
        `eval_max_trajectories`. Each evaluation starts from new episodes."""
        if not self.eval_n_envs:
            raise ConfigError("This sampler has no environments for evaluation. Give eval_n_envs and eval_max_steps.")
        sampler, enough = self._started(self._evaluation), self.eval_max_trajectories
        finished: list[Trajectory] = []
        steps, last = 0, math.inf if self.eval_max_steps is None else self.eval_max_steps // self.eval_n_envs
        while steps < last:
            count = int(min(last - steps, _EVALUATION_STEPS if enough else math.inf))
            finished += sampler.collect(itr, not steps, count)
            steps += count
            if enough and len(finished) >= enough:
                last = finished[enough - 1].last_step
        return [trajectory.info for trajectory in finished if trajectory.last_step <= last]

    def _started(self, sampler: AgentSampler | None) -> AgentSampler:
        if sampler is None:
            raise RLBuffersError("This sampler is not running. Call initialize(agent, affinity, seed) first.")
        return sampler

    def shutdown(self) -> None:
        """Close the environments and end the workers. The last samples stay readable."""
        with contextlib.ExitStack() as stack:
            for sampler in filter(None, (self._training, self._evaluation)):
                stack.callback(sampler.close)
            self._training = self._evaluation = None


class SerialSampler(BaseSampler):
    """Everything runs in the caller. See `BaseSampler` for the arguments and an example."""

    _sampler_class = AllInCaller
    _default_collector, _default_eval_collector = collectors.CpuResetCollector, collectors.SerialEvalCollector

    def _affinity(self, affinity: Mapping[str, Any] | None) -> Affinity:
        return Affinity()

    def _default_workers(self, B: int) -> int:
        return 0


class CpuSampler(BaseSampler):
    """Each worker steps some environments with its own copy of the agent, whose weights are in shared memory.

    See `BaseSampler` for the arguments and an example.

    Each copy keeps its own recurrent state. Other changes to the caller's agent do not reach the copies, so derive them
    in `sample_mode(itr)`. The default collector is `CpuResetCollector`.
    """

    _sampler_class = AgentInWorkers
    _default_collector, _default_eval_collector = collectors.CpuResetCollector, collectors.CpuEvalCollector

    def _default_workers(self, B: int) -> int:
        return usable_cores()


class GpuSampler(BaseSampler):
    """Workers step the environments, and the caller's agent acts for all of them, on the agent's own device.

    See `BaseSampler` for the arguments and an example.

    The agent gets tensors on the CPU, and moves them itself. The default collector is `GpuResetCollector`.
    """

    _sampler_class = AgentInCaller
    _default_collector, _default_eval_collector = collectors.GpuResetCollector, collectors.GpuEvalCollector

    def _default_workers(self, B: int) -> int:
        return len(served_cpus(None, spec.BatchSpec(1, B), pin=False))


def _seeds(seed: int | None, offsets: range) -> list[int | None]:
    return [None if seed is None else (seed + offset) % 2**32 for offset in offsets]


def _limit(name: str, value: Any, least: int) -> int:
    """rlpyt rounds an evaluation's limits down, so a configuration may compute them, as in 1e4 / 3."""
    is_float = isinstance(value, float | np.floating) and math.isfinite(value)
    return whole_number(name, int(value) if is_float else value, int(least))


def _keywords(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a dict, got {describe(value)}.")
    return dict(value or {})
