"""`RunLog`: a run's parameters and its progress, in the files that rlpyt, viskit and TensorBoard use."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import json
import math
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.core.checks import as_int, require, switched_on, true_or_false
from rlbuffers.core.errors import ConfigError, FormatError, RLBuffersError, StorageError
from rlbuffers.core.files import replacing
from rlbuffers.core.text import describe
from rlbuffers.runs import names
from rlbuffers.runs.csv_writer import CsvWriter, LogPosition
from rlbuffers.runs.event_writer import EventWriter
from rlbuffers.runs.lock import RunLock
from rlbuffers.runs.names import EPISODES, ITERATION, LOG, PARAMS, RESTARTS, RUN_ID, SECONDS, STEPS, UPDATES
from rlbuffers.runs.params import flatten, params_to_json, read_params
from rlbuffers.runs.rollout_stats import RolloutStats
from rlbuffers.runs.row import Row, as_row

_TOTALS = (ITERATION, SECONDS, STEPS, EPISODES, UPDATES, RESTARTS)
_NON_NEGATIVE = re.compile(r"\d+(\.\d+)?(e[+-]\d\d)?")  # a number of at least 0, as `repr` writes it


class RunLog:
    """Records a run in `folder/run_<ID>`: its settings in `params.json`, and a row of `progress.csv` for each `write`.

    Args:
        folder: The experiment's folder, which is made if it is missing.
        params: The run's settings, as a nested dict, a dataclass or a namespace. Classes and functions are kept by
            name, and other objects as text. `run_ID` is added, and the folder's `name` unless one is given.
        run_id: The ID in `run_<ID>`. By default, the first free number. Without `resume`, one with rows is refused.
        resume: True continues the run `run_id` after its last whole row. A `state_dict()` continues it from the
            moment of that state, and drops the later rows.
        tensorboard: Whether to write TensorBoard's events too. By default, if TensorBoard is installed.
        subfolder: With False, the files go in `folder` itself, and no lock keeps a second process out.

    Attributes:
        path: The run's folder.
        run_id: The run's ID.
        totals: The latest value of each cumulative column, under its full name: `Diagnostics/Iteration`,
            `CumTime (s)`, `CumSteps`, `CumCompletedTrajs`, `CumRestarts`, and `CumUpdates` if you write that.

    `rlbuffers.lock` keeps the run to one process. `CumTime (s)` leaves out the pauses before a resume, and `CumSteps`
    is TensorBoard's step. A resume from a state drops the later rows from TensorBoard's view too.

    `Fill/<field>/Longest` counts final and bootstrap observations too. Of several axes that vary, `Longest` and `Limit`
    describe the one nearest to its maximum. Under `stream()`, the `Time/` columns add up to more than the wall time.

    On a full disk, rows wait in memory with one warning, and `state_dict` and `close` raise `StorageError`. If another
    program saves `progress.csv` during the run, that file is kept as `progress-1.csv` and a new one starts, with a
    warning. Resuming from a state whose rows were edited raises `FormatError`: restore the file, or move it away.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, RunLog(folder, {"lr": 3e-4}, tensorboard=False) as log:
    ...     with log.timed("learning"):
    ...         losses = [0.5, 0.25]
    ...     row = log.write(loss=losses, epsilon=0.1)
    >>> log.path.name, row["Diagnostics/Iteration"], row["lossAverage"]
    ('run_0', 0, 0.375)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        params: Any = None,
        *,
        run_id: int | str | None = None,
        resume: bool | Mapping[str, Any] = False,
        tensorboard: bool | None = None,
        subfolder: bool = True,
    ) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ConfigError(f"folder must be a path, got {describe(folder)}.")
        folder, given = Path(os.path.abspath(os.path.expanduser(folder))), params_to_json(params)
        run_id = given.get(RUN_ID) if run_id is None else run_id
        position, self.totals = _parse_state(resume) if not isinstance(resume, bool) else (None, {})
        subfolder = switched_on("subfolder", subfolder)
        if resume and subfolder and run_id is None:
            raise ConfigError("resume needs the run_id of the run to continue.")
        if tensorboard is None:
            tensorboard = importlib.util.find_spec("tensorboard") is not None
        elif tensorboard := true_or_false("tensorboard", tensorboard):
            require("tensorboard", "tensorboard")

        self._lock: RunLock | None = None
        try:
            if subfolder:
                self.run_id, self.path = _claim_run_folder(folder, run_id)
            else:
                self.run_id, self.path = folder.name if run_id is None else _checked_id(run_id), folder
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = RunLock(self.path) if subfolder else None
            self._csv = CsvWriter(self.path / LOG)
            self._open_csv(bool(resume), position)
            if params is not None or not resume or not (self.path / PARAMS).exists():
                self._write_params({"name": folder.name, **given, RUN_ID: self.run_id}, compare=resume is True)
            self._events = EventWriter(self.path, self._event_step() + 1 if self.totals else 0) if tensorboard else None
        except BaseException as error:
            self._unlock()
            if isinstance(error, OSError):
                raise StorageError(f"Cannot keep a log in {folder}: {error.strerror}.") from None
            raise
        self._stats, self._row_started = RolloutStats(), time.perf_counter()
        self._timed_parts: list[str] = []
        self._timed_until, self._closed, self._write_failed = self._row_started, False, False

    def _open_csv(self, resume: bool, position: LogPosition | None) -> None:
        log = self._csv.path
        if not resume:
            if has_rows(log):
                raise ConfigError(f"{self.path} already holds a run. Give another run_id, or resume=True.")
        elif position and position.rows and not log.exists():
            warnings.warn(f"{log} is missing, so the log starts again from here.", RuntimeWarning, stacklevel=3)
        elif position and position.rows:
            self._csv.resume(position)
        elif not position and log.exists():
            latest = self._csv.resume()
            if has_rows(log) and latest and ITERATION not in latest:
                raise FormatError(f"{log} is not as RunLog left it. Restore it, or give another run_id.")
            self._update_totals({name: float(cell) for name, cell in latest.items() if _NON_NEGATIVE.fullmatch(cell)})

    def _write_params(self, params: dict[str, Any], compare: bool) -> None:
        path = self.path / PARAMS
        if compare and path.exists():
            before, now = read_params(path), flatten(params)
            if changed := [name for name in {**before, **now} if before.get(name) != now.get(name)]:
                listed = ", ".join(f"{name} (was {before.get(name)!r:.40})" for name in changed)
                warnings.warn(f"{self.path} is resumed with other params: {listed}.", RuntimeWarning, stacklevel=3)
        with replacing(path) as file:
            file.write(json.dumps(params, indent=2).encode() + b"\n")

    def add(self, rollout: Rollout) -> None:
        """Count a rollout's steps, episodes, times and padding towards the next row. The rollout is not kept."""
        self._check_open()
        if not isinstance(rollout, Rollout):
            raise ConfigError(f"add takes a sampler's rollout, got {describe(rollout)}. Give other values to write.")
        self._stats.add(rollout)

    @contextlib.contextmanager
    def timed(self, part: str = "learning") -> Iterator[None]:
        """Count a `with` block's seconds towards the column `Time/<part>`, less those of timed blocks inside it."""
        as_row({part: 0})  # refuses a bad name now, and not at the next write
        self._update_timer()
        self._timed_parts.append(part)
        try:
            yield
        finally:
            self._update_timer()
            self._timed_parts.pop()

    def _update_timer(self) -> float:
        """Add the time since the last call to the innermost timed part. Returns the clock's reading."""
        now = time.perf_counter()
        if self._timed_parts:
            self._stats.seconds[self._timed_parts[-1]] += now - self._timed_until
        self._timed_until = now
        return now

    def write(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Row:
        """Write a row with these values, and with what `add` and `timed` have counted since the last row.

        Args:
            values: Numbers, texts, lists, arrays, tensors or dicts of them, by column name. A list, an array or a
                tensor becomes five columns, such as `lossAverage`. A value replaces an automatic column of its name.
            **more: Further values, for names that are identifiers.

        Returns:
            The row's cells by column name. If a value is refused with `ConfigError`, the log is unchanged.

        The row is in the file on return. A column may first appear in any row: the file is then replaced in one step,
        with `nan` in the earlier rows. Masked entries are left out. A name or a text that a spreadsheet could take for
        a formula or a number gets an apostrophe before it, as in `'=a` and `'007`.

        A dict's members become the columns `name/member`.
        """
        self._check_open()
        if not isinstance(values, Mapping | None):
            raise ConfigError(f"write takes a dict of values, got {describe(values)}. Give a rollout to add.")
        given = as_row(values or {}, more)
        for name in _TOTALS:
            if isinstance(total := given.get(name, 0), str) or not 0 <= total < 2**63:
                raise ConfigError(f"{name} must be a number of at least 0, got {total!r:.40}.")
        now = self._update_timer()
        row = {**self._automatic_columns(now - self._row_started, given), **given}
        self._stats, self._row_started = RolloutStats(), now
        self._update_totals(row)
        self._csv.add(row)
        if self._events:
            self._events.add(self._event_step(), row)
        try:
            self._flush()
        except StorageError as error:  # a full disk is no reason to stop the training
            if not self._write_failed:
                self._write_failed = True
                warnings.warn(f"{error} Its rows wait in memory.", RuntimeWarning, stacklevel=2)
        return row

    def _automatic_columns(self, elapsed: float, given: Mapping[str, Any]) -> Row:
        stats, previous_total = self._stats, self.totals.get
        row: Row = {
            ITERATION: previous_total(ITERATION, -1) + 1,
            SECONDS: round(previous_total(SECONDS, 0) + elapsed, 6),
        }
        if stats.steps or STEPS in given or STEPS in self.totals:
            steps = row[STEPS] = given.get(STEPS, previous_total(STEPS, 0) + stats.steps)
            new_steps = steps - previous_total(STEPS, 0)
            row[names.RATE] = round(new_steps / elapsed, 3) if new_steps > 0 and elapsed else math.nan
        if stats.steps:
            row[EPISODES] = previous_total(EPISODES, 0) + len(stats.returns)
            row[RESTARTS] = previous_total(RESTARTS, 0) + stats.restarts
            row[names.NEW_EPISODES] = len(stats.returns)
            row.update(as_row({**stats.return_lists(), "Length": stats.lengths}))
        return {**row, **stats.time_columns(elapsed), **stats.fill_columns()}

    def _update_totals(self, row: Mapping[str, Any]) -> None:
        for name in _TOTALS:
            if name in row:
                total = row[name]
                self.totals[name] = int(total) if total == int(total) else total

    def _event_step(self) -> int:
        return int(self.totals.get(STEPS, self.totals.get(ITERATION, 0)))

    def state_dict(self) -> dict[str, Any]:
        """Plain values for a checkpoint, to give as `resume`. The rows so far are first synced to the disk."""
        return {**self._flush(to_disk=True)._asdict(), "totals": dict(self.totals)}

    def _flush(self, to_disk: bool = False) -> LogPosition:
        try:
            position = self._csv.flush(to_disk)
            if self._events:
                self._events.flush()
        except OSError as error:
            raise StorageError(f"Cannot write the log in {self.path}: {error.strerror}.") from error
        self._write_failed = False
        return position

    def close(self) -> None:
        """Sync the rows to the disk and release the run's lock. After a `StorageError`, `close` may be retried."""
        if not self._closed:
            self._flush(to_disk=True)
            self._closed = True
            self._unlock()

    def _unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RLBuffersError(f"The log in {self.path} is closed. Open it again with its run_id and resume=True.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except StorageError:
            if failure is None:  # otherwise it would hide the block's own error
                raise

    def __repr__(self) -> str:
        return f"RunLog({str(self.path)!r})"


def has_rows(log: Path) -> bool:
    """Whether the file exists and has anything below its header."""
    with contextlib.suppress(FileNotFoundError), open(log, "rb") as file:
        return bool(file.readline() and file.read(1))
    return False


def _checked_id(run_id: Any) -> int | str:
    run_id = run_id if isinstance(run_id, str) or as_int(run_id) is None else as_int(run_id)
    if type(run_id) not in (int, str) or not re.fullmatch(r"[\w.+=,-]{1,200}", str(run_id)):
        raise ConfigError(f"run_id must be a number, or a word that can be in a folder's name, got {run_id!r:.80}.")
    return run_id


def _claim_run_folder(folder: Path, run_id: object) -> tuple[int | str, Path]:
    """A run's ID and its folder. Processes that start together get different numbers."""
    if run_id is not None:
        run_id = _checked_id(run_id)
        return run_id, folder / f"run_{run_id}"
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (path := folder / f"run_{number}").mkdir()
            break
    return number, path


def _parse_state(state: Any) -> tuple[LogPosition, dict[str, float]]:
    """The position and the totals in a `state_dict()`."""
    try:
        totals = {name: total for name, total in state["totals"].items() if name in _TOTALS and 0 <= total < 2**63}
        position = LogPosition(*(state[name] for name in LogPosition._fields))
        if len(totals) == len(state["totals"]) and all(type(number) is int and number >= 0 for number in position):
            return position, totals
    except (TypeError, KeyError, AttributeError, IndexError):
        pass
    raise ConfigError(f"resume must be True, False or a log's state_dict(), got {describe(state)}.")
