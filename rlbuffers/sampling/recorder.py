"""Writing what the environments return into a rollout's storage, and keeping count of their episodes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.step import KEY_STRIDE
from rlbuffers.buffers.storage import Storage, step_at
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves, merge_axes
from rlbuffers.envs.results import STORED_REWARD, checked_flag, fitted_reward
from rlbuffers.envs.source import EnvSource
from rlbuffers.sampling import actions
from rlbuffers.sampling.policy.actor import batch_writer
from rlbuffers.schema import Array, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import Spans, blank, rewinder, spans_in

_FLAG = Array((), "bool")


class Episodes:
    """The running episodes of one source's columns. Kernels hold these arrays, so they change only in place."""

    def __init__(self, count: int, reward_shape: tuple[int, ...]) -> None:
        self.totals = np.zeros((count, *reward_shape))
        self.lengths = np.zeros(count, np.int64)
        self.resetting = np.zeros(count, bool)  # where columns lag, whether the next step is only a reset
        self.ends: list[Any] = []  # of this rollout, each in the form of `End`

    def resume(self, i: int, length: int, total_reward: float | list[float]) -> None:
        """Column `i` is that far into its episode."""
        self.lengths[i], self.totals[i], self.resetting[i] = length, total_reward, False


class StorageRecorder:
    """The `BatchRecorder` for one source's columns of one storage. Each writer is compiled when it is first used."""

    def __init__(
        self,
        storage: Storage,
        source: EnvSource,
        episodes: Episodes,
        clip_actions: bool,
        crops: Counter[str],
        whole_episodes: bool = False,
    ) -> None:
        self.ends, self.length = episodes.ends, storage.T
        # With whole episodes there is no backlog, and any vector environment's episode may be cut.
        self._finals_in_next_row = source.finals_in_next_row or (whole_episodes and source.steps_together)
        self.schema, self._storage, self._source, self._episodes = storage.schema, storage, source, episodes
        self._clip_actions, self._crops, self._count = clip_actions, crops, len(source.columns)
        self.first_row, self.rows_per_step, self.observation_lead = source.columns.start, storage.B, storage.B
        self._columns = slice(source.columns.start, source.columns.stop)
        self._own = storage.rows[:, self._columns]
        self._rewards = np.zeros_like(episodes.totals)  # of the current step, as the episodes' totals need them
        self._finals_written = 0  # in the current step
        self._ended: Sequence[int] = ()

    # Actions.

    def action_reader(self, spaces: Sequence[Any], playing: list[int] | None) -> actions.ActionReader:
        field, stored = as_field(self.schema["action"]), self._storage.rows.action
        return actions.for_single_envs(spaces, field, stored, self._source.columns, self._clip_actions, playing)

    def batch_action_reader(self, space: Any) -> actions.ActionReader:
        return actions.for_vector_env(space, as_field(self.schema["action"]), self._own.action, self._clip_actions)

    # One environment's results.

    @cached_property
    def write_observation(self) -> native.Writer:
        return self._row_writer("observation", merge_axes(self._storage.rows.observation))

    @cached_property
    def write_reward(self) -> native.Writer:
        return native.array_writer(self._rewards, partial(fitted_reward, self._rewards.shape[1:]))

    @cached_property
    def write_info(self) -> native.Writer | None:
        infos = self._storage.rows.env_info
        return self._row_writer("env_info", merge_axes(infos)) if leaves(infos) else None

    def write_last_info(self, row: int, info: Any) -> None:
        if self.write_info is not None:
            self.write_info(row, info)

    def write_end(self, row: int, observation: Any, terminated: Any, truncated: Any) -> None:
        self._write_final(self._next_final_row + self._finals_written, observation)
        self._finals_written += 1
        if type(terminated) is not bool or terminated:
            self._write_flags[0](row, terminated or False)
        if type(truncated) is not bool or truncated:
            self._write_flags[1](row, truncated or False)

    def write_reset_info(self, row: int, info: Any) -> None:
        """A rollout does not keep it."""

    @property
    def _next_final_row(self) -> int:
        """Each source has room for its columns to end at every step, and fills it from the front."""
        return self.first_row * self._storage.T + len(self._episodes.ends)

    @cached_property
    def _write_final(self) -> native.Writer:
        return self._last_observation_writer(self._storage.finals["observation"])

    @cached_property
    def write_last_observation(self) -> native.Writer:
        return self._last_observation_writer(merge_axes(self._storage.rows.observation))

    def _last_observation_writer(self, node: Any) -> native.Writer:
        write, empty = (
            self._row_writer("observation", node),
            blank(as_field(self.schema["observation"]).layout(Site()), 1),
        )
        write_empty = native.row_copier(leaves(node), leaves(empty))

        def write_last(row: int, observation: Any) -> None:
            try:
                write(row, observation)
            except SchemaError:
                if observation is not None:  # which stands for an empty row
                    raise
                write_empty(row, 0, 1)

        return write_last

    @cached_property
    def _write_flags(self) -> list[native.Writer]:
        rows = self._storage.rows
        return [
            native.array_writer(rows[name].reshape(-1), partial(checked_flag, name))
            for name in ("terminated", "truncated")
        ]

    def _row_writer(self, name: str, node: Any) -> native.Writer:
        return as_field(self.schema[name]).writer(node, self._site(name))

    def _site(self, name: str) -> Site:
        return Site(name, self._crops, lenient=name == "env_info")

    # What the policy remembers, which in a turn-based game is each player's own.

    def reader(self, name: str) -> Callable[[int], Any]:
        return as_field(self.schema[name]).reader(merge_axes(self._storage.rows[name]))

    @cached_property
    def write_memory(self) -> Callable[[int, int, Any, float, Any], None]:
        carry, first_row = self._storage.carry, self.first_row
        write_action, rewards = self._row_writer("action", carry.prev_action), carry.prev_reward
        write_state = self._row_writer("state", merge_axes(self._storage.rows.state))

        def write(i: int, row: int, prev_action: Any, prev_reward: float, state: Any) -> None:
            write_action(first_row + i, prev_action)
            rewards[first_row + i] = prev_reward
            write_state(row, state)

        return write

    def clear_memory(self, i: int, row: int) -> None:
        self._clear_previous(self.first_row + i, 0, 1)
        self._clear_state(row, 0, 1)

    # A vector environment's results.

    @cached_property
    def write_observations(self) -> native.Writer:
        return batch_writer(
            as_field(self.schema["observation"]), self._own.observation, self._count, self._site("observation")
        )

    @cached_property
    def write_infos(self) -> native.Writer:
        return batch_writer(as_field(self.schema["env_info"]), self._own.env_info, self._count, self._site("env_info"))

    @cached_property
    def write_outcomes(self) -> Callable[[int, Any, Any, Any], None]:
        count, shape = self._count, self._rewards.shape
        write_rewards = native.array_writer(self._rewards[None], partial(_fit_rewards, shape))
        write_terminated = batch_writer(_FLAG, self._own.terminated, count, Site("terminated"))
        write_truncated = batch_writer(_FLAG, self._own.truncated, count, Site("truncated"))

        def write(t: int, rewards: Any, terminated: Any, truncated: Any) -> None:
            try:
                write_rewards(0, rewards)
                write_terminated(t, terminated)
                write_truncated(t, truncated)
            except SchemaError as error:
                value = {"reward": rewards, "terminated": terminated}.get(error.path, truncated)
                _explain_outcome(error, value, shape if error.path == "reward" else (count,))
                raise

        return write

    def ended(self, t: int) -> np.ndarray:
        return np.logical_or(self._own.terminated[t], self._own.truncated[t])

    def truncate(self, t: int, cut: Sequence[int]) -> None:
        self._own.truncated[t, list(cut)] = True

    def replace_final_observation(self, i: int, observation: Any) -> None:
        self._write_final(self._next_final_row - len(self._ended) + self._ended.index(i), observation)

    # The end of a step, and the start of an episode or a rollout.

    @property
    def finish_step(self) -> Callable[[int, Sequence[int]], Sequence[int] | None]:
        """Compiled at each reading, and not kept, since it refers to this recorder."""
        storage, start, count, ends = self._storage, self.first_row, self._count, self._episodes.ends
        rows, carry, B = storage.rows, storage.carry, storage.B
        add_rewards, finish_episodes = self._compile_totals()
        previous = leaves([carry.prev_action, carry.prev_reward])
        copy_previous = native.row_copier(previous, leaves(merge_axes([rows.action, rows.reward])))

        def finish_step(t: int, cut: Sequence[int]) -> Sequence[int] | None:
            if (too_large := add_rewards(row := t * B + start)) >= 0:
                self._refuse_reward(too_large)
            copy_previous(start, row, count)
            if ended := finish_episodes(t):
                self._ended, self._finals_written = ended, 0
                for i in cut:  # such an episode is not listed
                    place = ended.index(i) - len(ended)
                    ends[place] = (*ends[place][:-1], False)
            return ended

        return finish_step

    def _compile_totals(self) -> tuple[Callable[[int], int], Callable[[int], list[int] | None]]:
        """The kernels that add a step's rewards to the totals, and that end episodes with them."""
        totals, ends, first = self._episodes.totals, self._episodes.ends, self._own.first
        stored, keys = self._storage.rows.reward.reshape(-1), self._storage.carry.key[self._columns]
        if totals.ndim == 1:
            return native.step_tally(self._rewards, totals, stored, keys, int(KEY_STRIDE)), self._compile_ends(totals)
        # The kernels know one number for each column, so each objective counts as a column in the first.
        k, finish = totals.shape[1], self._compile_ends(np.zeros(self._count))
        tally = native.step_tally(
            self._rewards.reshape(-1), totals.reshape(-1), stored, np.zeros(totals.size, np.int64), 0
        )

        def add_vectors(row: int) -> int:
            np.add(keys, KEY_STRIDE, keys)
            return tally(row * k) // k

        def finish_with_vectors(t: int) -> list[int] | None:
            if (ended := finish(t)) is None:
                return None
            for place, i in enumerate(ended, -len(ended)):
                *where, _, counts = ends[place]
                ends[place] = (*where, totals[i].tolist(), counts)
            totals[first[t + 1]] = 0
            return ended

        return add_vectors, finish_with_vectors

    def _compile_ends(self, totals: np.ndarray) -> Callable[[int], list[int] | None]:
        storage, source, episodes = self._storage, self._source, self._episodes
        # At an end, these go from the next row to the finals. Where columns lag, the backlog takes them from the rows.
        kept = ("observation", "state") if self._finals_in_next_row else () if source.lags else ("state",)
        rows, finals = storage.rows, leaves([storage.finals[name] for name in kept])
        keep_final = native.row_copier(finals, leaves([merge_axes(rows[name]) for name in kept])) if finals else None
        return native.episode_finisher(
            (rows.terminated, rows.truncated, rows.first),
            self.first_row,
            (totals, episodes.lengths, episodes.ends),
            (keep_final, self._clear_previous, self._clear_state if leaves(rows.state) else None),
            (episodes.resetting if source.lags else None, storage.carry.key[self._columns], int(KEY_STRIDE)),
        )

    @cached_property
    def _clear_previous(self) -> native.Copier:
        """From an empty row, over a column's previous action and reward."""
        carry = self._storage.carry
        empty = [self._storage.blanks["action"], np.zeros_like(carry.prev_reward[:1])]
        return native.row_copier(leaves([carry.prev_action, carry.prev_reward]), leaves(empty))

    @cached_property
    def _clear_state(self) -> native.Copier:
        return native.row_copier(leaves(merge_axes(self._storage.rows.state)), leaves(self._storage.blanks["state"]))

    def _refuse_reward(self, i: int) -> None:
        try:
            for number in self._rewards[i].reshape(-1):
                STORED_REWARD.fit(number, Site("reward"))
        except SchemaError as error:
            error.row, error.env = i, self._source.columns[i]
            raise

    def start_episode(self, column: int, t: int = 0) -> None:
        """After a reset at step `t`: the policy's inputs, but for the observation and the random key."""
        self.clear_memory(column - self.first_row, t * self.rows_per_step + column)
        self._storage.rows.first[t, column] = True
        self._episodes.resume(column - self.first_row, 0, 0.0)

    def compile_start(self, previous: Storage) -> Callable[[], None]:
        """The start of a rollout, from where the one in `previous` ended."""
        storage, start, count = self._storage, self.first_row, self._count
        opening = leaves([step_at(storage.inputs(), 0), storage.opening])
        copy = native.row_copier(opening, leaves([previous.following, previous.carry]))
        terminated, truncated = self._own.terminated, self._own.truncated

        def start_rollout() -> None:
            copy(start, start, count)
            terminated.fill(False)
            truncated.fill(False)

        return start_rollout


