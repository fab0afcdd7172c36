"""Stepping some environments one by one, and storing what they return."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.rollout import End
from rlbuffers.buffers.step import KEY_STRIDE
from rlbuffers.buffers.storage import Storage, step_at
from rlbuffers.core.tree import leaves, merge_axes
from rlbuffers.sampling.agents.roster import Roster
from rlbuffers.sampling.envs.copies import NotCopyable, freeze, thaw
from rlbuffers.sampling.envs.factories import Factory
from rlbuffers.sampling.envs.results import (
    STORED_REWARD,
    blame,
    checked_flag,
    checked_reset,
    checked_reward,
    explain_step_result,
    explaining_interface,
)
from rlbuffers.sampling.loop import Phase
from rlbuffers.sampling.seeds import Seeds
from rlbuffers.sampling.workers.pulse import Activity, Pulse
from rlbuffers.schema import Array, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.space_forms import array_form, space_form

Observe = Callable[[Any, Any], Any]


class SavedEnv(NamedTuple):
    """One column between two rollouts."""

    data: bytes | None  # the pickled environment
    problem: str  # why there is none
    inputs: list[np.ndarray]  # the leaves of the step that the policy sees next
    length: int
    total_reward: float
    stagger: int  # steps until its staggering cut, or 0


class EnvGroup:
    """The environments of some consecutive columns, and the running totals of their episodes."""

    def __init__(
        self, columns: range, observe: Observe | None, clip_actions: bool, crops: Counter[str], pulse: Pulse
    ) -> None:
        self.columns, self.observe, self.clip_actions, self.crops = columns, observe, clip_actions, crops
        self.envs: list[Any] = []
        self.ends: list[End] = []
        self._pulse = pulse
        self._steppers: list[Any] = [None] * len(columns)
        self._totals = np.zeros(len(columns))
        self._starts = np.zeros(len(columns), np.int64)  # the step of the current rollout at which each episode began
        self._staggers = [0] * len(columns)
        self._cut: set[int] = set()
        self._peeked: list[Any] = []

    def open(self, factories: Sequence[Factory]) -> None:
        for column in self.columns:
            with self.inside(Activity.CONSTRUCTOR, column):
                self.envs.append(factories[column]())

    @contextlib.contextmanager
    def inside(self, activity: Activity, column: int) -> Iterator[None]:
        self._pulse.mark(activity, column)
        with blame(column):
            yield
        self._pulse.mark(Activity.CHORE)

    def peek(self, seeds: Seeds) -> Any:
        """The first environment's first observation, ahead of the `reset` that will store it."""
        with self.inside(Activity.RESET, self.columns[0]):
            self._peeked = [self._start_episode(0, seed=seeds.environment(self.columns[0]))]
        return self._peeked[0]

    def reset(
        self, origin: Storage, seeds: Seeds, reseed: bool, stagger: int, only: Collection[int] | None = None
    ) -> None:
        """Start new episodes in a storage of no steps, from which the next rollout takes over."""
        write = self._writer(origin, "observation", merge_axes(origin.rows.observation))
        start_inputs = input_starter(origin, seeds if reseed else None)
        for i, column in enumerate(self.columns):
            if only is not None and column not in only:
                continue
            seed = seeds.environment(column) if reseed else None
            with self.inside(Activity.RESET, column):
                write(column, self._peeked.pop() if self._peeked else self._start_episode(i, seed))
            start_inputs(column)
            self._take_up(i, 0, 0.0, seeds.stagger(column, stagger) if stagger else 0)

    def save(self, latest: Storage, copies: bool, generators: dict[range, list[Any]]) -> dict[int, SavedEnv]:
        """`generators` receives the random generators that each environment holds, by its columns."""
        saved, inputs = {}, leaves(latest.following)
        for i, column in enumerate(self.columns):
            self._pulse.mark(Activity.CHORE)
            held = generators[range(column, column + 1)] = []
            try:
                data, problem = freeze(self.envs[i], held) if copies else None, ""
            except NotCopyable as error:
                data, problem = None, str(error)
            own = [np.array(leaf[column]) for leaf in inputs]
            length, total_reward = -int(self._starts[i]), float(self._totals[i])
            saved[column] = SavedEnv(data, problem, own, length, total_reward, self._staggers[i])
        return saved

    def load(self, origin: Storage, saved: Mapping[int, SavedEnv]) -> dict[int, str]:
        """Put the saved environments in place of these. The result has the reason for each that was not."""
        problems, inputs = {}, leaves(origin.following)
        for i, column in enumerate(self.columns):
            self._pulse.mark(Activity.CHORE)
            data, problem, own, length, total_reward, stagger = saved[column]
            try:
                if data is None:
                    raise NotCopyable(problem)
                replaced, self.envs[i] = self.envs[i], thaw(data, self.envs[i])
            except NotCopyable as error:
                problems[column] = str(error)
                continue
            with blame(column):
                getattr(replaced, "close", lambda: None)()
            for leaf, value in zip(inputs, own, strict=True):
                leaf[column] = value
            self._take_up(i, length, total_reward, stagger)
        return problems

    def _take_up(self, i: int, length: int, total_reward: float, stagger: int) -> None:
        """Go on with an episode of environment `i` that is `length` steps old."""
        self._steppers[i] = self._pulse.marking(self.envs[i].step, Activity.STEP, self.columns[i])
        self._starts[i], self._totals[i], self._staggers[i] = -length, total_reward, stagger
        if stagger:
            self._count_down(i)

    def _start_episode(self, i: int, seed: int | None = None) -> Any:
        with explaining_interface(env := self.envs[i]):
            result = checked_reset(env.reset() if seed is None else env.reset(seed=seed))
        return result[0] if self.observe is None else self.observe(*result)

    def _count_down(self, i: int) -> None:
        """Have environment `i` truncate whichever episode it is in when its stagger has run out."""
        step, staggers = self._steppers[i], self._staggers

        def counting(action: Any) -> Any:
            observation, reward, terminated, truncated, info = step(action)
            staggers[i] -= 1
            if not staggers[i]:
                self._steppers[i] = step
                if not (terminated or truncated):
                    self._cut.add(i)
                    truncated = True
                    if isinstance(self.envs[i], Roster):
                        Roster.truncate(observation, info)
            return observation, reward, terminated, truncated, info

        self._steppers[i] = counting

    def carry_over(self, source: Storage, target: Storage) -> Callable[[], None]:
        """Compile the start of a rollout in `target`, from where the one in `source` ended."""
        start, count, last = self.columns.start, len(self.columns), source.following
        opening = step_at(target.inputs(), 0)
        copy = native.row_copier(leaves([opening, target.opening]), leaves([last, source.carry]))
        rows = target.rows[:, start : start + count]
        flags = [rows.terminated, rows.truncated, rows.first[1:]]

        def begin() -> None:
            copy(start, start, count)
            for flag in flags:
                flag.fill(False)

        return begin

    def stepper(self, storage: Storage) -> Phase:
        """Compile the step of every environment into `storage`."""
        rows, carry, B = storage.rows, storage.carry, storage.B
        start, count = self.columns.start, len(self.columns)
        columns = slice(start, start + count)
        read_actions = self._action_reader(storage)
        write_observation = self._writer(storage, "observation", merge_axes(rows.observation))
        write_final = self._writer(storage, "observation", storage.finals["observation"])
        write_info = self._writer(storage, "env_info", merge_axes(rows.env_info)) if leaves(rows.env_info) else None
        rewards = np.zeros(count)
        write_reward = native.array_writer(rewards, lambda reward: np.array(checked_reward(reward)))
        tally = native.step_tally(rewards, self._totals, rows.reward.reshape(-1), carry.key[columns], int(KEY_STRIDE))
        remember = rememberer(storage)
        turn_over: Any = turnover(storage, self.columns, (self._totals, self._starts, self.ends), kept=["state"])
        write_terminated = native.array_writer(rows.terminated.reshape(-1), partial(checked_flag, "terminated"))
        write_truncated = native.array_writer(rows.truncated.reshape(-1), partial(checked_flag, "truncated"))
        observe, cut = self.observe, self._cut
        ends: list[Any] = self.ends
        resetters = [self._pulse.marking(env.reset, Activity.RESET, start + i) for i, env in enumerate(self.envs)]
        places, first_slot = range(count), start * storage.T

        def step(t: int) -> None:
            slot = first_free = first_slot + len(ends)
            actions, base, following, i = read_actions(t), t * B + start, (t + 1) * B + start, 0
            try:
                # The range comes first and ends the loop: an array's iterator ends by raising an IndexError.
                for i, env_step, action in zip(places, self._steppers, actions):  # noqa: B905
                    observation, reward, terminated, truncated, info = env_step(action)
                    write_reward(i, reward)
                    if write_info is not None:
                        write_info(base + i, info)
                    if observe is not None:
                        observation = observe(observation, info)
                    if terminated or truncated:
                        write_final(slot, observation)  # before the reset may reuse its memory
                        slot += 1
                        if terminated:
                            write_terminated(base + i, terminated)
                        if truncated:
                            write_truncated(base + i, truncated)
                        observation, info = resetters[i]()
                        if observe is not None:
                            observation = observe(observation, info)
                    write_observation(following + i, observation)
                if (i := tally(base)) >= 0:
                    STORED_REWARD.fit(rewards[i], Site("reward"))  # which says that float32 cannot hold it
            except BaseException as error:
                with blame(start + i), explaining_interface(self.envs[i]):
                    explain_step_result(error)
                    raise
            remember(start, base, count)
            if slot > first_free:
                ended = turn_over(t)
                if cut:
                    for place in range(-len(ended), 0):
                        ends[place] = (*ends[place][:-1], ended[place] not in cut)
                    cut.clear()

        return step

    def finish(self, T: int) -> list[End]:
        """The episodes that ended in the rollout just made."""
        ends = self.ends[:]
        self.ends.clear()
        self._starts -= T
        return ends

    def each(self, function: Callable[[Any, Any], Any]) -> dict[int, Any]:
        """`function(env, column)` for every environment, by column."""
        results = {}
        for column, env in zip(self.columns, self.envs, strict=True):
            with blame(column):
                results[column] = function(env, column)
        return results

    def _writer(self, storage: Storage, name: str, node: Any) -> native.Writer:
        return as_field(storage.schema[name]).writer(node, Site(name, self.crops, lenient=name == "env_info"))

    def _action_reader(self, storage: Storage) -> Callable[[int], Any]:
        """Compile the environments' own copies of a step's actions, in their spaces' form."""
        field, B = as_field(storage.schema["action"]), storage.B
        spaces: list[Any] = [getattr(env, "action_space", None) for env in self.envs]
        shape = getattr(spaces[0], "shape", None)
        if type(field) is Array and all(space == spaces[0] for space in spaces):
            scalar_box = shape == () and hasattr(spaces[0], "low")  # whose samples are arrays, not scalars
            if spaces[0] is None or (shape == field.shape and not scalar_box):
                steps = list(storage.rows.action[:, self.columns.start : self.columns.stop])
                if self.clip_actions or getattr(spaces[0], "dtype", field.dtype) != field.dtype:
                    form = array_form(spaces[0], self.clip_actions)
                    return lambda t: form(steps[t].copy())
                return (lambda t: steps[t].copy()) if field.shape else steps.__getitem__  # a scalar is a copy
        read = field.reader(merge_axes(storage.rows.action))
        forms = [
            (b, (space_form if hasattr(space, "np_random") else array_form)(space, self.clip_actions))
            for b, space in zip(self.columns, spaces, strict=True)
        ]
        return lambda t: [form(read(t * B + b)) for b, form in forms]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # which goes on to the others if one fails
            while self.envs:
                stack.callback(getattr(self.envs.pop(), "close", lambda: None))


