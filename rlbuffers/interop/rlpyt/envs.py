"""Stepping one rlpyt environment, and keeping the `TrajInfo` of its trajectory."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import as_numpy, is_named, leaves
from rlbuffers.interop.rlpyt.buffers import Buffer, buffer_func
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


class EnvRunner:
    """Makes the environment of a `column`, writes its results into `plan.current`, and adds to the list `ended`.

    Only `traj_done` resets the environment. A `done` concerns the agent, and makes some collectors wait.
    """

    def __init__(self, plan: SamplingPlan, column: int, ended: list[Trajectory]) -> None:
        self.column, self._plan, self._current, self._ended = column, plan, plan.current, ended
        self._write_observation, self._write_action, self._write_reward, self._write_info = (
            as_field(plan.schema[name]).writer(self._current[name], Site(name, lenient=name == "env_info"))
            for name in ("observation", "action", "reward", "env_info")
        )
        self._zero_observation, self._zero_info = (_zeros(plan.schema[name]) for name in ("observation", "env_info"))
        self._stores_info = not plan.evaluating and bool(leaves(self._current.env_info))
        self._t, self._done, self._traj_done, self._waiting = 0, False, False, False
        self._last_observation: Buffer = None  # of the latest episode
        self._traj_info: Any = None
        self._env = plan.make_env()

    def begin(self) -> None:
        """Before a batch, or before an evaluation, which starts from new episodes."""
        self._t = 0
        if self._plan.evaluating:
            self._start_trajectory()

    def step(self, observation: Buffer, action: Buffer, agent_info: Buffer) -> None:
        """`observation` is from before the step. It and `agent_info` are only for the `TrajInfo`."""
        current, b = self._current, self.column
        self._t += 1
        if self._waiting:
            current.reward[b], current.done[b], env_info = 0, True, self._zero_info
        else:
            observation, env_info = self._step_env(observation, action, agent_info)
            current.done[b] = self._done
            if self._done:
                self._last_observation = observation
            if self._traj_done:
                self._ended.append(Trajectory(self._t, b, self._traj_info.terminate(observation)))
                self._traj_info = self._plan.TrajInfoCls()
        if self._stores_info:
            try:
                self._write_info(b, env_info)
            except SchemaError:  # most have the form of the first, and trying costs less than broadcasting
                absent = env_info is None or (isinstance(env_info, tuple | dict) and not env_info)
                self._write_info(b, self._zero_info if absent else _broadcast(env_info, self._plan.schema["env_info"]))
        if self._done or self._traj_done:
            self._wait_or_restart()
        else:
            self._write_observation(b, observation)

    def _step_env(self, observation: Buffer, action: Buffer, agent_info: Buffer) -> tuple[Buffer, Buffer]:
        """Step the environment, count the step, and return the next observation and `env_info`."""
        next_observation, reward, done, env_info = checked_env_step(self._env.step(action))
        self._write_reward(self.column, reward)
        self._done, self._traj_done = bool(done), bool(getattr(env_info, "traj_done", done))
        self._traj_info.step(observation, action, reward, done, agent_info, env_info)
        return next_observation, env_info

    def _wait_or_restart(self) -> None:
        """After the step that ended an episode, and after each step of waiting."""
        collector, current, b = self._plan.collector, self._current, self.column
        current.waiting[b] = self._waiting = not collector.mid_batch_reset and self._t < self._plan.T
        if self._waiting:
            self._write_observation(b, self._zero_observation)
            return
        current.restart[b] = self._done if collector.mid_batch_reset else self._traj_done or collector.zeroes_inputs
        # rlpyt stores no trajectory's last observation, so an environment may return anything for it.
        self._write_observation(b, self._env.reset() if self._traj_done else self._last_observation)

    def seed_and_decorrelate(self) -> None:
        plan, env, seed = self._plan, self._env, self._plan.seeds[self.column]
        if seed is not None:
            for target in (env, env.action_space, getattr(env, "observation_space", None)):
                call_if_present(target, "seed", seed)
        if plan.evaluating:
            return
        plan.configure_traj_info()
        self._start_trajectory()
        if plan.max_decorrelation_steps:
            for _ in range(np.random.default_rng(seed).integers(plan.max_decorrelation_steps) + 1):
                self._step_at_random()

    def _start_trajectory(self) -> None:
        self._traj_info = self._plan.TrajInfoCls()
        self._write_observation(self.column, self._env.reset())
        self._clear_previous()

    def _step_at_random(self) -> None:
        """A trajectory that ends here is not reported."""
        b = self.column
        self._write_action(b, action := self._env.action_space.sample())
        before = buffer_func(self._current.observation, lambda array: array[b].copy())
        observation, _ = self._step_env(before, action, None)
        if self._traj_done:
            self._traj_info = self._plan.TrajInfoCls()
        self._write_observation(b, self._env.reset() if self._traj_done else observation)
        if self._done:
            self._clear_previous()

    def _clear_previous(self) -> None:
        space = self._env.action_space
        null = space.null_value() if hasattr(space, "null_value") else _zeros(self._plan.schema["action"])
        self._write_action(self.column, null)
        self._current.reward[self.column] = self._current.restart[self.column] = 0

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
