"""The imitation library's `.npz`: `obs`, `acts` and `rews` end to end, split by `indices`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets import columns
from rlbuffers.datasets.npz import Npz
from rlbuffers.datasets.reader import Block, Counts, Reader, ReadOptions, SurveyProgress, block_rows

IMITATION_ARRAYS = ("obs", "acts", "indices", "terminal")


class ImitationReader(Reader):
    """`terminal` is set for every episode that ran to its end, whether that was a true one or a time limit."""

    def __init__(self, path: Path, file: Npz, options: ReadOptions) -> None:
        super().__init__(path, "imitation .npz", file.close)
        names, self._ends = file.top, options.ends
        columns.chosen([], options.fields)
        if options.infos and "infos" in names:
            raise FormatError("imitation pickles its infos, and nothing is ever unpickled. Load it with infos=False.")
        self._arrays = {name: file.column(file.root, name) for name in names if name in (*IMITATION_ARRAYS, "rews")}
        for field, name in (("observation", "obs"), ("action", "acts")):
            column = self._arrays[name]
            text_bytes = columns.longest_text(column) if column.dtype == columns.TEXT else 0
            self.schema[field] = columns.field_of((name,), column.shape[1:], column.dtype, text_bytes)
        for name in self._arrays.keys() - {"obs", "acts"}:
            columns.check_scalars((name,), self._arrays[name])
        if "rews" in names:
            self.schema["reward"] = columns.reward_field(self._arrays["rews"].dtype)
        else:
            self.notes.append("It has no rewards, so every reward is 0.")

    def survey(self, progress: SurveyProgress) -> Counts:
        arrays, steps = self._arrays, self._arrays["acts"].shape[0]
        progress.check_size(steps, self.schema)
        episodes = arrays["indices"].shape[0] + 1
        if episodes > max(steps, 1):
            raise FormatError(f"indices splits it into {episodes:,} episodes, but acts has {steps:,} rows.")
        for name, needed in (("terminal", episodes), ("rews", steps), ("obs", steps + episodes)):
            if steps and name in arrays and arrays[name].shape[0] != needed:
                raise FormatError(
                    f"{name} has {arrays[name].shape[0]:,} rows, but {steps:,} acts in {episodes:,} episodes need"
                    f" {needed:,}. The format does not say which episode is at fault."
                )
        splits = arrays["indices"][:].reshape(-1)
        if (splits != np.floor(splits)).any():
            raise FormatError("indices holds numbers that are not whole.")
        self._stops = np.append(splits.astype(np.int64), steps)
        if steps and (empty := np.diff(self._stops, prepend=0) < 1).any():
            episode = int(np.argmax(empty))
            raise FormatError(
                f"episode {episode}: indices has it run from row {self._stops[episode - 1] if episode else 0:,} to"
                f" row {self._stops[episode]:,} of {steps:,} acts."
            )
        counts, terminal = Counts(steps, episodes), columns.flags("terminal", arrays["terminal"][:])
        if steps:
            counts.add_ends(np.diff(self._stops, prepend=0), terminal)
        self._terminal = terminal & (self._ends != "truncated")
        return counts

    def blocks(self) -> Iterator[Block]:
        arrays, steps = self._arrays, int(self._stops[-1])
        size = block_rows(columns.row_bytes(arrays["obs"]) + columns.row_bytes(arrays["acts"]))
        for start in range(0, steps, size):
            step = np.arange(start, stop := min(start + size, steps))
            episode = np.searchsorted(self._stops, step, side="right")
            place = step + episode  # each earlier episode has one observation more than it has steps
            observations = arrays["obs"][int(place[0]) : int(place[-1]) + 2]
            ends, terminal = self._stops[episode] == step + 1, self._terminal[episode]
            rows = {
                "observation": observations[place - place[0]],
                "action": arrays["acts"][start:stop],
                "reward": arrays["rews"][start:stop].reshape(-1) if "rews" in arrays else np.zeros(len(step), "f4"),
                "next_observation": observations[place - place[0] + 1],
                "terminated": ends & terminal,
                "truncated": ends & ~terminal,
            }
            yield Block(rows, np.zeros(len(step), bool))
