"""One step of one vector environment, compiled for its columns of a storage."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.step import KEY_STRIDE
from rlbuffers.buffers.storage import Storage
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves, merge_axes
from rlbuffers.sampling.actor import batch_writer
from rlbuffers.sampling.envs import Observe
from rlbuffers.sampling.loop import Phase
from rlbuffers.sampling.pulse import Activity, Pulse
from rlbuffers.sampling.vector_source import Mode, VectorSource, info_row
from rlbuffers.schema import Array, Field, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.record import Record
from rlbuffers.schema.spaces import array_form, space_form

_NONE = np.zeros(0, np.int64)
_FLAG, _REWARD, _STORED_REWARD = Array((), "bool"), Array((), "float64"), Array((), "float32")


@dataclass
class Block:
    """A vector environment, its columns, and the running totals of their episodes."""

    source: VectorSource
    columns: range
    totals: np.ndarray = field(init=False)
    starts: np.ndarray = field(init=False)  # the step of the current rollout at which each episode began
    staggers: np.ndarray | None = None  # steps until each column's staggering cut, while any is to come
    resetting: np.ndarray = field(init=False)  # the columns whose next step is only a reset
    age: int = 0  # steps since all columns were reset, up to the start of this rollout
    used: int = 0  # rows of final observations
    # For each step that ended episodes: the step, and their columns, first steps, totals and staggering cuts.
    ends: list[tuple[int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.totals, self.starts = np.zeros(len(self.columns)), np.zeros(len(self.columns), np.int64)
        self.resetting = _NONE


class Observations:
    """Writes a block's batches of observations, or what `observe` makes of each row."""

    def __init__(self, block: Block, storage: Storage, observe: Observe | None, crops: Counter[str]) -> None:
        self._source, self._observe, self._start, self._B = block.source, observe, block.columns.start, storage.B
        kind, site = as_field(storage.schema["observation"]), Site("observation", crops)
        node = storage.rows.observation[:, self._start : block.columns.stop]
        self._write_batch = batch_writer(kind, node, len(block.columns), site)
        self._write_row = kind.writer(merge_axes(storage.rows.observation), site)
        self._write_final = kind.writer(storage.finals["observation"], site)
        self._plain = list(node) if type(kind) is Array and observe is None else None
        self._places = np.arange(len(block.columns))

    def writer(self) -> Callable[[int, Any, Any], None]:
        """`write(t, observations, infos)` for all columns."""
        write = self._write_batch
        if self._observe is None:
            return lambda t, observations, _: write(t, observations)
        return lambda t, observations, infos: self.write_some(t, self._places, observations, infos, False)

    def write_some(self, t: int, chosen: np.ndarray, observations: Any, infos: Any, compact: bool) -> None:
        """A `compact` batch has only the chosen rows."""
        if self._plain is not None and type(observations) is np.ndarray:
            rows, target = observations if compact else observations[chosen], self._plain[t]
            if rows.dtype == target.dtype and rows.shape[1:] == target.shape[1:] and len(rows) == len(chosen):
                target[chosen] = rows
                return
        pick, observe, first = self._source.pick, self._observe, t * self._B + self._start
        for place, i in enumerate(chosen.tolist()):
            try:
                observation = pick(observations, place if compact else i)
                if observe is not None:
                    (info := info_row(infos, place if compact else i)).pop("final_info", None)
                    observation = observe(observation, info)
                self._write_row(first + i, observation)
            except SchemaError as error:
                error.row = i
                raise

    def write_final(self, slot: int, infos: Any, i: int) -> None:
        """From the infos of same-step mode."""
        try:
            observation = self._source.final_observation(infos, i)
            if self._observe is not None:
                observation = self._observe(observation, _final_info(infos, i))
            self._write_final(slot, observation)
        except SchemaError as error:
            error.row = i
            raise


