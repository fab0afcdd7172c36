"""Checking rollouts, vector steps and episodes, and bringing them to one form: a `StepBatch`."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.rollout import Rollout
from rlbuffers.buffers.storage import Storage, samples_schema
from rlbuffers.buffers.turns import TURN, has_turns
from rlbuffers.core.arraytuple import NamedArrayTuple
from rlbuffers.core.errors import SchemaError, warn
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, Columns, leaves, merge_axes, tree_map
from rlbuffers.replay.episodes.autoreset import AutoresetWatch
from rlbuffers.replay.episodes.frame_stacks import FrameStacks
from rlbuffers.replay.episodes.steps import FIRST, REWARD, TERMINATED, TRUNCATED
from rlbuffers.replay.storage.jagged import mark_unequal
from rlbuffers.replay.storage.validate import Validator
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.field import Field, Schema, Site
from rlbuffers.schema.record import Record, as_field

FLAGS = ("terminated", "truncated", "first")
_BOOL = np.dtype(bool)
_INFOS = ("env_info", "policy_info")
_RESERVED = ("next_observation", "source", "priorities", "timeout", "successor_unknown")


@dataclass(slots=True)
class StepBatch:
    """Steps [T, B], as columns [T * B, ...]."""

    T: int
    B: int
    observations: Columns
    next_observations: Columns
    steps: Columns  # every other field, then reward, terminated, truncated, and where episodes are known to start
    successor_unknown: np.ndarray | None = None  # bool: the steps whose next observation is a placeholder


class _RolloutColumns(NamedTuple):
    """A rollout's columns [T * B, ...], where the row after each observation is its next observation."""

    observations: Columns
    next_observations: Columns
    steps: Columns


def stored_schema(schema: Schema) -> dict[str, Schema]:
    """What a `Replay` keeps of a step: the observation first, and the reward and the flags last."""
    if not isinstance(schema, Mapping) or any(schema.get(name) is None for name in ("observation", "action")):
        came = f"the keys {list(schema)}" if isinstance(schema, Mapping) else describe(schema)
        raise SchemaError(f"got {came}", "Give a dict with observation and action, such as sampler.schema.", "schema")
    if clash := [name for name in schema if name in _RESERVED or not isinstance(name, str)]:
        raise SchemaError("is a name that a Replay uses itself", "Leave it out, or rename the field.", str(clash[0]))
    reward, flag = schema.get("reward") or Array((), "float32"), Array((), "bool")
    if type(reward) is not Array or reward.dtype not in (np.float32, np.float64):
        raise SchemaError(f"got {reward!r}", "Give an Array of float32 or float64, or leave it out.", "reward")
    if wrong := [name for name in FLAGS if schema.get(name, flag) != flag]:
        raise SchemaError(f"got {schema[wrong[0]]!r}", "Leave it out: it is always one bool a step.", wrong[0])
    rest = {name: part for name, part in schema.items() if name not in ("reward", *FLAGS)}
    return {"observation": None, "action": None, **rest, "reward": reward, **dict.fromkeys(FLAGS, flag)}


