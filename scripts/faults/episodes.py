"""Faults in workers while they play whole episodes, or turn-based games."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import rlbuffers as rb
from faults import ledger
from faults.ledger import FAULTS, STEPS, Ledger, Policy
from faults.rounds import Round, expect
from faults.workers import TIMEOUT, arm, padded_arrays


class Game:
    """A `Ledger` as an AEC environment. Two players alternate, and each is paid 1 for every move of either."""

    possible_agents, agent_iter = ("even", "odd"), None

    def __init__(self, fuses: Any = None, column: int = 0) -> None:
        self._ledger = Ledger(fuses, column)

    def action_space(self, agent: str) -> None:
        return None

    def reset(self, seed: int | None = None) -> None:
        self._observation, self._over = self._ledger.reset(seed)[0], False
        self.agents, self._owed = list(self.possible_agents), dict.fromkeys(self.possible_agents, 0)
        self.agent_selection = "even"

    def last(self) -> tuple[Any, ...]:
        return self._observation, self._owed[self.agent_selection], self._over, False, {}

    def step(self, action: Any) -> None:
        mover, self.agent_selection = self.agent_selection, "odd" if self.agent_selection == "even" else "even"
        if self._over:
            self.agents.remove(mover)
            return
        self._observation, _, terminated, truncated, _ = self._ledger.step(action)
        self._over = terminated or truncated
        self._owed = {mover: 1, self.agent_selection: self._owed[self.agent_selection] + 1}


def _move(step: Any) -> rb.Decision:
    serial = ledger.check_observations(step.observation.values)
    return rb.Decision(serial % 1000, state=step.state + 1)


def play(round: Round) -> None:
    spec, seed = rb.BatchSpec(round.pick(1, 3, 16), round.pick(3, 4, 7)), int(round.rng.integers(1 << 30))
    served = [{"device": "cpu", **extra} for extra in ({}, {"groups": 2}, {"min_batch": 1}, {"min_batch": 3})]
    options = {"workers": round.pick(2, 3), **round.pick({}, {}, *served)}
    turns, maxima = round.pick(False, True), round.pick(True, False)
    round.setting = f"{spec}, {options}, {turns=}, {maxima=}"
    fuses, schema = (
        rb.allocate(ledger.FUSE, spec.B, shared=True),
        ledger.SCHEMA if maxima else ledger.SCHEMA_WITHOUT_MAXIMA,
    )
    kind, policy = (Game, _move) if turns else (Ledger, Policy())
    common: dict[str, Any] = {"schema": {**schema, "env_info": {}} if turns else schema, "seed": seed}
    options |= {"timeout": TIMEOUT, "on_failure": "restart", "max_restarts": 8, "start_method": "fork", **common}
    make = [partial(kind, fuses, b) for b in range(spec.B)]
    with (
        rb.SerialSampler(kind, policy, spec, **common) as undisturbed,
        (rb.GpuSampler if "device" in options else rb.CpuSampler)(make, policy, spec, **options) as sampler,
    ):
        for _ in range(3):
            column = _inject(round, fuses)
            while fuses.calls[column]:
                _check_episodes(round, sampler, undisturbed)
        if turns:
            _check_streams(round, sampler, fuses)


def _inject(round: Round, fuses: Any) -> int:
    fault, column = round.pick(*FAULTS), int(round.rng.integers(len(fuses.calls)))
    arm(round, fuses, column, fault, round.pick("step", "step", "reset"))
    round.tally.faults[fault] += 1
    return column


def _check_episodes(round: Round, sampler: Any, undisturbed: Any) -> None:
    ours, theirs = (each.collect_episodes(5, repeats=2) for each in (sampler, undisturbed))
    expect(ours.episodes == theirs.episodes, "a fault changed the episodes")
    parts = (padded_arrays([rollout.samples, rollout.next_observation()]) for rollout in (ours, theirs))
    expect([np.array_equal(*pair) for pair in zip(*parts, strict=True)], "a fault changed an episode's rows")
    round.tally.rows += int(ours.mask.sum())


def _check_streams(round: Round, sampler: Any, fuses: Any) -> None:
    """A restart may lose only the open move of each game that it cuts."""
    replay, moves, cuts = rb.Replay(sampler.agent_schema, 100_000), 0, 0
    for _ in range(3):
        column = _inject(round, fuses)
        while fuses.calls[column]:
            rollout = sampler.collect()
            moves, cuts = moves + rollout.mask.size, cuts + sum(len(restart.envs) for restart in rollout.restarts)
            own_moves = rollout.samples.observation.values.serial % STEPS // 2
            expect(rollout.samples.state == own_moves, "a player's state is not its own")
            for source, steps in rollout.agents.streams():
                replay.extend(steps, source=source)
    replay.cut()
    rows = replay.get(replay.keys())
    serial, following = map(ledger.check_observations, (rows.observation, rows.next_observation))
    left = ledger.length_of(serial) - serial % STEPS
    expect(
        (following == serial + np.minimum(left, 2)) & (rows.reward == following - serial), "a move's outcome is wrong"
    )
    expect((rows.terminated == (left <= 2)) & (rows.action == serial % 1000), "a move's flag or action is wrong")
    expect(len(set(serial.tolist())) == len(serial), "a move came twice")
    expect(moves - cuts - len(fuses.calls) <= len(serial) <= moves, "replay lost moves")
    round.tally.rows += len(serial)
