"""Views: what a draw from a `Replay` returns for each step that the selector chose."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from rlbuffers.core.checks import real_number, true_or_false, whole_number
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree
from rlbuffers.replay.configurable import Configurable
from rlbuffers.replay.episodes.steps import Steps
from rlbuffers.schema.arrays import Array
from rlbuffers.schema.field import MAX_LENGTH, Schema

_WINDOW_FORMS = ("pad_mode", "across_episodes", "next_observation", "observation_length", "keys")


class Reach(NamedTuple):
    """Which steps a view can start from.

    Args:
        ahead: how many steps must have been stored from this step on, itself included. None waits for the
            episode's end.
        behind: how many steps before it must still be held, as far as its episode has them.
        stride: its place in its episode must be a multiple of this.
        tails: which steps are drawable too, where an ended episode has fewer than `ahead` steps left.

    The drawable steps of an ended episode of five steps:

    | tails   | ahead=3       | ahead=8       |
    |---------|---------------|---------------|
    | "none"  | 0, 1, 2       | none          |
    | "whole" | 0, 1, 2       | 0             |
    | "all"   | 0, 1, 2, 3, 4 | 0, 1, 2, 3, 4 |

    `View` has an example.
    """

    ahead: int | None = 1
    behind: int = 0
    stride: int = 1
    tails: Literal["none", "all", "whole"] = "none"


class View(Configurable):
    """Builds batches from steps. Give a subclass `reach`, `fields` and `fill`, and keep each argument of its
    constructor in an attribute of the same name.

    Set `needs_successors = False` to draw steps whose successor is unknown, and `across_episodes = True` to make the
    reach and the walks of `steps` follow the stream. A function among the arguments is left out of a save, so `rb.load`
    then asks for the view. A field with no maximum is a `Jagged` in `steps.get`, which can be read until `fill`
    returns. In `data`, such a field takes rows of a like field from `steps.get`, but no computed rows.

    >>> import rlbuffers as rb
    >>> class WithNextAction(rb.View):
    ...     reach = rb.Reach(ahead=2)
    ...     def fields(self, schema):
    ...         return {"next_action": schema["action"]}
    ...     def fill(self, steps, keys, data):
    ...         steps.read(keys, data)
    ...         data.next_action[...] = steps.get(steps.follow(keys, 2)[1]).action
    >>> schema = {"observation": rb.Array(), "action": rb.Array((), "int64")}
    >>> replay = rb.Replay(schema, 100, view=WithNextAction())
    >>> keys = replay.add_episode([0, 0, 0, 0], [5, 6, 7], [0, 0, 0])
    >>> replay.get(replay.keys()).next_action.tolist()
    [6, 7]
    """

    reach = Reach()
    needs_successors = True
    """Whether the view reads next observations. If so, it never meets a step whose successor is unknown, and the step
    before that one is its episode's last, and truncated."""
    across_episodes = False
    """Whether the reach and the walks go along a step's stream, through its episodes' ends."""

    def fields(self, schema: Mapping[str, Schema]) -> dict[str, Schema]:
        """What a batch has beside the stored fields, which are `schema`."""
        return {}

    def time_axes(self, steps: Steps, keys: np.ndarray | None) -> tuple[int | None, ...]:
        """The axes of a batch before that of the keys. Until the keys are known, a size that needs them is None."""
        return ()

    def fill(self, steps: Steps, keys: np.ndarray, data: ArrayTree) -> None:
        """Write `data`, which starts as empty rows, for the drawable `keys` [n]."""
        raise NotImplementedError

    def reachable(self, steps: Steps, keys: np.ndarray) -> int:
        """How many steps some draw can return, given all the drawable keys."""
        return len(keys)