class StepValidator:
    """Makes a `StepBatch` from each kind of input. It refuses what does not fit, and copies only what it must."""

    def __init__(self, schema: dict[str, Schema], stacks: FrameStacks, site: Site) -> None:
        self._stacks, self._watch, self._site = stacks, AutoresetWatch(), site
        self.checks_rewards = True  # until a reward that is not finite has been warned of
        self._validators = {name: Validator(as_field(part, name), site.child(name)) for name, part in schema.items()}
        self._observation = self._validators.pop("observation")
        self._next_observation = Validator(self._observation.field, site.child("next_observation"))
        self._successor_unknown = Validator(Array((), "bool"), site.child("successor_unknown"))
        layouts = {name: validator.field.layout(Site()) for name, validator in self._validators.items()}
        self._empty = {name for name, layout in layouts.items() if not leaves(layout)}
        self._optional = {
            name for name, validator in self._validators.items() if getattr(validator.field, "optional", False)
        }
        self._names = set(self._validators)
        self._converters = [(name, validator.columns) for name, validator in self._validators.items()]
        # A sampler reuses its memory, so views of that memory are made once.
        self._views: weakref.WeakKeyDictionary[Storage, _RolloutColumns | None] = weakref.WeakKeyDictionary()

    def vector_step(self, observation: ArrayTree, successor: ArrayTree, fields: dict[str, ArrayTree]) -> StepBatch:
        reward, fix = fields["reward"], "Give [B] of each, with a row for each environment, even if B is 1."
        count = len(reward) if type(reward) is np.ndarray and reward.ndim else self._count(reward, fix)
        observations = self._observation.columns(observation, count)
        successors, absent = self._with_absent(self._next_observation, successor, count)
        unknown = self._unknown(fields, count) if "successor_unknown" in fields else None
        batch = self._batch(1, count, observations, successors, self._step_columns(1, count, fields), None, unknown)
        if absent:
            _check_ended(absent, batch.steps)
        if self._watch.active:
            self._watch.check(observations, batch.next_observations, batch.steps[TERMINATED] | batch.steps[TRUNCATED])
        return batch

    def _check_whole_games(self) -> None:
        """For a rollout of a turn-based game, whose rows are not a player's transitions."""
        fix = (
            "For each player's own transitions, make the Replay with sampler.agent_schema, and extend it so: "
            "for source, steps in rollout.agents.streams(): replay.extend(steps, source=source)."
        )
        if getattr(self._observation.field, "keys", None) != TURN:
            raise SchemaError("is a turn-based game's, which holds `values` and `player`", fix, "observation")
        self._site.warn_once(
            "turns",
            f"This rollout is of a turn-based game, so each successor is the next mover's observation, and each "
            f"reward is the sum over the players. {fix}",
        )

    def rollout(self, rollout: Rollout, extra: dict[str, ArrayTree], rows: np.ndarray | None = None) -> StepBatch:
        """A rollout's steps; or as one stream, only its `rows`, which are numbered t * B + b."""
        storage = rollout._storage_without_ends() if type(rollout) is Rollout and not extra and rows is None else None
        if storage is not None:
            try:
                views = self._views[storage]
            except KeyError:
                views = self._views[storage] = self._views_of(storage)
            if views is not None and (not self.checks_rewards or native.all_finite(views.steps[REWARD])):
                return self._batch(storage.T, storage.B, views.observations, views.next_observations, list(views.steps))
        samples = rollout.samples
        T, B = samples.reward.shape[:2]
        if isinstance(rollout, Rollout) and has_turns(samples):
            self._check_whole_games()
        if self.checks_rewards and isinstance(rollout, Rollout) and rollout._has_bad_reward():
            self.checks_rewards = False  # its sampler has warned
        fields = {
            name: merge_axes(_declared_info(samples[name], validator.field) if name in _INFOS else samples[name])
            for name, validator in self._validators.items()
            if name in samples and name not in self._empty
        }
        for name, value in extra.items():
            if any(tuple(getattr(leaf, "shape", ())[:2]) != (T, B) for leaf in leaves(value)):
                raise SchemaError(f"got {describe(value)}", f"Give arrays that begin with {(T, B)}.", name)
            fields[name] = merge_axes(value)
        fields["observation"], fields["next_observation"] = merge_axes(
            [samples.observation, rollout.next_observation()]
        )
        if (lost := getattr(rollout, "__dict__", {}).get("lost")) is not None:  # reading it would make it
            loses_finals = getattr(rollout, "_loses_finals", False)
            fields.setdefault("successor_unknown", merge_axes(lost | (samples.terminated & loses_finals)))
        if rows is not None:
            fields, T, B = tree_map(lambda column: column[rows], fields), len(rows), 1
        observations = self._observation.columns(fields.pop("observation"), T * B)
        successors = self._next_observation.columns(fields.pop("next_observation"), T * B)
        unknown = self._unknown(fields, T * B)
        return self._batch(T, B, observations, successors, self._step_columns(T, B, fields), None, unknown)

    def _unknown(self, fields: dict[str, ArrayTree], count: int) -> np.ndarray | None:
        """Take `successor_unknown` out of `fields`. The result is bool [count], or None if every successor is known."""
        if (given := fields.pop("successor_unknown", None)) is None:
            return None
        (unknown,) = self._successor_unknown.columns(given, count)
        return unknown if unknown.any() else None

    def _views_of(self, storage: Storage) -> _RolloutColumns | None:
        """The columns as views of a sampler's memory, or None if any field has to be converted or checked."""
        sampled = samples_schema(storage.schema)
        validators = {"observation": self._observation, **self._validators}
        names = [name for name in validators if name not in self._empty]
        if not all(_same_fixed_arrays(validators[name].field, as_field(sampled.get(name))) for name in names):
            return None
        observations, *steps = (merge_axes(storage.samples[name]) for name in names)
        next_observations = merge_axes(storage.rows.observation[1:])
        return _RolloutColumns(leaves(observations), leaves(next_observations), leaves(steps))

    def rows(self, rows: ArrayTree, extra: dict[str, ArrayTree]) -> StepBatch:
        """Consecutive steps of one stream."""
        fields = {**_as_columns(rows), **extra}
        for name in ("observation", "next_observation", "reward"):
            if name not in fields:
                raise SchemaError(f"is missing; the keys that came are {list(fields)}", "Supply it.", name)
        count = self._count(fields["reward"], "Give a rollout, or one stream's steps with one leading axis.")
        observations = self._observation.columns(fields.pop("observation"), count)
        successors, absent = self._with_absent(self._next_observation, fields.pop("next_observation"), count)
        unknown = self._unknown(fields, count)
        steps, jumps = self._step_columns(count, 1, fields), np.zeros(count, bool)
        if absent:
            _check_ended(absent, steps, unknown)
        for observation, successor in zip(observations, successors, strict=True):
            mark_unequal(jumps[1:], observation[1:], successor[:-1])
        return self._batch(count, 1, observations, successors, steps, jumps, unknown)

    def episode(
        self, observations: ArrayTree, terminated: bool, truncated: bool | None, unknown: bool, fields: dict[str, Any]
    ) -> StepBatch:
        """If the last step's successor is `unknown`, the `observations` lack the final one."""
        count = self._count(fields["reward"], "Give a reward for each step.")
        if not count or (given := self._observation.count(observations)) != count + (not unknown):
            problem = f"got {given} for {count} steps" if count else "got an episode of no steps"
            fix = "Give one for each step, and then the final one; or leave that out, with successor_unknown=True."
            raise SchemaError(problem, fix, "observations")
        flag, (terminals, truncations) = Array((), bool), np.zeros((2, count), bool)
        terminals[-1] = flag.fit(terminated, Site("terminated"))
        truncations[-1] = flag.fit(False if truncated is None else truncated, Site("truncated")) or not terminals[-1]
        columns, absent = self._with_absent(self._observation, observations, given)
        if absent and absent[0] < count:
            raise SchemaError("got None", "Only the final observation may be None.", "observations", absent[0])
        fields = {**fields, "terminated": terminals, "truncated": truncations}
        steps = self._step_columns(count, 1, fields)
        if not unknown:
            return self._batch(count, 1, [c[:-1] for c in columns], [c[1:] for c in columns], steps)
        following = np.minimum(np.arange(count) + 1, count - 1)
        return self._batch(count, 1, columns, [c[following] for c in columns], steps, None, terminals | truncations)

    def _with_absent(self, validator: Validator, batch: ArrayTree, count: int) -> tuple[Columns, list[int]]:
        """The columns of observations among which a final one may be None, and the rows of those, which are empty."""
        if type(batch) is np.ndarray and not batch.dtype.hasobject:
            return validator.columns(batch, count), []
        rows = [None] * count if batch is None else batch
        may_lack = validator.field.is_rows(rows) and len(rows) == count and not hasattr(validator.field, "optional")
        if not (absent := [row for row, value in enumerate(rows) if value is None] if may_lack else []):
            return validator.columns(batch, count), []
        if self._stacks.axes:
            fix = "With frame_stack, give the true final observation."
            raise SchemaError("got None", fix, "next_observation", absent[0])
        return validator.rows_or_empty(list(rows)), absent

    def _count(self, reward: ArrayTree, fix: str) -> int:
        try:
            return self._validators["reward"].count(reward)
        except SchemaError as error:
            raise SchemaError(error.problem, fix, error.path) from None

    def _step_columns(self, T: int, B: int, fields: dict[str, ArrayTree]) -> Columns:
        """The columns [T * B, ...] of every field but the observation, in the schema's order."""
        count, steps = T * B, []
        if not self._names.issuperset(fields):
            unknown = next(name for name in fields if name not in self._validators)
            raise SchemaError(f"is not in the schema, which has {list(self._validators)}", "Declare it.", str(unknown))
        for name, convert in self._converters:
            if (value := fields.get(name)) is not None:
                steps += convert(value, count)
            elif name == "first":
                steps.append(np.zeros(count, _BOOL))
            elif name in self._optional and name not in self._empty:
                steps += convert(None, count)
            elif name not in self._empty:
                raise SchemaError("is missing", f"Give it as {name}=, or leave it out of the schema.", name)
        if self.checks_rewards and not native.all_finite(steps[REWARD]):
            self._warn_of_bad_reward(steps[REWARD], B)
        return steps

    def _batch(
        self,
        T: int,
        B: int,
        observations: Columns,
        successors: Columns,
        steps: Columns,
        jumps: np.ndarray | None = None,
        unknown: np.ndarray | None = None,
    ) -> StepBatch:
        """Mark where episodes start. `jumps` [T * B] are steps whose observation does not follow from the last step,
        and a step whose successor is `unknown` ends its episode."""
        if self._stacks.axes:
            self._stacks.check_shift(observations, successors, unknown)
        if unknown is not None:
            steps[TRUNCATED] = steps[TRUNCATED] | (unknown & ~steps[TERMINATED])
        if T > 1:
            starts = steps[FIRST] = steps[FIRST].copy() if jumps is None else steps[FIRST] | jumps
            steps[TRUNCATED] = steps[TRUNCATED].copy()
            steps[TRUNCATED][:-B] |= starts[B:] & ~steps[TERMINATED][:-B]
            starts[B:] |= (steps[TERMINATED] | steps[TRUNCATED])[:-B]
        return StepBatch(T, B, observations, successors, steps, unknown)

    def _warn_of_bad_reward(self, rewards: np.ndarray, B: int) -> None:
        self.checks_rewards, place = False, tuple(np.argwhere(~np.isfinite(rewards))[0])
        step, env = divmod(int(place[0]), B)
        warn(
            f"The reward of env {env} at step {step} of this write is {rewards[place]}. It is stored, and spoils "
            "every return that includes it. Correct it in the environment, or replace it first, as np.nan_to_num does."
        )


