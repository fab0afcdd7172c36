"""`EnvSource`, which resets, steps, saves and loads some columns, and the `Recorder` of their results."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from rlbuffers.native import Writer
from rlbuffers.schema import Schema

Env: TypeAlias = Any  # the user's own object, with `reset` and `step`
Observe: TypeAlias = Callable[[Any, Any], Any]  # from an observation and its info to what is stored
Step: TypeAlias = Callable[[int], None]  # takes the number of the step
ResetOptions: TypeAlias = Mapping[str, Any] | None  # the `options` of an environment's `reset`
EnvFunction: TypeAlias = Callable[[Any, Any], Any]  # of an environment and its column; see `attributes`


class Recorder(Protocol):
    """Where the results of one source go.

    Environment `i` of the source has the row `t * rows_per_step + first_row + i` at step `t`. The observation that
    this step leads to goes `observation_lead` rows further on.
    """

    first_row: int
    rows_per_step: int
    observation_lead: int

    @property
    def write_observation(self) -> Writer:
        """Takes a row."""

    @property
    def write_reward(self) -> Writer:
        """Takes `i`, since only the current step's rewards are written."""

    @property
    def write_info(self) -> Writer | None:
        """Takes a row. It is None if no info is kept."""

    def action_reader(self, spaces: Sequence[Any], playing: list[int] | None) -> Callable[[int], Any]:
        """Compile the reading of a step's actions: a copy for each environment that plays, in the form of its space."""

    def write_last_info(self, row: int, info: Any) -> None:
        """In place of `write_info`, for the last step of an episode."""

    def write_end(self, row: int, observation: Any, terminated: Any, truncated: Any) -> None:
        """The flags and the final observation of an episode, before a reset can reuse its memory."""

    def write_reset_info(self, row: int, info: Any) -> None: ...

    def finish_step(self, t: int, cut: Sequence[int]) -> Sequence[int] | None:
        """After every environment's results. `cut` has each `i` whose episode the source itself has truncated.

        The result has each `i` whose episode ended. It is None if a column that lags ended twice in a row.
        """


class BatchRecorder(Recorder, Protocol):
    """A sampler's recorder, which takes whole batches too, and can be read."""

    schema: dict[str, Schema]
    length: int  # in steps

    def reader(self, name: str) -> Callable[[int], Any]:
        """Compile the reading of a row's `observation`, `action` or `state`, as a plain value of its own."""

    def write_memory(self, i: int, row: int, prev_action: Any, prev_reward: float, state: Any) -> None:
        """Replace what the policy will be reminded of at `row`, which is environment `i`'s next."""

    def clear_memory(self, i: int, row: int) -> None:
        """`write_memory` with what an episode starts from."""

    @property
    def write_observations(self) -> Writer:
        """Takes `t`, and the batch that step `t` starts from."""

    @property
    def write_last_observation(self) -> Writer:
        """`write_observation` for an episode's last, which may be None."""

    @property
    def write_infos(self) -> Writer:
        """Takes `t`, and a dict with an array for each key of `env_info`."""

    def batch_action_reader(self, space: Any) -> Callable[[int], Any]:
        """`action_reader` for actions that are batched as Gymnasium batches `space`."""

    def write_outcomes(self, t: int, rewards: Any, terminated: Any, truncated: Any) -> None: ...

    def ended(self, t: int) -> np.ndarray:
        """[n]: whether each episode has ended at step `t`."""

    def truncate(self, t: int, cut: Sequence[int]) -> None: ...

    def replace_final_observation(self, i: int, observation: Any) -> None:
        """Of an episode that the latest `finish_step` has reported. By default it is the one in the next row."""


class SavedCopy(NamedTuple):
    """One column's environment, pickled, or else the reason why it cannot be."""

    data: bytes | None
    problem: str = ""


class EnvSource:
    """The environments of some consecutive `columns`.

    `envs` has what `attributes` and the random policy reach for each column. `staggers` has the steps until each
    column's episode is cut once, or 0. `options` has what each column's resets get, unless they are given others.
    """

    columns: range
    envs: list[Env]
    staggers: list[int]
    options: list[ResetOptions]

    lags = False
    """Whether a column spends a step, which is no transition, on each reset."""
    finals_in_next_row = False
    """Whether a final observation is written as any other is, for the recorder to take from there."""
    steps_together = False
    """Whether its columns can only be reset and stepped all at once."""

    def complete_schema(
        self, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Sequence[int]
    ) -> dict[str, Schema]:
        """What the user did not declare. If that takes a reset, with these `seeds`, it stands for the next `reset`."""
        raise NotImplementedError

    def use_schema(self, schema: Mapping[str, Schema], clip_actions: bool) -> None:
        """Before the first reset."""

    def reset(self, recorder: BatchRecorder, arguments: Mapping[int, Mapping[str, Any]], t: int = 0) -> None:
        """Start new episodes at step `t` of the recorder, with the keyword arguments of `reset` for each column."""
        raise NotImplementedError

    def _with_options(self, i: int, keywords: Mapping[str, Any]) -> Mapping[str, Any]:
        """Each reset gets a copy of its options, since an environment may change them."""
        options = keywords.get("options", self.options[i])
        return keywords if options is None else {**keywords, "options": copy.deepcopy(options)}

    def set_staggers(self, staggers: Mapping[int, int]) -> None:
        """For some columns, after a reset or a load."""
        raise NotImplementedError

    def compile_step(self, recorder: BatchRecorder, playing: list[int] | None = None) -> Step:
        """One step of every column, with the resets that it calls for. It holds until `each` or `load` is called.

        For whole episodes, `playing` has each `i` whose episode is running. Its owner changes the list between steps,
        and calls `reset`. The other columns stand still, unless the source `steps_together`.
        """
        raise NotImplementedError

    def each(self, function: EnvFunction) -> dict[int, Any]:
        """`function` of every environment, by column."""
        raise NotImplementedError

    def save(self, generators: dict[range, list[Any]]) -> list[SavedCopy]:
        """For each column. `generators` receives the random generators that each environment holds, by its columns."""
        raise NotImplementedError

    def load(self, copies: Sequence[SavedCopy]) -> dict[int, str]:
        """Put saved environments in place of these. The result has the reason for each column where that failed."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError
