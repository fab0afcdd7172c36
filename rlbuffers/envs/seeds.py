"""Every seed that a sampler uses, each derived from the user's seed, a purpose and an index."""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np


class Seeds(NamedTuple):
    """The seeds of a sampler's training environments, or of its evaluation ones."""

    entropy: int
    evaluation: bool = False
    occasion: tuple[int, ...] = ()

    def fresh(self, rollouts: int, life: int) -> Seeds:
        """Others, for environments that start anew after that many rollouts, in a worker replaced `life` times."""
        return self._replace(occasion=(rollouts, life))

    def environment(self, index: int) -> int:
        return self._draw(_Purpose.ENVIRONMENT, index) >> 33  # 31 bits, which every simulator takes

    def random_key(self, index: int) -> int:
        return self._draw(_Purpose.POLICY, index) - 2**63

    def for_episodes(self, call: int) -> Seeds:
        """Others, for a call of `collect_episodes`."""
        return self._replace(occasion=(call,))

    def environments(self, count: int) -> list[int]:
        """Many seeds at once, which is far quicker. They are not those of `environment`."""
        return list((self._draw_many(_Purpose.ENVIRONMENT, 0, count) >> np.uint64(33)).tolist())

    def random_keys(self, count: int) -> list[int]:
        return list(self._draw_many(_Purpose.POLICY, 0, count).view(np.int64).tolist())

    def stagger(self, index: int, steps: int) -> int:
        return 1 + self._draw(_Purpose.STAGGER, index) % steps

    def process(self, worker: int) -> int:
        return self._draw(_Purpose.PROCESS, worker) >> 32

    def _draw(self, purpose: _Purpose, index: int) -> int:
        return int(self._draw_many(purpose, index, 1)[0])

    def _draw_many(self, purpose: _Purpose, index: int, count: int) -> np.ndarray:
        key = (index, int(purpose), int(self.evaluation), *self.occasion)
        return np.random.SeedSequence(self.entropy, spawn_key=key).generate_state(count, np.uint64)


class _Purpose(enum.IntEnum):
    ENVIRONMENT = 0
    POLICY = 1
    STAGGER = 2
    PROCESS = 3
