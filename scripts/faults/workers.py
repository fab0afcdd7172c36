"""Faults in a sampler's workers: inside an environment at a chosen call, or from outside at any moment."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import psutil

import rlbuffers as rb
from faults import ledger
from faults.ledger import EPISODES, FAULTS, PLACES, STEPS, Ledger, Policy
from faults.rounds import Hang, Leak, Round, expect, shared_memory
from rlbuffers.buffers import arena
from rlbuffers.buffers.step import KEY_STRIDE
from rlbuffers.core.tree import leaves

TIMEOUT = 0.25
_NOTICE = 1.0  # seconds within which a death must be raised


def play(round: Round) -> None:
    spec, seed = rb.BatchSpec(round.pick(1, 5, 16), round.pick(3, 4, 7)), int(round.rng.integers(1 << 30))
    options = {
        "workers": round.pick(2, 3, 4),
        "start_method": round.pick(*["fork"] * 15, "spawn"),
        "on_failure": round.pick("restart", "restart", "raise"),
        **round.pick({}, {}, {"device": "cpu"}, {"device": "cpu", "groups": 2}, {"device": "cpu", "min_batch": 2}),
    }
    streaming, memfd, helpers = round.pick(False, True), round.pick(True, True, False), round.pick(*[False] * 5, True)
    maxima = round.pick(True, False)
    round.setting = f"{spec}, {options}, {streaming=}, {memfd=}, {helpers=}, {maxima=}"
    fuses = rb.allocate(ledger.FUSE, spec.B, shared=True)
    make = [partial(Ledger, fuses, b, round.folder if helpers else None) for b in range(spec.B)]
    kind = rb.GpuSampler if "device" in options else rb.CpuSampler
    common: dict[str, Any] = {"schema": ledger.SCHEMA if maxima else ledger.SCHEMA_WITHOUT_MAXIMA, "seed": seed}
    with (
        mock.patch.object(arena, "USE_MEMFD", memfd),
        rb.SerialSampler(Ledger, Policy(), spec, **common) as undisturbed,
        kind(make, Policy(), spec, timeout=TIMEOUT, max_restarts=8, **common, **options) as sampler,
    ):
        audit = _Audit(round, sampler.stream().__next__ if streaming else sampler.collect, undisturbed)
        if options["on_failure"] == "restart":
            for _ in range(6):
                _survive(round, audit, sampler, fuses, streaming)
            audit.check_replay()
        else:
            _report(round, audit, fuses)
        names = {name for name in shared_memory() if name.startswith("/dev/shm")}
    del sampler, audit
    _check_gone(round, names)


class _Audit:
    """Takes rollouts, and checks each by itself, against the one before, and against a sampler without faults."""

    def __init__(self, round: Round, take: Callable[[], Any], undisturbed: Any) -> None:
        self._round, self._take, self._undisturbed = round, take, undisturbed
        self._replay = rb.Replay(undisturbed.schema, 100_000)
        self._before: Any = None
        self._intact = np.ones(undisturbed.spec.B, bool)
        self._seeds: set[int] = set()
        self.causes: list[str] = []

    def step(self) -> None:
        rollout, model, before = self._take().copy(), self._undisturbed.collect(), self._before
        ledger.check_rollout(rollout, Policy())
        expect(rollout.index == model.index, "a rollout is missing")
        cut = np.isin(np.arange(len(self._intact)), [b for restart in rollout.restarts for b in restart.envs])
        self._intact &= ~cut
        for ours, theirs in zip(padded_arrays(rollout.samples), padded_arrays(model.samples), strict=True):
            expect(ours[:, self._intact] == theirs[:, self._intact], "a fault changed another worker's column")
        serial, keys = rollout.samples.observation.serial[0], rollout.inputs().random_key[0]
        seeds = serial // (STEPS * EPISODES)
        expect(serial[cut] % (STEPS * EPISODES) == 0, "a replaced environment does not start at its first reset")
        expect(self._seeds.isdisjoint(seeds[cut].tolist()), "a replaced environment has an old seed")
        if before is not None:
            expect(cut | (serial == before.bootstrap_observation.serial), "an episode was cut, and no restart says so")
            expect(cut | (keys == before.inputs().random_key[-1] + KEY_STRIDE), "a column's random numbers jumped")
        self._seeds.update(seeds.tolist())
        self._replay.extend(rollout)
        self._before = rollout
        self.causes += [restart.cause for restart in rollout.restarts]
        self._round.tally.rows += rollout.samples.reward.size

    def check_replay(self) -> None:
        self._replay.cut()
        rows = self._replay.get(self._replay.keys())
        ledger.check_transitions(rows, rows.next_observation, cuts=True)
        serial = rows.observation.serial
        expect(len(serial) == (self._before.index + 1) * self._before.samples.reward.size, "replay lost steps")
        expect((rows.terminated | rows.truncated) != np.isin(serial + 1, serial), "a cut is no truncation in replay")


def padded_arrays(samples: Any) -> list[np.ndarray]:
    nests = (
        padded_arrays(leaf.padded(ledger.WIDTH)) if isinstance(leaf, rb.Jagged) else [leaf] for leaf in leaves(samples)
    )
    return [array for arrays in nests for array in arrays]


def _survive(round: Round, audit: _Audit, sampler: Any, fuses: Any, streaming: bool) -> None:
    known, fault, column = len(audit.causes), round.pick(*FAULTS), int(round.rng.integers(len(fuses.calls)))
    if fault in ("kill", "stop") and round.pick(False, True):
        pid = int(fuses.pid[column])
        with _signal_soon(pid, fault, round.rng.uniform(0, 0.005)):
            audit.step()
        while not any(f"pid {pid}," in cause for cause in audit.causes):
            audit.step()
    else:
        place = round.pick(
            "step", "step", "reset", "constructor", *["growth"] * ("ballast" in sampler.schema["env_info"])
        )
        arm(round, fuses, column, fault, place)
        if place == "constructor":  # which is reached in a replacement
            with _signal_soon(int(fuses.pid[column]), "kill", 0):
                round.tally.faults["kill"] += 1
        elif round.pick(False, False, False, True):
            known -= _evaluate_twice(sampler, fuses, column)  # a fault there costs no training worker
        while fuses.calls[column] or len(audit.causes) <= known:
            audit.step()
    round.tally.faults[fault] += 1
    for _ in range(1 + streaming):
        audit.step()


def _evaluate_twice(sampler: Any, fuses: Any, column: int) -> bool:
    """Whether the column's fault struck the evaluation."""
    sampler.get_attr("__class__")  # which waits for a stream, and for any replacement that it needs
    armed, fuses.evaluating[:] = bool(fuses.calls[column]), True
    episodes = sampler.evaluate(2 * len(fuses.calls))
    expect(episodes == sampler.evaluate(2 * len(fuses.calls)), "a fault changed an evaluation")
    fuses.evaluating[:] = False
    return armed and not fuses.calls[column]