def compile_step(
    block: Block,
    storage: Storage,
    observe: Observe | None,
    clip_actions: bool,
    max_steps: int | None,
    crops: Counter[str],
    pulse: Pulse,
) -> Phase:
    """In next-step mode, a row that follows an end is no transition. It holds the final observation and state."""
    source, B, start, count = block.source, storage.B, block.columns.start, len(block.columns)
    columns = slice(start, start + count)
    rows, carry, totals, starts, ends = storage.rows[:, columns], storage.carry, block.totals, block.starts, block.ends
    same_step, lagging = source.mode is Mode.SAME_STEP, source.mode is Mode.NEXT_STEP
    env_step = pulse.marking(source.env.step, Activity.STEP, start)
    reset_some = pulse.marking(source.reset_some, Activity.RESET, start)
    read_actions = _action_reader(source.action_space, as_field(storage.schema["action"]), rows.action, clip_actions)
    observations = Observations(block, storage, observe, crops)
    write_observations, write_infos = observations.writer(), _info_writer(block, storage, crops)
    rewards, keys = np.zeros(count), carry.key[columns]
    write_rewards = native.array_writer(rewards[None], partial(_fit_rewards, count))
    tally = native.step_tally(rewards, totals, storage.rows.reward.reshape(-1), keys, int(KEY_STRIDE))
    write_terminated = batch_writer(_FLAG, rows.terminated, count, Site("terminated"))
    write_truncated = batch_writer(_FLAG, rows.truncated, count, Site("truncated"))
    terminated_at, truncated_at, first_at = list(rows.terminated), list(rows.truncated), list(rows.first)
    previous = leaves([carry.prev_action, carry.prev_reward])
    remember = native.row_copier(previous, leaves(merge_axes([storage.rows.action, storage.rows.reward])))
    blanks = leaves([storage.blanks["action"], np.zeros(1, np.float32)])
    remembered = [(leaf[columns], blank[0]) for leaf, blank in zip(previous, blanks, strict=True)]
    states = list(zip(leaves(rows.state), leaves(storage.blanks["state"]), strict=True))
    kept = ("state",) if same_step and not source.resets_partially else ("observation", "state")
    finals = leaves([storage.finals[name] for name in kept])
    latest = leaves([merge_axes(storage.rows[name]) for name in kept])
    first_slot, either = start * storage.T, np.logical_or

    def begin_anew(chosen: np.ndarray, t: int) -> None:
        for leaf, blank in remembered:
            leaf[chosen] = blank
        for leaf, blank in states:
            leaf[t, chosen] = blank
        totals[chosen], starts[chosen] = 0.0, t

    def step(t: int) -> None:
        try:
            result = env_step(read_actions(t))
            if not isinstance(result, tuple | list) or len(result) != 5:
                fix = "Return (observations, rewards, terminations, truncations, infos)."
                raise SchemaError(f"returned {describe(result)}", fix, "step")
            batch, reward, terminated, truncated, infos = result
            after, base = t + 1, t * B + start
            write_rewards(0, reward)
            write_terminated(t, terminated)
            write_truncated(t, truncated)
            write_observations(after, batch, infos)
            if (i := tally(base)) >= 0:
                _STORED_REWARD.assign(np.empty(count, np.float32), count, rewards, Site("reward"))  # which raises
            remember(start, base, count)
            ended = either(terminated_at[t], truncated_at[t], first_at[after]).nonzero()[0]
            if write_infos is not None:
                write_infos(t, infos, ended if same_step else _NONE)
            if block.age + after == max_steps:
                ends.append((t, np.arange(count), starts.copy(), totals.copy(), _NONE))
            if lagging:
                spend(t, ended, infos)
                return
            cut = _NONE if block.staggers is None else _count_down(block, first_at[after])
            if len(cut):
                truncated_at[t][cut] = first_at[after][cut] = True
                ended = first_at[after].nonzero()[0]
            if not len(ended):
                return
            slot = first_slot + block.used
            block.used += len(ended)
            if finals:
                native.gather([leaf[slot : slot + len(ended)] for leaf in finals], latest, ended + (base + B))
            ends.append((t, ended, starts[ended], totals[ended], cut))
            begin_anew(ended, after)
            if same_step:
                for place, i in enumerate(ended.tolist(), slot):
                    if not (len(cut) and i in cut):
                        observations.write_final(place, infos, i)
                ended = cut
            if len(ended):
                observations.write_some(after, ended, *reset_some(ended))
        except (Exception, SystemExit):
            with blame_block(block.columns):
                raise

    def spend(t: int, ended: np.ndarray, infos: Any) -> None:
        first, reset = first_at[t + 1], block.resetting
        if len(ended):
            if (len(reset) and first[reset].any()) or (type(infos) is dict and "final_obs" in infos):
                raise ConfigError(
                    "This vector environment says that it resets in the step after an end, but it does not. "
                    "Correct its metadata['autoreset_mode']."
                )
            ends.append((t, ended, starts[ended], totals[ended], _NONE))
            first.fill(False)
        if len(reset):
            begin_anew(reset, t + 1)
            first[reset] = True
            keys[reset] -= KEY_STRIDE  # a key counts real steps
        block.resetting = ended

    return step


