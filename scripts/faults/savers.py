"""Faults in a process that is saving a table over an earlier save, or whose table is growing."""

from __future__ import annotations

import contextlib
import copy
import os
import resource
import signal
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import rlbuffers as rb
from faults import rows
from faults.ledger import NUMBER
from faults.rounds import Leak, Round, expect
from faults.victims import at_line, child, hitter, wait_until
from rlbuffers.replay.storage import ring


@mock.patch.object(ring, "_LEAST_BYTES", 64)  # so that these small tables' heaps grow
def play(round: Round) -> None:
    table, folder, writes = rows.new_table(round), round.folder / "save", iter(range(1, 1000))
    desk = rb.allocate({"struck": NUMBER, "returned": NUMBER}, 1, shared=True)

    def grow() -> dict[int, int]:
        for _ in range(round.rng.integers(1, 15)):
            rows.write(table, next(writes) * rows.STRIDE, int(round.rng.integers(1, rows.LONGEST + 1)))
        return rows.contents(round, table)

    if table._store.grows:
        for _ in range(4):
            _interrupt_growth(round, table, writes)
    saved = grow()
    table.save(folder)
    table.save(round.folder / "trial")
    for _ in range(8):
        new, fault = grow(), round.pick("kill", "kill", "kill", "stop", "raise", "hang", "full disk")
        lines = at_line(lambda: table.save(round.folder / "trial"), 0, int, lambda: True)
        # Half of the faults go to the last lines, where one save takes the place of the other.
        line = lines - int(round.rng.integers(round.pick(lines, min(lines, 40))))
        desk[:] = 0
        with child(_save, table, folder, desk, fault, line, int(round.rng.integers(1, 2000))) as saver:
            wait_until(lambda: desk.struck[0] or desk.returned[0], saver)
            round.tally.faults[fault] += int(desk.struck[0])
            if fault in ("stop", "hang"):
                expect(rows.contents(round, rb.load(folder)) in (saved, new), "a save under way spoils the last one")
            if fault == "stop" and round.pick(False, True):
                while saver.is_alive():  # it may not have stopped yet
                    os.kill(saver.pid, signal.SIGCONT)
                    saver.join(0.01)
                expect(desk.returned[0], "a save that was stopped and continued failed")
            elif fault in ("raise", "full disk"):
                saver.join()
                expect(saver.exitcode == 0, f"a save met {fault}, and failed in another way")
        allowed = [new] if desk.returned[0] else [saved] if fault == "full disk" else [saved, new]
        expect((saved := rows.contents(round, rb.load(folder))) in allowed, "the folder holds the wrong save")
    table.save(folder)
    table.save(round.folder / "clean")
    if (count := _files(folder)) > _files(round.folder / "clean"):
        raise Leak(f"a whole save left the files of broken ones: {count} in all")


def _interrupt_growth(round: Round, table: Any, writes: Iterator[int]) -> None:
    """At a line of a write that resizes the heap, save as a signal handler would, and then stop the write."""
    while len(table) < rows.CAPACITY * 3 // 4:
        write = partial(rows.write, first=next(writes) * rows.STRIDE, count=rows.LONGEST)
        before, trial = rows.contents(round, table), copy.deepcopy(table)
        lines = at_line(partial(write, trial), 0, int, trial._lock.is_held_here)
        if trial.stats()["nbytes"] != table.stats()["nbytes"]:
            break
        write(table)
    else:
        return

    def save_and_stop() -> None:
        table.save(round.folder / "interrupted")
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        at_line(partial(write, table), 1 + int(round.rng.integers(lines)), save_and_stop, table._lock.is_held_here)
    round.tally.faults["raise"] += 1
    allowed = before, rows.contents(round, trial)  # it is not full, so nothing is evicted
    for each in (table, rb.load(round.folder / "interrupted")):
        expect(rows.contents(round, each) in allowed, "a write that resized the heap has left the wrong rows")


def _files(folder: Path) -> int:
    return sum(path.is_file() for path in folder.rglob("*"))


def _save(table: Any, folder: Path, desk: Any, fault: str, line: int, room: int) -> None:
    if fault == "full disk":  # a write beyond this limit fails as one to a full disk does
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            table.save(folder)
        except (OSError, rb.RLBuffersError):
            desk.struck[0] = 1
            return
    else:
        try:
            at_line(lambda: table.save(folder), line, hitter(fault, desk.struck), lambda: True)
        except KeyboardInterrupt:
            return
    desk.returned[0] = 1
