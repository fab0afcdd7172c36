"""An environment and a policy whose every row can be checked from the row alone, and faults to plant in them."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import rlbuffers as rb
from faults.rounds import expect
from rlbuffers.buffers.shared_heap import SharedHeap

WIDTH = 48
NUMBER = rb.Array((), "int64")
OBSERVATION = {"serial": NUMBER, "words": rb.Ragged((WIDTH,), "int64")}
SCHEMA = {"observation": OBSERVATION, "action": NUMBER, "state": NUMBER, "env_info": {"echo": NUMBER}}
SCHEMA_WITHOUT_MAXIMA = {
    **SCHEMA,
    "observation": {"serial": NUMBER, "words": rb.Ragged(None, "int64")},
    "env_info": {"echo": NUMBER, "ballast": rb.Ragged(None, "uint8")},
}
STEPS, EPISODES = 1 << 4, 1 << 16  # a serial number holds the seed, the episode and the step
FAULTS = ("kill", "stop", "raise", "hang")
PLACES = ("step", "reset", "constructor", "growth")
FUSE = {"pid": NUMBER, "fault": NUMBER, "place": NUMBER, "calls": NUMBER, "evaluating": rb.Array((), "bool")}


class Injected(Exception):
    pass


def strike(fault: str, variant: int = 0) -> None:
    """Go wrong in this process."""
    if fault == "raise":
        raise Injected
    if fault == "hang":
        ctypes.PyDLL(None).sleep(600) if variant % 2 else time.sleep(600)  # the first keeps the GIL
    os.kill(os.getpid(), signal.SIGSTOP if fault == "stop" else signal.SIGKILL)


def observation(serial: int) -> dict[str, Any]:
    return {"serial": serial, "words": np.full(serial % (WIDTH + 1), serial)}


def check_observations(batch: Any) -> np.ndarray:
    """Their serial numbers, provided that none is torn."""
    serial, (values, length) = batch.serial, batch.words
    expect(length == serial % (WIDTH + 1), "a row's length is not that of its serial number")
    if isinstance(batch.words, rb.Jagged):
        expect(values == serial.ravel()[batch.words.row], "a row is torn")
    else:
        expect(values == serial[..., None] * (np.arange(WIDTH) < length[..., None]), "a row is torn")
    return serial


def length_of(serial: Any) -> Any:
    return 1 + serial // STEPS * 7 % 11


def reward_for(serial: Any, action: Any) -> Any:
    return (serial + action) % 101


class Ledger:
    """`fuses` is shared with the caller, who arms this environment's row. `helpers` makes it start a process."""

    def __init__(self, fuses: Any = None, column: int = 0, helpers: Path | None = None) -> None:
        self._fuse = None if fuses is None else fuses[column : column + 1]
        if self._fuse is not None and not self._fuse.evaluating[0]:
            self._fuse.pid[0] = os.getpid()
        if helpers is not None:
            (helpers / str(os.posix_spawnp("sleep", ["sleep", "600"], os.environ))).touch()
        self._reach("constructor")

    def _reach(self, place: str) -> None:
        if (fuse := self._fuse) is not None and fuse.calls[0] and PLACES[fuse.place[0]] == place:
            fuse.calls[0] -= 1
            if not fuse.calls[0]:
                strike(FAULTS[fuse.fault[0]], os.getpid())

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        self._reach("reset")
        self._serial: int = (self._serial // STEPS + 1 if seed is None else seed * EPISODES) * STEPS
        return observation(self._serial), {}

    def step(self, action: Any) -> tuple[Any, int, bool, bool, dict[str, Any]]:
        self._reach("step")
        reward = reward_for(self._serial, int(action))
        self._serial += 1
        over, odd = self._serial % STEPS == length_of(self._serial), self._serial // STEPS % 2 == 1
        return observation(self._serial), reward, over and odd, over and not odd, self._info(action)

    def _info(self, action: Any) -> dict[str, Any]:
        """With a fault in the heap's growth, it has enough ballast to cause one."""
        if (fuse := self._fuse) is None or not fuse.calls[0] or PLACES[fuse.place[0]] != "growth":
            return {"echo": action, "ballast": []}
        map_file = SharedHeap._map

        def map_and_strike(path: str, size: int, grow: bool = False) -> np.ndarray:
            segment = map_file(path, size, grow)
            if grow:  # the file has grown, and nobody has been told
                self._reach("growth")
            return segment

        mock.patch.object(SharedHeap, "_map", staticmethod(map_and_strike)).start()
        return {"echo": action, "ballast": np.zeros(1 << 20, np.uint8)}


class Policy:
    def __init__(self, offset: int = 0) -> None:
        self.offset = offset

    def __call__(self, step: Any) -> rb.Decision:
        serial = check_observations(step.observation)
        action = (step.random()[..., 0] * 1000).astype(np.int64) + step.prev_action % 7 + self.offset
        return rb.Decision(action, {"saw": serial}, step.state + 1)


def check_transitions(rows: Any, following: Any, cuts: bool = False) -> None:
    """With `cuts`, as in a replay, any step may be marked as truncated."""
    serial = check_observations(rows.observation)
    expect(check_observations(following) == serial + 1, "a row's successor is not its own")
    expect(rows.reward == reward_for(serial, rows.action), "a reward is not that of its row")
    expect((rows.env_info.echo == rows.action) & (rows.policy_info.saw == serial), "a row's infos are not its own")
    expect((rows.state == serial % STEPS) & (rows.first == (serial % STEPS == 0)), "a state or a first is wrong")
    over, odd = serial % STEPS + 1 == length_of(serial), serial // STEPS % 2 == 1
    expect(rows.terminated == over & odd, "terminated is wrong")
    expect(rows.truncated >= over & ~odd if cuts else rows.truncated == over & ~odd, "truncated is wrong")


def check_rollout(rollout: Any, policy: Policy) -> None:
    samples = rollout.samples
    check_transitions(samples, rollout.next_observation())
    expect(samples.action == policy(rollout.inputs()).action, "an action is not the policy's answer to its row")
    ended = samples.observation.serial[samples.terminated | samples.truncated]
    expect([episode.length for episode in rollout.episodes] == length_of(ended).tolist(), "the episodes are wrong")
