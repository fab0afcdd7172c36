"""Stable-Baselines3's vectorised environment, over the samplers' workers."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from rlbuffers.core.checks import as_int, require, whole_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.interop.vector import sb3_calls
from rlbuffers.interop.vector.infos import each_info
from rlbuffers.interop.vector.observations import Observations
from rlbuffers.interop.vector.team import Team, TeamOptions, check_options
from rlbuffers.sampling.envs import attributes

if TYPE_CHECKING:
    from stable_baselines3.common import vec_env
else:
    vec_env = require("stable_baselines3.common.vec_env", "sb3")


class VecEnv(vec_env.VecEnv):
    """Returns what `DummyVecEnv` would, from worker processes that each step a group of environments.

    `env_fns` and the options (`num_envs`, `workers`, `start_method`, `pin`, `timeout`) are as for `rb.VectorEnv`.
    A simulator with one instance for each process, such as PyBullet's default client, needs a worker for each
    environment. A failure in a reset or a step closes it.
    """

    def __init__(self, env_fns: Any, start_method: str | None = None, **options: Unpack[TeamOptions]) -> None:
        check_options(VecEnv, options)
        self._team = team = Team(env_fns, start_method=start_method, **options)
        with team.closing_on_failure():
            first = team.descriptions[0]  # the others' spaces may differ, as long as their observations fit these
            team.begin(Observations(first.observation_space, None, {}, False, team.count), "SAME_STEP", copy=True)
            super().__init__(team.count, first.observation_space, first.action_space)
        self.metadata, self.workers = first.metadata, len(team.groups)

    def reset(self) -> Any:
        """Reset every environment, with the seeds and options that were set since the last reset."""
        arguments = {}
        for b, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True)):
            seed = None if seed is None else whole_number("A seed", seed, 0)
            arguments[b] = {"seed": seed, "options": options} if options else {"seed": seed}
        results = self._team.reset(arguments)
        self._reset_seeds()
        self._reset_options()
        infos = dict(each_info(results.infos))
        self.reset_infos[:] = [infos.get(b, {}) for b in range(self.num_envs)]
        return _ordered(results.observations)

    def step_async(self, actions: Any) -> None:
        rows: Any = actions
        if type(actions) is not np.ndarray or not actions.ndim:
            rows = list(actions) if np.iterable(actions) and not isinstance(actions, Mapping | Set) else []
        if len(rows) != self.num_envs:
            raise SchemaError(f"got {describe(actions)}", f"Give one for each of {self.num_envs} envs.", "action")
        self._team.send(rows, self._team.everyone)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        results = self._team.receive(self.workers)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for b, info in each_info(results.infos):
            infos[b] = info
        # Where an episode ended, that was the next one's first info.
        for b, _ in results.finals:
            self.reset_infos[b], infos[b] = infos[b], {}
        for b, info in each_info(results.final_infos):
            infos[b] = info
        for info, timed_out in zip(infos, (results.truncated & ~results.terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = timed_out
        for b, observation in results.finals:
            infos[b]["terminal_observation"] = observation
        dones = results.terminated | results.truncated
        return _ordered(results.observations), results.rewards.astype(np.float32), dones, infos

    def get_images(self) -> list[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need render_mode='rgb_array', but it is {self.render_mode!r}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        """Unlike `get_attr`, this works for an attribute that cannot be pickled."""
        return all(self._each(partial(sb3_calls.has_attribute, attr_name), None))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self._each(partial(attributes.get, attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """As in Stable-Baselines3, this sets the outermost wrapper's attribute."""
        self._each(partial(sb3_calls.set_outermost, attr_name, value), indices)

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        return self._each(partial(sb3_calls.call_method, method_name, method_args, method_kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        name = wrapper_class.__module__, wrapper_class.__qualname__
        return self._each(partial(sb3_calls.is_wrapped, *name), indices)

    def close(self) -> None:
        self._team.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each(self, function: Callable[[Any, int], Any], indices: Any) -> list[Any]:
        count = self.num_envs
        chosen = range(count) if indices is None else list(indices) if np.iterable(indices) else [indices]
        if not all(as_int(index) is not None and -count <= index < count for index in chosen):
            raise ConfigError(f"indices must be among those of the {count} environments, got {indices!r}.")
        return self._team.each(function, [int(index) % count for index in chosen])


def _ordered(observations: Any) -> Any:
    return OrderedDict(observations) if type(observations) is dict else observations