def _check_ended(absent: list[int], steps: Columns, unknown: np.ndarray | None = None) -> None:
    """Refuse a next observation of None, unless its step ended an episode."""
    for row in absent:
        if not (steps[TERMINATED][row] or steps[TRUNCATED][row] or (unknown is not None and unknown[row])):
            fix = "Give the observation. It may be None only where the step is terminated or truncated."
            raise SchemaError("got None", fix, "next_observation", row)


def _declared_info(node: ArrayTree, field: Field) -> ArrayTree:
    """A rollout's info, less the keys that `field` lacks. Missing keys are reported by the validator."""
    if not (isinstance(field, Record) and isinstance(node, NamedArrayTuple)) or field.positional:
        return node
    members = zip(field.keys, field.names, field.fields, strict=True)
    return {key: _declared_info(node[name], member) for key, name, member in members if name in node}


def _same_fixed_arrays(stored: Field, sampled: Field) -> bool:
    """Whether two fields are the same plain arrays in the same order, so that every value of one fits the other."""
    if isinstance(stored, Record) and isinstance(sampled, Record):
        return stored.keys == sampled.keys and all(map(_same_fixed_arrays, stored.fields, sampled.fields))
    return type(stored) is Array and stored == sampled


def _as_columns(rows: ArrayTree) -> Mapping[str, Any]:
    if isinstance(rows, NamedArrayTuple):
        return rows._asdict()
    if isinstance(rows, Mapping):
        return rows
    if not isinstance(rows, list | tuple) or not all(isinstance(row, Mapping) for row in rows):
        raise SchemaError(f"got {describe(rows)}", "Give a rollout, a dict of columns, or a list of dicts.", "rows")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name, False if name == "first" else None) for row in rows] for name in names}