def _count_down(block: Block, ended: np.ndarray) -> np.ndarray:
    """The columns whose stagger runs out in mid-episode."""
    assert block.staggers is not None
    due = (block.staggers == 1) & ~ended
    block.staggers = np.maximum(block.staggers - 1, 0) if block.staggers.max() > 1 else None
    return due.nonzero()[0]


def _fit_rewards(count: int, rewards: Any) -> np.ndarray:
    if type(rewards) is np.ndarray and rewards.shape == (count,) and rewards.dtype.char in "fi":
        return rewards.astype(np.float64)
    _REWARD.assign(fitted := np.empty(count), count, rewards, Site("reward"))
    return fitted


def _final_info(infos: Any, i: int) -> dict[Any, Any]:
    return info_row(infos, i, ("final_info",)).get("final_info") or {}


def _info_writer(block: Block, storage: Storage, crops: Counter[str]) -> Callable[[int, Any, np.ndarray], None] | None:
    """Compile `write(t, infos, columns whose own is in final_info)`."""
    if not leaves(storage.rows.env_info):
        return None
    if block.source.loses_final_info:
        raise ConfigError(
            "In same-step mode ale-py returns no info for an episode's last step, so env_info would be wrong there. "
            "Leave its autoreset_mode at next-step, which costs nothing here."
        )
    kind, site = as_field(storage.schema["env_info"]), Site("env_info", crops, lenient=True)
    start, count = block.columns.start, len(block.columns)
    write_row = kind.writer(merge_axes(storage.rows.env_info), site)
    write_batch = batch_writer(kind, storage.rows.env_info[:, start : start + count], count, site)
    keys = kind.keys if isinstance(kind, Record) else None
    plain = isinstance(kind, Record) and all(type(member) is Array for member in kind.fields)

    def is_whole(infos: Any) -> bool:
        return type(infos) is dict and all(
            np.ndim(infos.get(key, 0)) and infos.get(f"_{key}", np.True_).all() for key in keys or ()
        )

    def write(t: int, infos: Any, final: np.ndarray) -> None:
        if plain and not len(final) and is_whole(infos):
            write_batch(t, infos)
            return
        in_final, skipped = set(final.tolist()), set(block.resetting.tolist())
        for i in range(count):
            try:
                if i not in skipped:
                    info = _final_info(infos, i) if i in in_final else info_row(infos, i, keys)
                    write_row(t * storage.B + start + i, info)
            except SchemaError as error:
                error.row = i
                raise

    return write


def _action_reader(space: Any, kind: Field, node: Any, clip: bool) -> Callable[[int], Any]:
    """Compile the environment's own copy of a step's actions, batched as Gymnasium batches `space`."""
    parts = getattr(space, "spaces", None)
    if type(kind) is Array:
        steps, form = list(node), array_form(space, clip)
        if clip or getattr(space, "dtype", kind.dtype) != kind.dtype:
            return lambda t: form(steps[t].copy())
        return lambda t: steps[t].copy()
    if isinstance(kind, Record) and parts is not None and not isinstance(space, sys.modules["gymnasium"].spaces.OneOf):
        spaces = parts if isinstance(parts, Mapping) else dict(zip(kind.keys, parts, strict=False))
        members = zip(kind.keys, kind.fields, node, strict=True)
        readers = [_action_reader(spaces.get(key), member, child, clip) for key, member, child in members]
        return lambda t: kind.join([read(t) for read in readers])
    if node is None:
        return lambda _: None
    one, places = space_form(space, clip), range(leaves(node)[0].shape[1])
    return lambda t: tuple(one(kind.read(node[t, i])) for i in places)


@contextlib.contextmanager
def blame_block(columns: range) -> Iterator[None]:
    """Name the environment in whatever is raised, or all those of the block if it is not known which."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, SchemaError) and error.row is not None and error.row < len(columns):
            error.env = columns[error.row]
        else:
            error.add_note(f"Raised in the vector environment of envs {columns[0]} to {columns[-1]}.")
        raise
