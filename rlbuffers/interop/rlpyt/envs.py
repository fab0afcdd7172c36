"""An rlpyt environment in the form that our samplers step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import as_numpy, is_named, leaves
from rlbuffers.interop.rlpyt.buffers import buffer_func, torchify_buffer, with_arrays
from rlbuffers.interop.rlpyt.records import TrajInfo
from rlbuffers.interop.rlpyt.samples import call_if_present, env_step
from rlbuffers.interop.rlpyt.stage import Stage
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site, blank

Finished = tuple[int, int, Any]  # the step, the column and the TrajInfo


class EnvAdapter:
    """It reports `done` as terminated and `traj_done` as truncated, so the sampler calls `reset` after either.

    Only `traj_done` resets the real environment. An evaluation gives the sampler no observation to store.
    """

    def __init__(self, stage: Stage, column: int, driver: Any) -> None:
        self.driver, self.column = driver, column
        self._stage, self._current = stage, stage.current
        self._write_observation, self._write_action, self._write_reward = (
            as_field(stage.schema[name]).writer(self._current[name], Site(name))
            for name in ("observation", "action", "reward")
        )
        self._blank, self._blank_info = (_zeros(stage.schema[name]) for name in ("observation", "env_info"))
        info = as_field(stage.schema["env_info"])
        self._try_info = info.writer(blank(info.layout(Site()), 1), Site("env_info"))
        self._named_actions = is_named(self._current.action)
        self._only_totals = getattr(stage.TrajInfoCls, "step", None) is TrajInfo.step
        self._finished: list[Finished] = []
        self._t, self._done, self._traj_done, self._waiting = 0, False, False, False
        self._observation = self._blank
        self._traj_info: Any = None
        stage.placement.pin(column, len(stage.seeds))
        self._env: Any = stage.make_env()
        if driver is not None:
            driver.columns.append(column)

    def reset(self, seed: int | None = None) -> tuple[Any, None]:
        stage, current, b = self._stage, self._current, self.column
        if seed is not None:  # only the sampler's first call has one; rlpyt's seeds are the stage's
            self._open()
        elif not stage.collector.mid_batch_reset and self._t < stage.T:
            current.waiting[b] = self._waiting = True
            self._write_observation(b, self._blank)
            return self._blank, None
        else:
            if stage.collector.mid_batch_reset:
                current.restart[b] = self._done
            else:
                current.restart[b] = self._traj_done or stage.collector.zeroes_inputs
                current.waiting[b] = self._waiting = False
            self._show(self._env.reset() if self._traj_done else self._observation)
        return None if stage.evaluating else self._observation, None

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        stage, b = self._stage, self.column
        self._t += 1
        if self._waiting:
            self._current.reward[b] = 0
            return self._blank, 0.0, True, False, self._blank_info
        if self._t > stage.max_steps:
            return None, 0.0, False, False, None
        if self._named_actions:
            action = with_arrays(self._current.action, leaves(action))
        reward, env_info = self._advance(action, acted=True)
        if self._traj_done:
            self._finished.append((self._t, b, self._traj_info.terminate(self._observation)))
            self._traj_info = stage.TrajInfoCls()
        elif not self._done:
            self._write_observation(b, self._observation)
        if stage.evaluating:
            return None, reward, self._done, self._traj_done, None
        # rlpyt stores no trajectory's last observation, so an environment may return anything for it.
        observation = self._blank if self._traj_done else self._observation
        return observation, reward, self._done, self._traj_done, self._full_info(env_info)

    def _full_info(self, env_info: Any) -> Any:
        """`env_info` in the form of the first. Most are in that form already, and trying costs less than spreading."""
        try:
            self._try_info(0, env_info)
        except SchemaError:
            absent = env_info is None or (isinstance(env_info, tuple | dict) and not env_info)
            return self._blank_info if absent else _broadcast(env_info, self._stage.schema["env_info"])
        return env_info

    def _advance(self, action: Any, acted: bool) -> tuple[Any, Any]:
        """Step the real environment, and count the step. `current` keeps the observation from before it."""
        self._observation, reward, done, env_info = env_step(self._env.step(action))
        self._write_reward(self.column, reward)
        self._done, self._traj_done = bool(done), bool(getattr(env_info, "traj_done", done))
        before = agent_info = None
        if not self._only_totals:  # copies, since a TrajInfo may keep them
            before = self._own(self._current.observation)
            agent_info = self._own(self._current.agent_info) if acted else None
            agent_info = torchify_buffer(agent_info) if self._stage.tensor_infos else agent_info
        self._traj_info.step(before, action, reward, done, agent_info, env_info)
        return reward, env_info

    def _own(self, buffer: Any) -> Any:
        return buffer_func(buffer, lambda array: array[self.column].copy())

    def _show(self, observation: Any) -> None:
        self._write_observation(self.column, observation)
        self._observation = observation

    def _open(self) -> None:
        stage, env, seed = self._stage, self._env, self._stage.seeds[self.column]
        stage.placement.set_torch_threads()
        if seed is not None:
            for target in (env, env.action_space, getattr(env, "observation_space", None)):
                call_if_present(target, "seed", seed)
        if stage.evaluating:
            return
        self._start()
        if stage.decorrelation:
            for _ in range(np.random.default_rng(seed).integers(stage.decorrelation) + 1):
                self._step_at_random()

    def _start(self) -> None:
        self._stage.configure_traj_info()
        self._traj_info = self._stage.TrajInfoCls()
        self._show(self._env.reset())
        self._clear_previous()

    def _step_at_random(self) -> None:
        """A trajectory that ends here is not reported."""
        self._write_action(self.column, action := self._env.action_space.sample())
        self._advance(action, acted=False)
        if self._traj_done:
            self._traj_info = self._stage.TrajInfoCls()
        self._show(self._env.reset() if self._traj_done else self._observation)
        if self._done:
            self._clear_previous()

    def _clear_previous(self) -> None:
        space = self._env.action_space
        null = space.null_value() if hasattr(space, "null_value") else _zeros(self._stage.schema["action"])
        self._write_action(self.column, null)
        self._current.reward[self.column] = self._current.restart[self.column] = 0

    def begin(self) -> None:
        """Before a batch, or before an evaluation, which starts from new episodes."""
        self._t = 0
        if self._stage.evaluating:
            self._start()
        else:
            self._stage.configure_traj_info()

    def take_finished(self) -> list[Finished]:
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        call_if_present(self._env, "close")


def _broadcast(value: Any, schema: Any) -> Any:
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


def _zeros(schema: Any) -> Any:
    field = as_field(schema)
    return field.reader(blank(field.layout(Site()), 1))(0)


@contextlib.contextmanager
def without_schema_advice() -> Iterator[None]:
    """Reword advice about a schema, since an rlpyt program has none to correct."""
    try:
        yield
    except SchemaError as error:
        if any(word in error.fix.lower() for word in ("declare", "schema", "maybe")):
            error.fix = "The first step sets each shape and dtype: return the same at every step, as 0.0 for a float."
        raise
