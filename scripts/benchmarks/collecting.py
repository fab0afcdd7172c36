"""Work that does not fit T even steps: uneven step times, whole episodes and turn-based games."""

from __future__ import annotations

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

import rlbuffers as rb
from benchmarks.checks import check
from benchmarks.results import Results
from benchmarks.sampling import SPEED, sampler
from benchmarks.timing import Timing, progress, repeated
from benchmarks.workloads import WORKLOADS, T, Workload, environments, policies

_GAMES = 32
_games: list[Any] = []  # those of one process of the bare loop


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results = Results()
    for row in (uneven, episodes, turns):
        if not only or row.__name__ in only:
            progress(row.__name__)
            row(results, timing)
    return results


def uneven(results: Results, timing: Timing) -> None:
    """Eight workers whose steps sleep 1 ms, or 100 ms one time in twenty. Every side meets the same sleeps."""
    workload, served = Workload(environments.Sleepy, 8, np.zeros((), np.int64)), {"workers": 8, "device": "cpu"}
    with (
        sampler(rb.CpuSampler, workload, workers=8) as apart,
        sampler(rb.GpuSampler, workload, min_batch=1, **served) as ready,
        sampler(rb.GpuSampler, workload, **served) as in_step,
    ):
        samplers = {"CpuSampler": apart, "GpuSampler, min_batch=1": ready, "GpuSampler": in_step}
        rates = timing.race({name: repeated(each.collect) for name, each in samplers.items()})
        check((apart.collect().samples.reward == ready.collect().samples.reward).all(), "min_batch", "the same rows")
    results.show("steps a second", "uneven steps", {side: rate * T * 8 for side, rate in rates.items()})
    results.compare(
        "uneven steps: GpuSampler, min_batch=1 / CpuSampler", rates["GpuSampler, min_batch=1"], rates["CpuSampler"], 0.9
    )
    results.compare("uneven steps: GpuSampler / CpuSampler", rates["GpuSampler"], rates["CpuSampler"])


def episodes(results: Results, timing: Timing) -> None:
    """64 episodes of 1 to 200 steps on 16 HalfCheetahs, beside rollouts of HalfCheetah's own long episodes."""
    usual, lengths = replace(WORKLOADS["halfcheetah"], B=16), np.random.default_rng(0).integers(1, 201, 64).tolist()
    options = [{"length": length} for length in lengths]
    with (
        sampler(rb.CpuSampler, usual) as steps,
        sampler(rb.CpuSampler, replace(usual, make_env=environments.ShortCheetah)) as whole,
    ):
        rates = timing.race(
            {
                "collect": repeated(steps.collect),
                "collect_episodes": repeated(lambda: whole.collect_episodes(64, options=options)),
            }
        )
        check(
            whole.collect_episodes(64, options=options).mask.sum(0).tolist() == lengths,
            "collect_episodes",
            "the lengths",
        )
    real = {
        "collect": rates["collect"] * T * 16 / 1000,
        "collect_episodes": rates["collect_episodes"] * sum(lengths) / 1000,
    }
    results.show(SPEED, "HalfCheetah", real)
    results.compare(
        "64 episodes of 1 to 200 steps: collect_episodes / collect", real["collect_episodes"], real["collect"], 0.8
    )


def turns(results: Results, timing: Timing) -> None:
    """Connect Four, where each move takes the first free column."""
    workload = Workload(environments.connect_four, _GAMES, np.zeros((), np.int64))
    with sampler(rb.CpuSampler, workload, policies.first_legal) as running:
        cores, context = running.workers, multiprocessing.get_context("fork")
        with ProcessPoolExecutor(cores, context, _open_games, (_GAMES // cores,)) as pool:
            rates = timing.race(
                {"bare": lambda count: list(pool.map(_play, [count] * cores)), "CpuSampler": repeated(running.collect)}
            )
        totals = {episode.total_reward for episode in running.collect().agents.episodes}
        check(totals == {-1, 1}, "CpuSampler", "each game has a winner and a loser")
    moves = {"bare": _GAMES // cores * cores * T, "CpuSampler": _GAMES * T}
    rates = {side: rate * moves[side] / 1000 for side, rate in rates.items()}
    results.show(SPEED, "Connect Four", rates)
    results.compare(
        "Connect Four: CpuSampler / a bare AEC loop on every core", rates["CpuSampler"], rates["bare"], 0.85
    )


def _open_games(count: int) -> None:
    _games.extend(environments.connect_four() for _ in range(count))
    for game in _games:
        game.reset()


def _play(rollouts: int) -> None:
    for game in _games:
        left = rollouts * T
        while left:
            for _ in game.agent_iter():
                observation, _, terminated, truncated, _ = game.last()
                game.step(None if terminated or truncated else observation["action_mask"].argmax())
                if not (left := left - (not (terminated or truncated))):
                    break
            else:
                game.reset()