def compile_heap_start(previous: Storage, storage: Storage, slices: Sequence[range]) -> Callable[[], None]:
    """The rest of a rollout's start: free this process's part of the heap, but for the policy's next inputs."""
    heap, sources, targets, infos = storage.heap, list[Spans](), list[Spans](), list[Spans]()
    assert heap is not None
    for columns in (slice(each.start, each.stop) for each in slices):
        sources += spans_in([previous.following[columns], previous.carry[columns]])
        targets += spans_in([step_at(storage.inputs(columns), 0), storage.opening[columns]])
        infos += spans_in(storage.rows[:, columns].env_info)

    rewind = rewinder(heap, sources, targets)

    def start_heap() -> None:
        rewind()
        for spans in infos:  # where columns lag, a step that is only a reset writes none
            spans.length[...] = 0

    return start_heap


def _explain_outcome(error: SchemaError, value: Any, wanted: tuple[int, ...]) -> None:
    """Reword an error about rewards or flags, since the usual words are for fields that users declare."""
    is_reward, count = error.path == "reward", wanted[0]
    try:
        shape = tuple(np.shape(value))
    except ValueError:  # the rows differ in length
        shape = None
    if shape != wanted:
        came = f"the shape {shape}" if shape else describe(value)
        error.problem, error.row = f"got {came} from a vector environment of {count}", None
    if error.row is None:
        each = "row" if wanted[1:] else "number" if is_reward else "bool"
        error.fix = f"Return an array of shape {wanted}, with one {each} for each."
        if shape and shape[0] == count and math.prod(shape) > count and not wanted[1:]:
            how = "a weighted sum" if is_reward else "any(axis=1)"
            error.fix += f" Combine an environment's values in a wrapper, as by {how}; the parts can go in the info."
            if is_reward and len(shape) == 2:
                error.fix += f' Or keep them, with schema={{"reward": rb.Array(({shape[1]},))}}.'


def _fit_rewards(shape: tuple[int, ...], rewards: Any) -> np.ndarray:
    if type(rewards) is np.ndarray and rewards.shape == shape and rewards.dtype.char in "fi":
        return rewards.astype(np.float64, "C")
    Array(shape[1:], "float64").assign(fitted := np.empty(shape), shape[0], rewards, Site("reward"))
    return fitted
