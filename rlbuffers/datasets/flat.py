"""D4RL's and d3rlpy 1's layout, in HDF5 or `.npz`: one array for each field, with every episode end to end."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.core.machine import available_memory
from rlbuffers.datasets import columns
from rlbuffers.datasets.array_file import ArrayFile, StoredColumn
from rlbuffers.datasets.columns import TEXT, Key, name_of
from rlbuffers.datasets.reader import Block, Counts, Ends, Infos, Reader, SurveyProgress, block_rows

_FLAGS = {
    "terminals": "terminal",
    "terminations": "terminal",
    "terminated": "terminal",
    "timeouts": "timeout",
    "truncations": "timeout",
    "truncated": "timeout",
    "episode_terminals": "boundary",
}
_READ = {*_FLAGS, "next_observations"}
_LOOKS_LIKE_AN_END = re.compile("done|term|trunc|time_?(out|limit)|next_|_start|first|last|_end", re.IGNORECASE)
_D4RL_TIME_LIMIT = 1000  # steps, in its locomotion tasks


class _EndFlags(NamedTuple):
    terminated: np.ndarray
    truncated: np.ndarray
    ambiguous: np.ndarray  # `terminals` is set, and may only mean that the time was up


class _Observations(NamedTuple):
    """A range of N rows."""

    current: dict[Key, np.ndarray]  # with one more row, where the file has it
    successors: dict[Key, np.ndarray]  # the file's `next_observations`, if it has them
    continuous: np.ndarray | None  # [N]: whether each of those equals the next row of `current`


def missing_flat_arrays(names: list[str]) -> list[str]:
    """The arrays that this layout needs, and that are not among a file's `names`."""
    needed = (
        "observations",
        "actions",
        "rewards",
        next((n for n in names if _FLAGS.get(n) == "terminal"), "terminals"),
    )
    return [name for name in needed if name not in names]


class FlatReader(Reader):
    def __init__(self, path: Path, file: ArrayFile, infos: Infos, ends: Ends) -> None:
        names = file.top
        super().__init__(path, f"{'d3rlpy 1' if 'episode_terminals' in names else 'D4RL'} {file.kind}", file.close)

        def below(name: str) -> dict[Key, StoredColumn]:
            found = dict(file.columns(file.root, name, (name,)))
            if not found:
                raise FormatError(f"{name} is an empty group.")
            return found

        self._observations = below("observations")
        self._successors = below("next_observations") if "next_observations" in names else {}
        self._flags = {name: file.column(file.root, name) for name in _FLAGS if name in names}
        self._others = below("actions") | {("rewards",): file.column(file.root, "rewards")}
        self._others.update(file.infos(file.root, infos))
        self._steps = self._check()
        self._block = block_rows(sum(map(columns.row_bytes, [*self._observations.values(), *self._others.values()])))
        self._stray_terminals = self._jumps = 0
        # A flag or a successor under another name would be lost together with the episodes' ends.
        if unread := [name for name in names if name not in _READ and _LOOKS_LIKE_AN_END.search(name)]:
            self.notes.append(
                f"{', '.join(unread)} was not read. If it tells where episodes end, name it terminals, timeouts or"
                " next_observations."
            )
        self._ambiguous_as, self._marks_timeouts = ends, any(_FLAGS[name] != "terminal" for name in self._flags)

    def _check(self) -> int:
        scalars: dict[Key, StoredColumn] = {(name,): column for name, column in self._flags.items()}
        scalars["rewards",] = self._others["rewards",]
        first, column = next(iter(self._observations.items()))
        steps = columns.rows_of(first, column)
        for key, column in (self._observations | self._successors | self._others | scalars).items():
            if (rows := columns.rows_of(key, column)) != steps:
                advice = columns.info_advice(key)
                raise FormatError(f"{name_of(key)} has {rows:,} rows, but {name_of(first)} has {steps:,}.{advice}")
            if column.blobs:
                raise FormatError(f"{name_of(key)} holds rows of varying length.")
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

    def _successor_of(self, key: Key) -> StoredColumn:
        return self._successors["next_observations", *key[1:]]

    def survey(self, progress: SurveyProgress) -> Counts:
        self._describe(measure_text=False)
        progress.check_size(self._steps, self.schema)
        self._check_written()
        self._describe(measure_text=True)
        counts, ended, last_end = Counts(self._steps), np.ones(1, bool), -1
        for start, stop in self._ranges():
            continuous = self._read_observations(start, stop).continuous if self._successors else None
            terminated, truncated, ambiguous = self._ends(start, stop, continuous)
            ended = np.concatenate([ended[-1:], terminated | truncated])
            end_rows = np.append(last_end, start + np.flatnonzero(ended[1:]))
            counts.add_ends(np.diff(end_rows), ambiguous[ended[1:]])
            counts.episodes, last_end = counts.episodes + len(end_rows) - 1, end_rows[-1]
            if not self._successors:
                counts.lost += int((lost := truncated & ~terminated).sum())
                counts.lost_episodes += int((lost & ended[:-1]).sum())
            progress.advance(stop, self._steps)
        if self._stray_terminals:
            self.notes.append(
                f"terminals is set {self._stray_terminals:,} times in the middle of an episode by episode_terminals."
                " Those steps count as ordinary ones."
            )
        if self._jumps:
            self.notes.append(
                f"next_observations differs {self._jumps:,} times from the next row of observations, with no flag"
                " between them. Each such step ends an episode, as truncated."
            )
        nothing_marks_ends = not (self._marks_timeouts or self._successors or counts.ambiguous_ends)
        if nothing_marks_ends and self._steps > _D4RL_TIME_LIMIT:
            self.notes.append(
                f"It has no timeouts, and terminals is never set, so its {self._steps:,} steps load as one"
                " episode. If the environment was reset at a time limit, steps lead across the resets: add a timeouts"
                " array that is set on each episode's last row."
            )
        return counts

    def _check_written(self) -> None:
        for key, column in self._observations.items():
            if not column.is_written():
                problem = f"{name_of(key)} declares {self._steps:,} rows, but some or all were never written"
                if self._steps * columns.row_bytes(column) > available_memory():
                    raise FormatError(f"{problem}.")
                self.notes.append(f"{problem}. They hold HDF5's fill value.")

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
        marks = {role: np.zeros(stop + 1 - start, bool) for role in _FLAGS.values()}
        for name, column in self._flags.items():
            values = columns.flags(name, column[start : stop + 1], start)
            marks[_FLAGS[name]][: len(values)] |= values
        terminal, timeout = marks["terminal"][:-1], marks["timeout"][:-1]
        ends = timeout | (marks["boundary"][:-1] if "episode_terminals" in self._flags else terminal)
        ends[-1] |= stop == self._steps
        if continuous is not None:
            self._jumps += int((~continuous & ~ends).sum())
            ends |= ~continuous
        # Some of d3rlpy's writers also flag the step before a terminal one.
        self._stray_terminals += int((terminal & ~ends & ~marks["terminal"][1:]).sum())
        # Some writers set terminals at every end, so it tells nothing where timeouts is set too, or is absent.
        ambiguous = terminal & (timeout if self._marks_timeouts else ends)
        terminated = terminal & ends & ~ambiguous if self._ambiguous_as == "truncated" else terminal & ends
        return _EndFlags(terminated, timeout | (ends & ~terminated), ambiguous)


def _same_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind == "f":  # one is the other, rounded
        narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            a, b = a.astype(narrower), b.astype(narrower)
    same = a == b
    if a.dtype.kind in "fc":
        same |= (a != a) & (b != b)
    return same.all(axis=tuple(range(1, same.ndim)))