def _report(round: Round, audit: _Audit, fuses: Any) -> None:
    fault, column = round.pick(*FAULTS), int(round.rng.integers(len(fuses.calls)))
    audit.step()
    arm(round, fuses, column, fault, place := round.pick("step", "reset"))
    try:
        while True:
            began = time.monotonic()
            audit.step()
    except rb.WorkerError as error:
        waited, text = time.monotonic() - began, str(error)
    round.tally.faults[fault] += 1
    words = {"kill": "SIGKILL", "stop": "SIGSTOP", "raise": "Injected", "hang": "in strike"}[fault]
    named = f"env {column} raised" if fault == "raise" else f"{place} of env {column}"
    expect(words in text and named in text, f"the error for {fault} in the {place} of env {column} is: {text}")
    if waited > _NOTICE + TIMEOUT * (fault in ("stop", "hang")):
        raise Hang(f"{fault} was raised after {waited:.2f} s")


def arm(round: Round, fuses: Any, column: int, fault: str, place: str) -> None:
    fuses.fault[column], fuses.place[column] = FAULTS.index(fault), PLACES.index(place)
    fuses.calls[column] = round.rng.integers(1, {"step": 20, "reset": 4, "constructor": 2, "growth": 2}[place])


@contextlib.contextmanager
def _signal_soon(pid: int, fault: str, seconds: float) -> Iterator[None]:
    def send() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):  # a busy machine may have timed it out already
            if psutil.Process() in (worker := psutil.Process(pid)).parents():
                worker.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

    timer = threading.Timer(seconds, send)
    timer.start()
    try:
        yield
    finally:
        timer.join()


def _check_gone(round: Round, names: set[str]) -> None:
    left: list[Any] = [name for name in names if os.path.exists(name)]
    for file in round.folder.iterdir():
        with contextlib.suppress(psutil.Error):
            helper = psutil.Process(int(file.name))
            if helper.cmdline() == ["sleep", "600"]:
                left.append(helper)
    if left:
        raise Leak(f"left behind: {left}")
