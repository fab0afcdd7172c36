"""Gymnasium's vector environment, over the samplers' workers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple, Self, Unpack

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
from rlbuffers.interop.arguments import flag
from rlbuffers.interop.vector.infos import batch_infos
from rlbuffers.interop.vector.observations import Observations
from rlbuffers.interop.vector.spaces import check_observation_mode, common_space, observation_spaces, warn_of_unused
from rlbuffers.interop.vector.team import CLOSING, Results, Team, TeamOptions, check_options
from rlbuffers.sampling.envs import attributes
from rlbuffers.sampling.schemas import checked_schema
from rlbuffers.schema import Schema, as_field
from rlbuffers.schema.field import Site, plain_rows
from rlbuffers.schema.space_forms import space_form
from rlbuffers.schema.spaces import check_paths, convert_space

StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class Ready(NamedTuple):
    """What `step` returns, for the environments `env_ids` only."""

    observations: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: dict[str, Any]
    env_ids: np.ndarray


class VectorEnv(gymnasium.vector.VectorEnv):
    """Returns what `SyncVectorEnv` would, from worker processes that each step a group of environments.

    Args:
        env_fns: a callable or a Gymnasium id for each environment, or a single one with `num_envs`.
        autoreset_mode, observation_mode: as in Gymnasium.
        copy: with False, observations are views of shared memory, which the next step or reset overwrites.
        padded: if any part of an observation varies in size, return the whole batch as a padded buffer [B, ...].
        schema, maxima: as for a sampler, with `observation` and `action` only. `padded` needs the maxima that the
            spaces lack. Without it they are optional, and enforced if given.
        workers: by default the cores that this process may use, less one from four up. Never more than `num_envs`.
            A simulator with one instance for each process, such as PyBullet's default client, needs `num_envs`.
        start_method, pin, timeout: as for a `CpuSampler`.
        context, shared_memory, daemon: `AsyncVectorEnv`'s. `context` is `start_method`; the others have no effect.
        max_concurrency, worker: `AsyncVectorEnv`'s. The first limits `workers`, and the second must be None.

    A failure in a reset or a step closes it, since the other environments are then in mid-step.
    """

    def __init__(
        self,
        env_fns: Any,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        copy: bool = True,
        padded: bool = False,
        schema: Mapping[str, Schema] | None = None,
        maxima: Mapping[str, Any] | None = None,
        observation_mode: Any = "same",
        start_method: str | None = None,
        context: str | None = None,
        shared_memory: bool = True,
        daemon: bool = True,
        max_concurrency: int | None = None,
        worker: None = None,
        **options: Unpack[TeamOptions],
    ) -> None:
        check_options(VectorEnv, options)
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
        if unknown := [name for name in given if name not in ("observation", "action")]:
            raise ConfigError(f"A vector environment's schema has only observation and action, got {unknown[0]!r}.")
        self._team = team = Team(
            env_fns, start_method=start_method or context, max_concurrency=max_concurrency, **options
        )
        self.env_fns, self.max_concurrency = team.factories, max_concurrency
        self.num_envs, self.groups, self.workers = team.count, tuple(team.groups), len(team.groups)
        self._no_finals, self._none_ended = np.empty(team.count, object), np.zeros(team.count, bool)
        with team.closing_on_failure():
            first, found = team.descriptions[0], [each.observation_space for each in team.descriptions]
            self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = first.render_mode
            self.observation_space, self.single_observation_space = observation_spaces(found, observation_mode)
            self.single_action_space = common_space("action_space", [each.action_space for each in team.descriptions])
            self.action_space = batch_space(self.single_action_space, self.num_envs)
            self._plain_actions = iterate.dispatch(type(self.action_space)) is iterate.dispatch(spaces.Box)
            check_paths(self._maxima, lambda name: [getattr(self, f"single_{name}_space")])
            warn_of_unused(self._maxima, [self.single_observation_space, self.single_action_space])
            space, declared = self.single_observation_space, given.get("observation")
            observations = Observations(space, declared, self._maxima, padded, self.num_envs)
            self.schema = {"observation": observations.schema, "action": given.get("action")}
            team.begin(observations, self.autoreset_mode.name, copy)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset every environment, or those of `options["reset_mask"]`. An int seeds environment i with `seed + i`.

        `seed` and `options` may also be lists, with an entry for each environment.
        """
        results = self._team.reset(self._reset_arguments(seed, options))
        return results.observations, self._infos(results)

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        """Start a `reset`. Until `reset_wait` has returned, nothing else may be started."""
        self._team.check_idle()
        self._team.start_reset(self._reset_arguments(seed, options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """The results of `reset_async`. After a `WaitTimeout` they can be waited for again."""
        results = self._team.finish_reset(timeout)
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
        seeds = [None if own is None else whole_number("A seed", own, 0) for own in self._one_each("seed", list(seed))]
        options = self._one_each("options", options)
        return {b: {"seed": seeds[b], "options": options[b]} for b in rows}

    def step(self, actions: Any) -> StepResult:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Start a step of every environment. The actions are copied."""
        self._team.send(self._one_by_one(actions, self.num_envs), self._team.everyone)

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """The results of `step_async`. After a `WaitTimeout` they can be waited for again."""
        results = self._team.receive(self.workers, timeout)
        return results.observations, results.rewards, results.terminated, results.truncated, self._infos(results)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Start a step of some whole `groups`, or of all environments. `actions` has a row for each of `env_ids`."""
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
        rows = self._one_by_one(actions, len(ids))
        if ids != ascending:
            order = np.argsort(ids)
            rows = rows[order] if isinstance(rows, np.ndarray) else [rows[i] for i in order]
        return self._team.send(rows, workers)

    def recv(self, groups: int = 1, timeout: float | None = None) -> Ready:
        """The results of the first `groups` groups to finish their step. Of several, those sent first come first."""
        results = self._team.receive(whole_number("groups", groups), timeout)
        infos, rows = self._infos(results), results.rows
        if rows is None:
            return Ready(*results[:4], infos, np.arange(self.num_envs))
        return Ready(*results[:4], _select(infos, rows), rows)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every environment, or read an attribute. Wrappers are looked through."""
        return tuple(self._team.each(partial(attributes.call, name, args, kwargs), range(self.num_envs)))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call`. Until `call_wait` has returned, nothing else may be started."""
        self._team.check_idle()
        self._team.start_each(partial(attributes.call, name, args, kwargs), range(self.num_envs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The results of `call_async`. After a `WaitTimeout` they can be waited for again."""
        return tuple(self._team.finish_each(timeout))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute of every environment. As in Gymnasium, a callable one is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every environment: to one value, or each to its own from a list or a tuple."""
        self._team.each(partial(attributes.put, name, self._one_each("values", values)), range(self.num_envs))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each environment's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property
    def copy(self) -> bool:
        """As in Gymnasium, it may be set at any time."""
        return self._copy

    @copy.setter
    def copy(self, copy: bool) -> None:
        self._copy = flag("copy", copy)
        self._team.set_copy(self._copy)

    @property
    def crops(self) -> dict[str, int]:
        """How many observations have been cropped so far, by field."""
        return dict(self._team.crops)

    @property
    def envs(self) -> Any:
        raise AttributeError("The environments live in worker processes. Reach them with call, get_attr and set_attr.")

    @property
    def closed(self) -> bool:
        return not hasattr(self, "_team") or bool(self._team.closed_by)

    @closed.setter
    def closed(self, _: bool) -> None:
        """Gymnasium's `close` sets this, but a failure closes the environment too."""

    def close_extras(self, timeout: float | None = CLOSING, terminate: bool = False) -> None:
        """Environments get `timeout` seconds to close. With `terminate`, or in mid-step, they get about three."""
        self._team.close(0 if flag("terminate", terminate or False) else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _one_each(self, name: str, values: Any) -> Sequence[Any]:
        if not isinstance(values, list | tuple):
            return [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ConfigError(f"{name} has {len(values)} entries for {self.num_envs} environments. Give one for each.")
        return values

    def _masked(self, mask: Any) -> list[int]:
        if not (isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == (self.num_envs,)):
            raise ConfigError(f"reset_mask must be a bool array of shape ({self.num_envs},), got {describe(mask)}.")
        if not mask.any():
            raise ConfigError("reset_mask selects no environment. Call reset only if mask.any().")
        return np.flatnonzero(mask).tolist()

    def _one_by_one(self, actions: Any, count: int) -> np.ndarray | list[Any]:
        """A batch of `count` actions as something that has one for each environment along its first axis."""
        if type(actions) is not np.ndarray and is_tensor(actions):
            actions = as_numpy(actions)
        if self._plain_actions and type(actions) is np.ndarray and actions.ndim:
            rows: Any = actions
        elif self._plain_actions and isinstance(actions, Mapping | Set):  # whose keys would be taken for the actions
            raise SchemaError(f"got {describe(actions)}", "Give an array or a list, in the envs' order.", "action")
        elif isinstance(actions, tuple | Mapping) and _has_buffers(actions):
            schema = self.schema["action"] or convert_space(self.single_action_space, "action", self._maxima)
            form = space_form(self.single_action_space)
            rows = list(map(form, plain_rows(as_field(schema), count, actions, Site("action", self._team.crops))))
        else:
            try:
                rows = list(iterate(self.action_space, actions))
            except (TypeError, ValueError, LookupError, gymnasium.error.CustomSpaceError) as error:
                problem = f"got {describe(actions)}, which is no batch of this space ({error!r})"
                raise SchemaError(problem, "Give the form that action_space.sample() has.", "action") from error
        if len(rows) != count:
            raise SchemaError(f"got {len(rows)} for {count} environments", "Give one for each.", "action")
        return rows

    def _infos(self, results: Results) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        if results.finals:
            finals, ended = self._no_finals.copy(), self._none_ended.copy()
            for b, observation in results.finals:
                finals[b], ended[b] = observation, True
            last = batch_infos({}, results.final_infos, self.num_envs, self._add_info) if results.final_infos else {}
            infos = {"final_obs": finals, "_final_obs": ended, "final_info": last, "_final_info": ended.copy()}
        return batch_infos(infos, results.infos, self.num_envs, self._add_info) if results.infos else infos


def _checked_mode(mode: Any) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or (isinstance(mode, str) and mode.replace("_", "").lower() == known.value.lower()):
            return known
    raise ConfigError(f"autoreset_mode must be one of {[known.value for known in AutoresetMode]}, got {mode!r}.")


def _has_buffers(actions: Any) -> bool:
    return any(isinstance(leaf, NamedArrayTuple) for _, leaf in named_leaves(actions, stop=NamedArrayTuple))


def _select(infos: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    return {key: _select(value, rows) if isinstance(value, dict) else value[rows] for key, value in infos.items()}
