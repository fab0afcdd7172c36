"""The reader for formats that give one column for each field, with every episode end to end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets import columns
from rlbuffers.datasets.columns import TEXT, Column, Key, name_of
from rlbuffers.datasets.reader import Block, Counts, Ends, Reader, SurveyProgress, block_rows

# What each flag means. A boundary ends an episode, and where there are boundaries a terminal counts only at one.
FLAGS = {
    "terminals": "terminal",
    "terminations": "terminal",
    "terminated": "terminal",
    "timeouts": "timeout",
    "truncations": "timeout",
    "truncated": "timeout",
    "episode_terminals": "boundary",
}
_ROLES = FLAGS | {"next.truncated": "timeout"} | dict.fromkeys(("done", "dones", "next.done"), "done")  # either end


class _EndFlags(NamedTuple):
    terminated: np.ndarray
    truncated: np.ndarray
    ambiguous: np.ndarray  # the file does not tell a true end from a time limit


class _Observations(NamedTuple):
    """A range of N rows."""

    current: dict[Key, np.ndarray]  # with one more row, where the file has it
    successors: dict[Key, np.ndarray]  # the file's `next_observations`, if it has them
    continuous: np.ndarray | None  # [N]: whether each of those equals the next row of `current`


class FlatReader(Reader):
    """`arrays` has `observations` and `actions`, and any `next_observations`, `rewards`, `infos` and flags, by path.

    `episode_ends` has the row after each episode's last, where a format lists those. Without rewards, each reward is 0.
    """

    def __init__(
        self,
        path: Path,
        format: str,
        arrays: Mapping[Key, Column],
        ends: Ends,
        episode_ends: Column | None = None,
        close: Callable[[], Any] = lambda: None,
    ) -> None:
        super().__init__(path, format, close)

        def below(*names: str) -> dict[Key, Column]:
            return {key: column for key, column in arrays.items() if key[0] in names}

        self._observations, self._successors = below("observations"), below("next_observations")
        self._flags = {name: arrays[name,] for name in _ROLES if (name,) in arrays}
        self._others = below("actions", "rewards", "infos")
        self._steps = self._check()
        self._others.setdefault(("rewards",), np.broadcast_to(np.float32(0), self._steps))
        self._block = block_rows(sum(map(columns.row_bytes, [*self._observations.values(), *self._others.values()])))
        self._stray_terminals = self._jumps = 0
        self._ambiguous_as, self._episode_ends, self._stops = ends, episode_ends, np.zeros(0, np.int64)
        self._roles = {_ROLES[name] for name in self._flags} | ({"boundary"} if episode_ends is not None else set())
        self._has_terminals = bool(self._roles & {"terminal", "done"})
        self._marks_timeouts = "timeout" in self._roles or ("boundary" in self._roles and "done" not in self._roles)

    def _check(self) -> int:
        scalars: dict[Key, Column] = {(name,): column for name, column in self._flags.items()}
        scalars |= {key: column for key, column in self._others.items() if key[0] == "rewards"}
        first, column = next(iter(self._observations.items()))
        steps = columns.rows_of(first, column)
        for key, column in (self._observations | self._successors | self._others | scalars).items():
            if (rows := columns.rows_of(key, column)) != steps:
                advice = columns.info_advice(key)
                raise FormatError(f"{name_of(key)} has {rows:,} rows, but {name_of(first)} has {steps:,}.{advice}")
        for key, column in scalars.items():
            columns.check_scalars(key, column)
        now, after = (
            {name_of(key[1:]): (column.shape, column.dtype == TEXT) for key, column in part.items()}
            for part in (self._observations, self._successors)
        )
        if after and now != after:
            shapes = (", ".join(f"{name} {form[0]}".strip() for name, form in part.items()) for part in (after, now))
            raise FormatError("next_observations is {}, but observations is {}; they must be alike.".format(*shapes))
        return steps

    def _describe(self, measure_text: bool) -> None:
        fields = {}
        for key, column in (self._observations | self._others).items():
            alike = [column, *([self._successor_of(key)] if self._successors and key in self._observations else [])]
            longest = max(map(columns.longest_text, alike)) if measure_text and column.dtype == TEXT else 0
            fields[key] = columns.field_of(key, column.shape[1:], np.result_type(*(c.dtype for c in alike)), longest)
        fields["rewards",] = columns.reward_field(self._others["rewards",].dtype)
        self.schema = columns.step_fields(fields)

    def _successor_of(self, key: Key) -> Column:
        return self._successors["next_observations", *key[1:]]

    def survey(self, progress: SurveyProgress) -> Counts:
        self._describe(measure_text=False)
        progress.check_size(self._steps, self.schema)
        self._check_written(progress)
        if self._episode_ends is not None:
            self._stops = _checked_stops(self._episode_ends, self._steps)
        self._describe(measure_text=True)
        counts, last_end = Counts(self._steps, flagged=self._has_terminals), -1
        for start, stop in self._ranges():
            continuous = self._read_observations(start, stop).continuous if self._successors else None
            terminated, truncated, ambiguous = self._ends(start, stop, continuous)
            ended = terminated | truncated
            end_rows = np.append(last_end, start + np.flatnonzero(ended))
            counts.add_ends(np.diff(end_rows), ambiguous[ended])
            counts.episodes, last_end = counts.episodes + len(end_rows) - 1, end_rows[-1]
            if not self._successors:
                counts.lost += int((lost := ~terminated[ended]).sum())
                counts.lost_episodes += int((lost & (np.diff(end_rows) == 1)).sum())
            progress.advance(stop, self._steps)
        if self._stray_terminals:
            flag = next(name for name in self._flags if _ROLES[name] in ("terminal", "done"))
            by = " by episode_terminals" if self._episode_ends is None else ""
            self.notes.append(
                f"{flag} is set {self._stray_terminals:,} times in the middle of an episode{by}."
                " Those steps count as ordinary ones."
            )
        if self._jumps:
            self.notes.append(
                f"next_observations differs {self._jumps:,} times from the next row of observations, with no flag"
                " between them. Each such step ends an episode, as truncated."
            )
        return counts

    def _check_written(self, progress: SurveyProgress) -> None:
        """Called once the declared size is known to fit, and before any row is read."""

    def blocks(self) -> Iterator[Block]:
        for start, stop in self._ranges():
            now, after, continuous = self._read_observations(start, stop)
            terminated, truncated, _ = self._ends(start, stop, continuous)
            ends = terminated | truncated
            successors = {}
            for key, values in now.items():
                # Within an episode the next row is the successor, to the bit; a Replay would cut at any difference.
                successor = np.concatenate([values[1:], values[-1:]])[: stop - start]
                successor = successor.astype(np.result_type(values.dtype, after.get(key, values).dtype), copy=False)
                successor[ends] = after.get(key, values[: stop - start])[ends]
                successors["next_observation", *key[1:]] = successor
            parts = {key: values[: stop - start] for key, values in now.items()} | successors
            parts |= {key: column[start:stop] for key, column in self._others.items()}
            parts["rewards",] = parts["rewards",].reshape(-1)
            rows = columns.step_fields(parts) | {"terminated": terminated, "truncated": truncated}
            yield Block(rows, np.zeros_like(ends) if after else ends)

    def _ranges(self) -> Iterator[tuple[int, int]]:
        return ((start, min(start + self._block, self._steps)) for start in range(0, self._steps, self._block))

    def _read_observations(self, start: int, stop: int) -> _Observations:
        now = {key: column[start : stop + 1] for key, column in self._observations.items()}
        if not self._successors:
            return _Observations(now, {}, None)
        after, continuous = {key: self._successor_of(key)[start:stop] for key in now}, np.ones(stop - start, bool)
        for key, values in now.items():
            continuous[: len(values) - 1] &= _same_rows(values[1:], after[key][: len(values) - 1])
        return _Observations(now, after, continuous)

    def _ends(self, start: int, stop: int, continuous: np.ndarray | None) -> _EndFlags:
        """Besides at a flag, an episode ends where its observations jump, and where the file does."""
        marks = {role: np.zeros(stop + 1 - start, bool) for role in _ROLES.values()}
        for name, column in self._flags.items():
            values = columns.flags(name, column[start : stop + 1], start)
            marks[_ROLES[name]][: len(values)] |= values
        marks["terminal"] |= marks["done"] & ~marks["timeout"]
        first, last = np.searchsorted(self._stops, [start, stop], side="right")
        marks["boundary"][self._stops[first:last] - 1 - start] = True
        terminal, timeout = marks["terminal"][:-1], marks["timeout"][:-1]
        ends = timeout | (marks["boundary"][:-1] if "boundary" in self._roles else terminal)
        ends[-1] |= stop == self._steps
        if not self._has_terminals:  # as in most demonstrations: these ends are truncated, unless the user knows better
            terminal = ends & ~timeout
        if continuous is not None:
            self._jumps += int((~continuous & ~ends).sum())
            ends |= ~continuous
        # d3rlpy's, robomimic's and LeRobot's writers may also flag the steps just before a terminal one.
        self._stray_terminals += int((terminal & ~ends & ~(marks["terminal"] | marks["done"])[1:]).sum())
        # Some writers set terminals at every end, so it tells nothing where timeouts is set too, or is absent.
        ambiguous = terminal & (timeout if self._marks_timeouts and self._has_terminals else ends)
        ambiguous_as = self._ambiguous_as or ("terminated" if self._has_terminals else "truncated")
        terminated = terminal & ends & ~ambiguous if ambiguous_as == "truncated" else terminal & ends
        return _EndFlags(terminated, timeout | (ends & ~terminated), ambiguous)


def _checked_stops(column: Column, steps: int) -> np.ndarray:
    rule = "episode_ends must be cumulative counts of rows, such as np.cumsum(lengths)"
    plausible = len(column.shape) == 1 and column.dtype.kind in "iuf" and column.shape[0] <= max(steps, 1)
    if not plausible or ((stops := column[:]) != np.floor(stops)).any():
        raise FormatError(f"{rule}, but is {column.dtype} {list(column.shape)}, for {steps:,} rows.")
    if (empty := np.diff(stops.astype(np.float64), prepend=0) < 1).any():
        episode = int(np.argmax(empty))
        start = stops[episode - 1] if episode else 0
        raise FormatError(f"{rule}, but has episode {episode} run from row {start:,} to row {stops[episode]:,}.")
    if (last := stops.max(initial=0)) != steps:
        raise FormatError(f"{rule}, but ends at {last:,}, and the arrays have {steps:,} rows.")
    return stops.astype(np.int64)


def _same_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind == "f":  # one is the other, rounded
        narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            a, b = a.astype(narrower), b.astype(narrower)
    same = a == b
    if a.dtype.kind in "fc":
        same |= (a != a) & (b != b)
    return same.all(axis=tuple(range(1, same.ndim)))
