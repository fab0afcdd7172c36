"""A rollout of a turn-based game, seen player by player.

A row is one move. The move is *closed* by the first row, from its own on, after which its player has the turn again
or has ended. The members of a row's `env_info` say what it closes:

first        whether this is its mover's first move
next_reward  what the next mover has been paid since its own latest move
ended        a list with an `Ended` for each player whose end this row has shown
carried      in row 0, a list with a `Carried` for each move that the rollout before has left open
info         what the schema declares of the mover's info
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlbuffers.buffers.step import Step
from rlbuffers.buffers.tensors import to_numpy, to_torch
from rlbuffers.core.arraytuple import namedarraytuple
from rlbuffers.core.checks import real_number
from rlbuffers.core.errors import SchemaError, warn
from rlbuffers.core.tree import ArrayOrTensor, ArrayTree, is_tensor, named_leaves, tree_map
from rlbuffers.core.varying import joined

TURN = ("values", "player")  # the members of the sampler's observation
TURN_OUTCOME = ("first", "next_reward", "ended", "carried", "info")

TurnSamples = namedarraytuple(
    "TurnSamples", "observation action reward terminated truncated first mask player state policy_info env_info"
)

# What `streams(**fields)` was given for the moves that it left open: by the rollout's index and the fields' names, and
# then by column and player.
OpenFields: TypeAlias = dict[tuple[int, frozenset[str]], dict[tuple[int, int], ArrayTree]]


class Ended(NamedTuple):
    player: int
    reward: float  # since its last move
    terminated: bool
    truncated: bool
    observation: Any  # its final one, or None
    state: Any  # what the policy returned with its last move, or None
    length: int
    total_reward: float


class Carried(NamedTuple):
    player: int
    first: bool
    observation: Any
    action: Any


class PlayerEpisode(NamedTuple):
    """One player's part in a game. `length` counts its moves, and `total_reward` has all that it was paid."""

    env_id: int
    player: int
    length: int
    total_reward: float


class _Moves(NamedTuple):
    """Arrays [T * B + carried]: each row's move, and then the carried ones."""

    column: np.ndarray
    player: np.ndarray
    first: np.ndarray
    closing_step: np.ndarray  # T if the move is still open
    end: np.ndarray  # the place in `ended` of its player's end, or -1 if the next turn closes it
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def has_turns(samples: ArrayTree) -> bool:
    return [getattr(part, "_fields", ()) for part in (samples.observation, samples.env_info)] == [TURN, TURN_OUTCOME]


