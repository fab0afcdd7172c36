"""`VectorEnv`: Gymnasium's vector interface to a `StepPool`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias, Unpack

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.checks import as_int, whole_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import as_numpy, is_tensor, named_leaves
from rlbuffers.core.varying import Jagged
from rlbuffers.envs import attributes
from rlbuffers.envs.schemas import checked_schema
from rlbuffers.interop.arguments import flag
from rlbuffers.interop.vector.infos import Info, batch_infos
from rlbuffers.interop.vector.observations import Batch, ObservationBatch
from rlbuffers.interop.vector.options import EnvFns, VectorOptions, check_option_names, checked_plan
from rlbuffers.interop.vector.pool import CLOSING_SECONDS, StepPool, StepResults
from rlbuffers.interop.vector.spaces import (
    ObservationMode,
    check_observation_mode,
    common_space,
    observation_spaces,
    warn_of_unused_maxima,
)
from rlbuffers.interop.vector.worker import EnvDescription
from rlbuffers.schema import Array, Schema, as_field
from rlbuffers.schema.field import Site, plain_rows
from rlbuffers.schema.space_forms import space_form
from rlbuffers.schema.spaces import check_paths, convert_space

Seed: TypeAlias = int | Iterable[int | None] | None
ResetOptions: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
Stepped: TypeAlias = tuple[Batch, np.ndarray, np.ndarray, np.ndarray, Info]


class Ready(NamedTuple):
    """What `VectorEnv.recv` returns: the results of `step`, with a row for each of `env_ids` [n] only."""

    observations: Batch
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: Info
    env_ids: np.ndarray


class VectorEnv(gymnasium.vector.VectorEnv):
    """Returns what `SyncVectorEnv` would, from worker processes that each step a group of environments.

    Args:
        env_fns: a callable or a Gymnasium id for each environment, or a single one with `num_envs`.
        autoreset_mode, observation_mode: as in Gymnasium.
        copy: with False, observations are views of shared memory, which the next step or reset overwrites.
        padded: if any part of an observation varies in size, return the whole batch as a buffer [B, ...], in which
            such a part is a `Padded` if it has a maximum, and otherwise a `Jagged`.
        schema, maxima: as for a sampler, with `observation`, `action` and `reward` only. They are enforced if given,
            with or without `padded`. A schema overrules the space, and a key of `maxima` that no space takes warns.
        workers: by default the cores that this process may use, less one from four up. Never more than `num_envs`.
            A simulator with one instance for each process, such as PyBullet's default client, needs `num_envs`.
        start_method, pin, timeout: as for a `CpuSampler`.
        context, shared_memory, daemon: `AsyncVectorEnv`'s. `context` is `start_method`; the others have no effect.
        max_concurrency, worker: `AsyncVectorEnv`'s. The first limits `workers`, and the second must be None.

    A failure in a reset or a step closes the vector environment, since the other environments are then in mid-step.

    A refused argument, a wait that runs out of its own `timeout`, and an exception in `call`, `get_attr` or `set_attr`,
    which keeps its type, leave the vector environment usable. Misuse raises Gymnasium's `ResetNeeded`,
    `AlreadyPendingCallError`, `NoAsyncCallError` or `ClosedEnvironmentError`, each also an `RLBuffersError`. Nothing
    may start while a reset, step or call is pending, except that during a step `call`, `get_attr`, `set_attr` and
    `render` wait and keep its results, and a full `reset` drops them.

    With `padded`, `observation_space` and `infos["final_obs"]` stay in Gymnasium's form, and a `Jagged` is the caller's
    own even with `copy=False`. An action given as a `Jagged` or a `Padded` is checked against its space or schema.
    Actions in Gymnasium's form go to the environments unchecked.

    `reset` leaves `"reset_mask"` in the caller's `options`, so `RecordEpisodeStatistics` keeps the other environments'
    totals, which over `SyncVectorEnv` it clears. `final_obs` is right even if an environment's `reset` overwrites the
    array that it returned.

    `close(timeout=30)` gives the environments that long to end a pending reset or call, and to close. Environments in
    mid-step get 3 s, and so do all if `close` is never called.

    `groups` has each worker's environments, and `workers` may exceed the cores. Without `padded`, parts that vary in
    size are pickled, which for a very cheap environment costs more than the workers gain.

    >>> with VectorEnv("CartPole-v1", num_envs=4, workers=2) as envs:
    ...     observations, infos = envs.reset(seed=0)
    ...     observations, rewards, terminations, truncations, infos = envs.step(envs.action_space.sample())
    >>> observations.shape, rewards.shape
    ((4, 4), (4,))
    """

    def __init__(
        self,
        env_fns: EnvFns,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        copy: bool = True,
        padded: bool = False,
        schema: Mapping[str, Schema] | None = None,
        maxima: Mapping[str, Any] | None = None,
        observation_mode: ObservationMode = "same",
        start_method: str | None = None,
        context: str | None = None,
        shared_memory: bool = True,
        daemon: bool = True,
        max_concurrency: int | None = None,
        worker: None = None,
        **options: Unpack[VectorOptions],
    ) -> None:
        check_option_names(VectorEnv, options)
        if worker is not None:
            raise ConfigError(
                "VectorEnv takes no argument 'worker' other than None, since its workers run a loop of their own. "
                "Move that code into a wrapper of the environment. For the number of processes, give workers."
            )
        if None not in (context, start_method) and context != start_method:
            raise ConfigError(f"context is {context!r}, but start_method is {start_method!r}. Give only one of them.")
        self.autoreset_mode, self.observation_mode = _checked_mode(autoreset_mode), observation_mode
        self._copy = copy = flag("copy", copy)
        self.padded = padded = flag("padded", padded or False, "Sizes go in maxima, as in {'max_length': 4}.")
        self.context, self.shared_memory, self.daemon = context, shared_memory, daemon
        check_observation_mode(observation_mode)
        given, self._maxima = checked_schema(schema, maxima)
        if unknown := [name for name in given if name not in ("observation", "action", "reward")]:
            raise ConfigError(
                f"A vector environment's schema has only observation, action and reward, got {unknown[0]!r}."
            )
        plan = checked_plan(env_fns, options, start_method or context, max_concurrency)
        self.env_fns, self.max_concurrency = plan.factories, max_concurrency
        self._pool = pool = StepPool(plan, self.autoreset_mode.name)
        self.num_envs, self.groups, self.workers = pool.count, tuple(pool.groups), len(pool.groups)
        self._no_finals, self._none_ended = np.empty(pool.count, object), np.zeros(pool.count, bool)
        with pool.closing_on_failure():
            self._take_spaces(pool.descriptions)
            space, declared = self.single_observation_space, given.get("observation")
            observations = ObservationBatch(space, declared, self._maxima, padded, self.num_envs, self.workers)
            self.schema = {"observation": observations.schema, "action": given.get("action")}
            if reward_shape := given["reward"].shape if "reward" in given else pool.reward_shape():
                self.schema["reward"] = Array(reward_shape, "float32")
                self.single_reward_space = spaces.Box(-np.inf, np.inf, reward_shape, np.float64)
                self.reward_space = batch_space(self.single_reward_space, self.num_envs)
            pool.attach(observations, copy, reward_shape)

    def _take_spaces(self, envs: Sequence[EnvDescription]) -> None:
        self.metadata = {**envs[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = envs[0].render_mode
        self.observation_space, self.single_observation_space = observation_spaces(
            [env.observation_space for env in envs], self.observation_mode
        )
        self.single_action_space = common_space("action_space", [env.action_space for env in envs])
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._actions_are_rows = iterate.dispatch(type(self.action_space)) is iterate.dispatch(spaces.Box)
        check_paths(self._maxima, lambda name: [getattr(self, f"single_{name}_space")])
        warn_of_unused_maxima(self._maxima, [self.single_observation_space, self.single_action_space])

    def reset(self, *, seed: Seed = None, options: ResetOptions = None) -> tuple[Batch, Info]:
        """Start new episodes, and return the observations [B, ...] and the infos. A pending step is dropped.

        Args:
            seed: an int seeds environment i with `seed + i`. A list has an entry for each environment.
            options: a dict for every environment, or a list with an entry for each. With `options["reset_mask"]`,
                a bool array [B], only the chosen environments are reset.
        """
        self._pool.start_reset(self._reset_arguments(seed, options))
        results = self._pool.finish_reset()
        return results.observations, self._infos(results)

    def reset_async(self, seed: Seed = None, options: ResetOptions = None) -> None:
        """Start a `reset`. Until `reset_wait` has returned, nothing else may be started."""
        self._pool.check_idle()
        self._pool.start_reset(self._reset_arguments(seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Batch, Info]:
        """The results of `reset_async`. After a `WaitTimeout` they can be waited for again."""
        results = self._pool.finish_reset(timeout)
        return results.observations, self._infos(results)

    def _reset_arguments(self, seed: Any, options: Any) -> dict[int, dict[str, Any]]:
        """The keyword arguments of each environment that is to be reset."""
        rows: Sequence[int] = range(self.num_envs)
        if isinstance(options, Mapping) and "reset_mask" in options:
            # The caller's dict keeps its mask, since wrappers look for it afterwards.
            rows = self._masked(options["reset_mask"])
            options = {key: value for key, value in options.items() if key != "reset_mask"}
        if isinstance(seed, Mapping | Set):
            raise ConfigError(f"seed must be a whole number, or a list of one for each environment, got {seed!r}.")
        if seed is None or not np.iterable(seed):
            seed = [None if seed is None else whole_number("seed", seed, 0) + i for i in range(self.num_envs)]
        seeds = [
            None if own is None else whole_number("A seed", own, 0) for own in self._for_each_env("seed", list(seed))
        ]
        options = self._for_each_env("options", options)
        return {b: {"seed": seeds[b], "options": options[b]} for b in rows}

    def step(self, actions: Batch) -> Stepped:
        """Step every environment.

        Args:
            actions: [B, ...], in the form that `action_space.sample()` has. A tensor arrives as NumPy.

        Returns:
            The observations [B, ...], rewards [B] or [B, k], terminations [B], truncations [B] and infos.
        """
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Batch) -> None:
        """Start a `step`. The actions are copied."""
        self._pool.start_step(self._action_rows(actions, self.num_envs), self._pool.all_workers)

    def step_wait(self, timeout: float | None = None) -> Stepped:
        """The results of `step_async`. After a `WaitTimeout` they can be waited for again."""
        results = self._pool.finish_step(self.workers, timeout)
        return results.observations, results.rewards, results.terminated, results.truncated, self._infos(results)

    def send(self, actions: Batch, env_ids: Iterable[int] | None = None) -> None:
        """Start a step of some environments, for `recv` to finish.

        Args:
            actions: [n, ...], with a row for each of `env_ids`.
            env_ids: [n], the environments of some whole `groups`. By default, all environments.
        """
        if env_ids is None:
            return self.step_async(actions)
        ids: list[Any] = [as_int(b) for b in env_ids] if np.iterable(env_ids) else [None]
        workers = [w for w, group in enumerate(self.groups) if group[0] in ids]
        ascending = [b for w in workers for b in self.groups[w]]
        if not ids or None in ids or sorted(ids) != ascending:
            raise ConfigError(
                f"env_ids must list whole groups, each environment once, as recv returns them; got {env_ids!r}. "
                f"The groups are {', '.join(f'{group[0]}-{group[-1]}' for group in self.groups)}."
            )
        rows = self._action_rows(actions, len(ids))
        if ids != ascending:
            order = np.argsort(ids)
            rows = rows[order] if isinstance(rows, np.ndarray) else [rows[i] for i in order]
        return self._pool.start_step(rows, workers)

    def recv(self, groups: int = 1, timeout: float | None = None) -> Ready:
        """The results of the first groups to finish their step, with their `env_ids`.

        Args:
            groups: how many groups to return. Where more are ready, the groups that were sent first come first.
            timeout: in seconds. After a `WaitTimeout` the results can be waited for again.

        >>> with VectorEnv("CartPole-v1", num_envs=4, workers=2) as envs:
        ...     observations, infos = envs.reset(seed=0)
        ...     envs.send([0, 1], env_ids=[2, 3])
        ...     envs.recv().env_ids.tolist()
        [2, 3]
        """
        results = self._pool.finish_step(whole_number("groups", groups), timeout)
        infos, ids = self._infos(results), results.columns
        if ids is None:
            ids = np.arange(self.num_envs)
        else:
            infos = _select(infos, ids)
        return Ready(results.observations, results.rewards, results.terminated, results.truncated, infos, ids)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every environment, or read an attribute. Wrappers are looked through."""
        return tuple(self._pool.each(partial(attributes.call, name, args, kwargs), range(self.num_envs)))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call`. Until `call_wait` has returned, nothing else may be started."""
        self._pool.check_idle()
        self._pool.start_each(partial(attributes.call, name, args, kwargs), range(self.num_envs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The results of `call_async`. After a `WaitTimeout` they can be waited for again."""
        return tuple(self._pool.finish_each(timeout))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute of every environment. As in Gymnasium, a callable one is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every environment: to one value, or each to its own from a list or a tuple."""
        self._pool.each(partial(attributes.put, name, self._for_each_env("values", values)), range(self.num_envs))

    def render(self) -> tuple[Any, ...]:
        """What each environment's `render` returns."""
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each environment's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment's generator."""
        return self.get_attr("np_random_seed")

    @property
    def copy(self) -> bool:
        """Whether observations are copied out of shared memory. As in Gymnasium, this may be set at any time."""
        return self._copy

    @copy.setter
    def copy(self, copy: bool) -> None:
        self._copy = flag("copy", copy)
        self._pool.set_copy(self._copy)

    @property
    def crops(self) -> dict[str, int]:
        """How many observations have been cropped so far, by field."""
        return dict(self._pool.crops)

    @property
    def envs(self) -> NoReturn:
        raise AttributeError("The environments live in worker processes. Reach them with call, get_attr and set_attr.")

    @property
    def closed(self) -> bool:
        """Whether `close` or a failure has ended the workers."""
        return not hasattr(self, "_pool") or bool(self._pool.closed_by)

    @closed.setter
    def closed(self, _: bool) -> None:
        """Gymnasium's `close` sets this, but a failure closes the environment too."""

    def close_extras(self, timeout: float | None = CLOSING_SECONDS, terminate: bool = False) -> None:
        """Environments get `timeout` seconds to close. With `terminate`, or in mid-step, they get about three."""
        self._pool.close(0 if flag("terminate", terminate or False) else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _for_each_env(self, name: str, values: Any) -> Sequence[Any]:
        if not isinstance(values, list | tuple):
            return [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ConfigError(f"{name} has {len(values)} entries for {self.num_envs} environments. Give one for each.")
        return values

    def _masked(self, mask: object) -> list[int]:
        if not (isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == (self.num_envs,)):
            raise ConfigError(f"reset_mask must be a bool array of shape ({self.num_envs},), got {describe(mask)}.")
        if not mask.any():
            raise ConfigError("reset_mask selects no environment. Call reset only if mask.any().")
        return np.flatnonzero(mask).tolist()

    def _action_rows(self, actions: Batch, count: int) -> np.ndarray | list[Any]:
        """A batch of `count` actions as an array or a list with an entry for each environment."""
        if type(actions) is not np.ndarray and is_tensor(actions):
            actions = as_numpy(actions)
        if self._actions_are_rows and type(actions) is np.ndarray and actions.ndim:
            rows: Any = actions
        elif self._actions_are_rows and isinstance(actions, Mapping | Set):  # whose keys would be taken for the actions
            raise SchemaError(f"got {describe(actions)}", "Give an array or a list, in the envs' order.", "action")
        elif isinstance(actions, tuple | Mapping | Jagged) and _has_buffers(actions):
            schema = self.schema["action"] or convert_space(self.single_action_space, "action", self._maxima)
            form = space_form(self.single_action_space)
            rows = list(map(form, plain_rows(as_field(schema), count, actions, Site("action", self._pool.crops))))
        else:
            try:
                rows = list(iterate(self.action_space, actions))
            except (TypeError, ValueError, LookupError, gymnasium.error.CustomSpaceError) as error:
                problem = f"got {describe(actions)}, which is no batch of this space ({error!r})"
                raise SchemaError(problem, "Give the form that action_space.sample() has.", "action") from error
        if len(rows) != count:
            raise SchemaError(f"got {len(rows)} for {count} environments", "Give one for each.", "action")
        return rows

    def _infos(self, results: StepResults) -> Info:
        infos: Info = {}
        if results.final_observations:
            finals, ended = self._no_finals.copy(), self._none_ended.copy()
            for column, observation in results.final_observations.items():
                finals[column], ended[column] = observation, True
            last = batch_infos({}, results.final_infos, self.num_envs, self._add_info) if results.final_infos else {}
            infos = {"final_obs": finals, "_final_obs": ended, "final_info": last, "_final_info": ended.copy()}
        return batch_infos(infos, results.infos, self.num_envs, self._add_info) if results.infos else infos


def _checked_mode(mode: object) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or (isinstance(mode, str) and mode.replace("_", "").lower() == known.value.lower()):
            return known
    raise ConfigError(f"autoreset_mode must be one of {[known.value for known in AutoresetMode]}, got {mode!r}.")


def _has_buffers(actions: Batch) -> bool:
    return any(isinstance(leaf, NamedArrayTuple | Jagged) for _, leaf in named_leaves(actions, stop=NamedArrayTuple))


def _select(infos: Info, rows: np.ndarray) -> Info:
    return {key: _select(value, rows) if isinstance(value, dict) else value[rows] for key, value in infos.items()}
