"""Every seed that a sampler uses, each derived from the user's seed, a purpose and an index."""

from __future__ import annotations

import enum
import random
import sys
from typing import NamedTuple

import numpy as np


class Seeds(NamedTuple):
    """The seeds of a sampler's training environments, or of its evaluation ones."""

    entropy: int
    evaluation: bool = False

    def environment(self, index: int) -> int:
        return self._draw(_Purpose.ENVIRONMENT, index) >> 33  # 31 bits, which every simulator takes

    def random_key(self, index: int) -> int:
        return self._draw(_Purpose.POLICY, index) - 2**63

    def stagger(self, index: int, steps: int) -> int:
        return 1 + self._draw(_Purpose.STAGGER, index) % steps

    def process(self, worker: int) -> int:
        return self._draw(_Purpose.PROCESS, worker) >> 32

    def _draw(self, purpose: _Purpose, index: int) -> int:
        sequence = np.random.SeedSequence(self.entropy, spawn_key=(index, int(purpose), int(self.evaluation)))
        return int(sequence.generate_state(1, np.uint64)[0])


class _Purpose(enum.IntEnum):
    ENVIRONMENT = 0
    POLICY = 1
    STAGGER = 2
    PROCESS = 3


class ProcessSeeder:
    """Seeds a worker's process-wide generators: torch's only once something else has imported torch."""

    def __init__(self, seed: int) -> None:
        self._torch_seed: int | None = seed
        random.seed(seed)
        np.random.seed(seed)
        self.catch_up()

    def catch_up(self) -> None:
        if self._torch_seed is not None and (torch := sys.modules.get("torch")):
            torch.set_num_threads(1)  # the cores are shared out by process; a forked child would hang otherwise
            torch.default_generator.manual_seed(self._torch_seed)
            self._torch_seed = None
