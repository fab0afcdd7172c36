"""Whether a side did the job: its last rollout is held against what the workload is known to give."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import WORKLOADS, T


class WrongData(Exception):
    """A side's figure would mean nothing."""


class Collected(NamedTuple):
    """[T, B] each. A graph's observation is the number of its nodes and of its links."""

    observation: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    ended: np.ndarray
    reset_steps: bool = False  # whether the row after each end is spent on the reset


@dataclass(frozen=True)
class Collector:
    """A side that can show its last rollout."""

    run: Callable[[int], object]
    last: Callable[[], Collected]
    observations: Any = None  # step by step, as the policy was given them

    def __call__(self, rollouts: int) -> None:
        self.run(rollouts)


def check(holds: Any, side: str, claim: str) -> None:
    if not holds:
        raise WrongData(f"{side} is not doing the job: it is not so that {claim}.")


def array_bytes(nest: Any) -> int:
    """The bytes of the arrays in nested tuples, lists and dicts."""
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    if isinstance(nest, tuple | list):
        return sum(map(array_bytes, nest))
    return nest.nbytes if isinstance(nest, np.ndarray) else 0


def real_share(side: str, name: str, rows: Collected) -> float:
    """The share of a rollout's rows that are transitions, once those have been checked."""
    workload, real = WORKLOADS[name], np.ones(rows.ended.shape, bool)
    check(all(part.shape[:2] == (T, workload.B) for part in rows[:4]), side, "its rollout is [T, B]")
    check((rows.action == workload.actions).all(), side, "it stored the actions")
    if rows.reset_steps:
        real[1:] = ~rows.ended[:-1]
    real = real[1:]  # what came before row 0 is not known
    going_on = real[:-1] & ~rows.ended[1:-1]
    now, then = rows.observation[1:-1][going_on], rows.observation[2:][going_on]
    check(going_on.mean() > 0.5, side, "most steps end no episode")
    for claim, holds in _CLAIMS[name](now, then, rows.reward[1:-1][going_on], rows.ended[1:][real].mean()).items():
        check(holds, side, claim)
    return float(real.mean())


def _cartpole(now: np.ndarray, then: np.ndarray, reward: np.ndarray, ends: float) -> dict[str, Any]:
    return {
        "each step moves cart and pole by their speeds": np.allclose(
            then[:, ::2], now[:, ::2] + now[:, 1::2] / 50, 0, 1e-5
        ),
        "each step pushes the cart left": (then[:, 1] < now[:, 1] - 0.1).all(),
        "each reward is 1": (reward == 1).all(),
        "episodes last 8 to 11 steps": 1 / 12 < ends < 1 / 7,
    }


def _halfcheetah(now: np.ndarray, then: np.ndarray, reward: np.ndarray, ends: float) -> dict[str, Any]:
    speed, cost = (now[:, 8] + then[:, 8]) / 2, 0.006
    return {
        "the joints are bent": (np.abs(now[:, 2:8]).sum(1) > 0).all(),
        "the reward is the speed less the action's cost": abs(np.median(reward - speed) + cost) < cost / 2,
    }


def _pong(now: np.ndarray, then: np.ndarray, reward: np.ndarray, ends: float) -> dict[str, Any]:
    return {
        "each stack is the one before, moved on by a frame": (then[:, :-1] == now[:, 1:]).all(),
        "the picture moves": (then[:, -1] != now[:, -1]).any(axis=(1, 2)).mean() > 0.25,
        "a paddle that keeps still seldom scores": reward.sum() <= 0 and set(reward.tolist()) <= {-1, 0, 1},
    }


def _pixels(now: np.ndarray, then: np.ndarray, reward: np.ndarray, ends: float) -> dict[str, Any]:
    frames = WORKLOADS["pixels"].make_env().reset()[0]
    return {"each observation is whole": (now == frames).all(), "each reward is 1": (reward == 1).all()}


def _graphs(now: np.ndarray, then: np.ndarray, reward: np.ndarray, ends: float) -> dict[str, Any]:
    return {
        "the graphs have 5 to 64 nodes": set(now[:, 0].tolist()) == set(range(5, 65)),
        "each has 4 links a node": (now[:, 1] == 4 * now[:, 0]).all(),
        "each step gives another graph": (now[:, 0] != then[:, 0]).all(),
        "each reward is 1": (reward == 1).all(),
    }


_CLAIMS = {"cartpole": _cartpole, "halfcheetah": _halfcheetah, "pong": _pong, "pixels": _pixels, "graphs": _graphs}
