"""What tables and replays must hold and draw, in plain, slow Python over lists of rows and of episodes.

It follows the documentation, not the implementation. Where the documentation leaves a choice, it gives bounds.
"""

import collections
import itertools
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.core.tree import leaves, named_leaves, tree_map

FLAG, NUMBER = rb.Array((), "bool"), rb.Array((), "float32")


def assert_rows(data, schema, rows):
    """That a batch [n] holds these plain rows, padding and dtypes included."""
    expected = rb.allocate(schema, len(rows))
    for i, row in enumerate(rows):
        expected[i] = row
    assert_equal_batches(data, expected)


def assert_runs(data, schema, runs, observed=None):
    """That a batch [T, n] holds these lists of plain rows, and is empty where they have None or have ended. Its
    observations have only the first `observed` rows."""
    expected = rb.allocate(schema, (max(map(len, runs)), len(runs)))
    for i, run in enumerate(runs):
        for t, row in enumerate(run):
            if row is not None:
                expected[t, i] = {name: row[name] for name in schema}
    expected = expected._asdict()
    for name in expected.keys() & {"observation", "next_observation"}:
        expected[name] = tree_map(lambda array: array[:observed], expected[name])
    assert_equal_batches(data, expected)


def assert_equal_batches(got, expected):
    got, expected = dict(named_leaves(got)), dict(named_leaves(expected))
    assert got.keys() == expected.keys()
    for path, array in expected.items():
        if (got[path].shape, got[path].dtype, got[path].tobytes()) != (array.shape, array.dtype, array.tobytes()):
            np.testing.assert_array_equal(got[path], array, err_msg=path, strict=True)


def padded_bytes(schema):
    """At least what one packed row takes, with room for its bookkeeping."""
    return sum(leaf.nbytes + 16 for leaf in leaves(rb.allocate(schema, 1))) + 64


class Selection:
    """Checks draws against a selector's rule, given the drawable keys, oldest first."""

    def __init__(self, name, alpha=0.7, beta=0.5, eps=0.01):
        self.name, self.alpha, self.beta, self.eps = name, alpha, beta, eps
        self.priorities, self.highest = {}, 0.0  # the first rows come with priorities
        self.turn, self.turns, self.drawable_since = 0, collections.defaultdict(list), {}

    def selector(self):
        return {
            "uniform": rb.Uniform,
            "distinct": lambda: rb.Uniform(replace=False),
            "stratified": rb.Stratified,
            "epochs": rb.Epochs,
            "prioritized": lambda: rb.Prioritized(alpha=self.alpha, beta=self.beta, eps=self.eps),
            "fifo": rb.Fifo,
        }[self.name]()

    def set(self, keys, priorities=None):
        given = np.broadcast_to(self.highest if priorities is None else priorities, np.shape(keys)).ravel().tolist()
        self.priorities.update(zip(np.ravel(keys).tolist(), given, strict=True))  # for a repeated key the last wins
        self.highest = max([self.highest, *given])

    def probabilities(self, drawable):
        prioritized = self.name == "prioritized"
        masses = [(self.priorities[key] + self.eps) ** self.alpha if prioritized else 1 for key in drawable]
        return {key: mass / sum(masses) for key, mass in zip(drawable, masses, strict=True)}

    def check(self, drawn, n, drawable):
        keys = drawn.keys.tolist()
        assert (drawn.keys.dtype, drawn.weights.dtype, drawn.probabilities.dtype) == (np.int64, np.float32, np.float64)
        assert drawn.keys.shape == drawn.weights.shape == drawn.probabilities.shape
        assert 0 < len(keys) <= n if self.name == "epochs" else len(keys) == n
        assert set(keys) <= set(drawable)
        if self.name in ("distinct", "epochs"):
            assert len(set(keys)) == len(keys)
        if self.name == "epochs":
            self._check_no_key_is_starved(keys, drawable)
        if self.name == "fifo":
            assert keys == drawable[:n] and (drawn.weights == 1).all()
            return
        chances = self.probabilities(drawable)
        assert drawn.probabilities.tolist() == pytest.approx([chances[key] for key in keys], rel=1e-6)
        least = min(chances.values())
        assert drawn.weights.tolist() == pytest.approx([(least / chances[key]) ** self.beta for key in keys], rel=1e-5)

    def _check_no_key_is_starved(self, keys, drawable):
        """However rows that arrive during an epoch are treated, three draws of one key span a whole epoch."""
        self.turn += 1
        self.drawable_since = {key: self.drawable_since.get(key, self.turn) for key in drawable}
        for key in keys:
            self.turns[key].append(self.turn)
        start = max((self.turns[key][-3] for key in keys if len(self.turns[key]) >= 3), default=0)
        for key, since in self.drawable_since.items():
            assert since > start or max(self.turns[key], default=0) >= start, f"{key} was left out of an epoch"


@dataclass
class Step:
    observation: object
    next_observation: object
    fields: dict  # action, reward and any others
    terminated: bool
    truncated: bool
    first: bool = False  # whether the writer said so
    key: int = -1
    successor_unknown: bool = False


