"""One step of one vector environment, compiled for its columns of a storage."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.rollout import End
from rlbuffers.buffers.step import KEY_STRIDE
from rlbuffers.buffers.storage import Storage
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves, merge_axes
from rlbuffers.sampling.actor import batch_writer
from rlbuffers.sampling.envs.group import EnvGroup, Observe
from rlbuffers.sampling.loop import Phase
from rlbuffers.sampling.vector.infos import truncation_watch
from rlbuffers.sampling.vector.source import Mode, VectorSource, info_row
from rlbuffers.sampling.workers.pulse import Activity, Pulse
from rlbuffers.schema import Array, Field, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.record import Record
from rlbuffers.schema.space_forms import array_form, space_form

_STRIDE, _OBJECT = int(KEY_STRIDE), np.dtype(object)
_FLAG, _REWARD, _STORED_REWARD = Array((), "bool"), Array((), "float64"), Array((), "float32")


@dataclass
class Block:
    """A vector environment, its columns, and the running totals of their episodes."""

    source: VectorSource
    columns: range
    totals: np.ndarray = field(init=False)
    starts: list[int] = field(init=False)  # the step of the current rollout at which each episode began
    staggers: np.ndarray | None = None  # steps until each column's staggering cut, while any is to come
    resetting: Sequence[int] = ()  # the columns whose next step is only a reset
    age: int = 0  # steps since all columns were reset, up to the start of this rollout
    ends: list[End] = field(default_factory=list)
    limited: list[End] = field(default_factory=list)  # apart, since they take no row of final observations

    def __post_init__(self) -> None:
        self.totals, self.starts = np.zeros(len(self.columns)), [0] * len(self.columns)


class Observations:
    """Writes a block's batches of observations, or what `observe` makes of each row."""

    def __init__(self, block: Block, storage: Storage, observe: Observe | None, crops: Counter[str]) -> None:
        self._source, self._observe, self._start, self._B = block.source, observe, block.columns.start, storage.B
        kind, site = as_field(storage.schema["observation"]), Site("observation", crops)
        node = storage.rows.observation[:, self._start : block.columns.stop]
        self._write_batch = batch_writer(kind, node, len(block.columns), site)
        self._write_row = kind.writer(merge_axes(storage.rows.observation), site)
        self._write_final = kind.writer(storage.finals["observation"], site)
        self._places = range(len(block.columns))

    def writer(self) -> Callable[[int, Any, Any], None]:
        """`write(t, observations, infos)` for all columns."""
        write = self._write_batch
        if self._observe is None:
            return lambda t, observations, _: write(t, observations)
        return lambda t, observations, infos: self.write_some(t, self._places, observations, infos, False)

    def write_some(self, t: int, chosen: Sequence[int], observations: Any, infos: Any, compact: bool) -> None:
        """A `compact` batch has only the chosen rows."""
        pick, observe, first = self._source.pick, self._observe, t * self._B + self._start
        for place, i in enumerate(chosen):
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
    reads_infos = observe is not None or leaves(rows.env_info)
    env_step = pulse.marking(source.exact_step if reads_infos else source.env.step, Activity.STEP, start)
    reset_some = pulse.marking(source.reset_some, Activity.RESET, start)
    read_actions = _action_reader(source.action_space, as_field(storage.schema["action"]), rows.action, clip_actions)
    observations = Observations(block, storage, observe, crops)
    write_observations, write_infos = observations.writer(), _info_writer(block, storage, crops)
    rewards, keys = np.zeros(count), carry.key[columns]
    write_rewards = native.array_writer(rewards[None], partial(_fit_rewards, count))
    tally = native.step_tally(rewards, totals, storage.rows.reward.reshape(-1), keys, _STRIDE)
    write_terminated = batch_writer(_FLAG, rows.terminated, count, Site("terminated"))
    write_truncated = batch_writer(_FLAG, rows.truncated, count, Site("truncated"))
    terminated_at, truncated_at, first_at = list(rows.terminated), list(rows.truncated), list(rows.first)
    previous = leaves([carry.prev_action, carry.prev_reward])
    remember = native.row_copier(previous, leaves(merge_axes([storage.rows.action, storage.rows.reward])))
    forget_step, forget_state = EnvGroup.forgetters(storage)
    kept = ("state",) if same_step and not source.resets_partially else ("observation", "state")
    keep = native.row_copier(
        leaves([storage.finals[name] for name in kept]), leaves([merge_axes(storage.rows[name]) for name in kept])
    )
    first_slot, either, stateful = start * storage.T, np.logical_or, bool(leaves(rows.state))
    total_at: Any = totals.data
    key_at: Any = keys.data
    is_first: Any = storage.rows.first.reshape(-1).data

    # Ends are few, and a loop over them costs less than indexing with an array.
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
            ended = either(terminated_at[t], truncated_at[t], first_at[after]).nonzero()[0].tolist()
            if write_infos is not None:
                write_infos(t, infos, ended if same_step else ())
            if block.age + after == max_steps:  # only an evaluation has any, and it reads no final observation
                block.limited.extend((t, start + i, first_slot, max_steps, total_at[i], True) for i in range(count))
            if lagging:
                spend(t, ended, infos)
                return
            cut: Sequence[int] = ()
            if block.staggers is not None and (cut := _count_down(block, first_at[after])):
                truncated_at[t][cut] = first_at[after][cut] = True
                ended = sorted([*ended, *cut])
            if not ended:
                return
            slot, following = first_slot + len(ends), base + B
            for i in ended:
                keep(slot, following + i, 1)
                if same_step and i not in cut:
                    observations.write_final(slot, infos, i)
                ends.append((t, start + i, slot, after - starts[i], total_at[i], i not in cut))
                total_at[i], starts[i] = 0.0, after
                forget_step(start + i, 0, 1)
                if stateful:
                    forget_state(following + i, 0, 1)
                slot += 1
            if chosen := cut if same_step else ended:
                observations.write_some(after, chosen, *reset_some(chosen))
        except (Exception, SystemExit):
            with blame_block(block.columns):
                raise

    def spend(t: int, ended: list[int], infos: Any) -> None:
        after, following = t + 1, (t + 1) * B + start
        if ended and type(infos) is dict and "final_obs" in infos:
            raise _not_next_step()
        for i in block.resetting:
            if is_first[following + i]:
                raise _not_next_step()
            total_at[i], starts[i], is_first[following + i] = 0.0, after, True
            key_at[i] = (key_at[i] - _STRIDE + 2**63) % 2**64 - 2**63  # a key counts real steps
            forget_step(start + i, 0, 1)
            if stateful:
                forget_state(following + i, 0, 1)
        for i in ended:
            ends.append((t, start + i, first_slot, after - starts[i], total_at[i], True))
            is_first[following + i] = False
        block.resetting = ended

    return step


