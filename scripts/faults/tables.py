"""Faults in the writers of a shared or `path=` table, while they hold its lock and others go on using it."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import rlbuffers as rb
from faults import rows
from faults.ledger import NUMBER
from faults.rounds import Hang, Round, expect
from faults.rows import CAPACITY, LONGEST, STRIDE
from faults.victims import at_line, child, hitter, wait_until

_RECEIPTS = 4 * CAPACITY
_DESK = {"writes": NUMBER, "struck": NUMBER, "leave": NUMBER, "receipts": rb.Array((_RECEIPTS, 2), "int64")}


def play(round: Round) -> None:
    if in_file := round.pick(False, True):
        rows.new_table(round, path=round.folder / "table").close()
    shared = None if in_file else rows.new_table(round, shared=True)

    def open_table() -> Any:
        """No process keeps a file open from one fault to the next."""
        return rb.load(round.folder / "table") if in_file else shared

    desks = rb.allocate(_DESK, 2, shared=True)
    for _ in range(8):
        _inject(round, open_table, desks)
        held = rows.contents(round, open_table())
        # A write that never returned may have evicted for its own rows, and a step goes with its observation.
        receipts = desks.receipts.reshape(-1, 2)
        floor = max(receipts[:, 0].max(), *held, 0) - CAPACITY + 2 * (LONGEST + 1) + 1
        lost = [key for key, serial in receipts.tolist() if serial and key >= floor and held.get(key) != serial]
        expect(not lost, f"the rows with the keys {lost} were written, and are gone")


def _inject(round: Round, open_table: Callable[[], Any], desks: Any) -> None:
    fault = round.pick("kill", "kill", "kill", "raise", "raise", "stop", "hang")
    from_outside = fault == "kill" and round.pick(False, False, True)
    desks.struck[:] = desks.leave[:] = 0
    seeds, before = round.rng.integers(1 << 30, size=2), desks.writes.copy()
    with (
        child(_bystander, open_table, desks[0:1], seeds[0]) as bystander,
        child(_victim, open_table, desks[1:2], seeds[1], None if from_outside else fault) as victim,
    ):
        if from_outside:  # which may be in the middle of a copy in C
            wait_until(lambda: desks.writes[1] > before[1], victim)
            time.sleep(round.rng.uniform(0, 0.003))
        else:
            table = open_table()
            desks.leave[1] = -1  # it may now strike: opening a file takes the lock
            wait_until(lambda: desks.struck[1], victim)
        round.tally.faults[fault] += 1
        if fault in ("stop", "hang"):
            _check_timeout(table, victim.pid)
        if fault == "raise" or (fault == "stop" and round.pick(False, True)):
            os.kill(victim.pid, signal.SIGCONT)
            _check_progress(desks[1:2], victim)
        victim.kill()
        _check_progress(desks[0:1], bystander)
        desks.leave[0] = 1
        bystander.join()
        expect(bystander.exitcode == 0, "a process that was only using the table failed")


def _check_timeout(table: Any, pid: int) -> None:
    began = time.monotonic()
    try:
        table.sample(1, timeout=0.1)
    except rb.WaitTimeout as error:
        expect(f"process {pid} " in str(error), f"the holder is {pid}, but the error is: {error}")
    else:
        expect(False, "a draw went through while another process held the lock")
    if (waited := time.monotonic() - began) > 3:
        raise Hang(f"a timeout of 0.1 s came after {waited:.1f} s")


def _check_progress(desk: Any, process: Any) -> None:
    goal, began = desk.writes[0] + 2, time.monotonic()
    wait_until(lambda: desk.writes[0] >= goal, process)
    if (waited := time.monotonic() - began) > 3:
        raise Hang(f"a writer was blocked for {waited:.1f} s after the lock's holder had let go")


def _jobs(table: Any, desk: Any, rng: np.random.Generator, writer: int) -> Iterator[Callable[[], None]]:
    """Writes and updates without end. A receipt is kept for each row once its write has returned."""

    def fresh_serial() -> int:
        desk.writes[0] += 1
        return int(desk.writes[0] * 2 + writer) * STRIDE

    def write(count: int) -> None:
        keys = rows.write(table, first := fresh_serial(), count)
        for key, serial in zip(keys.tolist(), itertools.count(first)):
            receipt = desk.receipts[0, key % _RECEIPTS]
            receipt[1] = 0  # so that a receipt which a kill has torn is none
            receipt[0] = key
            receipt[1] = serial

    def write_in_two_parts() -> None:
        rows.write(table, first := fresh_serial(), 2, writer)
        rows.write(table, first + 2, 3, writer)

    def update() -> None:
        with contextlib.suppress(rb.NotEnoughData):
            drawn = table.sample(8, timeout=None if len(table) else 0)
            table.update_priorities(drawn.keys, rows.RAISED * rows.priority(rows.serials_of(drawn.data)))

    while True:
        yield (write_in_two_parts, update, *[partial(write, int(rng.integers(1, LONGEST + 1)))] * 3)[rng.integers(5)]


def _bystander(open_table: Callable[[], Any], desk: Any, seed: int) -> None:
    for job in _jobs(open_table(), desk, np.random.default_rng(seed), 0):
        if desk.leave[0]:
            return
        job()
        time.sleep(0.0005)


def _victim(open_table: Callable[[], Any], desk: Any, seed: int, fault: str | None) -> None:
    table, rng = open_table(), np.random.default_rng(seed)
    # Outside the lock's own code, which is not traced, the thread lock is held just when the file lock is.
    jobs, holding = _jobs(table, desk, rng, 1), table._lock.is_held_here
    for job in itertools.islice(jobs, rng.integers(30)):
        job()
    while fault and not desk.struck[0]:
        job = next(jobs)
        lines = at_line(job, 0, int, holding)
        with contextlib.suppress(KeyboardInterrupt):
            at_line(job, int(rng.integers(lines + 1) * -desk.leave[0]), hitter(fault, desk.struck), holding)
    for job in jobs:
        job()