class Transitions(View):
    """Single steps, [n], with n-step returns. The learner's target is `reward + discount * next_value`.

    `reward` is the discounted sum. `next_observation`, `terminated` and `truncated` are those of the last step summed,
    and `discount` is `gamma ** steps`, or 0 if that step terminated.

    Args:
        n_step: how many rewards are summed; fewer only at an episode's end.
        gamma: the discount for one step. It may be changed.

    >>> import rlbuffers as rb
    >>> replay = rb.Replay({"observation": rb.Array(), "action": rb.Array()}, 100, view=rb.Transitions(2, gamma=0.5))
    >>> batch = replay.get(replay.add_episode([0, 1, 2, 3], [0, 0, 0], [1, 2, 4], terminated=True))
    >>> batch.reward.tolist(), batch.discount.tolist()
    ([2.0, 4.0, 4.0], [0.25, 0.0, 0.0])
    """

    adjustable = ("gamma",)

    def __init__(self, n_step: int = 1, gamma: float = 0.99) -> None:
        self.n_step, self.gamma = whole_number("n_step", n_step), gamma

    @cached_property
    def reach(self) -> Reach:  # type: ignore[override]
        return Reach(self.n_step, tails="all")

    @property
    def gamma(self) -> float:
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._gamma = real_number("gamma", value, 0, 1)

    def fields(self, schema: Mapping[str, Schema]) -> dict[str, Schema]:
        return {"next_observation": schema["observation"], "discount": Array((), "float32")}

    def fill(self, steps: Steps, keys: np.ndarray, data: ArrayTree) -> None:
        steps.read_transitions(keys, self.n_step, self._gamma, steps.columns_up_to(data, "discount"))


