"""rlpyt's samplers, over ours."""

from __future__ import annotations

import contextlib
import math
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError, RLBuffersError, warn
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves
from rlbuffers.interop.arguments import flag
from rlbuffers.interop.rlpyt import collectors
from rlbuffers.interop.rlpyt.affinity import Placement, placement_from
from rlbuffers.interop.rlpyt.agents import share_weights
from rlbuffers.interop.rlpyt.buffers import buffer_from_example, map_example, torchify_buffer, with_arrays
from rlbuffers.interop.rlpyt.envs import Finished, without_schema_advice
from rlbuffers.interop.rlpyt.records import BatchSpec, TrajInfo
from rlbuffers.interop.rlpyt.samples import assemble, call_if_present, schema_of, trial_step, value_example
from rlbuffers.interop.rlpyt.session import Session
from rlbuffers.interop.rlpyt.stage import Current, Stage
from rlbuffers.sampling import samplers
from rlbuffers.sampling.sampler import Sampler

_EVALUATION_STEPS = 32  # between looks at whether an evaluation has enough trajectories


class BaseSampler:
    """Construct a `SerialSampler`, a `CpuSampler` or a `GpuSampler`. The arguments are rlpyt's, and one more:

    `start_method` is by default "fork" on Linux, as in rlpyt, whose agents hold locks that only a fork can inherit.
    """

    alternating = False
    _native: ClassVar[type[Sampler]]
    _collectors: ClassVar[tuple[type, type]]  # the defaults, for training and for evaluation

    def __init__(
        self,
        EnvCls: Callable[..., Any],
        env_kwargs: Mapping[str, Any] | None,
        batch_T: int,
        batch_B: int,
        max_decorrelation_steps: int = 100,
        TrajInfoCls: Any = TrajInfo,
        eval_n_envs: int = 0,
        eval_env_kwargs: Mapping[str, Any] | None = None,
        eval_max_steps: float | None = None,
        eval_max_trajectories: float | None = None,
        *,
        CollectorCls: Any = None,
        eval_CollectorCls: Any = None,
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
        training, evaluation = CollectorCls or self._collectors[0], eval_CollectorCls or self._collectors[1]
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
        self._training: Session | None = None
        self._evaluation: Session | None = None

    @property
    def batch_size(self) -> int:
        return self.batch_spec.size

    def initialize(
        self,
        agent: Any,
        affinity: Mapping[str, Any] | None = None,
        seed: int | None = None,
        bootstrap_value: bool = False,
        traj_info_kwargs: Mapping[str, Any] | None = None,
        world_size: int = 1,
        rank: int = 0,
        worker_process: None = None,
    ) -> dict[str, Any]:
        """Initialize the agent, start the environments and decorrelate them. The result has one example each of
        `observation`, `reward`, `done`, `env_info`, `action` and `agent_info`."""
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
        placement, kwargs = self._placement(affinity), _keywords("traj_info_kwargs", traj_info_kwargs)
        options = self._options(placement)
        if kwargs and not isinstance(self.TrajInfoCls, type):
            warn(
                f"traj_info_kwargs has {list(kwargs)}, but TrajInfoCls is no class, so the objects that it makes do "
                "not get them. Give a subclass of TrajInfo."
            )
        self.shutdown()
        self.agent, self.world_size, self.rank = agent, world_size, rank
        T, B = self.batch_spec
        ranks = range(rank * B, (rank + 1) * B)
        examples = self._initialize_agent(ranks)
        parts = {name: examples[name] for name in ("observation", "action", "reward", "agent_info")}
        row = Current(**parts, value=value_example(examples) if bootstrap_value else None, restart=False, waiting=False)
        stage = Stage(
            key=uuid.uuid4().hex,
            make_env=partial(self.EnvCls, **self.env_kwargs),
            seeds=_seeds(seed, ranks),
            ranks=ranks,
            global_B=B * world_size,
            T=T,
            collector=self.CollectorCls,
            evaluating=False,
            max_steps=math.inf,
            decorrelation=self.max_decorrelation_steps,
            TrajInfoCls=self.TrajInfoCls,
            traj_info_kwargs=kwargs,
            tensor_infos=self._native is not samplers.GpuSampler,
            placement=placement,
            schema={name: schema_of(part, name) for name, part in (*row.items(), ("env_info", examples["env_info"]))},
            current=buffer_from_example(row, B, bool(options)),
        )
        stage.configure_traj_info()
        try:
            with without_schema_advice():
                self._training = Session(self._native, stage, agent, seed, options)
                if self.eval_n_envs:
                    current = buffer_from_example(row._replace(value=None), self.eval_n_envs, bool(options))
                    evaluation = self._evaluation_stage(stage, current, seed)
                    self._evaluation = Session(self._native, evaluation, agent, evaluation.seeds[0], options)
            self._lay_out(examples, self._training)
        except BaseException:
            self.shutdown()
            raise
        return examples

    def _placement(self, affinity: Any) -> Placement:
        return placement_from(_keywords("affinity", affinity), self.start_method)

    def _options(self, placement: Placement) -> dict[str, Any]:
        """The arguments that start our sampler's workers. Each pins itself, as it makes its first environment."""
        return {"start_method": self.start_method, "workers": len(placement.cores) or None}

    def _initialize_agent(self, ranks: range) -> dict[str, Any]:
        """Initialize the agent and take the examples, with an environment that is made for the purpose."""
        env, shares = self.EnvCls(**self.env_kwargs), self._native is samplers.CpuSampler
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

    def _evaluation_stage(self, training: Stage, current: Any, seed: int | None) -> Stage:
        count = self.eval_n_envs
        first = training.global_B + self.rank * count
        max_steps = math.inf if self.eval_max_steps is None else self.eval_max_steps // count
        return replace(
            training,
            key=uuid.uuid4().hex,
            make_env=partial(self.EnvCls, **self.eval_env_kwargs),
            seeds=_seeds(seed, range(first, first + count)),
            ranks=[training.ranks[b % self.batch_B] for b in range(count)],
            T=int(min(max_steps, _EVALUATION_STEPS)),
            collector=self.eval_CollectorCls,
            evaluating=True,
            max_steps=max_steps,
            current=current,
        )

    def _lay_out(self, examples: Mapping[str, Any], session: Session) -> None:
        """The large parts are our sampler's own memory, which every `collect()` fills again."""
        (T, B), stored, current = self.batch_spec, session.sampler._collector.storage.samples, session.stage.current

        def view(name: str, node: Any) -> Any:
            return with_arrays(map_example(np.asarray, examples[name]), leaves(node))

        self.samples_np = assemble(
            actions=buffer_from_example(examples["action"], (T + 1, B)),
            agent_info=view("agent_info", stored.policy_info),
            value=None if current.value is None else buffer_from_example(value_example(examples), (1, B)),
            observation=view("observation", stored.observation),
            rewards=np.zeros((T + 1, B), np.float32),
            done=stored.terminated,
            env_info=view("env_info", stored.env_info),
        )
        self.samples_pyt = torchify_buffer(self.samples_np)

    def obtain_samples(self, itr: int) -> tuple[Any, list[Any]]:
        """The next `Samples` [T, B] of tensors, in the last ones' memory, and the trajectories that ended in it."""
        session = self._started(self._training)
        current, (agent, env) = session.stage.current, self.samples_np
        with without_schema_advice():
            session.begin(itr)
            agent.prev_action[0], env.prev_reward[0] = current.action, current.reward
            stored, finished = session.collect()
        for target, source in zip(leaves(agent.action), leaves(stored.action), strict=True):
            target[:] = source
        env.reward[:] = stored.reward
        if current.value is not None:
            agent.bootstrap_value[0] = current.value
        return self.samples_pyt, [info for _, _, info in finished]

    def evaluate_agent(self, itr: int) -> list[Any]:
        """The trajectories that end within `eval_max_steps`, or by the step at which there are
        `eval_max_trajectories`. Each evaluation starts from new episodes."""
        if not self.eval_n_envs:
            raise ConfigError("This sampler has no environments for evaluation. Give eval_n_envs and eval_max_steps.")
        session, enough = self._started(self._evaluation), self.eval_max_trajectories
        finished: list[Finished] = []
        steps, last = 0, session.stage.max_steps
        with without_schema_advice():
            session.begin(itr)
            while steps < last:
                finished += session.collect()[1]
                steps += session.stage.T
                if enough and len(finished) >= enough:
                    last = finished[enough - 1][0]
        return [info for t, _, info in finished if t <= last]

    def _started(self, session: Session | None) -> Session:
        if session is None:
            raise RLBuffersError("This sampler is not running. Call initialize(agent, affinity, seed) first.")
        return session

    def shutdown(self) -> None:
        """Close the environments and end the workers. The last samples stay readable."""
        with contextlib.ExitStack() as stack:
            for session in filter(None, (self._training, self._evaluation)):
                stack.callback(session.sampler.close)
            self._training = self._evaluation = None


class SerialSampler(BaseSampler):
    """Everything runs in the caller."""

    _native = samplers.SerialSampler
    _collectors = collectors.CpuResetCollector, collectors.SerialEvalCollector

    def _placement(self, affinity: Any) -> Placement:
        return Placement()

    def _options(self, placement: Placement) -> dict[str, Any]:
        return {}


class CpuSampler(BaseSampler):
    """Each worker steps some environments with its own copy of the agent, whose weights are in shared memory."""

    _native = samplers.CpuSampler
    _collectors = collectors.CpuResetCollector, collectors.CpuEvalCollector


class GpuSampler(BaseSampler):
    """Workers step the environments, and the caller's agent acts for all of them, on whichever device it is."""

    _native = samplers.GpuSampler
    _collectors = collectors.GpuResetCollector, collectors.GpuEvalCollector

    def _options(self, placement: Placement) -> dict[str, Any]:
        return {**super()._options(placement), "device": "cpu"}  # an rlpyt agent moves its inputs itself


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