def _not_next_step() -> ConfigError:
    return ConfigError(
        "This vector environment says that it resets in the step after an end, but it does not. "
        "Correct its metadata['autoreset_mode']."
    )


def _count_down(block: Block, ended: np.ndarray) -> list[int]:
    """The columns whose stagger runs out in mid-episode."""
    assert block.staggers is not None
    due = (block.staggers == 1) & ~ended
    block.staggers = np.maximum(block.staggers - 1, 0) if block.staggers.max() > 1 else None
    return due.nonzero()[0].tolist()


def _fit_rewards(count: int, rewards: Any) -> np.ndarray:
    if type(rewards) is np.ndarray and rewards.shape == (count,) and rewards.dtype.char in "fi":
        return rewards.astype(np.float64)
    _REWARD.assign(fitted := np.empty(count), count, rewards, Site("reward"))
    return fitted


def _final_info(infos: Any, i: int) -> dict[Any, Any]:
    return info_row(infos, i, ("final_info",)).get("final_info") or {}


def _info_writer(
    block: Block, storage: Storage, crops: Counter[str]
) -> Callable[[int, Any, Sequence[int]], None] | None:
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
    watch = None if block.source.has_exact_infos else truncation_watch(kind, storage.rows.env_info)

    def is_whole(infos: Any) -> bool:
        return type(infos) is dict and all(
            np.ndim(column := infos.get(key, 0))
            and getattr(column, "dtype", None) is not _OBJECT
            and infos.get(f"_{key}", np.True_).all()
            for key in keys or ()
        )

    def write(t: int, infos: Any, final: Sequence[int]) -> None:
        if watch is not None:
            watch(infos)
        if plain and not final and is_whole(infos):
            write_batch(t, infos)
            return
        in_final, skipped = set(final), set(block.resetting)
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
