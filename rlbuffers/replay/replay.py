"""`Replay`: episodes in a ring, each observation stored once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.core.checks import true_or_false, whole_number
from rlbuffers.core.errors import ConfigError, MissingKey, SchemaError, warn
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, Columns, leaves
from rlbuffers.native.twins import chain as link
from rlbuffers.replay.base import BaseTable, TableLayouts
from rlbuffers.replay.episodes.appender import Appender
from rlbuffers.replay.episodes.copied_rows import taking_stored_rows
from rlbuffers.replay.episodes.frame_stacks import FrameStacks
from rlbuffers.replay.episodes.step_batch import StepBatch, StepValidator, stored_schema
from rlbuffers.replay.episodes.steps import OBSERVATION, STEP, TERMINATED, TRUNCATED, Steps
from rlbuffers.replay.episodes.streams import WHOLE_EPISODES, SourceName, Streams, source_id
from rlbuffers.replay.files.manifest import VERSION
from rlbuffers.replay.files.saved_rows import TableContents
from rlbuffers.replay.settings import Options
from rlbuffers.replay.storage.batch_arrays import BatchAllocator, BatchShape
from rlbuffers.replay.storage.header import END, START, STEPS, STREAM_CHANGES, STREAM_COUNT
from rlbuffers.replay.storage.trimming import trimmed_reader
from rlbuffers.replay.storage.validate import as_priorities
from rlbuffers.replay.views import Episodes, Transitions, View, Windows, observation_rows
from rlbuffers.schema.field import MAX_LENGTH, Field, Schema, Site
from rlbuffers.schema.heap import gathered
from rlbuffers.schema.record import as_field
from rlbuffers.schema.slots import Slot

_BUILT_IN_VIEWS = (Transitions, Windows, Episodes)
_TAILS = {"none": link.NO_TAILS, "all": link.ALL_TAILS, "whole": link.WHOLE_TAILS}


class Replay(BaseTable):
    """A replay buffer of steps, linked into episodes. It has `Table`'s options, and its methods for reading.

    `schema` is a dict with `observation`, `action`, and any other fields of a step. `capacity` counts observations,
    so an episode of L steps takes L + 1. Each column of each source is a stream. A stream's episode is cut, as
    truncated, by a `first`, by a gap in the rollouts' `index`, or by an observation that differs from the stream's
    last `next_observation`.

    Args:
        view: what a draw returns; `Transitions()` by default.
        frame_stack: observations are stacks of this many frames along `stack_axis`, newest last. One frame a step
            is kept. In a dict observation, `stack_field` names the stacked arrays if their shapes leave a doubt.

    The replay adds `reward` (float32, unless the schema has an `Array` of float32 or float64), `terminated`,
    `truncated` and `first`. No field may be named `source`, `priorities`, `timeout` or `successor_unknown`, or as one
    that the view adds. Each component of a vector reward is summed on its own. The first reward that is not finite gets
    a warning, and is stored. Observations and actions may hold NaN.

    A stream that falls silent stays open. A replay follows as many streams as it has capacity, from 256 to 65,536, and
    beyond that cuts those that have been silent for longest. The episodes of `add_episode` and `collect_episodes` form
    one stream.

    With `frame_stack`, a successor that is not its observation shifted raises, and so does a final observation of None.
    An episode's first stack takes up to `frame_stack - 1` more slots, unless it is padded with zeros or with its first
    frame. `stack_field` is a dotted path or a list of them, and by default the array of highest rank with that many
    frames on the axis.

    >>> import rlbuffers as rb
    >>> schema = {"observation": rb.Array((), "int64"), "action": rb.Array((), "int64")}
    >>> replay = rb.Replay(schema, 100, view=rb.Transitions(n_step=3, gamma=0.5))
    >>> keys = replay.add_episode([10, 11, 12], [0, 0], [1, 4])
    >>> batch = replay.get(keys)
    >>> batch.reward.tolist(), batch.discount.tolist(), batch.next_observation.tolist()
    ([3.0, 4.0], [0.25, 0.5], [12, 12])
    """

    kind, _bound_attributes = "Replay", ("_links", "_chain", "_steps", "_trimmed_steps", "_appender")
    _read_only = ("observation", "next_observation", "reward", "terminated", "truncated", "first")

    def __init__(
        self,
        schema: Schema,
        capacity: int,
        *,
        view: View | None = None,
        frame_stack: int | None = None,
        stack_axis: int = 0,
        stack_field: str | Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if view is not None and not isinstance(view, View):
            raise ConfigError(f"view must be one such as rb.Transitions(n_step=3), got {describe(view)}.")
        if getattr(options.get("selector"), "consumes", False):
            raise ConfigError("A Replay cannot be a queue, since its steps share observations. Use a Table.")
        self._view, self._stored_schema = view or Transitions(), stored_schema(schema)
        self._stacks = FrameStacks(
            as_field(self._stored_schema["observation"], "observation"), frame_stack, stack_axis, stack_field
        )
        self._stacking = {
            "frame_stack": frame_stack and self._stacks.size,
            "stack_axis": int(stack_axis),
            "stack_field": stack_field if stack_field is None or isinstance(stack_field, str) else list(stack_field),
        }
        self._checked_width = 1  # the most columns that a write has had
        self._warns_of_missed_ends = isinstance(self._view, Windows) and self._view._may_miss_ends()
        super().__init__(schema, capacity, **options)

    @property
    def view(self) -> Any:
        return self._view

    def extend(
        self,
        rows: Rollout | ArrayTree,
        priorities: ArrayLike | None = None,
        *,
        source: SourceName = None,
        timeout: float | None = None,
        **fields: ArrayTree,
    ) -> np.ndarray:
        """Store a rollout, and return its keys, [T, B]. Fields and info keys that the schema lacks are left out.

        Args:
            rows: a `Rollout`. Or N consecutive steps of one stream, with the names that `add` has, as a list of dicts
                or a dict of columns [N, ...]; the keys are then [N].
            priorities: one for each step, or one for all. By default, the highest priority seen.
            source: the writer's name, under which its episodes continue. By default, the rollout's own.
            timeout: seconds to wait for the rate limit.
            fields: [T, B, ...] for each field that the schema has and the rollout lacks. Bool `successor_unknown`
                marks steps whose next observation is only a placeholder, as `rollout.lost` does. Each ends its episode.

        Of a result of `collect_episodes`, only the real rows are stored. The others have the key -1.

        >>> import gymnasium as gym
        >>> import rlbuffers as rb
        >>> with rb.SerialSampler(lambda: gym.make("CartPole-v1"), None, rb.BatchSpec(T=4, B=2)) as sampler:
        ...     replay = rb.Replay(sampler.schema, 100)
        ...     replay.extend(sampler.collect()).shape
        (4, 2)
        """
        if not isinstance(rows, Rollout) and not hasattr(rows, "bootstrap_observation"):
            if isinstance(rows, list) and not rows:
                return np.zeros(0, np.int64)
            batch = self._validator.rows(rows, fields)
            return self._append(batch, priorities, (batch.T,), source_id(source), None, timeout)
        rollout: Any = rows.numpy() if type(rows) is not Rollout and hasattr(rows, "numpy") else rows
        if not getattr(rollout, "_whole_episodes", False):
            batch, source = self._validator.rollout(rollout, fields), rollout.source if source is None else source
            return self._append(batch, priorities, (batch.T, batch.B), source_id(source), rollout.index, timeout)
        keys, (b, t) = np.full(rollout.mask.shape, -1, np.int64), rollout.mask.T.nonzero()
        batch = self._validator.rollout(rollout, fields, real := t * keys.shape[1] + b)
        if priorities is not None:
            priorities = np.broadcast_to(as_priorities(priorities, keys.shape).reshape(-1), keys.size)[real]
        stream = WHOLE_EPISODES if source is None else source_id(source)
        keys[t, b] = self._append(batch, priorities, real.shape, stream, None, timeout)
        return keys

    def add(
        self,
        observation: ArrayTree,
        action: ArrayTree,
        reward: ArrayLike,
        next_observation: ArrayTree,
        terminated: ArrayLike,
        truncated: ArrayLike,
        *,
        source: SourceName = None,
        priorities: ArrayLike | None = None,
        timeout: float | None = None,
        **fields: ArrayTree,
    ) -> np.ndarray:
        """Store one step of B environments, and return the keys, [B].

        Args:
            observation, action, reward, terminated, truncated: [B, ...] each.
            next_observation: [B, ...]. Where an episode ended, the true final observation, not the reset. Or
                None there, in a list, for an empty one.
            fields: [B, ...] for each of the schema's other fields, and optionally `first` and `successor_unknown`.
            source, priorities, timeout: as for `extend`.

        There is a warning if the first episodes look like a Gymnasium vector environment's autoreset steps.

        >>> import rlbuffers as rb
        >>> replay = rb.Replay({"observation": rb.Array(), "action": rb.Array((), "int64")}, 100)
        >>> keys = replay.add([0.0, 5.0], [1, 0], [0.5, 0.5], [1.0, 6.0], [False, True], [False, False])
        >>> replay.get(keys).next_observation.tolist()
        [1.0, 6.0]
        """
        fields["action"], fields["reward"] = action, reward
        fields["terminated"], fields["truncated"] = terminated, truncated
        batch = self._validator.vector_step(observation, next_observation, fields)
        return self._append(batch, priorities, (batch.B,), source_id(source), None, timeout)

    def add_episode(
        self,
        observations: ArrayTree,
        actions: ArrayTree,
        rewards: ArrayLike,
        *,
        terminated: bool = False,
        truncated: bool | None = None,
        successor_unknown: bool = False,
        priorities: ArrayLike | None = None,
        timeout: float | None = None,
        **fields: ArrayTree,
    ) -> np.ndarray:
        """Store a whole episode of L steps, and return the keys, [L].

        Args:
            observations: [L + 1, ...], ending with the final observation. In a list that may be None, for an empty one.
            actions, rewards, fields: [L, ...] each.
            terminated, truncated: how the last step ended. Unless it `terminated`, it was truncated.
            successor_unknown: the final observation was not recorded, so `observations` are [L, ...].
            priorities, timeout: as for `extend`.
        """
        if clash := fields.keys() & {"action", "reward", "first"}:
            raise SchemaError("follows from add_episode's other arguments", "Leave it out.", clash.pop())
        fields.update(action=actions, reward=rewards)
        unknown = true_or_false("successor_unknown", successor_unknown)
        batch = self._validator.episode(observations, terminated, truncated, unknown, fields)
        return self._append(batch, priorities, (batch.T,), WHOLE_EPISODES, None, timeout)

    def cut(self, source: SourceName = None) -> None:
        """End the open episodes of a source, or of all, as truncated, so that their last steps can be drawn."""
        self._locked(self._memory.raise_version)
        self._locked(self._appender.cut, None if source is None else source_id(source))

    def note_lost(self, steps: int, episodes: int = 0) -> None:
        """Count a dataset's steps whose outcome is unknown. Each takes a slot, and counts as an unreachable row.

        `episodes` says how many of those steps were each a whole episode.
        """
        steps, episodes = whole_number("steps", steps, 0), whole_number("episodes", episodes, 0)
        self._locked(self._appender.note_lost, steps, episodes)

    def _append(
        self,
        batch: StepBatch,
        priorities: ArrayLike | None,
        shape: tuple[int, ...],
        source: int,
        index: int | None,
        timeout: float | None,
    ) -> np.ndarray:
        masses = None if priorities is None else self._selector.masses(as_priorities(priorities, shape))
        if not batch.T * batch.B:
            return np.zeros(shape, np.int64)
        if self._checked_width < batch.B:
            self._check_width(batch.B)
        append = self._append_within_limit if self._rate_limiter else self._appender.append
        keys = self._retry_until_ready(timeout, append, batch, masses, source, index)
        if self._warns_of_missed_ends and (ended := batch.steps[TERMINATED] | batch.steps[TRUNCATED]).any():
            self._warn_of_missed_ends(self._locked_read(self._episode_lengths, keys[ended]))
        return keys if len(shape) == 1 else keys.reshape(shape)

    def _episode_lengths(self, keys: np.ndarray) -> np.ndarray:
        """How long each held step's episode is, up to and including that step, if the view can read it."""
        links = self._links[keys[self._contains(keys, False)] % self.capacity].astype(np.int64)
        lengths = links[:, link.POSITION] + (
            links[:, link.FLAGS] & link.NO_SUCCESSOR * self._view.needs_successors == 0
        )
        return lengths[lengths > 0]

    def _warn_of_missed_ends(self, lengths: np.ndarray) -> None:
        """`lengths` are those of ended episodes."""
        assert isinstance(self._view, Windows)
        if len(missed := lengths[self._view._misses_ends(lengths)]):
            self._warns_of_missed_ends = False
            warn(
                f"No window of {self._view!r} holds the end of an episode of {missed[0]} steps, so its last reward "
                'is never drawn. Give Windows tails="all", and a stride of at most its length.'
            )

    def _after_load(self) -> None:
        if self._warns_of_missed_ends:
            start, slots = self._header[START], np.flatnonzero(self._links[:, link.FLAGS] & link.ENDED)
            self._warn_of_missed_ends(self._locked_read(self._episode_lengths, start + (slots - start) % self.capacity))

    def _check_width(self, width: int) -> None:
        """A stream's slots lie `width` apart, so a small ring loses each step's start before its end has come."""
        self._appender.streams.check_width(width)
        ahead, frames = self._view.reach.ahead or MAX_LENGTH, self._stacks.size
        span = frames if ahead == MAX_LENGTH else frames + ahead - 1
        problem = f"capacity is {self.capacity}, too small for {width} environments under {self._view!r}"
        fix = f"It counts observations: make it well above {width * span}."
        if self.capacity <= width:
            raise ConfigError(f"{problem}. {fix}")
        if self.capacity <= width * span:
            warn(f"{problem}: most steps can never be drawn. {fix}")
        self._checked_width = width

    def _append_within_limit(self, *step: Any) -> np.ndarray:
        assert self._rate_limiter
        self._rate_limiter.check_writer(self._header, self._row_count(), len(self._pool))
        return self._appender.append(*step)

    def _layouts(self) -> TableLayouts:
        added, reach = self._view.fields(self._stored_schema), self._view.reach
        ahead = MAX_LENGTH if reach.ahead is None else reach.ahead
        for name, value, least in (("ahead", ahead, 1), ("behind", reach.behind, 0), ("stride", reach.stride, 1)):
            whole_number(f"The {name} of {type(self._view).__name__}'s reach", value, least)
        if reach.tails not in _TAILS:
            raise ConfigError(f"A reach's tails must be one of {list(_TAILS)}, got {reach.tails!r}.")
        if clash := added.keys() & self._stored_schema.keys():
            raise SchemaError(f"is a field that {self._view!r} adds", "Rename yours.", clash.pop())
        least = self._stacks.size + (ahead if reach.tails == "none" else 1)
        if not least <= self.capacity <= MAX_LENGTH:
            raise ConfigError(
                f"capacity is {self.capacity}, but must be from {least} to {MAX_LENGTH} for {self._view!r}. "
                "It counts observations, and an episode's first one takes a slot."
            )
        longest = link.LONGEST_ACROSS if self._view.across_episodes else MAX_LENGTH
        if max(ahead, reach.behind, reach.stride * 4) > longest:
            raise ConfigError(f"{self._view!r} reaches further than a Replay can hold.")
        self._validator = StepValidator(self._stored_schema, self._stacks, self._site)
        slots = {"streams": Streams.slot(self.capacity), "links": Slot((self.capacity, 4), np.dtype(np.int32))}
        parts = [field.layout(Site()) for field in self._part_fields(self._arguments()).values()]
        return TableLayouts(parts, as_field({**self._stored_schema, **added}).layout(Site()), slots)

    def _bind(self, arrays: dict[str, np.ndarray]) -> None:
        reach, stacks, self._links = self._view.reach, self._stacks, arrays["links"]
        rule = stacks.size, reach.behind, reach.ahead or MAX_LENGTH, reach.stride, _TAILS[reach.tails]
        walks = bool(self._view.needs_successors), bool(self._view.across_episodes)
        self._chain = chain = self._pool.make_chain(self._links, rule, *walks)
        self._fills = [slot.fill for slot in leaves(self._allocator.layout)]
        self._pool.read_with(self._stored_steps)
        layout, self._trimmed = as_field(self._stored_schema).layout(Site()), None
        if (rows := observation_rows(self._view)) is not None:
            self._allocator = BatchAllocator(self._allocator.layout, rows)
        elif type(self._view) in _BUILT_IN_VIEWS:
            parts = [OBSERVATION, STEP, OBSERVATION] if self._view.needs_successors else [OBSERVATION, STEP]
            self._trimmed = trimmed_reader(self._store, self._allocator.layout, parts)
        self._steps, self._trimmed_steps = (
            Steps(self._store, chain, self._header, stacks, layout, self.capacity, self._pool.random, trimmed)
            for trimmed in (None, self._trimmed)
        )
        first_mass = self._first_mass if self._selector.has_masses else None
        self._appender = Appender(
            arrays, self._header, self._store, self._pool, chain, self._steps, stacks, first_mass, *walks
        )

    def _stored_steps(self, keys: np.ndarray) -> ArrayTree:
        if not (found := self._contains(keys.ravel(), False)).all():
            raise MissingKey(f"The key {keys.ravel()[~found][0]} is not that of a step which the Replay holds.")
        return gathered(self._steps.get(keys))

    def _version(self) -> int:
        return VERSION  # version 1 has no links between a stream's episodes

    def _row_count(self) -> int:
        return max(self._header[STEPS], 0)

    def _contains(self, keys: np.ndarray, drawable: bool) -> np.ndarray:
        return self._valid_keys(keys, link.DRAWABLE if drawable else link.HELD) >= 0

    def _valid_keys(self, keys: np.ndarray, flag: int = link.HELD) -> np.ndarray:
        out = np.empty_like(keys)
        self._chain.sift(self._header[START], self._header[END], out, keys, flag)
        return out

    def _batch_shape(self, n: int, keys: np.ndarray | None) -> BatchShape:
        return (n,) if type(self._view) is Transitions else (*self._view.time_axes(self._steps, keys), n)

    def _read(self, keys: np.ndarray, columns: Columns, data: ArrayTree) -> None:
        view = self._view
        if type(view) is Transitions:  # `fill`, without taking `data` apart again
            self._steps.read_transitions(keys, view.n_step, view._gamma, columns)
            return
        if type(view) in _BUILT_IN_VIEWS:
            view.fill(self._steps, keys, data)
            return
        for column, fill in zip(columns, self._fills, strict=True):
            column.fill(fill)  # a user's view may leave parts of a batch unwritten
        heap = self._store.heap
        try:
            view.fill(self._steps, keys, taking_stored_rows(data, heap) if self._allocator.has_jagged else data)
        finally:
            heap.expire()  # what the view has kept of `steps.get` may not be read once the lock is gone

    def _read_trimmed(self, keys: np.ndarray, columns: Columns) -> None:
        self._view.fill(self._trimmed_steps, keys, self._allocator.assemble(columns))

    def _evict_all(self) -> None:
        self._appender.evict(self._header[END])
        self._header[STREAM_CHANGES] += 1
        self._header[STREAM_COUNT] = 0

    def _rebuild(self) -> None:
        self._appender.rebuild()
        marks = link.HELD | link.LOST | link.IN_STREAM
        if self._view.across_episodes and (self._links[: self._header[END], link.FLAGS] & marks == link.HELD).any():
            raise ConfigError(
                "These steps were stored in version 1 of the file format, which does not say which episode followed "
                "which. Load them with a view that is not across_episodes."
            )

    def _counts(self) -> dict[str, int]:
        flags, following = self._links[: self._header[END], link.FLAGS], self._links[: self._header[END], link.NEXT]
        lone = (flags & link.LOST == 0) | (self._links[: self._header[END], link.POSITION] == 0)
        episodes = int(np.count_nonzero((flags & link.HELD > 0) & ((following == 0) | (flags & link.ENDED > 0)) & lone))
        return {
            "episodes": episodes,
            "unreachable": self._row_count() - self._view.reachable(self._steps, self._keys()),
        }

    @staticmethod
    def _part_fields(arguments: dict[str, Any]) -> dict[str, Field]:
        step = stored_schema(arguments["schema"])
        stacking = (arguments[name] for name in ("frame_stack", "stack_axis", "stack_field"))
        return {"observation": FrameStacks(as_field(step.pop("observation")), *stacking).stored, "step": as_field(step)}

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "view": self._view, **self._stacking}

    def _contents(self) -> TableContents:
        return super()._contents()._replace(links=self._links, streams=self._appender.streams)
