"""Faults in a process that updates, clears and refills a shared or `path=` table, which may be compressed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import rlbuffers as rb
from faults.ledger import NUMBER
from faults.rounds import Round, expect
from faults.victims import at_line, child, hitter, wait_until

_ROWS = 24
# A state is so wide that a kill from outside often comes in the middle of its copy.
_IMAGE, _HALF = rb.Array((100,), "int64"), rb.Array((4096,), "int64")
_SCHEMA = {"observation": _IMAGE, "action": NUMBER, "state": {"h": _HALF, "c": _HALF}}
_PROGRESS = {"begun": NUMBER, "done": NUMBER, "struck": NUMBER}  # the versions of the last writes


def play(round: Round) -> None:
    kind, in_file = round.pick(rb.Table, rb.Replay), round.pick(False, True)
    options = {"compress": {"observation": round.pick(None, "lz4", "zstd")}, "selector": rb.Prioritized()}
    options |= {"path": round.folder / "table"} if in_file else {"shared": True}
    round.setting = f"{kind.__name__}, {options}"
    progress, newest_key = rb.allocate(_PROGRESS, 1, shared=True), -1
    with kind(_SCHEMA, _ROWS + 1, **options) as table:
        for _ in range(8):
            table.clear()
            keys = _fill(table, int(progress.begun[0]))
            expect(keys > newest_key, "a key was used again after clear")
            progress.done[:] = progress.begun
            _inject(round, table, progress)
            with rb.load(options["path"]) if in_file else contextlib.nullcontext(table) as survivor:
                newest_key = max(keys[-1], *_checked_keys(round, survivor, progress), 0)


def _inject(round: Round, table: Any, progress: Any) -> None:
    fault, before = round.pick(None, None, "kill", "raise"), progress.done[0]
    progress.struck[:] = 0
    with child(_victim, table, progress, round.rng.integers(1 << 30), fault) as victim:
        if fault:
            wait_until(lambda: progress.struck[0] and not victim.is_alive(), victim)
        else:
            wait_until(lambda: progress.done[0] > before, victim)
            time.sleep(round.rng.uniform(0, 0.003))
    round.tally.faults[fault or "kill"] += 1


def _checked_keys(round: Round, table: Any, progress: Any) -> np.ndarray:
    keys = table.keys()
    expect(len(table) == len(keys) and len(keys) in (0, _ROWS), "a clear or a write was left half done")
    if len(keys):
        rows = table.get(keys)
        version = rows.state.h[:, :1]
        expect((rows.state.h == version) & (rows.state.c == version), "a row is part old and part new")
        expect((version >= progress.done) & (version <= progress.begun), "an update that had returned is lost")
        expect((np.arange(_ROWS) == rows.action) & (rows.action == rows.observation.T), "another field has changed")
        expect(np.isin(table.sample(50).keys, keys), "a row that is gone was drawn")
    round.tally.rows += len(keys)
    return keys


def _state(version: int) -> dict[str, np.ndarray]:
    return dict.fromkeys("hc", np.full((_ROWS, *_HALF.shape), version))


def _fill(table: Any, version: int) -> np.ndarray:
    images, actions = np.arange(_ROWS + 1)[:, None].repeat(_IMAGE.shape[0], axis=1), np.arange(_ROWS)
    if isinstance(table, rb.Replay):
        return table.add_episode(images, actions, actions, state=_state(version))
    return table.extend({"observation": images[:-1], "action": actions, "state": _state(version)})


def _victim(table: Any, progress: Any, seed: int, fault: str | None) -> None:
    """With no `fault`, it only updates until it is killed."""
    rng = np.random.default_rng(seed)

    def update(version: int) -> None:
        table.update(table.keys(), state=_state(version))

    def refill(version: int) -> None:
        table.clear()
        _fill(table, version)

    def next_version(job: Callable[[int], None]) -> None:
        progress.begun[:] += 1
        job(int(progress.begun[0]))
        progress.done[:] = progress.begun

    work, holding = partial(next_version, refill if fault and rng.integers(2) else update), table._lock.is_held_here
    while not fault:
        work()
    while not progress.struck[0]:
        lines = at_line(work, 0, int, holding)
        with contextlib.suppress(KeyboardInterrupt):
            at_line(work, int(rng.integers(lines + 1)), hitter(fault, progress.struck), holding)
