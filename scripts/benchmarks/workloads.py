"""The five workloads. Each fills a rollout of T steps under one fixed action."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.script import define

T = 64
environments, policies = define("environments"), define("policies")
FRAMES = environments.FRAMES


@dataclass(frozen=True)
class Workload:
    make_env: Callable[[], Any]
    B: int
    action: np.ndarray
    maxima: dict[str, int] = field(default_factory=dict)
    has_info: bool = False
    short_episodes: bool = False  # so that a vector environment's autoreset mode affects its speed

    @property
    def actions(self) -> np.ndarray:
        return np.stack([self.action] * self.B)

    @property
    def make_peer_env(self) -> Callable[[], Any]:
        """Makes the environment without its info: the job does not need it, and the peers would copy or pickle it."""
        make_env, without_info = self.make_env, environments.WithoutInfo
        return (lambda: without_info(make_env())) if self.has_info else make_env


_ZERO = np.zeros((), np.int64)
WORKLOADS = {
    "cartpole": Workload(environments.cartpole, 64, _ZERO, short_episodes=True),
    "halfcheetah": Workload(environments.halfcheetah, 32, np.full(6, 0.1, np.float32), has_info=True),
    "pong": Workload(environments.pong, 16, _ZERO, has_info=True),
    "pixels": Workload(environments.Pixels, 32, _ZERO),
    "graphs": Workload(environments.Graphs, 32, _ZERO, {"max_nodes": 64, "max_edges": 256}),
}
