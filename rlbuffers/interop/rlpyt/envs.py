"""An rlpyt environment in the form that the library's samplers step."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import as_numpy, is_named, leaves
from rlbuffers.interop.rlpyt.agents import AgentRunner
from rlbuffers.interop.rlpyt.buffers import Buffer, buffer_func, torchify_buffer, with_arrays
from rlbuffers.interop.rlpyt.plan import SamplingPlan
from rlbuffers.interop.rlpyt.records import TrajInfo
from rlbuffers.interop.rlpyt.samples import call_if_present, checked_env_step
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import blank


class Trajectory(NamedTuple):
    """A trajectory that has ended."""

    last_step: int  # counted from 1 in its batch or evaluation
    column: int
    info: TrajInfo


class EnvAdapter:
    """Reports `done` as terminated and `traj_done` as truncated, so the sampler calls `reset` after either.

    Only `traj_done` resets the real environment. An evaluation gives the sampler no observation to store.
    `runner` is the worker's own, if the agent acts in the workers.
    """

    def __init__(self, plan: SamplingPlan, column: int, runner: AgentRunner | None) -> None:
        self.runner, self.column = runner, column
        self._plan, self._current = plan, plan.current
        self._write_observation, self._write_action, self._write_reward = (
            as_field(plan.schema[name]).writer(self._current[name], Site(name))
            for name in ("observation", "action", "reward")
        )
        self._zero_observation, self._zero_info = (_zeros(plan.schema[name]) for name in ("observation", "env_info"))
        info = as_field(plan.schema["env_info"])
        self._try_info = info.writer(blank(info.layout(Site()), 1), Site("env_info"))
        self._named_actions = is_named(self._current.action)
        self._plain_traj_info = getattr(plan.TrajInfoCls, "step", None) is TrajInfo.step
        self._trajectories: list[Trajectory] = []
        self._t, self._done, self._traj_done, self._waiting = 0, False, False, False
        self._observation = self._zero_observation
        self._traj_info: Any = None
        plan.affinity.pin(column, len(plan.seeds))
        self._env = plan.make_env()
        if runner is not None:
            runner.columns.append(column)

    def reset(self, seed: int | None = None) -> tuple[Buffer, None]:
        plan, current, b = self._plan, self._current, self.column
        if seed is not None:  # only the sampler's first reset has a seed, but rlpyt's seeds are in the plan
            self._seed_and_decorrelate()
        elif not plan.collector.mid_batch_reset and self._t < plan.T:
            current.waiting[b] = self._waiting = True
            self._write_observation(b, self._zero_observation)
            return self._zero_observation, None
        else:
            if plan.collector.mid_batch_reset:
                current.restart[b] = self._done
            else:
                current.restart[b] = self._traj_done or plan.collector.zeroes_inputs
                current.waiting[b] = self._waiting = False
            self._set_observation(self._env.reset() if self._traj_done else self._observation)
        return None if plan.evaluating else self._observation, None

    def step(self, action: Buffer) -> tuple[Buffer, float, bool, bool, Buffer]:
        plan, b = self._plan, self.column
        self._t += 1
        if self._waiting:
            self._current.reward[b] = 0
            return self._zero_observation, 0.0, True, False, self._zero_info
        if self._t > plan.max_steps:
            return None, 0.0, False, False, None
        if self._named_actions:
            action = with_arrays(self._current.action, leaves(action))
        reward, env_info = self._step_env(action, acted=True)
        if self._traj_done:
            self._trajectories.append(Trajectory(self._t, b, self._traj_info.terminate(self._observation)))
            self._traj_info = plan.TrajInfoCls()
        elif not self._done:
            self._write_observation(b, self._observation)
        if plan.evaluating:
            return None, reward, self._done, self._traj_done, None
        # rlpyt stores no trajectory's last observation, so an environment may return anything for it.
        observation = self._zero_observation if self._traj_done else self._observation
        return observation, reward, self._done, self._traj_done, self._full_info(env_info)

    def _full_info(self, env_info: Buffer) -> Buffer:
        """`env_info` in the form of the first info. Most have that form, and trying costs less than broadcasting."""
        try:
            self._try_info(0, env_info)
        except SchemaError:
            absent = env_info is None or (isinstance(env_info, tuple | dict) and not env_info)
            return self._zero_info if absent else _broadcast(env_info, self._plan.schema["env_info"])
        return env_info

    def _step_env(self, action: Buffer, acted: bool) -> tuple[float, Buffer]:
        """Step the real environment, and count the step. `current` keeps the observation from before it."""
        self._observation, reward, done, env_info = checked_env_step(self._env.step(action))
        self._write_reward(self.column, reward)
        self._done, self._traj_done = bool(done), bool(getattr(env_info, "traj_done", done))
        before = agent_info = None
        if not self._plain_traj_info:  # copies, since a TrajInfo may keep them
            before = self._own_row(self._current.observation)
            agent_info = self._own_row(self._current.agent_info) if acted else None
            agent_info = torchify_buffer(agent_info) if self._plan.tensor_infos else agent_info
        self._traj_info.step(before, action, reward, done, agent_info, env_info)
        return reward, env_info

    def _own_row(self, buffer: Buffer) -> Buffer:
        return buffer_func(buffer, lambda array: array[self.column].copy())

    def _set_observation(self, observation: Buffer) -> None:
        self._write_observation(self.column, observation)
        self._observation = observation

    def _seed_and_decorrelate(self) -> None:
        plan, env, seed = self._plan, self._env, self._plan.seeds[self.column]
        plan.affinity.set_torch_threads()
        if seed is not None:
            for target in (env, env.action_space, getattr(env, "observation_space", None)):
                call_if_present(target, "seed", seed)
        if plan.evaluating:
            return
        self._start_trajectory()
        if plan.max_decorrelation_steps:
            for _ in range(np.random.default_rng(seed).integers(plan.max_decorrelation_steps) + 1):
                self._step_at_random()

    def _start_trajectory(self) -> None:
        self._plan.configure_traj_info()
        self._traj_info = self._plan.TrajInfoCls()
        self._set_observation(self._env.reset())
        self._clear_previous()

    def _step_at_random(self) -> None:
        """A trajectory that ends here is not reported."""
        self._write_action(self.column, action := self._env.action_space.sample())
        self._step_env(action, acted=False)
        if self._traj_done:
            self._traj_info = self._plan.TrajInfoCls()
        self._set_observation(self._env.reset() if self._traj_done else self._observation)
        if self._done:
            self._clear_previous()

    def _clear_previous(self) -> None:
        space = self._env.action_space
        null = space.null_value() if hasattr(space, "null_value") else _zeros(self._plan.schema["action"])
        self._write_action(self.column, null)
        self._current.reward[self.column] = self._current.restart[self.column] = 0

    def begin(self) -> None:
        """Before a batch, or before an evaluation, which starts from new episodes."""
        self._t = 0
        if self._plan.evaluating:
            self._start_trajectory()
        else:
            self._plan.configure_traj_info()

    def take_trajectories(self) -> list[Trajectory]:
        ended, self._trajectories = self._trajectories, []
        return ended

    def close(self) -> None:
        call_if_present(self._env, "close")


def _broadcast(value: Any, schema: Schema) -> Any:
    """`value` in the form of `schema`, as assigning it to a row of a namedarraytuple would spread it. rlpyt's
    `GymEnvWrapper` relies on that: it gives the number 0 for any key that an info lacks, be it an array or a dict.

    A value that cannot be spread is returned as it is, for the sampler to refuse.
    """
    if isinstance(schema, dict):
        if is_named(value):
            members = zip(value._fields, value, strict=True)
            return {name: _broadcast(member, schema.get(name)) for name, member in members}
        if isinstance(value, int | float) or getattr(value, "shape", None) == ():
            return {name: None if part is None else _broadcast(value, part) for name, part in schema.items()}
    elif schema is not None and value is not None:
        with contextlib.suppress(ValueError, TypeError):
            array = as_numpy(value)
            spread = np.empty(schema.shape, array.dtype)  # the sampler checks the dtype
            spread[...] = array
            return spread
    return value


def _zeros(schema: Schema) -> Buffer:
    field = as_field(schema)
    return field.reader(blank(field.layout(Site()), 1))(0)