class Turns:
    """What `rollout.agents` gives for a turn-based game. It expires with the rollout.

    A player's transition runs from one of its moves to its next turn or its end, with all that it was paid between.

    `max_steps` and `stagger` truncate every player. A game that `reset`, `collect_episodes` or a restart cuts loses its
    open moves, which have no outcome.
    """

    def __init__(self, rollout: Any) -> None:
        self._rollout, samples = rollout, rollout.samples
        self._T, self._B = T, B = samples.first.shape
        outcome, player, carried = samples.env_info, samples.observation.player, samples.env_info.carried
        self._ended, self._carried = ended, _ = outcome.ended.values, carried.values
        self._end_steps, self._end_columns = np.divmod(outcome.ended.row, B)
        next_player = np.concatenate([player[1:], rollout.bootstrap_observation.player[None]])

        # For each step, column and player: whether something closes a move there, and if it is an end, which.
        count = 1 + max(each.max(initial=0) for each in (player, next_player, ended.player, self._carried.player))
        goes_on = rollout.mask & ~(samples.terminated | samples.truncated)
        closes = goes_on[..., None] & (next_player[..., None] == np.arange(count))
        ends = np.full((T + 1, B, count), -1)
        at_ends = self._end_steps, self._end_columns, ended.player
        closes[at_ends], ends[at_ends] = True, np.arange(len(ended.player))
        next_closing = np.minimum.accumulate(np.where(closes, np.arange(T)[:, None, None], T)[::-1])[::-1]

        steps, columns = np.divmod(np.concatenate([np.arange(T * B), carried.row]), B)
        players = np.concatenate([player.reshape(-1), self._carried.player])
        closing = next_closing[steps, columns, players]
        end = ends[closing, columns, players]
        turn_reward = np.pad(outcome.next_reward, [(0, 1), (0, 0)])[closing, columns]
        reward, terminated, truncated = (
            np.pad(ended[name], (0, 1))[end] for name in ("reward", "terminated", "truncated")
        )
        first = np.concatenate([outcome.first.reshape(-1), self._carried.first])
        reward = np.where(end < 0, turn_reward, reward)
        self._moves = _Moves(columns, players, first, closing, end, reward, terminated, truncated)

    def _by_row(self) -> _Moves:
        """Arrays [T, B], without the carried moves."""
        self._rollout._check_current()
        return _Moves(*(array[: self._T * self._B].reshape(self._T, self._B) for array in self._moves))

    @property
    def closed(self) -> np.ndarray:
        """[T, B]: the moves whose outcome lies within the rollout. Give it to `minibatches` as `mask`."""
        return self._by_row().closing_step < self._T

    @property
    def samples(self) -> ArrayTree:
        """[T, B]: each move's `observation`, `action`, `player`, `state`, `policy_info` and `env_info`, with that
        player's own `reward`, `terminated`, `truncated` and `first`. A row is a transition where `mask`, which is
        `closed`, is set."""
        samples, moves = self._rollout.samples, self._by_row()
        outcome = moves.reward, moves.terminated, moves.truncated, moves.first
        rest = self.closed, moves.player, samples.state, samples.policy_info, samples.env_info.info
        return TurnSamples(samples.observation.values, samples.action, *outcome, *rest)

    @property
    def episodes(self) -> list[PlayerEpisode]:
        """Each player's episode that ended, in the order of `rollout.episodes`, and then by player."""
        ended, cut = self._ended, set(self._rollout._cut_rows())
        parts = self._end_steps, self._end_columns, ended.player, ended.length, ended.total_reward
        rows = [row for row in zip(*(part.tolist() for part in parts), strict=True) if row[:2] not in cut]
        episodes = [PlayerEpisode(*episode) for _, *episode in sorted(rows)]
        return sorted(episodes) if self._rollout._whole_episodes else episodes

    def next_observation(self) -> ArrayTree:
        """[T, B], newly built: what each mover saw at its next turn or its end. An open move repeats its own."""
        return _rows(self._observations(), self._successors()[: self._T * self._B].reshape(self._T, self._B))

    def _observations(self) -> ArrayTree:
        """One batch of the moves' observations, then the bootstrap's, and then those of the ends."""
        rows, last = _flat(self._rollout.samples.observation.values), self._rollout.bootstrap_observation.values
        return joined(rows, self._carried.observation, last, self._ended.observation.values)

    def _successors(self) -> np.ndarray:
        """The place in `_observations` of what each move led to."""
        moves, T, B, count = self._moves, self._T, self._B, len(self._moves.end)
        next_turn = np.where(moves.closing_step < T - 1, (moves.closing_step + 1) * B, count) + moves.column
        successors = np.where(moves.end < 0, next_turn, count + B + moves.end)
        return np.where(moves.closing_step < T, successors, np.arange(count))

    def next_values(self, value: ArrayOrTensor, value_fn: Callable[[Step], Any]) -> ArrayOrTensor:
        """[T, B]: the value of each mover's next turn or end, given each row's own `value`. An open move keeps its own.

        `value_fn(step)` returns [n] values, each for `step.observation.player`, as in `rollout.next_values`.
        """
        rollout, moves, values = self._rollout, self._by_row(), self._rollout._checked_values(value)
        result, by_turn = values.copy(), self.closed & (moves.end < 0)
        within, at_bootstrap = (
            by_turn & (moves.closing_step < self._T - 1),
            by_turn & (moves.closing_step == self._T - 1),
        )
        result[within] = values[moves.closing_step[within] + 1, moves.column[within]]
        if at_bootstrap.any():
            step = rollout._bootstrap_step()[moves.column[at_bootstrap]]
            result[at_bootstrap] = rollout._evaluate(value_fn, step, values.shape[2:])
        if (at_end := moves.end >= 0).any():
            ended, columns, samples = self._ended[moves.end[at_end]], moves.column[at_end], rollout.samples
            observation = samples.observation._like([ended.observation.values, ended.player])
            keys, first = rollout._keys(moves.closing_step[at_end] + 1, columns), np.zeros(len(columns), bool)
            step = Step(
                observation, _rows(samples.action, at_end), ended.reward, first, ended.state.values, columns, keys
            )
            result[at_end] = rollout._evaluate(value_fn, step, values.shape[2:])
        return to_torch(result, value.device) if is_tensor(value) else result

    def gae(
        self, value: ArrayOrTensor, next_value: ArrayOrTensor, gamma: float = 0.99, lam: float = 0.95
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """`rb.gae` along each player's own moves: the advantages and the returns, [T, B]. Open moves give 0."""
        gamma, lam = real_number("gamma", gamma, 0, 1), real_number("lam", lam, 0, 1)
        moves, closed, T = self._by_row(), self.closed, self._T
        values, next_values = map(self._rollout._checked_values, (value, next_value), ("value", "next_value"))
        if values.ndim != 2 or next_values.ndim != 2:
            problem = f"got the shapes {values.shape} and {next_values.shape}"
            raise SchemaError(problem, "Give [T, B] for both; squeeze a value head's last axis.", "value")
        dtype, values = np.result_type(np.float32, values, next_values), np.where(closed, values, 0).astype(np.float64)
        advantage = np.zeros((T + 1, self._B))  # where a trace stops, it goes on to the last row
        advantage[:T] = (
            moves.reward + gamma * np.where(closed & ~moves.terminated, next_values, 0).astype(np.float64) - values
        )
        next_move = np.where(closed & (moves.end < 0), moves.closing_step + 1, T)
        for t in reversed(range(T)):
            advantage[t] += gamma * lam * advantage[next_move[t], moves.column[t]]
        results = advantage[:T].astype(dtype), (advantage[:T] + values).astype(dtype)
        devices = [array.device for array in (value, next_value) if is_tensor(array)]
        return to_torch(results, devices[0]) if devices else results

    def streams(self, **fields: ArrayTree) -> Iterator[tuple[tuple[str, int, int], dict[str, Any]]]:
        """A name and the steps of each player of each column, for `replay.extend(steps, source=name)`.

        A move comes with the rollout that closes it, and so exactly once. `fields` [T, B, ...] are any other fields of
        the replay's schema. Give them for every rollout, since those of an open move are kept for the next.
        """
        rollout, moves, count = self._rollout, self._moves, self._T * self._B
        observations, actions = self._observations(), joined(_flat(rollout.samples.action), self._carried.action)
        is_closed, first, successors = moves.closing_step < self._T, moves.first.copy(), self._successors()
        extras, lacking = self._with_carried(fields) if fields else ({}, [])
        for place in lacking:  # the player's stream has a hole here, so its next move starts an episode
            is_closed[place] = False
            first[successors[place] : min(successors[place] + 1, count)] = True
        chosen = is_closed.nonzero()[0]
        chosen = chosen[np.lexsort((moves.closing_step[chosen], moves.player[chosen], moves.column[chosen]))]
        names = np.stack([moves.column[chosen], moves.player[chosen]], 1)
        columns = {
            "action": actions,
            "reward": moves.reward,
            "terminated": moves.terminated,
            "truncated": moves.truncated,
        }
        columns |= {"first": first, **extras}
        for own in np.split(chosen, np.flatnonzero(np.diff(names, axis=0).any(1)) + 1) if len(chosen) else ():
            steps = {"observation": _rows(observations, own), **_rows(columns, own)}
            steps["next_observation"] = _rows(observations, successors[own])
            yield (rollout.source, int(moves.column[own[0]]), int(moves.player[own[0]])), steps

    def _with_carried(self, fields: ArrayTree) -> tuple[ArrayTree, list[int]]:
        """The `fields` of every move, and the carried moves for which they were never given."""
        rollout, moves, count = self._rollout, self._moves, self._T * self._B
        for path, leaf in named_leaves(fields := to_numpy(fields)):
            if tuple(leaf.shape[:2]) != (self._T, self._B):
                problem = f"got the shape {tuple(leaf.shape)}, but the rollout is {(self._T, self._B)}"
                raise SchemaError(problem, "Give a value for each row.", path)
        names, rows = list(zip(moves.column.tolist(), moves.player.tolist(), strict=True)), _flat(fields)
        kept, now = rollout._open_fields, (rollout.index, frozenset(fields))
        earlier = kept.get((rollout.index - 1, frozenset(fields)), {})
        lacking = [place for place in range(count, len(names)) if names[place] not in earlier]
        extras = joined(rows, *(earlier.get(name) or _rows(rows, [0]) for name in names[count:]))
        is_open = (moves.closing_step == self._T) & np.pad(
            rollout.mask.reshape(-1), (0, len(names) - count), constant_values=True
        )
        for old in [key for key in kept if key[0] < rollout.index - 1]:
            del kept[old]
        kept[now] = {
            names[place]: _rows(extras, [place]) for place in is_open.nonzero()[0].tolist() if place not in lacking
        }
        if lacking:
            warn(
                f"{len(lacking)} moves from before rollout {rollout.index} are left out of its streams, since "
                f"streams() was not given their {', '.join(fields)}. Call it with the same fields for every rollout, "
                "in the sampler's process and before pickling the rollout."
            )
        return extras, lacking

    def _previous(
        self, actions: ArrayTree, opening_action: ArrayTree, no_action: ArrayTree, opening_reward: np.ndarray
    ) -> tuple[ArrayTree, np.ndarray]:
        """[T, B]: the action and the reward of each mover's own previous move, for `rollout.inputs`."""
        moves, T, B, count = self._moves, self._T, self._B, len(self._moves.end)
        previous = np.full((T, B), count + B)
        previous[0] = count + np.arange(B)
        by_turn = ((moves.closing_step < T - 1) & (moves.end < 0)).nonzero()[0]
        previous[moves.closing_step[by_turn] + 1, moves.column[by_turn]] = by_turn
        rewards = np.concatenate([moves.reward, opening_reward, np.zeros(1, np.float32)])
        return _rows(joined(_flat(actions), self._carried.action, opening_action, no_action), previous), rewards[
            previous
        ]


def _flat(tree: ArrayTree) -> ArrayTree:
    """[T, B, ...] as [T * B, ...]."""
    return tree_map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), tree)


def _rows(tree: ArrayTree, index: Any) -> ArrayTree:
    return tree_map(lambda leaf: leaf[index], tree)