class Windows(View):
    """[burn_in + length, n]: consecutive steps of an episode, with `next_observation` and `mask`.

    Args:
        length: the steps from a window's key on.
        burn_in: further steps before the key. Any that precede the episode's start are masked.
        stride: how far apart the keys lie, counted from the episode's start.
        pad: an episode shorter than `length` gives one window, masked at its end.
        tails: "all" also starts windows where fewer than `length` steps of an ended episode remain. With a stride of
            at most `length`, every step is then in some window.
        pad_mode: masked rows are empty, or with "edge" repeat the episode's first or last row.
        across_episodes: windows run on through the ends of a stream's episodes, and `first` marks each start. The
            stride then counts from the stream's start.
        next_observation: False leaves that field out. Steps whose successor is unknown are then drawn too.
        observation_length: observations are read only for the burn-in and this many rows, so their first axis is
            that much shorter.
        keys: adds `step_key`, each row's key for `Replay.update`, or -1 where it is masked.

    A `Replay` warns once of an episode whose end no window holds. Across episodes, only burn-in before the stream's
    start is masked, and `next_observation` is always the true successor. With `tails="all"` or `pad`, a window at the
    end of a stream's latest episode is masked too, until the stream goes on.

    >>> import rlbuffers as rb
    >>> schema = {"observation": rb.Array(), "action": rb.Array((), "int64")}
    >>> replay = rb.Replay(schema, 100, view=rb.Windows(2, stride=2, tails="all"))
    >>> keys = replay.add_episode([0, 0, 0, 0], [5, 6, 7], [0, 0, 0])
    >>> batch = replay.get(replay.keys())
    >>> batch.action.T.tolist(), batch.mask.T.tolist()
    ([[5, 6], [7, 0]], [[True, True], [True, False]])
    """

    # For a view that was pickled before it had these arguments.
    tails, pad_mode, next_observation, keys, _is_plain = "none", "zeros", True, False, True
    observation_length: int | None = None

    def __init__(
        self,
        length: int,
        burn_in: int = 0,
        stride: int = 1,
        pad: bool = False,
        tails: Literal["none", "all"] = "none",
        pad_mode: Literal["zeros", "edge"] = "zeros",
        across_episodes: bool = False,
        next_observation: bool = True,
        observation_length: int | None = None,
        keys: bool = False,
    ) -> None:
        self.length, self.burn_in = whole_number("length", length), whole_number("burn_in", burn_in, 0)
        self.stride, self.pad = whole_number("stride", stride), true_or_false("pad", pad)
        self.tails, self.pad_mode = one_of("tails", tails, "none", "all"), one_of("pad_mode", pad_mode, "zeros", "edge")
        self.across_episodes, self.keys = true_or_false("across_episodes", across_episodes), true_or_false("keys", keys)
        self.next_observation = self.needs_successors = true_or_false("next_observation", next_observation)
        if observation_length is not None:
            self.observation_length = whole_number("observation_length", observation_length, 0)
            if self.observation_length > self.length:
                raise ConfigError(f"observation_length is {observation_length}, but must be at most length, {length}.")
        self.reach = Reach(self.length, self.burn_in, self.stride, "whole" if self.pad and tails == "none" else tails)
        self._is_plain = all(getattr(self, name) == getattr(Windows, name) for name in _WINDOW_FORMS)

    def __repr__(self) -> str:
        """Without those of the rarer arguments that have their default."""
        config = self.config().items()
        shown = [
            (name, value) for name, value in config if name not in _WINDOW_FORMS or value != getattr(Windows, name)
        ]
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown)})"

    def _may_miss_ends(self) -> bool:
        skips = self.stride > (self.length if self.tails == "all" else 1)
        return not self.across_episodes and (skips or (self.reach.tails == "none" and self.length > 1))

    def _misses_ends(self, lengths: np.ndarray) -> np.ndarray:
        """For ended episodes of these `lengths`, whether no window has the last step."""
        latest_start = (lengths - (1 if self.tails == "all" else self.length)) // self.stride * self.stride
        return np.where(latest_start < 0, not self.pad, latest_start + self.length < lengths)

    def fields(self, schema: Mapping[str, Schema]) -> dict[str, Schema]:
        fields = _sequence_fields(schema)
        if not self.next_observation:
            del fields["next_observation"]
        return {**fields, "step_key": Array((), "int64")} if self.keys else fields

    def time_axes(self, steps: Steps, keys: np.ndarray | None) -> tuple[int | None, ...]:
        return (self.burn_in + self.length,)

    def fill(self, steps: Steps, keys: np.ndarray, data: ArrayTree) -> None:
        if self._is_plain:
            steps.read_sequences(keys, self.burn_in, data)
            return
        window = steps.follow(keys, self.length, self.burn_in)
        mask = np.greater_equal(window, 0, out=data.mask)
        if self.keys:
            data.step_key[...] = window
        if self.pad_mode == "edge" and not mask.all():
            # Keys rise along a window, and -1 is the greatest when it is read as unsigned.
            firsts = window.view(np.uint64).min(axis=0).view(np.int64)
            window = np.maximum(np.maximum.accumulate(window), firsts)
        observed = self.length if self.observation_length is None else self.observation_length
        steps.read_windows(window, data, self.burn_in + observed, self.next_observation)

    def reachable(self, steps: Steps, keys: np.ndarray) -> int:
        if not len(keys):
            return 0
        ahead, behind = self.length, self.burn_in
        low = max(keys[0] - steps.capacity, 0)
        marks = np.zeros(2 * steps.capacity + 1, bool)  # the last is for the key -1
        marks[keys - low] = True
        # A window with a drawable step on each side has nothing of its own.
        sides = steps.follow(keys, 2, 1)[::2]
        edges = keys[~marks[np.where(sides < 0, -1, sides - low)].all(axis=0)]
        for some in np.array_split(edges, 1 + len(edges) * (ahead + behind) // (1 << 20)):
            covered = steps.follow(some, ahead, behind)
            marks[covered[covered >= 0] - low] = True
        return int(marks.sum())


class Episodes(View):
    """[longest, n]: whole episodes that have ended, with `next_observation` and `mask`. A key is the first step's.

    >>> import rlbuffers as rb
    >>> replay = rb.Replay({"observation": rb.Array(), "action": rb.Array((), "int64")}, 100, view=rb.Episodes())
    >>> keys = replay.add_episode([0, 0, 0], [5, 6], [0, 0]), replay.add_episode([0, 0], [7], [0])
    >>> replay.get(replay.keys()).action.T.tolist()
    [[5, 6], [7, 0]]
    """

    reach = Reach(MAX_LENGTH, tails="whole")

    def fields(self, schema: Mapping[str, Schema]) -> dict[str, Schema]:
        return _sequence_fields(schema)

    def time_axes(self, steps: Steps, keys: np.ndarray | None) -> tuple[int | None, ...]:
        return (None if keys is None else int(steps.lengths(keys).max(initial=0)),)

    def fill(self, steps: Steps, keys: np.ndarray, data: ArrayTree) -> None:
        steps.read_sequences(keys, 0, data)

    def reachable(self, steps: Steps, keys: np.ndarray) -> int:
        return int(steps.lengths(keys).sum())


def one_of(name: str, value: str, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise ConfigError(f"{name} must be {listed}, got {describe(value)}.")
    return value


def observation_rows(view: View | None) -> int | None:
    """The size of the first axis of a batch's observations, if that is not the batch's own."""
    if isinstance(view, Windows) and view.observation_length is not None and view.observation_length < view.length:
        return view.burn_in + view.observation_length
    return None


def _sequence_fields(schema: Mapping[str, Schema]) -> dict[str, Schema]:
    return {"next_observation": schema["observation"], "mask": Array((), "bool")}
