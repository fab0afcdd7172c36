"""The process-wide random generators of a worker: those of `random`, NumPy and torch."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

import numpy as np


class ProcessGenerators:
    """torch's generator is set only once something else has imported torch."""

    def __init__(self, seed: int) -> None:
        self.seed(seed)

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        self._set_torch(seed)

    def save(self) -> bytes:
        return pickle.dumps(self.get_state())

    def load(self, data: bytes) -> None:
        self.set_state(pickle.loads(data))

    def get_state(self) -> tuple[Any, Any, int | np.ndarray]:
        for_torch = self._awaiting_torch
        if for_torch is None:
            for_torch = sys.modules["torch"].default_generator.get_state().numpy()
        return random.getstate(), np.random.get_state(), for_torch

    def set_state(self, state: tuple[Any, Any, int | np.ndarray]) -> None:
        for_random, for_numpy, for_torch = state
        random.setstate(for_random)
        np.random.set_state(for_numpy)
        self._set_torch(for_torch)

    def _set_torch(self, seed_or_state: int | np.ndarray) -> None:
        if (torch := sys.modules.get("torch")) is None:
            self._awaiting_torch: int | np.ndarray | None = seed_or_state
            return
        if getattr(self, "_awaiting_torch", 0) is not None:
            torch.set_num_threads(1)  # the cores are shared out by process; a forked child would hang otherwise
        if isinstance(seed_or_state, int):
            torch.default_generator.manual_seed(seed_or_state)
        else:
            torch.default_generator.set_state(torch.from_numpy(seed_or_state))
        self._awaiting_torch = None
