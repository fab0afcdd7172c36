"""The step that a `TensorSampler`'s policy sees."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from rlbuffers.buffers.step import Step
from rlbuffers.buffers.tensor_rollout import key_offset, where
from rlbuffers.core.tree import ArrayTree


class LazyStep(Step):
    """A step whose `prev_action`, `prev_reward` and `random_key` are computed only when they are read.

    Most policies read none, and they cost as much as all the rest of recording a step. The tuple itself holds the
    previous rows as they were stored, and the rollout's first key, so every way of reading a member is overridden.
    """

    @classmethod
    def over(cls, step: Step, t: int, no_action: ArrayTree) -> LazyStep:
        lazy = tuple.__new__(cls, step)
        lazy.__dict__.update(_stored=step, _no_action=no_action, _key_offset=key_offset(t))
        return lazy

    @property
    def prev_action(self) -> ArrayTree:
        return where(self.first, self._no_action, self._stored.prev_action)

    @property
    def prev_reward(self) -> ArrayTree:
        return where(self.first, 0.0, self._stored.prev_reward)

    @property
    def random_key(self) -> ArrayTree:
        return self._stored.random_key + self._key_offset

    def __iter__(self) -> Iterator[Any]:
        return iter([getattr(self, name) for name in self._fields])

    def __getitem__(self, index: Any) -> Any:
        return getattr(self, index) if isinstance(index, str) and index in self._fields else super().__getitem__(index)

    def get(self, index: int) -> Any:
        return tuple(self)[index]

    def _like(self, values: Iterable[Any]) -> Any:
        step = Step(*values)
        step.__dict__["_calls"] = self._calls  # slices of a step share the count of `random`
        return step

    @classmethod
    def _new(cls, /, *args: Any, **kwargs: Any) -> Any:
        """torch's pytrees and pickle rebuild a step from its members, and get a plain one."""
        return Step(*args, **kwargs)