@dataclass
class Episode:
    steps: list = field(default_factory=list)
    writes: list = field(default_factory=list)  # for each observation, the number of the write that brought it
    ended: bool = False
    renewals: dict = field(default_factory=dict)  # the writes in which a step's observation may have been stored again

    def row(self, t):
        step, cut = self.steps[t], self.ended and t == len(self.steps) - 1 and not self.steps[t].terminated
        return {
            **step.fields,
            "observation": step.observation,
            "next_observation": step.next_observation,
            "terminated": step.terminated,
            "truncated": step.truncated or cut,
            "first": t == 0,
        }

    @property
    def ends(self):
        return [len(self.steps) - 1] if self.ended else []

    def with_successors(self):
        """The episode as a view that needs next observations has it."""
        last = self.steps[-1]
        return replace(self, steps=self.steps[:-1]) if last.successor_unknown and not last.terminated else self


class Stream:
    """Episodes end to end."""

    def __init__(self, episodes):
        self.places = [(episode, t) for episode in episodes for t in range(len(episode.steps))]
        self.steps = [episode.steps[t] for episode, t in self.places]
        self.ends = [i for i, (episode, t) in enumerate(self.places) if t in episode.ends]

    def row(self, i):
        episode, t = self.places[i]
        return episode.row(t)


def same(a, b):
    a, b = list(named_leaves(a)), list(named_leaves(b))
    return len(a) == len(b) and all(p == q and np.array_equal(x, y) for (p, x), (q, y) in zip(a, b, strict=True))


class Episodes:
    """Every episode that a replay was given, and which of their steps its slots may still hold.

    A write is one step of some streams. Its slots are in an order that is left open, and a first stack of frames that
    is not padded takes an open number of them, so the slots used so far are known only between two bounds. A stream
    that was silent until its last observation was evicted may store that observation again.
    """

    def __init__(self, capacity, frame_stack=1, least_room=None):
        self.capacity, self.least_room = capacity, least_room or capacity  # less, where a budget of bytes evicts
        self.frame_stack, self.episodes, self.open = frame_stack, [], {}
        self.streams = collections.defaultdict(list)
        self.least_slots, self.most_slots = [0], [0]  # before each write, and after the last

    def write(self, source, steps, is_padded=lambda observation: True):
        number, slots, spare = len(self.least_slots) - 1, len(steps), 0
        for column, step in enumerate(steps):
            episode = self.open.pop((source, column), None)
            if episode and (step.first or not same(step.observation, episode.steps[-1].next_observation)):
                episode.ended = True
            if episode is None or episode.ended:
                self.episodes.append(episode := Episode(writes=[number]))
                self.streams[source, column].append(episode)
                slots, spare = slots + 1, spare + (0 if is_padded(step.observation) else self.frame_stack - 1)
            elif not self._surely_holds(episode, len(episode.steps)):
                episode.renewals[len(episode.steps)], spare = number, spare + self.frame_stack
            episode.steps.append(step)
            episode.writes.append(number)
            episode.ended = step.terminated or step.truncated or step.successor_unknown
            if not episode.ended:
                self.open[source, column] = episode
        self.least_slots.append(self.least_slots[-1] + slots)
        self.most_slots.append(self.most_slots[-1] + slots + spare)

    def cut(self, *sources):
        """End the open episodes of these sources, or of all."""
        for stream in [stream for stream in self.open if not sources or stream[0] in sources]:
            self.open.pop(stream).ended = True

    def clear(self):
        self.episodes, self.open, self.streams = [], {}, collections.defaultdict(list)

    def _oldest_frame(self, episode, t):
        return episode.writes[max(0, t - self.frame_stack + 1)]

    def _surely_holds(self, episode, t):
        return self.most_slots[-1] - self.most_slots[self._oldest_frame(episode, t)] <= self.least_room

    def _may_hold(self, episode, t):
        write = max([self._oldest_frame(episode, t), *(w for step, w in episode.renewals.items() if step <= t)])
        return self.least_slots[-1] - self.least_slots[write + 1] < self.capacity

    def bounds(self):
        """The keys of the steps that must be held, and of those that may be."""
        steps = [(episode, t, step.key) for episode in self.episodes for t, step in enumerate(episode.steps)]
        return [
            {key for episode, t, key in steps if holds(episode, t)} for holds in (self._surely_holds, self._may_hold)
        ]

    def holding(self, held, successors=False, across=False):
        """Each episode or stream with a step among the keys `held`, and the first such step. They lose their fronts
        only."""
        streams = [[each.with_successors() if successors else each for each in own] for own in self.streams.values()]
        for episode in map(Stream, streams) if across else itertools.chain(*streams):
            kept = [step.key in held for step in episode.steps]
            assert kept == sorted(kept)
            if any(kept):
                yield episode, kept.index(True)


class View:
    """`starts` gives the drawable steps of an episode, or of a stream, whose first held step is `oldest`."""

    next_observation, across_episodes = True, False


