"""`VecEnv`: Stable-Baselines3's vector interface to a `StepPool`."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Set
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import numpy as np

from rlbuffers.core.checks import as_int, require, whole_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.envs import attributes
from rlbuffers.envs.source import EnvFunction
from rlbuffers.interop.vector import sb3_calls
from rlbuffers.interop.vector.infos import Info, each_info
from rlbuffers.interop.vector.observations import Batch, ObservationBatch
from rlbuffers.interop.vector.options import EnvFns, VectorOptions, check_option_names, checked_plan
from rlbuffers.interop.vector.pool import StepPool

if TYPE_CHECKING:
    from stable_baselines3.common import vec_env
else:
    vec_env = require("stable_baselines3.common.vec_env", "sb3")

Indices: TypeAlias = int | Iterable[int] | None  # of environments; None stands for all


class VecEnv(vec_env.VecEnv):
    """Returns what `DummyVecEnv` would, from worker processes that each step a group of environments.

    Args:
        env_fns: a callable or a Gymnasium id for each environment, or a single one with `num_envs`.
        workers: by default the cores that this process may use, less one from four up. A simulator with one
            instance for each process, such as PyBullet's default client, needs a worker for each environment.
        start_method, pin, timeout: as for `rb.VectorEnv`.

    A failure in a reset or a step closes the vector environment.

    The results include `terminal_observation`, `TimeLimit.truncated`, `Monitor`'s statistics and files, and
    `reset_infos`. `terminal_observation` is right even if an environment's `reset` overwrites the array that it
    returned. An observation that does not fit its space's shape or integer dtype raises `SchemaError`. `seed` also
    seeds each worker's `random` and `np.random`, so environments that draw from those repeat only at the same worker
    count.

    A worker imports torch if its environments have one of Stable-Baselines3's wrappers, as `make_vec_env`'s do. To
    spare that memory and time, pass plain environments and wrap the whole in `VecMonitor`. Only `make_vec_env` converts
    environments of the old `gym` package.

    `seed`, `set_options`, `get_attr`, `set_attr`, `has_attr`, `env_method`, `env_is_wrapped` and `render` work as in
    `DummyVecEnv`.

    >>> with VecEnv("CartPole-v1", num_envs=4, workers=2) as envs:
    ...     observations = envs.reset()
    ...     observations, rewards, dones, infos = envs.step(np.zeros(4, np.int64))
    >>> observations.shape, dones.shape, len(infos)
    ((4, 4), (4,), 4)
    """

    def __init__(self, env_fns: EnvFns, start_method: str | None = None, **options: Unpack[VectorOptions]) -> None:
        check_option_names(VecEnv, options)
        self._pool = pool = StepPool(checked_plan(env_fns, options, start_method), "SAME_STEP")
        with pool.closing_on_failure():
            first = pool.descriptions[0]  # the others' spaces may differ, as long as their observations fit these
            observations = ObservationBatch(first.observation_space, None, {}, False, pool.count, len(pool.groups))
            pool.attach(observations, copy=True)
            super().__init__(pool.count, first.observation_space, first.action_space)
        self.metadata, self.workers = first.metadata, len(pool.groups)

    def reset(self) -> Batch:
        """The first observations [B, ...] of new episodes, with the seeds and options set since the last reset."""
        arguments = {}
        for b, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True)):
            seed = None if seed is None else whole_number("A seed", seed, 0)
            arguments[b] = {"seed": seed, "options": options} if options else {"seed": seed}
        self._pool.start_reset(arguments)
        results = self._pool.finish_reset()
        self._reset_seeds()
        self._reset_options()
        infos = dict(each_info(results.infos))
        self.reset_infos[:] = [infos.get(b, {}) for b in range(self.num_envs)]
        return _ordered(results.observations)

    def step_async(self, actions: Batch) -> None:
        """Start a step of every environment. The `actions` [B, ...] are copied."""
        rows: Any = actions
        if type(actions) is not np.ndarray or not actions.ndim:
            if isinstance(actions, Padded | Jagged):  # whose values and lengths would be taken for two actions
                raise SchemaError(f"got a {type(actions).__name__}", "Give a list, as from rb.unpad.", "action")
            rows = list(actions) if np.iterable(actions) and not isinstance(actions, Mapping | Set) else []
        if len(rows) != self.num_envs:
            raise SchemaError(f"got {describe(actions)}", f"Give one for each of {self.num_envs} envs.", "action")
        self._pool.start_step(rows, self._pool.all_workers)

    def step_wait(self) -> tuple[Batch, np.ndarray, np.ndarray, list[Info]]:
        """The observations [B, ...], rewards [B], dones [B] and infos of the step that `step_async` started."""
        results = self._pool.finish_step(self.workers)
        infos: list[Info] = [{} for _ in range(self.num_envs)]
        for b, info in each_info(results.infos):
            infos[b] = info
        # Where an episode ended, that was the info of the reset.
        for b in results.final_observations:
            self.reset_infos[b], infos[b] = infos[b], {}
        for b, info in each_info(results.final_infos):
            infos[b] = info
        for info, timed_out in zip(infos, (results.truncated & ~results.terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = timed_out
        for b, observation in results.final_observations.items():
            infos[b]["terminal_observation"] = observation
        dones = results.terminated | results.truncated
        return _ordered(results.observations), results.rewards.astype(np.float32), dones, infos

    def get_images(self) -> list[np.ndarray | None]:
        """Each environment's frame [height, width, 3], if the render mode is "rgb_array"."""
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need render_mode='rgb_array', but it is {self.render_mode!r}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        """Unlike `get_attr`, this works for an attribute that cannot be pickled."""
        return all(self._each(partial(sb3_calls.has_attribute, attr_name), None))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """A copy of an attribute of each chosen environment. Wrappers are looked through."""
        return self._each(partial(attributes.get, attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """As in Stable-Baselines3, this sets the outermost wrapper's attribute."""
        self._each(partial(sb3_calls.set_outermost, attr_name, value), indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each chosen environment, and return copies of the results."""
        return self._each(partial(sb3_calls.call_method, method_name, method_args, method_kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """Whether each chosen environment has a wrapper of this class."""
        name = wrapper_class.__module__, wrapper_class.__qualname__
        return self._each(partial(sb3_calls.is_wrapped, *name), indices)

    def close(self) -> None:
        """Close the environments and end the workers."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each(self, function: EnvFunction, indices: Indices) -> list[Any]:
        count = self.num_envs
        chosen: Iterable[Any] = (
            range(count) if indices is None else list(indices) if np.iterable(indices) else [indices]
        )
        if not all(as_int(index) is not None and -count <= index < count for index in chosen):
            raise ConfigError(f"indices must be among those of the {count} environments, got {indices!r}.")
        return self._pool.each(function, [int(index) % count for index in chosen])


def _ordered(observations: Batch) -> Batch:
    return OrderedDict(observations) if type(observations) is dict else observations
