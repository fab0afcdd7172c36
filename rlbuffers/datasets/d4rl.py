"""D4RL's and d3rlpy 1's layout, in HDF5 or `.npz`: one array for each field, with every episode end to end."""

from __future__ import annotations

import re
from pathlib import Path

from rlbuffers.core.errors import FormatError
from rlbuffers.core.machine import available_memory
from rlbuffers.datasets.array_file import ArrayFile
from rlbuffers.datasets.columns import name_of, row_bytes
from rlbuffers.datasets.flat import FLAGS, FlatReader
from rlbuffers.datasets.reader import Counts, ReadOptions, SurveyProgress

_READ = {*FLAGS, "next_observations"}
_LOOKS_LIKE_AN_END = re.compile("done|term|trunc|time_?(out|limit)|next_|_start|first|last|_end", re.IGNORECASE)
_D4RL_TIME_LIMIT = 1000  # steps, in its locomotion tasks


def missing_d4rl_arrays(names: list[str]) -> list[str]:
    """The arrays that this layout needs, and that are not among a file's `names`."""
    needed = ("observations", "actions", "rewards", next((n for n in names if FLAGS.get(n) == "terminal"), "terminals"))
    return [name for name in needed if name not in names]


class D4rlReader(FlatReader):
    def __init__(self, path: Path, file: ArrayFile, options: ReadOptions) -> None:
        names = file.top
        self._stored = file.part(file.root, "observations", "observations", options.fields)
        arrays = self._stored | file.part(file.root, "actions", "actions")
        if "next_observations" in names:
            arrays |= file.part(file.root, "next_observations", "next_observations", options.fields)
        arrays |= {(name,): file.column(file.root, name) for name in ("rewards", *FLAGS) if name in names}
        arrays.update(file.infos(file.root, options.infos))
        format = f"{'d3rlpy 1' if 'episode_terminals' in names else 'D4RL'} {file.kind}"
        super().__init__(path, format, arrays, options.ends, close=file.close)
        # A flag or a successor under another name would be lost together with the episodes' ends.
        if unread := [name for name in names if name not in _READ and _LOOKS_LIKE_AN_END.search(name)]:
            self.notes.append(
                f"{', '.join(unread)} was not read. If it tells where episodes end, name it terminals, timeouts or"
                " next_observations."
            )

    def survey(self, progress: SurveyProgress) -> Counts:
        counts = super().survey(progress)
        nothing_marks_ends = not (self._marks_timeouts or self._successors or counts.ambiguous_ends)
        if nothing_marks_ends and self._steps > _D4RL_TIME_LIMIT:
            self.notes.append(
                f"It has no timeouts, and terminals is never set, so its {self._steps:,} steps load as one"
                " episode. If the environment was reset at a time limit, steps lead across the resets: add a timeouts"
                " array that is set on each episode's last row."
            )
        return counts

    def _check_written(self, progress: SurveyProgress) -> None:
        for key, column in self._stored.items():
            if not column.is_written():
                problem = f"{name_of(key)} declares {self._steps:,} rows, but some or all were never written"
                if self._steps * row_bytes(column) > available_memory():
                    raise FormatError(f"{problem}.")
                self.notes.append(f"{problem}. They hold HDF5's fill value.")
