"""A built-in task of tokens: the game "I packed my bag", as a conversation of several turns."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlbuffers.core.checks import whole_number

END = 0  # the token that ends a message


class PackingList(gymnasium.Env[np.ndarray, np.ndarray]):
    """Each turn names one more item, and the right reply is every item so far, in order, and then `END`.

    The observation is the whole conversation, and the action is the next reply. A reply earns the share of the right
    one that comes before its first mistake. A mistake, or the last turn, terminates the episode.

    Args:
        items: How many kinds of item there are. Their tokens count from 1.
        turns: The most turns, which is also the best return.

    >>> env = PackingList(items=1)
    >>> env.reset(seed=0)[0]
    array([1, 0])
    >>> env.step(np.array([1, END]))[:3]
    (array([1, 0, 1, 0, 1, 0]), 1.0, False)
    """

    def __init__(self, items: int = 5, turns: int = 4) -> None:
        self._items, self._turns = whole_number("items", items), whole_number("turns", turns)
        self.observation_space = spaces.Sequence(spaces.Discrete(self._items + 1), stack=True)  # type: ignore[assignment]
        self.action_space = spaces.Sequence(spaces.Discrete(self._items + 1), stack=True)  # type: ignore[assignment]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._bag: list[int] = []
        self._conversation: list[int] = []
        self._name_an_item()
        return np.array(self._conversation), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reply, wanted = np.asarray(action).tolist(), [*self._bag, END]
        right = np.cumprod([said == token for said, token in zip(reply, wanted, strict=False)]).sum()
        self._conversation += reply
        terminated = reply != wanted or len(self._bag) == self._turns
        if not terminated:
            self._name_an_item()
        return np.array(self._conversation), float(right / len(wanted)), terminated, False, {}

    def _name_an_item(self) -> None:
        self._bag.append(int(self.np_random.integers(self._items)) + 1)
        self._conversation += [self._bag[-1], END]
