"""Every seed that a sampler uses, each derived from the user's seed, a purpose and an index."""

from __future__ import annotations

import enum
import pickle
import random
import sys
from typing import Any, NamedTuple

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

    def stagger(self, index: int, steps: int) -> int:
        return 1 + self._draw(_Purpose.STAGGER, index) % steps

    def process(self, worker: int) -> int:
        return self._draw(_Purpose.PROCESS, worker) >> 32

    def _draw(self, purpose: _Purpose, index: int) -> int:
        key = (index, int(purpose), int(self.evaluation), *self.occasion)
        sequence = np.random.SeedSequence(self.entropy, spawn_key=key)
        return int(sequence.generate_state(1, np.uint64)[0])


class _Purpose(enum.IntEnum):
    ENVIRONMENT = 0
    POLICY = 1
    STAGGER = 2
    PROCESS = 3


class ProcessSeeder:
    """Seeds a worker's process-wide generators: torch's only once something else has imported torch."""

    def __init__(self, seed: int) -> None:
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._for_torch: int | np.ndarray | None = seed
        random.seed(seed)
        np.random.seed(seed)
        self.catch_up()

    def catch_up(self) -> None:
        if self._for_torch is not None and (torch := sys.modules.get("torch")):
            torch.set_num_threads(1)  # the cores are shared out by process; a forked child would hang otherwise
            if isinstance(self._for_torch, int):
                torch.default_generator.manual_seed(self._for_torch)
            else:
                torch.default_generator.set_state(torch.from_numpy(self._for_torch))
            self._for_torch = None

    def save(self) -> bytes:
        self.catch_up()
        for_torch: Any = self._for_torch
        if for_torch is None:
            for_torch = sys.modules["torch"].default_generator.get_state().numpy()
        return pickle.dumps((random.getstate(), np.random.get_state(), for_torch))

    def load(self, data: bytes) -> None:
        for_random, for_numpy, self._for_torch = pickle.loads(data)
        random.setstate(for_random)
        np.random.set_state(for_numpy)
        self.catch_up()