@dataclass(frozen=True)
class Transitions(View):
    n_step: int = 1
    gamma: float = 0.5  # sums of small integers are then exact

    def view(self):
        return rb.Transitions(n_step=self.n_step, gamma=self.gamma)

    def starts(self, episode, oldest):
        return range(oldest, len(episode.steps) - (0 if episode.ended else self.n_step - 1))

    def reach(self, episode, start):
        return [start], range(start, min(start + self.n_step, len(episode.steps)))

    def check(self, data, schema, places, held):
        assert_rows(data, {**drawn_schema(schema), "discount": NUMBER}, list(self.rows(places)))

    def rows(self, places):
        for episode, start in places:
            run = [episode.row(t) for t in self.reach(episode, start)[1]]
            last = {name: run[-1][name] for name in ("next_observation", "terminated", "truncated")}
            reward = sum(self.gamma**k * row["reward"] for k, row in enumerate(run))
            discount = 0.0 if last["terminated"] else self.gamma ** len(run)
            yield {**run[0], **last, "reward": reward, "discount": discount}


@dataclass(frozen=True)
class Hindsight(Transitions):
    """The achieved goal is an observation's `id`, and the desired one its `goal`."""

    strategy: str = "future"

    @staticmethod
    def reward(achieved, goal, info):
        return achieved % 7 + goal % 5 * 8

    def view(self):
        return rb.Hindsight(self.reward, self.strategy, 0.7, "id", "goal", self.gamma)

    def starts(self, episode, oldest):
        return range(oldest, len(episode.steps) * episode.ended)

    def rows(self, places, goals, held):
        for row, (episode, t), goal in zip(super().rows(places), places, goals, strict=True):
            if goal != row["observation"]["goal"]:
                steps = {"future": episode.steps[t:], "final": episode.steps[-1:], "episode": episode.steps}
                assert goal in [step.next_observation["id"] for step in steps[self.strategy] if step.key in held]
                row |= {name: {**row[name], "goal": goal} for name in ("observation", "next_observation")}
                row["reward"] = self.reward(row["next_observation"]["id"], goal, None)
            yield row

    def check(self, data, schema, places, held):
        rows = list(self.rows(places, data.observation.goal.tolist(), held))
        assert_rows(data, {**drawn_schema(schema), "discount": NUMBER}, rows)


@dataclass(frozen=True)
class Windows(View):
    length: int
    burn_in: int = 0
    stride: int = 1
    pad: bool = False
    tails: str = "none"
    pad_mode: str = "zeros"
    across_episodes: bool = False
    next_observation: bool = True
    observation_length: int | None = None
    keys: bool = False

    def view(self):
        return rb.Windows(**asdict(self))

    def __repr__(self):
        return repr(self.view())

    def starts(self, episode, oldest):
        last = len(episode.steps) - self.length
        if episode.ends:
            last = max(last, episode.ends[-1] if self.tails == "all" else 0 if self.pad else last)
        return [start for start in range(0, last + 1, self.stride) if max(0, start - self.burn_in) >= oldest]

    def reach(self, episode, start):
        """The steps that a draw is for, and those that it touches."""
        end = min(start + self.length, len(episode.steps))
        return range(start, end), range(max(0, start - self.burn_in), end)

    def check(self, data, schema, places, held):
        schema, runs = {**drawn_schema(schema), "mask": FLAG}, []
        if not self.next_observation:
            del schema["next_observation"]
        step_keys = np.full((self.burn_in + self.length, len(places)), -1)
        for i, (episode, start) in enumerate(places):
            runs.append(run := masked(episode, times := range(start - self.burn_in, start + self.length)))
            for row, t in enumerate(times):
                if run[row]:
                    step_keys[row, i] = episode.steps[t].key
                elif self.pad_mode == "edge":
                    run[row] = {**episode.row(0 if t < 0 else len(episode.steps) - 1), "mask": False}
        data = data._asdict()
        if self.keys:
            np.testing.assert_array_equal(data.pop("step_key"), step_keys, strict=True)
        assert_runs(
            data, schema, runs, None if self.observation_length is None else self.burn_in + self.observation_length
        )


@dataclass(frozen=True)
class WholeEpisodes(View):
    def view(self):
        return rb.Episodes()

    def starts(self, episode, oldest):
        return [0] if episode.ended and oldest == 0 else []

    def reach(self, episode, start):
        return range(len(episode.steps)), range(len(episode.steps))

    def check(self, data, schema, places, held):
        runs = [masked(episode, range(len(episode.steps))) for episode, _ in places]
        assert_runs(data, {**drawn_schema(schema), "mask": FLAG}, runs)


def masked(episode, times):
    return [{**episode.row(t), "mask": True} if 0 <= t < len(episode.steps) else None for t in times]


def drawn_schema(schema):
    flags = dict.fromkeys(("terminated", "truncated", "first"), FLAG)
    schema = {name: part for name, part in schema.items() if leaves(part)}
    return {"reward": NUMBER, **schema, **flags, "next_observation": schema["observation"]}
