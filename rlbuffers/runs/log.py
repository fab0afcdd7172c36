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
from rlbuffers.runs.events import Events
from rlbuffers.runs.lock import RunLock
from rlbuffers.runs.names import EPISODES, ITERATION, LOG, PARAMS, RESTARTS, RUN_ID, SECONDS, STEPS, UPDATES
from rlbuffers.runs.params import flatten, plain_params, read_params
from rlbuffers.runs.sheet import Mark, Sheet
from rlbuffers.runs.tally import Tally
from rlbuffers.runs.values import as_row

_TOTALS = (ITERATION, SECONDS, STEPS, EPISODES, UPDATES, RESTARTS)
_TOTAL = re.compile(r"\d+(\.\d+)?(e[+-]\d\d)?")  # a number of at least 0, as `repr` writes it


class RunLog:
    """Writes `params.json` and `progress.csv` in `folder/run_<ID>`, which is `path`.

    `run_id` is by default the first free number. `resume` continues that run: True after its last whole row, or
    a `state_dict()` after the row that was then the last. `tensorboard` writes events too, by default if it is
    installed. With `subfolder=False` the files go in `folder` itself, which the caller keeps to one process.
    `totals` has the latest value of each column that counts up, such as `Diagnostics/CumSteps`, for reading.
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
        folder, given = Path(os.path.abspath(os.path.expanduser(folder))), plain_params(params)
        run_id = given.get(RUN_ID) if run_id is None else run_id
        mark, self.totals = _saved(resume) if not isinstance(resume, bool) else (None, {})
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
                self.run_id, self.path = _claim(folder, run_id)
            else:
                self.run_id, self.path = folder.name if run_id is None else _checked_id(run_id), folder
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = RunLock(self.path) if subfolder else None
            self._sheet = Sheet(self.path / LOG)
            self._open_sheet(bool(resume), mark)
            if params is not None or not resume or not (self.path / PARAMS).exists():
                self._write_params({"name": folder.name, **given, RUN_ID: self.run_id}, compare=resume is True)
            self._events = Events(self.path, self._step() + 1 if self.totals else 0) if tensorboard else None
        except BaseException as error:
            self._unlock()
            if isinstance(error, OSError):
                raise StorageError(f"Cannot keep a log in {folder}: {error.strerror}.") from None
            raise
        self._tally, self._since = Tally(), time.perf_counter()
        self._timers: list[str] = []
        self._timed_until, self._closed, self._failing = self._since, False, False

    def _open_sheet(self, resume: bool, mark: Mark | None) -> None:
        log = self._sheet.path
        if not resume:
            if has_rows(log):
                raise ConfigError(f"{self.path} already holds a run. Give another run_id, or resume=True.")
        elif mark and mark.rows and not log.exists():
            warnings.warn(f"{log} is missing, so the log starts again from here.", RuntimeWarning, stacklevel=3)
        elif mark and mark.rows:
            self._sheet.resume(mark)
        elif not mark and log.exists():
            latest = self._sheet.resume()
            if has_rows(log) and latest and ITERATION not in latest:
                raise FormatError(f"{log} is not as RunLog left it. Restore it, or give another run_id.")
            self._remember({name: float(cell) for name, cell in latest.items() if _TOTAL.fullmatch(cell)})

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
        """Count a rollout towards the next row: its steps, episodes, times and padding. It is not kept."""
        self._check_open()
        if not isinstance(rollout, Rollout):
            raise ConfigError(f"add takes a sampler's rollout, got {describe(rollout)}. Give other values to write.")
        self._tally.add(rollout)

    @contextlib.contextmanager
    def timed(self, part: str = "learning") -> Iterator[None]:
        """Count a block's time towards the column `Time/<part>`. An inner block's time is not also the outer's."""
        as_row({part: 0})
        self._charge_timer()
        self._timers.append(part)
        try:
            yield
        finally:
            self._charge_timer()
            self._timers.pop()

    def _charge_timer(self) -> float:
        now = time.perf_counter()
        if self._timers:
            self._tally.seconds[self._timers[-1]] += now - self._timed_until
        self._timed_until = now
        return now

    def write(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> dict[str, float | str]:
        """Write a row, and return it. It has these values, and what was added or timed since the row before.

        A list or an array becomes five columns, such as `lossAverage`. A value takes the place of a column of the
        log's own that has its name. A refused row leaves the log as it was.
        """
        self._check_open()
        if not isinstance(values, Mapping | None):
            raise ConfigError(f"write takes a dict of values, got {describe(values)}. Give a rollout to add.")
        given = as_row(values or {}, more)
        for name in _TOTALS:
            if isinstance(total := given.get(name, 0), str) or not 0 <= total < 2**63:
                raise ConfigError(f"{name} must be a number of at least 0, got {total!r:.40}.")
        now = self._charge_timer()
        row = {**self._own_columns(now - self._since, given), **given}
        self._tally, self._since = Tally(), now
        self._remember(row)
        self._sheet.add(row)
        if self._events:
            self._events.add(self._step(), row)
        try:
            self._flush()
        except StorageError as error:  # a full disk is no reason to stop the training
            if not self._failing:
                self._failing = True
                warnings.warn(f"{error} Its rows wait in memory.", RuntimeWarning, stacklevel=2)
        return row

    def _own_columns(self, elapsed: float, given: Mapping[str, Any]) -> dict[str, float | str]:
        tally, before = self._tally, self.totals.get
        row: dict[str, float | str] = {
            ITERATION: before(ITERATION, -1) + 1,
            SECONDS: round(before(SECONDS, 0) + elapsed, 6),
        }
        if tally.steps or STEPS in given or STEPS in self.totals:
            steps = row[STEPS] = given.get(STEPS, before(STEPS, 0) + tally.steps)
            new = steps - before(STEPS, 0)
            row[names.RATE] = round(new / elapsed, 3) if new > 0 and elapsed else math.nan
        if tally.steps:
            row[EPISODES] = before(EPISODES, 0) + len(tally.returns)
            row[RESTARTS] = before(RESTARTS, 0) + tally.restarts
            row[names.NEW_EPISODES] = len(tally.returns)
            row.update(as_row({"Return": tally.returns, "Length": tally.lengths}))
        return {**row, **tally.times(elapsed), **tally.fills()}

    def _remember(self, row: Mapping[str, Any]) -> None:
        self.totals.update({n: int(row[n]) if row[n] == int(row[n]) else row[n] for n in _TOTALS if n in row})

    def _step(self) -> int:
        return int(self.totals.get(STEPS, self.totals.get(ITERATION, 0)))

    def state_dict(self) -> dict[str, Any]:
        """Plain values for a checkpoint, to give as `resume`. The rows so far are on the disk when it returns."""
        return {**self._flush(to_disk=True)._asdict(), "totals": dict(self.totals)}

    def _flush(self, to_disk: bool = False) -> Mark:
        try:
            mark = self._sheet.flush(to_disk)
            if self._events:
                self._events.flush()
        except OSError as error:
            failure = StorageError(f"Cannot write the log in {self.path}: {error.strerror}.")
            raise failure from error
        self._failing = False
        return mark

    def close(self) -> None:
        """Raises `StorageError` if rows still cannot be written. It may then be called again."""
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
        with contextlib.suppress(*[StorageError] if failure else []):  # the first error is the one to see
            self.close()

    def __repr__(self) -> str:
        return f"RunLog({str(self.path)!r})"


def has_rows(log: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), open(log, "rb") as file:
        return bool(file.readline() and file.read(1))
    return False


def _checked_id(run_id: Any) -> int | str:
    run_id = run_id if isinstance(run_id, str) or as_int(run_id) is None else as_int(run_id)
    if type(run_id) not in (int, str) or not re.fullmatch(r"[\w.+=,-]{1,200}", str(run_id)):
        raise ConfigError(f"run_id must be a number, or a word that can be in a folder's name, got {run_id!r:.80}.")
    return run_id


def _claim(folder: Path, run_id: Any) -> tuple[int | str, Path]:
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


def _saved(state: Any) -> tuple[Mark, dict[str, float]]:
    try:
        totals = {name: total for name, total in state["totals"].items() if name in _TOTALS and 0 <= total < 2**63}
        mark = Mark(*(state[name] for name in Mark._fields))
        if len(totals) == len(state["totals"]) and all(type(number) is int and number >= 0 for number in mark):
            return mark, totals
    except (TypeError, KeyError, AttributeError, IndexError):
        pass
    raise ConfigError(f"resume must be True, False or a log's state_dict(), got {describe(state)}.")