def rememberer(storage: Storage) -> native.Copier:
    """A copier from rows' actions and rewards to their columns' previous ones."""
    previous, rows = [storage.carry.prev_action, storage.carry.prev_reward], storage.rows
    return native.row_copier(leaves(previous), leaves(merge_axes([rows.action, rows.reward])))


def forgetters(storage: Storage) -> tuple[native.Copier, native.Copier]:
    """Copiers from an empty row: over a column's previous action and reward, and over a row's state."""
    previous = [storage.carry.prev_action, storage.carry.prev_reward]
    return (
        native.row_copier(leaves(previous), leaves([storage.blanks["action"], np.zeros(1, np.float32)])),
        native.row_copier(leaves(merge_axes(storage.rows.state)), leaves(storage.blanks["state"])),
    )


def turnover(
    storage: Storage,
    columns: range,
    episodes: tuple[np.ndarray, np.ndarray, list[End]],
    kept: Sequence[str],
    resetting: np.ndarray | None = None,
) -> Callable[[int], list[int] | None]:
    """`native.episode_turnover` for some columns. At an end, the `kept` fields of the next row go to the finals."""
    rows, finals = storage.rows, leaves([storage.finals[name] for name in kept])
    keep = native.row_copier(finals, leaves([merge_axes(rows[name]) for name in kept])) if finals else None
    forget_step, forget_state = forgetters(storage)
    return native.episode_turnover(
        (rows.terminated, rows.truncated, rows.first),
        columns.start,
        episodes,
        (keep, forget_step, forget_state if leaves(rows.state) else None),
        (resetting, storage.carry.key[columns.start : columns.stop], int(KEY_STRIDE)),
    )


def input_starter(origin: Storage, seeds: Seeds | None) -> Callable[[int], None]:
    """Compile `start(column)`, which writes a new episode's inputs but for the observation. Without `seeds`, the
    column's random key goes on."""
    forget_step, forget_state = forgetters(origin)

    def start(column: int) -> None:
        forget_step(column, 0, 1)
        forget_state(column, 0, 1)
        origin.rows.first[0, column] = True
        if seeds is not None:
            origin.carry.key[column] = seeds.random_key(column)

    return start


def cut_sharers(saved: dict[int, SavedEnv], generators: Mapping[range, list[Any]]) -> None:
    """Drop the copies of environments that share a generator: each would get its own, and draw the same numbers."""
    users = Counter(id(generator) for held in generators.values() for generator in held)
    for columns, held in generators.items():
        if any(users[id(generator)] > 1 for generator in held):
            for column in columns:
                saved[column] = saved[column]._replace(data=None, problem="it shares a random generator with another")
