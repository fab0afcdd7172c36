"""Holding each environment to a fixed number of episodes, so that short ones are not favoured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlbuffers.sampling.agents.roster import Roster
from rlbuffers.sampling.envs.group import Observe


class Quota:
    """An environment that plays `episodes` episodes, each truncated at `max_steps`, and then stands still.

    It applies `observe` itself, so that the function never sees one observation twice.
    """

    def __init__(
        self, make_env: Callable[[], Any], episodes: int, max_steps: int | None, observe: Observe | None
    ) -> None:
        self._env, self._left, self._max_steps = make_env(), episodes, max_steps
        self._observe = observe if observe and not isinstance(self._env, Roster) else lambda value, _: value
        self._steps = 0
        self._start: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, **options: Any) -> Any:
        observation, info = self._env.reset(**options)
        self._steps, self._start = 0, self._observe(observation, info)
        return self._start, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        if not self._left:  # the policy still needs a real observation to look at
            return self._start, 0.0, False, False, {}
        observation, reward, terminated, truncated, info = self._env.step(action)
        self._steps += 1
        truncated = bool(truncated) or self._steps == self._max_steps
        self._left -= bool(terminated) or truncated
        return self._observe(observation, info), reward, terminated, truncated, info
